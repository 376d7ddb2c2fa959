"""What a check found, as data and as a screen of text."""

import os
from dataclasses import asdict, dataclass
from typing import Any

from accel.notices import Change
from accel.operators.tables import VENDORS

_PROBLEMS_ON_A_SCREEN = 8
_CAVEATS = {
    "hpu": "This is the table's word, not a run on a card: what it leaves out may still work.",
    "vgf": "The table lists only what Arm tests. `accel export` gives the toolchain's verdict.",
}


@dataclass(frozen=True)
class Finding:
    """The calls of one operator in one dtype, from one line of one module."""

    op: str
    dtype: str
    verdict: str
    """"supported", "dtype" (listed, but not for this dtype) or "unlisted"."""
    module: str
    """The path in `named_modules`; empty for the model itself."""
    location: str
    """"file:line" of the nearest caller outside torch and accel."""
    count: int
    remedy: str | None
    call: str
    """The full name of what was called, such as "torch.Tensor.sum"."""
    row: str | None
    """The `api` of the row that gave the verdict."""


@dataclass(frozen=True)
class Report:
    target: str
    findings: list[Finding]
    """Problems first, each group in the order of the calls."""
    precision: str | None = None
    quantize: str | None = None
    changes: tuple[Change, ...] = ()

    @property
    def problems(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.verdict != "supported"]

    @property
    def ok(self) -> bool:
        return not self.problems

    def as_dict(self) -> dict[str, Any]:
        return {**asdict(self), "changes": [asdict(change) for change in self.changes], "ok": self.ok}

    def __str__(self) -> str:
        groups: dict[tuple[str, str], list[Finding]] = {}
        for finding in self.problems:
            groups.setdefault((finding.call, finding.dtype), []).append(finding)
        setting = f" at {self.quantize or self.precision}" if self.quantize or self.precision else ""
        headline = counted(len(groups), "problem") if groups else "no problems"
        lines = [f"{VENDORS[self.target]} operator table{setting}: {headline}", *map(str, self.changes)]
        for group in list(groups.values())[:_PROBLEMS_ON_A_SCREEN]:
            lines += _problem_lines(group)
        if len(groups) > _PROBLEMS_ON_A_SCREEN:
            lines.append(f"... and {len(groups) - _PROBLEMS_ON_A_SCREEN} more; the JSON report has them all.")
        supported = [finding for finding in self.findings if finding.verdict == "supported"]
        operators = counted(len({finding.op for finding in supported}), "operator")
        lines.append(f"supported {operators}, {counted(sum(finding.count for finding in supported), 'call')}")
        return "\n".join([*lines, _CAVEATS[self.target]])


def _problem_lines(group: list[Finding]) -> list[str]:
    first = group[0]
    name = first.call.replace("torch.nn.functional", "F").replace("torch.Tensor", "Tensor")
    claim = f"is not listed for {first.dtype}" if first.verdict == "dtype" else f"({first.dtype}) has no row"
    remedy = f": {first.remedy}" if first.remedy else ""
    calls = counted(sum(finding.count for finding in group), "call")
    elsewhere = f" and {counted(len(group) - 1, 'other place')}" if len(group) > 1 else ""
    module = f" in {first.module}" if first.module else ""
    return [
        f"{first.verdict:<9} {name} {claim}{remedy}",
        f"{'':<9} {calls}{module} at {short_location(first.location)}{elsewhere}",
    ]


def short_location(location: str) -> str:
    for root in (f"site-packages{os.sep}", os.getcwd() + os.sep):
        if root in location:
            return location.rpartition(root)[2]
    return location


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
