"""Times each stage, and stops training at a time limit."""

import time
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal

from accel.callbacks.base import Callback
from accel.callbacks.cadence import to_timedelta
from accel.errors import MisconfigurationException
from accel.notices import notice

if TYPE_CHECKING:
    from accel.trainer.module import Module
    from accel.trainer.trainer import Trainer

_STAGES = ("train", "sanity_check", "validate", "test", "predict")


class Timer(Callback):
    """Times each stage, and stops training at a limit. `Trainer(max_time=...)` adds one.

    Args:
        duration: The limit, which includes the time spent before a resume: "DD:HH:MM:SS", a dict such as `{"hours":
            2}`, or a timedelta. None only measures.
        interval: Whether to stop after the "step" or the "epoch" in which the time is up.
        verbose: Say so when it is.
    """

    def __init__(
        self,
        duration: str | timedelta | dict[str, float] | None = None,
        interval: Literal["step", "epoch"] = "step",
        verbose: bool = True,
    ) -> None:
        if interval not in ("step", "epoch"):
            raise MisconfigurationException(f"Timer: `interval` is {interval!r}; use 'step' or 'epoch'.")
        self._duration = to_timedelta(duration, "max_time")
        self._interval = interval
        self._verbose = verbose
        self._started: dict[str, float] = {}
        self._ended: dict[str, float] = {}
        self._before_resume = 0.0
        self._deadline = float("inf")

    def start_time(self, stage: str = "train") -> float | None:
        """The `time.monotonic()` at which `stage` last began, or None."""
        return self._started.get(_checked(stage))

    def end_time(self, stage: str = "train") -> float | None:
        """The `time.monotonic()` at which `stage` ended, or None if it has not."""
        return self._ended.get(_checked(stage))

    def time_elapsed(self, stage: str = "train") -> float:
        """The seconds that the latest `stage` took, or has taken so far.

        A stage is "train", "sanity_check", "validate", "test" or "predict". "train" includes validation, and the time
        before a resume.
        """
        start = self.start_time(stage)
        spent = 0.0 if start is None else self._ended.get(stage, time.monotonic()) - start
        return spent + (self._before_resume if stage == "train" else 0.0)

    def time_remaining(self, stage: str = "train") -> float | None:
        """The seconds of `duration` that `stage` has left, or None without a limit."""
        return None if self._duration is None else self._duration.total_seconds() - self.time_elapsed(stage)

    def state_dict(self) -> dict[str, Any]:
        return {"time_elapsed": {stage: self.time_elapsed(stage) for stage in _STAGES}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._before_resume = state_dict.get("time_elapsed", {}).get("train", 0.0)

    def on_train_start(self, trainer: "Trainer", pl_module: "Module") -> None:
        self._start("train")
        if self._duration is not None:
            self._deadline = self._started["train"] + self._duration.total_seconds() - self._before_resume
            if trainer.strategy.broadcast(self._before_resume >= self._duration.total_seconds()):
                self._stop(trainer)

    def on_train_batch_end(self, trainer: "Trainer", *_: Any, **__: Any) -> None:
        # One rank is enough: the loop shares `should_stop` with the next optimizer step.
        if time.monotonic() >= self._deadline and self._interval == "step" and trainer.is_global_zero:
            self._stop(trainer)

    def on_train_epoch_end(self, trainer: "Trainer", pl_module: "Module") -> None:
        if self._duration is not None and trainer.strategy.broadcast(time.monotonic() >= self._deadline):
            self._stop(trainer)

    def on_train_end(self, trainer: "Trainer", pl_module: "Module") -> None:
        self._ended["train"] = time.monotonic()

    def on_validation_start(self, trainer: "Trainer", pl_module: "Module") -> None:
        self._start("sanity_check" if trainer.sanity_checking else "validate")

    def on_validation_end(self, trainer: "Trainer", pl_module: "Module") -> None:
        self._ended["sanity_check" if trainer.sanity_checking else "validate"] = time.monotonic()

    def on_test_start(self, trainer: "Trainer", pl_module: "Module") -> None:
        self._start("test")

    def on_test_end(self, trainer: "Trainer", pl_module: "Module") -> None:
        self._ended["test"] = time.monotonic()

    def on_predict_start(self, trainer: "Trainer", pl_module: "Module") -> None:
        self._start("predict")

    def on_predict_end(self, trainer: "Trainer", pl_module: "Module") -> None:
        self._ended["predict"] = time.monotonic()

    def _start(self, stage: str) -> None:
        self._started[stage] = time.monotonic()
        self._ended.pop(stage, None)

    def _stop(self, trainer: "Trainer") -> None:
        if self._verbose and not trainer.should_stop:
            notice(f"The time limit of {self._duration} is reached, so training stops.")
        trainer.should_stop = True


def _checked(stage: str) -> str:
    if stage not in _STAGES:
        raise MisconfigurationException(f"Timer: the stage is {stage!r}; use one of {', '.join(_STAGES)}.")
    return stage
