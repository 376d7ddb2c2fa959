"""Safetensors files in and out of a module, sharded or not, a tensor at a time. It needs the `weights` extra."""

from accel.weights.loading import IncompatibleKeys, load
from accel.weights.saving import save

__all__ = ["IncompatibleKeys", "load", "save"]
