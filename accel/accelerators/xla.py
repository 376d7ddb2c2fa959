"""TPUs, and the other devices that torch_xla drives.

Detection never imports torch_xla: on a TPU host the import alone asks a cloud metadata server for the TPU's version.
"""

import os
import zlib
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from accel.accelerators.base import Accelerator
from accel.accelerators.spec import parse_indices
from accel.accelerators.torch_device import check_device_type
from accel.errors import MisconfigurationException

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE = "0x1ae0"
# The PCI ids that torch_xla counts as TPUs. The first is v2 and v3, whose two cores are a device each.
_DEVICES_PER_CHIP = {"0x0027": 2, "0x005e": 1, "0x0063": 1, "0x006f": 1, "0x0056": 1, "0x0062": 1, "0x0076": 1}


class _Priority:
    """XLA's CPU device ranks below the plain CPU. Read on each use, since importing torch_xla may select it."""

    def __get__(self, instance: object, owner: type) -> int:
        return -1 if _runtime() == "CPU" else 45


class XLAAccelerator(Accelerator):
    """The devices of the runtime that `PJRT_DEVICE` names; without it, this machine's TPUs."""

    registered_name = "xla"
    priority = _Priority()
    distributed_strategy = "xla"
    supports_fsdp = False
    supports_inference_mode = False
    # XLA compiles every step anyway, and "openxla" returns the wrong tensor for a model with Dropout(0).
    compile_backend = "eager"

    def setup_device(self, device: torch.device) -> None:
        check_device_type(device, "xla")
        if device.index and xla_module("runtime").is_spmd():
            raise MisconfigurationException(
                f"This process has used all XLA devices as one, so {device} is gone. Pass devices=1, or start anew."
            )
        xla_module().device(device.index)
        # Autograd has no thread for XLA if a backward pass ran before the import, and one device needs none.
        torch.autograd.set_multithreading_enabled(False)
        # torch.manual_seed does not reach XLA, so follow the host's generator, without drawing from it.
        self.manual_seed(zlib.crc32(torch.get_rng_state().numpy().tobytes()), device)
        # Left alone, a TPU multiplies float32 in bfloat16. The public setter warns on every call, even the first.
        if xla_module("backends").get_mat_mul_precision() == "default":
            xla_module()._XLAC._xla_set_mat_mul_precision("highest")

    def get_device_stats(self, device: torch.device) -> dict[str, Any]:
        stats = {"compilations": (xla_module("debug.metrics").metric_data("CompileTime") or [0])[0]}
        if _runtime() == "CPU" or xla_module("runtime").is_spmd():  # Neither keeps an account of its memory.
            return stats
        memory = xla_module("core.xla_model").get_memory_info(device)
        common = {"memory_used": "bytes_used", "memory_peak": "peak_bytes_used", "memory_total": "bytes_limit"}
        return {**stats, **memory, **{ours: memory[theirs] for ours, theirs in common.items() if theirs in memory}}

    @staticmethod
    def parse_devices(devices: Any) -> list[int]:
        return parse_indices(devices, XLAAccelerator.auto_device_count(), "xla")

    @staticmethod
    def get_parallel_devices(devices: list[int]) -> list[torch.device]:
        return [torch.device("xla", index) for index in devices]

    @staticmethod
    def auto_device_count() -> int:
        if not XLAAccelerator.is_available():
            return 0
        if _runtime() == "TPU":
            return _tpu_count()
        if _runtime() == "CPU":
            return _cpu_count()
        return xla_module("runtime").addressable_runtime_device_count()

    @staticmethod
    def is_available() -> bool:
        if find_spec("torch_xla") is None or XLAAccelerator.driver_fault():
            return False
        return _tpu_count() > 0 if _runtime() == "TPU" else _runtime() is not None

    @classmethod
    def driver_fault(cls) -> str | None:
        if find_spec("torch_xla") is None:
            return None
        from importlib.metadata import version

        if version("torch_xla").split(".")[:2] == torch.__version__.split(".")[:2]:
            return None
        return f"torch_xla {version('torch_xla')} cannot run on torch {torch.__version__}. Install one release of both."

    @classmethod
    def unavailable_reason(cls) -> str:
        if find_spec("torch_xla") is None:
            return "torch_xla is not installed. Install 'torch_xla[tpu]' and the torch release of the same number."
        return cls.driver_fault() or "This machine has no TPU. Set PJRT_DEVICE=CPU to run XLA on the CPU."

    def device_name(self, device: torch.device) -> str:
        return f"XLA {_runtime()}"

    def dtype_substitute(self, dtype: torch.dtype, device: torch.device) -> tuple[torch.dtype, str] | None:
        return (torch.bfloat16, "torch_xla supports bfloat16, not float16") if dtype == torch.float16 else None

    def fastest_precision(self, device: torch.device) -> str:
        return "32-true" if _runtime() == "CPU" else "bf16-mixed"

    def mark_step(self) -> None:
        # A sync reseeds the generator. Undoing that makes random numbers independent of how often a run has synced.
        model = xla_module("core.xla_model")
        state = model.get_rng_state()
        xla_module().sync()
        model.set_rng_state(state)

    def synchronize(self, device: torch.device) -> None:
        self.mark_step()
        xla_module("core.xla_model").wait_device_ops()

    def manual_seed(self, seed: int, device: torch.device) -> None:
        xla_module("core.xla_model").set_rng_state(seed % 2**64, str(device))

    def get_rng_state(self, device: torch.device) -> torch.Tensor:
        """Bytes, as on other devices. XLA's own state is an integer too large for int64."""
        state = xla_module("core.xla_model").get_rng_state(str(device))
        return torch.tensor(list(state.to_bytes(8, "little")), dtype=torch.uint8, device="cpu")

    def set_rng_state(self, state: Any, device: torch.device) -> None:
        if state is not None:
            self.manual_seed(int.from_bytes(state.tolist(), "little"), device)


def xla_module(submodule: str = "") -> Any:
    try:
        return import_module(f"torch_xla.{submodule}".rstrip("."))
    except (ImportError, OSError) as error:
        raise MisconfigurationException(f"torch_xla is installed but does not load: {error}") from error


def _runtime() -> str | None:
    return os.environ.get("PJRT_DEVICE", "").split("_")[0] or ("TPU" if _tpu_count() else None)


def _tpu_count() -> int:
    cards = [path.parent for path in _PCI_DEVICES.glob("*/vendor") if path.read_text().strip() == _GOOGLE]
    models = [(card / "device").read_text().strip() for card in cards]
    counts = [_DEVICES_PER_CHIP[model] for model in models if model in _DEVICES_PER_CHIP]
    visible = os.environ.get("TPU_VISIBLE_CHIPS")
    return sum(counts[: len(visible.split(","))] if visible else counts)


def _cpu_count() -> int:
    count = os.environ.get("CPU_NUM_DEVICES", "1")
    if not count.strip().isdecimal() or int(count) < 1:
        raise MisconfigurationException(f"CPU_NUM_DEVICES={count!r} is not valid. Set it to a count, or unset it.")
    return int(count)
