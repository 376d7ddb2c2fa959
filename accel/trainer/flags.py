"""When to stop, save or validate. The loop acts only on flags that all ranks have seen."""

import math
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING

from accel.distributed.signals import Signals
from accel.errors import MisconfigurationException

if TYPE_CHECKING:
    from accel.trainer.run_state import RunState
    from accel.trainer.trainer import Trainer

_HOOKS_AFTER_THE_EXCHANGE = (
    *("on_before_backward", "backward", "on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping"),
    *("optimizer_step", "lr_scheduler_step", "on_train_batch_end"),
)


class Flags:
    def __init__(self, run: "RunState") -> None:
        self._run, self._trainer, self._communicator = run, run.trainer, run.strategy.communicator
        self._is_alone = run.strategy.world_size == 1
        self.signals = Signals()
        self.last_validation = time.monotonic()
        self.stop = self.signalled = self.sync_logs = self.validate = False

    def own(self) -> tuple[float, ...]:
        interval = self._trainer.val_check_interval
        overdue = (
            isinstance(interval, timedelta) and time.monotonic() - self.last_validation >= interval.total_seconds()
        )
        return self._trainer.should_stop, self.signals.received > 0, self._run.metrics.wants_sync, overdue

    def share(self, sums: Sequence[float] | None = None) -> None:
        """`sums` are the flags of all ranks, if they were sent with the batch weights, which saves an exchange."""
        if not sums:
            sums = self.own() if self._is_alone else self._communicator.sum("the end of a step", *self.own())
        stop, signalled, sync_logs, validate = sums
        self.stop, self.signalled, self.sync_logs, self.validate = stop > 0, signalled > 0, sync_logs > 0, validate > 0
        if self.stop:
            self._trainer.should_stop = True
        if self.sync_logs:
            self._run.metrics.wants_sync = False

    def signal_number(self) -> int:
        return max(self._communicator.gather("a signal", self.signals.received))

    def need_own_exchange(self) -> bool:
        """The batch weights are sent before backward, which is a step late for a flag that a later hook sets."""
        if self._is_alone:
            return True
        own = self._run.hooks.mention({"should_stop", "sync_dist", "kill", "raise_signal"}, *_HOOKS_AFTER_THE_EXCHANGE)
        return self._communicator.any("the start of an epoch's batches", own)

    def end_the_run(self, between_steps: bool) -> bool:
        trainer = self._trainer
        if 0 <= trainer.max_steps <= trainer.global_step:
            return True
        if not self.stop or not between_steps:
            return False
        return trainer.current_epoch >= (trainer.min_epochs or 0) and trainer.global_step >= (trainer.min_steps or 0)


def validates_this_epoch(trainer: "Trainer") -> bool:
    every = trainer.check_val_every_n_epoch
    return trainer.enable_validation and (not every or (trainer.current_epoch + 1) % every == 0)


def validation_interval(trainer: "Trainer") -> int | None:
    """The batches, or global batches, between validations in this epoch; 0 for its end only, None for none by count."""
    interval, batches = trainer.val_check_interval, trainer.num_training_batches
    what = "global batches" if trainer.global_batch_size else "batches that each rank has"
    if trainer.global_batch_size and batches != math.inf:
        batches = math.ceil(batches / trainer.accumulate_grad_batches)
    if not trainer.enable_validation or isinstance(interval, timedelta):
        return None
    if isinstance(interval, int) and interval > batches and trainer.check_val_every_n_epoch:
        raise MisconfigurationException(
            f"val_check_interval={interval} is more than the {batches} {what} in an epoch. "
            "Lower it, or count across epochs with check_val_every_n_epoch=None."
        )
    if isinstance(interval, float) and interval < 1 and batches == math.inf:
        raise MisconfigurationException("The training loader has no length, so val_check_interval must be a count.")
    if not validates_this_epoch(trainer):
        return None
    return interval if isinstance(interval, int) else 0 if interval == 1 else max(1, int(batches * interval))
