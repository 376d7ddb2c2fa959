"""A thread in each rank that reports trouble to the coordinator on rank 0, and ends the rank of a failed run."""

import atexit
import itertools
import os
import queue
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from types import TracebackType
from typing import NoReturn

import torch.distributed as dist

from accel.distributed.cluster import Cluster
from accel.distributed.coordinator import CUT_OFF, INTERRUPTED, POLL, Coordinator, receive, send, show
from accel.distributed.diagnosis import Report, describe_exit, explain, is_lost_contact, report_error, report_stack

_GRACE = 3.0
"""Seconds for a rank of a failed run to unwind by itself, through `on_exception` hooks and `finally` blocks."""
_DRAIN = 3.0
"""Seconds that an exchange may go on after a rank has left: that rank may have done its part."""
_NEVER = float("inf")


class Membership:
    """This process's part in a run of several ranks."""

    def __init__(self, cluster: Cluster, store: "dist.Store") -> None:
        self.cluster = cluster
        self.store = self._root_store = store
        self._runs = itertools.count()
        self._link: Connection | None = None
        self._coordinator: Coordinator | None = None
        self._exchange: str | None = None
        self._exchanges = 0
        self._watch_ended = threading.Event()
        self._waiting_since = self._timeout = self._verdict_due = _NEVER
        self._thread_id = threading.get_ident()
        self._sending = threading.Lock()
        self._verdicts: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._alarm = Report()
        self._failed_status = 0
        self._own_status: object = 0
        self._leaving = self._cause_is_known = False

    @property
    def waiting(self) -> str | None:
        """The exchange that this rank is blocked in."""
        return None if self._waiting_since == _NEVER else self._exchange

    @waiting.setter
    def waiting(self, exchange: str | None) -> None:
        self._exchange = exchange or self._exchange
        self._exchanges += exchange is not None
        self._waiting_since = time.monotonic() if exchange else _NEVER

    def begin_run(self, timeout: timedelta) -> None:
        self._thread_id, self._timeout = threading.get_ident(), timeout.total_seconds()
        # A program that destroyed its process group gets a new one, which must not find the old one's keys.
        self.store = dist.PrefixStore(f"run {next(self._runs)}", self._root_store)

    def supervise(self, link: Connection, coordinator: Coordinator | None) -> None:
        self._link, self._coordinator = link, coordinator
        self._previous_hook, sys.excepthook = sys.excepthook, self._on_uncaught
        self._signals, self._signal_writer = socket.socketpair()
        self._signal_writer.setblocking(False)
        # Python's handlers cannot run while a collective blocks, but this socket hears of each signal at once.
        with suppress(ValueError):
            if (taken := signal.set_wakeup_fd(self._signal_writer.fileno())) != -1:
                signal.set_wakeup_fd(taken)
        atexit.register(self._leave)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._disown)
        threading.Thread(target=self._run, args=(link,), name="accel-supervisor", daemon=True).start()

    def fail(self, error: BaseException) -> None:
        """Ends all ranks over `error`, unless all raised it. Exits where it only echoes another rank's failure."""
        if isinstance(error, SystemExit):
            self._own_status = error.code
        elif self._link and not self._failed_status and not getattr(error, "on_all_ranks", False):
            self._put_to_coordinator(error)
        self._cause_is_known = getattr(error, "on_all_ranks", False)
        if self._failed_status and is_lost_contact(error):
            raise SystemExit(self._failed_status) from None

    def _put_to_coordinator(self, error: BaseException) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._raise_alarm("interrupted")
        else:
            self._raise_alarm("alarm", report_error(error, self._exchange))
        if self._verdicts.get() == "carry on":
            error.on_all_ranks = True  # type: ignore[attr-defined]

    def _on_uncaught(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        with suppress(SystemExit):
            self.fail(error)
        self._own_status = 1
        if not self._link or (self.cluster.rank == 0 and not self._failed_status):
            self._previous_hook(kind, error, trace)

    def _raise_alarm(self, kind: str, report: Report | None = None) -> None:
        self._alarm = report or Report()
        self._verdict_due = min(self._verdict_due, time.monotonic() + POLL + 3)
        self._send(kind, report)

    def _send(self, kind: str, report: Report | None = None, poll: int | None = None) -> None:
        with self._sending:
            if self._link:
                send(self._link, kind, report and (poll, asdict(replace(report, exchanges=self._exchanges))))

    def _report(self) -> Report:
        handled = sys._current_exceptions().get(self._thread_id)
        error = handled[1] if isinstance(handled, tuple) else handled  # A tuple before Python 3.12.
        if error and is_lost_contact(error):
            return report_error(error, self._exchange)
        frame = sys._current_frames().get(self._thread_id)
        return report_stack(traceback.extract_stack(frame) if frame else traceback.StackSummary(), self.waiting)

    def _run(self, link: Connection) -> None:
        status = self._watch(link)
        self._failed_status = status or self._failed_status
        self._watch_ended.set()
        if status:
            self._verdicts.put("stop")
            time.sleep(0.5 if status == INTERRUPTED else _GRACE)
            end_process(status, self._owns_store())

    def _watch(self, link: Connection) -> int:
        """Returns the exit status once the run has failed, or 0 once this rank has no more part in it."""
        someone_left, interrupts, last_free = False, 0, 0.0
        while True:
            ready = wait([link, self._signals], timeout=0.2)
            kind, content = receive(link) if link in ready else ("", None)
            if kind == "stop":
                return int(content or 1)
            if kind in ("closed", "cut", "all left"):
                # Beyond a cut link nobody knows who else is there, so each host says it.
                speaks = self.cluster.local_rank == 0 if kind == "cut" else self.cluster.rank == 1
                if speaks and not self._leaving:
                    show(f"Rank 0 {CUT_OFF if kind == 'cut' else describe_exit(None)}, so all ranks stop.")
                return 0 if self._leaving else 1
            if kind == "ask" and self._verdict_due == _NEVER:
                self._send("answer", self._report(), poll=content)
            if kind == "carry on":
                self._verdict_due = _NEVER
                self._verdicts.put(kind)
            if self._signals in ready:
                interrupts += self._signals.recv(64).count(signal.SIGINT)
            someone_left |= kind == "someone left"
            now = time.monotonic()
            blocked = (someone_left or interrupts > 1) and not self._leaving and self._report().waits
            last_free = last_free if blocked and last_free else now
            if self._verdict_due == _NEVER:
                if blocked and interrupts > 1 and self._signals in ready:
                    self._raise_alarm("interrupted")
                elif now - self._waiting_since > self._timeout or now - last_free > _DRAIN:
                    self._raise_alarm("alarm", self._report())
            elif now > self._verdict_due and self.cluster.rank > 0 and not ready:
                self._give_up_on_rank_zero()
                return 1

    def _give_up_on_rank_zero(self) -> None:
        import psutil

        if self.cluster.rank == 1 or self._alarm.error:
            show(explain({self.cluster.rank: self._alarm}, {}, [0, self.cluster.rank]))
        if self.cluster.launcher == "accel":
            with suppress(psutil.Error):
                psutil.Process(int(os.environ["ACCEL_PARENT_PID"])).kill()

    def _owns_store(self) -> bool:
        return self.cluster.launcher == "accel"

    def _disown(self) -> None:
        """In a forked loader worker, whose copies of the connections would hide this rank's death."""
        if self._link:
            for link in (self._link, *(self._coordinator.links.values() if self._coordinator else ())):
                link.close()
            self._link = None
            signal.set_wakeup_fd(-1)

    def _leave(self) -> None:
        if not self._link:
            return
        try:
            if not self._failed_status:
                self._leaving = True
                # Launchers end the other ranks when one exits with an error, as after a signal. That would cut short
                # what rank 0 still writes, and replace the status. So all leave together, and are then deaf to it.
                is_launched = self.cluster.launcher != "accel"
                if is_launched:
                    signal.signal(signal.SIGTERM, signal.SIG_IGN)
                self._send("leaving")
                if dist.is_initialized():
                    dist.destroy_process_group()
                if self._coordinator:
                    self._see_others_out(self._coordinator)
                if is_launched:
                    self._watch_ended.wait()
        except KeyboardInterrupt:
            self._failed_status = INTERRUPTED
        if self._failed_status:
            for child in self._coordinator.children.values() if self._coordinator else ():
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_GRACE)
            end_process(self._failed_status, self._owns_store())

    def _see_others_out(self, coordinator: Coordinator) -> None:
        if not coordinator.wait():
            self._verdicts.get()
            return
        statuses = {rank: child.wait() for rank, child in coordinator.children.items()}
        for rank, status in statuses.items():
            if status not in (0, self._own_status):
                if not (self._cause_is_known and status > 0):
                    show(f"Rank {rank} {describe_exit(status)}.")
                end_process(status if status > 0 else 1, self._owns_store())
        if self._owns_store():
            clean_up()


def clean_up(children: Iterable[subprocess.Popen] = ()) -> None:
    """Kills `children` with all that they started, and removes the store of ranks that accel started."""
    for child in children:
        _kill_descendants(child.pid)
        child.kill()
        child.wait()
    shutil.rmtree(os.environ["ACCEL_STORE_FOLDER"], ignore_errors=True)


def end_process(status: int, owns_store: bool) -> NoReturn:
    """Exits even while another thread is blocked in a collective, and leaves no process behind."""
    try:
        # In a thread, because a blocked writer can hold a stream's lock for ever.
        flusher = threading.Thread(target=_flush, daemon=True)
        try:
            flusher.start()
            flusher.join(1)
        except RuntimeError:  # Python 3.12 starts no thread at exit.
            _flush()
        _kill_descendants(os.getpid())
        if owns_store:
            clean_up()
    finally:
        os._exit(status)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()


def _kill_descendants(pid: int) -> None:
    import psutil

    with suppress(psutil.Error):
        descendants = psutil.Process(pid).children(recursive=True)
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(descendants, timeout=0.5)
