"""Signals that ask a run to finish its step, save and exit."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from types import FrameType

# SIGUSR1 is what `sbatch --signal=USR1@120` sends ahead of the time limit. SIGBREAK is Windows's Ctrl-Break.
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGBREAK") if hasattr(signal, name)]


@dataclass
class Signals:
    received: int = 0
    """The number of the first signal that came, or 0."""


@contextmanager
def catch_signals() -> Iterator[Signals]:
    """Notes the signals in place of dying from them. The program's own handlers still run."""
    signals = Signals()
    if threading.current_thread() is not threading.main_thread():  # Python gives signals to the main thread only.
        yield signals
        return
    previous = {number: signal.getsignal(number) for number in _SIGNALS if _is_ours_to_catch(number)}
    owner, interrupted = os.getpid(), False

    def note(number: int, frame: FrameType | None) -> None:
        nonlocal interrupted
        handler = previous[number]
        if os.getpid() != owner and number == signal.SIGTERM and handler == signal.SIG_DFL:
            # A forked helper, such as a worker of a multiprocessing pool, must still obey `terminate()`.
            signal.signal(number, handler)
            signal.raise_signal(number)
        signals.received = signals.received or number
        if number == signal.SIGINT:
            if interrupted:
                raise KeyboardInterrupt
            interrupted = True
            if os.getpid() == owner and os.environ.get("RANK", "0") == "0":
                with suppress(OSError):  # `print` is not safe to re-enter.
                    os.write(2, b"\nStopping after this step. Press Ctrl-C again to stop at once.\n")
        if callable(handler) and handler is not signal.default_int_handler:
            handler(number, frame)

    for number in previous:
        signal.signal(number, note)
    try:
        yield signals
    finally:
        for number, handler in previous.items():
            if signal.getsignal(number) is note:  # A handler that was installed during the run stays.
                signal.signal(number, handler)


def _is_ours_to_catch(number: signal.Signals) -> bool:
    handler = signal.getsignal(number)
    if handler is None:  # Set by native code, so it could not be put back.
        return False
    if number.name == "SIGUSR1":  # It has no meaning but the one that the program gives it.
        return handler == signal.SIG_DFL
    # Shells start background jobs with SIGINT ignored; that is not the program's wish.
    return handler != signal.SIG_IGN or number == signal.SIGINT


def shield_worker() -> None:
    """Keeps a loader worker alive through signals meant for the run, and no longer than its parent."""
    parent = multiprocessing.parent_process()
    if parent is None:
        return
    for number in _SIGNALS:
        if number != signal.SIGTERM:  # That one is how the parent ends a worker.
            signal.signal(number, lambda *_: None)  # SIG_IGN would pass to programs that the dataset runs.
    if sys.platform != "win32":
        os.setpgid(0, 0)
    if sys.platform == "linux" and "SLURM_JOB_ID" in os.environ:
        # SLURM signals every process of the job, whatever its group, so only the sender tells the two uses apart.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

        def obey_only_parent() -> None:
            while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent.pid:
                pass
            os._exit(0)

        threading.Thread(target=obey_only_parent, daemon=True).start()
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()


def _end_with(parent: BaseProcess) -> None:
    parent.join()
    os._exit(0)
