"""The simulated `habana_frameworks`. Names, defaults and rules follow release 1.19 of the public bridge."""

import os
import sys
from collections.abc import Sequence
from contextlib import contextmanager
from functools import cache
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch
import torch._dynamo
from torch import Tensor

from accel.simulation import gaudi_fused, hlml, streams
from accel.simulation.backend import trace_only
from accel.simulation.card import card, fail
from accel.simulation.drivers import Discrete, as_module, index_of
from accel.simulation.lazy import add_step_closure, is_lazy, mark_step

_ROOT = "habana_frameworks.torch"
_MODULE_ID = "HLS_MODULE_ID"


class HPU(Discrete):
    default_stream = staticmethod(streams.default_stream)
    _is_philox = False

    def synchronize(self) -> None:
        card.wait("synchronize()")

    def set_device(self, device: Any) -> None:
        # The first choice of a card stands, and its index in this process is 0.
        os.environ.setdefault(_MODULE_ID, _visible_modules()[index_of(device)])

    def is_bf16_supported(self) -> bool:
        return True

    def get_device_properties(self, device: Any = None) -> str:
        return f"(dramSize={card.kind.memory}, device_id={index_of(device)})"

    def get_arch_list(self) -> list[str]:
        return [self.get_device_name()]

    def can_device_access_peer(self, device: Any, peer_device: Any) -> bool:
        if index_of(device) == index_of(peer_device):
            fail(AssertionError, "A device is not its own peer")
        return True

    def set_sync_debug_mode(self, debug_mode: Any) -> None:
        os.environ["PT_ENABLE_HABANA_STREAMASYNC"] = str(debug_mode)

    def get_sync_debug_mode(self) -> int:
        return int(os.environ["PT_ENABLE_HABANA_STREAMASYNC"])  # The real one raises KeyError too.

    def get_rng_state(self, device: Any = "hpu") -> Tensor:
        return super().get_rng_state(self._generators_card(device))

    def set_rng_state(self, new_state: Tensor, device: Any = "hpu") -> None:
        super().set_rng_state(new_state, self._generators_card(device))

    def set_rng_ctx(self, rng_ctx: str = "philox") -> None:
        self._is_philox = True

    def unset_rng_ctx(self, rng_ctx: str = "philox") -> None:
        self._is_philox = False

    def _generators_card(self, device: Any) -> int:
        if index_of(device) != 0 and not self._is_philox:  # DTensor names the card by its rank.
            fail(RuntimeError, "The Gaudi bridge keeps random state for device 0 only")
        return 0

    def get_rng_state_all(self) -> list[Tensor]:
        return [self.get_rng_state()]

    def memory_stats(self, device: Any = None) -> dict[str, int]:
        memory = card.memory
        return {
            "Limit": card.kind.memory,
            "InUse": self.memory_allocated(device),
            "MaxInUse": memory.peak,
            "NumAllocs": memory.allocations,
            "NumFrees": memory.frees,
            "ActiveAllocs": memory.allocations - memory.frees,
            "MaxAllocSize": memory.largest,
        }

    def memory_summary(self, device: Any = None) -> str:
        return "\n".join(f"{key}: {value}" for key, value in self.memory_stats(device).items())

    def memory_reserved(self, device: Any = None) -> int:
        return self.memory_stats(device)["Limit"]  # The bridge takes the whole card at the start.

    max_memory_reserved = memory_cached = max_memory_cached = memory_reserved

    def memory_usage(self, device: Any = None) -> int:
        return self.memory_allocated(device)

    def utilization(self, device: Any = None) -> int:
        index_of(device)
        return 0

    @contextmanager
    def sdp_kernel(self, enable_recompute: bool = True) -> Any:
        yield {}  # Recomputation changes no result.


def _visible_modules() -> list[str]:
    return (os.environ.get("HABANA_VISIBLE_MODULES") or ",".join(map(str, range(card.count)))).split(",")


class HPUGraph(streams.Graph):
    def capture_begin(self, dry_run: bool = False) -> None:
        if not is_lazy():
            fail(RuntimeError, "HPU graphs need lazy mode. Set PT_HPU_LAZY_MODE=1, or use torch.compile")
        self._runs_while_capturing = not dry_run
        super().capture_begin()

    def replay(self, asynchronous: bool = False) -> None:
        super().replay()


class _Graphs:
    HPUGraph = HPUGraph
    is_current_stream_capturing = staticmethod(streams.is_current_stream_capturing)

    def graph(self, hpu_graph: Any, stream: Any = None, dry_run: bool = False) -> streams.Capture:
        return streams.Capture(hpu_graph, stream, dry_run=dry_run)

    def make_graphed_callables(
        self,
        callables: Any,
        sample_args: Any,
        warmups: int = 0,
        allow_unused_input: bool = False,
        asynchronous: bool = False,
        disable_tensor_cache: bool = False,
        dry_run: bool = False,
    ) -> Any:
        return callables


def initialize_distributed_hpu(
    world_size: int | None = None, rank: int | None = None, local_rank: int | None = None
) -> tuple[int, int, int]:
    names, given = ("WORLD_SIZE", "RANK", "LOCAL_RANK"), (world_size, rank, local_rank)
    from_mpi = [os.environ.get(f"OMPI_COMM_WORLD_{name}") for name in ("SIZE", "RANK", "LOCAL_RANK")]
    if None not in given:
        os.environ.update(zip(names, map(str, given), strict=True))
    elif None not in from_mpi and not all(name in os.environ for name in names):
        os.environ.update(zip(names, map(str, from_mpi), strict=True))
    world_size, rank, local_rank = (int(os.environ.get(name, -1 if "RANK" in name else 1)) for name in names)
    if _MODULE_ID not in os.environ and local_rank >= 0 and world_size > 1:
        if local_rank >= len(modules := _visible_modules()):
            fail(AssertionError, f"Local rank {local_rank} has no card: there are {len(modules)}")
        if card.owner is not None:
            card.caution("the card was in use before the ranks were given theirs, so it may be another rank's")
        os.environ[_MODULE_ID] = modules[local_rank]
    if rank >= 0:
        os.environ["ID"] = str(rank)
    return world_size, rank, local_rank


def _hpu_backend(graph_module: Any, example_inputs: list[Any], **kwargs: Any) -> Any:
    if is_lazy():
        fail(RuntimeError, "torch.compile needs Gaudi's eager mode. Set PT_HPU_LAZY_MODE=0")
    return trace_only(graph_module, example_inputs)


@cache
def device_module() -> ModuleType:
    return as_module(f"{_ROOT}.hpu", HPU())


def _modules() -> dict[str, dict[str, Any]]:
    hpu = vars(device_module())

    def pick(source: dict[str, Any], *words: str) -> dict[str, Any]:
        return {key: value for key, value in source.items() if key[0] != "_" and any(word in key for word in words)}

    fused = vars(gaudi_fused)
    below_root: dict[str, dict[str, Any]] = {
        "core": {"mark_step": mark_step, "add_step_closure": add_step_closure, "hpu": device_module()},
        "distributed": {},
        "distributed.hccl": {"initialize_distributed_hpu": initialize_distributed_hpu},
        "hpex": {},
        "hpex.kernels": pick(fused, "FusedSDPA"),
        "hpex.normalization": pick(fused, "FusedClipNorm"),
        "hpex.optimizers": pick(fused, "FusedAda", "FusedSGD", "FusedLamb"),
        "hpu": {},
        "hpu.events": pick(hpu, "Event"),
        "hpu.graphs": pick(vars(as_module("graphs", _Graphs())), ""),
        "hpu.memory": pick(hpu, "mem"),
        "hpu.random": pick(hpu, "seed", "rng"),
        "hpu.streams": pick(hpu, "stream", "Stream"),
        "utils": {},
        "utils.internal": {"is_lazy": is_lazy},
    }
    modules = {f"{_ROOT}.{name}": contents for name, contents in below_root.items()}
    return {"habana_frameworks": {}, _ROOT: {}, **modules, "pyhlml": pick(vars(hlml), "hlml", "HLML")}


class _Importer:
    """The modules load when they are imported, as the real ones do: that is when they read the environment."""

    def __init__(self) -> None:
        self._contents = _modules()

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in self._contents else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return device_module() if spec.name == f"{_ROOT}.hpu" else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(self._contents[module.__name__])
        if module.__name__ == _ROOT:
            for name in ("core", "distributed.hccl", "utils.internal", "hpu.events", "hpu.graphs"):
                __import__(f"{_ROOT}.{name}")
            if is_lazy():
                vars(device_module()).update(self._contents[f"{_ROOT}.hpu.graphs"])
            initialize_distributed_hpu()
        if module.__name__ == f"{_ROOT}.hpu":
            for name in ("memory", "random", "streams"):
                __import__(f"{_ROOT}.hpu.{name}")


def add_bridge() -> None:
    sys.meta_path.insert(0, _Importer())
    torch._dynamo.register_backend(_hpu_backend, name="hpu_backend")
