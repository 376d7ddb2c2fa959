"""Loaders whose batches can be named before they are loaded, and so dealt to ranks and skipped on resume."""

import copy
import zlib
from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import chain, islice, tee
from typing import Any

import torch
from torch.utils.data import DataLoader, TensorDataset, default_collate

from accel.data.samplers import Shufflers, are_stock, is_stateful, samplers_of, set_epoch
from accel.data.sources import Round, Source, altered, length_of
from accel.errors import MisconfigurationException, RankMismatchError
from accel.notices import notice, warn
from accel.randomness import PrivateRandomness, derive_seed, draw_seed, get_host_state, seed_host, set_host_state
from accel.strategies import Strategy


class IndexedSource(Source):
    """A DataLoader over a map-style dataset, or a list of batches."""

    def __init__(self, loader: Any, strategy: Strategy, dealt: bool, training: bool) -> None:
        self._loader, self._strategy, self.dealt = loader, strategy, dealt
        self._hands, self._hand = (strategy.world_size, strategy.global_rank) if dealt else (1, 0)
        self._is_list = not isinstance(loader, DataLoader)
        self._batched = not self._is_list and loader.batch_sampler is not None
        self._sampler = (
            range(len(loader)) if self._is_list else loader.batch_sampler if self._batched else loader.sampler
        )
        self.batch_size = getattr(self._sampler, "batch_size", None) if self._batched else None
        lanes = self._hands * strategy.batches_per_step
        self._full_round = lanes if training and getattr(self._sampler, "drop_last", False) is True else 1
        self._stock = are_stock(samplers_of(loader))
        self._shufflers = Shufflers(loader)
        self._order: dict[str, Any] = {}
        self._indices: Iterator[Any] = iter(())
        self._feed = _Feed()
        self._fetch = self._plain_fetch()
        self._twin = None if self._fetch else self._make_twin()

    def length(self) -> int | None:
        total = length_of(self._sampler)
        return None if total is None else total - total % self._full_round

    def begin(self, epoch: int) -> None:
        """With one rank and torch's samplers, the order and the global generator follow a plain loop's."""
        loader = self._loader
        set_epoch(loader, epoch)
        seed = 0 if self._is_list else draw_seed(loader.generator)
        rng = get_host_state() if self._stock else PrivateRandomness.from_seed(seed).state
        self._order = {"seed": seed, "rng": rng, "shufflers": self._shufflers.get_state()}
        if self._hands > 1:
            self._order = self._strategy.communicator.broadcast("the start of an epoch", self._order)
        private = self._start_sampler()
        if self._stock and self._hand == 0:
            set_host_state(private.state)

    def _start_sampler(self) -> PrivateRandomness:
        self._shufflers.set_state(self._order["shufflers"])
        with PrivateRandomness(self._order["rng"]) as private:
            indices = self._draw()
            first = list(islice(indices, 1))
        self._indices = chain(first, indices if self._stock else _draw_privately(indices, private))
        mark = zlib.crc32(repr(first).encode())
        if self._order.setdefault("first", mark) != mark:
            warn("The sampler's order differs from the saved run's, so this epoch may repeat or skip samples.")
        alike = self._strategy.communicator.all_equal
        if self._hands > 1 and not alike("comparing the samplers", (mark, self.length())):
            raise RankMismatchError(
                "The ranks' samplers give different batches, so they cannot be dealt. Build the same dataset and "
                "sampler on every rank, or pass use_distributed_sampler=False if each rank has its own share."
            )
        return private

    def rounds(self, position: int, limit: int | None, total: int | None = None) -> Generator[Round, None, None]:
        """With `total`, the sampler starts over until there have been that many batches."""
        hands, hand = self._hands, self._hand
        indices = self._whole_rounds(self._indices) if total is None else islice(self._cycle(), total)
        indices = islice(indices, position, None if limit is None else position + limit * hands)
        deals: Iterator[list[Any]] = iter(lambda: list(islice(indices, hands)), [])
        if self._fetch is None:
            deals, ahead = tee(deals)
            loaded = self._load(ahead, position)
        try:
            deal = next(deals, None)
            while deal is not None:
                following = next(deals, None)
                if hand < len(deal):
                    batch = self._fetch(deal[hand]) if self._fetch else next(loaded)
                    yield Round(batch, length_of(deal[hand]) if self._batched else None, True, len(deal), not following)
                else:
                    yield Round(None, None, False, len(deal), True)
                deal = following
        finally:
            loaded = iter(())  # A traceback keeps this frame alive, and must not keep the workers.

    def _draw(self) -> Iterator[Any]:
        """Indices are read ahead of their use, and a sampler may fill one list again and again."""
        return iter(self._sampler) if self._stock else map(copy.copy, self._sampler)

    def _whole_rounds(self, indices: Iterator[Any]) -> Iterator[Any]:
        if self._full_round == 1:
            return indices
        return chain.from_iterable(zip(*[indices] * self._full_round, strict=False))

    def _cycle(self) -> Iterator[Any]:
        yield from self._indices
        if not length_of(self._sampler):
            raise MisconfigurationException("One of the training loaders is empty. Give it data, or leave it out.")
        private = PrivateRandomness.from_seed(derive_seed(self._order["seed"]))
        while True:
            with private:
                again = self._draw()
            yield from _draw_privately(again, private)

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
            return lambda index: collate(dataset[index])
        if type(dataset) is TensorDataset and collate is default_collate:
            return lambda indices: _rows(dataset, indices)
        if fetch_many := getattr(dataset, "__getitems__", None):
            return lambda indices: collate(fetch_many(indices))
        return lambda indices: collate([dataset[index] for index in indices])

    def _make_twin(self) -> Any:
        if not self._loader.in_order:
            notice("The loader has in_order=False. accel keeps its batches in order, to deal and resume them.")
        feed = {"batch_sampler" if self._batched else "sampler": self._feed}
        return altered(self._loader, generator=torch.Generator(), in_order=True, **feed)

    def _load(self, deals: Iterator[list[Any]], position: int) -> Iterator[Any]:
        assert self._twin is not None
        seed, hands, hand = self._order["seed"], self._hands, self._hand
        owner = 0 if self.dealt else self._strategy.global_rank
        own = ((position + turn * hands + hand, deal[hand]) for turn, deal in enumerate(deals) if hand < len(deal))
        self._feed.indices = (_Seeded(derive_seed(seed, owner, place), indices) for place, indices in own)
        self._twin.generator.manual_seed(derive_seed(seed, self._strategy.global_rank))
        return iter(self._twin)

    def close(self) -> None:
        if self._twin is not None:
            self._twin._iterator = None

    # Resuming.

    def state(self) -> dict[str, Any]:
        dataset = getattr(self._loader, "dataset", None)
        return {
            "order": self._order,
            "shufflers": self._shufflers.get_state(),
            "dataset": copy.deepcopy(dataset.state_dict()) if dataset is not None and is_stateful(dataset) else None,
        }

    def restore(self, state: dict[str, Any], epoch: int, under_way: bool) -> None:
        if state["dataset"] is not None:
            self._loader.dataset.load_state_dict(state["dataset"])
        self._order = state["order"]
        if under_way:
            set_epoch(self._loader, epoch)
            self._start_sampler()
        else:
            self._shufflers.set_state(state["shufflers"])


def _draw_privately(indices: Iterator[Any], private: PrivateRandomness) -> Iterator[Any]:
    """A sampler that draws as it goes must not share a stream with dropout, which differs between ranks."""
    while True:
        with private:
            drawn = list(islice(indices, 1))
        if not drawn:
            return
        yield drawn[0]


def _rows(dataset: TensorDataset, indices: Sequence[Any]) -> list[torch.Tensor]:
    """What indexing each sample and stacking them gives, in one call for each tensor."""
    if type(indices) is not list or type(indices[0]) is not int:
        return default_collate([dataset[index] for index in indices])
    rows = torch.tensor(indices, device="cpu")
    return [tensor[rows].contiguous() for tensor in dataset.tensors]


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


def _seed_worker(seed: int, indices: Any) -> Any:
    seed_host(seed)
    return indices
