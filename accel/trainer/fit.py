"""The training loop."""

import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from typing import TYPE_CHECKING, Any

from accel.callbacks import Checkpoint, EarlyStopping
from accel.data.sources import Round
from accel.distributed.signals import catch_signals
from accel.notices import warn
from accel.trainer import resume
from accel.trainer.automatic import AutomaticOptimization
from accel.trainer.calls import fitted
from accel.trainer.evaluate import Interrupted, evaluate
from accel.trainer.flags import Flags, validates_this_epoch, validation_interval
from accel.trainer.manual import ManualOptimization
from accel.trainer.metrics import Book, close
from accel.trainer.optimization import Optimization
from accel.trainer.steps import keeping_buffers, padding, timed_batches

if TYPE_CHECKING:
    from accel.trainer.trainer import Trainer

_LOSS_CHECK_INTERVAL = 50
_NOT_PADDING = nullcontext()


class FitLoop:
    def __init__(self, trainer: "Trainer") -> None:
        self.trainer, self.progress, self.strategy = trainer, trainer._progress, trainer.strategy
        self.hooks, self.metrics = trainer._hooks, trainer._metrics
        kind = AutomaticOptimization if trainer.lightning_module.automatic_optimization else ManualOptimization
        self._flags = Flags(trainer)
        self.optimization: Optimization = kind(trainer, self._flags.own)
        self.batch_book: Book = {}
        self.epoch_book: Book = {}
        self.frozen: dict[str, Any] | None = None
        """What a checkpoint holds in place of the live state, while the loop is off the path that it resumes on."""
        self.untouched = resume.switches(trainer.lightning_module)
        self._validated_at = -1

    def run(self, saved: dict[str, Any] | None, save_and_exit: Callable[[int], None]) -> None:
        """`save_and_exit` is called on all ranks with a signal's number, at a point from which the run resumes."""
        trainer, progress, self._save_and_exit = self.trainer, self.progress, save_and_exit
        with catch_signals() as self._flags.signals:
            if saved is None:
                self._check_sanity()
            trainer.state.stage = "train"
            if not any(stream.num_batches for stream in trainer._data.streams("train")):
                warn(
                    "There are no training batches, so `fit` trains nothing. Check the loader and limit_train_batches."
                )
                return
            validation_interval(trainer)
            if trainer.enable_validation:
                trainer._data.streams("val")
            self.metrics.enter_hooks(self.epoch_book)
            self.hooks.call("on_train_start")
            self.strategy.check_optimizers(trainer.optimizers)
            with resume.ranks_apart(trainer):
                if saved is not None:
                    resume.restore(self, saved)
                self._flags.share()
                while progress.epoch_started or not self._done():
                    self._run_epoch()
            self.metrics.enter_hooks(None)
            self.hooks.call("on_train_end")

    def _check_sanity(self) -> None:
        trainer = self.trainer
        if trainer.enable_validation and trainer.num_sanity_val_steps:
            trainer.state.stage = "sanity_check"
            rng = resume.get_rng(trainer)
            self.hooks.call("on_sanity_check_start")
            if streams := trainer._data.streams("val"):
                evaluate(trainer, "validation", streams)
            self.hooks.call("on_sanity_check_end")
            resume.set_rng(trainer, rng)
            self.metrics.clear()

    # One epoch.

    def _run_epoch(self) -> None:
        trainer, progress = self.trainer, self.progress
        if not progress.epoch_started:
            self._start_epoch()
        elif progress.validation_due:
            self._validate_on_schedule()
        if not progress.is_last_batch and not self._out_of_steps():
            self._run_batches()
        if not progress.batch_idx:
            warn(f"The training loader gave no batch in epoch {progress.epoch}, so `fit` ends. Can it be read twice?")
            trainer.should_stop = self._flags.stop = True
            trainer.min_epochs = trainer.min_steps = None
        self._end_epoch()

    def _start_epoch(self) -> None:
        trainer, epoch = self.trainer, self.progress.epoch
        every = trainer.reload_dataloaders_every_n_epochs
        if epoch and every and epoch % every == 0:
            trainer._data.close("train")
            trainer._data.close("val")
        (stream,) = trainer._data.streams("train")
        self.metrics.enter_hooks(self.epoch_book)
        with trainer._data.drawing_alike():
            self.hooks.call("on_train_epoch_start")
        stream.begin(epoch)
        stream.measure()
        self.progress.epoch_started = True

    def _run_batches(self) -> None:
        trainer, progress, metrics, optimization = self.trainer, self.progress, self.metrics, self.optimization
        (stream,) = trainer._data.streams("train")
        transfer, interval, profiler = trainer._data.transfer(), validation_interval(trainer), trainer._profiler
        before = [fitted(hook, 2) for hook in self.hooks.of_callbacks("on_train_batch_start")]
        gates = [fitted(hook, 2) for hook in self.hooks.of_module("on_train_batch_start")]
        after = [fitted(hook, 3) for hook in self.hooks.get("on_train_batch_end")]
        savers = self.hooks.only("on_train_batch_end", Checkpoint)
        asks_again = self._flags.hooks_may_set_them()

        with closing(stream.batches(progress.position, progress.batch_idx)) as batches:
            for deal in timed_batches(trainer, batches):
                index, progress.is_last_batch = progress.batch_idx, deal.last
                if trainer.optimizers != optimization.optimizers:  # A hook has replaced one.
                    optimization.take_optimizers()
                closing_due = deal.last or optimization.batches_in_window + 1 >= trainer.accumulate_grad_batches
                every = trainer.log_every_n_steps
                trainer._is_logging_step = bool(every) and closing_due and (progress.rounds_stepped + 1) % every == 0
                with _NOT_PADDING if deal.present else padding(trainer):
                    batch = transfer(deal.batch, 0)
                    metrics.enter_batch(self.batch_book, batch, deal.samples, not deal.present, True)
                    for hook in before:
                        hook(batch, index)
                    if gates and gates[0](batch, index) == -1:
                        return self._skip_rest_of_epoch()
                    with _NOT_PADDING if deal.present else keeping_buffers(trainer):
                        outputs, closed = optimization.run_batch(batch, index, deal)
                    self._count(deal, closed, interval)
                    for hook in after:
                        hook(outputs, batch, index)
                if closed:
                    self._after_step(asks_again)
                for hook in savers:
                    hook(outputs, batch, index)
                trainer._is_logging_step = False
                if profiler:
                    profiler.step()
                if closed and self._flags.signal:
                    self._save_and_exit(self._flags.signal)
                if progress.validation_due:
                    self._validate_on_schedule()
                if closed and self._out_of_steps():
                    return
        progress.is_last_batch = True

    def _count(self, deal: Round, closed: bool, interval: int | None) -> None:
        progress = self.progress
        progress.batch_idx += 1
        progress.total_batches += 1
        progress.position += deal.span
        if closed:
            progress.rounds_stepped += 1
            self.optimization.step_schedulers("step", plateau=False)
        if deal.last:
            self.optimization.step_schedulers("epoch", plateau=False)
        if interval:
            counted = progress.batch_idx if self.trainer.check_val_every_n_epoch else progress.total_batches
            progress.validation_due = counted % interval == 0
        else:
            progress.validation_due = interval == 0 and deal.last

    def _after_step(self, asks_again: bool) -> None:
        metrics, progress, logging = self.metrics, self.progress, self.trainer._is_logging_step
        self._flags.share(None if asks_again else self.optimization.shared)
        self.strategy.sync_buffers()
        progress.validation_due |= self._flags.validate and validates_this_epoch(self.trainer)
        if logging or self._flags.sync_logs:
            metrics.publish_step(combine=True, to_loggers=logging)
        if logging:
            metrics.write_row(self.trainer._log_step)
        if logging or (not self.trainer.log_every_n_steps and progress.rounds_stepped % _LOSS_CHECK_INTERVAL == 0):
            self.optimization.watch.check()
        if not progress.validation_due:
            self.optimization.step_schedulers("step", plateau=True)

    def _skip_rest_of_epoch(self) -> None:
        self.progress.is_last_batch, self.trainer._is_logging_step = True, False
        self.progress.batch_idx += 1
        self.optimization.batches_in_window = 0
        self.optimization.step_schedulers("epoch", plateau=False)

    def _end_epoch(self) -> None:
        trainer, progress, metrics = self.trainer, self.progress, self.metrics
        trainer._epoch_is_whole = progress.is_last_batch
        self.optimization.watch.end_epoch()
        self.strategy.check_weights(trainer.lightning_module)
        if not progress.is_last_batch:  # A longer run would not have come here, so resuming must not see this.
            self.frozen = resume.freeze(self)
            if self._flags.stop and validates_this_epoch(self.trainer) and self._validated_at != progress.total_batches:
                self._validate()
                self._save_after_validation()
        metrics.enter_hooks(self.epoch_book)
        metrics.publish_epoch(self.batch_book)
        with trainer._data.drawing_alike():
            self.hooks.call("on_train_epoch_end")
        metrics.publish_epoch(self.epoch_book)
        close(self.batch_book)
        close(self.epoch_book)
        metrics.enter_hooks(None)
        self.hooks.call_only("on_train_epoch_end", EarlyStopping)
        if progress.is_last_batch:
            self.optimization.step_schedulers("epoch", plateau=True)
        metrics.write_row(trainer._log_step)
        trainer._save_logs()
        progress.epoch_finished = True
        self.hooks.call_only("on_train_epoch_end", Checkpoint)
        progress.next_epoch()
        self._flags.share()
        if self._flags.signal:
            self._save_and_exit(self._flags.signal)

    # Validation.

    def _validate_on_schedule(self) -> None:
        self._validate()
        self.progress.validation_due = False
        if not self.optimization.batches_in_window:
            self.optimization.step_schedulers("step", plateau=True)
        self._save_after_validation()
        self._flags.share()

    def _validate(self) -> None:
        """Validation leaves the random generators as it found them, so its cadence changes no weight."""
        trainer, outer = self.trainer, self.frozen
        self.frozen = outer or {**resume.capture(self), "callbacks": resume.callback_states(trainer, EarlyStopping)}
        # What the user's hooks set up for validation, such as averaged weights, only their closing hooks undo.
        may_break_off = not self.hooks.has_users(
            *(f"on_validation_{name}" for name in ("start", "epoch_start", "model_eval"))
        )
        if not self.optimization.batches_in_window:
            trainer.lightning_module.on_validation_model_zero_grad()
        trainer.state.stage = "validate"
        try:
            if streams := trainer._data.streams("val"):
                evaluate(trainer, "validation", streams, lambda: may_break_off and self._flags.signals.received)
        except Interrupted:
            self._flags.share()
            self._save_and_exit(self._flags.signal)
        resume.set_rng(trainer, self.frozen["rng"])
        trainer.state.stage, self.frozen = "train", outer
        self._validated_at, self._flags.last_validation = self.progress.total_batches, time.monotonic()

    def _save_after_validation(self) -> None:
        self.trainer.state.stage = "validate"
        self.hooks.call_only("on_validation_end", Checkpoint)
        self.trainer.state.stage = "train"

    def _out_of_steps(self) -> bool:
        return self._flags.end_the_run(between_steps=not self.optimization.batches_in_window)

    def _done(self) -> bool:
        return self._out_of_steps() or 0 <= (self.trainer.max_epochs or 0) <= self.progress.epoch
