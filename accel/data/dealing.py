"""How rounds move through an epoch's batches when every optimizer step has a fixed number of them."""

import math
from collections.abc import Iterator
from itertools import repeat
from typing import NamedTuple


class Dealing(NamedTuple):
    """A round takes `lanes` batches. With a `window`, the batches of one step, no round reaches into the next step."""

    lanes: int
    window: int | None = None

    @property
    def rounds_per_window(self) -> int:
        return math.ceil(self.window / self.lanes) if self.window else 1

    def size_at(self, position: int) -> int:
        """The batches in the round that starts here, unless the epoch ends first."""
        return min(self.lanes, self.window - position % self.window) if self.window else self.lanes

    def sizes_from(self, position: int) -> Iterator[int]:
        return self._sizes_within_windows(position) if self.window else repeat(self.lanes)

    def _sizes_within_windows(self, position: int) -> Iterator[int]:
        while True:
            size = self.size_at(position)
            position += size
            yield size

    def rounds_until(self, position: int) -> int:
        windows, rest = divmod(position, self.window or self.lanes)
        return windows * self.rounds_per_window + math.ceil(rest / self.lanes)

    def advance(self, position: int, rounds: int) -> int:
        """The position after this many more rounds."""
        if not self.window:
            return position + rounds * self.lanes
        windows, rest = divmod(self.rounds_until(position) + rounds, self.rounds_per_window)
        return windows * self.window + rest * self.lanes
