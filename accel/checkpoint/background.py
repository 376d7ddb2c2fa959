"""Writing checkpoints while training goes on. Only the copy of their contents happens in the training thread."""

import copy
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from accel.distributed.communicator import Communicator
from accel.errors import CheckpointError, on_all_ranks
from accel.notices import warn

_collecting: ContextVar["Writer | None"] = ContextVar("collecting", default=None)


def collector() -> "Writer | None":
    """The Writer that takes what is saved now, if there is one."""
    return _collecting.get()


def submit(write: Callable[[dict[str, Any]], None], contents: dict[str, Any]) -> None:
    """Writes now, or within `Writer.collecting`, writes a copy later."""
    if (writer := _collecting.get()) is None:
        write(contents)
    else:
        writer.later(partial(write, writer.snapshot(contents)))


class _Exchange(NamedTuple):
    call: Callable[[], Any]


class Writer:
    """Does one save's work at a time, in order, and stops at a failure. Every rank has one and makes the same calls."""

    def __init__(self) -> None:
        self._jobs: list[Callable[[], Any] | _Exchange] = []
        self._started: deque[Callable[[], Any] | _Exchange] = deque()
        self._listeners: list[Callable[[bool], None]] = []
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None
        self._reached = 0
        # Memory that is touched for the first time is several times slower to fill, so one save's serves the next.
        self._spare: dict[int, list[UntypedStorage]] = {}
        self._used: list[UntypedStorage] = []
        self._reserving: threading.Thread | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Writer, ()

    @property
    def is_busy(self) -> bool:
        return self._thread is not None

    @property
    def is_collecting(self) -> bool:
        return _collecting.get() is self

    @contextmanager
    def collecting(self, enabled: bool) -> Iterator[None]:
        """What is saved in this block is written after it."""
        token = _collecting.set(self if enabled else None)
        try:
            yield
        finally:
            _collecting.reset(token)
            if not self.is_collecting:
                self._start()

    def later(self, job: Callable[[], Any]) -> None:
        """Do this once the writes so far have succeeded. It must not talk to other ranks."""
        if self.is_collecting:
            self._jobs.append(job)
        else:
            job()

    def between(self, exchange: Callable[[], Any]) -> None:
        """Talk to the other ranks once all have done their work so far. `check` does it, in the training thread."""
        if self.is_collecting:
            self._jobs.append(_Exchange(exchange))
        else:
            exchange()

    def afterwards(self, listener: Callable[[bool], None]) -> None:
        """It is told, in the training thread, whether the work so far succeeded."""
        if self.is_collecting:
            self._listeners.append(listener)
            self._jobs.append(self._count)
        else:
            listener(True)

    def check(self, communicator: Communicator, wait: bool = False) -> None:
        """Raises on all ranks if a write has failed. The ranks exchange a message only while one is under way."""
        if wait and not self.is_collecting:
            self._start()
        while self._thread is not None:
            if wait:
                self._thread.join()
            is_running, is_first = self._thread.is_alive(), communicator.topology.rank == 0
            news = (is_running, self._error is not None, is_first * self._reached)
            running, failed, reached = communicator.sum("a background save", *news)
            if running:
                return
            if not failed and self._started and isinstance(exchange := self._started[0], _Exchange):
                exchange.call()
                self._started.popleft()
                self._go_on()
                continue
            error = self._settle(int(reached))
            if failed:
                problems = communicator.gather("a background save's failure", error and _explained(error))
                raise on_all_ranks(CheckpointError(next(filter(None, problems)))) from error

    def close(self) -> None:
        """Waits for this rank's own work, since after an error the others may not answer, and frees the copies."""
        if self._thread is not None:
            self._thread.join()
            is_cut_short = bool(self._started)
            if error := self._settle(self._reached):
                warn(_explained(error))
            elif is_cut_short:
                warn("The run ended before all ranks had written a sharded checkpoint. Earlier ones are untouched.")
        if self._reserving is not None:
            self._reserving.join()
        self._spare, self._used, self._reserving = {}, [], None

    def reserve(self, sizes: list[int]) -> None:
        """Makes the memory for the first copy ready while training goes on."""

        def touch() -> None:
            with suppress(RuntimeError):  # Out of memory. The save will say so if it still is.
                for size in sizes:
                    zeros = torch.zeros(size, dtype=torch.uint8, device="cpu")
                    self._spare.setdefault(size, []).append(zeros.untyped_storage())

        if self._reserving is None and not self._spare and not self._used:
            self._reserving = threading.Thread(target=touch, name="accel-checkpoint-memory")
            self._reserving.start()

    def snapshot(self, contents: Any) -> Any:
        """A copy that training cannot change. Tensors that share memory still do, so the file is the same."""
        storages: dict[tuple[int, int], UntypedStorage] = {}
        if self._reserving is not None:
            self._reserving.join()

        def copied(value: Any) -> Any:
            if isinstance(value, dict):
                result = copy.copy(value)
                for key, item in value.items():
                    result[key] = copied(item)
                return result
            if type(value) in (list, tuple):
                return type(value)(map(copied, value))
            if not _is_dense(value):
                return copy.deepcopy(value)
            source = value.untyped_storage()
            if (key := (source.data_ptr(), source.nbytes())) not in storages:
                spare = self._spare.get(source.nbytes())
                storages[key] = (spare.pop() if spare else UntypedStorage(source.nbytes(), device="cpu")).copy_(source)
                self._used.append(storages[key])
            return value.new_empty(0).set_(storages[key], value.storage_offset(), value.shape, value.stride())

        return copied(contents)

    def _start(self) -> None:
        if self._jobs:
            self._started, self._jobs = deque(self._jobs), []
            self._go_on()

    def _go_on(self) -> None:
        self._thread = threading.Thread(target=self._run, name="accel-checkpoint")
        self._thread.start()

    def _run(self) -> None:
        try:
            while self._started and not isinstance(job := self._started[0], _Exchange):
                self._started.popleft()
                job()
        except Exception as error:  # A plug-in can raise anything.
            self._error = error

    def _count(self) -> None:
        self._reached += 1

    def _settle(self, reached: int) -> Exception | None:
        listeners, error = self._listeners, self._error
        self._listeners, self._error, self._thread, self._reached = [], None, None, 0
        self._started.clear()
        if self._used:
            self._spare = {}
        while self._used:
            self._spare.setdefault(self._used[-1].nbytes(), []).append(self._used.pop())
        for listener in reversed(listeners[reached:]):
            listener(False)
        for listener in listeners[:reached]:
            listener(True)
        return error


def _is_dense(value: Any) -> bool:
    if type(value) is not Tensor or value.layout != torch.strided or not value.is_cpu or value.is_nested:
        return False
    return bool(value.numel()) and not (value.is_quantized or value.is_conj() or value.is_neg())


def _explained(error: Exception) -> str:
    cause = error if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"
    return f"A save in the background failed. {cause}"
