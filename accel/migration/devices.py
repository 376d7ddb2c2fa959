"""The script holds CUDA devices and its tensors say that they are on one, while torch and accel see the real device."""

import ctypes
import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch
from torch.utils._device import DeviceContext

from accel.accelerators.imports import AfterImport
from accel.engine.engine import Engine
from accel.migration.patches import OBJECTS, assign, provides, stand_in_class, wraps
from accel.migration.report import is_script, is_script_module
from accel.migration.state import Migration, current
from accel.migration.tensors import noted_placement
from accel.notices import notice
from accel.trainer.module import Module

_IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_WORDS_BEFORE_FLAGS = 19  # In CPython's PyTypeObject, after the header that every object has.


def install(m: Migration, undo: ExitStack) -> None:
    enter = DeviceContext.__init__  # It lies below every other mode, so the migration's never sees what it adds.
    assign(undo, DeviceContext, "__init__", lambda self, device: enter(self, m.send_to(device) or device))
    for kind in (Module, Engine):
        assign(undo, kind, "device", _as_cuda(m, vars(kind)["device"]))
    _compare_by_card(m, undo)
    for name, adapt in (("torch._dynamo.variables", _follow_compiler), ("torch.distributed.fsdp", _place_fsdp)):
        undo.callback(AfterImport(name, functools.partial(adapt, m, undo)).cancel)


def _as_cuda(m: Migration, real: Any) -> property:
    read = real.fget

    def device(self: Any) -> torch.device:
        return (
            m.as_cuda(read(self)) if torch.compiler.is_dynamo_compiling() or is_script(sys._getframe(1)) else read(self)
        )

    return real.getter(device)


def _compare_by_card(m: Migration, undo: ExitStack) -> None:
    """Makes a tensor's device equal the one it was sent to, although several spellings may lead to one card.

    Hashes stay, so dicts and sets tell devices apart as they do on CUDA, and keep their keys when the migration ends.
    """
    plain_eq, plain_ne = torch.device.__eq__, torch.device.__ne__

    def equal(self: torch.device, other: Any) -> Any:
        same = plain_eq(self, other)
        return same if same is not False else m.is_same_card(self, other)

    def unequal(self: torch.device, other: Any) -> Any:
        differs = plain_ne(self, other)
        return differs if differs is not True else not m.is_same_card(self, other)

    if (flags := _device_class_flags()) is not None:
        for name, new, old in (("__eq__", equal, plain_eq), ("__ne__", unequal, plain_ne)):
            _set_on_device_class(flags, name, new)
            undo.callback(_set_on_device_class, flags, name, old)
    if torch.device("cuda") != torch.device("cuda", 0):
        notice("This Python cannot change how devices compare, so `cuda` and `cuda:0` differ, as they do on CUDA.")


def _device_class_flags() -> ctypes.c_ulong | None:
    """None where types are not laid out as in CPython."""
    if sys.implementation.name != "cpython":  # Elsewhere an id is no address.
        return None
    offset = object.__basicsize__ + _WORDS_BEFORE_FLAGS * ctypes.sizeof(ctypes.c_void_p)
    flags = ctypes.c_ulong.from_address(id(torch.device) + offset)
    return flags if flags.value == torch.device.__flags__ else None


def _set_on_device_class(flags: ctypes.c_ulong, name: str, method: Callable[..., Any]) -> None:
    """`torch.device` can be neither subclassed nor assigned to, and torch's parser takes no look-alike."""
    immutable = flags.value & _IMMUTABLE
    flags.value &= ~_IMMUTABLE
    try:
        setattr(torch.device, name, method)
    finally:
        flags.value |= immutable


def _place_fsdp(m: Migration, undo: ExitStack, fsdp: ModuleType) -> None:
    build = fsdp.FullyShardedDataParallel.__init__

    @functools.wraps(build)
    def __init__(*args: Any, device_id: Any = None, **kwargs: Any) -> None:
        if (device := m.send_to(device_id)) is not None:  # FSDP wants the index that the real tensors have.
            device_id = torch.empty(0, device=device).device
        build(*args, **kwargs, **({} if device_id is None else {"device_id": device_id}))

    assign(undo, fsdp.FullyShardedDataParallel, "__init__", __init__)
    if m.target.is_hpu:
        _sum_shards(undo)


def _sum_shards(undo: ExitStack) -> None:
    """`fully_shard` reduces with AVG unless it is told to sum and divide, and Gaudi has no AVG."""
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

    build = FSDPParamGroup.__init__

    @functools.wraps(build)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        build(self, *args, **kwargs)
        self.force_sum_reduction_for_comms = True

    assign(undo, FSDPParamGroup, "__init__", __init__)


def _follow_compiler(m: Migration, undo: ExitStack, variables: ModuleType) -> None:
    """Dynamo answers `device` and `is_cuda` by itself, and compiled code has to take the branches of eager code."""

    def answer(name: str, from_device: Callable[[torch.device], Any]) -> None:
        real = getattr(variables.TensorVariable, name)

        def attribute(tensor: Any, tx: Any) -> Any:
            if m.is_target(tensor.device) and is_script_module(tx.f_globals.get("__name__") or ""):
                return variables.ConstantVariable.create(from_device(tensor.device))
            return real(tensor, tx)

        assign(undo, variables.TensorVariable, name, attribute)

    answer("method_attr_device", m.as_cuda)
    answer("method_attr_is_cuda", lambda device: True)


@wraps("torch.get_default_device")
def _get_default_device(m: Migration, call: str, original: Any) -> torch.device:
    device = original()
    return device if device.type == "cpu" else m.as_cuda(device)


@wraps("torch.get_device_module")
def _get_device_module(m: Migration, call: str, original: Any, device: Any = None) -> Any:
    return original("cuda" if device is None else device)


@wraps("torch.jit.load")
def _jit_load(m: Migration, call: str, original: Any, f: Any, map_location: Any = None, *args: Any, **kw: Any) -> Any:
    return original(f, noted_placement(m, call, map_location, None)[0], *args, **kw)


@provides("torch.Stream", "torch.Event")
def _any_devices_class(call: str, m: Migration) -> type:
    name = call.rpartition(".")[2]
    real: Any = getattr(torch, name)
    cudas = OBJECTS[f"torch.cuda.{name}"](m)

    def build(device: Any = None, **options: Any) -> Any:
        if Migration.active is None or (device is not None and not current().translate(device)):
            return real(device, **options)
        return cudas(device, **options) if name == "Stream" else cudas(**options)

    return stand_in_class(call, build, lambda value: isinstance(value, (real, cudas)), real)
