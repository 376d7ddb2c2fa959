"""Lightning's class paths in configs, for the classes that accel does not offer under the same name."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from typing import Any

from accel.compat.cli_optimizers import ReduceLROnPlateau
from accel.compat.switch import PACKAGES, is_on, replace_lightning
from accel.notices import notice

_CLUSTER = "accel finds the cluster from its launcher's variables"
_NEEDLESS = {f"{name}Environment": _CLUSTER for name in ("Lightning", "MPI", "SLURM", "TorchElastic")} | {
    "TorchCheckpointIO": "accel writes torch's format itself",
}


def is_lightnings(name: str) -> bool:
    return name.partition(".")[0] in PACKAGES


def special(parts: list[str]) -> tuple[str, Any] | None:
    """The name to save and the class, for one that only configs use."""
    from accel.compat.checkpoint_io import AsyncCheckpointIO, Files

    own = {"ReduceLROnPlateau": ReduceLROnPlateau, "AsyncCheckpointIO": AsyncCheckpointIO, "TorchCheckpointIO": Files}
    if parts[-1] in own and (len(parts) == 1 or is_lightnings(parts[0])):
        return parts[-1], own[parts[-1]]
    return None


def why_needless(name: str) -> str | None:
    """Why a plug-in of this class can be left out of a Trainer."""
    return _NEEDLESS.get(name.rpartition(".")[2]) if "." not in name or is_lightnings(name) else None


def why_not(name: str) -> str | None:
    """Why a class of Lightning's that accel lacks cannot be used. With Lightning installed, it may work."""
    package, *_, last = name.replace(":", ".").split(".")
    if last.endswith(("Precision", "PrecisionPlugin")):
        return f"accel has no {last}. Set trainer.precision instead."
    for home in ("accel.callbacks", "accel.loggers", "accel.profilers", "accel.strategies"):
        try:
            getattr(import_module(home), last, None)
        except ImportError as error:
            if home in ("accel.profilers", "accel.strategies") or not find_spec(package):
                return str(error)
    return None if find_spec(package) else f"accel has no {last}, and {package} is not installed."


@contextmanager
def replacing_lightning_on_import() -> Iterator[None]:
    """A config's classes are to run on accel, so if they import Lightning in this block, they get accel's classes."""
    trigger = _Trigger()
    if not is_on() and not any(package in sys.modules for package in PACKAGES):
        sys.meta_path.insert(0, trigger)
    try:
        yield
    finally:
        with suppress(ValueError):
            sys.meta_path.remove(trigger)


class _Trigger:
    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name not in PACKAGES:
            return None
        place = sys.meta_path.index(self)
        del sys.meta_path[place]
        if not find_spec(name):
            sys.meta_path.insert(place, self)
            return None
        notice(f"The config's classes use {name}, so accel's classes stand in for its own (accel.replace_lightning).")
        replace_lightning()
        return find_spec(name)
