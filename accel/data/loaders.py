"""From what the user gave as loaders to sources of batches."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice, zip_longest
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, SequentialSampler

from accel.data.combined import LENGTHS, CombinedLoader, is_collection, side_by_side
from accel.data.indexed import IndexedSource
from accel.data.iterated import IteratedSource
from accel.data.samplers import is_plain, samplers_of, set_epoch, shards_itself
from accel.data.sources import Parallelism, Round, Source, length_of
from accel.errors import MisconfigurationException


def flatten(given: Any) -> list[Any]:
    if isinstance(given, CombinedLoader):
        return given.flattened
    if not is_collection(given):
        return [given]
    parts = given.values() if isinstance(given, Mapping) else given
    if any(isinstance(part, CombinedLoader) for part in parts):
        raise MisconfigurationException("A CombinedLoader cannot stand among other loaders. Put them all in one.")
    return [loader for part in parts for loader in flatten(part)]


def _shaped_like(given: Any, batches: Iterator[Any]) -> Any:
    if not is_collection(given):
        return next(batches)
    if isinstance(given, Mapping):
        return {name: _shaped_like(part, batches) for name, part in given.items()}
    return [_shaped_like(part, batches) for part in given]


def _as_batch(given: Any, batches: list[Any]) -> Any:
    return given.shaped(batches) if isinstance(given, CombinedLoader) else _shaped_like(given, iter(batches))


def _mode(given: Any) -> str:
    return given.mode if isinstance(given, CombinedLoader) else "max_size_cycle"


def is_map_style(loader: Any) -> bool:
    if isinstance(loader, DataLoader):
        return not isinstance(loader.dataset, IterableDataset)
    return isinstance(loader, (list, tuple))


def is_unshuffled(loader: Any) -> bool:
    return is_map_style(loader) and isinstance((samplers_of(loader) or [None])[-1], SequentialSampler)


def make_source(given: Any, strategy: Parallelism, deal: bool, training: bool, own_seed: int) -> Source:
    if is_collection(given) or isinstance(given, CombinedLoader):
        if _mode(given) == "sequential":
            raise MisconfigurationException(
                "A training step takes a batch from each loader, so a CombinedLoader cannot be 'sequential' there. "
                "Use another mode, or one loader over a ConcatDataset."
            )
        parts = [make_source(loader, strategy, deal, training, own_seed) for loader in flatten(given)]
        indexed = [part for part in parts if isinstance(part, IndexedSource) and part.length() is not None]
        if len(indexed) == len(parts) and len({part.dealt for part in parts}) == 1:
            return _CombinedSource(given, indexed)
        return IteratedSource(
            _SideBySide(given, [part.dealt for part in parts], strategy), strategy, own_seed, False, training
        )
    if not isinstance(given, Iterable) or isinstance(given, (str, bytes)):
        raise MisconfigurationException(
            f"A loader must be iterable, and a {type(given).__name__} is not. Wrap a dataset in a DataLoader."
        )
    dealt = deal and is_map_style(given) and not shards_itself(given)
    if isinstance(given, (list, tuple)) or (is_map_style(given) and is_plain(given)):
        return IndexedSource(given, strategy, dealt, training)
    return IteratedSource(given, strategy, 0 if dealt else own_seed, dealt, training)


class _CombinedSource(Source):
    """A batch from each of several loaders. A CombinedLoader's mode says what becomes of the shorter ones."""

    def __init__(self, given: Any, parts: list[IndexedSource]) -> None:
        self._given, self._parts = given, parts
        self.dealt, self.knows_length = parts[0].dealt, True
        self._mode, self._leader = _mode(given), 0
        """The leader is a loader that is as long as the epoch. Its batches give the weights."""

    def length(self) -> int:
        return LENGTHS[self._mode](part.length() or 0 for part in self._parts)

    def _stretch(self, part: IndexedSource) -> None:
        part.stretch(part.length() or 0 if self._mode == "max_size" else self.length())

    def begin(self, epoch: int) -> None:
        for part in self._parts:
            self._stretch(part)
            part.begin(epoch)

    def rounds(self, position: int, limit: int | None) -> Generator[Round, None, None]:
        self._leader = [part.length() for part in self._parts].index(self.length())
        for part in self._parts:
            part.pads, part.lookahead = self.pads, self.lookahead
        streams = [part.rounds(position, limit) for part in self._parts]
        try:
            for rounds in zip_longest(*streams):
                self.rounds_ahead = self._parts[self._leader].rounds_ahead
                yield self._joined(rounds)
        finally:
            for stream in streams:
                stream.close()

    def spare(self) -> Round | None:
        spares = [spare for part in self._parts if (spare := part.spare())]
        return self._joined(spares) if len(spares) == len(self._parts) else None

    def _joined(self, rounds: Sequence[Round | None]) -> Round:
        leader = rounds[self._leader]
        assert leader is not None
        # A shorter loader may end inside a round, and then has only padding for this rank.
        batches = [each.batch if each and each.present >= leader.present else None for each in rounds]
        return leader._replace(batch=_as_batch(self._given, batches), indices=None)

    def state(self) -> dict[str, Any]:
        return {"parts": [part.state() for part in self._parts]}

    def restore(self, state: dict[str, Any], epoch: int, position: int | None) -> None:
        for part, saved in zip(self._parts, state["parts"], strict=True):
            self._stretch(part)
            part.restore(saved, epoch, position)

    def close(self) -> None:
        for part in self._parts:
            part.close()


class _SideBySide:
    """The same for loaders that cannot all be indexed."""

    def __init__(self, given: Any, dealt: list[bool], strategy: Parallelism) -> None:
        self._given, self._loaders, self._dealt = given, flatten(given), dealt
        self._topology = strategy.communicator.topology
        self.sampler = _EpochRelay(self._loaders)

    def _own_batches(self, index: int) -> Iterator[Any]:
        loader, ranks = self._loaders[index], self._topology.replicas
        has_enough = _mode(self._given) != "max_size_cycle" or (length_of(loader) or ranks) >= ranks
        shared_out = self._dealt[index] and has_enough
        return islice(loader, self._topology.replica, None, ranks) if shared_out else iter(loader)

    def __len__(self) -> int:
        lengths = list(map(length_of, self._loaders))
        if None in lengths or (self._topology.replicas > 1 and any(self._dealt)):
            raise TypeError("The length is not known.")
        return LENGTHS[_mode(self._given)](lengths)

    def __iter__(self) -> Iterator[Any]:
        openers = [partial(self._own_batches, index) for index in range(len(self._loaders))]
        return (_as_batch(self._given, row) for row in side_by_side(openers, _mode(self._given)))


class _EpochRelay:
    def __init__(self, loaders: list[Any]) -> None:
        self._loaders = loaders

    def set_epoch(self, epoch: int) -> None:
        for loader in self._loaders:
            set_epoch(loader, epoch)
