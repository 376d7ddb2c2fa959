"""Finds which of Lightning's classes accel has, and puts accel's wherever Lightning offers them."""

import inspect
import pkgutil
import sys
from collections.abc import Iterator
from importlib import import_module
from types import ModuleType
from typing import Any

import accel
from accel.callbacks.early_stopping import EarlyStoppingReason
from accel.checkpoint.portable import loaded_subclasses
from accel.compat import adapters, originals, paths
from accel.compat.switch import PACKAGES
from accel.errors import MisconfigurationException
from accel.loggers.logger import DummyLogger

Pairs = dict[int, tuple[Any, Any]]
"""By the id of each of Lightning's objects: that object, and accel's."""

_OWN_HELPERS = ("rank_zero_", "move_data_to_device")
"""These work with either framework, and programs configure Lightning's through its loggers."""
_UNLISTED: dict[str, dict[str, Any]] = {
    "callbacks": {"EarlyStoppingReason": EarlyStoppingReason},
    "loggers": {"DummyLogger": DummyLogger},
}
"""Programs compare what a Trainer gives them with these."""


def put_in(packages: list[str]) -> None:
    """Called once for each of Lightning's packages, when it has been imported."""
    pairs = _pairs(packages)
    for name, module in _modules(*packages):
        for key, value in list(vars(module).items()):
            if id(value) in pairs and not _keeps(name, pairs[id(value)][1]):
                setattr(module, key, pairs[id(value)][1])
    _rebase(pairs)
    for api in _apis(packages):
        adapters.adapt(api)
    for theirs, ours in pairs.values():
        if isinstance(theirs, type):
            originals.keep(theirs, ours)


def check_unused(packages: list[str]) -> None:
    """Refuses if a module outside Lightning has taken one of its classes, since it would keep that one."""
    pairs = _pairs(packages)
    classes = [theirs for theirs, _ in pairs.values() if isinstance(theirs, type)]
    found = {
        cls.__module__: f"built {cls.__name__} on Lightning's classes"
        for base in classes
        for cls in loaded_subclasses(base)
    }
    for name, module in list(sys.modules.items()):
        for value in list(vars(module).values()) if issubclass(type(module), ModuleType) else ():
            if id(value) in pairs:
                found.setdefault(name, f"took Lightning's {value.__name__}")
    for name in list(sys.modules):  # In the order in which their imports ended, but for the script, which is not done.
        if name in found and name != "__main__" and name.partition(".")[0] not in PACKAGES:
            raise _too_late(f"`{name}` was imported first, and {found[name]}")
    if "__main__" in found:
        raise _too_late(f"`{packages[0]}` was imported first, and `__main__` {found['__main__']}")


def _too_late(cause: str) -> MisconfigurationException:
    return MisconfigurationException(
        f"replace_lightning was called too late: {cause}. Call it above that import (in a notebook, after restarting "
        "the kernel), or start the script with `accel run --lightning`."
    )


def _apis(packages: list[str]) -> list[str]:
    return [api for package in packages for api in PACKAGES[package]]


def _pairs(packages: list[str]) -> Pairs:
    pairs: Pairs = {}
    for api in _apis(packages):
        root = import_module(api)
        shared = [each.name for each in pkgutil.iter_modules(root.__path__) if each.name in dir(accel)]
        places: list[tuple[list[ModuleType], dict[str, Any]]] = [([root], _exports(accel, root))]
        for part in (*shared, *(["core"] if hasattr(root, "core") else [])):
            import_module(f"{api}.{part}")
            if part == "tuner":  # Its package exports nothing in some releases.
                import_module(f"{api}.tuner.tuning")
            ours = paths.core_names() if part == "core" else _exports(getattr(accel, part))
            ours = {**ours, **_UNLISTED.get(part, {})}
            places.append(([module for _, module in _modules(f"{api}.{part}")], ours))
        for modules, ours in places:
            for module in modules:
                for name in vars(module).keys() & ours.keys():
                    if _is_replaceable(theirs := vars(module)[name], name):
                        pairs[id(theirs)] = theirs, ours[name]
    return pairs


def _exports(ours: ModuleType, wanted_by: ModuleType | None = None) -> dict[str, Any]:
    return {name: getattr(ours, name) for name in ours.__all__ if wanted_by is None or hasattr(wanted_by, name)}


def _is_replaceable(value: Any, name: str) -> bool:
    is_code = isinstance(value, type) or inspect.isfunction(value)
    return is_code and value.__module__.partition(".")[0] in PACKAGES and not name.startswith(_OWN_HELPERS)


def _modules(*packages: str) -> Iterator[tuple[str, ModuleType]]:
    prefixes = tuple(f"{package}." for package in packages)
    for name, module in list(sys.modules.items()):
        if f"{name}.".startswith(prefixes) and module is not None:
            yield name, module


def _keeps(module: str, ours: Any) -> bool:
    """Libraries such as scvi-tools parse `devices` with Lightning's connector, which needs its own hardware classes."""
    is_hardware = ours.__module__.startswith(("accel.accelerators", "accel.strategies"))
    return is_hardware and module.endswith((".accelerator_connector", "fabric.connector"))


def _rebase(pairs: Pairs) -> None:
    """Lightning's remaining callbacks, loggers and modules become subclasses of accel's.

    Its strategies, accelerators and profilers do not: they implement another protocol, and the Trainer refuses them.
    """
    kinds = (accel.Callback, accel.loggers.Logger, accel.Module, accel.DataModule, Exception)
    bases = {theirs: ours for theirs, ours in pairs.values() if isinstance(ours, type) and issubclass(ours, kinds)}
    for base in bases:
        for cls in type.__subclasses__(base):
            if id(cls) not in pairs and cls.__module__.partition(".")[0] in PACKAGES:
                cls.__bases__ = tuple(dict.fromkeys(bases.get(each, each) for each in cls.__bases__))
