"""Checks to run on your own code: a program against accel's promises, and an accelerator against its contract."""

from accel.testing.conformance import check_accelerator
from accel.testing.verification import verify

__all__ = ["check_accelerator", "verify"]
