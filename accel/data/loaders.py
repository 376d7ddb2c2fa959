"""From what the user gave as loaders to sources of batches."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, SequentialSampler

from accel.data.batches import leaves
from accel.data.indexed import IndexedSource
from accel.data.iterated import IteratedSource
from accel.data.samplers import is_plain, samplers_of, set_epoch, shards_itself
from accel.data.sources import Parallelism, Round, Source, length_of
from accel.errors import MisconfigurationException


def is_collection(given: Any) -> bool:
    """Whether this is a dict or list of loaders, and not one loader or a list of batches."""

    def is_loader(leaf: Any) -> bool:
        return isinstance(leaf, DataLoader) or (isinstance(leaf, Iterable) and not hasattr(leaf, "__getitem__"))

    def opaque(item: Any) -> bool:
        return not isinstance(item, (list, tuple, dict))

    if isinstance(given, Mapping):
        return True
    return isinstance(given, (list, tuple)) and bool(given) and any(map(is_loader, leaves(given[0], opaque)))


def flatten(given: Any) -> list[Any]:
    if not is_collection(given):
        return [given]
    return [loader for part in (given.values() if isinstance(given, Mapping) else given) for loader in flatten(part)]


def _shaped_like(given: Any, batches: Iterator[Any]) -> Any:
    if not is_collection(given):
        return next(batches)
    if isinstance(given, Mapping):
        return {name: _shaped_like(part, batches) for name, part in given.items()}
    return [_shaped_like(part, batches) for part in given]


def is_map_style(loader: Any) -> bool:
    if isinstance(loader, DataLoader):
        return not isinstance(loader.dataset, IterableDataset)
    return isinstance(loader, (list, tuple))


def is_unshuffled(loader: Any) -> bool:
    return is_map_style(loader) and isinstance((samplers_of(loader) or [None])[-1], SequentialSampler)


def make_source(given: Any, strategy: Parallelism, deal: bool, training: bool, own_seed: int) -> Source:
    if is_collection(given):
        parts = [make_source(loader, strategy, deal, training, own_seed) for loader in flatten(given)]
        indexed = [part for part in parts if isinstance(part, IndexedSource) and part.length() is not None]
        if len(indexed) == len(parts) and len({part.dealt for part in parts}) == 1:
            return _CombinedSource(given, indexed)
        return IteratedSource(
            _Cycled(given, [part.dealt for part in parts], strategy), strategy, own_seed, False, training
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
    """A batch from each of several loaders. The epoch is as long as the longest, and the others start over."""

    def __init__(self, given: Any, parts: list[IndexedSource]) -> None:
        self._given, self._parts = given, parts
        self.dealt, self.knows_length = parts[0].dealt, True
        self._longest = 0

    def length(self) -> int:
        return max(part.length() or 0 for part in self._parts)

    def begin(self, epoch: int) -> None:
        for part in self._parts:
            part.stretch(self.length())
            part.begin(epoch)

    def rounds(self, position: int, limit: int | None) -> Generator[Round, None, None]:
        self._longest = [part.length() for part in self._parts].index(self.length())
        for part in self._parts:
            part.pads, part.lookahead = self.pads, self.lookahead
        streams = [part.rounds(position, limit) for part in self._parts]
        try:
            for rounds in zip(*streams, strict=True):
                self.rounds_ahead = self._parts[0].rounds_ahead
                yield self._joined(rounds)
        finally:
            for stream in streams:
                stream.close()

    def spare(self) -> Round | None:
        spares = [spare for part in self._parts if (spare := part.spare())]
        return self._joined(spares) if len(spares) == len(self._parts) else None

    def _joined(self, rounds: Sequence[Round]) -> Round:
        return rounds[self._longest]._replace(batch=_shaped_like(self._given, (each.batch for each in rounds)))

    def state(self) -> dict[str, Any]:
        return {"parts": [part.state() for part in self._parts]}

    def restore(self, state: dict[str, Any], epoch: int, position: int | None) -> None:
        for part, saved in zip(self._parts, state["parts"], strict=True):
            part.stretch(self.length())
            part.restore(saved, epoch, position)

    def close(self) -> None:
        for part in self._parts:
            part.close()


class _Cycled:
    """The same for loaders that cannot all be indexed: the epoch ends when each has run out at least once."""

    def __init__(self, given: Any, dealt: list[bool], strategy: Parallelism) -> None:
        self._given, self._loaders, self._dealt = given, flatten(given), dealt
        self._topology = strategy.communicator.topology
        self.sampler = _EpochRelay(self._loaders)

    def _own_batches(self, index: int) -> Iterator[Any]:
        loader, ranks = self._loaders[index], self._topology.replicas
        shared_out = self._dealt[index] and (length_of(loader) or ranks) >= ranks
        return islice(loader, self._topology.replica, None, ranks) if shared_out else iter(loader)

    def __iter__(self) -> Iterator[Any]:
        streams = [self._own_batches(index) for index in range(len(self._loaders))]
        unfinished = set(range(len(streams)))
        while True:
            found = [list(islice(stream, 1)) for stream in streams]
            unfinished -= {index for index, batch in enumerate(found) if not batch}
            if not unfinished:
                return
            for index in [index for index, batch in enumerate(found) if not batch]:
                streams[index] = self._own_batches(index)
                found[index] = list(islice(streams[index], 1))
                if not found[index]:
                    raise MisconfigurationException(f"Training loader {index} has no batches to start over with.")
            yield _shaped_like(self._given, (batch[0] for batch in found))


class _EpochRelay:
    def __init__(self, loaders: list[Any]) -> None:
        self._loaders = loaders

    def set_epoch(self, epoch: int) -> None:
        for loader in self._loaders:
            set_epoch(loader, epoch)
