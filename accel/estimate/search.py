"""Looks for the least costly change that makes a run fit, by trying each."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from accel.data.global_batch import divisors
from accel.errors import MisconfigurationException
from accel.estimate.storage import ACTIVATIONS
from accel.estimate.target import MOST_DEVICES, USUAL_NODE, Target
from accel.estimate.trial import Outcome

_MOST_KEYS = 3
_BATCH_NAME = re.compile(r"batch|(^|[._])bsz?$")
_CHECKPOINTING_NAME = re.compile(r"(grad|activation)\w*_(checkpoint|ckpt)|checkpoint_activations")


@dataclass(frozen=True)
class Change:
    count: int
    shards: bool = False
    shrinks: bool = False
    checkpoints: bool = False


@dataclass(frozen=True)
class Suggestion:
    description: str
    overrides: list[str]
    target: Target
    outcome: Outcome


class Search:
    """From the cheapest: checkpointing, a smaller batch, sharding, more devices; each also with the cheaper ones."""

    def __init__(
        self, run: Callable[[Sequence[str], Target], Outcome], target: Target, base: Outcome, settings: dict[str, Any]
    ) -> None:
        self._run, self._target, self._base = run, target, base
        self._settings = settings = base.defaults | settings
        self._tried: dict[tuple[str, ...], Outcome | None] = {(): base}
        self.notes: dict[str, None] = {}
        switches = (key for key, value in settings.items() if value is False and _CHECKPOINTING_NAME.search(key))
        self._switch = next(switches, None)
        """The model's own argument for checkpointing."""
        self._partial_sharding = {
            name: text
            for name, text in {"sharding_strategy": "FULL_SHARD", "device_mesh": "null"}.items()
            if settings.get(f"trainer.strategy.{name}") not in (None, text)
        }
        """The strategy's arguments that keep it from sharding everything, with the values that do not."""
        self._sizes = divisors(base.batch_size)[:-1] if base.batch_size and base.can_accumulate else []
        keys = [key for key, value in settings.items() if value == base.batch_size and not key.startswith("trainer.")]
        keys.sort(key=lambda key: (not _BATCH_NAME.search(key), not key.startswith("data.")))
        self._keys = keys[:_MOST_KEYS]
        """Those that may set the batch size. Once a trial has shown which does, it is the only one."""

    def find(self) -> Suggestion | None:
        for change in self._candidates():
            if self._fits(outcome := self._leanest(change)):
                size = self._largest_size(change) if change.shrinks else None
                outcome = self._try(change, size)
                assert outcome is not None
                return Suggestion(
                    self._describe(change, size), self._overrides(change, size), self._on(change), outcome
                )
        return None

    def _candidates(self) -> Iterator[Change]:
        count, previous = self._target.count, None
        yield from self._changes(count)
        while self._target.can_grow and (count := count * 2) <= MOST_DEVICES:
            changes = self._changes(count)
            if self._is_hopeless(changes[-1]):
                continue
            outcome = self._leanest(changes[-1])
            if outcome is None and changes[-1].shrinks:
                outcome = self._leanest(replace(changes[-1], shrinks=False))
            if self._fits(outcome):
                yield from changes
            # Doubling halves only what is sharded, so all further doublings together save what this one did.
            if outcome is None or (previous and 2 * outcome.peak - previous > self._target.memory):
                return
            previous = outcome.peak

    def _changes(self, count: int) -> list[Change]:
        """Those that apply to this run, from the cheapest to the one that saves most."""
        base, has_fsdp = self._base, self._base.fsdp_class is not None
        can_shard = count > 1 and has_fsdp and (not base.sharded or bool(self._partial_sharding))
        has_policy = any(
            value and key.startswith("trainer.strategy.activation_") for key, value in self._settings.items()
        )
        changes = []
        for shards, shrinks, checkpoints in product((False, True), repeat=3):
            # The policy belongs to FSDP, so on several devices it comes with sharding.
            takes_policy = has_fsdp and base.block and not has_policy and (shards or base.sharded or count == 1)
            is_possible = (can_shard or not shards) and (self._switch or takes_policy or not checkpoints)
            devices_help = count == self._target.count or shards or not can_shard
            if is_possible and devices_help and (self._sizes or not shrinks):
                changes.append(Change(count, shards, shrinks, checkpoints))
        return changes

    def _is_hopeless(self, change: Change) -> bool:
        """Whether it cannot fit even without activations, which saves a trial."""
        base, memory = self._base, self._target.memory
        shares = change.count if change.shards else change.count / self._target.count if base.sharded else 1
        if base.resident / shares > memory:
            return True
        whole = self._tried.get(tuple(self._overrides(replace(change, shrinks=False), None)))
        return change.shrinks and whole is not None and whole.peak - whole.parts[ACTIVATIONS] > memory

    def _leanest(self, change: Change) -> Outcome | None:
        """With the smallest batch, if the change is one that shrinks it."""
        if self._is_hopeless(change):
            return None
        if not change.shrinks:
            return self._try(change, None)
        keys, has_run = self._keys, not self._keys
        for key, size in product(keys, self._sizes[:2]):  # Batch statistics need two samples.
            self._keys = [key]
            outcome = self._try(change, size)
            if outcome and outcome.batch_size == size and outcome.parameters == self._base.parameters:
                self._sizes = self._sizes[self._sizes.index(size) :]
                return outcome
            has_run |= outcome is not None
        self._keys = [] if has_run else keys
        if has_run:
            self.notes[f"No key of the config sets the batch size of {self._base.batch_size}, so it was kept."] = None
        return None

    def _largest_size(self, change: Change) -> int:
        sizes = self._sizes
        while len(sizes) > 1:  # The first always fits.
            middle = len(sizes) // 2
            sizes = sizes[middle:] if self._fits(self._try(change, sizes[middle])) else sizes[:middle]
        return sizes[0]

    def _fits(self, outcome: Outcome | None) -> bool:
        return outcome is not None and outcome.peak <= self._target.memory

    def _try(self, change: Change, size: int | None) -> Outcome | None:
        if (overrides := tuple(self._overrides(change, size))) not in self._tried:
            try:
                self._tried[overrides] = self._run(overrides, self._on(change))
            except MisconfigurationException as error:
                self._tried[overrides] = None
                self.notes[f"A change that was tried failed: {str(error).strip().splitlines()[-1]}"] = None
        return self._tried[overrides]

    def _on(self, change: Change) -> Target:
        if change.count == self._target.count:
            return self._target
        return replace(self._target, count=change.count, node_size=max(self._target.node_size, USUAL_NODE))

    def _accumulation(self, change: Change, size: int | None) -> float:
        """What keeps the samples of an optimizer step as many as they were."""
        if self._settings.get("trainer.global_batch_size"):
            return self._base.accumulation  # The Trainer works it out.
        whole = self._base.batch_size or 1
        return self._base.accumulation * whole * self._target.count / ((size or whole) * change.count)

    def _overrides(self, change: Change, size: int | None) -> list[str]:
        overrides = [f"{self._keys[0]}={size}"] if size else []
        if (accumulation := max(1, round(self._accumulation(change, size)))) != self._base.accumulation:
            overrides.append(f"trainer.accumulate_grad_batches={accumulation}")
        overrides += self._strategy_overrides(change)
        if change.checkpoints and self._switch:
            overrides.append(f"{self._switch}=true")
        if change.count != self._target.count:
            arguments = self._on(change).trainer_arguments()
            overrides += [f"trainer.{name}={arguments[name]}" for name in ("devices", "num_nodes")]
        return overrides

    def _strategy_overrides(self, change: Change) -> list[str]:
        arguments = {}
        if change.checkpoints and not self._switch:
            arguments["activation_checkpointing_policy"] = f"[{self._base.block}]"
        if change.shards:
            arguments |= self._partial_sharding
        if change.count != self._target.count and self._base.tensor_parallel_size:
            arguments |= {"tensor_parallel_size": str(self._base.tensor_parallel_size), "data_parallel_size": "auto"}
        if not arguments:
            return ["trainer.strategy=fsdp"] if change.shards else []
        if not self._base.sharded or "trainer.strategy.class_path" not in self._settings:
            arguments = {"class_path": str(self._base.fsdp_class), **arguments}
        return [f"trainer.strategy.{name}={value}" for name, value in arguments.items()]

    def _describe(self, change: Change, size: int | None) -> str:
        parts = {
            f"{change.count} devices": change.count != self._target.count,
            "sharding": change.shards,
            f"batches of {size}": size,
            "activation checkpointing": change.checkpoints,
        }
        growth = max(1, round(accumulation := self._accumulation(change, size))) / accumulation
        remark = f" (a step then has {growth:.3g} times the samples)" if growth != 1 else ""
        return " and ".join(part for part, applies in parts.items() if applies) + remark
