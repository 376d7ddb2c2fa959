"""The Strategy: what the loops ask of the devices. The base class gives the answers for one process."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from accel.accelerators import Accelerator
from accel.batches import move_batch
from accel.errors import MisconfigurationException
from accel.strategies.cluster import Cluster

T = TypeVar("T")
Rows = Sequence[Sequence[float]]


class Strategy:
    """Subclass this for one process, or `DDPStrategy` for several."""

    single_process = True
    batches_per_step = 1
    """How many of the loader's batches `merge_batches` turns into one."""
    process_group_backend: str | None = None
    global_rank = local_rank = node_rank = 0
    world_size = num_nodes = 1
    accelerator: Accelerator
    parallel_devices: list[torch.device]

    _name = ""
    _sharded = False
    _coupled = False
    """Whether ranks communicate inside backward, so that all must scale their losses by the same unit."""
    _stacks = False
    """Whether `all_gather` has been called, which a rank cannot sit out."""
    _is_padding = False
    _copy_stream: Any = None

    @property
    def root_device(self) -> torch.device:
        return self.parallel_devices[self.local_rank]

    @property
    def is_global_zero(self) -> bool:
        return self.global_rank == 0

    def obstacle(self, accelerator: Accelerator, devices: int) -> str | None:
        """Why this strategy cannot run on that many devices of this accelerator, with the way out."""
        return None

    def _connect(
        self, accelerator: Accelerator, parsed: Any, devices: list[torch.device], nodes: int, cluster: Cluster | None
    ) -> None:
        self.accelerator, self._parsed_devices, self.parallel_devices = accelerator, parsed, devices
        self.num_nodes = nodes

    # Setting up.

    def setup_environment(self) -> None:
        """Called at the start of every run, before any of the user's hooks."""
        if self._parsed_devices is not None:
            self.accelerator.select_device(self._parsed_devices, self.local_rank)
        self.accelerator.setup_device(self.root_device)
        if self.accelerator.pins_memory and self._copy_stream is None:
            self._copy_stream = getattr(torch, self.root_device.type).Stream()

    def setup_module(self, module: nn.Module) -> None:
        self.accelerator.move_module(module, self.root_device)

    def teardown(self, module: nn.Module) -> None:
        """Called at the end of a run that did not fail."""
        self.accelerator.move_module(module, torch.device("cpu"))

    def _wrap_step(self, step: Callable[..., Any]) -> Callable[..., Any]:
        return step

    def _fail(self, error: BaseException) -> None:
        """Told of every exception that leaves a run."""

    # Batches.

    def merge_batches(self, batches: list[Any]) -> Any:
        raise NotImplementedError(f"{type(self).__name__} sets batches_per_step, so it must define merge_batches.")

    def batch_to_device(self, batch: Any) -> Any:
        return move_batch(batch, self.root_device, self._copy_beside_compute if self._copy_stream else None)

    def _copy_beside_compute(self, tensor: Tensor) -> Tensor:
        """The host runs ahead of the device, so a copy on another stream overlaps the step that is still running."""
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

    def _backward(
        self, run: Callable[[], None] | None, parameters: list[Tensor], void: bool, factor: Callable[[], float] | None
    ) -> None:
        """Run a backward pass, whose gradients are dropped if it is `void`.

        With a `factor`, it is the last pass of a step: the gradients become the sum over the ranks of factor * own.
        """
        if run is not None:
            if void:
                with discarding_gradients(parameters):
                    run()
            else:
                run()
        if factor is not None and (scale := factor()) != 1:
            scale_gradients(parameters, scale)

    def _accumulating_parameters(self, parameters: list[Tensor]) -> list[Tensor]:
        """The tensors whose `grad` holds this rank's part of an unfinished step."""
        return parameters

    def _after_step(self) -> None:
        """Called on all ranks when an optimizer step's work is done."""

    def _clip_norm(self, parameters: list[Tensor], max_norm: float) -> None:
        torch.nn.utils.clip_grad_norm_(parameters, max_norm)

    # What users call.

    def barrier(self, name: str | None = None) -> None:
        """Wait for all ranks."""

    def broadcast(self, obj: T, src: int = 0) -> T:
        """Rank `src`'s object."""
        return obj

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """The "mean", "sum", "min" or "max" over the ranks that have a batch."""
        reduction(reduce_op)
        return tensor

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """Every rank's tensor, stacked in a new first dimension. One process gets its tensor back unchanged."""
        return tensor

    def all_cat(self, tensor: Tensor, sync_grads: bool = False) -> Tensor:
        """Every rank's tensor, joined along the first dimension, whose length may differ. Padding is left out."""
        return torch.atleast_1d(tensor)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        """Whether all ranks say yes, or with `all=False`, any."""
        votes = [row[0] for row in self._share("reduce_boolean_decision", float(decision))]
        return bool(min(votes) if all else max(votes))

    # What the loops exchange, on the host. `what` names the exchange; ranks in different ones raise an error.

    def _share_later(self, what: str, *values: float) -> Callable[[], Rows]:
        """Start sharing a few numbers; the result waits for them and gives one row for each rank."""
        return partial(list, [values])

    def _share(self, what: str, *values: float) -> Rows:
        return self._share_later(what, *values)()

    def _gather(self, what: str, obj: T) -> list[T]:
        return [obj]

    def _from_rank(self, what: str, obj: T, rank: int = 0) -> T:
        return self._gather(what, obj if self.global_rank == rank else None)[rank]  # type: ignore[return-value]

    def _together(self, what: str, work: Callable[[], T]) -> T:
        """Do `work` on each rank. If it fails on any, raise on all."""
        return work()

    def _on_rank_zero(self, what: str, work: Callable[[], T]) -> T:
        """Do `work` on rank 0, and give its result or its error to all."""
        return self._from_rank(what, self._together(what, work if self.is_global_zero else lambda: None))  # type: ignore[return-value]

    def _idle(self) -> None:
        """Having no batches left, answer the other ranks' collectives until they have none either."""


class SingleDeviceStrategy(Strategy):
    """One process on one device."""

    _name = "single_device"

    def __init__(self, device: torch.device | str | None = None) -> None:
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


def scale_gradients(parameters: list[Tensor], factor: float) -> None:
    with torch.no_grad():
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad.mul_(factor)


@contextmanager
def discarding_gradients(parameters: list[Tensor]) -> Iterator[None]:
    """Multiplying by zero would not do: it keeps a NaN, and gives unused parameters a gradient."""
    kept = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in zip(parameters, kept, strict=True):
            parameter.grad = gradient
