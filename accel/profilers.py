"""Where a step's time goes: `Trainer(profiler="simple")` for a table, `"pytorch"` for a trace."""

import os
import shutil
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch

from accel.checkpoint import storage
from accel.errors import MisconfigurationException, missing_attribute
from accel.notices import notice

__all__ = ["PassThroughProfiler", "Profiler", "PyTorchProfiler", "SimpleProfiler"]


class Profiler:
    """The base of profilers. The Trainer wraps "data", "forward", "backward" and "optimizer" in `profile`.

    Args:
        dirpath: The folder or URL for its files. By default the Trainer's `log_dir`.
        filename: Each rank writes its summary to a file with this in its name. By default rank 0's goes to stderr.
    """

    def __init__(self, dirpath: str | os.PathLike[str] | None = None, filename: str | None = None) -> None:
        self.dirpath = storage.any_path(dirpath) if dirpath else None
        self.filename = filename
        self._trainer: Any = None
        self._stage = ""
        self._started: dict[str, AbstractContextManager[Any]] = {}

    if not TYPE_CHECKING:  # It would make every misspelt attribute look fine.
        __getattr__ = missing_attribute

    def setup(self, trainer: Any, stage: str) -> None:
        """Called at the start of a run, with `stage` one of "fit", "validate", "test" and "predict"."""
        self._trainer, self._stage = trainer, stage

    def profile(self, action_name: str) -> AbstractContextManager[Any]:
        """Times a block. A subclass overrides either this, or `start` and `stop`."""
        if type(self).start is Profiler.start or type(self).stop is Profiler.stop:
            return nullcontext()
        return self._from_start_to_stop(action_name)

    @contextmanager
    def _from_start_to_stop(self, action_name: str) -> Iterator[str]:
        self.start(action_name)
        try:
            yield action_name
        finally:
            self.stop(action_name)

    def start(self, action_name: str) -> None:
        """Begin an action that `stop` ends."""
        if action_name in self._started:
            raise MisconfigurationException(f"The action {action_name!r} has been started already. Stop it first.")
        self._started[action_name] = self.profile(action_name)
        self._started[action_name].__enter__()

    def stop(self, action_name: str) -> None:
        """End an action that `start` began."""
        if action_name not in self._started:
            raise MisconfigurationException(f"The action {action_name!r} has not been started.")
        self._started.pop(action_name).__exit__(None, None, None)

    def describe(self) -> None:
        """Show the summary so far."""
        if summary := self.summary():
            notice(summary)

    def step(self) -> None:
        """Called after each batch."""

    def summary(self) -> str:
        """The report so far."""
        return ""

    def teardown(self) -> None:
        """Writes the summary to a file if there is a `filename`, and otherwise shows rank 0's."""
        if self._trainer and (summary := self.summary()):
            if self.filename:
                with storage.writing(self._path(self.filename, ".txt"), durable=False) as file:
                    file.write(f"{summary}\n".encode())
            else:
                notice(summary)
        self._trainer = None

    def _path(self, name: str, suffix: str) -> storage.AnyPath:
        folder = storage.any_path(self.dirpath or self._trainer.log_dir or self._trainer.default_root_dir)
        rank = f"-{self._trainer.global_rank}" if self._trainer.world_size > 1 else ""
        return folder / f"{self._stage}-{name}{rank}{suffix}"


class PassThroughProfiler(Profiler):
    """Measures nothing."""


class SimpleProfiler(Profiler):
    """Times each action, less the actions inside it. It waits for the device each time, which slows the run.

    Unlike Lightning's, it does not time each hook.

    Args:
        dirpath: As for `Profiler`.
        filename: As for `Profiler`.
        extended: Also show each action's calls and its share of the time.
    """

    def __init__(
        self, dirpath: str | os.PathLike[str] | None = None, filename: str | None = None, extended: bool = True
    ) -> None:
        super().__init__(dirpath, filename)
        self._extended = extended
        self._reset()

    def _reset(self) -> None:
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._calls: Counter[str] = Counter()
        self._open = ["other"]
        self._since: float | None = None

    def setup(self, trainer: Any, stage: str) -> None:
        super().setup(trainer, stage)
        self._reset()

    @contextmanager
    def profile(self, action_name: str) -> Iterator[None]:
        if self._stage == "fit" and self._trainer and not self._trainer.training:
            action_name = f"{action_name} (validation)"
        self._add_elapsed()
        self._open.append(action_name)
        try:
            yield
        finally:
            self._add_elapsed()
            self._calls[self._open.pop()] += 1

    def _add_elapsed(self) -> None:
        """Add the time since the last call to the innermost open action."""
        if self._trainer:
            self._trainer.accelerator.synchronize(self._trainer.strategy.root_device)
        now = time.perf_counter()
        if self._since is not None:
            self._seconds[self._open[-1]] += now - self._since
        self._since = now

    def summary(self) -> str:
        total = sum(self._seconds.values())
        if not total:
            return ""
        rows = [("Action", "Mean (ms)", "Total (s)", "Calls", "Share")]
        for action, seconds in sorted(self._seconds.items(), key=lambda item: -item[1]):
            calls = self._calls[action]
            mean = f"{1000 * seconds / calls:.3f}" if calls else ""
            rows.append((action, mean, f"{seconds:.3f}", f"{calls or ''}", f"{seconds / total:.1%}"))
        width = max(len(row[0]) for row in rows)
        end = 5 if self._extended else 3
        lines = (row[0].ljust(width) + "".join(cell.rjust(11) for cell in row[1:end]) for row in rows)
        return "\n".join([f"Profile of {self._stage or 'the run'}", *lines])


class PyTorchProfiler(Profiler):
    """Records batches 3 to 5 with `torch.profiler`, or the whole of a shorter run, and writes a Chrome trace.

    Args:
        dirpath: As for `Profiler`.
        filename: As for `Profiler`.
        group_by_input_shapes: Give an operator a row for each shape of its inputs.
        export_to_chrome: Write the trace.
        row_limit: The most rows in the table of operators.
        sort_by_key: The table's order. By default the total time on the device, or else on the CPU.
        table_kwargs: For torch's `table`.
        **profiler_kwargs: For `torch.profiler.profile`. Lightning's `record_module_names` has no effect.
    """

    def __init__(
        self,
        dirpath: str | os.PathLike[str] | None = None,
        filename: str | None = None,
        group_by_input_shapes: bool = False,
        export_to_chrome: bool = True,
        row_limit: int = 20,
        sort_by_key: str | None = None,
        table_kwargs: dict[str, Any] | None = None,
        **profiler_kwargs: Any,
    ) -> None:
        super().__init__(dirpath, filename)
        profiler_kwargs.pop("record_module_names", None)  # `with_stack=True` shows them.
        if profiler_kwargs.pop("emit_nvtx", False):
            raise MisconfigurationException(
                "PyTorchProfiler has no `emit_nvtx`. Use `torch.autograd.profiler.emit_nvtx()` around `fit`."
            )
        if group_by_input_shapes:
            profiler_kwargs["record_shapes"] = True
        self._by_shape = group_by_input_shapes
        self._exports = export_to_chrome
        self._table_options = {"row_limit": row_limit, "sort_by": sort_by_key, **(table_kwargs or {})}
        self._options = profiler_kwargs
        self._profile: torch.profiler.profile | None = None
        self._report: list[str] = []
        self._has_device = False

    def setup(self, trainer: Any, stage: str) -> None:
        super().setup(trainer, stage)
        self._report = []

    def profile(self, action_name: str) -> AbstractContextManager[Any]:
        if self._profile is None and self._trainer and not self._trainer.sanity_checking:
            self._start(self._trainer)
        return torch.profiler.record_function(action_name)

    def step(self) -> None:
        if self._profile:
            self._profile.step()

    def summary(self) -> str:
        return "\n".join(self._report)

    def teardown(self) -> None:
        profile, self._profile = self._profile, None
        if profile:
            profile.stop()
        super().teardown()

    def _start(self, trainer: Any) -> None:
        host = torch.profiler.ProfilerActivity.CPU
        device = trainer.accelerator.profiler_activity(trainer.strategy.root_device)
        self._has_device = device not in (None, host)
        options: dict[str, Any] = {
            "activities": [host, device] if self._has_device else [host],
            "record_shapes": self._by_shape,
            "schedule": torch.profiler.schedule(wait=1, warmup=1, active=3, repeat=1) if _is_long(trainer) else None,
            "on_trace_ready": self._collect,
        }
        self._profile = torch.profiler.profile(**{**options, **self._options})
        self._profile.start()

    def _collect(self, profile: torch.profiler.profile) -> None:
        options = dict(self._table_options)
        options["sort_by"] = options["sort_by"] or f"{'device' if self._has_device else 'cpu'}_time_total"
        self._report = [profile.key_averages(group_by_input_shape=self._by_shape).table(**options)]
        if self._exports:
            path = self._path(f"{self.filename or 'profile'}-{time.time_ns()}", ".pt.trace.json")
            with storage.scratch_folder() as folder, storage.writing(path, durable=False) as file:
                profile.export_chrome_trace(str(folder / path.name))
                with open(folder / path.name, "rb") as trace:
                    shutil.copyfileobj(trace, file)
            self._report.append(f"The trace is in {path}. Open it at ui.perfetto.dev.")


def _is_long(trainer: Any) -> bool:
    """Whether the run outlasts the batches that the profiler skips."""
    if trainer.state.fn == "fit":
        epochs = most - trainer.current_epoch if (most := trainer.max_epochs or 0) > 0 else float("inf")
        steps = trainer.max_steps - trainer.global_step if trainer.max_steps > 0 else float("inf")
        return min(trainer.num_training_batches * epochs, steps) >= 5
    stage = "val" if trainer.state.fn == "validate" else trainer.state.fn
    return sum(getattr(trainer, f"num_{stage}_batches")) >= 5


def __getattr__(name: str) -> object:
    if name in ("AdvancedProfiler", "XLAProfiler"):  # `from ... import` would hide an AttributeError's message.
        raise ImportError(f"accel has no {name}. Use SimpleProfiler, PyTorchProfiler or `python -m cProfile`.")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def resolve_profiler(profiler: Profiler | str | None) -> Profiler | None:
    if profiler is None or isinstance(profiler, Profiler):
        return profiler
    choices = {"simple": SimpleProfiler, "pytorch": PyTorchProfiler}
    if isinstance(profiler, str) and profiler.lower() in choices:
        return choices[profiler.lower()]()
    raise MisconfigurationException(
        f"`profiler` is {profiler!r}. Use 'simple', 'pytorch' or an accel.profilers.Profiler; for a profile of Python "
        "functions, run the script with `python -m cProfile`."
    )
