"""Progress on stderr: a live bar on a terminal or in a notebook, plain lines anywhere else."""

import math
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from accel.callbacks.base import Callback
from accel.callbacks.notebook import NotebookBars
from accel.errors import MisconfigurationException
from accel.notices import notice, printable, safe_print

if TYPE_CHECKING:
    from accel.callbacks.terminal import LiveBars
    from accel.trainer.module import Module
    from accel.trainer.trainer import Trainer

_SECONDS_BETWEEN_LINES = 30.0
_MOST_REDRAWS_A_SECOND = 10


class ProgressBar(Callback):
    """The base of progress bars. The Trainer adds none of its own when it is given a subclass of this."""

    _trainer: "Trainer | None" = None

    @property
    def trainer(self) -> "Trainer":
        """The Trainer, from `setup` on."""
        if self._trainer is None:
            raise MisconfigurationException(f"{type(self).__name__} has no Trainer until a run has started.")
        return self._trainer

    @property
    def total_train_batches(self) -> float:
        """The batches in an epoch; infinite where that is not known."""
        return self.trainer.num_training_batches

    @property
    def total_val_batches(self) -> float:
        """The batches of all validation loaders together."""
        return _total(self.trainer.num_val_batches)

    def setup(self, trainer: "Trainer", pl_module: "Module", stage: str) -> None:
        self._trainer = trainer
        if not trainer.is_global_zero:
            self.disable()

    def disable(self) -> None:
        """Show nothing. Called on all ranks but the first."""

    def enable(self) -> None:
        """Undo `disable`."""

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Print without breaking the bar."""
        safe_print(*args, **kwargs)

    def get_metrics(self, trainer: "Trainer", pl_module: "Module") -> dict[str, Any]:
        """What to show beside the bar: the values logged with `prog_bar=True`."""
        return dict(trainer.progress_bar_metrics)


@dataclass
class Task:
    """One pass over the data."""

    title: str
    total: float
    done: int = 0
    metrics: str = ""
    first: int = 0
    started: float = 0.0
    ended: float | None = None
    paused: float = 0.0

    def status(self) -> str:
        elapsed = (self.ended or time.monotonic()) - self.started
        rate = (self.done - self.first) / max(elapsed - self.paused, 1e-9)
        parts = [f"{self.done}/{self.total:.0f}" if math.isfinite(self.total) else f"{self.done}", _clock(elapsed)]
        if rate:
            parts.append(f"{rate:.1f} it/s" if rate >= 1 else f"{1 / rate:.1f} s/it")
            if self.done < self.total < math.inf:
                parts.append(f"{_clock((self.total - self.done) / rate)} left")
        return "  ".join(parts)

    def __str__(self) -> str:
        return f"{self.title}: {self.status()}  {self.metrics}".rstrip()


class RichProgressBar(ProgressBar):
    """Shows rate, time left and metrics. It redraws by the clock, so a step costs it one look at the time.

    It goes to stderr, without Lightning's `v_num`. On a terminal, what you print appears above it, and in a notebook it
    needs no widgets. Elsewhere it writes a plain line for each epoch, and one every 30 seconds. Reading a metric waits
    for the device, so it does that only on logging steps and after an epoch or a validation.

    Args:
        refresh_rate: The redraws in a second, of which it makes ten at most. 0 hides the bar.
        leave: Keep a line for each epoch on a terminal too.
        theme: Only its `metrics_format` and `metrics_text_delimiter` are used.
        console_kwargs: For rich's `Console`.
    """

    def __init__(
        self,
        refresh_rate: float = 100,
        leave: bool = False,
        theme: Any = None,
        console_kwargs: dict[str, Any] | None = None,
    ) -> None:
        self.refresh_rate, self.theme = refresh_rate, theme
        style = theme if isinstance(theme, Mapping) else getattr(theme, "__dict__", {})
        self._format, self._delimiter = style.get("metrics_format", ".4g"), style.get("metrics_text_delimiter", "  ")
        if theme is not None:
            notice("The progress bar takes its `theme`'s metrics_format and delimiter, and keeps its own colours.")
        self._batches_per_draw = 1
        self._is_enabled = refresh_rate > 0
        self._redraw_seconds = 1 / min(refresh_rate if refresh_rate > 0 else 1, _MOST_REDRAWS_A_SECOND)
        self._leave = leave
        self._console_kwargs = console_kwargs or {}
        self._bars: LiveBars | NotebookBars | None = None
        self._train: Task | None = None
        self._evaluation: Task | None = None
        self._epoch_started = 0.0
        self._next_draw = self._next_reading = math.inf

    @property
    def is_enabled(self) -> bool:
        """Whether the bar is shown."""
        return self._is_enabled

    def disable(self) -> None:
        self._is_enabled = False
        self._close()

    def enable(self) -> None:
        self._is_enabled = True

    def on_train_start(self, trainer: "Trainer", pl_module: "Module") -> None:
        self._train, self._epoch_started = None, time.monotonic()

    def on_train_epoch_start(self, trainer: "Trainer", pl_module: "Module") -> None:
        self._report_epoch(trainer, pl_module, keep=self._leave or not self._bars)
        self._epoch_started = time.monotonic()
        self._begin_epoch(trainer, first=0, done=0)

    def on_train_batch_end(
        self, trainer: "Trainer", pl_module: "Module", outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        task = self._train or self._begin_epoch(trainer, batch_idx, batch_idx + 1)  # A resumed epoch has no start.
        task.done = batch_idx + 1
        now = time.monotonic()
        # Reading a metric waits for the device. On a logging step, the loggers do that anyway.
        if now >= self._next_reading and trainer.run_state.is_logging_step:
            task.metrics = self._read_metrics(trainer, pl_module)
            self._next_reading = now + self._redraw_seconds
        if now >= self._next_draw and not task.done % self._batches_per_draw:
            self._draw()

    def on_train_epoch_end(self, trainer: "Trainer", pl_module: "Module") -> None:
        if self._train:  # Its line waits for what the module logs in its own hook, which comes after this one.
            self._train.ended = time.monotonic()

    def on_train_end(self, trainer: "Trainer", pl_module: "Module") -> None:
        self._report_epoch(trainer, pl_module, keep=False)
        self._close(kept=self._train)

    def on_validation_start(self, trainer: "Trainer", pl_module: "Module") -> None:
        if trainer.sanity_checking:
            self._begin_evaluation("Sanity check", trainer.num_sanity_val_batches)
        else:
            self._begin_evaluation("Validation", trainer.num_val_batches)

    def on_test_start(self, trainer: "Trainer", pl_module: "Module") -> None:
        self._begin_evaluation("Test", trainer.num_test_batches)

    def on_predict_start(self, trainer: "Trainer", pl_module: "Module") -> None:
        self._begin_evaluation("Prediction", trainer.num_predict_batches)

    def _on_evaluation_batch_end(self, *_: Any, **__: Any) -> None:
        if self._evaluation:
            self._evaluation.done += 1
            if time.monotonic() >= self._next_draw and not self._evaluation.done % self._batches_per_draw:
                self._draw()

    def _on_evaluation_end(self, trainer: "Trainer", pl_module: "Module") -> None:
        task, self._evaluation = self._evaluation, None
        if self._train and task:
            self._train.paused += time.monotonic() - task.started
            self._train.ended = None
            if self._is_enabled:
                self._train.metrics = self._read_metrics(trainer, pl_module)
            return
        self._close(kept=task if trainer.state.fn != "fit" else None)

    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _on_evaluation_batch_end
    on_validation_end = on_test_end = on_predict_end = _on_evaluation_end

    def on_exception(self, trainer: "Trainer", pl_module: "Module", exception: BaseException) -> None:
        self._close()

    def teardown(self, trainer: "Trainer", pl_module: "Module", stage: str) -> None:
        self._close()

    def _report_epoch(self, trainer: "Trainer", pl_module: "Module", keep: bool) -> None:
        if self._train and self._is_enabled:
            self._train.metrics = self._read_metrics(trainer, pl_module)
            if keep:
                _write(str(self._train))

    def _begin_epoch(self, trainer: "Trainer", first: int, done: int) -> Task:
        total = trainer.num_training_batches
        if trainer.max_steps > 0 and trainer.lightning_module.automatic_optimization:
            window = trainer.accumulate_grad_batches
            total = min(total, done - done % window + (trainer.max_steps - trainer.global_step) * window)
        last = f"/{epochs - 1}" if (epochs := trainer.max_epochs or 0) > 0 else ""
        metrics = self._train.metrics if self._train else ""
        self._train = Task(f"Epoch {trainer.current_epoch}{last}", total, done, metrics, first, self._epoch_started)
        self._open()
        return self._train

    def _begin_evaluation(self, title: str, batches: Any) -> None:
        self._evaluation = Task(title, _total(batches), started=time.monotonic())
        if self._train:
            self._train.ended = self._evaluation.started  # Its clock stands still meanwhile.
        else:
            self._open()

    def _open(self) -> None:
        if not self._is_enabled:
            return
        if self._bars is None and not self._console_kwargs:
            self._bars, self._next_draw = NotebookBars.start(), 0.0
        if self._bars is None and (sys.stderr.isatty() or self._console_kwargs):
            from accel.callbacks.terminal import LiveBars

            self._bars = LiveBars.start(self._console_kwargs)
            self._next_draw = 0.0
        if self._bars is None:
            self._next_draw = time.monotonic() + _SECONDS_BETWEEN_LINES
        self._next_reading = 0.0

    def _draw(self) -> None:
        tasks = [task for task in (self._train, self._evaluation) if task]
        if self._bars:
            self._bars.draw(tasks)
        else:
            _write(str(tasks[-1]))
        self._next_draw = time.monotonic() + (self._redraw_seconds if self._bars else _SECONDS_BETWEEN_LINES)

    def _close(self, kept: Task | None = None) -> None:
        kept = kept if self._is_enabled else None
        if isinstance(self._bars, NotebookBars):
            self._bars.stop(kept)
        else:
            if self._bars:
                self._bars.stop()
            if kept:
                _write(str(kept))
        self._bars = self._train = self._evaluation = None
        self._next_draw = self._next_reading = math.inf

    def _read_metrics(self, trainer: "Trainer", pl_module: "Module") -> str:
        metrics = self.get_metrics(trainer, pl_module).items()
        parts = (f"{k}={v:{self._format}}" if isinstance(v, float) else f"{k}={v}" for k, v in metrics)
        return printable(self._delimiter.replace("\n", "  ").join(parts))


class TQDMProgressBar(RichProgressBar):
    """Lightning's other bar, for code that names it. It looks the same as `RichProgressBar`.

    Args:
        refresh_rate: Redraw only at every n-th batch. 0 hides the bar.
        process_position: Refused unless 0: only rank 0 shows a bar.
        leave: Keep a line for each epoch on a terminal too.
    """

    def __init__(self, refresh_rate: int = 1, process_position: int = 0, leave: bool = False) -> None:
        if process_position:
            raise MisconfigurationException("TQDMProgressBar has no `process_position`; only rank 0 shows a bar.")
        super().__init__(_MOST_REDRAWS_A_SECOND if refresh_rate > 0 else 0, leave)
        self.refresh_rate, self._batches_per_draw = refresh_rate, max(refresh_rate, 1)


def _write(line: str) -> None:
    safe_print(line, file=sys.stderr, flush=True)


def _total(batches: Any) -> float:
    return sum(batches) if isinstance(batches, list | tuple) else batches


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"
