"""What the callbacks that act on a clock or on a monitored metric share."""

import re
import time
from collections.abc import Iterable
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from accel.errors import MisconfigurationException, did_you_mean

if TYPE_CHECKING:
    from accel.trainer.trainer import Trainer

_MOST_STEPS_BETWEEN_LOOKS = 100


def to_timedelta(duration: Any, argument: str) -> timedelta | None:
    result = duration
    if isinstance(duration, str) and (match := re.fullmatch(r"(\d+):(\d\d):(\d\d):(\d\d)", duration.strip())):
        duration = dict(zip(("days", "hours", "minutes", "seconds"), map(int, match.groups()), strict=True))
    if hasattr(duration, "keys"):
        try:
            result = timedelta(**duration)
        except (TypeError, ValueError, OverflowError):
            result = duration
    if result is None or (isinstance(result, timedelta) and result >= timedelta(0)):
        return result
    raise MisconfigurationException(
        f"`{argument}` is {result!r}. Use 'DD:HH:MM:SS' (in quotes in YAML), a dict such as {{'hours': 2}}, "
        "or a timedelta that is not negative."
    )


class SharedAlarm:
    """Rings at the same step on all ranks, each time an interval has passed on rank 0's clock.

    Asking rank 0 blocks. So it also says when to ask next: halfway to the step at which it expects to ring.
    """

    def __init__(self, interval: timedelta) -> None:
        self._seconds = interval.total_seconds()
        self.start(0)

    def start(self, step: int) -> None:
        self._rang_at = self._looked_at = time.monotonic()
        self._looked_step = self._next_look = step

    def rings(self, trainer: "Trainer") -> bool:
        step = trainer.global_step
        if step < self._next_look:
            return False
        now = time.monotonic()
        rings = now - self._rang_at >= self._seconds
        if rings:
            self._rang_at = now
        if trainer.world_size > 1:
            steps = max(step - self._looked_step, 1)
            steps_left = (self._rang_at + self._seconds - now) * steps / max(now - self._looked_at, 1e-9)
            gap = min(int(steps_left / 2), 2 * steps, _MOST_STEPS_BETWEEN_LOOKS)
            rings, self._next_look = trainer.strategy.broadcast((rings, step + gap))
            self._looked_at, self._looked_step = now, step
        return rings


def acts_on_epoch_end(trainer: "Trainer", choice: bool | None) -> bool:
    """Unless the user chose, a callback follows validation only where that has a cadence of its own."""
    if choice is not None:
        return choice
    interval = trainer.val_check_interval
    once_an_epoch = isinstance(interval, float) and interval == 1.0 and trainer.check_val_every_n_epoch == 1
    return once_an_epoch or not trainer.enable_validation


def missing_monitor(monitor: str, logged: Iterable[str]) -> str:
    names = sorted(logged)
    return (
        f"the monitored metric {monitor!r} is not among those logged ({', '.join(names) or 'none'})."
        f"{did_you_mean(monitor, names)} Log it with `self.log({monitor!r}, value)`."
    )
