"""Telling glibc to keep freed memory. It would give a step's tensors back to the system, and fault them in again."""

import ctypes
import os
import sys
from functools import cache
from typing import Any

from accel.errors import MisconfigurationException

VARIABLE = "ACCEL_KEEP_MEMORY"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# glibc's own threshold rises to this. Larger blocks stay mapped one by one, since in the heap they make it
# grow without bound: a small tensor that outlives its step, such as a kept loss, splits the space that they leave.
_LARGEST_BLOCK = 32 * 2**20
_MOST_KEPT = 2**30


@cache
def _glibc() -> Any:
    """None under another C library, or where another allocator has been loaded in front of it."""
    if sys.platform != "linux":
        return None
    try:
        glibc, first = ctypes.CDLL("libc.so.6"), ctypes.CDLL(None)
        addresses = {ctypes.cast(each.malloc, ctypes.c_void_p).value for each in (glibc, first)}
        return glibc if hasattr(glibc, "gnu_get_libc_version") and len(addresses) == 1 else None
    except (OSError, AttributeError):
        return None


def may_keep_memory() -> bool:
    """The user's own settings for glibc come first."""
    asked = os.environ.get(VARIABLE, "").strip().lower()
    if asked in ("0", "false", "no", "off"):
        return False
    if asked not in ("", "1", "true", "yes", "on"):
        raise MisconfigurationException(f"{VARIABLE} is 0 or 1, not {os.environ[VARIABLE]!r}.")
    names = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_MMAP_MAX_", "MALLOC_TOP_PAD_")
    is_tuned = any(name in os.environ for name in names) or "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", "")
    return not is_tuned and _glibc() is not None


@cache
def _trim_before_forks() -> None:
    """Else a loader's workers would hold on to the free pages, and the next step would write to copies of them."""
    os.register_at_fork(before=lambda: _glibc().malloc_trim(0))


def keep_memory() -> None:
    _trim_before_forks()
    _glibc().mallopt(_M_MMAP_THRESHOLD, _LARGEST_BLOCK)
    _glibc().mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT)


def release_memory() -> None:
    """glibc cannot go back to adjusting its thresholds, so they stay at the highest that it would have chosen."""
    _glibc().mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_BLOCK)
    _glibc().malloc_trim(0)
