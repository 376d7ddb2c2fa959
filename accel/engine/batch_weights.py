"""Which of the batches that the prepared loaders have given a backward pass belongs to."""

from collections import deque
from dataclasses import dataclass, field

_MOST_READ_AHEAD = 4
"""More batches than this before the first backward pass were skipped, not read ahead."""


@dataclass
class _Iteration:
    weights: deque[float] = field(default_factory=lambda: deque(maxlen=_MOST_READ_AHEAD + 1))
    unused: int = 0
    """The batches given since the last backward pass."""
    ahead: int | None = None
    """How many batches the loop reads before it needs them, known from its first backward pass on."""
    running: bool = True


class BatchWeights:
    def __init__(self) -> None:
        self._iterations: dict[object, _Iteration] = {}
        """The one that gave a batch last comes last."""

    @property
    def current(self) -> float:
        """The weight of the batch that was given last; 1 outside a loader's loop."""
        return next(reversed(self._iterations.values())).weights[-1] if self._iterations else 1.0

    def give(self, key: object, weight: float) -> None:
        if (iteration := self._iterations.pop(key, None)) is None:
            iteration = _Iteration()
            self._iterations = {key: each for key, each in self._iterations.items() if each.running}
        self._iterations[key] = iteration
        iteration.weights.append(weight)
        iteration.unused += 1

    def end(self, key: object, exhausted: bool) -> None:
        """An outer loop's batch counts again. Without one, that of `next(iter(loader))` stays until another comes."""
        ended = self._iterations.pop(key, None)
        if ended and not exhausted and not self._iterations and ended.ahead is None and ended.unused == 1:
            ended.running = False
            self._iterations[key] = ended

    def use(self) -> float:
        """A backward pass begins. Returns the weight of the oldest batch that its loss may be from."""
        oldest = self.current
        for iteration in reversed(self._iterations.values()):
            if iteration.unused:
                if iteration.ahead is None:
                    iteration.ahead, iteration.unused = iteration.unused - 1, 1
                back = iteration.unused + (iteration.ahead if iteration.ahead <= _MOST_READ_AHEAD else 0)
                oldest, iteration.unused = iteration.weights[-min(back, len(iteration.weights))], 0
        return oldest
