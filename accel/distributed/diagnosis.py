"""Where a rank stands, and what the ranks' reports say about the cause of a failure."""

import os
import signal
import sysconfig
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

import accel

_TORCH = os.path.dirname(torch.__file__) + os.sep
_TORCH_DISTRIBUTED = os.path.join(_TORCH, "distributed", "")
_PACKAGE = os.path.dirname(accel.__file__)
_ACCEL = (_PACKAGE + os.sep, os.path.realpath(os.path.join(_PACKAGE, "strategies")) + os.sep)
_DEMOS = os.path.join(_PACKAGE, "demos", "")
_PACKAGES = (sysconfig.get_path("purelib") + os.sep, sysconfig.get_path("platlib") + os.sep, _TORCH)
_LIBRARIES = (*_PACKAGES, sysconfig.get_path("stdlib") + os.sep, "<frozen")
_FSDP = os.path.join(_TORCH_DISTRIBUTED, "fsdp", "")


@dataclass
class Report:
    """One rank's account of itself."""

    where: str = ""
    exchange: str | None = None
    """Which of accel's exchanges it waits in."""
    in_collective: bool = False
    """Whether it is in a call of torch.distributed."""
    error: str | None = None
    """The traceback of an exception of its own, as opposed to one that another rank's absence caused."""
    lost_contact: str | None = None
    """The message of an exception of that other kind."""
    exchanges: int = 0
    """How many of accel's exchanges it has begun."""

    @property
    def waits(self) -> bool:
        return self.in_collective or self.exchange is not None


def report_stack(stack: traceback.StackSummary, exchange: str | None) -> Report:
    return Report(_where(stack), exchange, bool(stack) and stack[-1].filename.startswith(_TORCH_DISTRIBUTED))


def report_error(error: BaseException, last_exchange: str | None) -> Report:
    stack = traceback.extract_tb(error.__traceback__)
    if not is_lost_contact(error):
        return Report(_where(stack), error="".join(traceback.format_exception(error)).rstrip())
    callers = [frame.filename for frame in stack if not frame.filename.startswith(_TORCH)]
    is_ours = callers and callers[-1].startswith(_ACCEL) and not any(f.filename.startswith(_FSDP) for f in stack[-4:])
    exchange = last_exchange if is_ours else None
    return Report(_where(stack), exchange, in_collective=True, lost_contact=str(error).partition("\n")[0])


def is_lost_contact(error: object) -> bool:
    # gloo raises plain RuntimeErrors, which carry the path of its source file.
    marks = ("gloo/transport", "gloo\\transport", "Operation timed out!", "Application timeout caused pair closure")
    return isinstance(error, torch.distributed.DistError) or (
        isinstance(error, RuntimeError) and any(mark in str(error) for mark in marks)
    )


def _where(stack: traceback.StackSummary) -> str:
    """The innermost line of the user's own code, then the call it is in when that is a library's."""
    own, inside = "an unknown line", ""
    for frame in stack:
        file, line = frame.filename, f"{frame.filename}:{frame.lineno} in {frame.name}"
        if file.startswith(_DEMOS) or not file.startswith((*_ACCEL, *_LIBRARIES)):
            own, inside = line, ""
        elif file.startswith((*_ACCEL, _TORCH_DISTRIBUTED)):
            inside = ""
        elif file.startswith(_PACKAGES):
            inside = f", inside {line}"
    return own + inside


def users_line() -> str:
    """The innermost line of the stack that is neither accel's nor torch's."""
    frames = [frame for frame in traceback.extract_stack() if not frame.filename.startswith((*_ACCEL, _TORCH))]
    frames = [frame for frame in frames if not frame.filename.endswith("contextlib.py")]
    return f"{frames[-1].filename}:{frames[-1].lineno} in {frames[-1].name}" if frames else "the Trainer"


def explain(reports: dict[int, Report], left: dict[int, str], ranks: Sequence[int]) -> str:
    """The one message for a failed run. `reports` is in order of arrival; `left` says how each absent rank ended."""
    for rank, report in reports.items():
        if report.error:
            return f"Rank {rank} raised an exception, so all ranks stop.\n{report.error}"
    ahead = _ahead(reports, has_silent=any(rank not in reports and rank not in left for rank in ranks))
    states: dict[str, list[int]] = {}
    for rank in ranks:
        state = left.get(rank) or _state(reports.get(rank))
        states.setdefault(state + ", perhaps waiting for its device" * (rank in ahead), []).append(rank)
    lines = [f"  {name_ranks(group)}: {state}" for state, group in states.items()]
    absent = [rank for rank in ranks if rank not in reports or not (reports[rank].waits or rank in ahead)]
    apart = sorted(rank for rank, report in reports.items() if report.in_collective and not report.exchange)
    if left:
        headline = f"{name_ranks(left)} left while the others still needed it"
    elif absent:
        headline = f"{name_ranks(absent)} did not come to where the others wait within the strategy's timeout"
    elif 0 < len(apart) < len(ranks):
        headline = f"{name_ranks(apart)} called a collective that the others did not, and the strategy's timeout passed"
    else:
        headline = "every rank waits, but their exchange did not finish"
        lines += [f"  {report.lost_contact}" for report in reports.values() if report.lost_contact][:1]
    advice = "Every rank must make the same collective, backward and optimizer calls, in the same order."
    if absent and not left:
        advice += " If the rank is only slow, raise the timeout: DDPStrategy(timeout=timedelta(hours=2))."
    return "\n".join([f"All ranks stop: {headline}.", *lines, advice])


def _ahead(reports: dict[int, Report], has_silent: bool) -> set[int]:
    """The ranks that stand outside any exchange, yet hold nobody up.

    A device's collective returns before it has run, so a rank that waits for others is seen in its next read of the
    device, such as `.item()`. It has then begun an exchange that another rank has not begun, or has not finished.
    """
    progress = {rank: (report.exchanges, report.exchange is None) for rank, report in reports.items()}
    least = min(progress.values(), default=(0, False))
    return {rank for rank, report in reports.items() if not report.waits and (has_silent or progress[rank] > least)}


def _state(report: Report | None) -> str:
    if report is None:
        return "did not answer (frozen, cut off, or in native code that holds the GIL)"
    if report.exchange:
        return f"waited in {report.exchange}, at {report.where}"
    return f"{'waited in torch.distributed,' if report.in_collective else 'stood'} at {report.where}"


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = [str(rank) for rank in sorted(ranks)]
    more = f" and {len(numbers) - 8} more" if len(numbers) > 8 else ""
    return f"rank{'s' * (len(numbers) > 1)} {', '.join(numbers[:8])}{more}"


def describe_exit(status: int | None) -> str:
    if status is None:
        return "died (it was killed, or crashed in native code)"
    if status >= 0:
        return f"exited with status {status}"
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    return f"was killed by {name}" + (" (often the system's answer to running out of memory)" * (name == "SIGKILL"))
