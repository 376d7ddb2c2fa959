"""Intel GPUs."""

import os
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

from accel.accelerators.replay import Recording, with_own_results
from accel.accelerators.torch_device import TorchAccelerator
from accel.errors import MisconfigurationException


class XPUAccelerator(TorchAccelerator):
    """Intel GPUs, under an XPU build of torch.

    It follows torch where Intel GPU guides differ from it: the collectives are `xccl`, autocast and the scaler are
    `torch.autocast("xpu")` and `torch.amp.GradScaler("xpu")`, and TF32 is `torch.backends.mkldnn.allow_tf32`.
    """

    registered_name = device_type = "xpu"
    priority = 20
    distributed_strategy = "ccl"
    pins_memory = True

    @classmethod
    def unavailable_reason(cls) -> str:
        if torch.version.xpu is None:
            return (
                f"torch {torch.__version__} was built without XPU. Install an XPU build: see pytorch.org/get-started."
            )
        if (mask := os.environ.get("ZE_AFFINITY_MASK")) is not None:
            return f"torch finds no Intel GPU with ZE_AFFINITY_MASK={mask!r}. Change or unset that variable."
        return "torch finds no Intel GPU. Install Intel's GPU driver, and check that `xpu-smi discovery` lists a card."

    def dtype_substitute(self, dtype: torch.dtype, device: torch.device) -> tuple[torch.dtype, str] | None:
        if dtype == torch.float64 and not self._has("fp64", device):
            return torch.float32, "this Intel GPU has no float64"
        if dtype == torch.bfloat16 and not self._has("bfloat16_conversions", device):
            return torch.float32, "this Intel GPU only emulates bfloat16"
        return None

    def fastest_precision(self, device: torch.device) -> str:
        return "bf16-mixed" if self._has("bfloat16_conversions", device) else "32-true"

    def enable_tf32(self, device: torch.device) -> bool:
        if not self._has("subgroup_matrix_multiply_accumulate", device):
            return False
        if not self.simulated:  # A build without XPU answers this flag with a warning.
            torch.backends.mkldnn.allow_tf32 = True  # type: ignore[assignment]
        return True

    def loss_scaling_obstacle(self, device: torch.device) -> str | None:
        return None if self._has("fp64", device) else "the loss scaler needs float64, which this Intel GPU lacks"

    def fuses_adam(self, device: torch.device) -> bool:
        return self._has("fp64", device)  # The fused kernel takes its hyperparameters as doubles.

    def replays_graphs(self, device: torch.device) -> bool:
        return hasattr(self.device_module(), "XPUGraph")

    def replaying(self, program: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
        module = self.device_module()  # Inductor records CUDA graphs only.
        return with_own_results(Recording(program, module.XPUGraph, module.graph))

    def distributed_backend(self, device: torch.device) -> str:
        if torch.distributed.is_xccl_available() or not self.is_available():
            return "xccl"
        try:
            import_module("oneccl_bindings_for_pytorch")
        except ImportError as error:
            raise MisconfigurationException(
                f"Several Intel GPUs need a torch built with XCCL (the Linux XPU builds are), or oneCCL's bindings,"
                f" which do not import ({error}). Install one of them, or pass devices=1."
            ) from error
        return "ccl"

    def _has(self, feature: str, device: torch.device) -> bool:
        if not self.is_available():
            return True  # `accel rules` and `accel scan` ask about a card that is not here: assume a recent one.
        # torch.xpu.is_bf16_supported and is_tf32_supported read these too, but only of the current card.
        return getattr(self.device_module().get_device_properties(device), f"has_{feature}")
