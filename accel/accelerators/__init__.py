"""One class for each kind of hardware. Vendor libraries are imported only when a class needs them."""

from accel.accelerators.base import Accelerator
from accel.accelerators.cpu import CPUAccelerator
from accel.accelerators.cuda import CUDAAccelerator, find_usable_cuda_devices
from accel.accelerators.hpu import HPUAccelerator
from accel.accelerators.mps import MPSAccelerator
from accel.accelerators.registry import register
from accel.accelerators.torch_device import TorchAccelerator
from accel.accelerators.xla import XLAAccelerator
from accel.accelerators.xpu import XPUAccelerator

__all__ = [
    "Accelerator",
    "CPUAccelerator",
    "CUDAAccelerator",
    "HPUAccelerator",
    "MPSAccelerator",
    "TorchAccelerator",
    "XLAAccelerator",
    "XPUAccelerator",
    "find_usable_cuda_devices",
    "register",
]
