"""The Trainer, the Module and the loops, which are written on the Engine."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    if name == "Trainer":  # Saved configs may name `accel.trainer.Trainer`.
        return import_module("accel.trainer.trainer").Trainer
    raise AttributeError(f"module 'accel.trainer' has no attribute {name!r}")
