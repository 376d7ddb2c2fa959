"""accel's exceptions, at Lightning's path."""

from accel.errors import MisconfigurationException

__all__ = ["MisconfigurationException"]
