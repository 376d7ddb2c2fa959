"""Gaudi's lazy mode. Operators run at once here, so what is simulated is where the graph would be cut."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

from accel.simulation.card import card

_closures: list[tuple[Callable[..., Any], tuple[Any, ...]]] = []


@cache
def is_lazy() -> bool:
    """Fixed once the bridge is imported. Eager is the default, as it has been since release 1.21."""
    return os.environ.get("PT_HPU_LAZY_MODE", "0") != "0"


def mark_step(device_str: str = "", sync: bool = False) -> None:
    card.unmarked = None
    while _closures:
        closure, args = _closures.pop(0)
        closure(*args)


def add_step_closure(closure: Callable[..., Any], args: tuple[Any, ...] = ()) -> None:
    if is_lazy():
        _closures.append((closure, args))


def expect_mark(after: str) -> None:
    """A lazy card runs nothing until the next mark, so a missing one merges steps into one growing graph."""
    if card.unmarked == after and card.kind.name == "hpu" and is_lazy():
        card.caution(f"lazy mode needs mark_step() after {after}")
