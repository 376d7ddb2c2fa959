"""`torch.accelerator`, which on a CUDA machine is another spelling of `torch.cuda`."""

from typing import Any

import torch

from accel.migration import cuda, streams  # noqa: F401  Their rules are reused here.
from accel.migration.patches import REPLACEMENTS, replaces
from accel.migration.rules import ACCELERATOR_TWINS
from accel.migration.state import Migration

for _name, _twin in ACCELERATOR_TWINS.items():
    if _code := REPLACEMENTS.get(f"torch.cuda.{_twin}"):  # An ignored call has none.
        replaces(f"torch.accelerator.{_name}")(_code)


@replaces("torch.accelerator.current_accelerator")
def _current_accelerator(m: Migration, check_available: bool = False) -> torch.device:
    return torch.device("cuda")


@replaces("torch.accelerator.device_index")
def _device_index(m: Migration, device: int | None) -> Any:
    return REPLACEMENTS["torch.cuda.device"](m, -1 if device is None else device)


@replaces("torch.accelerator.get_device_capability")
def _get_device_capability(m: Migration, device: Any = None) -> dict[str, Any]:
    floats = {torch.float16, torch.bfloat16, torch.float32, torch.float64} - set(m.target.dtypes)
    return {"supported_dtypes": floats | {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}}
