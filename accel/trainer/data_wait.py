"""Noticing that training waits for its data."""

from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any, TypeVar

from torch.utils.data import DataLoader

from accel.data.loaders import flatten
from accel.notices import notice

T = TypeVar("T")
_START_UP_BATCHES = 5
_LEAST_BATCHES, _LEAST_SECONDS = 10, 2.0


class DataWait:
    """Says once, when over a third of the time goes to waiting for batches. The first few batches do not count."""

    def __init__(self, synchronize: Callable[[], None]) -> None:
        self._synchronize = synchronize
        self._said = False
        self._start_over()

    def _start_over(self) -> None:
        self._batches = -_START_UP_BATCHES
        self._waited = self._worked = self._longest = 0.0

    def watch(self, batches: Iterator[T], loaders: Any) -> Iterator[T]:
        asked = perf_counter()
        for batch in batches:
            arrived = perf_counter()
            self._batches += 1
            if self._batches > 0:
                self._waited += arrived - asked
                self._longest = max(self._longest, arrived - asked)
                if not self._said and 2 * self._waited > self._worked:
                    self._judge(loaders)
            yield batch
            asked = perf_counter()
            if self._batches > 0:
                self._worked += asked - arrived

    def _judge(self, loaders: Any) -> None:
        waited = self._waited - self._longest  # One stall, such as filling a cache, says nothing about the loader.
        total = waited + self._worked
        if self._batches < _LEAST_BATCHES or total < _LEAST_SECONDS or 3 * waited <= total:
            return
        before = perf_counter()
        self._synchronize()
        if perf_counter() - before > waited / self._batches / 2:
            return self._start_over()  # The device was still busy with the last step, so the wait cost it nothing.
        self._said = True
        notice(f"Training spends {waited / total:.0%} of its time waiting for data. {_advice(loaders)}")


def _advice(loaders: Any) -> str:
    found = [loader for loader in flatten(loaders) if isinstance(loader, DataLoader)]
    if not found:
        first = "a DataLoader with num_workers"
    elif not all(loader.num_workers for loader in found):
        first = "num_workers=2 or more in the DataLoader"
    else:
        first = f"more than num_workers={min(loader.num_workers for loader in found)}"
        first += "" if all(loader.persistent_workers for loader in found) else ", persistent_workers=True"
    return f"Try {first}, or preparing the samples once, before training."
