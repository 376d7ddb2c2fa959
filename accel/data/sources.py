"""One rank's view of a loader, a round at a time. In a round, each rank gets one batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sized
from functools import partial
from typing import Any, NamedTuple, Protocol

from accel.distributed.communicator import Communicator
from accel.distributed.signals import shield_worker
from accel.internals import stop_workers


class Parallelism(Protocol):
    """What the data needs to know of a strategy."""

    @property
    def communicator(self) -> Communicator: ...

    @property
    def batches_per_step(self) -> int: ...

    def merge_batches(self, batches: list[Any]) -> Any: ...


class Round(NamedTuple):
    batch: Any
    samples: int | None
    """The batch sampler's count, where there is a batch sampler."""
    present: bool
    """Whether this rank has a batch."""
    span: int
    """How far the round moves the position: where batches are dealt, the number of ranks that have one."""
    last: bool
    indices: Any = None
    """The samples' places in the dataset, where those are known."""


class Source(ABC):
    dealt = False
    """Whether all ranks run through one sequence of batches, taking turns. Else each has a sequence of its own."""
    batch_size: int | None = None
    knows_length = False
    """Whether `length` is certain. A user's `__len__` may be an estimate."""
    limit_name = ""
    """The Trainer's argument that limits it. Empty in a loop of one's own."""
    pads = False
    """Whether a rank that has no batch needs one to run the step on."""
    lookahead = 1
    """How many rounds to read ahead."""
    rounds_ahead = 0
    """How many rounds are known to follow the one given last. It is less than `lookahead` only near the end."""
    window: int | None = None
    """The batches in an optimizer step, where that is fixed."""
    _full_round = 1
    """An epoch is cut to a multiple of this many batches."""

    def fix_window(self, window: int, drop_last: bool) -> bool:
        """End a round wherever a step ends. Returns whether the stream must drop a short last step itself."""
        self.window, self._full_round = window, 1
        return drop_last

    @abstractmethod
    def length(self) -> int | None:
        """The number of positions in an epoch, if known."""

    @abstractmethod
    def begin(self, epoch: int) -> None:
        """Settle a new epoch's order. All ranks call this together."""

    @abstractmethod
    def rounds(self, position: int, limit: int | None) -> Generator[Round, None, None]:
        """At most `limit` rounds, from `position` on."""

    def spare(self) -> Round | None:
        """Once the rounds have run out, one of the epoch's batches to pad with. A resumed run gets the same one."""
        return None

    @abstractmethod
    def state(self) -> dict[str, Any]: ...

    @abstractmethod
    def restore(self, state: dict[str, Any], epoch: int, position: int | None) -> None:
        """Return to a saved state: at `position` in `epoch`, or with None, ready for the next `begin`."""

    def close(self) -> None:
        """Stop the workers that outlive an epoch."""


def length_of(thing: Any) -> int | None:
    try:
        return len(thing) if isinstance(thing, Sized) else None
    except (TypeError, NotImplementedError):  # A DataLoader always has `__len__`, and fails inside it.
        return None


def altered(loader: Any, **attributes: Any) -> Any:
    """A twin of a DataLoader with the same class and dataset. The user's own is left as it is."""
    twin = object.__new__(type(loader))
    vars(twin).update(vars(loader), **attributes)
    stop_workers(twin)
    vars(twin)["worker_init_fn"] = partial(_start_worker, loader.worker_init_fn)
    return twin


def _start_worker(users: Callable[[int], None] | None, worker: int) -> None:
    shield_worker()
    if users is not None:
        users(worker)
