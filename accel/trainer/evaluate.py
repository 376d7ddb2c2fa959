"""The loops that change no weights: validation, test and prediction."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

import torch

from accel.data.batches import move_batch
from accel.data.stream import Stream
from accel.trainer.calls import with_loader_index
from accel.trainer.metrics import Book, close
from accel.trainer.steps import keeping_buffers, padding, prepare_step, timed_batches

if TYPE_CHECKING:
    from accel.trainer.trainer import Trainer


class Interrupted(Exception):
    """A signal came during validation. All ranks raise this together."""


def evaluate(
    trainer: "Trainer", phase: str, streams: list[Stream], signalled: Callable[[], int] | None = None
) -> list[dict[str, float]]:
    """One epoch of "validation" or "test". Returns each loader's metrics."""
    hooks, metrics, strategy = trainer._hooks, trainer._metrics, trainer.strategy
    batch_book: Book = {}
    epoch_book: Book = {}
    results = []
    with _evaluation_mode(trainer, phase):
        metrics.enter_hooks(epoch_book)
        hooks.call(f"on_{phase}_start")
        hooks.call(f"on_{phase}_epoch_start")
        for index in range(len(streams)):
            close(batch_book)  # A torchmetrics object that serves several loaders starts afresh for each.
            for _ in _run_loader(trainer, phase, streams, index, batch_book):
                _log_step(trainer, phase, index)
                # A rank that left early would keep the others waiting in FSDP's gathers, or in all_gather.
                if signalled and signalled() and not strategy.sharded and not strategy.needs_every_rank:
                    break
            strategy.wait_for_other_ranks()
            metrics.enter_hooks(epoch_book)
            if signalled and strategy.communicator.any("the end of validation", signalled() > 0):
                raise Interrupted
            results.append(metrics.publish_epoch(batch_book))
        hooks.call(f"on_{phase}_epoch_end")
        from_hooks = metrics.publish_epoch(epoch_book)
        close(batch_book)
        close(epoch_book)
        metrics.enter_hooks(None)
        if trainer.sanity_checking:
            metrics.row.clear()
        metrics.write_row(trainer._log_step)
        hooks.call(f"on_{phase}_end")
    return [{**result, **from_hooks} for result in results]


def _log_step(trainer: "Trainer", phase: str, loader: int) -> None:
    """Ranks are not in step during an evaluation, so its per-step rows hold rank 0's values."""
    metrics = trainer._metrics
    if not trainer.sanity_checking:
        step = trainer._evaluation_steps.get(key := f"{phase} {loader}", 0)
        trainer._evaluation_steps[key] = step + 1
        if metrics.step:
            waiting, metrics.row = metrics.row, {}
            metrics.publish_step(combine=False, to_loggers=True)
            metrics.write_row(step)
            metrics.row = waiting


def predict(trainer: "Trainer", streams: list[Stream], keep: bool) -> list[list[Any]]:
    """Each loader's predictions from all ranks, one entry for each batch, in the loader's order."""
    hooks, strategy = trainer._hooks, trainer.strategy
    predictions = []
    with _evaluation_mode(trainer, "predict"):
        hooks.call("on_predict_start")
        hooks.call("on_predict_epoch_start")
        for index in range(len(streams)):
            outputs = _run_loader(trainer, "predict", streams, index, None)
            own = [[move_batch(output, torch.device("cpu"))] for output in outputs if keep]
            strategy.wait_for_other_ranks()
            turns = zip_longest(*strategy.communicator.gather("gathering the predictions", own))
            predictions.append([entry[0] for turn in turns for entry in turn if entry])
        hooks.call("on_predict_epoch_end")
        hooks.call("on_predict_end")
    return predictions


def _run_loader(trainer: "Trainer", phase: str, streams: list[Stream], loader: int, book: Book | None) -> Iterator[Any]:
    """Run the step on each batch, and yield what it returns for those that are not padding."""
    hooks, metrics, stream = trainer._hooks, trainer._metrics, streams[loader]
    adapt = partial(with_loader_index, arguments=2, loaders=len(streams))
    step = prepare_step(trainer, f"{phase}_step", adapt)
    before = [adapt(hook) for hook in hooks.get(f"on_{phase}_batch_start")]
    after = [adapt(hook, arguments=3) for hook in hooks.get(f"on_{phase}_batch_end")]
    transfer = trainer._data.transfer()
    most = trainer.num_sanity_val_steps if trainer.sanity_checking else None
    stream.begin(trainer.current_epoch)
    with closing(stream.batches(most=most)) as batches:
        for index, (batch, samples, present, _, _) in enumerate(timed_batches(trainer, batches)):
            with nullcontext() if present else padding(trainer):
                batch = transfer(batch, loader)
                metrics.enter_batch(book, batch, samples, not present, by_step=False)
                metrics.loader_suffix = f"/dataloader_idx_{loader}" if len(streams) > 1 else ""
                for hook in before if present else ():
                    hook(batch, index, loader)
                with nullcontext() if present else keeping_buffers(trainer):
                    output = step(batch, index, loader)
                trainer.accelerator.mark_step()
            if trainer.state.fn != "fit":
                trainer.profiler.step()
            if present:
                for hook in after:
                    hook(output, batch, index, loader)
                yield output


@contextmanager
def _evaluation_mode(trainer: "Trainer", phase: str) -> Iterator[None]:
    module = trainer.lightning_module
    # Tensors made in inference mode cannot be trained on or sharded later, so `fit` and FSDP do without it.
    infers = trainer._inference_mode and trainer.accelerator.supports_inference_mode
    infers = infers and trainer.state.fn != "fit" and not trainer.strategy.sharded
    modes = [(layer, layer.training) for layer in module.modules()]
    getattr(module, f"on_{phase}_model_eval")()
    try:
        with torch.inference_mode() if infers else torch.no_grad():
            yield
    finally:
        for layer, training in modes:
            layer.training = training
    if phase != "predict":
        getattr(module, f"on_{phase}_model_train")()
