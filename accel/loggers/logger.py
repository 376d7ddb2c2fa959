"""`Logger`, and what a logger of one's own needs, at Lightning's path."""

import functools
from collections.abc import Callable
from typing import Any

from accel.loggers.base import Logger, Silent, is_rank_zero

__all__ = ["DummyLogger", "Logger", "rank_zero_experiment"]


class DummyLogger(Logger):
    """Takes any call and records nothing. It stands in for the loggers under `fast_dev_run`."""

    name = version = ""
    experiment = Silent()

    def log_metrics(self, *args: Any, **kwargs: Any) -> None: ...

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None: ...

    def __getattr__(self, name: str) -> Any:
        return getattr(self.experiment, name)

    def __getitem__(self, index: int) -> "DummyLogger":
        return self


def rank_zero_experiment(getter: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """For a logger's `experiment`: the other ranks get an object that takes any call and does nothing."""

    @functools.wraps(getter)
    def experiment(logger: Any) -> Any:
        return getter(logger) if is_rank_zero() else Silent()

    return experiment
