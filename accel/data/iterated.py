"""Loaders that can only be read from the start: iterable datasets, generators, and DataLoader subclasses."""

import copy
from collections.abc import Callable, Generator, Iterator
from functools import partial
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader

from accel.data.batches import guess_batch_size
from accel.data.samplers import Shufflers, is_plain, is_stateful, set_epoch
from accel.data.sources import Round, Source, altered, length_of
from accel.notices import notice
from accel.randomness import PrivateRandomness, derive_seed, draw_seed, set_host_state
from accel.strategies import Strategy


class IteratedSource(Source):
    """Reads one batch ahead, to know which is the last.

    The loader draws from a random stream of its own, so that reading ahead or reading again changes no dropout mask.
    """

    def __init__(self, loader: Any, strategy: Strategy, own_seed: int, dealt: bool, training: bool) -> None:
        self._strategy, self._own_seed, self.dealt = strategy, own_seed, dealt
        self._hands, self._hand = (strategy.world_size, strategy.global_rank) if dealt else (1, 0)
        if self._hands > 1 and training:
            notice(
                f"{type(loader).__name__} iterates in its own way, so each rank loads every batch and keeps its share. "
                "With a DistributedSampler each would load only its own."
            )
        self._full_round = self._hands if training and getattr(loader, "drop_last", False) is True else 1
        self._shufflers = Shufflers(loader)
        self._owns_loader = is_plain(loader)
        dataset = loader.dataset if self._owns_loader and not loader.num_workers else None  # Workers read from copies.
        self._keeper = next(filter(is_stateful, (loader, dataset)), None)
        self._batched = isinstance(loader, DataLoader) and loader.batch_sampler is not None
        if self._owns_loader:
            loader = altered(loader, **({"collate_fn": partial(_count, loader.collate_fn)} if self._batched else {}))
        self._loader = loader
        self._order: dict[str, Any] = {}
        self._place: dict[str, Any] | None = None
        """The keeper's state after the batch in use, from before the next one was read."""
        self._exhausted = self._asked = False
        self._private = PrivateRandomness.from_seed(0)

    def length(self) -> int | None:
        total = length_of(self._loader)
        return None if total is None else total - total % self._full_round

    def begin(self, epoch: int) -> None:
        # Ranks that were seeded alike stay alike here, as a dataset that shuffles and then shards needs.
        seed = derive_seed(self._strategy.communicator.broadcast("the start of an epoch", draw_seed()), self._own_seed)
        self._order = {"seed": seed, "shufflers": self._shufflers.get_state()}
        if self._hands > 1:
            self._order = self._strategy.communicator.broadcast("sharing a loader's generators", self._order)
            self._shufflers.set_state(self._order["shufflers"])
        self._place, self._exhausted, self._asked = None, False, False
        self._private = PrivateRandomness.from_seed(seed)
        set_epoch(self._loader, epoch)

    def rounds(self, position: int, limit: int | None) -> Generator[Round, None, None]:
        if self._exhausted or limit == 0:
            return
        try:
            with self._private:
                batches: Iterator[Any] = iter(self._loader)
                if self._asked and self._place:  # Starting an iterator draws a seed, which the stopped run had not.
                    set_host_state(self._place["rng"])
                if position and not self._asked:
                    notice(f"Reading {position} batches again to resume. A loader with a state_dict would skip them.")
                    batches = islice(batches, position, None)
                batches = islice(batches, None if limit is None else limit * self._hands)
                ahead = self._next_deal(batches)
            while deal := ahead:
                self._place = self._look()
                with self._private:
                    ahead = self._next_deal(batches)
                self._exhausted = not ahead
                if self._hand < len(deal):
                    yield Round(*self._counted(deal[self._hand]), True, len(deal), self._exhausted)
                else:
                    yield Round(None, None, False, len(deal), True)
            self._exhausted = True
        finally:
            batches = iter(())  # A traceback keeps this frame alive, and must not keep the workers.

    def _next_deal(self, batches: Iterator[Any]) -> list[Any]:
        deal = list(islice(batches, self._hands))
        return deal if len(deal) >= self._full_round else []

    def _counted(self, item: Any) -> tuple[Any, int | None]:
        if not self._batched:
            return item, None
        if self._owns_loader:
            return item
        size, most = guess_batch_size(item), self._loader.batch_size  # A subclass does not say what it batched.
        return item, min(size, most) if size and most else size or most

    def _look(self) -> dict[str, Any] | None:
        if self._keeper is None:
            return None
        return {"keeper": copy.deepcopy(self._keeper.state_dict()), "rng": self._private.state}

    def close(self) -> None:
        if self._owns_loader:
            self._loader._iterator = None

    def state(self) -> dict[str, Any]:
        place = self._look() if self._exhausted else self._place
        shufflers = self._shufflers.get_state()
        return {"order": self._order, "place": place, "exhausted": self._exhausted, "shufflers": shufflers}

    def restore(self, state: dict[str, Any], epoch: int, under_way: bool) -> None:
        self._order, self._exhausted, self._place = state["order"], state["exhausted"], state["place"]
        reads_on = under_way and not self._exhausted
        self._private = PrivateRandomness.from_seed(self._order.get("seed", 0))
        set_epoch(self._loader, epoch)
        if self._keeper is not None and self._place is not None:
            self._keeper.load_state_dict(copy.deepcopy(self._place["keeper"]))
            self._private, self._asked = PrivateRandomness(self._place["rng"]), True
            if not reads_on and isinstance(self._keeper, DataLoader):
                with self._private:
                    iter(self._keeper)  # Uses the loaded state up, so that the next epoch starts as it would have.
        self._shufflers.set_state(self._order["shufflers"] if reads_on else state["shufflers"])


def _count(collate: Callable[[list[Any]], Any], samples: list[Any]) -> tuple[Any, int]:
    return collate(samples), len(samples)
