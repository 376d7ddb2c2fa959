"""Every form that `configure_optimizers` can return, as one list of optimizers and one of schedulers."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from accel.errors import MisconfigurationException, did_you_mean
from accel.notices import warn

_FORMS = (
    "Return an optimizer, a list of optimizers, two lists (optimizers, schedulers), a dict with 'optimizer' and "
    "optionally 'lr_scheduler', or a list of such dicts."
)


@dataclass
class LRSchedulerConfig:
    scheduler: Any
    name: str | None = None
    interval: str = "epoch"
    frequency: int = 1
    reduce_on_plateau: bool = False
    monitor: str | None = None
    strict: bool = True


def parse_optimizers(returned: Any, automatic: bool) -> tuple[list[Optimizer], list[LRSchedulerConfig]]:
    optimizers, schedulers = _split(returned)
    for optimizer in optimizers:
        if not _is_optimizer(optimizer):
            raise MisconfigurationException(f"configure_optimizers gave {optimizer!r} as an optimizer. {_FORMS}")
    if automatic and len(optimizers) > 1:
        raise MisconfigurationException(
            "Several optimizers need manual optimization: set `self.automatic_optimization = False` and step them "
            "in training_step."
        )
    configs = [_scheduler_config(scheduler, monitor, automatic) for scheduler, monitor in schedulers]
    for config in configs:
        if not any(getattr(config.scheduler, "optimizer", optimizer) is optimizer for optimizer in optimizers):
            raise MisconfigurationException(
                f"The optimizer of {type(config.scheduler).__name__} is not one that configure_optimizers returned."
            )
    return optimizers, configs


def check_default_stepping(config: LRSchedulerConfig) -> None:
    """Refuse a scheduler that the Module's default `lr_scheduler_step` cannot step."""
    arguments = [0.0] * config.reduce_on_plateau
    try:
        inspect.signature(config.scheduler.step).bind(*arguments)
    except (AttributeError, TypeError) as error:
        raise MisconfigurationException(
            f"accel would call {type(config.scheduler).__name__}.step({'metric' * len(arguments)}), which it does not "
            f"take ({error}). Define `lr_scheduler_step(self, scheduler, metric)` on the module, and step it there: "
            "for one of timm's, `scheduler.step(self.current_epoch + 1)`."
        ) from None


def _is_optimizer(value: Any) -> bool:
    return hasattr(value, "param_groups") and hasattr(value, "step")


def _split(returned: Any) -> tuple[list[Any], list[tuple[Any, str | None]]]:
    """The optimizers, and each scheduler with the monitor that was named beside it."""
    if returned is None:
        return [], []
    items = list(returned) if isinstance(returned, (list, tuple)) else [returned]
    if len(items) == 2 and isinstance(items[0], (list, tuple)):
        schedulers = items[1] if isinstance(items[1], (list, tuple)) else [items[1]]
        return list(items[0]), [(scheduler, None) for scheduler in schedulers]
    entries = [item if isinstance(item, Mapping) else {"optimizer": item} for item in items]
    for entry in entries:
        _check_keys(entry, ["optimizer", "lr_scheduler", "monitor"], "A dict from configure_optimizers")
    scheduled = [entry for entry in entries if entry.get("lr_scheduler") is not None]
    return [entry["optimizer"] for entry in entries], [(e["lr_scheduler"], e.get("monitor")) for e in scheduled]


def _check_keys(entry: Mapping[str, Any], known: list[str], what: str) -> None:
    for key in entry:
        if key not in known:
            warn(f"{what} has the key {key!r}, which does nothing there. It takes {known}.{did_you_mean(key, known)}")
    if known[0] not in entry:
        raise MisconfigurationException(f"{what} needs the key {known[0]!r}.")


def _scheduler_config(given: Any, monitor: str | None, automatic: bool) -> LRSchedulerConfig:
    entry = given if isinstance(given, Mapping) else {"scheduler": given}
    known = [field.name for field in fields(LRSchedulerConfig)]
    _check_keys(entry, known, "A scheduler's dict")
    config = LRSchedulerConfig(**{"monitor": monitor, **{key: entry[key] for key in known if key in entry}})
    config.reduce_on_plateau |= isinstance(config.scheduler, ReduceLROnPlateau)
    if not hasattr(config.scheduler, "state_dict") or _is_optimizer(config.scheduler):
        raise MisconfigurationException(f"configure_optimizers gave {config.scheduler!r} as a scheduler. {_FORMS}")
    if config.interval not in ("step", "epoch"):
        raise MisconfigurationException(f"A scheduler's interval is 'step' or 'epoch', not {config.interval!r}.")
    if not isinstance(config.frequency, int) or config.frequency < 1:
        raise MisconfigurationException(f"A scheduler's frequency is a whole number from 1, not {config.frequency!r}.")
    if automatic and config.reduce_on_plateau and config.monitor is None:
        raise MisconfigurationException(
            "A plateau scheduler needs a metric to watch: return "
            "{'optimizer': optimizer, 'lr_scheduler': {'scheduler': scheduler, 'monitor': 'val_loss'}}."
        )
    return config
