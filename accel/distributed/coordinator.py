"""A thread on rank 0 that hears every rank, decides whether the run has failed, and says why, once.

A rank's `alarm` opens a poll: the coordinator sends `ask` with the poll's number, each rank sends its `answer`, and
the verdict is `carry on` or `stop`. Ranks also send `interrupted` and `leaving`, and are told when `someone left`
and when `all left`.
"""

import errno
import json
import os
import subprocess
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, cast

from accel.distributed.diagnosis import Report, describe_exit, explain

POLL = 2.0
"""Seconds for the other ranks to answer, or to raise the same exception, after the first report."""
INTERRUPTED = 130
CUT_OFF = "cannot be reached (the network link is cut, or its host is down)"
_SILENCE = (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EHOSTDOWN, errno.ENETDOWN)


def send(link: Connection, kind: str, content: Any = None) -> None:
    with suppress(OSError):  # The reading side notices a closed connection.
        link.send_bytes(json.dumps([kind, content]).encode())


def receive(link: Connection) -> tuple[str, Any]:
    try:
        return json.loads(link.recv_bytes())
    except (EOFError, OSError) as error:
        return "cut" if getattr(error, "errno", None) in _SILENCE else "closed", None


def show(message: str) -> None:
    # Past `sys.stderr`, which progress bars and torch's exception hook replace with buffers.
    with suppress(OSError):
        show_cursor = "\x1b[?25h" * os.isatty(2)
        os.write(2, f"{show_cursor}\n{message}\n".encode(errors="backslashreplace"))


class Coordinator:
    def __init__(self, links: dict[int, Connection], children: dict[int, subprocess.Popen]) -> None:
        self.links = links
        self.children = children
        self.left: set[int] = set()
        self._world_size = len(links)
        self._reports: dict[int, Report] = {}
        self._poll, self._poll_ends = 0, float("inf")
        self._thread = threading.Thread(target=self._run, name="accel-coordinator", daemon=True)
        self._thread.start()

    def wait(self) -> bool:
        """Blocks until every rank has left (True) or the run has failed (False)."""
        self._thread.join()
        return len(self.left) == self._world_size

    def _run(self) -> None:
        while len(self.left) < self._world_size:
            if failure := self._listen() or self._judge():
                show(failure[0])
                self._tell_all("stop", failure[1])
                return
        self._tell_all("all left")

    def _listen(self) -> tuple[str, int] | None:
        ranks = {link: rank for rank, link in self.links.items()}
        for link in cast(list[Connection], wait(list(ranks), timeout=0.2)):
            rank, (kind, content) = ranks[link], receive(link)
            if kind == "interrupted":
                return f"Rank {rank} was interrupted, so all ranks stop.", INTERRUPTED
            if kind in ("alarm", "answer"):
                poll, report = content
                if kind == "alarm" or poll == self._poll:  # An answer can cross with `carry on`.
                    self._hear(rank, Report(**report))
                continue
            if kind in ("closed", "cut"):
                self.links.pop(rank).close()
                if rank not in self.left and kind == "cut":
                    return f"Rank {rank} {CUT_OFF}, so all ranks stop.", 1
                if rank not in self.left and (status := self._status(rank)) != 0:
                    return f"Rank {rank} {describe_exit(status)}, so all ranks stop.", 1
            if not self.left:
                self._tell_all("someone left")
            self.left.add(rank)
        return None

    def _hear(self, rank: int, report: Report) -> None:
        if not self._reports:
            self._poll_ends = time.monotonic() + POLL
            self._tell_all("ask", self._poll)
        if report.error:
            self._reports.pop(rank, None)  # Errors stay in the order in which they came.
        self._reports.setdefault(rank, report)

    def _judge(self) -> tuple[str, int] | None:
        errors = [report.error for report in self._reports.values() if report.error]
        if len(errors) == self._world_size and len(set(errors)) == 1:
            self._reports, self._poll, self._poll_ends = {}, self._poll + 1, float("inf")
            self._tell_all("carry on")
        all_heard = self._reports and len(self._reports.keys() | self.left) == self._world_size
        if time.monotonic() < self._poll_ends and (errors or not all_heard):
            return None
        endings = {rank: self._ending(rank) for rank in self.left}
        return explain(self._reports, endings, range(self._world_size)), 1

    def _ending(self, rank: int) -> str:
        status = self._status(rank)
        return "came to the end of its program" if status is None else describe_exit(status)

    def _status(self, rank: int) -> int | None:
        with suppress(KeyError, subprocess.TimeoutExpired):
            return self.children[rank].wait(1)
        return None

    def _tell_all(self, kind: str, content: Any = None) -> None:
        # Rank 0 last: it may exit as soon as it hears.
        for rank in sorted(self.links, reverse=True):
            send(self.links[rank], kind, content)
