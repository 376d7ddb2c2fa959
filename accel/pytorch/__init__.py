"""`accel.pytorch` is `accel`, so that replacing `lightning` with `accel` in an import is enough."""

import sys

import accel
from accel.compat.paths import Aliases

sys.meta_path.insert(0, Aliases())
sys.modules[__name__] = accel
