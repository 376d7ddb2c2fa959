"""What each simulated card is, and the state of the one that this process has."""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NoReturn

import torch

from accel.simulation.blame import blamed_line

GIB = 2**30


@dataclass(frozen=True)
class Kind:
    name: str
    device_type: str
    """torch keeps "cuda", "xpu" and "mps" for the real devices."""
    product: str
    memory: int
    backend: str | None
    lacks: tuple[torch.dtype, ...] = ()
    dtype_error: type[Exception] = RuntimeError
    narrows_float64: bool = False
    """The Gaudi bridge accepts float64 tensors, and holds their values in float32."""
    is_plugin: bool = False
    """torch edits parameters in place only for its own devices. On a plug-in's, `Module.to` unties weights."""
    waits_for_uploads: bool = False
    """Whether a copy from the host without `non_blocking` is known to wait for the work before it."""


_COMPLEX = (torch.complex32, torch.complex64, torch.complex128)
_NOT_ON_MPS = (torch.float64, torch.complex128, torch.float8_e4m3fn, torch.float8_e5m2)
KINDS = {
    "cuda": Kind("cuda", "simcuda", "Simulated NVIDIA A100", 80 * GIB, "nccl", waits_for_uploads=True),
    "xpu": Kind("xpu", "simxpu", "Simulated Intel Data Center GPU Max 1100", 48 * GIB, "xccl", waits_for_uploads=True),
    "mps": Kind("mps", "simmps", "Simulated Apple GPU", 16 * GIB, None, _NOT_ON_MPS, TypeError),
    "hpu": Kind("hpu", "hpu", "Simulated GAUDI2", 96 * GIB, "hccl", _COMPLEX, narrows_float64=True),
}


@dataclass
class Memory:
    used: int = 0
    peak: int = 0
    """Since the user last reset it."""
    largest: int = 0
    allocations: int = 0
    frees: int = 0
    allowed_fraction: float = 1.0


@dataclass
class Tally:
    """What the next report tells. The counters are keyed by a description and the line to blame."""

    peak: int = 0
    steps: Counter[int] = field(default_factory=Counter)
    """How many optimizer steps had each number of syncs."""
    syncs_this_step: int = 0
    syncs: Counter[tuple[str, str]] = field(default_factory=Counter)
    cautions: Counter[tuple[str, str]] = field(default_factory=Counter)


class Card:
    """A process computes on one card, whichever index it selects, and its tensors say index 0."""

    kind: Kind
    count: int
    device: torch.device

    def __init__(self) -> None:
        self.selected: int | None = None
        """The index given to `set_device`."""
        self.addressed = 0
        """The last index other than 0 that a tensor was asked for on."""
        self.rank = 0
        self.owner: int | None = None
        """The process that initialised the card."""
        self.memory = Memory()
        self.tally = Tally()
        self.generator = torch.Generator()
        self.generator.seed()
        self.capture: list[Callable[[], None]] | None = None
        """The kernels of the graph that is being captured."""
        self.before_capture: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        self.on_sync: Callable[[str], None] | None = None
        self.unmarked: str | None = None
        """The backward pass or optimizer step that no `mark_step` has followed yet."""

    def acquire(self) -> None:
        if self.in_bad_fork():
            fail(
                RuntimeError,
                f"Cannot re-initialize {self.kind.name.upper()} in a forked subprocess. Keep device work out of"
                " loader workers, and start other processes with the 'spawn' method",
            )
        self.owner = os.getpid()

    def in_bad_fork(self) -> bool:
        return self.owner not in (None, os.getpid())

    def check_index(self, index: int) -> None:
        if not 0 <= index < self.count:
            fail(RuntimeError, f"Invalid device ordinal {index}: this is {self.kind.name}:{self.count}, simulated")

    def wait(self, cause: str) -> None:
        """Note that the host would now stand still until the device has caught up."""
        if self.capture is not None:
            fail(RuntimeError, f"{cause} waits for the device, which is not permitted when a stream is capturing")
        self.tally.syncs[cause, blamed_line()] += 1
        self.tally.syncs_this_step += 1
        if self.on_sync:
            self.on_sync(cause)

    def caution(self, message: str) -> None:
        """Note something that the hardware lets pass, at a cost."""
        self.tally.cautions[message, blamed_line()] += 1


def fail(error: type[Exception], message: str) -> NoReturn:
    raise error(f"{message} (at {blamed_line()})")


card = Card()
