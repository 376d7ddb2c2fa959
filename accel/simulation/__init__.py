"""Rehearse the HPU, XPU, MPS or CUDA code path on a CPU. This file imports no torch."""

import multiprocessing
import os
import re
from typing import Any

from accel.errors import MisconfigurationException, did_you_mean

__all__ = ["simulate"]

_VARIABLE = "ACCEL_SIMULATE"
_MOST_DEVICES = {"cuda": 64, "hpu": 8, "mps": 1, "xpu": 64}
_running: tuple[str, int] | None = None


def simulate(name: str, devices: int = 1) -> None:
    """Add `devices` simulated cards of one kind to this process, for good, and to the processes that it starts."""
    global _running
    name, devices = request = _parse(name, devices)
    if _running == request:
        return
    if _running:
        raise MisconfigurationException(
            f"Cannot simulate {name}:{devices}: this process already simulates {_running[0]}:{_running[1]},"
            " and torch cannot remove a device. Start a new process."
        )
    from accel.simulation.install import install

    install(name, devices)
    _running = request
    os.environ[_VARIABLE] = f"{name}:{devices}"
    # A spawned process gets a pickled copy of this before it unpickles its target and arguments.
    multiprocessing.current_process()._config["accel_simulation"] = _Inheritance()  # type: ignore[attr-defined]


class _Inheritance:
    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, ()


def _inherit() -> None:
    if request := os.environ.get(_VARIABLE, "").strip():
        simulate(request)


def _parse(request: str, devices: int) -> tuple[str, int]:
    name, colon, count = (part.strip() for part in str(request).lower().partition(":"))
    if name not in _MOST_DEVICES:
        raise MisconfigurationException(
            f"Cannot simulate {request!r}. Choose from {', '.join(_MOST_DEVICES)}.{did_you_mean(name, _MOST_DEVICES)}"
        )
    if colon:
        if not re.fullmatch("[0-9]{1,9}", count):
            raise MisconfigurationException(f"Cannot simulate {request!r}. Write NAME or NAME:COUNT, as in hpu:2.")
        if devices not in (1, int(count)):
            raise MisconfigurationException(f"{request!r} and devices={devices!r} disagree. Give the count once.")
        devices = int(count)
    most = _MOST_DEVICES[name]
    if isinstance(devices, bool) or not isinstance(devices, int) or not 1 <= devices <= most:
        allowed = "1" if most == 1 else f"1 to {most}"
        raise MisconfigurationException(f"Cannot simulate {devices!r} {name} devices. The count must be {allowed}.")
    return name, devices
