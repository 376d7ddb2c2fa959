"""Loaders whose batches can be named before they are loaded, and so dealt to ranks and skipped on resume."""

import copy
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from itertools import accumulate, chain, islice, takewhile, tee
from typing import Any

import torch
from torch.utils.data import DataLoader, TensorDataset, default_collate, default_convert, get_worker_info

from accel.data.dealing import Dealing
from accel.data.generators import generators_in, get_state, parts_of, reseed, set_state
from accel.data.order import Order
from accel.data.samplers import are_stock, is_stateful, samplers_of
from accel.data.sources import Parallelism, Round, Source, altered, length_of
from accel.distributed.communicator import Communicator
from accel.internals import stop_workers
from accel.notices import notice
from accel.randomness import PrivateRandomness, derive_seed, seed_host

_worker_generators: list[Any] = []
"""In a worker process, the generators of its copy of the dataset and of the collate function."""


class IndexedSource(Source):
    """A DataLoader over a map-style dataset, or a list of batches."""

    def __init__(self, loader: Any, strategy: Parallelism, dealt: bool, training: bool) -> None:
        self._loader, self.dealt = loader, dealt
        self._replica = strategy.communicator.topology.replica
        among = strategy.communicator if dealt else Communicator()
        self._hands, self._hand = among.topology.replicas, among.topology.replica
        self._is_list = not isinstance(loader, DataLoader)
        self._batched = not self._is_list and loader.batch_sampler is not None
        self._sampler = (
            range(len(loader)) if self._is_list else loader.batch_sampler if self._batched else loader.sampler
        )
        self.batch_size = getattr(self._sampler, "batch_size", None) if self._batched else None
        self.knows_length = are_stock(samplers_of(loader))
        lanes = self._hands * strategy.batches_per_step
        self._full_round = lanes if training and getattr(self._sampler, "drop_last", False) is True else 1
        self._order = Order(loader, self._sampler, among)
        self._total: int | None = None
        self._feed = _Feed()
        self._fetch = self._plain_fetch()
        self._twin = None if self._fetch else self._make_twin(training)

    def length(self) -> int | None:
        total = length_of(self._sampler)
        return None if total is None else total - total % self._full_round

    def fix_window(self, window: int, drop_last: bool) -> bool:
        """The sampler then runs to its end, as in a plain loop. Torch's draw once more there."""
        self.window, self._full_round = window, window if drop_last else 1
        return False

    def stretch(self, total: int) -> None:
        """From the next `begin` or `restore` on, the sampler starts over until there have been `total` batches."""
        self._total = total
        self._order.cycles = total > (self.length() or 0) or not self.knows_length

    def begin(self, epoch: int) -> None:
        self._order.begin(epoch)

    def rounds(self, position: int, limit: int | None) -> Generator[Round, None, None]:
        hands, hand, indices = self._hands, self._hand, self._order.indices(position)
        if self._total is not None:
            indices = islice(indices, max(0, self._total - position))
        elif self._full_round > 1:
            rest_of_step = islice(indices, -position % self.window if self.window else 0)
            indices = chain(rest_of_step, chain.from_iterable(zip(*[indices] * self._full_round, strict=False)))
        sizes = islice(Dealing(hands, self.window).sizes_from(position), limit)
        deals: Iterator[list[Any]] = takewhile(bool, (list(islice(indices, size)) for size in sizes))
        if self._fetch is None:
            deals, for_workers = tee(deals)
            loaded = self._load(for_workers, position)
        try:
            ahead = list(islice(deals, self.lookahead))
            while ahead:
                deal = ahead.pop(0)
                if following := next(deals, None):
                    ahead.append(following)
                self.rounds_ahead = len(ahead)
                if hand < len(deal):
                    batch = self._fetch(deal[hand]) if self._fetch else next(loaded)
                    yield Round(batch, self._count(deal[hand]), True, len(deal), not ahead, self._places(deal[hand]))
                elif self.pads:
                    batch = self._fetch_aside(deal[0]) if self._fetch else next(loaded)
                    yield Round(batch, self._count(deal[0]), False, len(deal), not ahead)
                else:
                    yield Round(None, None, False, len(deal), True)
        finally:
            loaded = iter(())  # A traceback keeps this frame alive, and must not keep the workers.

    def spare(self) -> Round | None:
        if not (first := self._order.first):
            return None
        batch = self._fetch_aside(first[0]) if self._fetch else next(self._load(iter([first]), 0))
        return Round(batch, self._count(first[0]), False, 1, True)

    def _count(self, indices: Any) -> int | None:
        return length_of(indices) if self._batched else None

    def _places(self, indices: Any) -> Any:
        if self._batched or self._is_list:
            return indices if self._batched else None
        return indices if isinstance(indices, list) else [indices]

    # Loading.

    def _plain_fetch(self) -> Callable[[Any], Any] | None:
        """Without workers a DataLoader only indexes and collates, which is cheaper without its iterator."""
        loader = self._loader
        if self._is_list:
            return loader.__getitem__
        if loader.num_workers:
            return None
        dataset, collate = loader.dataset, loader.collate_fn
        if not self._batched:
            convert = _converted if collate is default_convert else collate
            return lambda index: convert(dataset[index])
        if type(dataset) is TensorDataset and collate is default_collate:
            return lambda indices: _rows(dataset, indices)
        if fetch_many := getattr(dataset, "__getitems__", None):
            return lambda indices: collate(fetch_many(indices))
        return lambda indices: collate([dataset[index] for index in indices])

    def _fetch_aside(self, indices: Any) -> Any:
        """Load a batch that is the same whenever it is loaded, and leave every generator as it was."""
        assert self._fetch is not None
        generators = list(self._order.loader_state.generators().values())
        states = list(map(get_state, generators))
        try:
            reseed(generators, self._order.seed)
            with PrivateRandomness.from_seed(self._order.seed):
                return self._fetch(indices)
        finally:
            for generator, state in zip(generators, states, strict=True):
                set_state(generator, state)

    def _make_twin(self, training: bool) -> Any:
        loader = self._loader
        if not loader.in_order:
            notice("The loader has in_order=False. accel keeps its batches in order, to deal and resume them.")
        feed = {"batch_sampler" if self._batched else "sampler": self._feed}
        twin = altered(loader, generator=torch.Generator(), in_order=True, **feed)
        if training:
            twin.worker_init_fn = partial(_find_generators, twin.worker_init_fn, loader.collate_fn)
        return twin

    def _load(self, deals: Iterator[list[Any]], position: int) -> Iterator[Any]:
        assert self._twin is not None
        seed, hands, hand = self._order.seed, self._hands, self._hand
        owner = 0 if self.dealt else self._replica
        starts = accumulate(Dealing(hands, self.window).sizes_from(position), initial=position)
        self._feed.indices = (
            _Seeded(derive_seed(seed, owner, start + hand), deal[hand if hand < len(deal) else 0])
            for start, deal in zip(starts, deals, strict=False)
            if hand < len(deal) or self.pads
        )
        self._twin.generator.manual_seed(derive_seed(seed, self._replica))
        return iter(self._twin)

    def close(self) -> None:
        if self._twin is not None:
            stop_workers(self._twin)

    # Resuming.

    def state(self) -> dict[str, Any]:
        dataset = getattr(self._loader, "dataset", None)
        own = copy.deepcopy(dataset.state_dict()) if dataset is not None and is_stateful(dataset) else None
        return {**self._order.state(), "dataset": own}

    def restore(self, state: dict[str, Any], epoch: int, position: int | None) -> None:
        if state["dataset"] is not None:
            self._loader.dataset.load_state_dict(state["dataset"])
        self._order.restore(state, epoch, position)


def _rows(dataset: TensorDataset, indices: Sequence[Any]) -> list[torch.Tensor]:
    """What indexing each sample and stacking them gives, in one call for each tensor."""
    if type(indices) is not list or type(indices[0]) is not int:
        return default_collate([dataset[index] for index in indices])
    rows = torch.tensor(indices, device="cpu")
    return [tensor[rows].contiguous() for tensor in dataset.tensors]


def _converted(item: Any) -> Any:
    """`default_convert`, which is slow to find that a tuple of tensors only becomes a list."""
    return list(item) if type(item) is tuple and set(map(type, item)) == {torch.Tensor} else default_convert(item)


class _Feed:
    """Stands in for the sampler of a twin loader."""

    indices: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.indices


class _Seeded:
    """A batch's indices on their way to a worker, which is seeded for that batch when it unpickles them."""

    def __init__(self, seed: int, indices: Any) -> None:
        self._arguments = seed, indices

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_worker, self._arguments


def _find_generators(start_worker: Callable[[int], None], collate: Any, worker: int) -> None:
    """No checkpoint can hold a worker's copies of the generators, so they too are seeded for each batch."""
    start_worker(worker)
    _worker_generators[:] = generators_in(parts_of([getattr(get_worker_info(), "dataset", None), collate])).values()


def _seed_worker(seed: int, indices: Any) -> Any:
    seed_host(seed)
    reseed(_worker_generators, seed)
    return indices
