"""What an export gives back: a report, or an error."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

from accel.operators.report import counted, short_location


class ExportError(RuntimeError):
    """The toolchain could not make a working file. Nothing was written."""


@dataclass(frozen=True)
class Placement:
    """One operator of the exported graph."""

    op: str
    """The operator's name."""
    module: str
    """The module that called it; empty for the model itself."""
    location: str
    """The file and line of that call, where they are known."""
    reason: str | None
    """Why it stays on the CPU; None where it is delegated."""

    def __str__(self) -> str:
        module = f" in {self.module}" if self.module else ""
        return f"{self.op}{module}" + (f" at {short_location(self.location)}" if self.location else "")


@dataclass(frozen=True)
class ExportReport:
    """What `to_vgf` wrote, and how well it agrees with the model. Print it for a summary."""

    path: str
    """The file."""
    quantize: str | None
    """The quantization, or None for floating point."""
    inputs: list[str]
    """The dtype and shape of each input. They are fixed in the file."""
    delegated: list[Placement]
    """The operators that the VGF backend runs."""
    on_cpu: list[Placement]
    """The operators that stay on the CPU."""
    calibration_batches: int
    """The inputs from which the quantization took its ranges."""
    ran: bool
    """Whether the file was run and compared with the model."""
    not_run_reason: str | None = None
    """Why not, if it was not."""
    max_difference: float | None = None
    """The largest absolute difference between the file's outputs and the PyTorch model's, on the example."""
    max_output: float | None = None
    """The largest absolute output of the PyTorch model, as a scale for `max_difference`."""

    def as_dict(self) -> dict[str, Any]:
        """The report as values that JSON can hold."""
        values = asdict(self)
        if not math.isfinite(self.max_difference or 0):
            values["max_difference"] = None  # JSON has no NaN.
        return values

    def __str__(self) -> str:
        mode = "floating point"
        if self.quantize:
            batches = "1 batch" if self.calibration_batches == 1 else f"{self.calibration_batches} batches"
            mode = f"{self.quantize}, calibrated on {batches}"
        tally = Counter(placement.op for placement in self.delegated)
        lines = [
            f"wrote {self.path} ({mode}) for inputs {', '.join(self.inputs)}",
            f"delegated {counted(len(self.delegated), 'operator')}: "
            + ", ".join(op if count == 1 else f"{op} x{count}" for op, count in tally.items()),
            f"on the CPU: {counted(len(self.on_cpu), 'operator') if self.on_cpu else 'none'}",
            *reason_lines(self.on_cpu),
        ]
        if self.ran:
            lines.append(
                f"ran on the Vulkan driver: at most {self.max_difference:.3g} from PyTorch, "
                f"whose outputs reach {self.max_output:.3g}"
            )
        else:
            lines.append(f"The file was not run: {self.not_run_reason}")
        return "\n".join(lines)


def reason_lines(placements: Iterable[Placement]) -> list[str]:
    """One line for each operator, with its first place and the reason there."""
    groups: dict[str, list[Placement]] = {}
    for placement in placements:
        groups.setdefault(placement.op, []).append(placement)
    return [
        f"  {first}{f' and {len(others)} more' if others else ''}: {first.reason}" for first, *others in groups.values()
    ]
