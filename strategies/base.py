"""The Strategy: what the loops ask of the devices. The base class gives the answers for one process."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from accel import internals
from accel.accelerators import Accelerator
from accel.checkpoint.files import read_checkpoint, remove_checkpoint, write_checkpoint
from accel.data.batches import move_batch
from accel.distributed.cluster import Cluster
from accel.distributed.communicator import Communicator
from accel.errors import MisconfigurationException, missing_attribute
from accel.strategies.replacements import noting_replacements

T = TypeVar("T")


class Strategy:
    """What the loops ask of the devices. Subclass this for one process, or `DDPStrategy` for several."""

    single_process = True
    batches_per_step = 1
    """How many of the loader's batches `merge_batches` turns into one."""
    process_group_backend: str | None = None
    global_rank = local_rank = node_rank = 0
    world_size = num_nodes = 1
    accelerator: Accelerator
    parallel_devices: list[torch.device]

    communicator = Communicator()
    lightning_module: Any = None
    """The module that a Trainer is running; None under an Engine."""
    checkpoint_io: Any = None
    """A plug-in that writes, reads and removes checkpoints in accel's place."""
    sharded = False
    """Whether each rank holds only a part of the weights, so that all must run every forward and backward pass."""
    device_mesh: Any = None
    """The `DeviceMesh` of a strategy that shards, once the ranks have met."""
    state_dict_type = "full"
    """With "sharded", `save_checkpoint` gets each rank's shards in place of whole tensors."""
    communicates_in_backward = False
    """Whether a backward pass has collectives in it, besides the gradients' sum, so that no rank can skip it."""
    needs_every_rank = False
    """Whether `all_gather` has been called, which a rank without a batch cannot answer."""
    shares_statistics = False
    """Whether the run has layers that call `sum_statistics`."""
    is_padding = False
    """Whether this rank has run out of batches and is running a borrowed one."""

    _copy_stream: Any = None

    if not TYPE_CHECKING:  # It would make every misspelt attribute look fine.
        __getattr__ = missing_attribute

    @property
    def root_device(self) -> torch.device:
        return self.parallel_devices[self.local_rank]

    @property
    def is_global_zero(self) -> bool:
        return self.global_rank == 0

    def obstacle(self, accelerator: Accelerator, devices: int) -> str | None:
        """Why this strategy cannot run on that many devices of this accelerator, with the way out."""
        return None

    def assign_devices(
        self, accelerator: Accelerator, parsed: Any, devices: list[torch.device], nodes: int, cluster: Cluster | None
    ) -> None:
        self.accelerator, self.parsed_devices, self.parallel_devices = accelerator, parsed, devices
        self.num_nodes = nodes

    def assign_precision(self, precision: str) -> None:
        """Told the Plan's precision, after the devices."""

    # Setting up.

    def connect(self, model: nn.Module) -> None:
        """Give the Trainer a module without running it, as for `save_checkpoint`."""
        self.lightning_module = model

    def has_sharded(self, module: nn.Module) -> bool:
        """Whether an earlier run has left this module sharded."""
        return False

    def setup_environment(self) -> None:
        """Called at the start of every run, before any of the user's hooks."""
        self.communicates_in_backward = type(self).communicates_in_backward
        self.needs_every_rank = self.shares_statistics = False
        if self.parsed_devices is not None:
            self.accelerator.select_device(self.parsed_devices, self.local_rank)
        self.accelerator.setup_device(self.root_device)
        if self.accelerator.pins_memory and self._copy_stream is None:
            self._copy_stream = getattr(torch, self.root_device.type).Stream()

    def configuring(self, module: nn.Module) -> AbstractContextManager[None]:
        """Surrounds a module's own `configure_model`."""
        return nullcontext()

    def setup_module(self, module: nn.Module) -> None:
        """Called once for each model of a run."""
        with noting_replacements(module):
            self.accelerator.move_module(module, self.root_device)

    def teardown(self, module: nn.Module) -> None:
        """Called for each model at the end of a run that did not fail."""
        self.accelerator.move_module(module, torch.device("cpu"))

    def wrap_step(self, step: Callable[..., Any], module: nn.Module | None = None) -> Callable[..., Any]:
        """`step`, made able to use the weights of `module`, which by default is the one that a Trainer is running."""
        return step

    def on_exception(self, error: BaseException) -> None:
        """Told of every exception that leaves a run."""

    # Batches.

    def merge_batches(self, batches: list[Any]) -> Any:
        """Join `batches_per_step` batches, for a process that feeds several devices."""
        raise NotImplementedError(f"{type(self).__name__} sets batches_per_step, so it must define merge_batches.")

    def batch_to_device(self, batch: Any) -> Any:
        """Return the batch on this rank's device."""
        return move_batch(batch, self.root_device, self.tensor_mover)

    @property
    def tensor_mover(self) -> Callable[[Tensor], Tensor] | None:
        """What takes a batch's tensor to the device, where `Tensor.to` is not the best way."""
        return self._copy_beside_compute if self._copy_stream else None

    def _copy_beside_compute(self, tensor: Tensor) -> Tensor:
        """Copy on a second stream, so that the copy overlaps the previous step, which the device is still running."""
        if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested or tensor.requires_grad:
            return tensor.to(self.root_device)
        runtime = getattr(torch, self.root_device.type)
        compute = runtime.current_stream()
        with runtime.stream(self._copy_stream):
            moved = tensor.contiguous() if 0 in tensor.stride() else tensor  # Expanded tensors cannot be pinned.
            moved = moved.pin_memory().to(self.root_device, non_blocking=True)
        compute.wait_stream(self._copy_stream)
        moved.record_stream(compute)  # Else the allocator could hand its memory to the next copy too early.
        return moved

    # Gradients.

    def backward(self, loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> None:
        """Run one backward pass. The loss has been weighted and scaled already."""
        if self.lightning_module is None:
            internals.backward(loss, *args, **kwargs)
        else:
            self.lightning_module.backward(loss, *args, **kwargs)

    def skip_backward(self) -> None:
        """Called in place of `backward` on a rank whose step gave no loss."""

    @contextmanager
    def reducing_gradients(self, parameters: list[Tensor], factor: float) -> Iterator[None]:
        """Surrounds the backward pass, if any, that ends a step. Other passes leave each rank its own gradients.

        Afterwards each parameter's gradient is the sum over the replicas of `factor` times their own. A strategy that
        shards has no room for each rank's own, and keeps their mean after every pass.
        """
        yield
        if factor != 1:
            scale_gradients(parameters, factor)

    def backward_parameters(self, parameters: list[Tensor]) -> list[Tensor]:
        """The tensors that a backward pass reaches in place of these."""
        return parameters

    def release_weights(self) -> None:
        """Called before a step's own code uses the gradients or updates the weights."""

    def note_freezing(self) -> None:
        """Called when accel has changed `requires_grad` of an optimizer's parameters."""

    def groups_to_unscale(self, optimizer: Optimizer) -> list[dict[str, Any]]:
        """What the loss scaler is to see of the optimizer's parameter groups."""
        return optimizer.param_groups

    def sum_over_replicas(self, tensors: list[Tensor]) -> None:
        """Replace each tensor with its sum over the replicas. All pass dense device tensors of the same shapes."""

    def sum_statistics(self, tensor: Tensor, what: str | None = None) -> Tensor:
        """A differentiable sum over the replicas that have a batch. With `what`, first check that all are here."""
        return tensor

    def clip_gradients_norm(
        self,
        module: nn.Module | None,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
    ) -> Tensor:
        """Clip the optimizer's unscaled gradients, and return the norm that they had.

        `norm_type` and `error_if_nonfinite` are as in torch's `clip_grad_norm_`.
        """
        return nn.utils.clip_grad_norm_(parameters_of(optimizer), max_norm, norm_type, error_if_nonfinite)

    def clip_gradients_value(self, module: nn.Module | None, optimizer: Optimizer, clip_val: float) -> None:
        """Clip each value of the optimizer's unscaled gradients."""
        if parameters := [parameter for parameter in parameters_of(optimizer) if parameter.grad is not None]:
            nn.utils.clip_grad_value_(parameters, clip_val)

    # Keeping the replicas alike. All ranks call these together.

    def sync_buffers(self) -> None:
        """Called when an optimizer step's work is done."""

    def check_optimizers(self, optimizers: list[Optimizer]) -> None:
        """Stop all ranks if their optimizers' settings differ. Called before the first step."""

    def check_weights(self, module: nn.Module) -> None:
        """Stop all ranks if their copies of a weight differ. Called at each checkpoint and each epoch's end."""

    # Checkpoints. All ranks call these together.

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: str | os.PathLike[str], storage_options: Any = None
    ) -> None:
        """Write a checkpoint. Only rank 0's is complete, but for the shards of a sharded one.

        All ranks call it. `storage_options` go to a `CheckpointIO` plug-in.
        """
        write = partial(write_checkpoint, checkpoint, filepath)
        if self.checkpoint_io is not None:
            from accel.compat import checkpoint_io

            write = partial(checkpoint_io.save, self.checkpoint_io, checkpoint, filepath, storage_options)
        self.communicator.on_rank_zero("writing a checkpoint", write)

    def load_checkpoint(
        self, checkpoint_path: str | os.PathLike[str], weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Read a checkpoint onto the CPU. Of a sharded folder, all but the shards.

        All ranks call it. `weights_only=False` lets the file run code.
        """
        any_dict = self.lightning_module is None  # A loop of one's own saves what it likes.
        read = partial(read_checkpoint, checkpoint_path, weights_only=weights_only, any_dict=any_dict)
        if self.checkpoint_io is not None:
            from accel.compat import checkpoint_io

            read = partial(checkpoint_io.load, self.checkpoint_io, checkpoint_path, weights_only)
        return self.communicator.together("reading the checkpoint", read)

    def remove_checkpoint(self, filepath: str | os.PathLike[str]) -> None:
        """Delete a checkpoint. All ranks call it, and rank 0 does the work."""
        if self.is_global_zero:
            (remove_checkpoint if self.checkpoint_io is None else self.checkpoint_io.remove_checkpoint)(filepath)

    # What users call.

    def barrier(self, name: str | None = None) -> None:
        """Wait for all ranks. `name` has no effect."""

    def broadcast(self, obj: T, src: int = 0) -> T:
        """Rank `src`'s object."""
        return obj

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """Combine a tensor over the ranks that have a batch, by the `reduce_op` "mean", "sum", "min" or "max".

        `group` must be None, or the group of all ranks.
        """
        reduction(reduce_op)
        return tensor

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """Every rank's tensor, stacked in a new first dimension. One process gets its tensor back unchanged.

        With `sync_grads`, gradients flow back to each rank. `group` must be None, or the group of all ranks.
        """
        return tensor

    def all_cat(self, tensor: Tensor, sync_grads: bool = False) -> Tensor:
        """Every rank's tensor, joined along the first dimension, whose length may differ. Padding is left out.

        With `sync_grads`, gradients flow back to each rank.
        """
        return torch.atleast_1d(tensor)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        """Whether all ranks say yes, or with `all=False`, any."""
        (votes,) = self.communicator.sum("reduce_boolean_decision", bool(decision))
        return votes == self.world_size if all else votes > 0

    def wait_for_other_ranks(self) -> None:
        """Having no batches left, answer the other ranks' collectives until they have none either."""


class SingleDeviceStrategy(Strategy):
    """One process on one device. `device` is refused: the Trainer's `accelerator` and `devices` choose it."""

    def __init__(self, device: torch.device | str | None = None, **lacking: Any) -> None:
        if lacking:
            from accel.compat.strategy_arguments import refuse

            refuse(self, lacking)
        if device is not None:
            raise MisconfigurationException("Choose the device with Trainer(accelerator=..., devices=[index]).")

    def obstacle(self, accelerator: Accelerator, devices: int) -> str | None:
        return "it uses one device. Pass devices=1, or strategy='auto'." if devices > 1 else None


def reduction(reduce_op: Any) -> Callable[[Tensor], Tensor]:
    """The function over a stack of tensors that a name or a `ReduceOp` stands for."""
    name = str(reduce_op or "sum").rpartition(".")[2].lower().replace("avg", "mean")
    if name not in ("mean", "sum", "min", "max"):
        raise MisconfigurationException(f"reduce_op is 'mean', 'sum', 'min' or 'max', not {reduce_op!r}.")
    if name == "mean":
        return lambda stack: stack.sum(0) / len(stack)
    return lambda stack: getattr(stack, name if name == "sum" else f"a{name}")(0)


def parameters_of(*optimizers: Any) -> list[Tensor]:
    return [parameter for optimizer in optimizers for group in optimizer.param_groups for parameter in group["params"]]


def scale_gradients(parameters: list[Tensor], factor: float | Tensor) -> None:
    with torch.no_grad():
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad.mul_(factor)
