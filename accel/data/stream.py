"""The batch stream: a source's rounds, cut to the limit and kept in step over the ranks."""

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import chain, count, islice
from typing import Any, NamedTuple

from accel.data.batches import clone, compact, fingerprint
from accel.data.dealing import Dealing
from accel.data.global_batch import GlobalBatch
from accel.data.sources import Parallelism, Round, Source
from accel.errors import MisconfigurationException
from accel.notices import warn


class _Opening(NamedTuple):
    """What a rank with a sequence of its own tells the others before its first round."""

    mark: int
    present: bool
    last: bool
    has_spare: bool
    left: int | None
    """Its rounds from here on, where that is certain."""


class Stream:
    """With `pad`, a rank without a batch repeats one, which comes with `present=False`. Without, its stream ends.

    `limit` counts rounds, or with a `global_batch`, optimizer steps.
    """

    def __init__(
        self,
        source: Source,
        strategy: Parallelism,
        limit: float,
        limit_name: str,
        pad: bool,
        global_batch: GlobalBatch | None = None,
    ) -> None:
        self.source, self._strategy, self._pad = source, strategy, pad
        self._limit, self._limit_name = limit, limit_name
        self._communicator, self._replicas = strategy.communicator, strategy.communicator.topology.replicas
        source.pads, source.limit_name = pad and self._replicas > 1, limit_name
        source.lookahead = 2 if source.pads and not source.dealt else 1
        self.lanes = (self._replicas if source.dealt else 1) * strategy.batches_per_step
        """How far a full round moves the position."""
        self.global_batch, self.dealing = global_batch, Dealing(self.lanes, global_batch and global_batch.window)
        self._drops_short_step = global_batch and source.fix_window(global_batch.window, global_batch.drop_last)
        self.measure()

    def measure(self) -> None:
        """Set `num_batches`, the rounds in an epoch, which is infinite where unknown."""
        length = self.source.length()
        whole_steps, per_step = self._drops_short_step, self.dealing.rounds_per_window
        if whole_steps and length is not None:
            length -= length % (self.dealing.window or 1)
        rounds = math.inf if length is None else self.dealing.rounds_until(length)
        if not self.source.dealt:
            rounds = max(self._communicator.gather("the loaders' lengths", rounds))
        self._cap: float | None = None
        if self._limit != 1 or isinstance(self._limit, int):
            self._cap = per_step * self._allowed(rounds if rounds == math.inf else math.ceil(rounds / per_step))
        if whole_steps and rounds != math.inf:
            self._cap = rounds if self._cap is None else min(rounds, self._cap)
        self.num_batches = min(rounds, math.inf if self._cap is None else self._cap)
        self.num_batches = self.num_batches if self.num_batches == math.inf else int(self.num_batches)

    def _allowed(self, rounds: float) -> int:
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
        return {**kind, "split": self._split(), "length": source.length(), "state": source.state()}

    def _split(self) -> dict[str, int] | None:
        return self.global_batch and {**self.global_batch._asdict(), "lanes": self.lanes}

    def load_state_dict(self, state: dict[str, Any], epoch: int, position: int | None, replicas: int) -> int:
        """Return to `position` in `epoch`, or with None, to its end. `replicas` is how many saved. All ranks call this.

        Returns the position in this loader's batches, which may have another size.
        """
        communicator = self._communicator
        found = position and communicator.together(
            "checking the checkpoint's data", partial(self._find, state, position, replicas)
        )
        if self._is_same_kind(state) and (self.source.dealt or replicas == self._replicas):
            self.source.restore(state["state"], epoch, None if position is None else found or 0)
        return found or 0

    def _is_same_kind(self, saved: dict[str, Any]) -> bool:
        return (saved["kind"], saved["dealt"]) == (type(self.source).__name__, self.source.dealt)

    def _find(self, saved: dict[str, Any], position: int, saved_replicas: int) -> int:
        """Refuse a position that this loader cannot find, and translate one that it can."""
        source, replicas = self.source, self._replicas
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
            order = saved["state"]["order"]
            for counted_in_batches in ("first", "latest"):
                order.pop(counted_in_batches, None)
            if "drawn" in order:
                order["drawn"] = order["drawn"] * old_size // new_size
            position, left_over = divmod(position * old_size, new_size)
            if left_over:
                raise MisconfigurationException(
                    f"The checkpoint stopped inside what would be a batch of {new_size}; it used {old_size}. {way_out}"
                )
        elif saved["length"] not in (None, source.length()):
            warn(
                f"The loader had {saved['length']} batches and now has {source.length()}, so some may be repeated "
                "or lost."
            )
        if self.global_batch and saved.get("split") != self._split():
            self._check_new_split(self.global_batch, saved.get("split"), position, way_out)
        return position

    def _check_new_split(self, now: GlobalBatch, saved: dict[str, int] | None, position: int, way_out: str) -> None:
        if saved and saved["batch_size"] != now.batch_size and not self.source.batch_size:
            raise MisconfigurationException(
                f"The checkpoint is from the middle of an epoch in batches of {saved['batch_size']}, and this kind of "
                f"loader cannot find that place in batches of {now.batch_size}. {way_out}"
            )
        if position % now.window:
            raise MisconfigurationException(
                f"The checkpoint stopped inside what would be a step of global_batch_size={now.samples}, and its "
                f"batches were split in another way. {way_out}"
            )

    def batches(self, position: int = 0, done: int = 0, most: float | None = None) -> Generator[Round, None, None]:
        """The rest of the epoch that the source has begun, after `done` rounds and up to `most` in all."""
        rounds = self._rounds(position, done, most)
        return (
            _checking_sizes(rounds, self.global_batch, self._strategy.batches_per_step) if self.global_batch else rounds
        )

    def _rounds(self, position: int, done: int, most: float | None) -> Generator[Round, None, None]:
        strategy = self._strategy
        cap = min((bound for bound in (self._cap, most) if bound is not None), default=math.inf)
        limit = None if cap == math.inf else max(0, int(cap) - done)
        if limit and strategy.batches_per_step > 1:
            limit = self.dealing.advance(position, limit) - position
        with closing(self.source.rounds(position, limit)) as rounds:
            if strategy.batches_per_step > 1:
                yield from self._merged(rounds, position)
            elif self._replicas == 1:
                yield from rounds
            elif self.source.dealt:
                yield from self._dealt(rounds)
            else:
                yield from self._each_its_own(rounds, position, limit)

    def _merged(self, rounds: Iterator[Round], position: int) -> Iterator[Round]:
        sizes = Dealing(self._strategy.batches_per_step, self.dealing.window).sizes_from(position)
        while group := list(islice(rounds, next(sizes))):
            batch = self._strategy.merge_batches([each.batch for each in group])
            samples = None if group[0].samples is None else sum(each.samples or 0 for each in group)
            indices = None if group[0].indices is None else [index for each in group for index in each.indices]
            yield Round(batch, samples, True, len(group), group[-1].last, indices)

    def _dealt(self, rounds: Iterator[Round]) -> Iterator[Round]:
        for each in rounds:
            if each.present or self._pad:
                yield each if each.present else each._replace(batch=clone(each.batch))

    def _each_its_own(self, rounds: Iterator[Round], position: int, limit: int | None) -> Iterator[Round]:
        source, first = self.source, next(rounds, None)
        spare = source.spare() if self._pad and not first else None
        left = max(0, (source.length() or 0) - position) if source.knows_length else None
        own = _Opening(fingerprint(first and first.batch), bool(first), not first or first.last, bool(spare), left)
        ranks = self._communicator.gather_replicas("comparing the first batches", own)
        if len({rank.mark for rank in ranks}) == 1 and own.mark:
            warn(
                "Every rank read the same first batch, so each sample probably counts once per rank. An iterable "
                "dataset must shard itself, by trainer.global_rank and trainer.world_size."
            )
        rounds = chain([first], rounds) if first else iter(())
        stride = self._communicator.topology.ranks_per_replica
        holders = [index * stride for index, rank in enumerate(ranks) if rank.present]
        if not self._pad or not holders:
            yield from rounds
            return
        if not all(rank.present or rank.has_spare for rank in ranks):
            lends = first and self._communicator.topology.rank == holders[0]
            offer = first._replace(batch=compact(first.batch), present=False) if first and lends else None
            lent = self._communicator.broadcast("lending a batch", offer, holders[0])
            spare = spare or (None if first else lent)
        lefts = [rank.left for rank in ranks if rank.left is not None]
        total = min(max(lefts), math.inf if limit is None else limit) if len(lefts) == len(ranks) else None
        last = all(rank.last for rank in ranks)
        for turn in count(1):
            each = next(rounds, None)
            if total is None:
                goes_on = self._ask_with_the_step(each is not None and source.rounds_ahead > 1)
            if each is None:
                spare = spare or source.spare()
                assert spare is not None
                each = spare._replace(batch=clone(spare.batch))
            yield each._replace(last=last)
            if last:
                return
            last = not goes_on() if total is None else turn + 1 >= total

    def _ask_with_the_step(self, flag: bool) -> Callable[[], bool]:
        """Whether any rank's flag is set. It travels in the step's own message, so the answer comes after the step."""
        what = "the question of who has batches left"
        sums = self._communicator.sum_with_next(what, flag, 1)

        def answer() -> bool:
            flags, senders = sums()
            # Where a loop reads two streams, the second one's numbers take the place of the first's.
            return flags > 0 if senders > 1 else self._communicator.any(what, flag)

        return answer


def _checking_sizes(
    rounds: Generator[Round, None, None], wanted: GlobalBatch, merged: int
) -> Generator[Round, None, None]:
    """A batch sampler or a loader's workers may give short batches before the epoch's end."""
    warned = False
    with closing(rounds):
        for each in rounds:
            expected = wanted.batch_size * (each.span if merged > 1 else 1)
            if each.present and not each.last and each.samples not in (None, expected) and not warned:
                warned = True
                warn(
                    f"The loader gave {each.samples} samples in place of {expected} before the epoch's end, so that "
                    f"step does not have global_batch_size={wanted.samples}. Make its batches equal, as drop_last does."
                )
            yield each
