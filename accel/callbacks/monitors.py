"""Callbacks that add learning rates and device figures to the log."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

import torch

from accel.accelerators.registry import lookup
from accel.callbacks.base import Callback
from accel.errors import MisconfigurationException

if TYPE_CHECKING:
    from accel.trainer.module import Module
    from accel.trainer.trainer import Trainer

_RATES_KEPT = 10_000


def require_logger(callback: Callback, trainer: "Trainer") -> None:
    if not trainer.loggers and not trainer.fast_dev_run:
        raise MisconfigurationException(f"{type(callback).__name__} needs a logger. Drop it or `logger=False`.")


class LearningRateMonitor(Callback):
    """Logs each parameter group's learning rate, as `lr-AdamW`, or `lr-AdamW/pg1` and so on for several groups.

    A scheduler's or a group's `name` is used if it has one.

    Unlike Lightning's, its `lrs` holds only the last 10,000 rates for each name.

    Args:
        logging_interval: "step" for each logging step, or "epoch". By default as often as the group's scheduler steps.
        log_momentum: Also log the momentum, or Adam's first beta.
        log_weight_decay: Also log the weight decay.
    """

    def __init__(
        self,
        logging_interval: Literal["step", "epoch"] | None = None,
        log_momentum: bool = False,
        log_weight_decay: bool = False,
    ) -> None:
        if logging_interval not in (None, "step", "epoch"):
            raise MisconfigurationException(f"`logging_interval` is {logging_interval!r}; use 'step', 'epoch' or None.")
        self.logging_interval = logging_interval
        self.log_momentum = log_momentum
        self.log_weight_decay = log_weight_decay
        self.lrs: dict[str, list[float]] = defaultdict(list)
        """The latest rates logged under each name."""

    def on_train_start(self, trainer: "Trainer", pl_module: "Module") -> None:
        require_logger(self, trainer)
        self.lrs.clear()

    def on_train_epoch_start(self, trainer: "Trainer", pl_module: "Module") -> None:
        if self.logging_interval != "step":
            self._log(trainer, "epoch")
            run = trainer.run_state
            run.metrics.write_row(run.progress.rounds_stepped)  # Under the first step that uses the rates.

    def on_train_batch_start(self, trainer: "Trainer", pl_module: "Module", batch: Any, batch_idx: int) -> None:
        if trainer.run_state.is_logging_step and self.logging_interval != "epoch":
            self._log(trainer, "step")

    def _log(self, trainer: "Trainer", interval: str) -> None:
        values, every = {}, trainer.log_every_n_steps
        step_is_logged = every and (trainer.run_state.progress.rounds_stepped + 1) % every == 0
        for name, group, stepped_by in _named_groups(trainer):
            # Without a scheduler, a rate is logged both ways, but not twice for one step.
            if (self.logging_interval or stepped_by or ("step" if step_is_logged else "epoch")) != interval:
                continue
            values[name] = float(group["lr"])
            self.lrs[name].append(values[name])
            del self.lrs[name][:-_RATES_KEPT]
            if self.log_momentum:
                values[f"{name}-momentum"] = float(group["betas"][0] if "betas" in group else group.get("momentum", 0))
            if self.log_weight_decay:
                values[f"{name}-weight_decay"] = float(group.get("weight_decay", 0))
        if values:
            trainer.run_state.metrics.record(values)


def _named_groups(trainer: "Trainer") -> Iterator[tuple[str, dict[str, Any], str | None]]:
    """Each parameter group, with its name in the log and the interval of its scheduler."""
    sources: list[tuple[Any, str | None, str | None]]
    sources = [(c.scheduler.optimizer, c.name, c.interval) for c in trainer.lr_scheduler_configs]
    sources += [(o, None, None) for o in trainer.optimizers if not any(o is source[0] for source in sources)]
    seen: Counter[str] = Counter()
    # Where a vendor's class stands in for the user's optimizer, the curve keeps the user's name.
    requested = {change.used: change.requested for change in trainer.plan.changes}
    for optimizer, name, interval in sources:
        kind = type(optimizer).__name__
        name = name or f"lr-{requested.get(kind, kind)}"
        seen[name] += 1
        if seen[name] > 1:
            name += f"-{seen[name] - 1}"
        groups = optimizer.param_groups
        labels = [group.get("name") or (f"pg{i}" if len(groups) > 1 else "") for i, group in enumerate(groups, 1)]
        if len(set(labels)) < len(labels):
            raise MisconfigurationException(f"The parameter groups of {name} need distinct names, not {labels}.")
        for label, group in zip(labels, groups, strict=True):
            yield f"{name}/{label}" if label else name, group, interval


class DeviceStatsMonitor(Callback):
    """Logs the accelerator's `get_device_stats` for rank 0's device.

    It does so before and after the batch of each logging step, and at the end of a validation or test, under names such
    as `DeviceStatsMonitor.on_train_batch_end/memory_used`.

    Args:
        cpu_stats: True adds the host's figures, under `cpu/`. With False, a run on the CPU logs nothing.
    """

    def __init__(self, cpu_stats: bool | None = None) -> None:
        self._cpu_stats = cpu_stats

    def setup(self, trainer: "Trainer", pl_module: "Module", stage: str) -> None:
        if stage == "fit":
            require_logger(self, trainer)

    def on_train_batch_start(self, trainer: "Trainer", *_: Any, **__: Any) -> None:
        if trainer.run_state.is_logging_step:
            self._log(trainer, "on_train_batch_start")

    def on_train_batch_end(self, trainer: "Trainer", *_: Any, **__: Any) -> None:
        if trainer.run_state.is_logging_step:
            self._log(trainer, "on_train_batch_end")

    def on_validation_epoch_end(self, trainer: "Trainer", pl_module: "Module") -> None:
        if not trainer.sanity_checking:
            self._log(trainer, "on_validation_epoch_end")

    def on_test_epoch_end(self, trainer: "Trainer", pl_module: "Module") -> None:
        self._log(trainer, "on_test_epoch_end")

    def _log(self, trainer: "Trainer", hook: str) -> None:
        host = lookup("cpu")
        is_host = isinstance(trainer.accelerator, host)
        if is_host and self._cpu_stats is False:
            return
        stats = dict(trainer.accelerator.get_device_stats(trainer.strategy.root_device))
        if self._cpu_stats and not is_host:
            stats |= {f"cpu/{k}": v for k, v in host().get_device_stats(torch.get_default_device()).items()}
        numbers = {name: float(value) for name, value in stats.items() if isinstance(value, int | float)}
        trainer.run_state.metrics.record(
            {f"{type(self).__qualname__}.{hook}/{name}": value for name, value in numbers.items()}
        )
