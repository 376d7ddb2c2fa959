"""Runs code that was written for CUDA on another accelerator. Importing this patches nothing."""

from accel.migration.session import migrate

__all__ = ["migrate"]
