"""`self.log`: values per step and per epoch, weighted by batch size and combined over the ranks."""

import numbers
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from accel.data.batches import guess_batch_size
from accel.errors import MisconfigurationException
from accel.notices import warn
from accel.trainer import torchmetrics

if TYPE_CHECKING:
    from accel.trainer.trainer import Trainer

Value = float | Tensor
_REDUCTIONS = ("mean", "sum", "min", "max")


class Series:
    """One name's values in one epoch. Device values stay on the device until they are published."""

    def __init__(self, name: str, on_step: bool, on_epoch: bool, reduce: str, prog_bar: bool, logger: bool) -> None:
        self.name, self.on_step, self.on_epoch = name, on_step, on_epoch
        self.reduce, self.prog_bar, self.logger = reduce, prog_bar, logger
        self.total: Value = 0.0
        self.weight = 0.0
        self.metric: Any = None
        """A torchmetrics object, or in a copy that travels, its path in the module."""

    def add(self, value: Any, weight: float) -> None:
        """For a mean, `value` is one batch's mean."""
        if self.reduce == "mean":
            value = value * weight
        self.absorb(value, weight)

    def absorb(self, total: Any, weight: float) -> None:
        if not weight:
            return
        if not self.weight:
            self.total = total
        elif self.reduce in ("mean", "sum"):
            self.total = self.total + total
        elif isinstance(total, Tensor):
            self.total = (torch.clamp_min if self.reduce == "max" else torch.clamp_max)(total, self.total)
        else:
            self.total = (max if self.reduce == "max" else min)(float(self.total), total)
        self.weight += weight

    def result(self) -> float:
        return float(self.total) / self.weight if self.reduce == "mean" else float(self.total)

    def key(self, suffix: str) -> str:
        """The name of the "_step" or "_epoch" value."""
        stem, mark, loader = self.name.partition("/dataloader_idx_")
        return f"{stem}{suffix}{mark}{loader}" if self.on_step and self.on_epoch else self.name


Book = dict[str, Series]


class Metrics:
    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer
        self.book: Book | None = None
        """Where `log` writes now; None where logging is not allowed."""
        self.steps_by_default = False
        self.batch: Any = None
        self.in_batch = self.muted = self.wants_sync = False
        self.count: int | None = None
        self.loader_suffix = ""
        self.step: dict[Series, tuple[Value, float]] = {}
        """What was logged in this batch."""
        self.row: dict[str, Value] = {}
        """What goes to the loggers next."""
        self._fresh: dict[str, Value] = {}
        self._latest: dict[str, Any] = {}
        self.logged: dict[str, Any] = {}
        self.bar: dict[str, Value] = {}

    @property
    def latest(self) -> dict[str, Any]:
        """`callback_metrics`. Its tensors are made only when somebody looks."""
        dtype = torch.float64 if self._trainer.precision == "64-true" else torch.float32
        for name, value in self._fresh.items():
            self._latest[name] = value if isinstance(value, Tensor) else torch.tensor(value, dtype=dtype, device="cpu")
        self._fresh.clear()
        return self._latest

    def clear(self) -> None:
        for values in (self.step, self.row, self._fresh, self._latest, self.logged, self.bar):
            values.clear()

    def enter_batch(self, book: Book | None, batch: Any, count: int | None, padding: bool, by_step: bool) -> None:
        self.book, self.batch, self.count, self.muted = book, batch, count, padding
        self.in_batch, self.steps_by_default = True, by_step
        self.step.clear()

    def enter_hooks(self, book: Book | None) -> None:
        self.book, self.batch, self.muted, self.in_batch, self.loader_suffix = book, None, False, False, ""

    # Taking values in.

    def log(self, name: str, value: Any, batch_size: int | None, options: tuple[Any, ...]) -> None:
        book = self.book
        if book is None:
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
        series = book.get(name) or book.setdefault(name, self._new_series(name, *options[:5]))
        if isinstance(value, Tensor):
            value = _scalar(name, value)
        elif torchmetrics.is_metric(value):
            series.metric = value
            if not series.on_step:
                return
            value = _scalar(name, torchmetrics.batch_value(name, value))
        else:
            value = _number(name, value)
        weight = float(batch_size) if batch_size is not None else self._batch_size(series) if self.in_batch else 1
        if series.on_epoch and series.metric is None:
            series.add(value, weight)
        if series.on_step:
            self.wants_sync |= sync_dist
            self.step[series] = value, weight
            self._show(series, "_step", value)
        elif not self.in_batch:
            self._fresh[name] = value  # The next hook can read it; the combined value follows.

    def _new_series(
        self, name: str, prog_bar: bool, logger: bool | None, on_step: bool | None, on_epoch: bool | None, fx: Any
    ) -> Series:
        if not isinstance(name, str):
            raise MisconfigurationException(f"A metric's name is a string, not {name!r}.")
        by_step = self.in_batch and self.steps_by_default
        on_step, on_epoch = by_step if on_step is None else on_step, not by_step if on_epoch is None else on_epoch
        if on_step and not self.in_batch:
            raise MisconfigurationException(f"self.log({name!r}, on_step=True) works only in a step or a batch hook.")
        if not on_step and not on_epoch:
            raise MisconfigurationException(f"self.log({name!r}) needs on_step=True or on_epoch=True.")
        reduce = str(getattr(fx, "__name__", fx)).lower().replace("avg", "mean")
        if reduce not in _REDUCTIONS:
            raise MisconfigurationException(
                f"reduce_fx is one of {_REDUCTIONS}, not {fx!r}. Or log a torchmetrics object."
            )
        return Series(name, on_step, on_epoch, reduce, prog_bar, logger is not False)

    def _batch_size(self, series: Series) -> int:
        if self.count is None:
            self.count = guess_batch_size(self.batch)
            if self.count is None:
                if series.on_epoch and series.reduce == "mean":
                    warn(f"The batch holds no tensor to count, so each weighs 1 in {series.name!r}. Pass batch_size.")
                return 1
        return self.count

    def _show(self, series: Series, suffix: str, value: Value) -> None:
        self._fresh[series.name] = value
        key = series.name
        if series.on_step and series.on_epoch:
            key = series.key(suffix)
            self._fresh[key] = value
        if series.prog_bar:
            self.bar[key] = value

    def record(self, values: dict[str, Value]) -> None:
        """Values from a callback, for this step's row."""
        self.row.update(values)
        self._fresh.update(values)

    # Giving values out. All ranks call these together.

    def publish_step(self, combine: bool, to_loggers: bool) -> None:
        values = {series: value for series, (value, _) in self.step.items()}
        if combine and self._trainer.world_size > 1:
            parts = []
            for series, (value, weight) in self.step.items():
                parts.append(Series(series.name, True, series.on_epoch, series.reduce, series.prog_bar, series.logger))
                parts[-1].add(value, weight)
            combined = merge(self._trainer.strategy.communicator.gather("a step's metrics", self.pack(parts)))
            values = {series: series.result() for series in combined.values() if series.weight}
            for series, value in values.items():
                self._show(series, "_step", value)
        if to_loggers:
            self.row.update({series.key("_step"): value for series, value in values.items() if series.logger})

    def publish_epoch(self, book: Book) -> dict[str, float]:
        trainer = self._trainer
        parts = trainer.strategy.communicator.gather(
            "an epoch's metrics", self.pack(s for s in book.values() if s.on_epoch)
        )
        results = {}
        for name, series in merge(parts).items():
            if series.metric is not None:
                own = book[name].metric if name in book else None
                metric = own if own is not None else torchmetrics.find(trainer.lightning_module, series.metric, name)
                book.setdefault(name, series).metric = metric  # So that this rank resets it too.
                value = float(_scalar(name, metric.compute()))
            elif series.weight:
                value = series.result()
            else:
                continue
            self._show(series, "_epoch", value)
            if series.logger:
                self.row[series.key("_epoch")] = results[series.key("_epoch")] = value
        return results

    def write_row(self, step: int) -> None:
        if not self.row:
            return
        trainer, row = self._trainer, self.row
        self.row = {}
        self.logged.update({name: torch.as_tensor(value) for name, value in row.items()})
        if trainer.is_global_zero and trainer.loggers:
            values = {name: float(value) for name, value in row.items()}
            step = int(values.pop("step", step))
            for logger in trainer.loggers:
                logger.log_metrics({**values, "epoch": values.get("epoch", trainer.current_epoch)}, step)

    # Between ranks, and in checkpoints.

    def pack(self, entries: Iterable[Series]) -> list[dict[str, Any]]:
        module = self._trainer.lightning_module
        return [
            {
                **vars(s),
                "total": float(s.total),
                "metric": None if s.metric is None else torchmetrics.path(module, s.metric),
            }
            for s in entries
        ]

    def unpack(self, parts: list[list[dict[str, Any]]]) -> Book:
        book = merge(parts)
        for series in book.values():
            if series.metric is not None:
                series.metric = torchmetrics.find(self._trainer.lightning_module, series.metric, series.name)
        return book


def merge(parts: list[list[dict[str, Any]]]) -> Book:
    book: Book = {}
    for packed in (entry for part in parts for entry in part):
        settings = (packed[key] for key in ("name", "on_step", "on_epoch", "reduce", "prog_bar", "logger"))
        series = book.setdefault(packed["name"], Series(*settings))
        series.absorb(packed["total"], packed["weight"])
        series.metric = packed["metric"]
    return book


def close(book: Book) -> None:
    """Forget the series, and reset their torchmetrics objects."""
    for series in book.values():
        if series.metric is not None:
            series.metric.reset()
    book.clear()


def _scalar(name: str, value: Any) -> Value:
    if not isinstance(value, Tensor) or value.numel() != 1:
        what = f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise MisconfigurationException(f"self.log({name!r}) got {what}, not one number. Log its mean or its parts.")
    if value.is_cpu:
        return value.item()
    # A copy, since the user or the optimizer may change the original in place.
    return value.detach().reshape(()).to(value.dtype if value.dtype == torch.float64 else torch.float32, copy=True)


def _number(name: str, value: Any) -> float:
    if isinstance(value, numbers.Real) or (getattr(value, "size", None) == 1 and hasattr(value, "item")):
        return float(value if isinstance(value, numbers.Real) else value.item())
    hint = "Use log_dict for several values." if isinstance(value, dict) else "Log a number, a tensor or a metric."
    raise MisconfigurationException(f"self.log({name!r}) got a {type(value).__name__}. {hint}")
