"""Data-parallel training on Gaudi."""

from importlib import import_module

import torch.distributed as dist

from accel.accelerators import Accelerator
from accel.strategies.ddp import DDPStrategy


class HCCLStrategy(DDPStrategy):
    """DDP over Habana's collectives, one card for each process."""

    _private_variables = ("ID", "HLS_MODULE_ID")  # The bridge keeps them if set, and all ranks would take one card.

    def obstacle(self, accelerator: Accelerator, devices: int) -> str | None:
        if accelerator.distributed_strategy != "hccl":
            return "it is for Gaudi cards. Pass strategy='auto', or rehearse with --simulate hpu."
        return super().obstacle(accelerator, devices)

    def init_process_group(self, store: "dist.Store") -> None:
        # The import already initialises the library, so it waits until the ranks are known.
        hccl = import_module("habana_frameworks.torch.distributed.hccl")
        hccl.initialize_distributed_hpu(self.world_size, self.global_rank, self.local_rank)
        super().init_process_group(store)
