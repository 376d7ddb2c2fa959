"""The loops that change no weights: validation, test and prediction."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import partial
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

import torch

from accel.callbacks import BasePredictionWriter
from accel.data.batches import compact, move_batch
from accel.data.loaders import flatten
from accel.data.samplers import epoch_set_first
from accel.data.stream import Stream
from accel.engine.modes import keeping_modes
from accel.errors import MisconfigurationException
from accel.trainer.accumulators import LOADER_MARK, Accumulators, close
from accel.trainer.calls import with_loader_index
from accel.trainer.predictions import Predictions
from accel.trainer.steps import keeping_buffers, padding, prepare_step, timed_batches

if TYPE_CHECKING:
    from accel.trainer.run_state import RunState


class Interrupted(Exception):
    """A signal came during validation. All ranks raise this together."""


def evaluate(
    run: "RunState", phase: str, streams: list[Stream], signalled: Callable[[], bool] | None = None
) -> list[dict[str, float]]:
    """One epoch of "validation" or "test". Returns each loader's metrics."""
    hooks, metrics, strategy = run.hooks, run.metrics, run.strategy
    of_batches: Accumulators = {}
    of_hooks: Accumulators = {}
    results = []
    with _evaluation_mode(run, phase), _epoch_set_first(run, phase):
        metrics.enter_hooks(of_hooks)
        hooks.call(f"on_{phase}_start")
        _start_epoch(run, phase)
        for index in range(len(streams)):
            _close_own_names(of_batches)
            for _ in _run_loader(run, phase, streams, index, of_batches):
                _log_step(run, phase, index)
                # A rank that left early would keep the others waiting in FSDP's gathers, or in all_gather.
                if signalled and signalled() and not strategy.sharded and not strategy.needs_every_rank:
                    break
            strategy.wait_for_other_ranks()
            metrics.enter_hooks(of_hooks)
            if signalled and strategy.communicator.any("the end of validation", signalled()):
                raise Interrupted
            results.append(metrics.publish_epoch(of_batches))
        hooks.call(f"on_{phase}_epoch_end")
        from_hooks = metrics.publish_epoch(of_hooks)
        close(of_batches)
        close(of_hooks)
        metrics.enter_hooks(None)
        if run.trainer.sanity_checking:
            metrics.row.clear()
        metrics.write_row()
        hooks.call(f"on_{phase}_end")
    return [
        {**{name: results[-1].get(name, value) for name, value in result.items()}, **from_hooks} for result in results
    ]


def _start_epoch(run: "RunState", phase: str) -> None:
    run.hooks.call(f"on_{phase}_epoch_start")
    if run.fit:
        run.fit.scored.put_back_loaded()


def _epoch_set_first(run: "RunState", phase: str) -> AbstractContextManager[None]:
    loaders = run.data.loaders["val" if phase == "validation" else phase]
    return epoch_set_first(flatten(loaders), run.trainer.current_epoch)


def _close_own_names(accumulators: Accumulators) -> None:
    """Between two loaders. A name without the loader's index goes on, and so combines all loaders that log it."""
    own = {name: accumulators.pop(name) for name in list(accumulators) if LOADER_MARK in name}
    for name, shared in accumulators.items():
        if shared.metric is not None and any(each.metric is shared.metric for each in own.values()):
            raise MisconfigurationException(
                f"One torchmetrics object is logged both for each loader and, as {name!r}, for all. Use two objects."
            )
    close(own)  # A torchmetrics object that serves several loaders starts afresh for each.


def _log_step(run: "RunState", phase: str, loader: int) -> None:
    """Ranks are not in step during an evaluation, so its per-step rows hold rank 0's values."""
    metrics = run.metrics
    if not run.trainer.sanity_checking:
        step = metrics.evaluation_steps.get(key := f"{phase} {loader}", 0)
        metrics.evaluation_steps[key] = step + 1
        if metrics.step:
            waiting, metrics.row = metrics.row, {}
            metrics.publish_step(combine=False, to_loggers=True)
            metrics.write_row(step)
            metrics.row = waiting


def predict(run: "RunState", streams: list[Stream], keep: bool) -> list[list[Any]]:
    """Each loader's predictions from all ranks, one entry for each batch, in the loader's order."""
    hooks, strategy = run.hooks, run.strategy
    predictions = []
    run.predictions = made = Predictions(len(streams), keep or any(map(_writes_epochs, run.trainer.callbacks)))
    # Pickling a slice for the other ranks would send all of the tensor that it was cut from.
    to_host = compact if strategy.world_size > 1 else partial(move_batch, device=torch.device("cpu"))
    with _evaluation_mode(run, "predict"), _epoch_set_first(run, "predict"):
        hooks.call("on_predict_start")
        _start_epoch(run, "predict")
        for index in range(len(streams)):
            for output in _run_loader(run, "predict", streams, index, None):
                if made.keeps:
                    made.by_loader[index].append(to_host(output))
            own = [[output] for output in made.by_loader[index] if keep]
            strategy.wait_for_other_ranks()
            turns = zip_longest(*strategy.communicator.gather_replicas("gathering the predictions", own))
            predictions.append([entry[0] for turn in turns for entry in turn if entry])
        hooks.call("on_predict_epoch_end")
        hooks.call("on_predict_end")
    run.predictions = Predictions()  # The Trainer must not keep them in memory.
    return predictions


def _writes_epochs(callback: Any) -> bool:
    return isinstance(callback, BasePredictionWriter) and callback.interval.on_epoch


def _run_loader(
    run: "RunState", phase: str, streams: list[Stream], loader: int, target: Accumulators | None
) -> Iterator[Any]:
    """Run the step on each batch, and yield what it returns for those that are not padding."""
    hooks, metrics, stream = run.hooks, run.metrics, streams[loader]
    adapt = partial(with_loader_index, arguments=2, loaders=len(streams))
    step = prepare_step(run, f"{phase}_step", adapt)
    before = [adapt(hook) for hook in hooks.get(f"on_{phase}_batch_start")]
    after = [adapt(hook, arguments=3) for hook in hooks.get(f"on_{phase}_batch_end")]
    transfer = run.data.transfer()
    most = run.trainer.num_sanity_val_steps if run.trainer.sanity_checking else None
    stream.begin(run.trainer.current_epoch)
    with closing(stream.batches(most=most)) as batches:
        for index, (batch, samples, present, _, _, indices) in enumerate(timed_batches(run, batches)):
            if present and phase == "predict":
                run.predictions.begin_batch(loader, indices)
            with nullcontext() if present else padding(run):
                batch = transfer(batch, loader)
                metrics.enter_batch(target, batch, samples, not present)
                metrics.loader_suffix = f"{LOADER_MARK}{loader}" if len(streams) > 1 else ""
                for hook in before if present else ():
                    hook(batch, index, loader)
                if run.fit:
                    run.fit.scored.before_step()
                with nullcontext() if present else keeping_buffers(run):
                    output = step(batch, index, loader)
                run.trainer.accelerator.mark_step()
            if run.trainer.state.fn != "fit":
                run.trainer.profiler.step()
            elif run.fit:
                run.fit.scored.after_step()
            if present:
                for hook in after:
                    hook(output, batch, index, loader)
                yield output


@contextmanager
def _evaluation_mode(run: "RunState", phase: str) -> Iterator[None]:
    module = run.module
    # Tensors made in inference mode cannot be trained on or sharded later, so `fit` and FSDP do without it.
    infers = run.inference_mode and run.trainer.accelerator.supports_inference_mode
    infers = infers and run.trainer.state.fn != "fit" and not run.strategy.sharded
    with keeping_modes(module):
        getattr(module, f"on_{phase}_model_eval")()
        with torch.inference_mode() if infers else torch.no_grad():
            yield
    if phase != "predict":
        getattr(module, f"on_{phase}_model_train")()
