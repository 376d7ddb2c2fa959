"""The batch stream: a source's rounds, cut to the limit and kept in step over the ranks."""

import math
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import chain, islice, repeat
from typing import Any

import torch

from accel.data.batches import fingerprint, move_batch
from accel.data.sources import Round, Source
from accel.errors import MisconfigurationException
from accel.notices import warn
from accel.strategies import Strategy

_NOTHING = Round(None, None, False, 1, True)


class Stream:
    """With `pad`, a rank without a batch borrows one, which comes with `present=False`. Without, its stream ends."""

    def __init__(self, source: Source, strategy: Strategy, limit: float, limit_name: str, pad: bool) -> None:
        self.source, self._strategy, self._pad = source, strategy, pad
        self._limit, self._limit_name = limit, limit_name
        self.lanes = (strategy.world_size if source.dealt else 1) * strategy.batches_per_step
        """How far a full round moves the position."""
        self.measure()

    def measure(self) -> None:
        """Set `num_batches`, the rounds in an epoch, which is infinite where unknown."""
        length = self.source.length()
        rounds = math.inf if length is None else math.ceil(length / self.lanes)
        if not self.source.dealt:
            rounds = max(self._strategy.communicator.gather("the loaders' lengths", rounds))
        self._cap = None if self._limit == 1 and isinstance(self._limit, float) else self._rounds_allowed(rounds)
        self.num_batches = min(rounds, math.inf if self._cap is None else self._cap)
        self.num_batches = self.num_batches if self.num_batches == math.inf else int(self.num_batches)

    def _rounds_allowed(self, rounds: float) -> int:
        if isinstance(self._limit, int):
            return self._limit
        if rounds == math.inf:
            raise MisconfigurationException(
                f"{self._limit_name}={self._limit} is a fraction, but the loader has no length. Give a count."
            )
        if rounds and int(rounds * self._limit) == 0:
            raise MisconfigurationException(
                f"{self._limit_name}={self._limit} of {int(rounds)} batches leaves none. Use at least {1 / rounds:.3g}."
            )
        return int(rounds * self._limit)

    def begin(self, epoch: int) -> None:
        """Settle a new epoch's order. All ranks call this together."""
        self.source.begin(epoch)

    def close(self) -> None:
        """Stop the workers that outlive an epoch."""
        self.source.close()

    def state_dict(self) -> dict[str, Any]:
        source = self.source
        kind = {"kind": type(source).__name__, "dealt": source.dealt, "batch_size": source.batch_size}
        return {**kind, "length": source.length(), "state": source.state()}

    def load_state_dict(self, state: dict[str, Any], epoch: int, position: int | None, replicas: int) -> int:
        """Return to `position` in `epoch`, or with None, to its end. `replicas` is how many saved. All ranks call this.

        Returns the position in this loader's batches, which may have another size.
        """
        communicator = self._strategy.communicator
        found = position and communicator.together(
            "checking the checkpoint's data", partial(self._find, state, position, replicas)
        )
        if self._is_same_kind(state) and (self.source.dealt or replicas == communicator.topology.replicas):
            self.source.restore(state["state"], epoch, position is not None)
        return found or 0

    def _is_same_kind(self, saved: dict[str, Any]) -> bool:
        return (saved["kind"], saved["dealt"]) == (type(self.source).__name__, self.source.dealt)

    def _find(self, saved: dict[str, Any], position: int, saved_replicas: int) -> int:
        """Refuse a position that this loader cannot find, and translate one that it can."""
        source, replicas = self.source, self._strategy.communicator.topology.replicas
        way_out = "Resume as it was saved until the epoch ends, or use a checkpoint from the end of an epoch."
        if saved_replicas != replicas and not (saved["dealt"] and source.dealt):
            raise MisconfigurationException(
                f"The checkpoint is from the middle of an epoch on {saved_replicas} rank(s), each reading its own "
                f"batches, so {replicas} cannot share out the rest. {way_out}"
            )
        if not self._is_same_kind(saved):
            raise MisconfigurationException(
                f"The checkpoint is from the middle of an epoch of another kind of loader. {way_out}"
            )
        old_size, new_size = saved["batch_size"], source.batch_size
        if old_size and new_size and old_size != new_size:
            saved["state"]["order"].pop("first")  # The checksum of the first batch.
            position, left_over = divmod(position * old_size, new_size)
            if left_over:
                raise MisconfigurationException(
                    f"The checkpoint stopped inside what would be a batch of {new_size}; it used {old_size}. {way_out}"
                )
        elif saved["length"] != source.length():
            warn(
                f"The loader had {saved['length']} batches and now has {source.length()}, so some may be repeated "
                "or lost."
            )
        return position

    def batches(self, position: int = 0, done: int = 0, most: float | None = None) -> Generator[Round, None, None]:
        """The rest of the epoch that the source has begun, after `done` rounds and up to `most` in all."""
        strategy = self._strategy
        cap = min((bound for bound in (self._cap, most) if bound is not None), default=math.inf)
        limit = None if cap == math.inf else max(0, int(cap) - done) * strategy.batches_per_step
        with closing(self.source.rounds(position, limit)) as rounds:
            if strategy.batches_per_step > 1:
                yield from self._merged(rounds)
            elif strategy.world_size == 1:
                yield from rounds
            elif self.source.dealt:
                yield from self._dealt(rounds)
            else:
                yield from self._each_its_own(rounds)

    def _merged(self, rounds: Iterator[Round]) -> Iterator[Round]:
        while group := list(islice(rounds, self._strategy.batches_per_step)):
            batch = self._strategy.merge_batches([each.batch for each in group])
            samples = None if group[0].samples is None else sum(each.samples or 0 for each in group)
            yield Round(batch, samples, True, len(group), group[-1].last)

    def _dealt(self, rounds: Iterator[Round]) -> Iterator[Round]:
        for each in rounds:
            if self._pad and each.span < self._strategy.world_size:
                yield self._borrow(each, lender=0)
            elif each.present:
                yield each

    def _each_its_own(self, rounds: Iterator[Round]) -> Iterator[Round]:
        first = next(rounds, _NOTHING)
        self._warn_if_all_alike(first)
        if not self._pad:
            yield from chain([first], rounds) if first.present else ()
            return
        for each in chain([first], rounds, repeat(_NOTHING)):
            rows = self._strategy.communicator.gather("the question of who has batches left", (each.present, each.last))
            holders = [rank for rank, (present, _) in enumerate(rows) if present]
            if not holders:
                return
            last = all(is_last for _, is_last in rows)
            yield (self._borrow(each, holders[0]) if len(holders) < len(rows) else each)._replace(last=last)
            if last:
                return

    def _borrow(self, own: Round, lender: int) -> Round:
        lends = self._strategy.global_rank == lender
        offer: Any = (move_batch(own.batch, torch.device("cpu")), own.samples) if lends else None
        batch, samples = self._strategy.communicator.broadcast("lending a batch", offer, lender)
        return own if own.present else own._replace(batch=batch, samples=samples)

    def _warn_if_all_alike(self, first: Round) -> None:
        marks = set(self._strategy.communicator.gather("comparing the first batches", fingerprint(first.batch)))
        if len(marks) == 1 and marks != {0}:
            warn(
                "Every rank read the same first batch, so each sample probably counts once per rank. An iterable "
                "dataset must shard itself, by trainer.global_rank and trainer.world_size."
            )
