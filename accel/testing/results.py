"""How a check of an accelerator ends."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from accel.accelerators import Accelerator

Check = Callable[[Accelerator], str]
"""Returns what it found, or raises."""


@dataclass(frozen=True)
class Result:
    name: str
    passed: bool
    """False only for a failure."""
    skipped: bool
    detail: str
    seconds: float = 0.0


class Failed(Exception):
    pass


class Skipped(Exception):
    pass


def require(condition: bool, complaint: str) -> None:
    if not condition:
        raise Failed(complaint)


def run_check(name: str, check: Check, accelerator: Accelerator) -> Result:
    start, passed, skipped = time.monotonic(), False, False
    try:
        detail, passed = check(accelerator), True
    except Skipped as reason:
        detail, passed, skipped = str(reason), True, True
    except Failed as reason:
        detail = str(reason)
    except Exception as error:
        detail = f"{type(error).__name__}: {error}"
    return Result(name, passed, skipped, detail, round(time.monotonic() - start, 1))
