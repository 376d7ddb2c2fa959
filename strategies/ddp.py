"""Data-parallel training: one process for each device, each with the whole model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from accel.accelerators import Accelerator
from accel.distributed.cluster import PROGRAM, Cluster
from accel.distributed.drift import compare_optimizers, compare_weights
from accel.distributed.gloo import starting_batch_threads
from accel.distributed.graph import marks_behind
from accel.distributed.group import Group
from accel.distributed.launch import join
from accel.distributed.lockstep import Lockstep
from accel.distributed.reducer import Reducer
from accel.distributed.supervisor import Membership
from accel.distributed.tensors import broadcast_tensors, sum_sparse_gradient
from accel.distributed.topology import REPLICA_DIMENSION, Topology
from accel.errors import MisconfigurationException, RankMismatchError, on_all_ranks
from accel.internals import persistent_buffers
from accel.strategies.collectives import Collectives

_REDUCE_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}
_BACKWARD_ADVICE = "Every rank's loss must depend on the same gathers and synchronised layers, also at weight zero."
_groups: dict[tuple[Any, ...], "dist.ProcessGroup"] = {}


class DDPStrategy(Collectives):
    """One process for each device, each with the whole model. Their gradients are summed before each step.

    No gradient is sent until the last batch of an accumulation window, and a `grad` that you keep across `zero_grad` is
    never overwritten. The names "ddp_notebook", "ddp_find_unused_parameters_true" and
    "ddp_find_unused_parameters_false" mean "ddp".

    Args:
        process_group_backend: The `torch.distributed` backend for gradients. By default the accelerator's.
        timeout: How long a rank may keep the others waiting, as a timedelta or in seconds.
        bucket_cap_mb: The size of one message of gradients, in MiB.
        broadcast_buffers: Give all ranks the buffers of rank 0 after each step.
        overlap: Send gradients while the backward pass still runs. They wait if that pass has collectives of its own:
            `sync_batchnorm`, `sync_grads`, or an autograd Function named like a collective. For such a Function under
            another name, pass False on NCCL. With any hand-written Function, as in reentrant checkpointing, the host
            waits for the device once a step.
        reduce_dtype: "bfloat16" or "float16" halves the traffic, and rounds the gradients to that type. Not for FSDP.
        check_replicas: Stop if the ranks' optimizers or weights differ.
        find_unused_parameters: Has no effect: parameters without a gradient always work.
        gradient_as_bucket_view: Has no effect: a gradient is never in memory twice.
        static_graph: Has no effect.
        **lacking: Arguments that only Lightning has. One that asks for something is refused, with the way out.
    """

    single_process = False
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
        reduce_dtype: torch.dtype | str | None = None,
        check_replicas: bool = True,
        find_unused_parameters: bool = True,
        gradient_as_bucket_view: bool = True,
        static_graph: bool = False,
        **lacking: Any,
    ) -> None:
        if lacking:
            from accel.compat.strategy_arguments import refuse

            refuse(self, lacking)
        self.timeout = timeout if isinstance(timeout, timedelta) else timedelta(seconds=timeout)
        if self.timeout <= timedelta(0) or bucket_cap_mb <= 0:
            raise MisconfigurationException(f"{type(self).__name__} needs a timeout and a bucket_cap_mb above zero.")
        self._reduce_dtype = _REDUCE_DTYPES.get(str(reduce_dtype).removeprefix("torch."))
        if reduce_dtype is not None and self._reduce_dtype is None:
            raise MisconfigurationException(f"reduce_dtype is 'bfloat16', 'float16' or None, not {reduce_dtype!r}.")
        self._check_replicas = check_replicas
        self._modules: list[nn.Module] = []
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
        if cluster and cluster.launcher == PROGRAM:
            self.global_rank, self.world_size = cluster.rank, cluster.world_size
            self.node_rank, self.local_rank = divmod(cluster.rank, len(devices))
            self.num_nodes = cluster.world_size // len(devices)
        elif cluster:
            self.global_rank, self.local_rank, self.node_rank = cluster.rank, cluster.local_rank, cluster.node_rank
        self.process_group_backend = self._requested_backend or accelerator.distributed_backend(self.root_device)

    # Setting up.

    def setup_environment(self) -> None:
        self._membership = self.join_ranks()
        super().setup_environment()
        if not dist.is_initialized():
            self.init_process_group(self._membership.store)
        # Groups of our own, so that a stray collective of the user's can never pair with one of ours.
        hosts = self._new_group("host", "gloo")
        self._all_devices = self._new_group("device", self.process_group_backend)
        self._mesh = self._make_mesh()
        self._device_group = self._mesh.get_group(REPLICA_DIMENSION)
        self.communicator = self._group = Group(Topology.from_mesh(self._mesh), self._membership, hosts)
        self._lockstep = Lockstep(self._group, self._device_group, self.root_device)
        self._reducer = Reducer(self._device_group, self._bucket_bytes, self._reduce_dtype, self._group.waiting)
        self._hold([])

    def join_ranks(self) -> Membership:
        """Start the other ranks if nobody has, and meet them."""
        return join(len(self.parallel_devices), self.num_nodes, self.timeout, self._private_variables)

    def init_process_group(self, store: "dist.Store") -> None:
        """Start torch's default process group. A vendor's strategy prepares its library here first."""
        dist.init_process_group(
            self.process_group_backend,
            store=store,
            rank=self.global_rank,
            world_size=self.world_size,
            timeout=self.timeout,
        )

    def _new_group(self, purpose: str, backend: str | None, rows: Tensor | None = None) -> "dist.ProcessGroup":
        """Of all ranks, or of those in this rank's row."""
        if dist.get_backend() == "fake":  # torch's stand-in for absent ranks, which no real backend can join.
            backend = "fake"
        key = (dist.group.WORLD, purpose, backend, self.timeout)
        if key not in _groups:
            # Not beside a card: there loaders' workers fill the cores, and an exchange must not wait for them.
            with starting_batch_threads() if self.process_group_backend == "gloo" else nullcontext():
                if rows is None:
                    _groups[key] = dist.new_group(backend=backend, timeout=self.timeout)
                else:
                    _groups[key] = dist.new_subgroups_by_enumeration(rows.tolist(), self.timeout, backend)[0]
        return _groups[key]

    def _make_mesh(self) -> "dist.DeviceMesh":
        return dist.DeviceMesh.from_group(self._all_devices, self.root_device.type, mesh_dim_names=(REPLICA_DIMENSION,))

    def _grid(self, shape: tuple[int, int], names: tuple[str, str]) -> "dist.DeviceMesh":
        """All ranks in rows of consecutive ones."""
        ranks, backend = torch.arange(self.world_size, device="cpu").view(shape), self.process_group_backend
        groups = [
            self._new_group(f"columns {shape}", backend, ranks.T),
            self._new_group(f"rows {shape}", backend, ranks),
        ]
        return dist.DeviceMesh.from_group(groups, self.root_device.type, ranks, mesh_dim_names=names)

    def setup_module(self, module: nn.Module) -> None:
        super().setup_module(module)
        self._check_models(module)
        self._broadcast_alike([*module.parameters(), *module.buffers()], self._device_group)
        self._hold([*self._modules, module])

    def _hold(self, modules: list[nn.Module]) -> None:
        self._modules = list(dict.fromkeys(modules))
        layers = list(dict.fromkeys(layer for module in modules for layer in module.modules()))
        tables = (layer for layer in layers if isinstance(layer, (nn.Embedding, nn.EmbeddingBag)))
        self._sparse = {id(table.weight) for table in tables if table.sparse}
        # A layer that is not torch's own may have a buffer that is still None.
        owners = (each for each in layers if persistent_buffers(each) or not type(each).__module__.startswith("torch."))
        self._buffer_owners = list(owners) if self._broadcast_buffers else []

    def _check_models(self, module: nn.Module) -> None:
        tensors = list(chain(module.parameters(), module.buffers()))
        if any(map(nn.parameter.is_lazy, tensors)):
            raise on_all_ranks(
                MisconfigurationException("Lazy layers have no weights to share. Run one batch in setup().")
            )
        self._check_shapes([tuple(tensor.shape) for tensor in tensors])

    def _check_shapes(self, shapes: list[Any]) -> None:
        differs = shapes != self.communicator.broadcast("comparing the models", shapes)
        if odd := [
            rank for rank, own in enumerate(self.communicator.gather("comparing the models", differs or None)) if own
        ]:
            message = f"Rank {odd[0]} built a model with other parameter shapes than rank 0. Build the same on each."
            raise on_all_ranks(RankMismatchError(message))

    def _broadcast_alike(self, tensors: list[Tensor], group: "dist.ProcessGroup") -> None:
        with self._group.waiting("the broadcast of rank 0's weights"):
            broadcast_tensors(tensors, group)

    def teardown(self, module: nn.Module) -> None:
        self._hold([other for other in self._modules if other is not module])
        self._reducer.forget_layouts()
        super().teardown(module)

    def wrap_step(self, step: Callable[..., Any], module: nn.Module | None = None) -> Callable[..., Any]:
        if not self.shares_statistics or self.lightning_module is None:
            return step

        def step_in_lockstep(*args: Any, **kwargs: Any) -> Any:
            if not self.lightning_module.trainer.training:  # In evaluation a rank without a batch runs no step.
                return step(*args, **kwargs)
            with self._lockstep.step():
                return step(*args, **kwargs)

        return step_in_lockstep

    def on_exception(self, error: BaseException) -> None:
        if self._membership:
            self._membership.fail(error)

    # Gradients.

    def backward(self, loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> None:
        if self.communicates_in_backward:
            marks = marks_behind(loss)
            names = [mark.what for mark in marks]
            self._lockstep.require_same("what their losses depend on", names, _BACKWARD_ADVICE)
        else:
            self._reducer.plan_backward(loss)
        super().backward(loss, optimizer, *args, **kwargs)

    @contextmanager
    def reducing_gradients(self, parameters: list[Tensor], factor: float) -> Iterator[None]:
        trained = {id(parameter): parameter for parameter in parameters if parameter.requires_grad}
        sparse = [trained.pop(key) for key in list(trained) if key in self._sparse] if self._sparse else []
        with self._reducer.reducing(list(trained.values()), factor, self._overlap):
            yield
            self.accelerator.mark_step()
        for parameter in sparse:
            with torch.no_grad(), self._group.waiting("the sum of sparse gradients"):
                sum_sparse_gradient(parameter, factor, self._device_group)

    def sum_over_replicas(self, tensors: list[Tensor]) -> None:
        with torch.no_grad(), self._group.waiting("a sum over the replicas"):
            for tensor in tensors:
                dist.all_reduce(packed := tensor.contiguous(), group=self._device_group)
                tensor.copy_(packed)

    # Keeping the replicas alike.

    def sync_buffers(self) -> None:
        if self._buffer_owners:
            buffers = (buffer for owner in self._buffer_owners for buffer in persistent_buffers(owner).values())
            with self._group.waiting("the broadcast of rank 0's buffers"):
                broadcast_tensors(buffers, self._device_group)

    def check_optimizers(self, optimizers: list[Optimizer]) -> None:
        if self._check_replicas and self.world_size > 1:
            compare_optimizers(optimizers, self._modules, self.communicator)

    def check_weights(self, module: nn.Module) -> None:
        if self._check_replicas and self.world_size > 1:
            # A DTensor has a mesh, and each rank holds another part of it.
            copies = {name: each for name, each in module.named_parameters() if not hasattr(each, "device_mesh")}
            compare_weights(copies, self.communicator)
