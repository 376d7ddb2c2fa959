"""Data-parallel training on Intel GPUs."""

from accel.accelerators import Accelerator
from accel.strategies.ddp import DDPStrategy


class CCLStrategy(DDPStrategy):
    """DDP over oneCCL: torch's `xccl` backend, or `ccl` where only Intel's older bindings are there."""

    def obstacle(self, accelerator: Accelerator, devices: int) -> str | None:
        if accelerator.distributed_strategy != "ccl":
            return "it is for Intel GPUs. Pass strategy='auto', or rehearse with --simulate xpu."
        return super().obstacle(accelerator, devices)
