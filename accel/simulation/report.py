"""What the rehearsal found, told at the end of each Trainer run and when the process exits."""

import atexit
import os
from collections import Counter
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from accel.notices import notice
from accel.simulation.card import Tally, card
from accel.simulation.gaudi_fused import FusedOptimizer
from accel.simulation.lazy import expect_mark

_LINES_SHOWN = 8


class Reporter:
    def __init__(self) -> None:
        self._has_reported = False
        self._is_first_rank = True
        self._watcher: Any = None
        if card.kind.name == "hpu":
            from accel.operators.watch import Watcher

            self._watcher = Watcher(target="hpu", device_type=card.device.type).__enter__()
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        atexit.register(self._at_exit)

    def report(self) -> None:
        tally, card.tally = card.tally, Tally(peak=card.memory.used)
        if card.owner == os.getpid() and self._is_first_rank:
            notice("\n".join(_describe(tally) + self._operator_lines()))
            self._has_reported = True

    def _operator_lines(self) -> list[str]:
        findings = self._watcher and self._watcher.report()
        return [f"  {line}" for line in str(findings).splitlines()] if findings and findings.findings else []

    def _before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if not isinstance(optimizer, FusedOptimizer):  # The bridge's own optimizers cut the graph themselves.
            expect_mark("backward")

    def _after_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        card.tally.steps += 1
        card.unmarked = None if isinstance(optimizer, FusedOptimizer) else "the optimizer step"
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self._is_first_rank = torch.distributed.get_rank() == 0

    def _at_exit(self) -> None:
        if card.tally.steps or (card.tally.peak and not self._has_reported):
            self.report()


def _describe(tally: Tally) -> list[str]:
    total = sum(tally.syncs.values())
    rate = f"{total / tally.steps:.2f} per step ({total} in {tally.steps} optimizer steps)" if tally.steps else total
    return [
        f"Simulated {card.kind.name} report (computed on the CPU; it says nothing about speed)",
        f"  peak device memory: {tally.peak / 2**20:.2f} MiB",
        f"  host syncs: {rate}",
        *_by_line(tally.syncs),
        *(["  cautions:", *_by_line(tally.cautions)] if tally.cautions else []),
    ]


def _by_line(counts: Counter[tuple[str, str]]) -> list[str]:
    here = os.path.join(os.getcwd(), "")
    commonest = counts.most_common(_LINES_SHOWN)
    lines = [f"  {count:>6}  {line.removeprefix(here)}  {what}" for (what, line), count in commonest]
    return lines + [f"  ... and {len(counts) - _LINES_SHOWN} more lines"] * (len(counts) > _LINES_SHOWN)
