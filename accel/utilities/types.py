"""The types with which Lightning code annotates its hooks."""

from accel.compat.annotations import *  # noqa: F403
from accel.compat.annotations import __all__ as __all__
