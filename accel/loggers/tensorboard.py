"""Logs to TensorBoard's event files."""

import os
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any

from accel.checkpoint.storage import any_path
from accel.errors import check_path
from accel.loggers.base import Silent, flat, is_rank_zero, prefixed, require, unlogged
from accel.loggers.folder import FolderLogger, one_folder
from accel.loggers.mirror import Mirror
from accel.notices import warn

_EVENTS = "events.out.tfevents.*"


class TensorBoardLogger(FolderLogger):
    """Writes TensorBoard's event files to `save_dir/name/version_N/sub_dir`.

    Args:
        save_dir: A folder or a URL.
        name: The experiment's folder in it.
        version: A number N for `version_N`, or a folder's name. By default the next number, or that of a resumed run.
        log_graph: Record the model's graph, from its `example_input_array`.
        default_hp_metric: Log `hp_metric` as -1 with the hyperparameters, which TensorBoard lists only beside a metric.
        prefix: Goes before each metric's name, with a hyphen.
        sub_dir: A folder inside the version's.
        root_dir: Fabric's name for `save_dir`.
        storage_options: fsspec's options for the URL.
        **kwargs: For torch's `SummaryWriter`.
    """

    def __init__(
        self,
        save_dir: str | os.PathLike[str] | None = None,
        name: str | None = "lightning_logs",
        version: int | str | None = None,
        log_graph: bool = False,
        default_hp_metric: bool = True,
        prefix: str = "",
        sub_dir: str | os.PathLike[str] | None = None,
        *,
        root_dir: str | os.PathLike[str] | None = None,
        storage_options: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        require("tensorboard", "TensorBoardLogger")
        super().__init__(one_folder(save_dir, root_dir), name, version, storage_options)
        self._logs_graph = log_graph
        self._default_hp_metric = default_hp_metric
        self._prefix = prefix
        check_path(sub_dir or "")
        self._sub_dir = sub_dir
        self._options = {key: value for key, value in kwargs.items() if value is not None}  # As a saved config has.
        self._writer: Any = None
        self._mirror: Mirror | None = None
        self._had_events: bool | None = None
        self._resumed_step: int | None = None
        self._last_steps: dict[str, int] = {}

    @property
    def log_dir(self) -> str:
        return str(self._folder(self.version) / (self._sub_dir or ""))

    @property
    def experiment(self) -> Any:
        """The `SummaryWriter`."""
        if not is_rank_zero():
            return Silent()
        if self._writer is None:
            from torch.utils.tensorboard import SummaryWriter

            self._claim()
            # TensorBoard hides the steps from a restart mark on. It ignores a log's first mark, so a new log gets one.
            has_events = self._has_events() if self._had_events is None else self._had_events
            purge_step, self._had_events = self._resumed_step if has_events else 0, None
            self._mirror = Mirror(self.log_dir)
            self._writer = SummaryWriter(str(self._mirror.open()), **{"purge_step": purge_step, **self._options})
            self._resumed_step = None
        return self._writer

    def agree_on_version(self, broadcast: Callable[[Any], Any]) -> None:
        super().agree_on_version(broadcast)
        if is_rank_zero() and self._writer is None:  # Now, so that a store's outage cannot fail the first value.
            self._had_events = self._has_events()

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        for name, value in unlogged(prefixed(metrics, self._prefix), step, self._last_steps).items():
            write = self.experiment.add_scalars if isinstance(value, dict) else self.experiment.add_scalar
            write(name, value, step)
        if self._mirror and self._mirror.is_due:
            self.save()

    def log_hyperparams(self, params: Any, metrics: Any = None, step: int | None = None) -> None:
        """Record the hyperparameters, beside `metrics` at `step`: a dict, or one value for `hp_metric`."""
        from torch.utils.tensorboard.summary import hparams

        self._write_hparams(params)
        if not isinstance(metrics, dict):
            unset = {"hp_metric": -1} if self._default_hp_metric else {}
            metrics = unset if metrics is None else {"hp_metric": metrics}
        if metrics and is_rank_zero():  # TensorBoard lists hyperparameters only beside a metric.
            self.log_metrics(metrics, step)
            values = {name: v if isinstance(v, int | float) else str(v) for name, v in flat(params).items()}
            for summary in hparams(values, prefixed(metrics, self._prefix)):
                self.experiment.file_writer.add_summary(summary, step)

    def log_graph(self, model: Any, input_array: Any = None) -> None:
        if not self._logs_graph:
            return
        example = model.example_input_array if input_array is None else input_array
        if example is None:
            warn("TensorBoardLogger logs no graph: set the module's `example_input_array`.")
        else:
            self.experiment.add_graph(model, model.transfer_batch_to_device(example, model.device, 0))

    def save(self) -> None:
        if self._writer is not None:
            self._writer.flush()
        if self._mirror:
            self._mirror.push()

    def finalize(self, status: str) -> None:
        if self._writer is not None:
            self._writer.close()
        if self._mirror:
            self._mirror.close()
        self._writer, self._mirror, self._last_steps = None, None, {}

    def resume(self, state: dict[str, Any], step: int) -> None:
        from tensorboard.backend.event_processing.event_accumulator import SCALARS, EventAccumulator

        self.finalize("resumed")
        if is_rank_zero() and self._rejoin(state) and self._has_events():
            self._resumed_step = step
            # The step before `step` stays in the log, and its validation may run again.
            with closing(Mirror(self.log_dir, fetch=_EVENTS)) as mirror:
                events = EventAccumulator(str(mirror.open()), size_guidance={SCALARS: 0}).Reload()
            for tag in events.Tags()[SCALARS]:
                self._last_steps[tag] = max((e.step for e in events.Scalars(tag) if e.step < step), default=-1)

    def _has_events(self) -> bool:
        return any(any_path(self.log_dir).glob(_EVENTS))
