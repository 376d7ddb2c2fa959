"""Devices and dtypes in factories and tensor methods. A torch function mode sees these however they were imported."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from accel.migration import sparse
from accel.migration.patches import provides, replaces, stand_in_class, wraps
from accel.migration.randomness import DefaultGenerator
from accel.migration.report import is_script, module_of
from accel.migration.rules import FFTS, TENSOR_TYPES
from accel.migration.state import Migration, arrow, current, is_from_a_tensor

# Layers make their parameters with the device and dtype that the script gave them.
_ACTING_FOR_SCRIPT = ("torch.nn.modules.", "torch.nn.utils.rnn", "torch.nn.parameter")
# Their dtype says how to read bytes that exist already, so another would change the values.
_REINTERPRETING = {"view", "frombuffer", "from_file", "asarray"}
# transformers looks where a new tensor lands. Told CUDA on the CPU target, it would load every model with a device map.
_PROBES_DEFAULT_DEVICE = "get_torch_context_manager_or_global_device"
_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.complex32: torch.complex64}
_TYPE_NAMES = {dtype: name for name, dtype in TENSOR_TYPES.items()}


class MigrationMode(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: Any = None, marks: bool = True
    ) -> Any:
        # Every torch call passes here, so the common case is three tests.
        if sparse.any_became_dense and marks and sparse.would_give_sparse(func, args, kwargs):
            return sparse.marked(self.__torch_function__(func, types, args, kwargs, marks=False))
        if func not in _HANDLERS:
            if not kwargs:
                return func(*args)
            if isinstance(kwargs.get("generator"), DefaultGenerator):
                kwargs = {**kwargs, "generator": None}
            if "device" not in kwargs and "dtype" not in kwargs and "pin_memory" not in kwargs:
                return func(*args, **kwargs)
        kwargs = kwargs or {}
        migration = Migration.active  # A thread can outlive the migration that it started in.
        if migration is None:
            return func(*args, **kwargs)
        if func in _QUESTIONS:  # torch and its layers ask in order to choose a kernel, and need the truth.
            applies = not torch.compiler.is_dynamo_compiling() and _is_scripts_question(sys._getframe(1))
        else:
            applies = torch.compiler.is_compiling() or _concerns_script(sys._getframe(1))
            if not applies and func is not torch.device:  # torch or accel may be passing the script's device on.
                device = args[1] if func is Tensor.to and len(args) > 1 else kwargs.get("device")
                applies = not isinstance(device, int) and migration.translate(device) is not None
        if not applies:
            return func(*args, **kwargs)
        return _HANDLERS.get(func, _factory)(migration, func, *args, **kwargs)


def _caller(frame: FrameType | None) -> FrameType | None:
    while frame is not None and frame.f_code.co_name in ("__torch_function__", "handle_torch_function"):
        if frame.f_code.co_name == "handle_torch_function" and frame.f_back:
            frame = frame.f_back  # This is `func` itself, written in Python.
        frame = frame.f_back
    return frame


def _concerns_script(frame: FrameType | None) -> bool:
    frame = _caller(frame)
    return frame is not None and (is_script(frame) or module_of(frame).startswith(_ACTING_FOR_SCRIPT))


def _is_scripts_question(frame: FrameType | None) -> bool:
    frame = _caller(frame)
    return frame is not None and is_script(frame) and frame.f_code.co_name != _PROBES_DEFAULT_DEVICE


def placement(m: Migration, device: Any, dtype: Any, source: Any = None) -> tuple[Any, Any, str]:
    """The device and dtype to use for those asked, and what changed. `source` is what the new tensor is made from."""
    changes = []
    if moved := m.send_to(device):
        if not is_from_a_tensor(device):
            changes.append(arrow(device, moved))
        device = moved
    on_device = m.is_target(source.device if device is None and isinstance(source, Tensor) else device)
    asked = dtype
    if dtype is None and device is not None and on_device and m.target.dtypes:
        while isinstance(source, (list, tuple)) and source:
            source = source[0]
        asked = getattr(source, "dtype", None)  # Data from NumPy or from a file arrives in a dtype that nobody named.
        if asked is not None and not isinstance(asked, torch.dtype):
            asked = {"float16": torch.float16, "float64": torch.float64}.get(str(asked))
    if used := m.substitute(asked, on_device):
        changes.append(arrow(asked, used))
        dtype = used
    return device, dtype, ", ".join(changes)


def noted_placement(m: Migration, call: str, device: Any, dtype: Any) -> tuple[Any, Any]:
    """`placement` for a call that is reported only when something changed."""
    device, dtype, changes = placement(m, device, dtype)
    if changes:
        m.note(call, changes)
    return device, dtype


def _factory(m: Migration, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    name = getattr(func, "__name__", "")
    device, dtype = kwargs.get("device"), kwargs.get("dtype")
    if name in _REINTERPRETING:
        device, _, changes = placement(m, device, None)
    else:
        device, dtype, changes = placement(m, device, dtype, args[0] if args else kwargs.get("data"))
    kwargs |= {key: value for key, value in (("device", device), ("dtype", dtype)) if value is not None}
    if kwargs.get("pin_memory") and not m.target.pins_memory:
        kwargs["pin_memory"] = False
        changes = f"{changes}, not pinned" if changes else "not pinned"
    if changes:
        m.note(f"torch.{name}" if hasattr(torch, name) else f"torch.Tensor.{name}", changes)
    return func(*args, **kwargs)


def split_to_arguments(args: tuple, kwargs: dict[str, Any]) -> tuple[Any, Any, tuple]:
    """The device and dtype of a call of `to`, which leave `kwargs`, and the positional flags after them."""
    device, dtype = kwargs.pop("device", None), kwargs.pop("dtype", None)
    if args and isinstance(args[0], Tensor):
        return args[0].device, args[0].dtype, args[1:]
    if args and not isinstance(args[0], (torch.dtype, type)):  # `float` and `int` are dtypes too.
        device, args = args[0], args[1:]
    if args and not isinstance(args[0], bool):
        dtype, args = args[0], args[1:]
    return device, dtype, args


def _to(m: Migration, func: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    options = dict(kwargs)
    asked, dtype, flags = split_to_arguments(args, options)
    device, dtype, changes = placement(m, asked, dtype, tensor)
    if sparse.is_missing(m, tensor, device):
        return sparse.dense(m, "torch.Tensor.to", tensor, device, dtype)
    if changes:
        m.note("torch.Tensor.to", changes)
    elif device is asked:
        return func(tensor, *args, **kwargs)
    return func(tensor, device, dtype, *flags, **options)


def _cuda(m: Migration, func: Any, tensor: Tensor, /, device: Any = None, non_blocking: bool = False, **kw: Any) -> Any:
    device, dtype, changes = placement(m, "cuda" if device is None else device, None, tensor)
    if sparse.is_missing(m, tensor, device):
        return sparse.dense(m, "torch.Tensor.cuda", tensor, device, dtype)
    m.note("torch.Tensor.cuda", changes)
    return tensor.to(device, dtype, non_blocking, **kw)


def _sparse_factory(m: Migration, func: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    at = 1 if func is torch.sparse_coo_tensor else 2
    values = args[at] if len(args) > at else kwargs.get("values")
    asked = getattr(values, "device", None) if kwargs.get("device") is None else kwargs["device"]
    device, dtype, _ = placement(m, asked, kwargs.get("dtype"), values)
    if m.target.has_sparse or not m.is_target(device):
        return _factory(m, func, *args, **kwargs)
    args, kwargs = tree_map_only(Tensor, Tensor.cpu, (args, kwargs))
    return sparse.dense(m, "torch.sparse_coo_tensor", func(*args, **kwargs | {"device": "cpu"}), device, dtype)


def _cast(name: str, dtype: torch.dtype) -> Callable[..., Tensor]:
    def cast(m: Migration, func: Any, tensor: Tensor, /, **kwargs: Any) -> Tensor:
        _, used, changes = placement(m, None, dtype, tensor)
        if not changes:
            return func(tensor, **kwargs)
        m.note(f"torch.Tensor.{name}", changes)
        return tensor.to(used, **kwargs)

    return cast


def _parse_type(kind: Any) -> tuple[str | None, Any]:
    """The device type and dtype of `torch.cuda.FloatTensor`, of its name, or of a dtype."""
    if isinstance(kind, torch.dtype):
        return None, kind
    name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
    home, _, name = name.rpartition(".")
    if name not in TENSOR_TYPES or home not in ("torch", "torch.cuda", "torch.hpu"):
        return None, None
    return "cpu" if home == "torch" else "cuda", TENSOR_TYPES[name]


def _type(m: Migration, func: Any, tensor: Tensor, /, dtype: Any = None, non_blocking: bool = False, **kw: Any) -> Any:
    if dtype is None:
        if not m.is_target(tensor.device) or tensor.dtype not in _TYPE_NAMES or tensor.layout != torch.strided:
            return func(tensor)
        m.note("torch.Tensor.type")
        return f"torch.cuda.{_TYPE_NAMES[tensor.dtype]}"
    device, used, changes = placement(m, *_parse_type(dtype), tensor)
    if not changes:
        return func(tensor, dtype, non_blocking, **kw)
    m.note("torch.Tensor.type", changes)
    return tensor.to(device, used, non_blocking, **kw)


def _is_cuda(m: Migration, func: Any, tensor: Tensor, /) -> bool:
    if not m.is_target(tensor.device):
        return func(tensor)
    m.note("torch.Tensor.is_cuda")
    return True


def _tensors_device(m: Migration, func: Any, tensor: Tensor, /) -> torch.device:
    return m.as_cuda(func(tensor))


def _get_device(m: Migration, func: Any, tensor: Tensor, /) -> int:
    return m.as_cuda(tensor.device).index if m.is_target(tensor.device) else func(tensor)


def _parse_to(m: Migration, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Lightning and others learn from this where a module is sent, and keep the answer as its device."""
    if args and type(args[0]) is int:
        args = (f"cuda:{args[0]}", *args[1:])
    return func(*args, **kwargs)


def _numpy(m: Migration, func: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if tensor.dtype == torch.bfloat16 and m.target.gives_bfloat16:
        m.note("torch.Tensor.numpy")
        tensor = tensor.to(torch.float16)
    return func(tensor, *args, **kwargs)


def _pin_memory(m: Migration, func: Any, tensor: Tensor, /, device: Any = None) -> Tensor:
    m.note("torch.Tensor.pin_memory")
    return func(tensor) if m.target.pins_memory else tensor


def _histc(m: Migration, func: Any, /, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Only CUDA is known to count integers, which is how mixtures of experts size their groups."""
    if input.is_floating_point() or not m.is_target(input.device):
        return func(input, *args, **kwargs)
    m.note("torch.histc")
    out = kwargs.pop("out", None)
    counts = func(input.to(m.substitute(torch.float64) or torch.float64), *args, **kwargs).to(input.dtype)
    return counts if out is None else out.resize_(counts.shape).copy_(counts)


def _fft(m: Migration, func: Any, /, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """torch refuses 16 bits by the device's name, before any kernel is chosen."""
    if input.dtype not in _WIDER or not m.is_target(input.device):
        return func(input, *args, **kwargs)
    m.note(f"torch.fft.{func.__name__.removeprefix('fft_')}")
    out = kwargs.pop("out", None)
    result = func(input.to(_WIDER[input.dtype]), *args, **kwargs)
    # bfloat16 has no complex type, and the CPU's autocast runs every FFT in float32.
    if input.dtype != torch.bfloat16 and not torch.is_autocast_enabled(m.target.type):
        result = result.to(torch.complex32 if result.is_complex() else torch.float16)
    return result if out is None else out.resize_(result.shape).copy_(result)


def _lstm(m: Migration, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Under autocast, torch hands an LSTM to oneDNN even where this CPU has no 16-bit kernel for it."""
    if torch.compiler.is_compiling() or not torch.is_autocast_enabled("cpu"):
        return func(*args, **kwargs)
    enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        return func(*args, **kwargs)
    finally:
        torch._C._set_mkldnn_enabled(enabled)


def _device(m: Migration, func: Any, /, *args: Any, **kwargs: Any) -> torch.device:
    is_index = len(args) == 1 and isinstance(args[0], int) and args[0] >= 0
    device = func("cuda", args[0]) if is_index else func(*args, **kwargs)
    if used := m.translate(device):
        m.note("torch.device", arrow(device, used))
    return device


_QUESTIONS: dict[Any, Callable[..., Any]] = {
    Tensor.is_cuda.__get__: _is_cuda,  # type: ignore[attr-defined]
    Tensor.device.__get__: _tensors_device,
    Tensor.get_device: _get_device,
    torch.get_device: _get_device,
    torch._C._nn._parse_to: _parse_to,
}
_HANDLERS: dict[Any, Callable[..., Any]] = {
    Tensor.to: _to,
    Tensor.cuda: _cuda,
    Tensor.half: _cast("half", torch.float16),
    Tensor.bfloat16: _cast("bfloat16", torch.bfloat16),
    Tensor.double: _cast("double", torch.float64),
    Tensor.type: _type,
    Tensor.numpy: _numpy,
    Tensor.__array__: _numpy,
    Tensor.pin_memory: _pin_memory,
    Tensor.histc: _histc,
    torch.histc: _histc,
    torch.lstm: _lstm,
    **{getattr(torch.fft, name): _fft for name in FFTS},
    **dict.fromkeys(sparse.FACTORIES, _sparse_factory),
    **sparse.HANDLERS,
    torch.device: _device,
    **_QUESTIONS,
}


@provides(*(f"torch.cuda.{name}" for name in TENSOR_TYPES))
def _typed_constructor(call: str, _: Migration) -> type:
    name = call.rpartition(".")[2]
    dtype = TENSOR_TYPES[name]

    def build(*args: Any, device: Any = None) -> Tensor:
        m = current()
        m.note(call)
        used = m.substitute(dtype) or dtype
        if len(args) == 1 and isinstance(args[0], Tensor):
            return args[0].to(m.device(device), used)
        return getattr(torch, name)(*args).to(m.device(device), used)

    def recognise(value: Any) -> bool:
        m = current()
        return isinstance(value, Tensor) and m.is_target(value.device) and value.dtype == (m.substitute(dtype) or dtype)

    made: Any = stand_in_class(call, build, recognise)
    made.dtype, made.is_cuda = dtype, True
    return made


@wraps("torch.range")
def _range(m: Migration, call: str, original: Any, *args: Any, **kwargs: Any) -> Tensor:
    return _factory(m, original, *args, **kwargs)  # The one factory that no mode sees.


@wraps("torch.set_default_device")
def _set_default_device(m: Migration, call: str, original: Any, device: Any) -> None:
    used, _ = noted_placement(m, call, device, None)
    original(used)


@wraps("torch.set_default_dtype")
def _set_default_dtype(m: Migration, call: str, original: Any, d: Any) -> None:
    _, used = noted_placement(m, call, None, d)
    original(used)


@wraps("torch.set_default_tensor_type")
def _set_default_tensor_type(m: Migration, call: str, original: Any, t: Any) -> None:
    asked, dtype = _parse_type(t)
    if asked is None:
        return original(t)
    device, dtype = noted_placement(m, call, asked, dtype)
    torch.set_default_dtype(dtype)
    set_default_device(device if asked == "cuda" else None)


def set_default_device(device: Any) -> None:
    torch.set_default_device(device)
    if device is None:  # On torch 2.9, `get_default_device` fails on what setting None leaves there.
        vars(torch._GLOBAL_DEVICE_CONTEXT).pop("device_context", None)


@replaces("torch.Tensor.record_stream")
def _record_stream(m: Migration, tensor: Tensor, stream: Any) -> None:
    torch._C.TensorBase.record_stream(tensor, stream)
