"""What `accel.weights`, whose functions are given only a module, needs to know of this process's Trainer or Engine."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from accel.distributed.communicator import Communicator


class Context:
    def __init__(self) -> None:
        self.communicator: Communicator | None = None
        """That of the latest run to start."""
        self._sharding: weakref.ref[Any] | None = None
        self._open_blocks = 0

    def expect(self, strategy: Any) -> None:
        """Name the strategy that will place the modules built from now on, or None."""
        self._sharding = weakref.ref(strategy) if strategy is not None and strategy.sharded else None

    @property
    def keeps_empty(self) -> bool:
        """Whether a tensor on the meta device is to stay there for now, since the whole model may not fit."""
        return self._open_blocks > 0 or (self._sharding is not None and self._sharding() is not None)

    @contextmanager
    def keeping_empty(self) -> Iterator[None]:
        self._open_blocks += 1
        try:
            yield
        finally:
            self._open_blocks -= 1


context = Context()
