"""Exchanges between the hosts, over gloo, so that none of them waits for a device."""

import pickle
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist

from accel.distributed.communicator import Communicator
from accel.distributed.diagnosis import users_line
from accel.distributed.supervisor import Membership
from accel.distributed.topology import Topology
from accel.errors import RankMismatchError, on_all_ranks

T = TypeVar("T")

IDLE = "the end of its batches"
"""The exchange in which a rank waits once it has run out of batches. It answers the user's collectives from there."""
_ANSWERED_WHEN_IDLE = ("barrier", "broadcast", "reduce", "all_gather", "all_cat")
_VALUES, _DEFERRED = 16, 4


class Group(Communicator):
    """Each exchange opens with one all-reduce of a fixed size, which shows whether all ranks make that exchange."""

    def __init__(self, topology: Topology, membership: Membership, process_group: "dist.ProcessGroup") -> None:
        super().__init__(topology)
        self.process_group = process_group
        self.before_exchange: Callable[[str], None] | None = None
        """Called with each exchange's name, so that collectives which other ranks wait for on the device come first."""
        self._membership = membership
        self._deferred: list[float] | None = None

    @contextmanager
    def waiting(self, what: str) -> Iterator[None]:
        self._membership.waiting = what
        try:
            yield
        finally:
            self._membership.waiting = None

    def sum(self, what: str, *values: float) -> list[float]:
        return self._meet(what, values)[1]

    def sum_with_next(self, what: str, *values: float) -> Callable[[], list[float]]:
        self._deferred = deferred = _padded(values, _DEFERRED)

        def result() -> list[float]:
            if self._deferred is deferred:
                self.sum(what)
            return deferred[: len(values)]

        return result

    def gather(self, what: str, obj: T) -> list[T]:
        return self.gather_named(what, obj)[1]

    def gather_named(self, what: str, obj: Any) -> tuple[str, list[Any]]:
        """`gather`, with the name of the exchange, which an idle rank learns from the others."""
        what, (senders,) = self._meet(what, [obj is not None])
        objects: list[Any] = [None] * self.topology.world_size
        if senders:
            with self.waiting(what):
                dist.all_gather_object(objects, obj, self.process_group)
        objects[self.topology.rank] = obj
        return what, objects

    def gather_to_rank_zero(self, what: str, obj: T) -> list[T]:
        payload = pickle.dumps(obj) if self.topology.rank else b""
        sizes = self.gather(what, len(payload))
        objects = [obj]
        with self.waiting(what):
            if self.topology.rank:
                dist.send(_as_tensor(bytearray(payload)), 0, self.process_group)
                return []
            for rank, size in enumerate(sizes[1:], 1):  # One at a time, since torch's gather pads all to the longest.
                dist.recv(_as_tensor(received := bytearray(size)), rank, self.process_group)
                objects.append(pickle.loads(received))
        return objects

    def broadcast(self, what: str, obj: T, source: int = 0) -> T:
        sends = self.topology.rank == source
        payload = bytearray(pickle.dumps(obj)) if sends and obj is not None else bytearray()
        if not (size := int(self.sum(what, len(payload))[0])):
            return None  # type: ignore[return-value]
        payload = payload or bytearray(size)
        with self.waiting(what):
            dist.broadcast(_as_tensor(payload), source, self.process_group)
        return obj if sends else pickle.loads(payload)

    def agree(self, what: str, checksum: int) -> bool:
        halves = divmod(checksum, 2**16)  # Small enough for float64 to sum their squares exactly.
        ranks, *sums = map(int, self.sum(what, 1, *halves, *(half**2 for half in halves)))
        return all(ranks * squares == total**2 for total, squares in zip(sums[:2], sums[2:], strict=True))

    def together(self, what: str, work: Callable[[], T]) -> T:
        own: Exception | None = None
        try:
            result = work()
        except Exception as error:
            own = error
        if first := next(filter(None, self.gather(what, own and _sendable(own))), None):
            raise on_all_ranks(own or first)
        return result

    def report_mismatch(self, what: str) -> NoReturn:
        """Raise, naming where each rank is. All ranks call it, once they know that they are in different places."""
        places = self.gather("the report of a mismatch", f"{what}, at {users_line()}")
        lines = [f"  rank {rank}: {place}" for rank, place in enumerate(places)]
        advice = "Every rank must make the same collective calls, backward passes and optimizer steps, in one order."
        if any(place.startswith("the start of an epoch,") for place in places):
            advice += " All ranks read a loader that accel deals. For one rank alone, iterate your own DataLoader."
        raise on_all_ranks(RankMismatchError("\n".join(["The ranks are out of step:", *lines, advice])))

    def _meet(self, what: str, values: Sequence[float]) -> tuple[str, list[float]]:
        """The all-reduce that opens an exchange. Returns the exchange's name and the sums of `values`."""
        if self.before_exchange:
            self.before_exchange(what)
        code = _code(what)
        deferred, self._deferred = self._deferred, None
        header = [code == 0, code > 0, code, code**2]
        numbers = [*header, *_padded(values, _VALUES), *_padded(deferred or (), _DEFERRED)]
        message = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        with self.waiting(what):
            self.process_group.allreduce([message]).wait()
        idle, active, codes, squares, *sums = message.tolist()
        if deferred:
            deferred[:] = sums[_VALUES:]
        return self._common_name(what, int(idle), int(active), int(codes), int(squares)), sums[: len(values)]

    def _common_name(self, what: str, idle: int, active: int, codes: int, squares: int) -> str:
        if active * squares == codes**2:  # Zero variance: all ranks that are not idle sent the same code.
            if not (idle and active):
                return what
            for name in _ANSWERED_WHEN_IDLE:
                if _code(name) * active == codes:
                    return name
        self.report_mismatch(what)


def _code(what: str) -> int:
    """Small enough that float64 sums the squares of 32,768 ranks exactly."""
    return 0 if what == IDLE else 1 + zlib.crc32(what.encode()) % 2**19


def _padded(values: Sequence[float], length: int) -> list[float]:
    assert len(values) <= length
    return [*values, *[0.0] * (length - len(values))]


def _as_tensor(data: bytearray) -> torch.Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)


def _sendable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
