"""`accel.pytorch.*`: Lightning's module paths, leading to accel's own modules."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import accel

_PREFIX = "accel.pytorch."
_CORE = ("core", "core.module", "core.datamodule", "core.hooks", "core.mixins")


def core_names() -> dict[str, Any]:
    """What accel has of Lightning's `core`, a package that it lacks."""
    from accel.checkpoint.hyperparameters import HyperparametersMixin
    from accel.engine.optimizers import WrappedOptimizer
    from accel.trainer.hooks import DataHooks, ModuleHooks

    return {
        "DataHooks": DataHooks,
        "HyperparametersMixin": HyperparametersMixin,
        "LightningDataModule": accel.DataModule,
        "LightningModule": accel.Module,
        "LightningOptimizer": WrappedOptimizer,
        "ModelHooks": ModuleHooks,
    }


class Aliases:
    """Imports `accel.pytorch.x` as the very module `accel.x`, where Python would run its file a second time."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith(_PREFIX):
            return None
        rest = name.removeprefix(_PREFIX)
        if rest in _CORE or (not rest.startswith("core.") and find_spec(f"accel.{rest}")):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        rest = module.__name__.removeprefix(_PREFIX)
        if rest in _CORE:
            vars(module).update(core_names())
        else:
            sys.modules[module.__name__] = import_module(f"accel.{rest}")
