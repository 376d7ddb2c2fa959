"""A Lightning-style PyTorch trainer for people whose hardware changes."""

import gc
import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from accel.callbacks import Callback
    from accel.compat.switch import replace_lightning
    from accel.engine.engine import Engine, Fabric
    from accel.migration import migrate
    from accel.randomness import seed_everything
    from accel.simulation import simulate
    from accel.trainer.datamodule import DataModule, LightningDataModule
    from accel.trainer.module import LightningModule, Module
    from accel.trainer.trainer import Trainer

__version__ = "0.1.0"
__all__ = [
    "Callback",
    "DataModule",
    "Engine",
    "Fabric",
    "LightningDataModule",
    "LightningModule",
    "Module",
    "Trainer",
    "migrate",
    "replace_lightning",
    "seed_everything",
    "simulate",
]

try:
    START_FOLDER: str | None = os.getcwd()  # Other ranks start here, even if the program changes folder later.
except FileNotFoundError:
    START_FOLDER = None

# Names load on first use, so that `accel --help` does not wait for torch.
_HOMES = {
    "Callback": "callbacks",
    "DataModule": "trainer.datamodule",
    "Engine": "engine.engine",
    "Fabric": "engine.engine",
    "LightningDataModule": "trainer.datamodule",
    "LightningModule": "trainer.module",
    "Module": "trainer.module",
    "Trainer": "trainer.trainer",
    "migrate": "migration",
    "replace_lightning": "compat.switch",
    "seed_everything": "randomness",
    "simulate": "simulation",
}
_PACKAGES = {
    "accelerators",
    "callbacks",
    "export",
    "loggers",
    "operators",
    "profilers",
    "strategies",
    "testing",
    "tuner",
    "utilities",
    "weights",
}


def _load(name: str) -> Any:
    """Import with the garbage collector paused. It would walk all of torch's objects several times, to free nothing."""
    if name in sys.modules or not gc.isenabled():
        return import_module(name)
    gc.disable()
    try:
        return import_module(name)
    finally:
        if not gc.get_freeze_count():  # Else the program has frozen objects of its own, which must stay so.
            gc.freeze()
            gc.unfreeze()  # The pair moves the new objects to the oldest generation without a walk.
        gc.enable()


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(_load(f"accel.{_HOMES[name]}"), name)
    if name in _PACKAGES:
        return _load(f"accel.{name}")
    if name == "pytorch":  # Lightning code says `L.pytorch.callbacks`.
        return import_module("accel")
    raise AttributeError(f"module 'accel' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, *_PACKAGES])
