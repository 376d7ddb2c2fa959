"""What `verify` asks of one run, what the run hands back, and the report made from those."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

from torch import Tensor


@dataclass(frozen=True)
class Job:
    """One short run. It holds plain values only, so that it can be sent to another process."""

    title: str
    ranks: int | None = None
    """None for two if the program asks for several devices, and else one."""
    cuts_epochs: bool = True
    save_after: tuple[int, int] | None = None
    """An epoch and a batch's index."""
    resumes: bool = False
    batches: Literal["whole", "halves"] | None = None
    """Train at fixed weights on the stored batches, in place of the program's own run."""
    step_seed: int = 0


class Event(NamedTuple):
    """Checksums of one kind of thing, by name, at one point of a run."""

    step: int
    epoch: int
    batch: int
    kind: str
    values: dict[str, Any]

    @property
    def where(self) -> str:
        return f"step {self.step} (epoch {self.epoch}, batch {self.batch})"


class Attribute(NamedTuple):
    owner: str
    """One of "module", "callback", "data", "optimizer" and "shared", which is for class-level and global state."""
    value: str
    is_generator: bool = False


@dataclass
class Record:
    error: str | None = None
    is_misconfigured: bool = False
    notes: list[str] = field(default_factory=list)
    ranks: int = 1
    is_manual: bool = False

    # From the program's own run.
    events: list[Event] = field(default_factory=list)
    attributes: dict[tuple[int, int], dict[str, Attribute]] = field(default_factory=dict)
    """At the start of each batch."""
    steps: list[tuple[int, int, bool]] = field(default_factory=list)
    """For each batch that ended with an optimizer step: its epoch, its index, and whether it was the epoch's last."""
    saved_at: int | None = None
    """The number of events before the checkpoint."""
    may_have_one_epoch: bool = False
    ranks_read_alike: bool = False

    # From a run at fixed weights.
    gradients: dict[int, dict[str, Tensor]] = field(default_factory=dict)
    first_half: dict[int, dict[str, Tensor]] = field(default_factory=dict)
    losses: list[float] = field(default_factory=list)
    activations: dict[str, Tensor] = field(default_factory=dict)
    adaptations: set[str] = field(default_factory=set)
    epsilon: float = 0.0
    """Of the coarsest dtype that the step computed in."""
    is_sliced: bool = False
    is_padded: bool = False
    returns_weight: bool = False
    draws_privately: bool = False


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["pass", "fail", "skip"]
    detail: str
    step: int | None = None
    tensor: str | None = None
    cause: str | None = None
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        status = "FAIL" if self.status == "fail" else self.status
        lines = [self.detail, *([f"Likely cause: {self.cause}"] if self.cause else []), *self.notes]
        return f"{status}  {self.name:<12}" + "\n".join(lines).replace("\n", "\n" + " " * 18)


@dataclass(frozen=True)
class Report:
    checks: tuple[Check, ...]
    notes: tuple[str, ...]

    @property
    def ok(self) -> bool:
        """Whether no check failed."""
        return all(check.status != "fail" for check in self.checks)

    def __bool__(self) -> bool:
        return self.ok

    def __getitem__(self, name: str) -> Check:
        return {check.name: check for check in self.checks}[name]

    def __repr__(self) -> str:
        return "\n".join([*map(str, self.checks), *(f"Note: {note}" for note in self.notes)])

    def as_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, "checks": [asdict(check) for check in self.checks], "notes": list(self.notes)}
