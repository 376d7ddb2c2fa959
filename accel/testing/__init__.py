"""The conformance kit for accelerators."""

from accel.testing.conformance import check_accelerator

__all__ = ["check_accelerator"]
