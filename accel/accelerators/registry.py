"""Names for accelerators, and the choice that `accelerator="auto"` makes."""

import inspect
import os
import re
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, overload

import torch

import accel
from accel import internals
from accel.accelerators.base import Accelerator
from accel.accelerators.cpu import CPUAccelerator
from accel.accelerators.cuda import CUDAAccelerator
from accel.accelerators.hpu import HPUAccelerator
from accel.accelerators.mps import MPSAccelerator
from accel.accelerators.torch_device import TorchAccelerator
from accel.accelerators.xla import XLAAccelerator
from accel.accelerators.xpu import XPUAccelerator
from accel.errors import MisconfigurationException, did_you_mean
from accel.notices import warn

_Class = TypeVar("_Class", bound=type[Accelerator])

_ALIASES = {"gpu": ("cuda", "xpu", "mps"), "tpu": ("xla",)}
_PRECISIONS = {
    "32-true": torch.float32,
    "64-true": torch.float64,
    "16-mixed": torch.float16,
    "bf16-mixed": torch.bfloat16,
    "16-true": torch.float16,
    "bf16-true": torch.bfloat16,
}
_registered: dict[str, type[Accelerator]] = {
    "cpu": CPUAccelerator,
    "cuda": CUDAAccelerator,
    "mps": MPSAccelerator,
    "xla": XLAAccelerator,
    "hpu": HPUAccelerator,
    "xpu": XPUAccelerator,
}
_broken_plugins: dict[str, str] = {}
_started: set[str] = set()
in_place_of_cuda: Accelerator | None = None
"""The target of a migration in force."""


@overload
def register(name: str, *, override: bool = False) -> Callable[[_Class], _Class]: ...
@overload
def register(name: str, cls: _Class, *, override: bool = False) -> _Class: ...
def register(name: str, cls: Any = None, *, override: bool = False) -> Any:
    """Give an Accelerator subclass a name, and a place in auto-detection. Without `cls`, this is a decorator.

    Taking a name that is in use needs `override=True`.
    """
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
        raise MisconfigurationException(f"{name!r} is not a name for an accelerator. Call register('name', TheClass).")
    if cls is None:
        return lambda decorated: register(name, decorated, override=override)
    name = name.lower()
    if name == "auto" or name in _ALIASES:
        raise MisconfigurationException(f"The accelerator name {name!r} is reserved. Choose another.")
    if not (isinstance(cls, type) and issubclass(cls, Accelerator)):
        raise MisconfigurationException(f"Cannot register {cls!r} as {name!r}: it is not a subclass of Accelerator.")
    if inspect.isabstract(cls):
        missing = ", ".join(sorted(cls.__abstractmethods__))
        raise MisconfigurationException(f"Cannot register {cls.__name__} as {name!r}: it does not define {missing}.")
    if issubclass(cls, TorchAccelerator) and not hasattr(cls, "device_type"):
        raise MisconfigurationException(f"Cannot register {cls.__name__} as {name!r}: it does not set device_type.")
    if _registered.get(name, cls) is not cls and not override:
        raise MisconfigurationException(
            f"The accelerator name {name!r} belongs to {_registered[name].__name__}."
            " Choose another, or pass override=True to replace it."
        )
    if "registered_name" not in vars(cls):
        cls.registered_name = name
    _registered[name] = cls
    _broken_plugins.pop(name, None)
    return cls


def names() -> list[str]:
    return list(_classes())


def lookup(name: str) -> type[Accelerator]:
    """The class behind a name or an alias, available or not."""
    _start_simulation()
    key = name.strip().lower()
    if key in _ALIASES:
        return _best([_registered[kind] for kind in _ALIASES[key]]) or _registered[_ALIASES[key][0]]
    if found := _registered.get(key) or _classes().get(key):  # Plug-ins are loaded only for an unknown name.
        return found
    if key in _broken_plugins:
        raise MisconfigurationException(f"The accelerator {key!r} is not available. {_broken_plugins[key]}")
    choices = ["auto", *names(), *_ALIASES]
    hint = " Choose the card with `devices`, as in devices=[1]." if ":" in key else did_you_mean(key, choices)
    raise MisconfigurationException(f"There is no accelerator {name!r}. Choose from {', '.join(choices)}.{hint}")


def resolve(request: str | Accelerator) -> Accelerator:
    """The available accelerator that `request` means. One asked for by name never turns into another."""
    _start_simulation()
    if isinstance(request, Accelerator):
        if reason := _obstacle(request):
            raise MisconfigurationException(f"The accelerator {request.name()!r} is not available. {reason}")
        return request
    if not isinstance(request, str):
        raise MisconfigurationException(
            f"accelerator={request!r} is not valid. Pass a name such as 'auto', or an instance of an Accelerator."
        )
    key = request.strip().lower()
    if key == "auto":
        candidates = list(_classes().values())
        for name, reason in _broken_plugins.items():
            warn(f"Passing over the plug-in for {name!r}. {reason}")
        return (_best(candidates) or CPUAccelerator)()
    cls = lookup(request)
    if reason := _obstacle(cls):
        if key in _ALIASES:
            reason = " ".join(f"{kind}: {_obstacle(_registered[kind])}" for kind in _ALIASES[key])
        raise MisconfigurationException(f"The accelerator {key!r} is not available. {reason}")
    return cls()


def stand_in_for(request: str | Accelerator) -> Accelerator | None:
    """A migration makes CUDA look present. A request that would choose it gets the migration's target."""
    if isinstance(request, str):
        return in_place_of_cuda if request.strip().lower() in ("auto", "gpu", "cuda") else None
    return in_place_of_cuda if type(request) is CUDAAccelerator else None


def unused_simulation(chosen: Accelerator) -> str | None:
    """The name of the device that this process simulates, where `chosen` is not that one."""
    return None if chosen.simulated else next((name for name, cls in _registered.items() if cls.simulated), None)


def describe() -> list[dict[str, Any]]:
    """A row for each accelerator. This asks the devices for their names and memory, so it may initialise them."""
    rows = []
    for name, cls in _classes().items():
        row = _absent(name, _obstacle(cls), cls.simulated)
        if row["reason"] is None:
            try:
                row |= _inspect(cls())
            except Exception as error:
                row["reason"] = f"It is detected, but does not answer: {_explain(error)}"
        rows.append(row)
    return rows + [_absent(name, reason) for name, reason in _broken_plugins.items() if name not in _registered]


def _absent(name: str, reason: str | None, simulated: bool = False) -> dict[str, Any]:
    facts = {"name": name, "available": False, "count": 0, "simulated": simulated, "reason": reason}
    return {**facts, "devices": [], "precisions": []}


def _inspect(accelerator: Accelerator) -> dict[str, Any]:
    devices = accelerator.get_parallel_devices(accelerator.parse_devices(accelerator.default_device_count()))
    cards = []
    for device in devices:
        stats = accelerator.get_device_stats(device)
        memory = stats.get("memory_total") if isinstance(stats, dict) else None
        cards.append({"device": str(device), "name": accelerator.device_name(device), "memory_total": memory})
    precisions = [name for name, dtype in _PRECISIONS.items() if not accelerator.dtype_substitute(dtype, devices[0])]
    if "16-mixed" in precisions and accelerator.loss_scaling_obstacle(devices[0]):
        precisions.remove("16-mixed")
    return {"available": True, "count": accelerator.auto_device_count(), "devices": cards, "precisions": precisions}


def _best(candidates: list[type[Accelerator]]) -> type[Accelerator] | None:
    # A simulation was asked for, so it goes first. Among equals the earlier registration wins.
    for cls in sorted(candidates, key=lambda cls: (not cls.simulated, -cls.priority)):
        available, fault = _probe(cls)
        if available:
            return cls
        if fault:
            warn(f"Passing over the accelerator {cls.name()!r}. {fault}")
    return None


def _probe(accelerator: Accelerator | type[Accelerator]) -> tuple[bool, str | None]:
    """Whether it is available, and if not, what is broken."""
    try:
        if accelerator.is_available():
            return True, None
        fault = accelerator.driver_fault()
    except Exception as error:
        fault = _explain(error)
    return False, fault and f"Its driver is broken: {fault}"


def _obstacle(accelerator: Accelerator | type[Accelerator]) -> str | None:
    available, fault = _probe(accelerator)
    return None if available else fault or accelerator.unavailable_reason()


def _explain(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def _classes() -> dict[str, type[Accelerator]]:
    _start_simulation()
    _load_plugins()
    backend = internals.custom_backend_name()  # Asked each time: importing a vendor's package renames it.
    claimed = backend in _registered or any(getattr(cls, "device_type", "") == backend for cls in _registered.values())
    if claimed or not hasattr(torch, backend):
        return dict(_registered)
    return {**_registered, backend: _accelerator_for(backend)}


@cache
def _accelerator_for(backend: str) -> type[Accelerator]:
    return type(f"{backend.upper()}Accelerator", (TorchAccelerator,), {"device_type": backend})


def _start_simulation() -> None:
    if (request := os.environ.get("ACCEL_SIMULATE", "").strip()) and "simulation" not in _started:
        _started.add("simulation")  # Before the call, which comes back here through the registry.
        try:
            accel.simulate(request)  # As if the program had.
        except BaseException as error:
            _started.remove("simulation")  # Else the next call would quietly use real hardware.
            if isinstance(error, MisconfigurationException):
                raise MisconfigurationException(f"ACCEL_SIMULATE={request}: {error}") from None
            raise


def _load_plugins() -> None:
    if "plugins" in _started:
        return
    from importlib.metadata import entry_points

    _started.add("plugins")
    for entry in entry_points(group="accel.accelerators"):
        try:
            register(entry.name, entry.load())
        except Exception as error:
            _broken_plugins[entry.name.lower()] = f"The entry point {entry.value} does not load: {_explain(error)}"
