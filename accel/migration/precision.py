"""Autocast and the loss scaler."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from accel.migration.patches import assign, replaces, wraps
from accel.migration.report import is_script
from accel.migration.state import Migration, arrow
from accel.migration.target import short


def _means_device(m: Migration, device_type: Any) -> bool:
    # On the CPU target, "cpu" is the script's own word for the host.
    return bool(m.translate(device_type)) or (m.is_target(device_type) and not m.target.is_cpu)


@wraps("torch.autocast", inside_torch=True)
def _autocast(
    m: Migration,
    call: str,
    original: Any,
    self: Any,
    device_type: str,
    dtype: torch.dtype | None = None,
    enabled: bool = True,
    cache_enabled: bool | None = None,
) -> None:
    # torch.cuda.amp.autocast and compiled code arrive through subclasses, from inside torch.
    asked_by_script = type(self) is not torch.autocast or is_script(sys._getframe(2))
    if asked_by_script and _means_device(m, device_type):
        asked = dtype or torch.float16
        if dtype is None and torch.is_autocast_enabled(m.target.type):  # A nested block keeps the outer dtype.
            asked = torch.get_autocast_dtype(m.target.type)
        dtype = m.substitute(asked) or asked
        if device_type != m.target.type or dtype != asked:
            changes = [arrow(device_type, m.target.type)] * (device_type != m.target.type)
            changes.append(arrow(asked, dtype) if dtype != asked else f"in {short(dtype)}")
            m.note("torch.cuda.amp.autocast" if "cuda" in type(self).__module__ else call, ", ".join(changes))
        device_type, enabled = m.target.type, enabled and dtype != torch.float32
    original(self, device_type, dtype, enabled, cache_enabled)


@wraps("torch.amp.GradScaler", inside_torch=True)
def _grad_scaler(
    m: Migration, call: str, original: Any, self: Any, device: Any = "cuda", *args: Any, **kw: Any
) -> None:
    if not (type(self) is not torch.amp.GradScaler or is_script(sys._getframe(2))) or not _means_device(m, device):
        return original(self, device, *args, **kw)
    original(self, m.target.type, *args, **kw)
    if self._enabled:
        m.note("torch.cuda.amp.GradScaler" if "cuda" in type(self).__module__ else call)
        if m.target.scaling_obstacle:
            self._enabled, self._disabled_by_migration = False, True


@wraps("torch.cuda.amp.GradScaler.state_dict", inside_torch=True)
def _scaler_state(m: Migration, call: str, original: Any, self: Any) -> dict[str, Any]:
    if not getattr(self, "_disabled_by_migration", False):
        return original(self)
    m.note(call)
    # The script may read these keys, and a scaler on CUDA refuses to load an empty state.
    rates = {name: getattr(self, f"_{name}") for name in ("growth_factor", "backoff_factor", "growth_interval")}
    return {"scale": 1.0, **rates, "_growth_tracker": 0}


def share_scaler_state(undo: ExitStack) -> None:
    """The rule is listed under the old class, and holds for the new one too."""
    assign(undo, torch.amp.GradScaler, "state_dict", torch.cuda.amp.GradScaler.state_dict)


@replaces("torch.cuda.amp.custom_fwd")
def _old_custom_fwd(m: Migration, fwd: Any = None, *, cast_inputs: Any = None) -> Callable[..., Any]:
    return torch.amp.custom_fwd(fwd, device_type=m.target.type, cast_inputs=m.substitute(cast_inputs) or cast_inputs)


@replaces("torch.cuda.amp.custom_bwd")
def _old_custom_bwd(m: Migration, bwd: Any) -> Callable[..., Any]:
    return torch.amp.custom_bwd(bwd, device_type=m.target.type)


@wraps("torch.amp.custom_fwd", "torch.amp.custom_bwd")
def _custom(m: Migration, call: str, original: Any, *args: Any, device_type: str, **kwargs: Any) -> Any:
    if _means_device(m, device_type):
        m.note(call)
        device_type = m.target.type
        kwargs = {key: m.substitute(value) or value for key, value in kwargs.items()}
    return original(*args, device_type=device_type, **kwargs)


@wraps("torch.is_autocast_enabled", "torch.get_autocast_dtype")
def _ask_autocast(m: Migration, call: str, original: Any, device_type: str = "cuda") -> Any:
    if device_type != "cuda":
        return original(device_type)
    m.note(call)
    return _autocast_dtype(m) if call.endswith("dtype") else original(m.target.type)


@wraps("torch.set_autocast_enabled", "torch.set_autocast_dtype")
def _set_autocast(m: Migration, call: str, original: Any, *args: Any) -> None:
    if len(args) == 2 and args[0] != "cuda":
        return original(*args)
    m.note(call)
    original(m.target.type, m.substitute(args[-1]) or args[-1])


@replaces("torch.get_autocast_gpu_dtype")
def _autocast_dtype(m: Migration) -> torch.dtype:
    if torch.is_autocast_enabled(m.target.type):
        return torch.get_autocast_dtype(m.target.type)
    return m.substitute(torch.float16) or torch.float16
