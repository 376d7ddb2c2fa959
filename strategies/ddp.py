"""Data-parallel training: one process for each device, each with the whole model."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from accel.accelerators import Accelerator
from accel.distributed.cluster import Cluster
from accel.distributed.group import Group
from accel.distributed.launch import join
from accel.distributed.reducer import Reducer
from accel.distributed.supervisor import Membership
from accel.distributed.topology import Topology
from accel.errors import MisconfigurationException, RankMismatchError, on_all_ranks
from accel.strategies.collectives import Collectives

_BROADCAST_BYTES = 2**26
_groups: dict[tuple[Any, ...], "dist.ProcessGroup"] = {}


class DDPStrategy(Collectives):
    """`timeout` is how long a rank may keep the others waiting, as a timedelta or in seconds.

    Parameters without a gradient always work and gradients are always views of their bucket, so the three
    switches that torch has for those are accepted and change nothing.
    """

    single_process = False
    _name = "ddp"
    _private_variables: tuple[str, ...] = ()
    """Environment variables that the other ranks must not inherit."""
    _membership: Membership | None = None

    def __init__(
        self,
        *,
        process_group_backend: str | None = None,
        timeout: timedelta | float = timedelta(minutes=30),
        bucket_cap_mb: float = 25,
        broadcast_buffers: bool = True,
        overlap: bool = True,
        find_unused_parameters: bool = True,
        gradient_as_bucket_view: bool = True,
        static_graph: bool = False,
        **lacking: Any,
    ) -> None:
        if lacking:
            raise MisconfigurationException(
                f"{type(self).__name__} has no argument {next(iter(lacking))!r}. The Trainer's arguments choose the "
                "devices and the precision; for anything else, subclass the strategy."
            )
        self.timeout = timeout if isinstance(timeout, timedelta) else timedelta(seconds=timeout)
        if self.timeout <= timedelta(0) or bucket_cap_mb <= 0:
            raise MisconfigurationException(f"{type(self).__name__} needs a timeout and a bucket_cap_mb above zero.")
        self._requested_backend = process_group_backend
        self._bucket_bytes = int(bucket_cap_mb * 2**20)
        self._broadcast_buffers, self._overlap = broadcast_buffers, overlap

    def obstacle(self, accelerator: Accelerator, devices: int) -> str | None:
        own = accelerator.distributed_strategy
        if own is None:
            return "that device has no collectives. Pass devices=1 and strategy='auto'."
        if not dist.is_available():
            return "this build of torch has no torch.distributed. Pass devices=1 and strategy='auto'."
        from accel.strategies.registry import lookup

        return None if isinstance(self, lookup(own)) else f"that device needs strategy={own!r}, or 'auto'."

    def assign_devices(
        self, accelerator: Accelerator, parsed: Any, devices: list[torch.device], nodes: int, cluster: Cluster | None
    ) -> None:
        super().assign_devices(accelerator, parsed, devices, nodes, cluster)
        self.world_size = len(devices) * nodes
        if cluster:
            self.global_rank, self.local_rank, self.node_rank = cluster.rank, cluster.local_rank, cluster.node_rank
        self.process_group_backend = self._requested_backend or accelerator.distributed_backend(self.root_device)

    # Setting up.

    def setup_environment(self) -> None:
        self._membership = join(len(self.parallel_devices), self.num_nodes, self.timeout, self._private_variables)
        super().setup_environment()
        if not dist.is_initialized():
            self.init_process_group(self._membership.store)
        # Groups of our own, so that a stray collective of the user's can never pair with one of ours.
        topology = Topology(self.global_rank, self.world_size, self.global_rank, self.world_size)
        self.communicator = self._group = Group(topology, self._membership, self._new_group("host", "gloo"))
        self._device_group = self._new_group("device", self.process_group_backend)
        self._reducer = Reducer(self._device_group, self._bucket_bytes, self._group.waiting)
        self._modules: list[nn.Module] = []
        self._survey_modules()

    def init_process_group(self, store: "dist.Store") -> None:
        """Start torch's default process group. A vendor's strategy prepares its library here first."""
        dist.init_process_group(
            self.process_group_backend,
            store=store,
            rank=self.global_rank,
            world_size=self.world_size,
            timeout=self.timeout,
        )

    def _new_group(self, purpose: str, backend: str | None) -> "dist.ProcessGroup":
        key = (dist.group.WORLD, purpose, backend, self.timeout)
        if key not in _groups:
            _groups[key] = dist.new_group(backend=backend, timeout=self.timeout)
        return _groups[key]

    def setup_module(self, module: nn.Module) -> None:
        super().setup_module(module)
        self._take_weights_of_rank_zero(module, self._device_group)
        self._modules.append(module)
        self._survey_modules()

    def _survey_modules(self) -> None:
        layers = list(nn.ModuleList(self._modules).modules())
        sparse = (layer for layer in layers if isinstance(layer, (nn.Embedding, nn.EmbeddingBag)))
        self._sparse = {id(layer.weight) for layer in sparse if layer.sparse}
        self._buffer_owners = [layer for layer in layers if layer._buffers and self._broadcast_buffers]

    def _take_weights_of_rank_zero(self, module: nn.Module, group: "dist.ProcessGroup") -> None:
        tensors = list(chain(module.parameters(), module.buffers()))
        if any(map(nn.parameter.is_lazy, tensors)):
            raise on_all_ranks(
                MisconfigurationException("Lazy layers have no weights to share. Run one batch in setup().")
            )
        shapes = self.communicator.gather("comparing the models", [tuple(tensor.shape) for tensor in tensors])
        if odd := [rank for rank, own in enumerate(shapes) if own != shapes[0]]:
            message = f"Rank {odd[0]} built a model with other parameter shapes than rank 0. Build the same on each."
            raise on_all_ranks(RankMismatchError(message))
        self._broadcast_tensors(tensors, group)

    def _broadcast_tensors(self, tensors: Iterable[Tensor], group: "dist.ProcessGroup") -> None:
        batches: dict[torch.dtype, list[Tensor]] = {}

        def send(batch: list[Tensor]) -> None:
            flat = torch.cat([tensor.reshape(-1) for tensor in batch])
            dist.broadcast(flat.view(torch.uint8) if flat.dtype == torch.bool else flat, 0, group)
            if not self.is_global_zero:
                for tensor, part in zip(batch, flat.split([tensor.numel() for tensor in batch]), strict=True):
                    tensor.copy_(part.view(tensor.shape))

        with torch.no_grad(), self._group.waiting("the broadcast of rank 0's weights"):
            for tensor in tensors:
                if tensor.layout == torch.strided and tensor.numel():
                    batch = batches.setdefault(tensor.dtype, [])
                    batch.append(tensor.data)
                    if sum(member.nbytes for member in batch) > _BROADCAST_BYTES:
                        send(batches.pop(tensor.dtype))
            for batch in batches.values():
                send(batch)

    def teardown(self, module: nn.Module) -> None:
        self._modules = [other for other in self._modules if other is not module]
        self._survey_modules()
        self._reducer.close()
        super().teardown(module)

    def on_exception(self, error: BaseException) -> None:
        if self._membership:
            self._membership.fail(error)

    # Gradients.

    @contextmanager
    def reducing_gradients(self, parameters: list[Tensor], factor: float) -> Iterator[None]:
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        dense = [parameter for parameter in trained if id(parameter) not in self._sparse]
        self._reducer.begin(dense, lambda: factor, self._overlap and not self.communicates_in_backward)
        yield
        self.accelerator.mark_step()
        self._reducer.finish()
        for parameter in trained:
            if id(parameter) in self._sparse:
                self._sum_sparse(parameter, factor)

    def _sum_sparse(self, parameter: Tensor, factor: float) -> None:
        own = None if parameter.grad is None else parameter.grad.cpu() * factor
        parts = [part for part in self.communicator.gather("the sum of sparse gradients", own) if part is not None]
        parameter.grad = sum(parts[1:], parts[0]).to(parameter.device) if parts else None

    def sum_over_replicas(self, tensors: list[Tensor]) -> None:
        with torch.no_grad(), self._group.waiting("a sum over the replicas"):
            for tensor in tensors:
                dist.all_reduce(packed := tensor.contiguous(), group=self._device_group)
                tensor.copy_(packed)

    def sync_buffers(self) -> None:
        if self._buffer_owners:
            buffers = (
                buffer
                for owner in self._buffer_owners
                for name, buffer in owner._buffers.items()
                if buffer is not None and name not in owner._non_persistent_buffers_set
            )
            self._broadcast_tensors(buffers, self._device_group)
