"""The training loop."""

import math
import os
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from typing import TYPE_CHECKING, NoReturn

from accel.callbacks import Checkpoint, EarlyStopping
from accel.data.loaders import flatten
from accel.data.samplers import epoch_set_first
from accel.data.sources import Round
from accel.distributed.signals import catch_signals
from accel.errors import CheckpointError, MisconfigurationException
from accel.notices import notice, warn
from accel.trainer.accumulators import close
from accel.trainer.automatic import AutomaticOptimization
from accel.trainer.calls import fitted
from accel.trainer.data_wait import DataWait
from accel.trainer.evaluate import Interrupted, evaluate
from accel.trainer.finding import checkpoint_folders
from accel.trainer.flags import Flags, validates_this_epoch, validation_interval
from accel.trainer.job_folders import own_folder
from accel.trainer.manual import ManualOptimization
from accel.trainer.optimization import Optimization
from accel.trainer.restoring import Saved
from accel.trainer.resuming import Resuming
from accel.trainer.schedulers import Schedulers
from accel.trainer.scored import ScoredWeights
from accel.trainer.steps import keeping_buffers, padding, timed_batches

if TYPE_CHECKING:
    from accel.trainer.run_state import RunState

_LOSS_CHECK_INTERVAL = 50
_NOT_PADDING = nullcontext()
_END_HOOKS = ["on_train_end", "on_fit_end"]
_VALIDATION_START_HOOKS = ["on_validation_model_eval", "on_validation_start", "on_validation_epoch_start"]
_VALIDATION_HOOKS = [
    *_VALIDATION_START_HOOKS,
    "on_validation_batch_end",
    "on_validation_epoch_end",
    "on_validation_end",
]


class FitLoop:
    def __init__(self, run: "RunState", saved: Saved | None) -> None:
        self.run, self.trainer, self.strategy = run, run.trainer, run.strategy
        self.progress, self.hooks, self.metrics = run.progress, run.hooks, run.metrics
        self.flags = Flags(run)
        self.optimization: Optimization = (
            AutomaticOptimization(run, self.flags.own) if run.module.automatic_optimization else ManualOptimization(run)
        )
        self.window, self.generators = self.optimization.window, run.engine.generators
        self.schedulers, self.scored = Schedulers(run), ScoredWeights(run)
        if self.trainer.global_batch_size:
            run.data.streams("train")  # This sets the accumulation, which must not be saved as a change by a hook.
        self.resuming = Resuming(run, saved, self.window, self.schedulers)
        self._data_wait = DataWait(lambda: run.engine.accelerator.synchronize(run.strategy.root_device))
        self.running_batch: int | None = None
        """The index of the batch whose hooks or step are running."""
        self._validated_at = -1
        self._has_trained = False
        self.metrics.of_training_batches.clear()
        self.metrics.of_training_hooks.clear()

    def fit(self) -> None:
        trainer, progress, run = self.trainer, self.progress, self.run
        self.resuming.restore_before_train_start()
        with catch_signals() as self.flags.signals:
            if self.resuming.is_fresh:
                self._check_sanity()
            trainer.state.stage = "train"
            if not any(stream.num_batches for stream in run.data.streams("train")):
                warn(
                    "There are no training batches, so `fit` trains nothing. Check the loader and limit_train_batches."
                )
                return
            validation_interval(trainer)
            if trainer.enable_validation:
                run.data.streams("val")
            self.metrics.enter_hooks(self.metrics.of_training_hooks)
            self.resuming.changes.call_start_hook("on_train_start")
            with self._replicas_apart():
                self._restore_after_train_start()
                self.strategy.check_optimizers(trainer.optimizers)
                self.flags.share()
                self._say_if_done()
                while progress.epoch_started or not self._done():
                    self._run_epoch()
                self.resuming.mark_the_end(_END_HOOKS, mid_epoch=False)
            self.metrics.enter_hooks(None)
            run.wait_for_saves()
            for hook in self.hooks.of_callbacks("on_train_end"):
                hook()
            self.hooks.call_savers(self.hooks.only("on_train_end", Checkpoint))
            for hook in self.hooks.of_module("on_train_end"):
                hook()
            self.scored.forget()

    def _check_sanity(self) -> None:
        trainer = self.trainer
        if trainer.enable_validation and trainer.num_sanity_val_steps:
            trainer.state.stage = "sanity_check"
            generators = self.generators.state_dict()
            self.hooks.call("on_sanity_check_start")
            if streams := self.run.data.streams("val"):
                evaluate(self.run, "validation", streams)
            self.hooks.call("on_sanity_check_end")
            self.generators.load_state_dict(generators)
            self.metrics.clear()

    @contextmanager
    def _replicas_apart(self) -> Iterator[None]:
        """Replicas draw different dropout masks. If they were seeded alike, they are alike again afterwards."""
        communicator = self.strategy.communicator
        alike = communicator.topology.world_size > 1 and self.generators.are_alike()
        if communicator.topology.replica:
            self.generators.branch_off()
        yield
        if alike:
            self.generators.load_state_dict(communicator.broadcast("the end of training", self.generators.state_dict()))

    def _restore_after_train_start(self) -> None:
        accumulation = self.trainer.accumulate_grad_batches
        self.resuming.restore_after_train_start()
        (stream,) = self.run.data.streams("train")
        if stream.global_batch:  # The saved run may have split its steps in another way.
            self.trainer.accumulate_grad_batches = accumulation
        if not self.window.batches:  # A plateau scheduler may count steps by it before the first batch.
            self.window.size = self.trainer.accumulate_grad_batches
        elif stream.global_batch and not self.progress.position % stream.global_batch.window:
            raise MisconfigurationException(
                "The checkpoint is from the middle of an optimizer step of another size than global_batch_size="
                f"{stream.global_batch.samples}. Resume as it was saved, or from a checkpoint saved after a step."
            )

    def _say_if_done(self) -> None:
        trainer, progress = self.trainer, self.progress
        if 0 <= trainer.max_steps <= progress.global_step:
            notice(f"Nothing is left to train: step {progress.global_step} has reached max_steps={trainer.max_steps}.")
        elif 0 <= (trainer.max_epochs or 0) <= progress.epoch:
            notice(f"Nothing is left to train: {progress.epoch} epochs have reached max_epochs={trainer.max_epochs}.")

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
            trainer.should_stop = self.flags.stop = True
            trainer.min_epochs = trainer.min_steps = None
        self._end_epoch()

    def _start_epoch(self) -> None:
        data, epoch, every = self.run.data, self.progress.epoch, self.trainer.reload_dataloaders_every_n_epochs
        if epoch and every and epoch % every == 0:
            data.close("train")
            data.close("val")
        (stream,) = data.streams("train")
        self.metrics.enter_hooks(self.metrics.of_training_hooks)
        with ExitStack() as until_begun:
            with self.resuming.before_hooks("on_train_epoch_start"), data.drawing_alike():
                until_begun.enter_context(epoch_set_first(flatten(data.loaders["train"]), epoch))
                self.hooks.call("on_train_epoch_start")
            stream.begin(epoch)
        stream.measure()
        self.progress.epoch_started = True

    def _run_batches(self) -> None:
        run, progress, metrics, hooks = self.run, self.progress, self.metrics, self.hooks
        (stream,) = run.data.streams("train")
        transfer, interval = run.data.transfer(), validation_interval(self.trainer)
        before = [fitted(hook, 2) for hook in hooks.of_callbacks("on_train_batch_start")]
        gates = [fitted(hook, 2) for hook in hooks.of_module("on_train_batch_start")]
        after = [fitted(hook, 3) for hook in hooks.get("on_train_batch_end")]
        if hooks.mention({"save_checkpoint"}, "on_train_batch_end"):  # Its file must hold what the later hooks do.
            after = [hooks.as_savers("on_train_batch_end", 3)]
        savers = hooks.only("on_train_batch_end", Checkpoint)
        exchanges_flags, run_batch = self.flags.need_own_exchange(), self.optimization.run_batch
        run_padding = keeping_buffers(run)(run_batch)

        with closing(stream.batches(progress.position, progress.batch_idx)) as batches:
            for deal in self._data_wait.watch(timed_batches(run, batches), self.trainer.train_dataloader):
                if stream.global_batch and self.trainer.accumulate_grad_batches != stream.dealing.rounds_per_window:
                    raise MisconfigurationException(
                        "A hook changed accumulate_grad_batches, which global_batch_size sets. Drop one of them."
                    )
                index = self.running_batch = self._begin_batch(deal)
                with _NOT_PADDING if deal.present else padding(run):
                    batch = transfer(deal.batch, 0)
                    metrics.enter_batch(metrics.of_training_batches, batch, deal.samples, not deal.present)
                    for hook in before:
                        hook(batch, index)
                    if gates and gates[0](batch, index) == -1:
                        return self._skip_rest_of_epoch()
                    outputs, stepped = (run_batch if deal.present else run_padding)(batch, index, deal)
                    self._count(deal, stepped, interval)
                    for hook in after:
                        hook(outputs, batch, index)
                if stepped:
                    self._after_step(exchanges_flags)
                if savers:
                    hooks.call_savers(savers, outputs, batch, index)
                if self._end_batch(stepped):
                    return
        progress.is_last_batch = True

    def _begin_batch(self, deal: Round) -> int:
        trainer, progress = self.trainer, self.progress
        progress.is_last_batch = deal.last
        if trainer.optimizers != self.optimization.step.optimizers:
            self.optimization.take_optimizers()
        closes = deal.last or self.window.batches + 1 >= trainer.accumulate_grad_batches
        every = trainer.log_every_n_steps
        self.run.is_logging_step = bool(every) and closes and (progress.rounds_stepped + 1) % every == 0
        return progress.batch_idx

    def _count(self, deal: Round, stepped: bool, interval: int | None) -> None:
        progress = self.progress
        progress.batch_idx += 1
        progress.total_batches += 1
        progress.position += deal.span
        progress.rounds_stepped += stepped
        if stepped and self.trainer.lr_scheduler_configs:
            self._step_schedulers("step", plateau=False)
        if deal.last:
            self._step_schedulers("epoch", plateau=False)
        if interval and self.trainer.global_batch_size:
            by_epoch = self.trainer.check_val_every_n_epoch
            steps = math.ceil(progress.batch_idx / self.window.size) if by_epoch else progress.rounds_stepped
            progress.validation_due = stepped and steps % interval == 0
        elif interval:
            counted = progress.batch_idx if self.trainer.check_val_every_n_epoch else progress.total_batches
            progress.validation_due = counted % interval == 0
        else:
            progress.validation_due = interval == 0 and deal.last

    def _after_step(self, exchanges_flags: bool) -> None:
        metrics, progress, logging = self.metrics, self.progress, self.run.is_logging_step
        metrics.log_traced()
        self.scored.forget()
        self.flags.share(None if exchanges_flags else self.window.flag_sums)
        self.strategy.sync_buffers()
        progress.validation_due |= self.flags.validate and validates_this_epoch(self.trainer)
        if logging or self.flags.sync_logs:
            metrics.publish_step(combine=True, to_loggers=logging)
        if logging:
            metrics.write_row()
        if logging or (not self.trainer.log_every_n_steps and progress.rounds_stepped % _LOSS_CHECK_INTERVAL == 0):
            self.optimization.nonfinite.check()
        if not progress.validation_due and self.trainer.lr_scheduler_configs:
            self._step_schedulers("step", plateau=True)

    def _end_batch(self, stepped: bool) -> bool:
        """Returns whether the run ends here."""
        self.run.is_logging_step, self.running_batch = False, None
        if not self._has_trained:
            self._has_trained = True
            self._warn_of_eval_mode()
        if self.run.profiler:
            self.run.profiler.step()
        if stepped and self.flags.signalled:
            self._save_and_exit()
        if self.progress.validation_due:
            self._validate_on_schedule()
        return stepped and self.flags.end_the_run(between_steps=True)

    def _warn_of_eval_mode(self) -> None:
        module = self.run.module
        layers = [layer for layer in module.modules() if any(p.requires_grad for p in layer.parameters(recurse=False))]
        if layers and not any(layer.training for layer in layers):
            warn(
                f"Every layer of {type(module).__name__} that is trained is in eval mode, so dropout is off and batch "
                "statistics stay as they are. `from_pretrained` gives models in that mode: call `.train()` on yours."
            )

    def _step_schedulers(self, interval: str, plateau: bool) -> None:
        if interval == "epoch":
            self.schedulers.step(interval, plateau, self.progress.epoch + 1)
        elif self.optimization.step.updated:
            self.schedulers.step(interval, plateau, math.ceil(self.progress.batch_idx / self.window.size))

    def _skip_rest_of_epoch(self) -> None:
        self.progress.is_last_batch, self.run.is_logging_step, self.running_batch = True, False, None
        self.progress.batch_idx += 1
        self.window.batches = 0
        self._step_schedulers("epoch", plateau=False)

    def _end_epoch(self) -> None:
        run, progress, metrics = self.run, self.progress, self.metrics
        run.epoch_is_whole = progress.is_last_batch
        self.optimization.nonfinite.end_epoch()
        if not progress.is_last_batch:  # A longer run would not have come here.
            validates = self.flags.stop and validates_this_epoch(self.trainer)
            validates = validates and self._validated_at != progress.total_batches
            hooks = ["on_train_epoch_end", *_END_HOOKS, *(_VALIDATION_HOOKS if validates else ())]
            self.resuming.mark_the_end(hooks, mid_epoch=True)
            if validates:
                self._validate()
                self._save_after_validation()
        metrics.enter_hooks(metrics.of_training_hooks)
        with self.resuming.before_hooks("on_train_epoch_end"):
            metrics.publish_epoch(metrics.of_training_batches)
            with run.data.drawing_alike():
                self.hooks.call("on_train_epoch_end")
        self.optimization.step.check_weights([run.module])
        metrics.publish_epoch(metrics.of_training_hooks)
        close(metrics.of_training_batches)
        close(metrics.of_training_hooks)
        metrics.enter_hooks(None)
        for hook in self.hooks.only("on_train_epoch_end", EarlyStopping):
            hook()
        if progress.is_last_batch:
            self._step_schedulers("epoch", plateau=True)
        metrics.write_row()
        run.save_logs()
        progress.epoch_finished = True
        self.hooks.call_savers(self.hooks.only("on_train_epoch_end", Checkpoint))
        progress.next_epoch()
        self.flags.share()
        if self.flags.signalled:
            self._save_and_exit()

    def _out_of_steps(self) -> bool:
        return self.flags.end_the_run(between_steps=not self.window.batches)

    def _done(self) -> bool:
        return self._out_of_steps() or 0 <= (self.trainer.max_epochs or 0) <= self.progress.epoch

    # Validation.

    def _validate_on_schedule(self) -> None:
        self._validate()
        self.progress.validation_due = False
        if not self.window.batches:
            self._step_schedulers("step", plateau=True)
        self._save_after_validation()
        self.flags.share()

    def _validate(self) -> None:
        """Validation leaves the random generators as it found them, so its cadence changes no weight."""
        run = self.run
        # What the user's hooks set up for validation, such as averaged weights, only their closing hooks undo.
        may_break_off = not self.hooks.of_users(*_VALIDATION_START_HOOKS)
        with self.resuming.before_hooks(*_VALIDATION_HOOKS), self.resuming.validating():
            if not self.window.batches:
                run.module.on_validation_model_zero_grad()
            self.trainer.state.stage = "validate"
            try:
                if streams := run.data.streams("val"):
                    with self.scored.validating():
                        evaluate(run, "validation", streams, lambda: may_break_off and self.flags.signals.received > 0)
            except Interrupted:
                self._save_and_exit()
        self.trainer.state.stage = "train"
        self._validated_at, self.flags.last_validation = self.progress.total_batches, time.monotonic()

    def _save_after_validation(self) -> None:
        self.trainer.state.stage = "validate"
        self.hooks.call_savers(self.hooks.only("on_validation_end", Checkpoint))
        self.trainer.state.stage = "train"

    def _save_and_exit(self) -> NoReturn:
        trainer, number = self.trainer, self.flags.signal_number()
        name = signal.Signals(number).name
        if trainer.fast_dev_run:
            notice(f"Stopped by {name}.")
        else:
            folders = checkpoint_folders(trainer) or [
                own_folder(trainer.strategy, f"{trainer.default_root_dir}/checkpoints")
            ]
            wishes = {getattr(saver, "trainable_only", False) for saver in trainer.checkpoint_callbacks}
            options = {"trainable_only": True} if wishes == {True} else {}  # A subclass may lack the argument.
            try:
                self.run.wait_for_saves()
            except CheckpointError as error:  # This last save may still work.
                warn(str(error))
            trainer.save_checkpoint(path := os.path.join(folders[0], "interrupted.ckpt"), **options)
            notice(
                f"Stopped by {name} after step {trainer.global_step}. Saved {path}; ckpt_path='last' goes on from it."
            )
        raise SystemExit(128 + number)
