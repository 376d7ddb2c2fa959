"""Tensor parallelism, alone or together with sharding."""

from collections.abc import Callable
from datetime import timedelta
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from accel.accelerators import Accelerator
from accel.data.batches import leaves
from accel.distributed.cluster import Cluster
from accel.distributed.lockstep import Lockstep
from accel.distributed.topology import REPLICA_DIMENSION
from accel.errors import MisconfigurationException, RankMismatchError, on_all_ranks
from accel.randomness import get_host_state, set_host_state
from accel.strategies.fsdp import FSDPStrategy
from accel.strategies.fsdp_arguments import is_count
from accel.strategies.shards import bit_sum

_TENSOR_DIMENSION = "tensor_parallel"
_ONE_COPY = ("FULL_SHARD", "SHARD_GRAD_OP")
_OTHER_BATCHES = (
    "The ranks of one replica got different inputs, and tensor parallelism would mix them up. A dataset or sampler "
    "that shards itself must go by device_mesh['data_parallel'].get_local_rank() and .size(), not by the global rank; "
    "and random numbers must come from the global generators or a fixed seed. If the difference is intended, pass "
    "check_replicas=False to the strategy."
)


def _function_first(init: Callable[..., None]) -> Callable[..., None]:
    """Fabric's class takes `parallelize_fn` as its first argument, and the Trainer's has none."""

    @wraps(init)
    def either_order(self: Any, *args: Any, **kwargs: Any) -> None:
        if args and callable(args[0]):
            return init(self, *args[1:], parallelize_fn=args[0], **kwargs)
        return init(self, *args, **kwargs)

    return either_order


class ModelParallelStrategy(FSDPStrategy):
    """Tensor parallelism: arranges the ranks as replicas, each of several consecutive ranks.

    The module applies torch's tensor-parallel plan in `configure_model`, from `self.device_mesh["tensor_parallel"]`.
    What it does not shard over `device_mesh["data_parallel"]`, the strategy does, as `FSDPStrategy` would.

    Args:
        data_parallel_size: The replicas. "auto" takes the rest of the ranks; if both sizes are, each node is a replica.
        tensor_parallel_size: The ranks in each replica, or "auto" for the rest.
        save_distributed_checkpoint: False saves one file with whole tensors, in place of a folder of shards.
        process_group_backend: As for `DDPStrategy`.
        timeout: As for `DDPStrategy`.
        parallelize_fn: Under an Engine, `setup` calls it with the module and the mesh, to apply the plan.
        **kwargs: As for `FSDPStrategy`.
    """

    @_function_first
    def __init__(
        self,
        data_parallel_size: Any = "auto",
        tensor_parallel_size: Any = "auto",
        save_distributed_checkpoint: bool = True,
        process_group_backend: str | None = None,
        timeout: timedelta | float = timedelta(minutes=30),
        *,
        parallelize_fn: Callable[[Any, DeviceMesh], nn.Module] | None = None,
        **kwargs: Any,
    ) -> None:
        self._sizes = {"data_parallel_size": data_parallel_size, "tensor_parallel_size": tensor_parallel_size}
        for name, size in self._sizes.items():
            if size != "auto" and not is_count(size):
                raise MisconfigurationException(f"{name} is 'auto' or a whole number from 1 up, not {size!r}.")
        if "device_mesh" in kwargs or kwargs.get("sharding_strategy", "FULL_SHARD") not in _ONE_COPY:
            raise MisconfigurationException(
                "ModelParallelStrategy makes its own mesh from data_parallel_size and tensor_parallel_size, and its "
                "sharding_strategy is 'FULL_SHARD' or 'SHARD_GRAD_OP'."
            )
        kwargs.setdefault("state_dict_type", "sharded" if save_distributed_checkpoint else "full")
        super().__init__(process_group_backend=process_group_backend, timeout=timeout, **kwargs)
        self._parallelize = parallelize_fn

    def assign_devices(
        self, accelerator: Accelerator, parsed: Any, devices: list[torch.device], nodes: int, cluster: Cluster | None
    ) -> None:
        super().assign_devices(accelerator, parsed, devices, nodes, cluster)
        replicas, each = self._sizes.values()
        if each == "auto":
            each = max(1, self.world_size // (self.num_nodes if replicas == "auto" else replicas))
        replicas = max(1, self.world_size // each) if replicas == "auto" else replicas
        if replicas * each != self.world_size:
            raise MisconfigurationException(
                f"data_parallel_size={replicas} times tensor_parallel_size={each} is {replicas * each} ranks, and the "
                f"run has {self.world_size}. Make the two agree, through the sizes or `devices`."
            )
        self.data_parallel_size, self.tensor_parallel_size = replicas, each

    def _make_mesh(self) -> DeviceMesh:
        return self._grid((self.data_parallel_size, self.tensor_parallel_size), (REPLICA_DIMENSION, _TENSOR_DIMENSION))

    def _data_mesh(self, module: nn.Module) -> DeviceMesh:
        return self._mesh[REPLICA_DIMENSION]

    @property
    def _replica(self) -> "dist.ProcessGroup":
        return self._mesh.get_group(_TENSOR_DIMENSION)

    def setup_module(self, module: nn.Module) -> None:
        if self._parallelize is not None and not self.has_sharded(module):
            with self.configuring(module):
                if self._parallelize(module, self._mesh) not in (module, None):
                    raise MisconfigurationException("parallelize_fn must change its module in place, and return it.")
        is_split = any(isinstance(parameter, DTensor) for parameter in module.parameters())
        if self.tensor_parallel_size > 1 and self.lightning_module is not None and not is_split:
            raise MisconfigurationException(
                f"tensor_parallel_size is {self.tensor_parallel_size}, but no layer is split, so those ranks would "
                "repeat each other's work. In configure_model, call parallelize_module(layer, "
                "self.device_mesh['tensor_parallel'], plan). Or use strategy='fsdp'."
            )
        super().setup_module(module)
        self._share_generators()

    def _share_generators(self) -> None:
        """The ranks of a replica must draw the same samples and dropout masks, however they were seeded."""
        device = self.root_device
        own = get_host_state(), self.accelerator.get_rng_state(device)
        states = self.communicator.gather_replicas("the replicas' random generators", own)
        host, on_device = states[self.communicator.topology.replica]
        set_host_state(host)
        self.accelerator.set_rng_state(on_device, device)

    def wrap_step(self, step: Callable[..., Any], module: nn.Module | None = None) -> Callable[..., Any]:
        sharded_step = super().wrap_step(step, module)
        if self.tensor_parallel_size == 1 or not self._check_replicas:
            return sharded_step
        replica = Lockstep(self._group, self._replica, self.root_device)

        def checked_step(*args: Any, **kwargs: Any) -> Any:
            tensors = (leaf for leaf in leaves((args, kwargs)) if type(leaf) is Tensor and leaf.layout == torch.strided)
            zero = torch.zeros((), dtype=torch.int32, device=self.root_device)
            total = torch.stack([zero, *(bit_sum(tensor.detach()).to(self.root_device) for tensor in tensors)]).sum()
            lowest, highest = replica.extremes_on_device("comparing a replica's inputs", total, zero)
            if self.communicator.any("comparing the replicas' inputs", lowest != highest):
                raise on_all_ranks(RankMismatchError(_OTHER_BATCHES))
            return sharded_step(*args, **kwargs)

        return checked_step
