"""The CPU. Its "devices" are processes."""

import math
import os
import platform
import sys
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from accel.accelerators import allocator
from accel.accelerators.base import Accelerator
from accel.accelerators.spec import parse_indices
from accel.accelerators.torch_device import check_device_type


class CPUAccelerator(Accelerator):
    """The host's processors. Each "device" is a process.

    `auto_device_count` is the usable cores, after affinity and cgroup quotas. A run may ask for up to four processes
    for each core, or 16 if that is more. Indices only count processes, and do not pin them.

    During a run, glibc is told to keep freed blocks of up to 32 MiB, and up to 1 GiB at the top of the heap, so that a
    step does not fault its activations in again. They go back before a fork, and when a Trainer's run ends.
    `ACCEL_KEEP_MEMORY=0` turns that off, as do another allocator and glibc settings of your own.
    """

    registered_name = "cpu"
    priority = 0
    _keeps_memory = False

    def process_settings(self) -> list[str]:
        if not allocator.may_keep_memory():
            return []
        return [f"allocator: glibc keeps freed memory for the next step; {allocator.VARIABLE}=0 turns that off"]

    def setup_device(self, device: torch.device) -> None:
        check_device_type(device, "cpu")
        self._keeps_memory = allocator.may_keep_memory()
        if self._keeps_memory:
            allocator.keep_memory()

    def teardown(self) -> None:
        if self._keeps_memory:
            allocator.release_memory()

    def get_device_stats(self, device: torch.device) -> dict[str, Any]:
        import psutil

        machine, process = psutil.virtual_memory(), psutil.Process().memory_info()
        limits = [int(words[0]) for words in _cgroup_values("memory", "memory.max", "memory.limit_in_bytes")]
        return {
            "memory_used": process.rss,
            "memory_peak": max(process.rss, _peak_memory(process)),
            "memory_total": min([machine.total, *limits]),
            "cpu_percent": psutil.cpu_percent(),
            "cpu_vm_percent": machine.percent,
            "cpu_swap_percent": psutil.swap_memory().percent,
        }

    @staticmethod
    def parse_devices(devices: Any) -> int:
        cores = usable_cores()
        # More processes than cores is how a laptop rehearses a larger run; the limit only catches slips.
        return len(parse_indices(devices, cores, "cpu", auto=1, limit=max(16, 4 * cores)))

    @staticmethod
    def get_parallel_devices(devices: Any) -> list[torch.device]:
        return [torch.device("cpu")] * CPUAccelerator.parse_devices(devices)

    @staticmethod
    def auto_device_count() -> int:
        return usable_cores()

    @staticmethod
    def is_available() -> bool:
        return True

    def default_device_count(self) -> int:
        return 1  # One process already computes on every core.

    def device_name(self, device: torch.device) -> str:
        for line in _read(Path("/proc/cpuinfo")).splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
        return platform.processor() or platform.machine()

    def fuses_adam(self, device: torch.device) -> bool:
        return True

    def profiler_activity(self, device: torch.device) -> None:
        return None  # Every trace has the CPU already.

    def distributed_backend(self, device: torch.device) -> str:
        return "gloo"


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process may run on, capped by its container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = _cgroup_values("cpu", "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us", root=root)
    return min([cores, *(math.ceil(int(words[0]) / int(words[1])) for words in quotas if len(words) == 2)])


def _cgroup_values(controller: str, v2_file: str, *v1_files: str, root: Path = Path("/")) -> list[list[str]]:
    """The limits set on this process's cgroup and on each one above it, as the words of their files."""
    mount = root / "sys/fs/cgroup"
    found = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        base, files = (mount / controller, v1_files) if controllers else (mount, (v2_file,))
        group = PurePosixPath(path.lstrip("/"))
        for folder in (group, *group.parents):
            found.append([word for file in files for word in _read(base / folder / file).split()])
    return [words for words in found if words and words[0].isdigit()]  # "max" and -1 mean no limit.


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace")
    return ""


def _peak_memory(process: Any) -> int:
    if sys.platform == "win32":
        return process.peak_wset
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
