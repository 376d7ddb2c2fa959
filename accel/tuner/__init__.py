"""Finding a learning rate and a batch size by short trial runs."""

from accel.tuner.learning_rate import LRFinder
from accel.tuner.tuning import Tuner

__all__ = ["LRFinder", "Tuner"]
