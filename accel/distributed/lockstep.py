"""Keeping the device collectives inside a step paired, although each rank's batch may take its own branches.

Ranks that issue different collectives hang, abort or mix up their tensors. So they first compare what they are about
to do, in one small all-reduce on the device, which the host then reads.
"""

import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from accel.distributed.group import Group
from accel.errors import RankMismatchError, on_all_ranks

_MEETING = -1
LIMIT = 2**30
"""Numbers in a message stay below this, since some devices compute in 32 bits."""


class Schedule:
    """The order in which all ranks gather the sharded blocks, during one step.

    They follow `expected` without a word, and a rank that skips a block still takes part in its gather, through
    `serve`. For a block that is not expected they ask each other.
    """

    def __init__(self, lockstep: "Lockstep", expected: Sequence[int], serve: Callable[[int], None]) -> None:
        self._lockstep, self._ahead, self._serve = lockstep, deque(expected), serve
        self.history: list[int] = []
        """The blocks that this rank has run, and its meetings: what to expect of the next step."""
        self.is_uniform = True
        """Whether all ranks had the same history at the last meeting."""

    def enter(self, block: int) -> None:
        """Returns when the next collective of every rank is the gather of this block."""
        self.history.append(block)
        while self._ahead and self._ahead[0] != _MEETING:
            if (expected := self._ahead.popleft()) == block:
                return
            self._serve(expected)
        while (wanted := self._lockstep.extremes("the gather of a block", block, 0, 0)[1][0]) != block:
            self._serve(wanted)

    def meet(self, what: str) -> None:
        """Serve the other ranks' gathers until all have come here."""
        self.history.append(_MEETING)
        while self._ahead and (expected := self._ahead.popleft()) != _MEETING:
            self._serve(expected)
        while True:
            lowest, highest = self._lockstep.extremes(what, _MEETING, code_of(what), code_of(self.history))
            if highest[0] == _MEETING:
                break
            self._serve(highest[0])
        if lowest[1] != highest[1]:
            self._lockstep.group.before_exchange = None
            self._lockstep.group.report_mismatch(what)
        self.is_uniform = lowest[2] == highest[2]


class Lockstep:
    def __init__(self, group: Group, device_group: "dist.ProcessGroup", device: torch.device) -> None:
        self.group, self.device_group, self.device = group, device_group, device
        self.schedule: Schedule | None = None
        """That of the step which is running, if all ranks are known to run it."""

    @contextmanager
    def step(
        self, expected: Sequence[int] = (), serve: Callable[[int], None] = lambda block: None
    ) -> Iterator[Schedule]:
        """Surrounds a step that every rank runs. The ranks meet at its end, and before each host exchange in it."""
        outer = self.schedule, self.group.before_exchange
        self.schedule = schedule = Schedule(self, expected, serve)
        self.group.before_exchange = schedule.meet
        try:
            yield schedule
            schedule.meet("the end of the step")
        finally:
            self.schedule, self.group.before_exchange = outer

    def extremes(self, what: str, *numbers: int) -> tuple[list[int], list[int]]:
        """The lowest and the highest of each number over the ranks."""
        return self._extremes(what, torch.tensor(numbers, dtype=torch.int32, device=self.device))

    def extremes_on_device(self, what: str, first: Tensor, second: Tensor) -> tuple[list[int], list[int]]:
        """The same for two integers that are on the device, modulo `LIMIT`."""
        numbers = [(number.to(torch.int32) % LIMIT) for number in (first, second, second)]
        return self._extremes(what, torch.stack(numbers))

    def require_same(self, what: str, names: list[str], advice: str) -> None:
        """Stop all ranks unless each has the same list, naming an entry that differs."""
        lowest, highest = self.extremes(what, code_of(names), 0, 0)
        if lowest != highest:
            raise self.difference(what, names, advice)

    def difference(self, what: str, names: list[str], advice: str) -> Exception:
        """The error for lists that all ranks know to differ."""
        first = self.group.broadcast(what, names)
        lists = self.group.gather(what, None if names == first else names)
        rank, other = next((rank, own) for rank, own in enumerate(lists) if own is not None)
        common = next(place for place in range(len(first) + 1) if first[: place + 1] != other[: place + 1])
        ours, theirs = (own[common] if common < len(own) else "nothing more" for own in (first, other))
        message = f"The ranks differ in {what}: where rank 0 has {ours}, rank {rank} has {theirs}. {advice}"
        return on_all_ranks(RankMismatchError(message))

    def _extremes(self, what: str, numbers: Tensor) -> tuple[list[int], list[int]]:
        message = torch.stack([-numbers, numbers])
        with self.group.waiting(what):
            dist.all_reduce(message, dist.ReduceOp.MAX, self.device_group)
            negated, highest = message.tolist()
        return [-number for number in negated], highest


def code_of(value: object) -> int:
    return zlib.crc32(repr(value).encode()) % LIMIT
