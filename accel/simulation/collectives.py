"""nccl, xccl and hccl: gloo on the loopback interface, with the real backends' rules."""

from collections.abc import Callable
from datetime import timedelta
from functools import partialmethod
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d

from accel.simulation.card import card, fail
from accel.simulation.kernels import tree_map
from accel.simulation.memory import host_view


class _Group(dist.ProcessGroup):
    """Each collective is over when it returns. `async_op=True` hands back work that is already done."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg, arg-type]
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

    def _run(self, collective: str, *args: Any, opts: Any = None) -> Any:
        args = args if opts is None else (*args, opts)
        options = args[-1]
        averages = getattr(options, "reduceOp", None) == dist.ReduceOp.AVG
        if averages and card.kind.name == "hpu":
            fail(RuntimeError, "Unsupported ReduceOp for HCCL process group: sum, then divide by the world size")
        if averages:
            options.reduceOp = dist.ReduceOp.SUM
        with torch._C.DisableTorchFunction():
            on_host = tree_map(self._on_host, args)
            getattr(self._gloo, collective)(*on_host).wait()
            if averages:
                tree_map(lambda result: result.div_(self.size()), on_host[0])
        return _finished(args[0])

    def _run_each(self, collective: str, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Any:
        for output, tensor in zip(outputs, inputs, strict=True):
            self._run(collective, output, tensor, opts=opts)
        return _finished(outputs)

    def barrier(self, opts: Any = None) -> Any:  # type: ignore[override]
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


def _finished(result: Any) -> Any:
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    return torch._C._distributed_c10d._create_work_from_future(future)


def register_backend(name: str, before_joining: Callable[[dist.Store, int, int], None] | None = None) -> None:
    def create(store: dist.Store, rank: int, size: int, timeout: timedelta) -> _Group:
        if before_joining:
            before_joining(store, rank, size)
        return _Group(store, rank, size, timeout)

    device_type = card.device.type
    dist.Backend.default_device_backend_map[device_type] = name
    if name == "hccl":
        dist.Backend.register_backend(name, create, devices=[device_type])
        return
    # torch builds nccl and xccl groups itself, so the name is changed at the last moment and nobody else sees it.
    dist.Backend.register_backend(f"sim{name}", create, devices=[device_type])
    dist.Backend.backend_capability[name] = [device_type]
    dist.Backend.backend_type_map[name] = dist.ProcessGroup.BackendType.CUSTOM

    def backends(config: Any) -> dict[str, str]:
        return {device: f"sim{name}" if real == name else real for device, real in config.device_backend_map.items()}

    distributed_c10d.BackendConfig.get_device_backend_map = backends  # type: ignore[method-assign, assignment]
    setattr(dist, f"is_{name}_available", lambda: True)
