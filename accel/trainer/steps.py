"""Calling the user's step: compiled, in the Plan's precision, and without a trace if the batch is padding."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from accel.trainer import torchmetrics
from accel.trainer.module import Module

if TYPE_CHECKING:
    from accel.trainer.trainer import Trainer

Step = Callable[..., Any]


def prepare_step(trainer: "Trainer", name: str, adapt: Callable[[Step], Step]) -> Step:
    """`adapt` fits the module's method to the arguments that the loop passes."""
    module, precision = trainer.lightning_module, trainer._precision
    step = getattr(module, name)
    # Compiled before it is adapted: torch limits recompiles for each function, and all steps share the adapters.
    step = adapt(step) if trainer._compiler is None else _logging_afterwards(trainer, adapt(trainer._compiler(step)))
    step = timed(trainer, "forward", trainer.strategy.wrap_step(step))
    if not precision.changes_forward:
        return step

    def step_in_precision(*args: Any) -> Any:
        with precision.forward_context():
            return step(*args)

    return step_in_precision


def timed(trainer: "Trainer", action: str, work: Step) -> Step:
    if (profiler := trainer._profiler) is None:
        return work

    def timed_work(*args: Any) -> Any:
        with profiler.profile(action):
            return work(*args)

    return timed_work


def timed_batches(trainer: "Trainer", batches: Iterator[Any]) -> Iterator[Any]:
    return batches if trainer._profiler is None else iter(timed(trainer, "data", partial(next, batches, None)), None)


def _logging_afterwards(trainer: "Trainer", compiled: Step) -> Step:
    queues = [layer._traced_logs for layer in trainer.lightning_module.modules() if isinstance(layer, Module)]

    def step(*args: Any) -> Any:
        outputs = compiled(*args)
        for queue in queues:
            entries, queue[:] = queue[:], []
            for entry in entries:
                trainer._metrics.log(*entry)
        return outputs

    return step


@contextmanager
def padding(trainer: "Trainer") -> Iterator[None]:
    """Marks a borrowed batch, and undoes what it does to torchmetrics objects."""
    metrics = torchmetrics.snapshot(trainer.lightning_module)
    trainer.strategy.is_padding = True
    try:
        yield
    finally:
        trainer.strategy.is_padding = False
    torchmetrics.restore(trainer.lightning_module, [metrics])


@contextmanager
def keeping_buffers(trainer: "Trainer") -> Iterator[None]:
    """Undoes what a borrowed batch does to batch statistics, but for those that all ranks take together."""
    module = trainer.lightning_module
    shared = {id(buffer) for layer in trainer._synchronized_layers for buffer in layer.buffers()}
    buffers = {name: buffer.clone() for name, buffer in module.named_buffers() if id(buffer) not in shared}
    yield
    with torch.no_grad():
        for name, buffer in module.named_buffers():
            if name in buffers and buffers[name].shape == buffer.shape:
                buffer.copy_(buffers[name])
