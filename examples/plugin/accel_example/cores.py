"""Hardware that every machine has: each CPU core is a device, with one process pinned to it."""

import sys
from typing import Any

import psutil
import torch

from accel.accelerators import TorchAccelerator
from accel.strategies import DDPStrategy

# Read once, since a pinned process sees only its own core. macOS cannot pin.
_CORES = psutil.Process().cpu_affinity() if hasattr(psutil.Process, "cpu_affinity") else []


class CoreAccelerator(TorchAccelerator):
    device_type = "cpu"
    distributed_strategy = "pinned"
    priority = -1  # Below the CPU, so that installing this package does not change what "auto" means.

    @classmethod
    def auto_device_count(cls) -> int:
        return len(_CORES)

    @classmethod
    def unavailable_reason(cls) -> str:
        return "This operating system cannot pin a process to a core."

    def device_name(self, device: torch.device) -> str:
        return f"core {_CORES[device.index]}"

    def setup_device(self, device: torch.device) -> None:
        psutil.Process().cpu_affinity([_CORES[device.index]])

    def get_device_stats(self, device: torch.device) -> dict[str, Any]:
        return {"memory_used": psutil.Process().memory_info().rss, "core": _CORES[device.index]}

    def teardown(self) -> None:
        psutil.Process().cpu_affinity(_CORES)


class PinnedStrategy(DDPStrategy):
    """Data parallel, with one thread for each process."""

    def setup_environment(self) -> None:
        super().setup_environment()
        torch.set_num_threads(1)
        print(f"Rank {self.global_rank} runs on cores {psutil.Process().cpu_affinity()}", file=sys.stderr)
