"""Sending to a server from a background thread, so that an outage never holds up training."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from itertools import count, islice, takewhile
from typing import Any, NamedTuple

from accel.checkpoint.credentials import redacted
from accel.notices import notice, printable, warn

PATIENCE = 5.0
"""Seconds without an answer that count as an outage."""
MOST_VALUES = 200_000
_BATCH_ROWS = 200
_GATHER_SECONDS = 1.0
_LONGEST_PAUSE = 5.0


class Row(NamedTuple):
    metrics: dict[str, float]
    step: int
    milliseconds: int


class _Job(NamedTuple):
    call: Callable[..., object]
    row: Row | None = None


class Sender:
    """Runs jobs in order. One that fails is tried again, unless `is_refusal` says that the error would not pass.

    The thread lives only while there are jobs. Warnings come from the caller's thread, at its next call.
    """

    def __init__(
        self, subject: str, is_refusal: Callable[[Exception], bool], warned: set[str], slow_jobs: bool = False
    ) -> None:
        """`warned` has the kinds of warning given so far. Senders to one server share it."""
        self._warned = warned
        self._subject, self._is_refusal, self._slow_jobs = subject, is_refusal, slow_jobs
        self._changed = threading.Condition()
        self._jobs: deque[_Job] = deque()
        self._taken: list[_Job] = []  # Out of the queue, and not yet sent.
        self._values = 0
        self._is_running = self._is_urgent = self._is_behind = False
        self._progress_time = 0.0
        self._warnings: dict[str, str] = {}  # By kind.
        self.failures = 0
        self.error: Exception | None = None
        """Why the present job has failed so far."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts empty, since the original sends what it holds."""
        return Sender, (self._subject, self._is_refusal, self._warned, self._slow_jobs)

    def __len__(self) -> int:
        with self._changed:
            return len(self._taken) + len(self._jobs)

    def put(self, call: Callable[..., object], row: Row | None = None) -> None:
        """Queues `call()`, or with a `row`, `call(rows)` for it and its neighbours in the queue."""
        with self._changed:
            self._jobs.append(_Job(call, row))
            self._values += len(row.metrics) if row else 0
            if self._values > MOST_VALUES:
                self._thin()
            if not self._is_running:
                self._is_running, self._progress_time = True, time.monotonic()
                threading.Thread(target=self._work, name=f"accel: {self._subject}", daemon=True).start()
        self._report()

    def rows(self) -> list[Row]:
        """Those that the server may not have yet."""
        with self._changed:
            return [job.row for job in (*self._taken, *self._jobs) if job.row]

    def wait(self) -> bool:
        """Whether all was sent in a few seconds. It gives up at the first sign of an outage, and at once in one."""
        end = time.monotonic() + 2 * PATIENCE
        with self._changed:
            while self._is_running and not self.error:
                if (left := min(self._left(PATIENCE), end - time.monotonic())) <= 0:
                    break
                self._hurry(left)
        self._report()
        return not self._is_running

    def finish(self, patience: float) -> bool:
        """Whether all was sent. It gives up after `patience` seconds without progress."""
        start = time.monotonic()
        with self._changed:
            while self._is_running:
                spent = time.monotonic() - start
                if (left := max(self._left(patience), patience - spent)) <= 0:
                    break
                self._hurry(min(left, 0.5))
        self._report()
        return not self._is_running

    def _left(self, patience: float) -> float:
        return self._progress_time + patience - time.monotonic()

    def _hurry(self, seconds: float) -> None:
        self._is_urgent = True
        self._changed.notify_all()
        self._changed.wait(seconds)

    def _work(self) -> None:
        pause = 0.0 if self._slow_jobs else _GATHER_SECONDS
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._is_urgent, pause)
                self._is_urgent = False
                self._taken = self._taken or self._take()
            error = self._attempt(self._taken)
            if error and not self._is_refusal(error):
                with self._changed:
                    self.error, self.failures = error, self.failures + 1
                    self._changed.notify_all()
                time.sleep(0.25)  # Even for a caller that waits.
                pause = min(2 * pause + 0.25, _LONGEST_PAUSE)
                continue
            with self._changed:
                if error:
                    problem = f"{self._subject}: something was refused and is left out ({summary(error)})."
                    self._warnings.setdefault(f"refused {type(error).__name__}", problem)
                self._taken, self.error, self._progress_time, pause = [], None, time.monotonic(), 0.0
                if not self._jobs:
                    self._is_running = self._is_urgent = False
                    self._changed.notify_all()
                    return
                if len(self._jobs) < _BATCH_ROWS and self._jobs[0].row and not self._slow_jobs:
                    pause = _GATHER_SECONDS  # A request for each step would take the interpreter from training.
                self._changed.notify_all()

    def _take(self) -> list[_Job]:
        first = self._jobs[0]
        alike = takewhile(lambda job: job.row and job.call == first.call, islice(self._jobs, _BATCH_ROWS))
        taken = [self._jobs.popleft() for _ in range(len(list(alike)) or 1)]
        self._values -= sum(len(job.row.metrics) for job in taken if job.row)
        return taken

    @staticmethod
    def _attempt(jobs: list[_Job]) -> Exception | None:
        try:
            jobs[0].call(*([[job.row for job in jobs]] if jobs[0].row else []))
        except Exception as error:  # The servers' clients have no common class of errors.
            return error
        return None

    def _thin(self) -> None:
        """Halves the commonest kind of row, so that curves keep their span and rare scores stay whole."""
        sizes: Counter[tuple[str, ...]] = Counter()
        for row in (job.row for job in self._jobs if job.row):
            sizes[tuple(row.metrics)] += len(row.metrics)
        names, turns, kept = max(sizes, key=sizes.__getitem__), count(), deque[_Job]()
        for job in self._jobs:
            if job.row and tuple(job.row.metrics) == names and next(turns) % 2 == 0 and job is not self._jobs[-1]:
                self._values -= len(names)
            else:
                kept.append(job)
        self._jobs = kept
        problem = f"{self._subject}: over {MOST_VALUES:,} values are waiting, so the most frequent are thinned out."
        self._warnings.setdefault("full", problem)

    def _report(self) -> None:
        with self._changed:
            is_stalled = self._is_running and not self._slow_jobs and self._left(PATIENCE) <= 0
            if (self.error or is_stalled) and "outage" not in self._warned:
                cause = summary(self.error) if self.error else f"no answer in {PATIENCE:g} s"
                self._warnings["outage"] = f"{self._subject} is failing ({cause}). Training goes on; it will catch up."
                self._is_behind = True
            has_caught_up = self._is_behind and not (self.error or is_stalled) and len(self._jobs) < _BATCH_ROWS
            self._is_behind &= not has_caught_up
            fresh = [message for kind, message in self._warnings.items() if kind not in self._warned]
            self._warned.update(self._warnings)
        for message in fresh:
            warn(message)
        if has_caught_up:
            notice(f"{self._subject} works again.")


def summary(error: Exception) -> str:
    """The clients wrap a socket's error, which says the most, in several of their own."""
    root: BaseException = error
    while root.__context__ is not None:
        root = root.__context__
    error = root if isinstance(root, OSError) else error
    return printable(redacted(f"{type(error).__name__}: {error}", {})[:300])
