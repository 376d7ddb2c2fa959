"""`CombinedLoader`, where Lightning has it."""

from accel.data.combined import CombinedLoader

__all__ = ["CombinedLoader"]
