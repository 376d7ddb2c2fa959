"""Looks for the least costly change that makes a run fit, by trying each."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from accel.errors import MisconfigurationException
from accel.estimate.target import Target
from accel.estimate.trial import Outcome

_MOST_DEVICES = 4096
_MOST_KEYS = 3
_BATCH_NAME = re.compile(r"batch|(^|[._])bsz?$")
_CHECKPOINTING_NAME = re.compile(r"(grad|activation)\w*_(checkpoint|ckpt)|checkpoint_activations")


@dataclass(frozen=True)
class Change:
    count: int
    shards: bool = False
    checkpoints: bool = False
    batch_size: int | None = None


@dataclass(frozen=True)
class Suggestion:
    description: str
    overrides: list[str]
    target: Target
    outcome: Outcome


class Search:
    """From the cheapest: a smaller batch, sharding, checkpointing, these together, and then more devices."""

    def __init__(
        self, run: Callable[[Sequence[str], Target], Outcome], target: Target, base: Outcome, settings: dict[str, Any]
    ) -> None:
        self._run, self._target, self._base = run, target, base
        self._settings = base.defaults | settings
        self._tried: dict[Change, Outcome | None] = {Change(target.count): base}
        self.failures: dict[str, None] = {}
        switches = (key for key, value in self._settings.items() if value is False and _CHECKPOINTING_NAME.search(key))
        self._switch = next(switches, None)
        self._batch_key: str | None = None

    def find(self) -> Suggestion | None:
        self._batch_key = self._find_batch_key()
        found = next(filter(None, map(self._fitting, self._candidates())), None)
        if found is None:
            return None
        outcome = self._tried[found]
        assert outcome is not None
        return Suggestion(self._describe(found), self._overrides(found), self._target_of(found), outcome)

    def _candidates(self) -> Iterator[Change]:
        """A batch size of 1 stands for the largest that fits."""
        count = self._target.count
        smaller = [1] * bool(self._batch_key)
        yield from (Change(count, batch_size=size) for size in smaller)
        for size in (None, *smaller):
            yield from (replace(change, batch_size=size) for change in self._means(count))
        previous = None
        while self._target.can_grow and (count := count * 2) <= _MOST_DEVICES:
            means = self._means(count) or [Change(count)]
            leanest = replace(means[-1], batch_size=1 if smaller else None)
            if self._fits(leanest):
                plain = [Change(count)] * self._base.sharded
                yield from (replace(each, batch_size=size) for each in (*plain, *means) for size in (None, *smaller))
            elif leanest in self._tried:
                # Doubling halves only what is sharded, so all further doublings together save what this one did.
                outcome = self._tried[leanest]
                if outcome is None or (previous and 2 * outcome.peak - previous > 1.05 * self._target.memory):
                    return
                previous = outcome.peak

    def _means(self, count: int) -> list[Change]:
        """Sharding, checkpointing and both, where the run does not have them yet."""
        can_shard = count > 1 and not self._base.sharded
        has_policy = any(value and "activation_checkpointing_policy" in key for key, value in self._settings.items())
        means = [Change(count, shards=True)] * can_shard
        if self._switch or (self._base.block and not has_policy):
            # The policy belongs to FSDP, so on several devices it comes with sharding.
            means += [Change(count, checkpoints=True)] * bool(self._switch or not can_shard)
            means += [Change(count, shards=True, checkpoints=True)] * can_shard
        return means

    def _fitting(self, change: Change) -> Change | None:
        if not self._fits(change):
            return None
        if change.batch_size is None:
            return change
        whole = self._base.batch_size or 1
        sizes = [size for size in range(1, whole) if whole % size == 0]
        while len(sizes) > 1:  # The first always fits.
            middle = len(sizes) // 2
            sizes = sizes[middle:] if self._fits(replace(change, batch_size=sizes[middle])) else sizes[:middle]
        return replace(change, batch_size=sizes[0])

    def _fits(self, change: Change) -> bool:
        base = self._base
        shares = change.count / self._target.count if base.sharded else change.count if change.shards else 1
        if base.resident / shares > self._target.memory:
            return False
        if change not in self._tried:
            self._tried[change] = self._try(self._overrides(change), self._target_of(change))
        outcome = self._tried[change]
        return outcome is not None and outcome.peak <= self._target.memory

    def _try(self, overrides: list[str], target: Target) -> Outcome | None:
        try:
            return self._run(overrides, target)
        except MisconfigurationException as error:
            self.failures[f"A change that was tried failed: {str(error).strip().splitlines()[-1]}"] = None
            return None

    def _find_batch_key(self) -> str | None:
        """A key that has the batch size as its value, and that does change the batches."""
        size, change = self._base.batch_size, Change(self._target.count, batch_size=1)
        if not size or size == 1 or not self._base.can_accumulate:
            return None
        keys = [key for key, value in self._settings.items() if value == size and not key.startswith("trainer.")]
        keys.sort(key=lambda key: (not _BATCH_NAME.search(key), not key.startswith("data.")))
        for self._batch_key in keys[:_MOST_KEYS]:
            outcome = self._try(self._overrides(change), self._target)
            if outcome and outcome.batch_size == 1 and outcome.parameters == self._base.parameters:
                self._tried[change] = outcome
                return self._batch_key
        self.failures[f"No key of the config sets the batch size of {size}, so no smaller batch was tried."] = None
        return None

    def _target_of(self, change: Change) -> Target:
        node_size = self._target.node_size if change.count == self._target.count else max(self._target.node_size, 8)
        return replace(self._target, count=change.count, node_size=node_size)

    def _accumulation(self, change: Change) -> float:
        """What keeps the samples of an optimizer step as many as they were."""
        whole = self._base.batch_size or 1
        return self._base.accumulation * whole * self._target.count / ((change.batch_size or whole) * change.count)

    def _overrides(self, change: Change) -> list[str]:
        overrides = [f"{self._batch_key}={change.batch_size}"] * bool(change.batch_size)
        accumulation = max(1, round(self._accumulation(change)))
        if accumulation != self._base.accumulation and not self._settings.get("trainer.global_batch_size"):
            overrides.append(f"trainer.accumulate_grad_batches={accumulation}")
        if change.checkpoints and not self._switch:
            if not self._base.sharded or "trainer.strategy.class_path" not in self._settings:
                overrides.append("trainer.strategy.class_path=FSDPStrategy")
            overrides.append(f"trainer.strategy.activation_checkpointing_policy=[{self._base.block}]")
        else:
            overrides += ["trainer.strategy=fsdp"] * change.shards + [f"{self._switch}=true"] * change.checkpoints
        if change.count != self._target.count:
            arguments = self._target_of(change).trainer_arguments()
            overrides += [f"trainer.{name}={arguments[name]}" for name in ("devices", "num_nodes")]
        return overrides

    def _describe(self, change: Change) -> str:
        parts = [f"{change.count} devices"] * (change.count != self._target.count)
        parts += ["sharding"] * change.shards + ["activation checkpointing"] * change.checkpoints
        parts += [f"batches of {change.batch_size}"] * bool(change.batch_size)
        growth = max(1, round(accumulation := self._accumulation(change))) / accumulation
        return ", ".join(parts) + (f" (a step then has {growth:.3g} times the samples)" if growth != 1 else "")
