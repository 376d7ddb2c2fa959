"""The devices and memory of `torch.cuda`."""

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType, SimpleNamespace
from typing import Any

import torch

from accel.migration.patches import assign, provides, reads_for_script, replaces, show, wraps
from accel.migration.report import is_installed, is_script
from accel.migration.state import Migration

_ARCHITECTURES = (50, 60, 70, 75, 80, 86, 89, 90, 100, 120)
_UNKNOWN_PROPERTIES = (
    *("is_integrated", "is_multi_gpu_board", "clock_rate", "memory_clock_rate", "memory_bus_width", "L2_cache_size"),
    *("shared_memory_per_block", "shared_memory_per_block_optin", "shared_memory_per_multiprocessor"),
    *("regs_per_multiprocessor", "max_threads_per_block", "pci_bus_id", "pci_device_id", "pci_domain_id"),
)
_SYNC_DEBUG_MODES = {"default": 0, "warn": 1, "error": 2}

for _name, _answer in {"is_available": True, "cudart": None, "ipc_collect": None, "current_blas_handle": 0}.items():
    replaces(f"torch.cuda.{_name}")(lambda m, answer=_answer: answer)


def _forward(name: str, otherwise: Callable[..., Any] | None = None, to: str = "") -> None:
    """Send a call whose one argument is a device to the driver, where that has it."""
    to = to or name

    @replaces(f"torch.cuda.{name}")
    def forward(m: Migration, device: Any = None) -> Any:
        if otherwise and not m.target.has(to):
            return otherwise(m, device)
        return getattr(m.target.driver, to)(m.device(device))


# Devices


@replaces("torch.cuda.init")
def _init(m: Migration) -> None:
    if m.target.has("init"):
        m.target.driver.init()


@replaces("torch.cuda.is_initialized")
def _is_initialized(m: Migration) -> bool:
    return m.target.driver.is_initialized() if m.target.has("is_initialized") else True


@replaces("torch.cuda.device_count")
def _device_count(m: Migration) -> int:
    return m.target.count


@replaces("torch.cuda.current_device")
def _current_device(m: Migration) -> int:
    return m.current_index()


def _index(m: Migration, device: Any) -> int:
    if isinstance(device, int):
        return device
    m.device(device)  # Refuses a device of another kind.
    if device is not None and (index := torch.device(device).index) is not None:
        return index
    # The target's own device has no index, and each rank must still get its own card.
    if m.index is None and m.target.devices[0].index is None:
        return int(os.environ.get("LOCAL_RANK") or 0)
    return m.current_index()


@replaces("torch.cuda.set_device")
def _set_device(m: Migration, device: Any) -> None:
    index = _index(m, device)
    if index < 0:
        return
    if m.index is None:  # A Gaudi process keeps the first card that it chooses.
        m.accelerator.select_device([index % len(m.target.devices)], 0)
    m.index = index
    _make_current(m, index)


def _make_current(m: Migration, index: int) -> None:
    device = m.target.device(index)
    # Setting XLA up seeds it, and a block entered in each step would then draw the same numbers in each.
    state = m.accelerator.get_rng_state(device) if m.target.type == "xla" else None
    m.accelerator.setup_device(device)
    if state is not None:
        m.accelerator.set_rng_state(state, device)


@replaces("torch.cuda.device")
@contextmanager
def _device(m: Migration, device: Any) -> Iterator[None]:
    chosen, previous = m.index, m.current_index()
    if (index := _index(m, device)) >= 0:
        m.index = index
        _make_current(m, index)
    try:
        yield
    finally:
        m.index = chosen
        _make_current(m, previous)


@replaces("torch.cuda.device_of")
def _device_of(m: Migration, obj: torch.Tensor) -> Any:
    return _device(m, obj.device if m.is_target(obj.device) else -1)


@replaces("torch.cuda.synchronize")
def _synchronize(m: Migration, device: Any = None) -> None:
    m.accelerator.synchronize(m.device(device))


@replaces("torch.cuda.get_device_name")
def _get_device_name(m: Migration, device: Any = None) -> str:
    return m.accelerator.device_name(m.device(device))


@replaces("torch.cuda.is_bf16_supported")
def _is_bf16_supported(m: Migration, including_emulation: bool = True) -> bool:
    return torch.bfloat16 not in m.target.dtypes


@replaces("torch.cuda.get_device_capability")
def _get_device_capability(m: Migration, device: Any = None) -> tuple[int, int]:
    return divmod(_ARCHITECTURES[-1], 10) if _is_bf16_supported(m) else (7, 5)  # Scripts read 8 and up as bfloat16.


@replaces("torch.cuda.is_tf32_supported")
def _is_tf32_supported(m: Migration) -> bool:
    return _get_device_capability(m) >= (8, 0)


@replaces("torch.cuda.get_device_properties")
def _get_device_properties(m: Migration, device: Any = None) -> SimpleNamespace:
    name, (major, minor) = _get_device_name(m, device), _get_device_capability(m)
    return SimpleNamespace(
        name=name,
        major=major,
        minor=minor,
        total_memory=_stats(m, device).get("memory_total", 0),
        multi_processor_count=1,
        max_threads_per_multi_processor=2048,
        warp_size=32,
        gcnArchName=name,
        uuid=f"{m.target.name}-{_index(m, device)}",
        **dict.fromkeys(_UNKNOWN_PROPERTIES, 0),
    )


@replaces("torch.cuda.get_arch_list")
def _get_arch_list(m: Migration) -> list[str]:
    return [f"sm_{number}" for number in _ARCHITECTURES]


@replaces("torch.cuda.get_gencode_flags")
def _get_gencode_flags(m: Migration) -> str:
    return m.target.driver.get_gencode_flags() if m.target.has("get_gencode_flags") else ""


@replaces("torch.cuda.can_device_access_peer")
def _can_device_access_peer(m: Migration, device: Any, peer_device: Any) -> bool:
    if not m.target.has("can_device_access_peer"):
        return False
    return m.target.driver.can_device_access_peer(_index(m, device), _index(m, peer_device))


@replaces("torch.cuda.set_sync_debug_mode")
def _set_sync_debug_mode(m: Migration, debug_mode: int | str) -> None:
    mode = m.memory["sync_debug_mode"] = _SYNC_DEBUG_MODES[debug_mode] if isinstance(debug_mode, str) else debug_mode
    if m.target.has("set_sync_debug_mode"):
        m.target.driver.set_sync_debug_mode(mode)


@replaces("torch.cuda.get_sync_debug_mode")
def _get_sync_debug_mode(m: Migration) -> int:
    if m.target.is_hpu and (mode := os.environ.get("PT_ENABLE_HABANA_STREAMASYNC", "")).isdecimal():
        return int(mode)
    return m.memory.get("sync_debug_mode", 0)


@provides("torch.cuda.CudaError")
def _cuda_error(call: str, m: Migration) -> type:
    return RuntimeError


@replaces("torch.cuda.check_error")
def _check_error(m: Migration, res: int) -> None:
    if res != 0:
        raise RuntimeError(f"CUDA error code {res}")


replaces("torch.backends.cudnn.is_available", "torch.backends.cuda.is_built")(lambda m: True)
replaces("torch.backends.cudnn.version")(lambda m: 91002)
_forward("utilization")
_forward("memory_usage")


@wraps("torch.autograd.profiler.emit_nvtx")
def _emit_nvtx(m: Migration, call: str, original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    if self.enabled:
        m.note(call)
        self.enabled = False


@wraps("torch.profiler.profile")
def _profile(m: Migration, call: str, original: Any, self: Any, *, activities: Any = None, **kwargs: Any) -> None:
    if torch.profiler.ProfilerActivity.CUDA in (activities := list(activities or ())):
        m.note(call)
        activities = list(torch.profiler.supported_activities())
    original(self, activities=activities or None, **kwargs)


def watch_backend_flags(m: Migration, undo: ExitStack) -> None:
    """torch stores these flags on any build. This reports them, and passes TF32 on to the accelerator."""

    def watch(call: str, kind: Any) -> None:
        store = kind.__setattr__

        def set_flag(flags: Any, name: str, value: Any) -> None:
            store(flags, name, value)
            if is_script(sys._getframe(1)):
                wants_tf32 = (name, value) in (("allow_tf32", True), ("fp32_precision", "tf32"))
                acts = wants_tf32 and m.accelerator.enable_tf32(m.device())
                m.note(call, f"{name}={value} " + ("turns on TF32" if acts else f"has no effect on {m.target.name}"))

        assign(undo, kind, "__setattr__", set_flag)

    watch("torch.backends.cudnn", type(torch.backends.cudnn))
    watch("torch.backends.cuda.matmul", type(torch.backends.cuda.matmul))


def tell_version(undo: ExitStack) -> None:
    """Scripts parse `torch.version.cuda`. Installed packages choose their binaries by it, and read torch's own."""

    def is_told(frame: FrameType) -> bool:
        if is_script(frame) and is_installed(frame):
            return frame.f_code.co_name == "is_torch_tf32_available"  # transformers' `tf32=True` needs a version.
        return reads_for_script(frame)

    show(undo, torch.version, {"cuda": torch.version.cuda or "12.8"}, is_told)


# Memory


def _stats(m: Migration, device: Any) -> dict[str, Any]:
    return m.accelerator.get_device_stats(m.device(device))


def _used(m: Migration, device: Any) -> int:
    return _stats(m, device).get("memory_used", 0)


def _peak(m: Migration, device: Any) -> int:
    stats = _stats(m, device)
    # Where the device keeps no peak, the highest reading so far is the best answer.
    m.memory["peak"] = max(m.memory.get("peak", 0), stats.get("memory_used", 0))
    return stats.get("memory_peak", m.memory["peak"])


def _free_and_total(m: Migration, device: Any) -> tuple[int, int]:
    stats = _stats(m, device)
    total = stats.get("memory_total", 0)
    return max(0, total - stats.get("memory_used", 0)), total


_forward("memory_allocated", _used)
_forward("memory_reserved", _used)
_forward("memory_cached", _used, to="memory_reserved")
_forward("max_memory_allocated", _peak)
_forward("max_memory_reserved", _peak)
_forward("max_memory_cached", _peak, to="max_memory_reserved")
_forward("mem_get_info", _free_and_total)
_forward("reset_peak_memory_stats")
_forward("reset_max_memory_allocated", to="reset_peak_memory_stats")


@replaces("torch.cuda.memory_stats")
def _memory_stats(m: Migration, device: Any = None) -> dict[str, Any]:
    amounts = {"current": _used(m, device), "peak": _peak(m, device)}
    kinds = ("allocated", "active", "reserved")
    known = {f"{kind}_bytes.all.{when}": amounts[when] for kind in kinds for when in amounts}
    return defaultdict(int, known | _stats(m, device))  # CUDA has some hundred counters more.


@replaces("torch.cuda.memory_summary")
def _memory_summary(m: Migration, device: Any = None, abbreviated: bool = False) -> str:
    if m.target.has("memory_summary"):
        return m.target.driver.memory_summary(m.device(device))
    return "\n".join(f"{key}: {value}" for key, value in _stats(m, device).items())


@replaces("torch.cuda.list_gpu_processes")
def _list_gpu_processes(m: Migration, device: Any = None) -> str:
    reserved = (
        m.target.driver.memory_reserved(m.device(device)) if m.target.has("memory_reserved") else _used(m, device)
    )
    return f"{m.device(device)}\nprocess {os.getpid()} uses {reserved / 2**20:.3f} MB of memory"


@replaces("torch.cuda.empty_cache")
def _empty_cache(m: Migration) -> None:
    m.target.driver.empty_cache()


@replaces("torch.cuda.set_per_process_memory_fraction")
def _set_per_process_memory_fraction(m: Migration, fraction: float, device: Any = None) -> None:
    m.target.driver.set_per_process_memory_fraction(fraction, *([] if device is None else [_index(m, device)]))
