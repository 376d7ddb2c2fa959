"""The simulated `torch.cuda`, `torch.xpu` and `torch.mps`: a class for each, whose attributes become the module's."""

import sys
import warnings
from collections.abc import Iterable
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from accel.simulation import randomness, streams
from accel.simulation.card import card, fail


def as_module(name: str, source: Any) -> ModuleType:
    module = ModuleType(name, "Simulated by accel.")
    vars(module).update({key: getattr(source, key) for key in dir(source) if not key.startswith("__")})
    return module


def index_of(device: Any) -> int:
    if isinstance(device, (str, torch.device)):
        device = torch.device(device)
        if device.type not in (card.device.type, card.kind.name):
            fail(ValueError, f"Expected a {card.kind.name} device, but got: {device}")
        device = device.index
    card.acquire()
    if device is None:
        return card.selected or 0
    card.check_index(device)
    return device


class Plugin:
    """What torch asks of any device that is plugged in, whether the vendor's module has it or not."""

    def is_available(self) -> bool:
        return True

    def device_count(self) -> int:
        return card.count

    def is_initialized(self) -> bool:
        return card.owner is not None and not card.in_bad_fork()

    def current_device(self) -> int:
        selected = index_of(None)
        # FSDP and others in torch compare this with their tensors' index, which is always 0 here.
        return 0 if sys._getframe(1).f_globals.get("__name__", "").startswith("torch.") else selected

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]

    def manual_seed(self, seed: int) -> None:
        card.generator.manual_seed(int(seed))

    def manual_seed_all(self, seed: int) -> None:
        self.manual_seed(seed)

    def seed(self) -> None:
        card.generator.seed()

    def get_rng_state(self, device: Any = None) -> Tensor:
        index_of(device)
        return randomness.get_state()

    def set_rng_state(self, new_state: Tensor, device: Any = None) -> None:
        index_of(device)
        randomness.set_state(new_state)

    def _is_in_bad_fork(self) -> bool:
        return card.in_bad_fork()


class MPS(Plugin):
    class Event(streams.Event):
        def record(self) -> None:  # type: ignore[override]
            super().record()

        def wait(self) -> None:  # type: ignore[override]
            pass

    def synchronize(self) -> None:
        card.wait("synchronize()")

    def empty_cache(self) -> None:
        pass

    def set_per_process_memory_fraction(self, fraction: float) -> None:
        card.memory.allowed_fraction = fraction or float("inf")  # Zero lifts the limit.

    def current_allocated_memory(self) -> int:
        return card.memory.used

    def driver_allocated_memory(self) -> int:
        return card.memory.used

    def recommended_max_memory(self) -> int:
        return card.kind.memory


class Discrete(Plugin):
    """What CUDA, XPU and Gaudi have in common. There is no caching allocator, so reserved means used."""

    _initialized = True  # Without this, activation checkpointing would not replay the device's random numbers.
    Event: type = streams.Event
    Stream = streams.Stream
    StreamContext = streams.StreamContext
    stream = staticmethod(streams.stream)
    set_stream = staticmethod(streams.set_stream)
    current_stream = staticmethod(streams.current_stream)

    def init(self) -> None:
        card.acquire()

    def set_device(self, device: Any) -> None:
        if not isinstance(device, int) or device >= 0:
            card.selected = index_of(device)

    @contextmanager
    def device(self, device: Any) -> Any:
        previous = card.selected
        self.set_device(device)
        try:
            yield
        finally:
            card.selected = previous

    def get_device_name(self, device: Any = None) -> str:
        index_of(device)
        return card.kind.product

    def get_gencode_flags(self) -> str:
        return ""

    def initial_seed(self) -> int:
        return card.generator.initial_seed()

    def seed_all(self) -> None:
        self.seed()

    def get_rng_state_all(self) -> list[Tensor]:
        return [self.get_rng_state()] * card.count

    def set_rng_state_all(self, new_states: Iterable[Tensor]) -> None:
        self.set_rng_state(list(new_states)[index_of(None)])

    def memory_allocated(self, device: Any = None) -> int:
        index_of(device)
        return card.memory.used

    def max_memory_allocated(self, device: Any = None) -> int:
        index_of(device)
        return card.memory.peak

    def memory_reserved(self, device: Any = None) -> int:
        return self.memory_allocated(device)

    def max_memory_reserved(self, device: Any = None) -> int:
        return self.max_memory_allocated(device)

    def mem_get_info(self, device: Any = None) -> tuple[int, int]:
        return card.kind.memory - self.memory_allocated(device), card.kind.memory

    def reset_peak_memory_stats(self, device: Any = None) -> None:
        card.memory.peak = self.memory_allocated(device)

    def reset_accumulated_memory_stats(self, device: Any = None) -> None:
        card.memory.allocations -= card.memory.frees
        card.memory.frees = 0


class _GPU(Discrete):
    is_current_stream_capturing = staticmethod(streams.is_current_stream_capturing)

    def synchronize(self, device: Any = None) -> None:
        index_of(device)
        card.wait("synchronize()")

    def is_bf16_supported(self, including_emulation: bool = True) -> bool:
        return True

    def is_tf32_supported(self) -> bool:
        return True

    def empty_cache(self) -> None:
        pass

    def set_per_process_memory_fraction(self, fraction: float, device: Any = None) -> None:
        if not 0 <= fraction <= 1:
            fail(ValueError, f"Invalid fraction value: {fraction}. Allowed range: 0~1")
        card.memory.allowed_fraction = fraction

    def get_per_process_memory_fraction(self, device: Any = None) -> float:
        return card.memory.allowed_fraction

    def memory_stats(self, device: Any = None) -> dict[str, int]:
        sizes = {"current": self.memory_allocated(device), "peak": self.max_memory_allocated(device)}
        pools = ("allocated", "reserved", "active", "requested")
        return {f"{pool}_bytes.all.{when}": size for pool in pools for when, size in sizes.items()}

    def graph_pool_handle(self) -> tuple[int, int]:
        return 0, 0

    def make_graphed_callables(
        self,
        callables: Any,
        sample_args: Any,
        num_warmup_iters: int = 3,
        allow_unused_input: bool = False,
        pool: Any = None,
    ) -> Any:
        return callables


class _GPUGraph(streams.Graph):
    def __init__(self, keep_graph: bool = False) -> None:
        super().__init__()

    def capture_begin(self, pool: Any = None) -> None:
        if streams.current_stream() == streams.default_stream():
            fail(RuntimeError, "Graphs must be captured on a non-default stream")
        super().capture_begin()


class CUDA(_GPU):
    CUDAGraph = _GPUGraph
    OutOfMemoryError = torch.OutOfMemoryError
    default_stream = staticmethod(streams.default_stream)

    class Event(streams.Event):
        def __init__(
            self,
            enable_timing: bool = False,
            blocking: bool = False,
            interprocess: bool = False,
            external: bool = False,
        ) -> None:
            super().__init__(enable_timing)

    def graph(
        self, cuda_graph: _GPUGraph, pool: Any = None, stream: Any = None, capture_error_mode: str = "global"
    ) -> streams.Capture:
        return streams.Capture(cuda_graph, stream)

    def get_device_capability(self, device: Any = None) -> tuple[int, int]:
        index_of(device)
        return 8, 0

    def get_device_properties(self, device: Any = None) -> SimpleNamespace:
        name = self.get_device_name(device)
        return SimpleNamespace(name=name, total_memory=card.kind.memory, major=8, minor=0, multi_processor_count=108)

    def get_arch_list(self) -> list[str]:
        return ["sm_80"]

    def can_device_access_peer(self, device: Any, peer_device: Any) -> bool:
        return index_of(device) != index_of(peer_device)

    def memory_summary(self, device: Any = None, abbreviated: bool = False) -> str:
        return "\n".join(f"{key}: {size}" for key, size in self.memory_stats(device).items())

    def reset_max_memory_allocated(self, device: Any = None) -> None:
        self.reset_peak_memory_stats(device)

    def set_sync_debug_mode(self, debug_mode: int | str) -> None:
        level = _SYNC_MODES.index(debug_mode) if isinstance(debug_mode, str) else debug_mode
        card.on_sync = _SYNC_REACTIONS[level]

    def get_sync_debug_mode(self) -> int:
        return _SYNC_REACTIONS.index(card.on_sync)


_SYNC_MODES = ("default", "warn", "error")
_SYNC_REACTIONS = (
    None,
    lambda cause: warnings.warn(f"called a synchronizing CUDA operation: {cause}", stacklevel=1),
    lambda cause: fail(RuntimeError, f"called a synchronizing CUDA operation: {cause}"),
)


class XPU(_GPU):
    XPUGraph = _GPUGraph

    def graph(self, xpu_graph: _GPUGraph, pool: Any = None, stream: Any = None) -> streams.Capture:
        return streams.Capture(xpu_graph, stream)

    def get_device_capability(self, device: Any = None) -> dict[str, Any]:
        return vars(self.get_device_properties(device))

    def get_device_properties(self, device: Any = None) -> SimpleNamespace:
        features = ("fp16", "fp64", "atomic64", "bfloat16_conversions", "subgroup_matrix_multiply_accumulate")
        return SimpleNamespace(
            name=self.get_device_name(device),
            type="gpu",
            total_memory=card.kind.memory,
            gpu_eu_count=448,
            gpu_subslice_count=56,
            **{f"has_{feature}": True for feature in features},
        )

    def get_arch_list(self) -> list[str]:
        return ["pvc"]

    def can_device_access_peer(self, device: Any, peer: Any) -> bool:
        return index_of(device) != index_of(peer)


def device_module(name: str) -> ModuleType:
    module = as_module(f"torch.sim{name}", {"cuda": CUDA, "xpu": XPU, "mps": MPS}[name]())
    real = getattr(torch, name)
    for key in set(dir(module)) - set(dir(Plugin)) - set(dir(real)):
        delattr(module, key)  # This release of torch does not have it yet.
    return module
