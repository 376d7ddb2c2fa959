"""Loaders that can only be read from the start: iterable datasets, generators, and DataLoader subclasses."""

import copy
from collections import deque
from collections.abc import Callable, Generator, Iterator
from functools import partial
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, SequentialSampler

from accel.data.batches import clone, fingerprint, guess_batch_size
from accel.data.dealing import Dealing
from accel.data.generators import PrivateDraws, parts_of
from accel.data.loader_state import LoaderState
from accel.data.samplers import comes_from, is_plain, is_stateful, samplers_of, set_epoch
from accel.data.sources import Parallelism, Round, Source, altered, length_of
from accel.internals import stop_workers
from accel.notices import notice, warn
from accel.randomness import PrivateRandomness, derive_seed, draw_seed, get_host_state


class IteratedSource(Source):
    """Reads ahead, to know which batch is the last.

    The loader draws from a random stream of its own, so that reading ahead or reading again changes no dropout mask.
    A resume repeats the saved run's reads: from a place that the loader or its dataset saved, else from the start.
    """

    def __init__(self, loader: Any, strategy: Parallelism, own_seed: int, dealt: bool, training: bool) -> None:
        self._communicator, self._own_seed, self.dealt = strategy.communicator, own_seed, dealt
        topology = strategy.communicator.topology
        self._hands, self._hand = (topology.replicas, topology.replica) if dealt else (1, 0)
        if self._hands > 1 and training:
            notice(
                f"{type(loader).__name__} iterates in its own way, so each rank loads every batch and keeps its share. "
                "With a DistributedSampler each would load only its own."
            )
        self._full_round = self._hands if training and getattr(loader, "drop_last", False) is True else 1
        self._training, self._owns_loader = training, is_plain(loader)
        self._keeper = _trusted_keeper(loader)
        # torchdata's nodes read a batch while they load a state, before the generators can be set for that batch.
        self._reads_early = comes_from(self._keeper, "torchdata") and not isinstance(loader, DataLoader)
        self._loader_state = LoaderState(loader, asked=self._keeper is not None)
        self._batched = isinstance(loader, DataLoader) and loader.batch_sampler is not None
        if self._owns_loader:
            loader = altered(loader, **({"collate_fn": partial(_count, loader.collate_fn)} if self._batched else {}))
        self._loader = loader
        self._passes = 0
        self._reset({"seed": 0, "forks": {}})

    def _reset(self, start: dict[str, Any]) -> None:
        self._start = start
        rng = PrivateRandomness.from_seed(start["seed"]).state
        self._draws = PrivateDraws(rng, self._loader_state.generators(), start["forks"])
        self._batches: Iterator[Any] | None = None
        self._ahead: deque[Any] = deque()
        self._read, self._ended = 0, False
        self._places: dict[int, dict[str, Any]] = {}
        """The keeper's latest states, by the number of batches that had been read."""
        self._spare: Round | None = None

    def length(self) -> int | None:
        total = length_of(self._loader)
        return None if total is None else total - total % self._full_round

    def begin(self, epoch: int) -> None:
        # Ranks that were seeded alike stay alike here, as a dataset that shuffles and then shards needs.
        seed = derive_seed(self._communicator.broadcast("the start of an epoch", draw_seed()), self._own_seed)
        set_epoch(self._loader, epoch)
        if self._hands > 1:
            own = self._loader_state.for_other_ranks(self._loader_state.snapshot())
            self._loader_state.restore(self._communicator.broadcast("sharing a loader's generators", own))
        start = {"seed": seed, "epoch": epoch, "passes": self._passes, "forks": {}}
        self._reset(start | {"shufflers": self._loader_state.snapshot()})

    def rounds(self, position: int, limit: int | None) -> Generator[Round, None, None]:
        hands, ahead = self._hands, self._ahead
        dealing = Dealing(hands, self.window)
        end = float("inf") if limit is None else dealing.advance(position, limit)
        length = self.length() if self.limit_name else None
        if length is not None and _ends_at_its_length():
            end = min(end, length)
        # Each worker may end with a short batch, which the length does not count.
        workers = self._loader.num_workers if isinstance(self._loader, DataLoader) else 0
        doubtful = None if length is None or limit is not None else length + workers
        try:
            while position < end:
                self._read_up_to(min(end, position + (1 + self.lookahead) * hands))
                if len(ahead) < self._full_round:
                    return
                deal = [ahead.popleft() for _ in range(min(dealing.size_at(position), len(ahead)))]
                position += len(deal)
                if doubtful is not None and position > doubtful:
                    doubtful = None
                    warn(
                        f"A loader goes on past its length of {length}, and accel reads it to its end. Lightning would "
                        f"stop here. If it is endless, set {self.limit_name}={dealing.rounds_until(length or 0)}."
                    )
                self.rounds_ahead = int(min(len(ahead), end - position)) // self._full_round
                present = self._hand < len(deal)
                batch, samples = self._counted(deal[self._hand if present else 0])
                if self.pads and not self.dealt and not self.rounds_ahead:  # Before a step can change it in place.
                    self._spare = Round(clone(batch), samples, False, 1, True)
                yield Round(batch, samples, present, len(deal), not self.rounds_ahead)
        finally:
            self._batches = None  # Lets the workers go.

    def spare(self) -> Round | None:
        return self._spare

    def _open(self) -> Iterator[Any]:
        assert not self._read, "An epoch that was broken off must be restored before it can go on."
        with self._draws:
            self._batches = iter(self._loader)
        self._passes += 1
        return self._batches

    def _read_up_to(self, count: float) -> None:
        while self._read < count and not self._ended:
            batches = self._open() if self._batches is None else self._batches
            if self._reads_early and not self._read:
                self._note_place()
            with self._draws:
                found = list(islice(batches, 1))
            self._ahead += found
            self._read, self._ended = self._read + len(found), not found
            if found and self._keeper is not None:
                self._note_place()

    def _note_place(self) -> None:
        self._places[self._read] = {"keeper": copy.deepcopy(self._keeper.state_dict()), **self._draws.state_dict()}
        self._places.pop(self._read - (2 + self.lookahead) * self._hands - 1, None)

    def _counted(self, item: Any) -> tuple[Any, int | None]:
        if not self._batched:
            return item, None
        if self._owns_loader:
            return item
        size, most = guess_batch_size(item), self._loader.batch_size  # A subclass does not say what it batched.
        return item, min(size, most) if size and most else size or most

    def close(self) -> None:
        self._batches = None
        if self._owns_loader:
            stop_workers(self._loader)

    # Resuming.

    def state(self) -> dict[str, Any]:
        now, start = self._loader_state.snapshot(), {**self._start, "forks": dict(self._start["forks"])}
        start["shufflers"] = self._loader_state.completed(start.get("shufflers", now))
        # At least one batch is read again, so that the keeper ends or abandons its epoch as it did in the saved run.
        used = self._read - len(self._ahead)
        wanted = min(used, self._read - 1)
        count = min((count for count in self._places if count >= wanted), default=None)
        place = None if count is None else {**self._places[count], "read": count}
        if place and count and self._reads_early and count - 1 in self._places:
            place |= {"keeper": self._places[count - 1]["keeper"], "early": True}
        progress = {"read": self._read, "exhausted": self._ended, "passes": self._passes}
        mark = (used, fingerprint(self._ahead[0])) if self._ahead else None
        return {"order": start, "place": place, "next": mark, "shufflers": now, **progress}

    def restore(self, state: dict[str, Any], epoch: int, position: int | None) -> None:
        start, place = {"seed": 0, **state["order"]}, state["place"]
        start["forks"] = dict(start.get("forks", {}))
        if "read" not in state:
            state, place = self._from_format_1(state, position)
        place = place if self._keeper is not None else None
        self._start_persistent_workers(state.get("passes", 0) if position is None else start.get("passes", 0))
        if position is not None or place:
            set_epoch(self._loader, start.get("epoch", epoch))
            self._loader_state.restore(start.get("shufflers", []))
            self._reset(start)
            self._read_again(state, place, state["read"] if position is None else position)
        if position is None:
            self._batches = None
        self._passes = state.get("passes", self._passes)
        if state["shufflers"] is not None:
            self._loader_state.restore(state["shufflers"], in_mid_epoch=position is not None)

    def _read_again(self, state: dict[str, Any], place: dict[str, Any] | None, position: int) -> None:
        if place:
            self._go_to(place)
        elif position:
            notice(f"Reading {position} batches again to resume, since the loader has no state that restores it.")
        skipped = self._read > position
        if state["exhausted"] and self._read >= state["read"]:
            self._ended = True
        while self._read < position and not self._ended:
            self._read_up_to(self._read + 1)
            if self._ahead:
                self._spare = Round(*self._counted(self._ahead.pop()), False, 1, True)
        self._read_up_to(state["read"] + state["exhausted"])
        count, mark = state.get("next") or (None, None)
        if skipped or (count == position and (not self._ahead or fingerprint(self._ahead[0]) != mark)):
            warn(
                "The loader's next batch differs from the saved run's, so this epoch may repeat or skip samples. "
                "Its order must follow from its seeds, or from a `state_dict` that leaves nothing out."
            )

    def _go_to(self, place: dict[str, Any]) -> None:
        """The iterator starts with the generators as at the epoch's start, since it may shuffle as it starts."""
        self._keeper.load_state_dict(copy.deepcopy(place["keeper"]))
        batches = self._open()
        if place.get("early"):
            with self._draws:
                next(batches, None)
        self._draws.load_state_dict(place)
        self._read = place["read"]
        self._places[self._read] = place

    def _start_persistent_workers(self, passes: int) -> None:
        """A loader draws a seed for them in its first pass only, and the saved run had that behind it."""
        loader = self._loader
        if not passes or not isinstance(loader, DataLoader) or not loader.persistent_workers:
            return
        if self._keeper is None:
            with PrivateRandomness(get_host_state()):
                iter(loader)
        if self._training and self._keeper is None and not comes_from(loader.dataset, "datasets"):
            warn(
                "No checkpoint holds what this loader's persistent workers drew or counted in earlier epochs. If the "
                "dataset does either, its batches differ from the unbroken run's; persistent_workers=False avoids that."
            )

    def _from_format_1(self, state: dict[str, Any], position: int | None) -> tuple[dict[str, Any], Any]:
        """It has the keeper's state after the last batch used, and does not say how far the run had read ahead."""
        place, dataset = state["place"], getattr(self._loader, "dataset", self._loader)
        if place and comes_from(dataset, "datasets") and "epoch" in place["keeper"]:
            dataset.set_epoch(place["keeper"]["epoch"])
        reads_on = position is not None and not state["exhausted"]
        state = {**state, "read": position or 0, "shufflers": None if reads_on else state["shufflers"]}
        return state, place and {**place, "read": position or 0}


def _ends_at_its_length() -> bool:
    """Lightning's Trainer reads no further than `len`, so its libraries have loaders that fail, or never end, there."""
    from accel.compat.switch import is_on

    return is_on()


def _trusted_keeper(loader: Any) -> Any:
    """The loader or its dataset, if its `state_dict` is enough to go on exactly. Else None."""
    if any(comes_from(part, "datasets") and is_stateful(part) for part in parts_of(loader).values()):
        return None  # Their state leaves out the shuffle buffer, and once loaded it applies to every later epoch.
    if is_plain(loader):  # Workers read from copies of the dataset.
        return loader.dataset if is_stateful(loader.dataset) and not loader.num_workers else None
    if isinstance(loader, DataLoader) and comes_from(loader, "torchdata"):
        # It saves no random generator: not its workers', nor one that a sampler or dataset without a state draws from.
        if loader.num_workers or isinstance(loader.dataset, IterableDataset):
            return loader if is_stateful(loader.dataset) else None
        others = [each for each in samplers_of(loader) if not comes_from(each, "torchdata") and not is_stateful(each)]
        return loader if all(type(each) is SequentialSampler for each in others) else None
    return loader if is_stateful(loader) else None


def _count(collate: Callable[[list[Any]], Any], samples: list[Any]) -> tuple[Any, int]:
    return collate(samples), len(samples)
