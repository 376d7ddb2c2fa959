"""Several loaders as one."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, Literal

from torch.utils.data import DataLoader

from accel.data.batches import leaves
from accel.data.sources import length_of
from accel.errors import MisconfigurationException, did_you_mean

Mode = Literal["min_size", "max_size_cycle", "max_size", "sequential"]
LENGTHS: dict[str, Any] = {"min_size": min, "max_size_cycle": max, "max_size": max, "sequential": sum}
"""For each mode, how its length follows from the loaders'."""


class CombinedLoader:
    """Several loaders as one. A batch has the shape of `iterables`, with one batch from each.

    A loop of your own gets `(batch, batch_idx, dataloader_idx)`.

    It resumes and is dealt to ranks as its loaders are. A training step counts by the batch of the loader that sets the
    length.

    Args:
        iterables: Loaders in dicts, lists and tuples.
        mode: What happens when a loader runs out. "min_size" ends the epoch, "max_size_cycle" starts that loader over,
            and "max_size" gives None in its place. "sequential" reads the loaders one after the other: it is not for
            training, and the only mode for `predict`.
    """

    def __init__(self, iterables: Any, mode: Mode = "min_size") -> None:
        if mode not in LENGTHS:
            raise MisconfigurationException(
                f"CombinedLoader's mode is one of {', '.join(LENGTHS)}, not {mode!r}.{did_you_mean(str(mode), LENGTHS)}"
            )
        self.iterables, self.mode = iterables, mode
        self._flattened: list[Any] = []
        self._shape = self._take_apart(iterables, outermost=True)
        self._limits: list[float] | None = None
        self._batches: Iterator[tuple[Any, int, int]] | None = None

    def _take_apart(self, given: Any, outermost: bool = False) -> Any:
        """The same containers, with each loader's index in its place."""
        if isinstance(given, Mapping):
            return {name: self._take_apart(part) for name, part in given.items()}
        if is_collection(given) or _holds_iterables(given, (range, list, tuple) if outermost else (range,)):
            return (tuple if isinstance(given, tuple) else list)(map(self._take_apart, given))
        self._flattened.append(given)
        return len(self._flattened) - 1

    def shaped(self, items: Sequence[Any]) -> Any:
        """One item for each loader, in the containers that the loaders came in."""
        return _filled(self._shape, items)

    @property
    def flattened(self) -> list[Any]:
        """The loaders, in one list."""
        return self._flattened

    @flattened.setter
    def flattened(self, loaders: list[Any]) -> None:
        self._flattened = self._one_for_each(loaders, "loaders")
        self.iterables = self.shaped(loaders)

    @property
    def limits(self) -> list[float] | None:
        """The most batches from each loader in a loop of your own. A Trainer goes by its `limit_*_batches`."""
        return self._limits

    @limits.setter
    def limits(self, limits: float | list[float] | None) -> None:
        limits = [limits] * len(self._flattened) if isinstance(limits, (int, float)) else limits
        self._limits = None if limits is None else self._one_for_each(limits, "limits")

    def _one_for_each(self, items: list[Any], what: str) -> list[Any]:
        if len(items) != len(self._flattened):
            raise MisconfigurationException(
                f"This CombinedLoader needs {len(self._flattened)} {what}, not {len(items)}."
            )
        return list(items)

    @property
    def sampler(self) -> Any:
        """Each loader's sampler."""
        return self.shaped([getattr(loader, "sampler", None) for loader in self._flattened])

    @property
    def batch_sampler(self) -> Any:
        """Each loader's batch sampler."""
        return self.shaped([getattr(loader, "batch_sampler", None) for loader in self._flattened])

    def __len__(self) -> int:
        lengths = (math.inf if length is None else length for length in map(length_of, self._flattened))
        total = LENGTHS[self.mode](map(min, lengths, self._limits or [math.inf] * len(self._flattened)))
        if total == math.inf:
            raise TypeError("This CombinedLoader has no length, since one of its loaders has none.")
        return int(total)

    def __iter__(self) -> "CombinedLoader":
        self._batches = self._in_turn() if self.mode == "sequential" else self._side_by_side()
        return self

    def __next__(self) -> tuple[Any, int, int]:
        if self._batches is None:
            raise RuntimeError("Call iter() on a CombinedLoader before next().")
        return next(self._batches)

    def reset(self) -> None:
        """Drop the pass that is under way."""
        self._batches = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_batches": None}

    def _in_turn(self) -> Iterator[tuple[Any, int, int]]:
        for place, loader in enumerate(self._flattened):
            limit = self._limits[place] if self._limits else math.inf
            for index, batch in enumerate(islice(loader, None if limit == math.inf else int(limit))):
                yield batch, index, place

    def _side_by_side(self) -> Iterator[tuple[Any, int, int]]:
        rows = side_by_side([partial(iter, loader) for loader in self._flattened], self.mode)
        for index, row in enumerate(islice(rows, length_of(self) if self._limits else None)):
            yield self.shaped(row), index, 0


def side_by_side(openers: Sequence[Callable[[], Iterator[Any]]], mode: str) -> Iterator[list[Any]]:
    """Rows of one batch from each loader. Each opener starts a pass over its loader."""
    streams = [opener() for opener in openers]
    unfinished = set(range(len(streams)))
    while True:
        found = [list(islice(stream, 1)) for stream in streams]
        ended = [index for index, batch in enumerate(found) if not batch]
        unfinished -= set(ended)
        if not unfinished or (ended and mode == "min_size"):
            return
        for index in ended:
            if mode == "max_size":
                streams[index], found[index] = iter(()), [None]
                continue
            streams[index] = openers[index]()
            found[index] = list(islice(streams[index], 1))
            if not found[index]:
                raise MisconfigurationException(f"Loader {index} has no batches to start over with.")
        yield [batch[0] for batch in found]


def is_collection(given: Any) -> bool:
    """Whether this holds loaders, and is not one loader or a list of batches."""

    def is_loader(leaf: Any) -> bool:
        return isinstance(leaf, DataLoader) or (isinstance(leaf, Iterable) and not hasattr(leaf, "__getitem__"))

    def opaque(item: Any) -> bool:
        return not isinstance(item, (list, tuple, dict))

    if isinstance(given, Mapping):
        return True
    return isinstance(given, (list, tuple)) and bool(given) and any(map(is_loader, leaves(given[0], opaque)))


def _holds_iterables(given: Any, kinds: tuple[type, ...]) -> bool:
    if not isinstance(given, (list, tuple)) or not given:
        return False
    return any(isinstance(part, DataLoader) for part in given) or all(isinstance(part, kinds) for part in given)


def _filled(shape: Any, items: Sequence[Any]) -> Any:
    if isinstance(shape, int):
        return items[shape]
    if isinstance(shape, dict):
        return {name: _filled(part, items) for name, part in shape.items()}
    return type(shape)(_filled(part, items) for part in shape)
