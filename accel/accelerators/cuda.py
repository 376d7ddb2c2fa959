"""NVIDIA GPUs, and AMD GPUs under a ROCm build of torch."""

import os
from collections.abc import Callable
from typing import Any

import torch

from accel.accelerators.replay import with_own_results
from accel.accelerators.torch_device import TorchAccelerator
from accel.errors import MisconfigurationException

_VOLTA, _AMPERE = 7, 8  # The first generations with tensor cores, and with bfloat16 and TF32.


class CUDAAccelerator(TorchAccelerator):
    """GPUs under a CUDA or ROCm build of torch."""

    registered_name = device_type = "cuda"
    priority = 30
    pins_memory = True

    @classmethod
    def _count(cls) -> int:
        # This asks NVML. `torch.cuda.is_available` would start the driver, after which a fork cannot use it.
        return cls.device_module().device_count()

    @classmethod
    def unavailable_reason(cls) -> str:
        if not torch.backends.cuda.is_built():
            return (
                f"torch {torch.__version__} was built without CUDA. Install a CUDA build: see pytorch.org/get-started."
            )
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            return f"torch finds no GPU with CUDA_VISIBLE_DEVICES={visible!r}. Change or unset that variable."
        return "torch finds no GPU. Install the NVIDIA driver, and check that `nvidia-smi` lists a card."

    def dtype_substitute(self, dtype: torch.dtype, device: torch.device) -> tuple[torch.dtype, str] | None:
        if dtype == torch.bfloat16 and not self._has_bfloat16(device):
            return torch.float32, "this GPU is older than Ampere and only emulates bfloat16; 16-mixed is faster"
        return None

    def fastest_precision(self, device: torch.device) -> str:
        if self._has_bfloat16(device):
            return "bf16-mixed"
        return "16-mixed" if self._generation(device) >= _VOLTA else "32-true"

    def enable_tf32(self, device: torch.device) -> bool:
        if torch.version.hip or not self._has_bfloat16(device):
            return False
        torch.backends.cuda.matmul.allow_tf32 = True
        torch.backends.cudnn.allow_tf32 = True
        return True

    def fuses_adam(self, device: torch.device) -> bool:
        return True

    def step_options(self, device: torch.device, replayed: bool) -> dict[str, Any]:
        return {"triton.cudagraphs": replayed} if self.compile_backend == "inductor" else {}

    def replays_graphs(self, device: torch.device) -> bool:
        return self.compile_backend == "inductor"

    def replaying(self, program: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
        copying = with_own_results(program)  # Inductor records it, and uses the results' memory again.

        def replay(*args: Any) -> Any:
            torch.compiler.cudagraph_mark_step_begin()
            return copying(*args)

        return replay

    def distributed_backend(self, device: torch.device) -> str:
        lacks_nccl = self.is_available() and not torch.distributed.is_nccl_available()  # As on Windows.
        return "gloo" if lacks_nccl else "nccl"

    def _has_bfloat16(self, device: torch.device) -> bool:
        return bool(torch.version.hip) or self._generation(device) >= _AMPERE

    def _generation(self, device: torch.device) -> int:
        if not self.is_available():
            return _AMPERE  # `accel rules` and `accel scan` ask about a card that is not here: assume a recent one.
        return self.device_module().get_device_capability(device)[0]


def find_usable_cuda_devices(num_gpus: int = -1) -> list[int]:
    """The indices of the first `num_gpus` GPUs (-1: of all) that accept a tensor, which a busy exclusive card does not.

    This initialises each GPU that it tries, and another process may still take one before you do.
    """
    from accel.accelerators.registry import lookup

    if isinstance(num_gpus, bool) or not isinstance(num_gpus, int) or num_gpus < -1:
        raise MisconfigurationException(f"num_gpus={num_gpus!r} is not valid. Pass a count, or -1 for all.")
    cuda = lookup("cuda")
    usable: list[int] = []
    refusals = []
    for index in range(cuda.auto_device_count()):
        if len(usable) == num_gpus:
            break
        try:
            torch.zeros(1, device=cuda.get_parallel_devices([index])[0])
        except RuntimeError as error:
            first_line = str(error).partition("\n")[0]
            refusals.append(f" GPU {index}: {first_line}")
        else:
            usable.append(index)
    if len(usable) < num_gpus:
        why = "".join(refusals) if cuda.is_available() else f" {cuda.driver_fault() or cuda.unavailable_reason()}"
        raise MisconfigurationException(f"Asked for {num_gpus} GPUs, and the usable ones are {usable}.{why}")
    return usable
