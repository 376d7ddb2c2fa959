"""nccl, xccl and hccl: gloo on the loopback interface, with the real backends' rules."""

import os
import sys
from collections.abc import Callable
from datetime import timedelta
from functools import cache, partialmethod
from typing import Any

import torch
import torch.cuda.nccl
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d

from accel.simulation.card import card, fail
from accel.simulation.kernels import tree_map
from accel.simulation.lazy import is_lazy
from accel.simulation.memory import host_view
from accel.simulation.pinning import unwatched_allocations


class _Work(dist.Work):
    """gloo's work, with a last step and a result that is on the device."""

    def __init__(self, parts: list[dist.Work], finish: Callable[[], None], result: Any) -> None:
        super().__init__()
        self._parts, self._result = parts, result
        self._finish = cache(finish)

    def is_completed(self) -> bool:
        return all(part.is_completed() for part in self._parts)

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        for part in self._parts:
            part.wait(timeout)
        self._finish()
        return True

    def get_future(self) -> Any:
        self.wait()  # A callback would run Python on gloo's threads, which can outlive the interpreter.
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(self._result)
        return future


class _Group(dist.ProcessGroup):
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        is_loaded = "habana_frameworks.torch" in sys.modules
        if card.kind.name == "hpu" and is_lazy() and not is_loaded:  # In eager mode, torch loads the bridge itself.
            fail(ValueError, "Invalid backend 'hccl': import habana_frameworks.torch.distributed.hccl first")
        if not dist.is_initialized():
            card.rank = rank
        self._store: dist.Store | None = store
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], timeout
        self._gloo = gloo(store, rank, size, options)
        self._name = ""
        # From this torch learns where to put the tensors of a barrier or of pickled objects.
        self._register_backend(card.device, dist.ProcessGroup.BackendType.CUSTOM, self._gloo)

    def getBackendName(self) -> str:
        return str(card.kind.backend)

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    @property
    def group_name(self) -> Any:
        return self._name

    def _on_host(self, value: Any) -> Any:
        if isinstance(value, Tensor) and not value.is_cpu:
            return host_view(value)
        if isinstance(value, Tensor) and "cpu:" not in dist.get_backend_config(self):
            fail(
                RuntimeError, f"No backend type associated with device type cpu: {card.kind.backend} needs the device's"
            )
        return value

    def _run(self, collective: str, *args: Any, opts: Any = None, is_coalesced: bool = False) -> Any:
        args = args if opts is None else (*args, opts)
        options = args[-1]
        averages = getattr(options, "reduceOp", None) == dist.ReduceOp.AVG
        if averages and card.kind.name == "hpu":
            fail(RuntimeError, "Unsupported ReduceOp for HCCL process group: sum, then divide by the world size")
        if averages:
            options.reduceOp = dist.ReduceOp.SUM
        with torch._C.DisableTorchFunction(), unwatched_allocations():
            on_host = tree_map(self._on_host, args)
            if collective in ("_allgather_base", "_reduce_scatter_base"):  # gloo alone minds their shapes.
                on_host = tree_map(lambda value: value.view(-1) if isinstance(value, Tensor) else value, on_host)
            # At the first collective, since set_device may come after init_process_group.
            check_card = _claim_card(self._store, self.rank()) if self._store else None
            self._store = None
            calls = [(*pair, options) for pair in zip(*on_host[:2], strict=True)] if is_coalesced else [on_host]
            parts = [getattr(self._gloo, collective)(*call) for call in calls]

        def finish() -> None:
            if check_card:
                check_card()
            if averages:
                tree_map(lambda result: result.div_(self.size()), on_host[0])

        return _Work(parts, finish, args[0])

    def barrier(self, opts: Any = None) -> Any:
        return self._gloo.barrier()

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> Any:
        return self._gloo.send(tree_map(self._on_host, tensors), peer, tag)

    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> Any:
        return self._gloo.recv(tree_map(self._on_host, tensors), peer, tag)


# By torch's name for each, of which some changed in 2.13, and gloo's.
_COLLECTIVES = {
    **{name: name for name in ("allreduce", "allreduce_coalesced", "allgather", "broadcast", "reduce", "gather")},
    **{name: name for name in ("scatter", "reduce_scatter", "alltoall", "alltoall_base")},
    **{name: name for name in ("_allgather_base", "_reduce_scatter_base")},
    "all_gather_single": "_allgather_base",
    "reduce_scatter_single": "_reduce_scatter_base",
    "all_to_all_single": "alltoall_base",
}
for _name, _collective in _COLLECTIVES.items():
    setattr(_Group, _name, partialmethod(_Group._run, _collective))
# DTensor's. For one that is missing here, torch calls gloo while it holds the GIL, and that can deadlock: gloo's worker
# asks for the GIL to free a tensor while it holds the lock of its queue.
for _name in ("all_gather_single_coalesced", "allgather_into_tensor_coalesced"):
    setattr(_Group, _name, partialmethod(_Group._run, "_allgather_base", is_coalesced=True))
for _name in ("reduce_scatter_single_coalesced", "reduce_scatter_tensor_coalesced"):
    setattr(_Group, _name, partialmethod(_Group._run, "_reduce_scatter_base", is_coalesced=True))


def _claim_card(store: dist.Store, rank: int) -> Callable[[], None] | None:
    """Returns a check that no other rank has this card, as after a forgotten `set_device`."""
    if card.kind.name == "hpu":
        claim = os.environ.get("HLS_MODULE_ID", f"any free card {rank % card.count}")
        fault = f"Device acquire failed: two ranks want one card. There are {card.count}, and HLS_MODULE_ID is {claim}"
    elif card.kind.name == "cuda":
        index = card.addressed if card.selected is None else card.selected
        claim = f"{index} of {os.environ.get('CUDA_VISIBLE_DEVICES')}"
        fault = f"Duplicate GPU detected: two ranks are on device {index}. Call set_device(local_rank) in each"
    else:
        return None
    # The first rank of a machine stands for it, so that several machines can be rehearsed on one.
    global_rank = os.environ.get("RANK", "0")
    key = f"card/{int(global_rank) - int(os.environ.get('LOCAL_RANK', global_rank))}/{claim}"
    store.add(key, 1)

    def check() -> None:
        if store.add(key, 0) > 1:
            fail(dist.DistBackendError, fault)

    return check


def register_backend(name: str) -> None:
    device_type = card.device.type
    dist.Backend.default_device_backend_map[device_type] = name
    if name == "hccl":
        dist.Backend.register_backend(name, _Group, devices=[device_type])
        return
    # torch builds nccl and xccl groups itself, so the name is changed at the last moment and nobody else sees it.
    dist.Backend.register_backend(f"sim{name}", _Group, devices=[device_type])
    dist.Backend.backend_capability[name] = [device_type]
    dist.Backend.backend_type_map[name] = dist.ProcessGroup.BackendType.CUSTOM

    def backends(config: Any) -> dict[str, str]:
        return {device: f"sim{name}" if real == name else real for device, real in config.device_backend_map.items()}

    distributed_c10d.BackendConfig.get_device_backend_map = backends  # type: ignore[method-assign, assignment]
    setattr(dist, f"is_{name}_available", lambda: True)
    if name == "nccl":  # torch logs it whenever a collective fails, and would hide that error with its own.
        torch.cuda.nccl.version = lambda: (0, 0, 0)
