"""The Logger base class, and what its subclasses share."""

import dataclasses
import sys
from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Callable, Mapping
from enum import Enum
from importlib import import_module
from typing import TYPE_CHECKING, Any

from accel.checkpoint.credentials import recordable, without_url_passwords
from accel.checkpoint.portable import config_contents
from accel.checkpoint.values import is_text_array
from accel.errors import missing_attribute
from accel.notices import current_rank


class Logger(ABC):
    """Where metrics go. The Trainer logs from rank 0 only.

    A subclass defines `name`, `version`, `log_metrics` and `log_hyperparams`; the rest is optional.
    """

    if not TYPE_CHECKING:  # It would make every misspelt attribute look fine.
        __getattr__ = missing_attribute

    @property
    @abstractmethod
    def name(self) -> str | None:
        """The experiment's name."""

    @property
    @abstractmethod
    def version(self) -> int | str | None:
        """Which run of the experiment this is."""

    @abstractmethod
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Record one row. The Trainer's `step` for it is the number of optimizer steps done, less one."""

    @abstractmethod
    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Record a dict or Namespace of hyperparameters."""

    @property
    def save_dir(self) -> str | None:
        """The folder that holds all experiments, where the logger has one."""
        return None

    @property
    def root_dir(self) -> str | None:
        """The folder that holds all versions of this experiment."""
        return None

    @property
    def log_dir(self) -> str | None:
        """The folder of this version."""
        return None

    @property
    def group_separator(self) -> str:
        """What stands between a metric's group and its name."""
        return "/"

    def log_graph(self, model: Any, input_array: Any = None) -> None:
        """Record the model's graph where the logger can, on `input_array` or else its `example_input_array`."""

    def after_save_checkpoint(self, checkpoint_callback: Any) -> None:
        """Called after a ModelCheckpoint has saved."""

    def save(self) -> None:
        """Write out what is buffered. Called at the end of each epoch and before each checkpoint."""

    def finalize(self, status: str) -> None:
        """Called when a run ends, with "success" or "failed". The logger may be used again afterwards."""
        self.save()

    def finalize_stopped(self) -> None:
        """Called in place of `finalize` after a signal or Ctrl-C. By default it calls `finalize("failed")`."""
        self.finalize("failed")

    def resume_state(self) -> dict[str, Any]:
        """Plain values that identify this log. They are saved in each checkpoint."""
        return {}

    def resume(self, state: dict[str, Any], step: int) -> None:
        """Called on every rank to go on in the log that `state` identifies. Steps from `step` on will come again."""

    def agree_on_version(self, broadcast: Callable[[Any], Any]) -> None:
        """Called on every rank before a run, so that all of them take rank 0's version."""


class Silent:
    """The `experiment` of ranks above 0: it takes any call and does nothing."""

    def __getattr__(self, name: str) -> "Silent":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __getitem__(self, key: Any) -> "Silent":
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        pass


def is_rank_zero() -> bool:
    return current_rank() == 0


def agreed(broadcast: Callable[[Any], Any], decide: Callable[[], Any]) -> Any:
    """What `decide` gives on rank 0, on every rank."""
    return broadcast(decide() if is_rank_zero() else None)


def require(library: str, logger: str) -> Any:
    try:
        return import_module(library)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{logger} needs {library} ({error}). Run `pip install {library}`.") from error


def prefixed(metrics: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {f"{prefix}-{name}" if prefix else name: value for name, value in metrics.items()}


def plain(value: Any) -> Any:
    """`value` as the dicts, lists, numbers and text that YAML and JSON can hold, without its secrets."""
    if value is None or type(value) in (bool, int, float):
        return value
    if (omegaconf := sys.modules.get("omegaconf")) and omegaconf.OmegaConf.is_config(value):
        return plain(config_contents(value))
    if isinstance(value, Enum):
        return plain(value.value)
    if isinstance(value, Namespace):
        return plain(vars(value))
    if isinstance(value, type):
        return value.__name__
    if dataclasses.is_dataclass(value):
        return plain({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
    if isinstance(value, Mapping):
        return {str(plain(key)): plain(recordable(key, item)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if hasattr(value, "tolist"):
        return plain(value.tolist()) if is_text_array(value) else value.tolist()
    return without_url_passwords(str.__str__(str(value)))


def flat(params: Any, parent: str = "") -> dict[str, Any]:
    """Nested hyperparameters under names such as `optimizer/lr`."""
    result: dict[str, Any] = {}
    for key, value in (plain(params) or {}).items():
        entries = flat(value, f"{parent}{key}/") if isinstance(value, dict) and value else {f"{parent}{key}": value}
        for name, item in entries.items():
            while name in result:  # As with `{"a": {"b": 1}, "a/b": 2}`.
                name += "_"
            result[name] = item
    return result


def unlogged(metrics: dict[str, Any], step: int | None, last_steps: Mapping[str, int]) -> dict[str, Any]:
    """Leaves out what a log held for `step` before it was resumed. `last_steps` has each metric's last step then."""
    return {name: value for name, value in metrics.items() if (step or 0) > last_steps.get(name, -1)}
