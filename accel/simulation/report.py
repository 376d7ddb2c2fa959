"""What the rehearsal found, told at the end of each Trainer run and when the process exits."""

import atexit
import os
import statistics
from collections import Counter
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from accel.engine import updates
from accel.notices import notice
from accel.simulation.card import Tally, card
from accel.simulation.gaudi_fused import FusedOptimizer
from accel.simulation.lazy import expect_mark

_LINES_SHOWN = 8
_PACKAGE = os.path.dirname(os.path.dirname(__file__))


class Reporter:
    def __init__(self) -> None:
        self._has_reported = False
        self._watcher: Any = None
        if card.kind.name == "hpu":
            from accel.operators.watch import Watcher

            self._watcher = Watcher(target="hpu", device_type=card.device.type).__enter__()
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        updates.counting_hooks.extend([self._before_step, self._after_step])
        atexit.register(self._at_exit)

    def report(self) -> None:
        tally, card.tally = card.tally, Tally(peak=card.memory.used)
        if card.owner == os.getpid() and card.rank == 0:
            notice("\n".join(_describe(tally) + self._operator_lines()))
            self._has_reported = True

    def _operator_lines(self) -> list[str]:
        findings = self._watcher and self._watcher.report()
        return [f"  {line}" for line in str(findings).splitlines()] if findings and findings.findings else []

    def _before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if not isinstance(optimizer, FusedOptimizer):  # The bridge's own optimizers cut the graph themselves.
            expect_mark("backward")

    def _after_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        card.tally.steps[card.tally.syncs_this_step] += 1
        card.tally.syncs_this_step = 0
        card.unmarked = None if isinstance(optimizer, FusedOptimizer) else "the optimizer step"

    def _at_exit(self) -> None:
        tally = card.tally
        only_accel_ran = tally.syncs and all(_is_accels(line) for _, line in tally.syncs)  # As in `accel devices`.
        if tally.steps or (tally.peak and not self._has_reported and not only_accel_ran):
            self.report()


def _describe(tally: Tally) -> list[str]:
    total = tally.syncs.total()
    syncs = f"host syncs: {total}"
    if tally.steps:  # The median, because logging, checkpoints and validation would swamp a mean.
        typical = statistics.median_low(tally.steps.elements())
        syncs = (
            f"host syncs per step: {typical} (median of {tally.steps.total()} optimizer steps; {total} syncs in all)"
        )
    own = Counter({key: count for key, count in tally.syncs.items() if _is_accels(key[1])})
    sections = {"accel's own syncs:": own, "cautions:": tally.cautions}
    return [
        f"Simulated {card.kind.name} report (computed on the CPU; it says nothing about speed)",
        f"  peak device memory: {tally.peak / 2**20:.2f} MiB",
        f"  {syncs}",
        *_by_line(tally.syncs - own),
        *(line for title, counts in sections.items() if counts for line in (f"  {title}", *_by_line(counts))),
    ]


def _is_accels(line: str) -> bool:
    return line.startswith(os.path.join(_PACKAGE, "")) and not line.startswith(os.path.join(_PACKAGE, "demos"))


def _by_line(counts: Counter[tuple[str, str]]) -> list[str]:
    lines = []
    for (what, line), count in counts.most_common(_LINES_SHOWN):
        folder = os.path.dirname(_PACKAGE) if line.startswith(os.path.join(_PACKAGE, "")) else os.getcwd()
        lines.append(f"  {count:>6}  {line.removeprefix(os.path.join(folder, ''))}  {what}")
    return lines + [f"  ... and {len(counts) - _LINES_SHOWN} more lines"] * (len(counts) > _LINES_SHOWN)
