"""Precision names, and what a precision does to the module, the batch and the forward pass."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from accel.accelerators import Accelerator
from accel.data.batches import map_tensors
from accel.errors import MisconfigurationException, did_you_mean
from accel.notices import Change

DTYPES = {"64": torch.float64, "32": torch.float32, "16": torch.float16, "bf16": torch.bfloat16}
PRECISIONS = ("32-true", "64-true", "16-mixed", "bf16-mixed", "16-true", "bf16-true")
_SHORT_FORMS = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}


def parse_precision(precision: str | int | None) -> str:
    """One of `PRECISIONS`, or "auto"."""
    name = "32" if precision is None else str(precision).strip().lower()
    name = _SHORT_FORMS.get(name, name)
    if name not in (*PRECISIONS, "auto"):
        raise MisconfigurationException(
            f"precision={precision!r} is not one of {', '.join(PRECISIONS)}, 16, 32, 64, bf16 or auto."
            + did_you_mean(name, PRECISIONS)
        )
    return name


def dtype_of(precision: str) -> torch.dtype:
    return DTYPES[precision.partition("-")[0]]


def with_dtype(precision: str, dtype: torch.dtype) -> str:
    """The same kind of precision, mixed or true, in another dtype."""
    width = next(name for name, candidate in DTYPES.items() if candidate == dtype)
    name = f"{width}-{precision.partition('-')[2]}"
    return name if name in PRECISIONS else f"{width}-true"


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


class Precision:
    """Carries out a Plan's precision on one device."""

    def __init__(
        self, name: str, accelerator: Accelerator, device: torch.device, announce: Callable[[Change], None]
    ) -> None:
        self._accelerator, self._device, self._announce = accelerator, device, announce
        self._dtype = dtype_of(name)
        self._mixed = name.endswith("-mixed")
        self._casts = not self._mixed and self._dtype != torch.float32
        self._double_substitute = accelerator.dtype_substitute(torch.float64, device)
        self.converts_input = self._casts or self._double_substitute is not None
        self.changes_forward = self._mixed or self._casts

    def convert_module(self, module: nn.Module) -> None:
        if self._casts:
            module.to(self._dtype)
        elif self._double_substitute:
            module._apply(self._convert)

    def convert_input(self, batch: Any) -> Any:
        return map_tensors(batch, self._convert)

    def _convert(self, tensor: Tensor) -> Tensor:
        if self._casts:
            return tensor.to(self._dtype) if tensor.is_floating_point() else tensor
        if self._double_substitute and tensor.dtype == torch.float64:
            dtype, reason = self._double_substitute
            self._announce(Change("tensors", "float64", str(dtype).removeprefix("torch."), reason))
            return tensor.to(dtype)
        return tensor

    def forward_context(self) -> AbstractContextManager[Any]:
        return self._accelerator.autocast(self._device, self._dtype) if self._mixed else self.init_context()

    def init_context(self) -> AbstractContextManager[Any]:
        """Makes new floating-point tensors in the dtype that the weights have."""
        return _default_dtype(self._dtype) if self._casts else nullcontext()

    @contextmanager
    def outside_forward(self) -> Iterator[None]:
        """For a backward pass or an optimizer step that the user's step calls."""
        with torch.autocast(self._device.type, enabled=False) if self._mixed else nullcontext():
            yield
        torch.clear_autocast_cache()  # It holds casts of the weights from before the step.
