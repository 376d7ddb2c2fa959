"""`save_hyperparameters`, and building a class again from what it saved."""

import copy
import inspect
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from types import FrameType
from typing import Any, TypeVar

from accel.errors import MisconfigurationException, did_you_mean
from accel.notices import warn

T = TypeVar("T")


class AttributeDict(dict):
    """A dict whose keys are attributes too."""

    def __getattr__(self, key: str) -> Any:
        try:
            return self[key]
        except KeyError:
            raise AttributeError(f"There is no hyperparameter {key!r}.{did_you_mean(key, map(str, self))}") from None

    def __setattr__(self, key: str, value: Any) -> None:
        self[key] = value


class HyperparametersMixin:
    _hparams_name: str | None = None
    _log_hyperparams = False

    @property
    def hparams(self) -> Any:
        if "_hparams" not in self.__dict__:
            self._hparams = AttributeDict()
        return self._hparams

    @property
    def hparams_initial(self) -> Any:
        """`hparams` as `save_hyperparameters` left them."""
        return self.__dict__.get("_hparams_initial", AttributeDict())

    def save_hyperparameters(
        self,
        *args: Any,
        ignore: Sequence[str] | str | None = None,
        frame: FrameType | None = None,
        logger: bool = True,
    ) -> None:
        """Keep the constructor's arguments in `hparams`: all, those named, or the keys of one dict or namespace."""
        arguments = _constructor_arguments(self, frame or inspect.stack(0)[1].frame)
        self._hparams_name = "kwargs" if arguments else None
        if len(args) == 1 and not isinstance(args[0], str):
            self._hparams_name = next((name for name, value in arguments.items() if value is args[0]), None)
            values = vars(args[0]) if isinstance(args[0], Namespace) else args[0]
            if not isinstance(values, Mapping):
                raise MisconfigurationException(
                    f"save_hyperparameters takes names, or one dict or namespace, not a {type(values).__name__}."
                )
        else:
            for name in args:
                if name not in arguments:
                    hint = did_you_mean(str(name), arguments)
                    raise MisconfigurationException(f"{type(self).__name__} has no argument {name!r} to save.{hint}")
            values = {name: arguments[name] for name in args or arguments}
        ignored = {ignore} if isinstance(ignore, str) else set(ignore or ())
        self.hparams.update(values)
        for name in ignored:  # A parent class may have saved it already.
            self.hparams.pop(name, None)
        self._log_hyperparams = logger
        self._hparams_initial = AttributeDict({name: _snapshot(value) for name, value in self.hparams.items()})


def _snapshot(value: Any) -> Any:
    return copy.copy(value) if isinstance(value, (list, dict)) else value


def _constructor_arguments(instance: object, frame: FrameType | None) -> dict[str, Any]:
    """The arguments of every `__init__` that is running for `instance`; a subclass's win."""
    if is_dataclass(instance):
        return {field.name: getattr(instance, field.name) for field in fields(instance) if field.init}
    found: dict[str, Any] = {}
    while frame is not None:
        names, _, keywords, values = inspect.getargvalues(frame)
        if frame.f_code.co_name == "__init__" and names and values.get(names[0]) is instance:
            found.update({name: values[name] for name in names[1:] if name in values})
            found.update(values.get(keywords or "", {}))
        frame = frame.f_back
    return found


def to_checkpoint(owner: HyperparametersMixin, prefix: str) -> dict[str, Any]:
    """The entries that a checkpoint has for a module, or with the prefix "datamodule_", for a DataModule."""
    if not owner.hparams:
        return {}
    return {f"{prefix}hyper_parameters": dict(owner.hparams), f"{prefix}hparams_name": owner._hparams_name}


def to_log(owner: HyperparametersMixin) -> dict[str, Any] | None:
    """What the loggers are to record, if anything."""
    return owner.hparams_initial if owner._log_hyperparams else None


def warn_of_differences(owner: HyperparametersMixin, checkpoint: Mapping[str, Any], prefix: str, path: object) -> None:
    saved = checkpoint.get(f"{prefix}hyper_parameters", {})
    if names := sorted(
        str(name) for name in {*saved, *owner.hparams} if repr(saved.get(name)) != repr(owner.hparams.get(name))
    ):
        warn(f"{path} was saved with other hyperparameters: {', '.join(names)}.")


def instantiate(cls: type[T], saved: Mapping[str, Any], argument: str | None, overrides: dict[str, Any]) -> T:
    """Call `cls` with saved hyperparameters. `argument` names the one argument that held them all, if any did."""
    parameters = inspect.signature(cls).parameters
    values = dict(saved)
    if argument and argument != "kwargs" and argument in parameters:
        values = {argument: AttributeDict(saved)}
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        values = {name: value for name, value in values.items() if name in parameters}
    values.update(overrides)
    variadic = (inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL)
    missing = [n for n, p in parameters.items() if p.default is p.empty and p.kind not in variadic and n not in values]
    if missing:
        raise TypeError(
            f"The checkpoint has no value for {', '.join(missing)} of {cls.__name__}. Pass it to load_from_checkpoint, "
            "or call self.save_hyperparameters() in __init__."
        )
    return cls(**values)
