"""An epoch's batches of indices, drawn from the user's sampler in a way that can be replayed."""

import copy
import zlib
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from accel.data.generators import PrivateDraws, generators_in, parts_of
from accel.data.loader_state import LoaderState
from accel.data.samplers import are_stock, draws_at_once, samplers_of, set_epoch
from accel.data.sources import length_of
from accel.distributed.communicator import Communicator
from accel.errors import MisconfigurationException, RankMismatchError
from accel.notices import warn
from accel.randomness import PrivateRandomness, derive_seed, draw_seed, get_host_state, set_host_state


class Order:
    """With a communicator of several replicas, all of them draw the same order."""

    def __init__(self, loader: Any, sampler: Any, communicator: Communicator) -> None:
        self._loader, self._sampler, self._communicator = loader, sampler, communicator
        self._stock = are_stock(samplers_of(loader))
        self.loader_state = LoaderState(loader)
        self.cycles = False
        """Whether the sampler starts over when it runs out."""
        self.first: list[Any] = []
        """The epoch's first batch, or nothing."""
        self._start: dict[str, Any] = {}
        self._indices: Iterator[Any] = iter(())
        self._skipped = self._drawn = 0
        self._latest: Any = None
        self._ended = False

    @property
    def seed(self) -> int:
        return self._start["seed"]

    def begin(self, epoch: int) -> None:
        """With one replica and torch's samplers, the order and the global generator follow a plain loop's."""
        loader, topology = self._loader, self._communicator.topology
        set_epoch(loader, epoch)
        seed = draw_seed(loader.generator) if hasattr(loader, "generator") else 0
        rng = get_host_state() if self._stock else PrivateRandomness.from_seed(seed).state
        snapshot, forks = self.loader_state.snapshot(), {}
        if topology.replicas > 1:
            own = seed, rng, self.loader_state.for_other_ranks(snapshot)
            seed, rng, shared = self._communicator.broadcast("the start of an epoch", own)
            self.loader_state.restore(shared)
            snapshot |= {**shared, "generators": snapshot["generators"] | shared["generators"]}
            # Each replica loads other samples, so they would not all see the dataset draw at the same time.
            loading = parts_of([getattr(loader, "dataset", None), getattr(loader, "collate_fn", None)])
            in_loading = set(map(id, generators_in(loading).values()))
            forks = {path: 1 for path, each in self.loader_state.generators().items() if id(each) in in_loading}
        self._start = {"seed": seed, "rng": rng, "shufflers": snapshot, "forks": forks}
        host = self._open()
        if self._stock and topology.replica == 0:
            set_host_state(host.state)

    def indices(self, position: int) -> Iterator[Any]:
        return islice(self._indices, position - self._skipped, None)

    def _open(self) -> PrivateRandomness:
        at_once = draws_at_once(samplers_of(self._loader)) and not self.cycles
        generators = {} if at_once else self.loader_state.generators()
        draws = PrivateDraws(self._start["rng"], generators, self._start.setdefault("forks", {}))
        with draws:
            indices = self._draw()
            self.first = list(islice(indices, 1))
        host = PrivateRandomness(draws.host.state)
        indices = indices if at_once else _draw_privately(indices, draws)
        self._skipped, self._drawn, self._ended = 0, 0, False
        self._indices = self._counted(chain(self.first, indices, self._again(draws) if self.cycles else ()))
        mark = _mark(self.first)
        if self._start.setdefault("first", mark) != mark:
            _warn_of_another_order()
        communicator, own = self._communicator, (mark, length_of(self._sampler))
        if communicator.topology.replicas > 1 and not communicator.all_equal("comparing the samplers", own):
            raise RankMismatchError(
                "The ranks' samplers give different batches, so they cannot be dealt. Build the same dataset and "
                "sampler on every rank, or pass use_distributed_sampler=False if each rank has its own share."
            )
        return host

    def _draw(self) -> Iterator[Any]:
        """Indices are read ahead of their use, and a sampler may fill one list again and again."""
        return iter(self._sampler) if self._stock else map(copy.copy, self._sampler)

    def _again(self, draws: PrivateDraws) -> Iterator[Any]:
        if not self.first:
            raise MisconfigurationException("One of the training loaders is empty. Give it data, or leave it out.")
        draws.host = PrivateRandomness.from_seed(derive_seed(self.seed))
        while True:
            with draws:
                again = self._draw()
            yield from _draw_privately(again, draws)

    def _counted(self, indices: Iterator[Any]) -> Iterator[Any]:
        for self._latest in indices:
            self._drawn += 1
            yield self._latest
        self._ended = True

    def state(self) -> dict[str, Any]:
        now, start = self.loader_state.snapshot(), copy.copy(self._start)
        if start:
            start |= {"shufflers": self.loader_state.completed(start["shufflers"]), "forks": dict(start["forks"])}
            start |= {"drawn": self._drawn, "ended": self._ended, "latest": _mark([self._latest])}
        if self._communicator.topology.replica:  # A sampler's lists may be long, and replica 0 has the same.
            now = {**now, "attributes": {}}
            if isinstance(start.get("shufflers"), dict):
                start["shufflers"] = {**start["shufflers"], "attributes": {}}
        return {"order": start, "shufflers": now}

    def restore(self, state: dict[str, Any], epoch: int, position: int | None) -> None:
        """Draw again what the saved run had drawn. Then the generators go to where it left them."""
        start, now = dict(state["order"]), state["shufflers"]
        if position is not None:
            set_epoch(self._loader, epoch)
            start["shufflers"] = self._with_attributes(start["shufflers"])
            self.loader_state.restore(start["shufflers"])
            self._start = start | {"forks": dict(start.get("forks", {}))}
            self._open()
            self._replay(position, start)
        if position is None or "drawn" in start:
            self.loader_state.restore(self._with_attributes(now), in_mid_epoch=position is not None)

    def _replay(self, position: int, saved: dict[str, Any]) -> None:
        drawn = saved.get("drawn", 0)
        next(islice(self._indices, position, position), None)
        ahead = list(islice(self._indices, max(0, drawn - position)))
        if "latest" in saved and 1 < drawn == self._drawn and saved["latest"] != _mark([self._latest]):
            _warn_of_another_order()
        ahead += islice(self._indices, int(saved.get("ended", False)))  # A sampler may draw as it ends.
        self._indices, self._skipped = chain(ahead, self._indices), position

    def _with_attributes(self, snapshot: Any) -> Any:
        if isinstance(snapshot, list):
            return snapshot
        return {**snapshot, "attributes": self._communicator.broadcast("a sampler's state", snapshot["attributes"])}


def _draw_privately(indices: Iterator[Any], draws: PrivateDraws) -> Iterator[Any]:
    """A sampler that draws as it goes must not share a stream with dropout, which differs between ranks."""
    while True:
        with draws:
            drawn = list(islice(indices, 1))
        if not drawn:
            return
        yield drawn[0]


def _mark(batches: list[Any]) -> int:
    return zlib.crc32(repr(batches).encode())


def _warn_of_another_order() -> None:
    warn(
        "The sampler's order differs from the saved run's, so this epoch may repeat or skip samples. "
        "Give the sampler a `state_dict` and a `load_state_dict`."
    )
