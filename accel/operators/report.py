"""What a check found, as data and as a screen of text."""

import os
import re
from dataclasses import asdict, dataclass
from typing import Any

from accel.notices import Change
from accel.operators.calls import CASTS, CONSTANTS
from accel.operators.tables import VENDORS

_PROBLEMS_ON_A_SCREEN = 8
_NAMES_FOR_A_LIBRARY = 3
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]([^/\\.]+)")
# These only rearrange, copy or read back values, and are the least likely to fail on the device.
_LAYOUT = {
    *("view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "expand_as", "permute"),
    *("transpose", "t", "T", "mT", "contiguous", "narrow", "split", "chunk", "unbind", "__getitem__", "__setitem__"),
    *("item", "is_nonzero", "clone", *CASTS, *CONSTANTS),
}
_CAVEATS = {
    "hpu": "This is the table's word, not a run on a card: what it leaves out may still work.",
    "vgf": "The table lists only what Arm tests. `accel export` gives the toolchain's verdict.",
}


@dataclass(frozen=True)
class Finding:
    """The calls of one operator in one dtype, from one line of one module."""

    op: str
    """The operator's short name, such as "sum"."""
    dtype: str
    """The dtype's name, such as "fp32"."""
    verdict: str
    """"supported", "dtype" (listed, but not for this dtype) or "unlisted"."""
    module: str
    """The path in `named_modules`; empty for the model itself."""
    location: str
    """"file:line" of the nearest caller outside torch and accel."""
    count: int
    """The number of calls."""
    remedy: str | None
    """What to try instead, where that is known."""
    call: str
    """The full name of what was called, such as "torch.Tensor.sum"."""
    row: str | None
    """The `api` of the row that gave the verdict."""

    @property
    def library(self) -> str | None:
        """The installed package that made the call; None for the user's own code."""
        match = _INSTALLED.match(self.location)
        return match[1] if match and match[1] != "accel" else None


def urgency(finding: Finding) -> tuple[bool, ...]:
    """Sorts problems first, and of those the user's own, with arithmetic on real numbers before masks and views."""
    if finding.verdict == "supported":
        return (True,)
    return False, finding.library is not None, _is_minor(finding)


def _is_minor(finding: Finding) -> bool:
    return finding.op in _LAYOUT or finding.dtype in ("bool", "int64", "int32", "uint8")


@dataclass(frozen=True)
class Report:
    """What `check` found. Print it for a summary."""

    target: str
    """"hpu" or "vgf"."""
    findings: list[Finding]
    """Problems first: the user's own, then those inside libraries."""
    precision: str | None = None
    """The precision that the model ran in, for "hpu"."""
    quantize: str | None = None
    """The quantization that it was judged for, if any."""
    changes: tuple[Change, ...] = ()
    """What accel substituted for the request, each with its reason."""

    @property
    def problems(self) -> list[Finding]:
        """The findings whose verdict is not "supported"."""
        return [finding for finding in self.findings if finding.verdict != "supported"]

    @property
    def ok(self) -> bool:
        """Whether there are no problems."""
        return not self.problems

    def as_dict(self) -> dict[str, Any]:
        """The report as values that JSON can hold."""
        findings = [{**asdict(finding), "library": finding.library} for finding in self.findings]
        changes = [asdict(change) for change in self.changes]
        return {**asdict(self), "findings": findings, "changes": changes, "ok": self.ok}

    def __str__(self) -> str:
        by_library: dict[str | None, dict[tuple[str, str], list[Finding]]] = {}
        for finding in self.problems:
            by_library.setdefault(finding.library, {}).setdefault((finding.call, finding.dtype), []).append(finding)
        groups = by_library.pop(None, {})
        setting = f" at {self.quantize or self.precision}" if self.quantize or self.precision else ""
        headline = counted(len(groups), "problem") if groups else "no problems"
        if by_library:
            headline += f" in your code, {sum(map(len, by_library.values()))} inside libraries"
        lines = [f"{VENDORS[self.target]} operator table{setting}: {headline}", *map(str, self.changes)]
        for group in list(groups.values())[:_PROBLEMS_ON_A_SCREEN]:
            lines += _problem_lines(group)
        if len(groups) > _PROBLEMS_ON_A_SCREEN:
            lines.append(f"... and {len(groups) - _PROBLEMS_ON_A_SCREEN} more; the JSON report has them all.")
        lines += [_library_line(name, [group[0] for group in inside.values()]) for name, inside in by_library.items()]
        supported = [finding for finding in self.findings if finding.verdict == "supported"]
        operators = counted(len({finding.op for finding in supported}), "operator")
        lines.append(f"supported {operators}, {counted(sum(finding.count for finding in supported), 'call')}")
        return "\n".join([*lines, _CAVEATS[self.target]])


def _short_name(finding: Finding) -> str:
    return finding.call.replace("torch.nn.functional", "F").replace("torch.Tensor", "Tensor")


def _library_line(library: str | None, problems: list[Finding]) -> str:
    major = [f"{_short_name(one)} ({one.dtype})" for one in problems if not _is_minor(one)]
    parts = major[:_NAMES_FOR_A_LIBRARY]
    if len(major) > len(parts):
        parts.append(f"{len(major) - len(parts)} more")
    if len(problems) > len(major):
        parts.append(f"{len(problems) - len(major)} on views, masks or indices")
    return f"{'library':<9} {library}: {', '.join(parts)}"


def _problem_lines(group: list[Finding]) -> list[str]:
    first = group[0]
    name = _short_name(first)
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
