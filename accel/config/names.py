"""From a name in a config to the class or function that it means."""

import os
import re
import sys
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from accel.checkpoint.portable import loaded_subclasses
from accel.config.parsing import Node
from accel.errors import did_you_mean

_OWN_PACKAGES = ("callbacks", "loggers", "strategies", "accelerators", "profilers")
_TORCH_PACKAGES = ("torch.optim", "torch.optim.lr_scheduler")


@dataclass(frozen=True)
class Reference:
    """A class or function that is passed as it is."""

    name: str
    target: Any


def import_object(node: Node, key: str, folders: list[Path], bases: Sequence[type] = ()) -> Reference:
    """What `node` names. Modules are looked for in `folders` first, and a bare name among the subclasses of `bases`."""
    from accel.compat import class_paths

    name = node.value.strip() if isinstance(node.value, str) else ""
    parts = re.split("[.:]", name)
    if not all(part.isidentifier() for part in parts):
        raise node.error(f"expected a name like my_module.MyClass, not {node.plain()!r:.80}.", key)
    if special := class_paths.special(parts):
        return Reference(*special)
    if len(parts) == 1:
        parts = _full_name(node, key, bases).split(".")
    elif class_paths.is_lightnings(name):
        if own := own_classes().get(parts[-1].lower()):
            parts = own.split(".")
        elif problem := class_paths.why_not(name):
            raise node.error(f"{problem}{_near_class(parts[-1])}", key)
    if parts[0] not in ("accel", "torch"):
        sys.path[:0] = [str(folder) for folder in folders if str(folder) not in sys.path]
    with class_paths.replacing_lightning_on_import():
        target = _import(parts, node, key, folders)
    if not callable(target):
        raise node.error(f"{name} is not a class or a function. Add the class's name.", key)
    return Reference(".".join(parts), target)


def describe(error: Exception) -> str:
    """An exception in one line, with the place that a traceback would have shown."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if os.path.isfile(frame.filename)]
    here = os.path.dirname(__file__)
    frames = [frame for frame in frames if not frame.filename.startswith(here) and "importlib" not in frame.filename]
    users = [frame for frame in frames if "site-packages" not in frame.filename] or frames
    place = f" ({users[-1].filename}:{users[-1].lineno})" if users else ""
    return f"{type(error).__name__}: {error}{place}"


def _import(parts: list[str], node: Node, key: str, folders: list[Path]) -> Any:
    target: Any = None
    for end, part in enumerate(parts, start=1):
        module = ".".join(parts[:end])
        try:
            target = getattr(target, part) if end > 1 and hasattr(target, part) else import_module(module)
        except Exception as error:  # A user's module can raise anything.
            if not (isinstance(error, ModuleNotFoundError) and error.name == module):
                raise node.error(f"importing {module} raised {describe(error)}", key) from error
            if end == 1:
                problem = f"no module {part!r} is installed or in {', '.join(map(str, folders))}."
            else:
                where = getattr(target, "__file__", None) or ".".join(parts[: end - 1])
                problem = f"{where} has no {part!r}.{did_you_mean(part, dir(target))}"
            raise node.error(f"cannot import {'.'.join(parts)}: {problem}", key) from None
    return target


def _full_name(node: Node, key: str, bases: Sequence[type]) -> str:
    name = node.value.strip()
    if own := own_classes().get(name.lower()):
        return own
    for package in _TORCH_PACKAGES:
        if isinstance(getattr(import_module(package), name, None), type):
            return f"{package}.{name}"
    loaded = [cls for base in bases for cls in loaded_subclasses(base) if cls.__qualname__ == name]
    if len(homes := {cls.__module__ for cls in loaded}) == 1:
        return f"{homes.pop()}.{name}"
    hint = _near_class(name)
    raise node.error(f"{name} is not one of accel's classes. Name its module too: my_module.{name}.{hint}", key)


def own_classes() -> dict[str, str]:
    """The path of each class that needs no module, by its name in lower case."""
    packages = [import_module(f"accel.{name}") for name in _OWN_PACKAGES]
    own = {name.lower(): f"{package.__name__}.{name}" for package in packages for name in package.__all__}
    return own | {"trainer": "accel.Trainer"}


def _near_class(name: str) -> str:
    names = [path.rpartition(".")[2] for path in own_classes().values()]
    longer = [full for full in names if full.lower().startswith(name.lower())]  # `csv`, `wandb`
    return did_you_mean(longer[0] if longer else name, names)
