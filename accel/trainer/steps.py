"""Calling the user's step: compiled, in the Plan's precision, and without a trace if the batch is padding."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from accel.trainer import torchmetrics

if TYPE_CHECKING:
    from accel.trainer.run_state import RunState

Step = Callable[..., Any]


def prepare_step(run: "RunState", name: str, adapt: Callable[[Step], Step], compiles: bool = True) -> Step:
    """`adapt` fits the module's method to the arguments that the loop passes."""
    precision, metrics = run.engine.precision, run.metrics
    method = getattr(run.module, name)
    compiler = run.compiler if compiles and (name == "training_step" or not run.engine.compiles_step) else None
    # Compiled before it is adapted: torch limits recompiles for each function, and all steps share the adapters.
    step = timed(run, "forward", run.strategy.wrap_step(adapt(compiler(method) if compiler else method)))

    def prepared_step(*args: Any) -> Any:
        if precision.changes_forward:
            with precision.forward_context():
                outputs = step(*args)
        else:
            outputs = step(*args)
        metrics.log_traced()
        return outputs

    return prepared_step


def timed(run: "RunState", action: str, work: Step) -> Step:
    if (profiler := run.profiler) is None:
        return work

    def timed_work(*args: Any) -> Any:
        with profiler.profile(action):
            return work(*args)

    return timed_work


def timed_batches(run: "RunState", batches: Iterator[Any]) -> Iterator[Any]:
    return batches if run.profiler is None else iter(timed(run, "data", partial(next, batches, None)), None)


@contextmanager
def padding(run: "RunState") -> Iterator[None]:
    """Marks a padding batch, and undoes what it does to torchmetrics objects and to the random generators."""
    generators = run.engine.generators.state_dict()
    metrics = torchmetrics.snapshot(run.module)
    run.strategy.is_padding = True
    try:
        yield
    finally:
        run.strategy.is_padding = False
    torchmetrics.restore(run.module, [metrics])
    run.engine.generators.load_state_dict(generators)


@contextmanager
def keeping_buffers(run: "RunState") -> Iterator[None]:
    """Undoes what a padding batch does to batch statistics, but for those that all ranks take together."""
    module = run.module
    shared = {id(buffer) for layer in run.synchronized_layers for buffer in layer.buffers()}
    buffers = {name: buffer.clone() for name, buffer in module.named_buffers() if id(buffer) not in shared}
    yield
    with torch.no_grad():
        for name, buffer in module.named_buffers():
            if name in buffers and buffers[name].shape == buffer.shape:
                buffer.copy_(buffers[name])
