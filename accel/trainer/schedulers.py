"""Stepping the learning-rate schedulers under automatic optimization."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from accel.errors import MisconfigurationException
from accel.notices import warn
from accel.trainer.optimizer_config import LRSchedulerConfig

if TYPE_CHECKING:
    from accel.trainer.run_state import RunState


class Schedulers:
    def __init__(self, run: "RunState") -> None:
        self._run = run
        self._used: dict[int, int] = {}
        """For each plateau scheduler, the step at which the value that it saw last had been logged."""

    def step(self, interval: str, plateau: bool, count: int) -> None:
        """`count` is the number of steps in this epoch, or of epochs, so far."""
        module = self._run.module
        for index, config in enumerate(self._run.trainer.lr_scheduler_configs if module.automatic_optimization else ()):
            if config.interval != interval or config.reduce_on_plateau != plateau or count % config.frequency:
                continue
            if not plateau:
                module.lr_scheduler_step(config.scheduler, None)
            elif (metric := self._new_value(index, config)) is not None:
                module.lr_scheduler_step(config.scheduler, metric)

    def _new_value(self, index: int, config: LRSchedulerConfig) -> Tensor | None:
        """The metric, if it has been logged since this scheduler's last step. It is the same on all ranks."""
        metrics, name = self._run.metrics, config.monitor or ""
        value: Any = metrics.latest.get(name)
        origin = metrics.origins.get(name)
        is_new = value is not None and (origin is None or origin.step != self._used.get(index))
        if origin is not None:
            self._used[index] = origin.step
        if metrics.is_from_validation(name) and not is_new:
            return None
        weight = is_new * (metrics.batch_size or 1)
        own = (float(value) * weight if weight else 0.0, weight, value is not None, bool(metrics.evaluation_steps))
        total, weights, logged, validated = self._run.strategy.communicator.sum("a plateau's metric", *own)
        if weights:
            dtype = torch.float64 if self._run.trainer.precision == "64-true" else torch.float32
            return torch.tensor(total / weights, dtype=dtype, device="cpu")
        if not logged and (validated or not self._run.trainer.enable_validation):
            message = f"The plateau scheduler watches {name!r}, but only {sorted(metrics.latest)} have been logged."
            if config.strict:
                raise MisconfigurationException(f"{message} Log it with self.log.")
            warn(message)
        return None

    def state_dict(self) -> dict[str, Any]:
        return {"plateau_steps": dict(self._used)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._used = dict(state.get("plateau_steps", {}))
