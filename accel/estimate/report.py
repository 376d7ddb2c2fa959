"""The estimate of a config, as text and as plain data."""

import os
import shlex
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from accel.distributed.cluster import count_nodes
from accel.estimate import target as targets
from accel.estimate.process import Load, try_out
from accel.estimate.search import Search, Suggestion
from accel.estimate.target import Target
from accel.estimate.trial import Outcome
from accel.notices import notice
from accel.testing.processes import mirror

_LEFT_OUT = "Left out: the driver's and the collectives' own memory, kernels' workspaces, fragmentation and saving."
_TIGHT = 0.9
_LARGE_FOR_A_HOST = 32 * 2**30


@dataclass(frozen=True)
class Report:
    target: Target
    outcome: Outcome
    suggestion: Suggestion | None
    notes: list[str]

    @property
    def fits(self) -> bool:
        return self.outcome.peak <= self.target.memory

    def as_dict(self) -> dict[str, Any]:
        outcome, found = self.outcome, self.suggestion
        return {
            "accelerator": self.target.name,
            "devices": self.target.count,
            "parameters": outcome.parameters,
            "peak_bytes": outcome.peak,
            **{f"{part}_bytes": size for part, size in outcome.parts.items()},
            "host_peak_bytes": outcome.host_peak,
            "memory_bytes": self.target.memory,
            "fits": self.fits,
            "flops_per_step": outcome.flops,
            "bytes_sent_per_step": outcome.bytes_sent,
            "suggestion": found
            and {
                "description": found.description,
                "overrides": found.overrides,
                "devices": found.target.count,
                "peak_bytes": found.outcome.peak,
            },
            "notes": [*self.notes, _LEFT_OUT],
        }

    def __str__(self) -> str:
        outcome, memory = self.outcome, _size(self.target.memory)
        rows = {f"  {part}": _size(size) for part, size in outcome.parts.items()}
        rows = {"Parameters": f"{outcome.parameters:,}", "Peak on each device": _size(outcome.peak), **rows}
        if outcome.host_peak is not None:
            rows["On the host, each rank"] = _size(outcome.host_peak)
        rows |= {"FLOPs a step and device": f"{outcome.flops:.3g}", "Sent a step and device": _size(outcome.bytes_sent)}
        lines = [outcome.plan, "", *(f"{name:<24}{value:>16}" for name, value in rows.items()), ""]
        lines.append(f"It fits in {memory}." if self.fits else f"It does not fit in {memory}.")
        if found := self.suggestion:
            lines.append(f"With {found.description}, the peak is {_size(found.outcome.peak)}. Add:")
            is_larger = found.target.count != self.target.count
            devices = ["--simulate", f"{found.target.name}:{found.target.count}"] * is_larger
            lines.append(f"  {shlex.join([*found.overrides, *devices])}")
        elif not self.fits:
            lines.append(
                "Nor did checkpointing, a smaller batch, sharding or more devices make it fit, where they apply."
            )
        return "\n".join([*lines, "", *self.notes, _LEFT_OUT])


def estimate(load: Load, simulate: tuple[str, int] | None, memory: int | None) -> Report:
    os.environ["USE_HUB_KERNELS"] = "0"  # transformers' kernels package rejects the simulated devices.
    target = targets.simulated(*simulate, memory) if simulate else None
    tree = yaml.safe_load(load([]).to_yaml())
    target, notes = _with_config(target, tree["trainer"], memory)
    with tempfile.TemporaryDirectory(prefix="accel-estimate-") as folder:
        working = mirror(Path(folder))

        def run(overrides: Sequence[str], on: Target) -> Outcome:
            if overrides:
                notice(f"Trying {shlex.join(overrides)}")
            return try_out(load, working, overrides, on)

        outcome, found = run([], target), None
        notes += outcome.notes
        if outcome.peak > target.memory:
            search = Search(run, target, outcome, dict(_settings(tree)))
            found = search.find()
            notes += search.notes
    if (outcome.host_peak or 0) > max(target.memory, _LARGE_FOR_A_HOST):
        notes.append("Check the host's memory too. A model built under init_module(empty_init=True) needs less there.")
    if _TIGHT * target.memory < (found.outcome if found else outcome).peak <= target.memory:
        notes.append("Less than a tenth of the memory stays free, which may not cover what is left out.")
    return Report(target, outcome, found, notes)


def _with_config(target: Target | None, asked: dict[str, Any], memory: int | None) -> tuple[Target, list[str]]:
    notes = ["The step was not compiled. Compiling usually needs less memory."] * bool(asked.get("compile"))
    if target is None:
        return targets.of_this_machine(asked, memory), notes
    devices = len(asked["devices"]) if isinstance(asked.get("devices"), list) else asked.get("devices")
    if isinstance(devices, int) and devices > 0:
        if (count := devices * count_nodes(asked.get("num_nodes", 1))) == target.count:
            return replace(target, node_size=devices), notes
        notes.append(f"The config asks for {count} device(s). This estimate is for the {target.count} of --simulate.")
    return target, notes


def _settings(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value, with the key that overrides it."""
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from _settings(value, prefix if name == "init_args" else f"{prefix}{name}.")
        elif prefix:
            yield f"{prefix}{name}", value


def _size(count: int) -> str:
    power = min(4, max(0, count.bit_length() - 1) // 10)
    return f"{count / 1024**power:.2f} {' KMGT'[power]}iB" if power else f"{count} B"
