"""The classes that a config names: building them, and writing them down again."""

import functools
import os
import re
from dataclasses import dataclass
from datetime import timedelta
from enum import Enum
from pathlib import Path
from typing import Any

import torch

from accel.checkpoint.credentials import recordable
from accel.config.faults import gathering, going_on
from accel.config.merge import COMMAND_LINE
from accel.config.names import Reference, describe
from accel.config.parsing import Node
from accel.errors import MisconfigurationException
from accel.hyperparameters import AttributeDict

PATH_ARGUMENT = re.compile(r"(path|dir|directory|folder|root|file)s?$")


class PathText(str):
    """A string for an argument that also takes a Path. It stays a string, since Path would mangle a URL."""


@dataclass(frozen=True)
class Unconverted:
    """Values that are passed in OmegaConf's container, as Hydra does."""

    value: Any


@dataclass(frozen=True)
class Call(Reference):
    """A class or function with checked arguments, not yet called."""

    arguments: dict[str, Any]
    node: Node
    key: str
    partial: bool = False
    options: dict[str, Any] | None = None
    """Hydra's `_convert_` and `_recursive_`, where they matter."""
    is_implied: bool = False
    """Whether the class comes from an annotation, and not from the config."""
    is_sound: bool = True
    """Whether its arguments passed their checks."""

    def build(self, **instead: Any) -> Any:
        arguments = build(self.arguments | instead)
        if (self.options or {}).get("_convert_") == "none":
            arguments = {name: _with_attributes(value) for name, value in arguments.items()}
        positional = arguments.pop("_args_", ())
        if self.partial:
            return functools.partial(self.target, *positional, **arguments)
        return self.call(*positional, **arguments)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        """Call the target, and turn its complaint into one that says where in the config the cause is."""
        try:
            return self.target(*args, **kwargs)
        except MisconfigurationException as error:
            raise self._blame(str(error)) from error
        except (ValueError, TypeError, OSError, ImportError, AssertionError) as error:
            raise self._blame(f"{self.name} raised {describe(error)}") from error

    def culprit(self, problem: str) -> str | None:
        """The argument that an error names, an override for choice."""
        children = self.node.children
        named = [word for word in re.findall(r"\w+", problem) if word in children]
        quoted = [name for name, child in children.items() if problem.startswith(f"{child.value} ")]
        named.sort(key=lambda name: children[name].origin != COMMAND_LINE)
        return next(iter([*quoted, *named]), None)

    def _blame(self, problem: str) -> MisconfigurationException:
        return self.node.children.get(self.culprit(problem), self.node).error(problem, self.key)


def build(value: Any) -> Any:
    if isinstance(value, Reference):
        return value.build() if isinstance(value, Call) else value.target
    if isinstance(value, Unconverted):
        from omegaconf import OmegaConf

        return OmegaConf.create(write_down(value.value, absolute_paths=False, secrets=True))
    if not isinstance(value, dict | list | tuple | set):
        return str(value) if isinstance(value, PathText) else value
    built = []
    with gathering():
        for item in value.values() if isinstance(value, dict) else value:
            with going_on():
                built.append(build(item))
    return dict(zip(value, built, strict=True)) if isinstance(value, dict) else type(value)(built)


def _with_attributes(value: Any) -> Any:
    """Code that was written for Hydra reads a mapping's keys as attributes."""
    if type(value) is dict:
        return AttributeDict({key: _with_attributes(item) for key, item in value.items()})
    return [_with_attributes(item) for item in value] if type(value) is list else value


def write_down(value: Any, *, absolute_paths: bool, argument: str = "", secrets: bool = False) -> Any:
    """`value` as plain data that reads back as the same, but for the `secrets` in `storage_options`."""
    again = functools.partial(write_down, absolute_paths=absolute_paths, argument=argument, secrets=secrets)
    if isinstance(value, Call):
        if value.is_implied:
            return again(value.arguments)
        options = ({"_partial_": True} if value.partial else {}) | (value.options or {})
        return {"class_path": value.name, **options, "init_args": again(value.arguments)}
    if isinstance(value, Unconverted):
        return again(value.value)
    if isinstance(value, timedelta):
        return str(value)
    if isinstance(value, Reference | Enum):
        return value.name
    if isinstance(value, dict):
        written = {key: again(item, argument=str(key)) for key, item in value.items()}
        return written if secrets else {key: recordable(key, item) for key, item in written.items()}
    if isinstance(value, list | tuple | set):
        return [again(item) for item in (sorted(value, key=str) if isinstance(value, set) else value)]
    if isinstance(value, str | Path | torch.dtype | torch.device):
        text = str(value)
        if absolute_paths and _names_a_path(value, argument) and os.path.exists(text):
            text = os.path.abspath(text)
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)  # OmegaConf's escape for a literal `${`.
    return value


def _names_a_path(value: Any, argument: str) -> bool:
    looks_like_one = re.search(r"\w/|\w\\|\w\.\w+$", str(value))
    return isinstance(value, Path | PathText) or bool(PATH_ARGUMENT.search(argument) or looks_like_one)
