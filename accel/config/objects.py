"""The classes that a config names: importing them, building them, and writing them down again."""

import functools
import os
import re
import sys
import traceback
from dataclasses import dataclass
from enum import Enum
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from accel.config.merge import COMMAND_LINE
from accel.config.parsing import Node
from accel.errors import MisconfigurationException, did_you_mean

_OWN_PACKAGES = ("callbacks", "loggers", "strategies", "accelerators", "profilers")
PATH_ARGUMENT = re.compile(r"(path|dir|directory|folder|root|file)s?$")


class PathText(str):
    """A string for an argument that also takes a Path. It stays a string, since Path would mangle a URL."""


@dataclass(frozen=True)
class Reference:
    """A class or function that is passed as it is."""

    name: str
    target: Any


@dataclass(frozen=True)
class Call(Reference):
    """A class or function with checked arguments, not yet called."""

    arguments: dict[str, Any]
    node: Node
    key: str
    partial: bool = False

    def build(self, **instead: Any) -> Any:
        arguments = build(self.arguments | instead)
        if self.partial:
            return functools.partial(self.target, **arguments)
        try:
            return self.target(**arguments)
        except MisconfigurationException as error:
            raise self._blame(str(error)) from error
        except (ValueError, TypeError, OSError, ImportError, AssertionError) as error:
            raise self._blame(f"{self.name} raised {_describe(error)}") from error

    def _blame(self, problem: str) -> MisconfigurationException:
        """The error at an argument that it names, an override for choice, or else at the class."""
        words = re.findall(r"\w+", problem)
        named = [self.node.children[word] for word in words if word in self.node.children]
        quoted = [child for child in self.node.children.values() if problem.startswith(f"{child.value} ")]
        named.sort(key=lambda child: child.origin != COMMAND_LINE)
        return [*quoted, *named, self.node][0].error(problem, self.key)


def build(value: Any) -> Any:
    if isinstance(value, Reference):
        return value.build() if isinstance(value, Call) else value.target
    if isinstance(value, dict):
        return {key: build(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return type(value)(build(item) for item in value)
    return str(value) if isinstance(value, PathText) else value


def write_down(value: Any, *, absolute_paths: bool, argument: str = "") -> Any:
    """`value` as plain data that reads back as the same."""
    again = functools.partial(write_down, absolute_paths=absolute_paths, argument=argument)
    if isinstance(value, Call):
        partial = {"_partial_": True} if value.partial else {}
        return {"class_path": value.name, **partial, "init_args": again(value.arguments)}
    if isinstance(value, Reference | Enum):
        return value.name
    if isinstance(value, dict):
        return {key: again(item, argument=str(key)) for key, item in value.items()}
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


def import_object(node: Node, key: str, folders: list[Path]) -> Reference:
    """What `node` names. Modules are looked for in `folders` first."""
    name = node.value.strip() if isinstance(node.value, str) else ""
    parts = re.split("[.:]", name)
    if not all(part.isidentifier() for part in parts):
        raise node.error(f"expected a name like my_module.MyClass, not {node.plain()!r:.80}.", key)
    if len(parts) == 1 or parts[0] in ("lightning", "pytorch_lightning"):
        own = _own_classes()
        found = own.get(parts[-1].lower())
        if len(parts) > 1:
            raise node.error(f"{name} is Lightning's. Use {found or 'a class built on accel'} instead.", key)
        if found is None:
            hint = _near_class(name, [path.rpartition(".")[2] for path in own.values()])
            raise node.error(f"{name} is not one of accel's classes. Name its module too: my_module.{name}.{hint}", key)
        name, parts = found, found.split(".")
    if parts[0] not in ("accel", "torch"):
        sys.path[:0] = [str(folder) for folder in folders if str(folder) not in sys.path]

    target: Any = None
    for end, part in enumerate(parts, start=1):
        module = ".".join(parts[:end])
        try:
            target = getattr(target, part) if end > 1 and hasattr(target, part) else import_module(module)
        except Exception as error:  # A user's module can raise anything.
            if not (isinstance(error, ModuleNotFoundError) and error.name == module):
                raise node.error(f"importing {module} raised {_describe(error)}", key) from error
            if end == 1:
                places = ", ".join(map(str, folders))
                raise node.error(
                    f"cannot import {name}: no module {part!r} is installed or in {places}.", key
                ) from None
            where = getattr(target, "__file__", None) or ".".join(parts[: end - 1])
            raise node.error(
                f"cannot import {name}: {where} has no {part!r}.{did_you_mean(part, dir(target))}", key
            ) from None
    if not callable(target):
        raise node.error(f"{name} is not a class or a function. Add the class's name.", key)
    return Reference(".".join(parts), target)


def _own_classes() -> dict[str, str]:
    packages = [import_module(f"accel.{name}") for name in _OWN_PACKAGES]
    return {name.lower(): f"{package.__name__}.{name}" for package in packages for name in package.__all__}


def _near_class(name: str, names: list[str]) -> str:
    longer = [full for full in names if full.lower().startswith(name.lower())]  # `csv`, `wandb`
    return did_you_mean(longer[0] if longer else name, names)


def _describe(error: Exception) -> str:
    """An exception in one line, with the place that a traceback would have shown."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if os.path.isfile(frame.filename)]
    frames = [frame for frame in frames if frame.filename != __file__ and "importlib" not in frame.filename]
    users = [frame for frame in frames if "site-packages" not in frame.filename] or frames
    place = f" ({users[-1].filename}:{users[-1].lineno})" if users else ""
    return f"{type(error).__name__}: {error}{place}"
