"""Keeping gloo's threads from slowing each other where the ranks compute on every core."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress


@contextmanager
def starting_batch_threads() -> Iterator[None]:
    """Threads that start in this block do not displace a running one when they wake.

    Otherwise gloo's socket thread displaces the thread that holds its lock, and then spins for a whole time slice.
    """
    with ExitStack() as undo:
        if sys.platform == "linux":
            with suppress(OSError):  # A sandbox may forbid it, which costs only speed.
                if os.sched_getscheduler(0) == os.SCHED_OTHER:
                    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                    undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
