"""When to stop, save or validate. The loop acts only on flags that all ranks have seen."""

import math
import time
from datetime import timedelta
from typing import TYPE_CHECKING

from accel.distributed.signals import Signals
from accel.errors import MisconfigurationException

if TYPE_CHECKING:
    from accel.trainer.trainer import Trainer


class Flags:
    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer
        self.signals = Signals()
        self.last_validation = time.monotonic()
        self.stop = self.sync_logs = self.validate = False
        self.signal = 0

    def own(self) -> tuple[float, ...]:
        trainer = self._trainer
        interval = trainer.val_check_interval
        overdue = (
            isinstance(interval, timedelta) and time.monotonic() - self.last_validation >= interval.total_seconds()
        )
        return (
            trainer.should_stop,
            self.signals.received,
            self.signals.received > 0,
            trainer._metrics.wants_sync,
            overdue,
        )

    def share(self, shared: list[float] | None = None) -> None:
        """`shared` has each rank's weight and flags, if they came with the gradients."""
        trainer = self._trainer
        if trainer.strategy.world_size == 1:
            flags = self.own()
        else:
            flags = tuple(shared or trainer.strategy.communicator.sum("the end of a step", *self.own()))
            trainer.should_stop |= bool(flags[0])
        self.stop, self.signal, self.sync_logs, self.validate = (
            bool(flags[0]),
            round(flags[1] / max(1, flags[2])),
            flags[3] > 0,
            flags[4] > 0,
        )
        trainer._metrics.wants_sync = False

    def hooks_may_set_them(self) -> bool:
        """Flags ride with the gradients, which is a step late for what the user's own hooks decide after them."""
        own = self._trainer._hooks.has_users("on_after_backward", "on_before_optimizer_step", "on_train_batch_end")
        return self._trainer.strategy.communicator.any("the start of an epoch's batches", own)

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
    """The batches between validations in this epoch; 0 for its end only, None for none by count."""
    interval, batches = trainer.val_check_interval, trainer.num_training_batches
    if not trainer.enable_validation or isinstance(interval, timedelta):
        return None
    if isinstance(interval, int) and interval > batches and trainer.check_val_every_n_epoch:
        raise MisconfigurationException(
            f"val_check_interval={interval} is more than the {batches} batches that each rank has in an epoch. "
            "Lower it, or count across epochs with check_val_every_n_epoch=None."
        )
    if isinstance(interval, float) and interval < 1 and batches == math.inf:
        raise MisconfigurationException("The training loader has no length, so val_check_interval must be a count.")
    if not validates_this_epoch(trainer):
        return None
    return interval if isinstance(interval, int) else 0 if interval == 1 else max(1, int(batches * interval))
