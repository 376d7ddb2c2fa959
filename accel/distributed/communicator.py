"""What the ranks exchange on the host. This base class gives the answers for one process."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from accel.distributed.topology import Topology

T = TypeVar("T")


class Communicator:
    """All ranks make the same calls. `what` names an exchange, and ranks that are in different ones all raise."""

    def __init__(self, topology: Topology | None = None) -> None:
        self.topology = topology or Topology()

    def sum(self, what: str, *values: float) -> list[float]:
        """The sums of a few numbers over the ranks. It is one message of a fixed size, so a step can afford it."""
        return list(values)

    def sum_with_next(self, what: str, *values: float) -> Callable[[], list[float]]:
        """Send numbers along with the next exchange. The result makes one of its own only if there has been none."""
        return lambda: list(values)

    def any(self, what: str, flag: bool) -> bool:
        return self.sum(what, flag)[0] > 0

    def gather(self, what: str, obj: T) -> list[T]:
        """Every rank's object, on every rank."""
        return [obj]

    def gather_replicas(self, what: str, obj: T) -> list[T]:
        """Each replica's object, on every rank. The ranks of a replica have the same, which must count once."""
        return self.topology.one_per_replica(self.gather(what, obj))

    def gather_to_rank_zero(self, what: str, obj: T) -> list[T]:
        """Every rank's object on rank 0, and an empty list on the others."""
        return [obj]

    def broadcast(self, what: str, obj: T, source: int = 0) -> T:
        return obj

    def all_equal(self, what: str, obj: Any) -> bool:
        return not self.any(what, obj != self.broadcast(what, obj))

    def agree(self, what: str, checksum: int) -> bool:
        """Whether a 32-bit number is the same on all ranks. It is one `sum`."""
        return True

    def together(self, what: str, work: Callable[[], T]) -> T:
        """Do `work` on each rank. If it fails on any, raise on all."""
        return work()

    def on_rank_zero(self, what: str, work: Callable[[], T]) -> T:
        """Do `work` on rank 0, and give its result or its error to all."""
        result: Any = self.together(what, work if self.topology.rank == 0 else lambda: None)
        return self.broadcast(what, result)

    def waiting(self, what: str) -> AbstractContextManager[None]:
        """Marks a wait for the other ranks, so that the report of a stall can name it."""
        return nullcontext()
