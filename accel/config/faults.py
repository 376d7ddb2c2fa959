"""Gathering a config's faults, so that one message names them all."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from accel.errors import MisconfigurationException

_MOST_SHOWN = 30
_gathered: ContextVar[list[Exception] | None] = ContextVar("faults", default=None)


def report(error: Exception) -> None:
    """Note a fault and go on. Outside `gathering`, raise it."""
    gathered = _gathered.get()
    if gathered is None:
        raise error
    gathered.append(error)


def fault_count() -> int:
    return len(_gathered.get() or ())


@contextmanager
def going_on() -> Iterator[None]:
    """A fault ends this block, but not the check."""
    try:
        yield
    except MisconfigurationException as error:
        report(error)


@contextmanager
def gathering() -> Iterator[None]:
    """Raises, as it ends, one error for all the faults that were reported or raised in the block."""
    gathered: list[Exception] = []
    token = _gathered.set(gathered)
    try:
        with going_on():
            yield
    finally:
        _gathered.reset(token)
    faults = list({str(fault): fault for error in gathered for fault in getattr(error, "faults", [error])}.values())
    if len(faults) == 1:
        raise faults[0]
    if faults:
        raise _Faults(faults)


class _Faults(MisconfigurationException):
    def __init__(self, faults: list[Exception]) -> None:
        super().__init__(faults)
        self.faults = faults

    def __str__(self) -> str:
        more = len(self.faults) - _MOST_SHOWN
        lines = [*map(str, self.faults[:_MOST_SHOWN]), *([f"and {more} more"] if more > 0 else [])]
        return "\n  ".join([f"the config has {len(self.faults)} faults.", *lines])
