"""Fully sharded training, for models that outgrow one device."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from accel.accelerators import Accelerator
from accel.checkpoint.sharded import save_sharded
from accel.checkpoint.storage import any_path
from accel.distributed.cluster import Cluster
from accel.distributed.supervisor import Membership
from accel.errors import MisconfigurationException
from accel.randomness import PrivateRandomness, get_host_state
from accel.strategies import blocks, fsdp_arguments, registry, shard_checks, sharded_backward
from accel.strategies.base import Strategy, parameters_of, scale_gradients
from accel.strategies.blocks import Policy
from accel.strategies.ddp import DDPStrategy
from accel.strategies.replacements import noting_replacements
from accel.strategies.sharding import Root
from accel.strategies.shards import Weight, holder_of, local, total_norm

_ROOT = "accel_fsdp_root"
"""The key of a sharded module's Root in its `__dict__`. As an attribute it would become a child of the module."""


class FSDPStrategy(DDPStrategy):
    """Shards weights, gradients and optimizer state with `fully_shard`, one block at a time.

    A policy is a set of module classes or class names, or a function of a module.

    The policies of `torch.distributed.fsdp.wrap` work too.

    Args:
        auto_wrap_policy: The blocks that are gathered one at a time. By default those that the module has sharded
            itself, or else the members of the outermost `ModuleList`s and `Sequential`s.
        activation_checkpointing_policy: The layers that are computed again in the backward pass.
        sharding_strategy: "FULL_SHARD", or "SHARD_GRAD_OP" to keep a block's weights from forward to backward.
            "HYBRID_SHARD" and "_HYBRID_SHARD_ZERO2" are those two with several copies of the model. "NO_SHARD" has a
            copy on each rank.
        state_dict_type: "full" saves one file, and "sharded" a folder, with `torch.distributed.checkpoint`.
        device_mesh: For the hybrid forms: the copies and the ranks in each, or a `DeviceMesh`. By default a copy on
            each node.
        cpu_offload: True, or torch's `CPUOffload`, keeps the shards on the CPU.
        mixed_precision: By default it follows `precision`; False gathers float32. Or torch's `MixedPrecisionPolicy` or
            `MixedPrecision`, or a dict with `param_dtype` and `reduce_dtype`. 16-bit weights are cast back to float32
            for torch's norms, parametrizations, `Bilinear` and `EmbeddingBag`, and for a linear layer or convolution
            that is called with autocast off. A hook's call of the module runs under autocast too.
        activation_checkpointing: Another name for `activation_checkpointing_policy`.
        use_orig_params: Refused if False: parameters are never flattened.
        **kwargs: As for `DDPStrategy`.
    """

    sharded = communicates_in_backward = True

    def __init__(
        self,
        *,
        auto_wrap_policy: Policy | None = None,
        activation_checkpointing_policy: Policy | None = None,
        sharding_strategy: Any = "FULL_SHARD",
        state_dict_type: str = "full",
        device_mesh: Sequence[int] | DeviceMesh | None = None,
        cpu_offload: Any = None,
        mixed_precision: Any = None,
        activation_checkpointing: Policy | None = None,
        use_orig_params: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if self._reduce_dtype is not None:
            raise MisconfigurationException(
                "FSDPStrategy takes reduce_dtype inside mixed_precision=MixedPrecisionPolicy(...). Leave it out here."
            )
        if state_dict_type not in ("full", "sharded"):
            raise MisconfigurationException(f"state_dict_type is 'full' or 'sharded', not {state_dict_type!r}.")
        if not use_orig_params:
            raise MisconfigurationException("accel never flattens the parameters. Leave use_orig_params out.")
        if activation_checkpointing and activation_checkpointing_policy:
            raise MisconfigurationException("activation_checkpointing is activation_checkpointing_policy. Pass one.")
        self._wrap_policy = auto_wrap_policy
        self._checkpointing_policy = activation_checkpointing_policy or activation_checkpointing
        self._layout = fsdp_arguments.Layout(sharding_strategy, device_mesh)
        self._offloads = fsdp_arguments.offloads(cpu_offload)
        self._requested_policy = fsdp_arguments.precision_policy(mixed_precision)
        self._policy = self._requested_policy or MixedPrecisionPolicy()
        self.state_dict_type = state_dict_type

    def obstacle(self, accelerator: Accelerator, devices: int) -> str | None:
        if not accelerator.supports_fsdp or accelerator.distributed_strategy is None:
            return "accel does not shard on that device. Pass strategy='auto'."
        return None

    def assign_devices(
        self, accelerator: Accelerator, parsed: Any, devices: list[torch.device], nodes: int, cluster: Cluster | None
    ) -> None:
        super().assign_devices(accelerator, parsed, devices, nodes, cluster)
        self._shape = self._layout.shape(self.world_size, self.num_nodes)
        # The accelerator's own strategy knows how to start the vendor's library.
        own = registry.lookup(accelerator.distributed_strategy or "ddp")
        vendor = own() if issubclass(own, DDPStrategy) and not issubclass(own, FSDPStrategy) else DDPStrategy()
        vendor.assign_devices(accelerator, parsed, devices, nodes, cluster)
        vendor.timeout, vendor.process_group_backend = self.timeout, self.process_group_backend
        self._vendor = vendor

    def assign_precision(self, precision: str) -> None:
        dtype = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}.get(precision)
        # Inputs stay as they are, as on one device: autocast narrows them only where that is safe.
        own = MixedPrecisionPolicy(dtype, dtype and torch.float32, cast_forward_inputs=False)
        self._policy = self._requested_policy or own

    # Setting up.

    def join_ranks(self) -> Membership:
        return self._vendor.join_ranks()

    def init_process_group(self, store: "dist.Store") -> None:
        self._vendor.init_process_group(store)

    def setup_environment(self) -> None:
        super().setup_environment()
        self.device_mesh = self._mesh
        if self._layout.mesh is not None:
            self.device_mesh = self._layout.mesh
        elif self._shape is not None:
            self.device_mesh = self._grid(self._shape, ("replicate", "shard"))

    def has_sharded(self, module: nn.Module) -> bool:
        return _ROOT in vars(module)

    @contextmanager
    def configuring(self, module: nn.Module) -> Iterator[None]:
        """The module may shard itself here, and every rank must cut its shards from the weights of rank 0."""
        self._share_whole_weights(module)
        state = self.communicator.broadcast("configuring the model", get_host_state())
        try:
            with noting_replacements(module), nullcontext() if self.is_global_zero else PrivateRandomness(state):
                yield
        except NotImplementedError as error:
            if "non-contiguous" not in str(error):
                raise
            raise blocks.layout_error("a parameter") from error

    def _share_whole_weights(self, module: nn.Module) -> None:
        # The model may not fit one device, so it stays where it is until each block has been cut up.
        tensors = [each for each in (*module.parameters(), *module.buffers()) if not isinstance(each, DTensor)]
        tensors = [each for each in tensors if not each.is_meta and not nn.parameter.is_lazy(each)]
        self._check_shapes([(tuple(each.shape), each.is_cpu) for each in tensors])
        self._broadcast_alike([each for each in tensors if each.is_cpu], self._group.process_group)
        self._broadcast_alike([each for each in tensors if not each.is_cpu], self._all_devices)

    def setup_module(self, module: nn.Module) -> None:
        if not self.has_sharded(module):  # It stays sharded, for the next run.
            with noting_replacements(module):
                vars(module)[_ROOT] = self._shard(module)
        root = vars(module)[_ROOT]
        if not root.change_policy(self._policy) and root.narrow_dtype:
            raise MisconfigurationException(
                f"Another run or Engine gathers this module's weights as {root.narrow_dtype}, which cannot be changed "
                "now. Use its precision, or build the module again and load a checkpoint."
            )
        root.is_in_use = True
        blocks.check_coverage(root, self._group.topology.replicas)
        root.lockstep, root.label = self._lockstep, f"sharded model {len(self._modules) + 1}"
        root.autocast = partial(self.accelerator.autocast, self.root_device)
        root.set_reducing(False)
        self._hold([*self._modules, module])

    def _shard(self, module: nn.Module) -> Root:
        self._check_models(module)
        self._share_whole_weights(module)
        if self._checkpointing_policy is not None:
            blocks.recompute_in_backward(module, self._checkpointing_policy)
        offload = CPUOffloadPolicy(pin_memory=self.accelerator.pins_memory) if self._offloads else OffloadPolicy()
        options = {"mesh": self._data_mesh(module), "mp_policy": self._policy, "offload_policy": offload}
        root = blocks.shard(module, self._wrap_policy, self._layout.reshards, self.root_device, **options)
        module.forward = partial(root.run, module.forward, False)  # For calls from hooks, and after the run.
        return root

    def _data_mesh(self, module: nn.Module) -> Any:
        """The mesh that the module has used itself, if any: an optimizer can fuse only over one."""
        return next((each.device_mesh for each in module.parameters() if isinstance(each, DTensor)), self.device_mesh)

    def teardown(self, module: nn.Module) -> None:
        """The shards stay on their devices: the whole model may not fit anywhere."""
        if module in self._modules:
            (root := vars(module)[_ROOT]).is_in_use = False
            if self._requested_policy is None:  # Later calls are outside the run's autocast.
                root.change_policy(MixedPrecisionPolicy(cast_forward_inputs=False))
        self._hold([other for other in self._modules if other is not module])

    def on_exception(self, error: BaseException) -> None:
        for root in self._roots():
            root.is_in_use = False
        super().on_exception(error)

    # The step.

    def wrap_step(self, step: Callable[..., Any], module: nn.Module | None = None) -> Callable[..., Any]:
        module = self.lightning_module if module is None else module
        return partial(vars(module)[_ROOT].run, step, module is self.lightning_module)

    def _roots(self) -> list[Root]:
        return [vars(module)[_ROOT] for module in self._modules]

    def _weights(self) -> list[Weight]:
        return [weight for root in self._roots() for weight in root.weights]

    def release_weights(self) -> None:
        for root in self._roots():
            root.release()

    def note_freezing(self) -> None:
        for weight in self._weights():
            weight.share_freezing()

    def backward(self, loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> None:
        def run(tied: Tensor) -> None:
            Strategy.backward(self, tied, optimizer, *args, **kwargs)

        sharded_backward.backward(loss, self._roots(), self._lockstep, run)

    def skip_backward(self) -> None:
        sharded_backward.backward(None, self._roots(), self._lockstep, Tensor.backward)

    @contextmanager
    def reducing_gradients(self, parameters: list[Tensor], factor: float) -> Iterator[None]:
        yield
        weights = self._weights()
        for weight, is_used in zip(weights, self._survey(weights), strict=True):
            if weight.is_filled and not is_used:  # No rank has had more than zeros to send.
                weight.shard.grad = None
            weight.is_used = weight.is_filled = False
        if not math.isclose(scale := factor * self._group.topology.replicas, 1, rel_tol=1e-15):  # FSDP took the mean.
            scale_gradients(parameters, scale)

    def _survey(self, weights: list[Weight]) -> list[bool]:
        with self._group.waiting("the sum of the gradients"):
            return shard_checks.survey(weights, self._lockstep, self._check_replicas)

    def backward_parameters(self, parameters: list[Tensor]) -> list[Tensor]:
        whole = {weight.shard: weight.whole for weight in self._weights()}
        return [whole.get(parameter, parameter) for parameter in parameters]

    def _norm(self, gradients: list[Tensor], order: float) -> Tensor:
        with self._group.waiting("the norm of the gradients"):
            return total_norm(gradients, float(order), self._all_devices, self.root_device)

    def groups_to_unscale(self, optimizer: Optimizer) -> list[dict[str, Any]]:
        gradients = _gradients(optimizer)
        largest = self._norm(gradients, math.inf)  # So that all ranks see an overflow in any shard.
        return [{"params": [holder_of(each) for each in (*gradients, largest) if local(each).numel()]}]

    def clip_gradients_norm(
        self,
        module: nn.Module | None,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
    ) -> Tensor:
        norm = self._norm(gradients := _gradients(optimizer), norm_type)
        if error_if_nonfinite and not norm.isfinite():
            raise RuntimeError("The gradients' norm is non-finite. Pass error_if_nonfinite=False to clip them anyway.")
        nn.utils.clip_grads_with_norm_(list(map(holder_of, gradients)), max_norm, norm)
        return norm

    def clip_gradients_value(self, module: nn.Module | None, optimizer: Optimizer, clip_val: float) -> None:
        if gradients := _gradients(optimizer):
            nn.utils.clip_grad_value_(list(map(holder_of, gradients)), clip_val)

    def check_optimizers(self, optimizers: list[Optimizer]) -> None:
        super().check_optimizers(optimizers)
        for weight in (weights := self._weights()):
            weight.repeats = None  # Whatever the run starts from is intended.
        self._survey(weights)

    def check_weights(self, module: nn.Module) -> None:
        super().check_weights(module)
        if self._check_replicas and self.has_sharded(module):
            shard_checks.compare_copies(vars(module)[_ROOT].weights, self._group)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: str | os.PathLike[str], storage_options: Any = None
    ) -> None:
        if self.state_dict_type == "sharded" and self.checkpoint_io is not None:
            raise MisconfigurationException(
                "A checkpoint plug-in writes one file, and a sharded checkpoint is a folder. Leave the plug-in out, or "
                "pass state_dict_type='full'."
            )
        if self.state_dict_type == "sharded":
            save_sharded(checkpoint, any_path(filepath), self._group)
        else:
            super().save_checkpoint(checkpoint, filepath, storage_options)


class OffloadingFSDPStrategy(FSDPStrategy):
    """What the name "fsdp_cpu_offload" stands for."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"cpu_offload": True, **kwargs})


def _gradients(optimizer: Optimizer) -> list[Tensor]:
    return [parameter.grad for parameter in parameters_of(optimizer) if parameter.grad is not None]
