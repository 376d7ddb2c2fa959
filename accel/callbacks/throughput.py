"""Logs how many batches, samples, items and operations go through in a second."""

import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from accel.callbacks.base import Callback
from accel.errors import MisconfigurationException

if TYPE_CHECKING:
    from accel.trainer.module import Module
    from accel.trainer.trainer import Trainer

_RATES = {
    "batches": "batches_per_sec",
    "samples": "samples_per_sec",
    "lengths": "items_per_sec",
    "flops": "flops_per_sec",
}


class _Meter:
    """The counts of one stage, and a clock that runs only during that stage."""

    def __init__(self) -> None:
        self.totals: dict[str, float] = {"time": 0.0, "batches": 0, "samples": 0}
        self.readings = deque([dict(self.totals)])
        self.since = time.perf_counter()

    def add(self, name: str, amount: float) -> None:
        self.totals[name] = self.totals.get(name, 0) + amount

    def read_clock(self, trainer: "Trainer") -> None:
        trainer.accelerator.synchronize(trainer.strategy.root_device)
        now = time.perf_counter()
        self.add("time", now - self.since)
        self.since = now


class ThroughputMonitor(Callback):
    """Logs totals, such as `train/samples`, and rates, such as `train/device/samples_per_sec`.

    With several ranks it adds `train/samples_per_sec`: rank 0's rate times the replicas. A module with
    `flops_per_batch` also gets `flops_per_sec`. Validation is left out of the training time. It waits for the device
    only when it logs, and before a validation.

    Unlike Lightning's, it has rates from the first row, logs an evaluation once, and has no table of peak FLOPs.

    Args:
        batch_size_fn: Counts a batch's samples.
        length_fn: Counts a batch's items, such as tokens.
        window_size: The batches over which a rate is taken.
        separator: Joins the parts of a name.
        available_flops: The device's peak, of which `mfu` is the share in use.
    """

    def __init__(
        self,
        batch_size_fn: Callable[[Any], int],
        length_fn: Callable[[Any], int] | None = None,
        *,
        window_size: int = 100,
        separator: str = "/",
        available_flops: float | None = None,
    ) -> None:
        if window_size < 2:
            raise MisconfigurationException(f"ThroughputMonitor: `window_size` is {window_size}; use 2 or more.")
        self.batch_size_fn = batch_size_fn
        self.length_fn = length_fn
        self.available_flops = available_flops
        self._window_size = window_size
        self._separator = separator
        self._train = self._evaluation = _Meter()

    def state_dict(self) -> dict[str, Any]:
        return dict(self._train.totals)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._train.totals.update(state_dict)

    def on_train_start(self, trainer: "Trainer", pl_module: "Module") -> None:
        if trainer.global_step == 0:
            self._train = _Meter()
        self._train.readings = deque([dict(self._train.totals)])
        self._train.since = time.perf_counter()

    def on_train_batch_end(
        self, trainer: "Trainer", pl_module: "Module", outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._count(self._train, trainer, pl_module, batch)
        if trainer.run_state.is_logging_step:
            self._log(self._train, trainer, "train")

    def _on_evaluation_start(self, trainer: "Trainer", pl_module: "Module") -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._train.read_clock(trainer)
        self._evaluation = _Meter()

    def _on_evaluation_batch_end(
        self, trainer: "Trainer", pl_module: "Module", outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._count(self._evaluation, trainer, pl_module, batch)

    def _on_evaluation_epoch_end(self, trainer: "Trainer", pl_module: "Module") -> None:
        if not trainer.sanity_checking:
            self._log(self._evaluation, trainer, "test" if trainer.state.fn == "test" else "validate")

    on_validation_start = on_test_start = on_predict_start = _on_evaluation_start
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _on_evaluation_batch_end
    on_validation_epoch_end = on_test_epoch_end = _on_evaluation_epoch_end

    def on_predict_epoch_end(self, trainer: "Trainer", pl_module: "Module") -> None:
        self._log(self._evaluation, trainer, "predict")
        trainer.run_state.metrics.write_row()  # Prediction has no row of its own.

    def on_validation_end(self, trainer: "Trainer", pl_module: "Module") -> None:
        self._train.since = time.perf_counter()

    def _count(self, meter: _Meter, trainer: "Trainer", pl_module: "Module", batch: Any) -> None:
        if trainer.is_padding_batch:
            return
        meter.add("batches", 1)
        meter.add("samples", self.batch_size_fn(batch))
        if self.length_fn:
            meter.add("lengths", self.length_fn(batch))
        if flops := getattr(pl_module, "flops_per_batch", None):
            meter.add("flops", flops)

    def _log(self, meter: _Meter, trainer: "Trainer", stage: str) -> None:
        meter.read_clock(trainer)
        now, readings = {name: float(total) for name, total in meter.totals.items()}, meter.readings
        while len(readings) > 1 and now["batches"] - readings[0]["batches"] > self._window_size:
            readings.popleft()
        then = readings[0]
        readings.append(now)
        values = {name: total for name, total in now.items() if name != "flops"}
        for name in _RATES.keys() & now.keys():
            rate = (now[name] - then.get(name, 0)) / max(now["time"] - then["time"], 1e-9)
            values[f"device{self._separator}{_RATES[name]}"] = rate
            if trainer.world_size > 1:
                values[_RATES[name]] = rate * trainer.strategy.communicator.topology.replicas
            if name == "flops" and self.available_flops:
                values[f"device{self._separator}mfu"] = rate / self.available_flops
        trainer.run_state.metrics.record({f"{stage}{self._separator}{name}": value for name, value in values.items()})
