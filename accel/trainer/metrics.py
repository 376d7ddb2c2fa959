"""`self.log`: values per step and per epoch, weighted by batch size and combined over the ranks."""

import numbers
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from accel.data.batches import guess_batch_size
from accel.engine.step import as_scalar, is_on_device
from accel.errors import MisconfigurationException
from accel.notices import warn
from accel.trainer import torchmetrics
from accel.trainer.accumulators import Accumulator, Accumulators, Value, merge
from accel.trainer.progress import Progress

if TYPE_CHECKING:
    from accel.trainer.trainer import Trainer

_REDUCTIONS = ("mean", "sum", "min", "max")


@dataclass(slots=True)
class Origin:
    """Where the latest value of a metric came from."""

    step: int
    """The optimizer steps so far. A training batch counts the one that it belongs to."""
    validation: bool


class Metrics:
    def __init__(self, trainer: "Trainer", progress: Progress) -> None:
        self._trainer, self._progress = trainer, progress
        self.of_training_batches: Accumulators = {}
        self.of_training_hooks: Accumulators = {}
        self.evaluation_steps: dict[str, int] = {}
        self.traced: list[tuple[Any, ...]] = []
        """The arguments of `self.log` calls in compiled code, until they can be logged."""
        self.muted = self.wants_sync = False
        self.loader_suffix = ""
        self.batch_size: int | None = None
        self._target: Accumulators | None = None
        """Where `log` writes now; None where logging is not allowed."""
        self._batch: Any = None
        self._in_batch = self._in_training_batch = False
        self._origin = Origin(0, False)
        self.clear()

    def clear(self) -> None:
        """New dicts, since the user may have kept the old ones."""
        self.step: dict[Accumulator, tuple[Value, Value]] = {}
        """What was logged in this batch."""
        self.row: dict[str, Value] = {}
        """What goes to the loggers next."""
        self.logged: dict[str, Any] = {}
        self.bar: dict[str, Value] = {}
        self.origins: dict[str, Origin] = {}
        self._unread: dict[str, Value] = {}
        self._latest: dict[str, Any] = {}

    @property
    def latest(self) -> dict[str, Any]:
        """`callback_metrics`. Its tensors are made only when somebody looks."""
        dtype = torch.float64 if self._trainer.precision == "64-true" else torch.float32
        for name, value in self._unread.items():
            self._latest[name] = value if isinstance(value, Tensor) else torch.tensor(value, dtype=dtype, device="cpu")
        self._unread.clear()
        return self._latest

    def is_stale(self, name: str) -> bool:
        """Whether the weights have been stepped since this metric was logged."""
        return name in self.origins and self.origins[name].step < self._progress.rounds_stepped

    def is_from_validation(self, name: str) -> bool:
        return name in self.origins and self.origins[name].validation

    def enter_batch(self, target: Accumulators | None, batch: Any, size: int | None, padding: bool) -> None:
        self._enter(target, target is self.of_training_batches)
        self._batch, self.batch_size, self.muted, self._in_batch = batch, size, padding, True
        self.step.clear()

    def enter_hooks(self, target: Accumulators | None) -> None:
        self._enter(target, False)
        self._batch, self.muted, self._in_batch, self.loader_suffix = None, False, False, ""

    def _enter(self, target: Accumulators | None, is_training_batch: bool) -> None:
        if self.traced:
            self.log_traced()
        self._target, self._in_training_batch = target, is_training_batch
        self._origin = Origin(self._progress.rounds_stepped + is_training_batch, self._trainer.validating)

    # Taking values in.

    def log_traced(self) -> None:
        if self.traced:
            entries, self.traced[:] = self.traced[:], []
            for entry in entries:
                self.log(*entry)

    def log(self, name: str, value: Any, batch_size: int | None, options: tuple[Any, ...]) -> None:
        if (target := self._target) is None:
            raise MisconfigurationException(
                f"self.log({name!r}) works in the steps and hooks between the start and the end of a training, "
                "validation or test epoch. Here, call self.logger.log_metrics."
            )
        if type(value) is not Tensor and hasattr(value, "full_tensor"):
            value = value.full_tensor()  # Computed from sharded weights, it is only this rank's part.
        sync_dist, add_loader_index, rank_zero_only = options[5:]
        if self.muted or (rank_zero_only and self._trainer.global_rank):
            return
        if self.loader_suffix and add_loader_index:
            name += self.loader_suffix
        accumulator = target.get(name) or target.setdefault(name, self._new_accumulator(name, *options[:5]))
        if not isinstance(value, Tensor) and torchmetrics.is_metric(value):
            return self._log_metric(accumulator, value, batch_size, sync_dist)
        value = _scalar(name, value) if isinstance(value, Tensor) else _number(name, value)
        weight = self._weight(accumulator, batch_size)
        if accumulator.on_epoch and accumulator.metric is None:
            accumulator.add(value, weight)
        if accumulator.on_step:
            self._log_step(accumulator, value, weight, sync_dist)
        elif not self._in_batch:
            self._set(name, value)  # The next hook can read it; the combined value follows.

    def _log_metric(self, accumulator: Accumulator, metric: Any, batch_size: int | None, sync_dist: bool) -> None:
        if accumulator.on_epoch and accumulator.metric is not None and accumulator.metric is not metric:
            raise MisconfigurationException(
                f"{accumulator.name!r} is logged from two torchmetrics objects, whose values cannot be combined. Use "
                "one object, or a name for each."
            )
        accumulator.metric = metric
        if accumulator.on_step:
            weight = self._weight(accumulator, batch_size)
            for part, value in _entries(accumulator, torchmetrics.batch_value(accumulator.name, metric)):
                self._log_step(part, value, weight, sync_dist)

    def _log_step(self, accumulator: Accumulator, value: Value, weight: Value, sync_dist: bool) -> None:
        self.wants_sync |= sync_dist
        self.step[accumulator] = value, weight
        self._show(accumulator, accumulator.step_key, value)

    def _new_accumulator(
        self, name: str, prog_bar: bool, logger: bool | None, on_step: bool | None, on_epoch: bool | None, fx: Any
    ) -> Accumulator:
        if not isinstance(name, str):
            raise MisconfigurationException(f"A metric's name is a string, not {name!r}.")
        by_step = self._in_training_batch
        on_step, on_epoch = by_step if on_step is None else on_step, not by_step if on_epoch is None else on_epoch
        if on_step and not self._in_batch:
            raise MisconfigurationException(f"self.log({name!r}, on_step=True) works only in a step or a batch hook.")
        if not on_step and not on_epoch:
            raise MisconfigurationException(f"self.log({name!r}) needs on_step=True or on_epoch=True.")
        reduce = str(getattr(fx, "__name__", fx)).lower().replace("avg", "mean")
        if reduce not in _REDUCTIONS:
            raise MisconfigurationException(
                f"reduce_fx is one of {_REDUCTIONS}, not {fx!r}. Or log a torchmetrics object."
            )
        return Accumulator(name, on_step, on_epoch, reduce, prog_bar, logger is not False)

    def _weight(self, accumulator: Accumulator, given: Any) -> Value:
        if given is not None and is_on_device(given):
            return as_scalar(given)
        if given is not None or not self._in_batch:
            return 1 if given is None else float(given)
        if self.batch_size is None:
            self.batch_size = guess_batch_size(self._batch)
            if self.batch_size is None:
                if accumulator.on_epoch and accumulator.reduce == "mean":
                    warn(
                        f"The batch has no tensor to count, so each weighs 1 in {accumulator.name!r}. Pass batch_size."
                    )
                return 1
        return self.batch_size

    def _show(self, accumulator: Accumulator, key: str, value: Value) -> None:
        self._unread[accumulator.name] = self._unread[key] = value
        self.origins[accumulator.name] = self.origins[key] = self._origin
        if accumulator.prog_bar:
            self.bar[key] = value
        if accumulator.logger:
            self.logged[key] = value

    def _set(self, name: str, value: Value) -> None:
        self._unread[name], self.origins[name] = value, self._origin

    def record(self, values: dict[str, Any]) -> None:
        """Values from a callback, for this step's row."""
        self.row.update(values)
        for name, value in values.items():
            self._set(name, value)

    # Giving values out. All ranks call these together.

    def publish_step(self, combine: bool, to_loggers: bool) -> None:
        self.log_traced()
        values = {accumulator: value for accumulator, (value, _) in self.step.items()}
        if combine and self._trainer.world_size > 1:
            parts = []
            for accumulator, (value, weight) in self.step.items():
                parts.append(accumulator.empty_copy())
                parts[-1].add(value, weight)
            communicator = self._trainer.strategy.communicator
            combined = merge(communicator.gather_replicas("a step's metrics", self._pack(parts)))
            values = {accumulator: accumulator.result() for accumulator in combined.values() if accumulator.weight}
            for accumulator, value in values.items():
                self._show(accumulator, accumulator.step_key, value)
        if to_loggers:
            self.row.update({each.step_key: value for each, value in values.items() if each.logger})

    def publish_epoch(self, accumulators: Accumulators) -> dict[str, float]:
        self.log_traced()
        trainer, results = self._trainer, {}
        own = self._pack(accumulator for accumulator in accumulators.values() if accumulator.on_epoch)
        for name, total in merge(trainer.strategy.communicator.gather_replicas("an epoch's metrics", own)).items():
            if total.metric is not None:
                metric = accumulators[name].metric if name in accumulators else None
                metric = torchmetrics.find(trainer.lightning_module, total.metric, name) if metric is None else metric
                accumulators.setdefault(name, total).metric = metric  # So that this rank resets it too.
                entries = list(_entries(total, metric.compute()))
            else:
                entries = [(total, total.result())] if total.weight else []
            for part, value in entries:
                self._show(part, part.epoch_key, float(value))
                if part.logger:
                    self.row[part.epoch_key] = results[part.epoch_key] = float(value)
        return results

    def write_row(self, step: int | None = None) -> None:
        """By default, under the latest optimizer step."""
        if not self.row:
            return
        trainer, row = self._trainer, self.row
        self.row = {}
        self.logged.update(row)
        if trainer.is_global_zero and trainer.loggers:
            values = {name: float(value) for name, value in row.items()}
            step = int(values.pop("step", max(0, self._progress.rounds_stepped - 1) if step is None else step))
            for logger in trainer.loggers:
                logger.log_metrics({**values, "epoch": values.get("epoch", trainer.current_epoch)}, step)

    # Checkpoints.

    def state_dict(self) -> dict[str, Any]:
        """What all ranks have in common."""
        return {
            "callback_metrics": dict(self.latest),
            "metric_origins": {name: astuple(origin) for name, origin in self.origins.items()},
            "evaluation_steps": dict(self.evaluation_steps),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.latest.update(state["callback_metrics"])
        self.origins.update({name: Origin(*origin) for name, origin in state.get("metric_origins", {}).items()})
        self.evaluation_steps.update(state["evaluation_steps"])

    def epoch_state_dict(self) -> dict[str, Any]:
        """This rank's sums in the training epoch so far."""
        return {
            "batch_metrics": self._pack(self.of_training_batches.values()),
            "epoch_metrics": self._pack(self.of_training_hooks.values()),
            "torchmetrics": torchmetrics.snapshot(self._trainer.lightning_module),
        }

    def load_epoch_state_dicts(self, shares: list[dict[str, Any]]) -> None:
        """Take over the sums of several ranks."""
        module = self._trainer.lightning_module
        for target, key in ((self.of_training_batches, "batch_metrics"), (self.of_training_hooks, "epoch_metrics")):
            target.clear()
            target.update(merge([share[key] for share in shares]))
            for accumulator in target.values():
                if accumulator.metric is not None:
                    accumulator.metric = torchmetrics.find(module, accumulator.metric, accumulator.name)
        torchmetrics.restore(module, [share["torchmetrics"] for share in shares])

    def _pack(self, accumulators: Iterable[Accumulator]) -> list[dict[str, Any]]:
        module = self._trainer.lightning_module
        return [
            {**each.state_dict(), "metric": None if each.metric is None else torchmetrics.path(module, each.metric)}
            for each in accumulators
        ]


def _entries(accumulator: Accumulator, computed: Any) -> Iterator[tuple[Accumulator, Value]]:
    """What a torchmetrics object computed: one number, or a dict, each of whose entries gets a name of its own."""
    if not isinstance(computed, Mapping):
        yield accumulator, _scalar(accumulator.name, computed)
        return
    for key, value in computed.items():
        part = accumulator.empty_copy(f"/{key}")
        if isinstance(value, Mapping) or (isinstance(value, Tensor) and value.numel() == 1):
            yield from _entries(part, value)
        else:
            warn(f"{part.name!r} is not one number, so it is not logged. The metric's other entries are.")


def _scalar(name: str, value: Any) -> Value:
    if not isinstance(value, Tensor) or value.numel() != 1:
        what = f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise MisconfigurationException(f"self.log({name!r}) got {what}, not one number. Log its mean or its parts.")
    return value.item() if value.is_cpu else as_scalar(value)


def _number(name: str, value: Any) -> float:
    if isinstance(value, numbers.Real) or (getattr(value, "size", None) == 1 and hasattr(value, "item")):
        return float(value if isinstance(value, numbers.Real) else value.item())
    hint = "Use log_dict for several values." if isinstance(value, dict) else "Log a number, a tensor or a metric."
    raise MisconfigurationException(f"self.log({name!r}) got a {type(value).__name__}. {hint}")
