"""Apple GPUs, through Metal Performance Shaders."""

import platform
import sys
from typing import Any

import torch

from accel.accelerators.torch_device import TorchAccelerator


class MPSAccelerator(TorchAccelerator):
    """The GPU of Apple silicon. There is one, and it has no collectives."""

    registered_name = device_type = "mps"
    priority = 10
    distributed_strategy = None
    supports_fsdp = False

    def get_device_stats(self, device: torch.device) -> dict[str, Any]:
        mps = self.device_module()
        used = mps.current_allocated_memory()
        return {
            "memory_used": used,
            "memory_total": mps.recommended_max_memory(),
            "current_allocated_memory": used,
            "driver_allocated_memory": mps.driver_allocated_memory(),
        }

    @classmethod
    def parse_devices(cls, devices: Any) -> int:
        return len(super().parse_devices(devices))

    @classmethod
    def unavailable_reason(cls) -> str:
        if sys.platform != "darwin":
            return "MPS needs macOS on Apple silicon."
        if not torch.backends.mps.is_built():
            return f"torch {torch.__version__} was built without MPS. Install torch into an arm64 Python."
        return "torch finds no Metal GPU. MPS needs Apple silicon and a macOS that this torch supports."

    def device_name(self, device: torch.device) -> str:
        get_name = getattr(torch.backends.mps, "get_name", None)
        return get_name() if get_name and torch.backends.mps.is_available() else "Apple GPU"

    def dtype_substitute(self, dtype: torch.dtype, device: torch.device) -> tuple[torch.dtype, str] | None:
        if dtype == torch.float64:
            return torch.float32, "MPS has no float64"
        macos = platform.mac_ver()[0].partition(".")[0]
        if dtype == torch.bfloat16 and macos and int(macos) < 14:
            return torch.float32, "bfloat16 on MPS needs macOS 14"
        return None

    def fuses_adam(self, device: torch.device) -> bool:
        return True
