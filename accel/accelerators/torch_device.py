"""A whole accelerator for any device that torch knows, built on its module (`torch.cuda`, `torch.npu`, ...)."""

from typing import Any

import torch

from accel.accelerators.base import Accelerator
from accel.accelerators.spec import parse_indices
from accel.errors import MisconfigurationException


class TorchAccelerator(Accelerator):
    """Set `device_type`, and override only the facts in which the device differs.

    Device counts, memory figures, seeding, autocast and the distributed backend come from `torch.<device_type>`. A
    backend without generator state trains, with a notice that a resumed run draws other random numbers. An override of
    `move_module` must call `super()`, since `Module.to` unties weights on a plug-in's device.
    """

    device_type: str
    """The `type` of its `torch.device`, which is also the name of its module in torch."""

    @classmethod
    def device_module(cls) -> Any:
        """`torch.<device_type>`, or None where it is not installed. Override it to import the vendor's package."""
        return getattr(torch, cls.device_type, None)

    @classmethod
    def name(cls) -> str:
        return cls.registered_name or cls.device_type

    def setup_device(self, device: torch.device) -> None:
        check_device_type(device, self.device_type)
        if device.index is not None and (set_device := getattr(self.device_module(), "set_device", None)):
            set_device(device.index)

    def get_device_stats(self, device: torch.device) -> dict[str, Any]:
        module = self.device_module()
        stats = dict(module.memory_stats(device)) if hasattr(module, "memory_stats") else {}
        if hasattr(module, "memory_allocated"):
            stats["memory_used"] = module.memory_allocated(device)
        if hasattr(module, "max_memory_allocated"):
            stats["memory_peak"] = module.max_memory_allocated(device)
        if hasattr(module, "get_device_properties"):
            total = getattr(module.get_device_properties(device), "total_memory", None)
            if total is not None:
                stats["memory_total"] = total
        return stats

    @classmethod
    def parse_devices(cls, devices: Any) -> Any:
        return parse_indices(devices, cls.auto_device_count(), cls.name())

    @classmethod
    def get_parallel_devices(cls, devices: Any) -> list[torch.device]:
        indices = range(devices) if isinstance(devices, int) else devices
        return [torch.device(cls.device_type, index) for index in indices]

    @classmethod
    def auto_device_count(cls) -> int:
        return cls._detect()[0]

    @classmethod
    def is_available(cls) -> bool:
        return cls.auto_device_count() > 0

    @classmethod
    def driver_fault(cls) -> str | None:
        return cls._detect()[1]

    @classmethod
    def unavailable_reason(cls) -> str:
        if cls.device_module() is None:
            return f"torch has no {cls.device_type!r} module. Install and import the vendor's torch plug-in."
        return f"torch.{cls.device_type} finds no device. Check the card and its driver."

    def dtype_substitute(self, dtype: torch.dtype, device: torch.device) -> tuple[torch.dtype, str] | None:
        supported = getattr(self.device_module(), "get_amp_supported_dtype", None)
        if supported is None or dtype not in (torch.float16, torch.bfloat16) or dtype in supported():
            return None
        # float16 is no safe stand-in for bfloat16: its range is far smaller.
        substitute = torch.bfloat16 if torch.bfloat16 in supported() else torch.float32
        return substitute, f"torch.{self.device_type} does not list {dtype} as supported"

    @classmethod
    def _detect(cls) -> tuple[int, str | None]:
        try:
            return cls._count(), None
        except Exception as error:  # Vendor imports fail in every way: OSError, AssertionError, RuntimeError.
            return 0, f"{type(error).__name__}: {error}"

    @classmethod
    def _count(cls) -> int:
        module = cls.device_module()
        if module is None or (hasattr(module, "is_available") and not module.is_available()):
            return 0
        return module.device_count() if hasattr(module, "device_count") else 1


def check_device_type(device: torch.device, expected: str) -> None:
    if device.type != expected:
        raise MisconfigurationException(f"This accelerator sets up {expected} devices, and was given {device}.")
