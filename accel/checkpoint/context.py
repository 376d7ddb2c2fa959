"""What `accel.weights`, whose functions are given only a module, needs to know of this process's Trainer or Engine."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Context:
    def __init__(self) -> None:
        self._strategy: weakref.ref[Any] | None = None
        self._is_to_shard = False
        self._open_blocks = 0
        self.needs_values = True
        """False in an estimate, where weights are neither fetched nor read."""

    def use(self, strategy: Any, has_ended: bool = False) -> None:
        """Name the strategy of the newest Trainer or Engine. Until its run has ended, it places new modules."""
        self._strategy, self._is_to_shard = weakref.ref(strategy), strategy.sharded and not has_ended

    @property
    def strategy(self) -> Any:
        return None if self._strategy is None else self._strategy()

    @property
    def keeps_empty(self) -> bool:
        """Whether a tensor on the meta device is to stay there for now, since the whole model may not fit."""
        return self._open_blocks > 0 or (self._is_to_shard and self.strategy is not None)

    @contextmanager
    def keeping_empty(self) -> Iterator[None]:
        self._open_blocks += 1
        try:
            yield
        finally:
            self._open_blocks -= 1


context = Context()
