"""The one parser of the Trainer's `devices` argument."""

import operator
import re
import reprlib
from collections.abc import Sequence
from typing import Any

from accel.errors import MisconfigurationException

_FORMS = 'Pass a count (2), indices ([1, 3], "1,3" or "2,"), -1 for all, or "auto".'
_MOST_DEVICES = 4096
_INTEGER = re.compile(r"[+-]?\d{1,9}")


def _read_spec(devices: Any) -> int | list[int] | None:
    """A count, a list of indices, -1 for all or None for "auto". Raises ValueError with the reason."""
    if isinstance(devices, str):
        text = devices.strip()
        if text.lower() == "auto":
            return None
        if text.startswith("[") and text.endswith("]"):
            devices = _split(text[1:-1])
        elif "," in text:
            devices = _split(text)
    if isinstance(devices, str | bytes) or not isinstance(devices, Sequence):
        count = _integer(devices)
        if count < 1 and count != -1:
            raise ValueError("a count is at least 1")
        return count
    if len(devices) > _MOST_DEVICES:
        raise ValueError(f"it names more than {_MOST_DEVICES} devices")
    indices = [_integer(item) for item in devices]
    if not indices:
        raise ValueError("it names no device")
    if min(indices) < 0:
        raise ValueError("an index cannot be negative")
    if len(set(indices)) < len(indices):
        raise ValueError("it names a device twice")
    return indices


def parse_indices(devices: Any, available: int, kind: str, *, auto: int = -1, limit: int = 0) -> list[int]:
    """The indices that `devices` selects among the `available` devices of a `kind` such as "cuda".

    "auto" is the count `auto`. A count may exceed `available` up to `limit`, where processes can share a device.
    """
    try:
        spec = _read_spec(devices)
    except ValueError as error:
        message = f"devices={reprlib.repr(devices)} is not valid: {error}. {_FORMS} {_inventory(available, kind)}"
        raise MisconfigurationException(message) from None
    if spec is None:
        spec = auto
    if isinstance(spec, list):
        if max(spec) < available:
            return spec
    elif available and spec <= max(available, limit):
        return list(range(available if spec == -1 else spec))
    sharing = f" At most {limit} processes can share them." if limit > available and isinstance(spec, int) else ""
    raise MisconfigurationException(
        f"devices={reprlib.repr(devices)} asks for a device that is not there. {_inventory(available, kind)}{sharing}"
    )


def _split(text: str) -> list[str]:
    items = text.split(",")
    return items if items[-1].strip() else items[:-1]


def _integer(value: Any) -> int:
    if isinstance(value, str):
        if _INTEGER.fullmatch(value.strip()):
            return int(value)
    elif not isinstance(value, bool):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise ValueError(f"{reprlib.repr(value)} is not an integer")


def _inventory(available: int, kind: str) -> str:
    if available == 0:
        return f"This machine has no {kind} device."
    if available == 1:
        return f"This machine has 1 {kind} device, with index 0."
    return f"This machine has {available} {kind} devices, with indices 0 to {available - 1}."
