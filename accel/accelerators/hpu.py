"""Intel Gaudi cards, through the `habana_frameworks` bridge."""

import os
from collections.abc import Callable
from functools import cached_property
from importlib import import_module
from typing import Any

import torch
from torch.optim import Optimizer

from accel.accelerators import habana_optimizers
from accel.accelerators.hub_kernels import guard_hub_kernels
from accel.accelerators.torch_device import TorchAccelerator, check_device_type

_BRIDGE = "habana_frameworks.torch"


class HPUAccelerator(TorchAccelerator):
    """Intel Gaudi cards, through `habana_frameworks`. A process has one card.

    Indices in `devices` choose among `HABANA_VISIBLE_MODULES` where that is set, and are module ids otherwise.
    """

    registered_name = device_type = "hpu"
    priority = 40
    distributed_strategy = "hccl"
    supports_inference_mode = False
    compile_backend = "hpu_backend"

    @classmethod
    def device_module(cls) -> Any:
        try:
            import_module(_BRIDGE)  # This adds torch.hpu.
        except ModuleNotFoundError as error:
            if error.name not in (_BRIDGE, "habana_frameworks"):
                raise
            return None
        return super().device_module()

    @classmethod
    def unavailable_reason(cls) -> str:
        if cls.device_module() is None:
            return "habana_frameworks is not installed. Install the Intel Gaudi software with its PyTorch bridge."
        return "The Gaudi bridge finds no card. Check that `hl-smi` lists one, and HABANA_VISIBLE_MODULES."

    @classmethod
    def get_parallel_devices(cls, devices: Any) -> list[torch.device]:
        # A process has one card, chosen by environment variable, and its device has no index.
        return [torch.device(cls.device_type)] * len(super().get_parallel_devices(devices))

    def select_device(self, devices: Any, local_rank: int) -> None:
        if devices == list(range(len(devices))):
            return  # The bridge takes any free card for one process, and goes by local rank for several.
        index, visible = devices[local_rank], os.environ.get("HABANA_VISIBLE_MODULES")
        if not visible and len(set(devices)) < len(devices):
            return  # Each process was shown other cards without their numbers, so an index names none.
        os.environ["HLS_MODULE_ID"] = visible.split(",")[index].strip() if visible else str(index)

    def setup_device(self, device: torch.device) -> None:
        # Not torch.hpu.set_device: it would claim a card before the ranks have been given theirs.
        check_device_type(device, self.device_type)
        import_module(_BRIDGE)
        guard_hub_kernels()

    def get_device_stats(self, device: torch.device) -> dict[str, Any]:
        stats = self.device_module().memory_stats(device)
        return {
            **stats,
            "memory_used": stats["InUse"],
            "memory_peak": stats["MaxInUse"],
            "memory_total": stats["Limit"],
        }

    def dtype_substitute(self, dtype: torch.dtype, device: torch.device) -> tuple[torch.dtype, str] | None:
        if dtype == torch.float16:
            return torch.bfloat16, "Gaudi trains in bfloat16, which needs no loss scaler"
        if dtype == torch.float64:
            return torch.float32, "Gaudi has no float64"
        return None

    def fastest_precision(self, device: torch.device) -> str:
        return "bf16-mixed"

    def loss_scaling_obstacle(self, device: torch.device) -> str | None:
        return "Gaudi trains in bfloat16, which needs no loss scaler"

    def substitute_optimizer(self, optimizer: Optimizer) -> Optimizer | None:
        return habana_optimizers.substitute(optimizer)

    def compile_obstacle(self, device: torch.device) -> str | None:
        lazy = self.is_available() and import_module(f"{_BRIDGE}.utils.internal").is_lazy()
        return "the bridge's lazy mode builds its own graphs; PT_HPU_LAZY_MODE=0 allows compiling" if lazy else None

    def step_options(self, device: torch.device, replayed: bool) -> dict[str, Any]:
        # The backend replays each graph as a recipe; HPUGraph is for lazy mode. This puts the update into the recipe.
        return {"keep_input_mutations": True} if self.compile_backend == "hpu_backend" else {}

    def mark_step(self) -> None:
        self._end_graph()

    def distributed_backend(self, device: torch.device) -> str:
        return "hccl"

    @cached_property
    def _end_graph(self) -> Callable[[], None]:
        # The default mode changed between releases, so ask the bridge and not the environment.
        if import_module(f"{_BRIDGE}.utils.internal").is_lazy():
            return import_module(f"{_BRIDGE}.core").mark_step
        return super().mark_step
