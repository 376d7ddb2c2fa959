"""`Callback`, at Lightning's path."""

from accel.callbacks.base import Callback

__all__ = ["Callback"]
