"""What can be read from a Trainer."""

import math
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch

from accel.callbacks import Checkpoint, EarlyStopping, GradientAccumulationScheduler, ProgressBar
from accel.errors import missing_attribute
from accel.loggers import Logger
from accel.trainer.calls import overrides
from accel.trainer.module import Module

if TYPE_CHECKING:
    from accel.callbacks import Callback
    from accel.engine.plan import Plan
    from accel.strategies import Strategy
    from accel.trainer.predictions import Predictions
    from accel.trainer.run_state import RunState
    from accel.trainer.states import TrainerState


def _in_stage(stage: str) -> Any:
    """Whether the run is in this stage. Libraries also set it, around a pass of their own."""

    def enter(trainer: Any, is_in: bool) -> None:
        if is_in or trainer.state.stage == stage:
            trainer.state.stage = stage if is_in else None

    return property(lambda trainer: trainer.state.stage == stage, enter)


class TrainerProperties:
    run_state: "RunState"
    """What accel's own loops and callbacks share. It is not public."""
    strategy: "Strategy"
    state: "TrainerState"
    callbacks: "list[Callback]"
    default_root_dir: str
    max_epochs: int | None
    max_steps: int
    accumulate_grad_batches: int
    limit_val_batches: float
    num_sanity_val_steps: float

    # The hardware.

    @property
    def plan(self) -> "Plan":
        """What was made of the request and the hardware, with the reason for each substitution."""
        return self.run_state.engine.plan

    @property
    def precision(self) -> str:
        """The full name of the precision in use, which may differ from the request."""
        return self.plan.precision

    @property
    def global_rank(self) -> int:
        """This process's place among all, from 0."""
        return self.strategy.global_rank

    @property
    def local_rank(self) -> int:
        """This process's place on its node."""
        return self.strategy.local_rank

    @property
    def node_rank(self) -> int:
        """This node's place among the nodes."""
        return self.strategy.node_rank

    @property
    def world_size(self) -> int:
        """The number of processes on all nodes."""
        return self.strategy.world_size

    @property
    def is_global_zero(self) -> bool:
        """Whether this is rank 0."""
        return self.strategy.global_rank == 0

    @property
    def num_nodes(self) -> int:
        """The number of machines."""
        return self.plan.num_nodes

    @property
    def num_devices(self) -> int:
        """The number of devices on this node."""
        return len(self.plan.devices)

    @property
    def device_ids(self) -> list[int]:
        """The indices of this node's devices."""
        devices = map(torch.device, self.plan.devices)
        return [place if device.index is None else device.index for place, device in enumerate(devices)]

    # Where the run stands.

    @property
    def lightning_module(self) -> Module:
        """The module of the latest run. None before the first run or `strategy.connect`."""
        return self.strategy.lightning_module

    model = lightning_module
    """Another name for `lightning_module`."""

    @property
    def global_step(self) -> int:
        """The optimizer steps so far, skipped ones included. With several optimizers, those of each count."""
        return self.run_state.progress.global_step

    @property
    def current_epoch(self) -> int:
        """The epochs that have ended, which is the index of the running one."""
        return self.run_state.progress.epoch

    @property
    def fit_loop(self) -> Any:
        """The limits and counters, in Lightning's arrangement.

        It has `max_epochs`, `min_epochs`, `epoch_loop.max_steps`, `min_steps`, `batch_idx`, `total_batch_idx`,
        `max_batches`, `epoch_progress` and `epoch_loop.batch_progress`. The limits can be set, and so can
        `epoch_progress.current.completed`, between epochs; `epoch_progress.reset()` sets it to 0.
        """
        from accel.compat.fit_loop import FitLoop

        return FitLoop(self)  # type: ignore[arg-type]

    @property
    def predict_loop(self) -> "Predictions":
        """During `predict`, this rank's predictions and their samples' indices."""
        return self.run_state.predictions

    @property
    def is_last_batch(self) -> bool:
        """Whether the current training batch is the epoch's last."""
        return self.run_state.progress.is_last_batch

    @property
    def is_padding_batch(self) -> bool:
        """Whether this rank has run out of batches and is running a padding batch, which counts for nothing."""
        return self.strategy.is_padding

    training, sanity_checking = _in_stage("train"), _in_stage("sanity_check")
    validating, testing, predicting = _in_stage("validate"), _in_stage("test"), _in_stage("predict")

    @property
    def evaluating(self) -> bool:
        """Whether `validating` or `testing` is true."""
        return self.validating or self.testing

    @property
    def interrupted(self) -> bool:
        """Whether an exception or a signal ended the latest run."""
        return self.state.status == "interrupted"

    # The data.

    def _counts(self, split: str) -> list[float]:
        return (
            [stream.num_batches for stream in self.run_state.data.built.get(split, ())]
            if self.run_state.has_module
            else []
        )

    def _loaders(self, split: str) -> Any:
        return self.run_state.data.loaders.get(split) if self.run_state.has_module else None

    @property
    def num_training_batches(self) -> float:
        """Each rank's batches in an epoch. Infinite if the loader has no length, or has not been asked for yet."""
        return next(iter(self._counts("train")), math.inf)

    @property
    def num_val_batches(self) -> list[float]:
        """Each rank's batches from each validation loader. Empty until the run has asked for them."""
        return self._counts("val")

    @property
    def num_sanity_val_batches(self) -> list[float]:
        """The batches that the sanity check takes from each validation loader."""
        return [min(self.num_sanity_val_steps, count) for count in self._counts("val")]

    @property
    def num_test_batches(self) -> list[float]:
        """Like `num_val_batches`, for the test loaders."""
        return self._counts("test")

    @property
    def num_predict_batches(self) -> list[float]:
        """Like `num_val_batches`, for the prediction loaders."""
        return self._counts("predict")

    @property
    def train_dataloader(self) -> Any:
        """The training loader or loaders, as they were given. None until the run has asked for them."""
        return self._loaders("train")

    @property
    def val_dataloaders(self) -> Any:
        """Like `train_dataloader`, for validation."""
        return self._loaders("val")

    @property
    def test_dataloaders(self) -> Any:
        """Like `train_dataloader`, for `test`."""
        return self._loaders("test")

    @property
    def predict_dataloaders(self) -> Any:
        """Like `train_dataloader`, for `predict`."""
        return self._loaders("predict")

    @property
    def estimated_stepping_batches(self) -> Any:
        """The optimizer steps that `fit` will take; infinite if no known number limits them."""
        limit = math.inf if self.max_steps == -1 else self.max_steps
        if self.max_epochs in (None, -1):
            return limit
        batches = sum(stream.num_batches for stream in self.run_state.data.streams("train"))
        if batches == math.inf:
            return limit
        epochs, sizes = max(self.max_epochs or 0, 1), {0: self.accumulate_grad_batches}
        for scheduler in self._callbacks_of(GradientAccumulationScheduler):
            sizes = {start: scheduler.get_accumulate_grad_batches(start) for start in scheduler.epochs}
        spans = pairwise([*(start for start in sizes if start < epochs), epochs])
        return min(limit, sum(math.ceil(batches / sizes[start]) * (end - start) for start, end in spans))

    @property
    def enable_validation(self) -> bool:
        """Whether `fit` validates: there is a `validation_step`, data for it, and a limit above 0."""
        has_step = overrides(self.run_state.module, "validation_step", Module)
        return has_step and bool(self.limit_val_batches) and self.run_state.data.has("val")

    # Metrics, loggers and callbacks.

    @property
    def callback_metrics(self) -> dict[str, Any]:
        """The latest value of each metric, as a tensor. A callback's `monitor` names one of these."""
        self.run_state.metrics.log_traced()  # A compiled step may read what it has just logged.
        return self.run_state.metrics.latest

    @property
    def logged_metrics(self) -> dict[str, Any]:
        """The latest value of each metric that is meant for the loggers."""
        return {name: torch.as_tensor(value) for name, value in self.run_state.metrics.logged.items()}

    @property
    def progress_bar_metrics(self) -> dict[str, float]:
        """The latest values logged with `prog_bar=True`. Reading them waits for the device."""
        self.run_state.metrics.log_traced()
        return {name: float(value) for name, value in self.run_state.metrics.bar.items()}

    @property
    def loggers(self) -> list[Logger]:
        """All loggers. It can be set."""
        return self._loggers

    @loggers.setter
    def loggers(self, loggers: list[Logger] | None) -> None:
        self._loggers = [] if loggers is None else loggers

    @property
    def logger(self) -> Logger | None:
        """The first logger, or None. Setting it replaces all."""
        return self.loggers[0] if self.loggers else None

    @logger.setter
    def logger(self, logger: Logger | None) -> None:
        self.loggers = [logger] if logger else []

    @property
    def log_dir(self) -> str:
        """The first logger's folder, or else `default_root_dir`."""
        return (self.logger and (self.logger.log_dir or self.logger.save_dir)) or self.default_root_dir

    if not TYPE_CHECKING:  # It would make every misspelt attribute look fine.

        def __getattr__(self, name: str) -> Any:
            if name in ("_accelerator_connector", "_logger_connector"):
                from accel.compat.attributes import BY_CLASS

                return BY_CLASS["Trainer"][name](self)
            return missing_attribute(self, name)

    def _callbacks_of(self, kind: type) -> list[Any]:
        return [callback for callback in self.callbacks if isinstance(callback, kind)]

    @property
    def checkpoint_callbacks(self) -> list[Any]:
        """The callbacks that save checkpoints."""
        return self._callbacks_of(Checkpoint)

    @property
    def checkpoint_callback(self) -> Any:
        """The first of `checkpoint_callbacks`, or None."""
        return next(iter(self.checkpoint_callbacks), None)

    @property
    def early_stopping_callback(self) -> Any:
        """The first `EarlyStopping`, or None."""
        return next(iter(self._callbacks_of(EarlyStopping)), None)

    @property
    def progress_bar_callback(self) -> Any:
        """The progress bar, or None."""
        return next(iter(self._callbacks_of(ProgressBar)), None)
