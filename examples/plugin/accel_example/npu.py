import torch

from accel.accelerators import TorchAccelerator


class NPUAccelerator(TorchAccelerator):
    """accel finds `torch.npu` by itself. This adds two facts that torch cannot tell it."""

    device_type = "npu"

    def fastest_precision(self, device: torch.device) -> str:
        return "bf16-mixed"

    def dtype_substitute(self, dtype: torch.dtype, device: torch.device) -> tuple[torch.dtype, str] | None:
        return (torch.float32, "no float64") if dtype == torch.float64 else super().dtype_substitute(dtype, device)
