"""`Logger`, and what a logger of one's own needs, at Lightning's path."""

import functools
from collections.abc import Callable
from typing import Any

from accel.loggers.base import Logger, Silent, is_rank_zero

__all__ = ["Logger", "rank_zero_experiment"]


def rank_zero_experiment(getter: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """For a logger's `experiment`: the other ranks get an object that takes any call and does nothing."""

    @functools.wraps(getter)
    def experiment(logger: Any) -> Any:
        return getter(logger) if is_rank_zero() else Silent()

    return experiment
