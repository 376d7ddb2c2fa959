"""The running total of one logged name."""

import math
from typing import Any

import torch
from torch import Tensor

Value = float | Tensor
LOADER_MARK = "/dataloader_idx_"
_SETTINGS = ("name", "on_step", "on_epoch", "reduce", "prog_bar", "logger")


class Accumulator:
    """One name's values in one epoch. Device values stay on the device until they are published."""

    def __init__(self, name: str, on_step: bool, on_epoch: bool, reduce: str, prog_bar: bool, logger: bool) -> None:
        self.name, self.on_step, self.on_epoch = name, on_step, on_epoch
        self.reduce, self.prog_bar, self.logger = reduce, prog_bar, logger
        stem, mark, loader = name.partition(LOADER_MARK)
        self.step_key, self.epoch_key = (
            f"{stem}{suffix}{mark}{loader}" if on_step and on_epoch else name for suffix in ("_step", "_epoch")
        )
        self.total: Value = 0.0
        self.weight: Value = 0.0
        self.metric: Any = None
        """A torchmetrics object, or in a copy that travels, its path in the module."""

    def add(self, value: Any, weight: Value) -> None:
        """For a mean, `value` is one batch's mean."""
        if self.reduce == "mean":
            value = value * weight
        self.absorb(value, weight)

    def absorb(self, total: Any, weight: Value) -> None:
        if isinstance(weight, Tensor) or isinstance(self.weight, Tensor):
            return self._absorb_on_device(total, weight)
        if not weight:
            return
        if not self.weight:
            self.total = total
        elif self.reduce in ("mean", "sum"):
            self.total = self.total + total
        elif isinstance(total, Tensor):
            self.total = (torch.clamp_min if self.reduce == "max" else torch.clamp_max)(total, self.total)
        elif math.isnan(total):  # Python's max and min would keep it only in first place.
            self.total = total
        else:
            self.total = (max if self.reduce == "max" else min)(float(self.total), total)
        self.weight += weight

    def _absorb_on_device(self, total: Any, weight: Value) -> None:
        """The host does not know whether a weight is zero, so a total without weight gives way to a neutral one."""
        neutral = {"max": -math.inf, "min": math.inf}.get(self.reduce, 0.0)
        earlier, new = _counted(self.total, self.weight, neutral), _counted(total, weight, neutral)
        if self.reduce in ("mean", "sum"):
            self.total = earlier + new
        else:
            tensor, other = (new, earlier) if isinstance(weight, Tensor) else (earlier, new)
            self.total = (torch.clamp_min if self.reduce == "max" else torch.clamp_max)(tensor, other)
        self.weight = self.weight + weight

    def empty_copy(self, name_suffix: str = "") -> "Accumulator":
        stem, mark, loader = self.name.partition(LOADER_MARK)
        name = f"{stem}{name_suffix}{mark}{loader}"
        return Accumulator(name, self.on_step, self.on_epoch, self.reduce, self.prog_bar, self.logger)

    def result(self) -> float:
        return float(self.total) / float(self.weight) if self.reduce == "mean" else float(self.total)

    def state_dict(self) -> dict[str, Any]:
        """What `merge` takes, but for the metric."""
        settings = {key: getattr(self, key) for key in _SETTINGS}
        return {**settings, "total": float(self.total), "weight": float(self.weight)}


Accumulators = dict[str, Accumulator]


def _counted(total: Any, weight: Value, neutral: float) -> Any:
    if isinstance(weight, Tensor):
        return torch.where(weight != 0, total, neutral)
    return total if weight else neutral


def merge(parts: list[list[dict[str, Any]]]) -> Accumulators:
    accumulators: Accumulators = {}
    for packed in (entry for part in parts for entry in part):
        settings = (packed[key] for key in _SETTINGS)
        accumulator = accumulators.setdefault(packed["name"], Accumulator(*settings))
        accumulator.absorb(packed["total"], packed["weight"])
        accumulator.metric = packed["metric"]
    return accumulators


def close(accumulators: Accumulators) -> None:
    """Forget the accumulators, and reset their torchmetrics objects."""
    for accumulator in accumulators.values():
        if accumulator.metric is not None:
            accumulator.metric.reset()
    accumulators.clear()
