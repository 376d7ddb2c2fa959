"""Turns what a TorchFunctionMode sees into the operator that the user wrote and the dtype that it computed in."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from accel.operators.tables import split_name

TENSOR = "torch.Tensor"
FUNCTIONAL = "torch.nn.functional"

# Python operators and torch's private spellings, by the name that the tables would give them.
_PUBLIC_NAMES = {
    **{f"__{op}__": op for op in ("eq", "ne", "lt", "le", "gt", "ge", "abs", "neg", "add", "sub", "mul", "matmul")},
    **{f"__r{op}__": op for op in ("add", "mul", "matmul", "pow")},
    **{f"__r{op}__": f"__{op}__" for op in ("and", "or", "xor", "lshift", "rshift")},
    **{f"__i{op}__": f"{op}_" for op in ("add", "sub", "mul", "div", "pow")},
    **dict.fromkeys(("__truediv__", "__rtruediv__", "__div__", "__rdiv__"), "div"),
    **dict.fromkeys(("__floordiv__", "__rfloordiv__"), "floor_divide"),
    **dict.fromkeys(("__mod__", "__rmod__"), "remainder"),
    **dict.fromkeys(("__int__", "__float__", "__index__", "__complex__"), "item"),
    "__bool__": "is_nonzero",
    "__contains__": "eq",
    "__ifloordiv__": "floor_divide_",
    "__imod__": "remainder_",
    "__invert__": "bitwise_not",
    "__itruediv__": "div_",
    "__pow__": "pow",
    "__reversed__": "flip",
    "__rsub__": "rsub",
    "_threshold": "threshold",
    "_weight_norm": "weight_norm",
    "log_sigmoid": "logsigmoid",
}
CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int", "short", "char", "byte", "bool"}
CONSTANTS = {"tensor", "as_tensor", "asarray", "new_tensor"}
# These give a tensor, but compute nothing on the device.
_BOOKKEEPING = {
    *("data", "grad", "_grad", "_base", "detach", "detach_", "requires_grad_", "share_memory_", "__deepcopy__"),
    *("cpu", "cuda", "hpu", "xpu", "_make_subclass", "as_subclass"),
}
# These compute, but give no tensor. Every other such call reads metadata, as `size` does.
_WITHOUT_RESULT = {"item", "is_nonzero", "equal", "allclose", "eq", "__setitem__"}
_COMPARISONS = {
    *("eq", "ne", "lt", "le", "gt", "ge", "greater", "greater_equal", "less", "less_equal", "not_equal"),
    *("logical_and", "logical_or", "logical_xor", "isclose", "equal"),
}
# These give counts, positions or truth values, whatever they read.
_SUMMARIES = {
    *("sum", "cumsum", "prod", "cumprod", "count_nonzero", "nonzero", "argmax", "argmin", "argsort", "searchsorted"),
    *("any", "all", "isnan", "isinf", "isfinite", "isneginf", "isposinf", "signbit", "logical_not"),
}


@dataclass(frozen=True)
class Call:
    namespace: str
    op: str
    dtype: torch.dtype
    variant: str = ""
    """The operator that this call amounts to, where that depends on its arguments: `x[mask] = 0` is `index_put_`."""


def describe(func: Callable[..., Any], args: tuple, kwargs: dict[str, Any], result: Any) -> Call | None:
    """None for a call that computes nothing."""
    namespace, op = _name(func)
    output = next(tensors_in(result), None)
    if op in _BOOKKEEPING or (output is None and op not in _WITHOUT_RESULT and not _is_in_place(op, kwargs)):
        return None
    operands = list(tensors_in((args, kwargs)))
    if output is None and not operands:
        return None
    if operands and result is operands[0] and not _is_in_place(op, kwargs):
        return None  # `contiguous` on a contiguous tensor, `dropout` in evaluation.
    return Call(namespace, op, _compute_dtype(op, args, operands, output), _variant(op, args))


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def _name(func: Any) -> tuple[str, str]:
    # torch.overrides.resolve_name picks any of a function's aliases: it calls torch.mm "torch.spmm".
    if isinstance(func, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        library, op = str(func).split(".")[:2]  # "aten.add.Tensor"
        if library != "aten":
            return "torchvision.ops" if library == "torchvision" else f"torch.ops.{library}", op
    else:
        op = getattr(func, "__name__", type(func).__name__)
    if op == "__get__":
        owner = func.__self__
        return TENSOR, getattr(owner, "fget", owner).__name__
    if getattr(Tensor, op, None) is func or getattr(func, "__qualname__", "").startswith(("Tensor.", "TensorBase.")):
        return TENSOR, _PUBLIC_NAMES.get(op, op)
    if op.startswith(("linalg_", "fft_", "special_")):
        return split_name("torch." + op.replace("_", ".", 1))
    op = _PUBLIC_NAMES.get(op, op)
    # Migration replaces some of F's functions, and then calls the original.
    written = getattr(torch.nn.functional, op, None)
    return FUNCTIONAL if written is func or (written and not hasattr(torch, op)) else "torch", op


def _is_in_place(op: str, kwargs: dict[str, Any]) -> bool:
    if op.endswith("__"):
        return op in ("__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__")
    if "dropout" in op and kwargs.get("training") is False:
        return False
    return op.endswith("_") or bool(kwargs.get("inplace")) or kwargs.get("out") is not None


def _compute_dtype(op: str, args: tuple, operands: list[Tensor], output: Tensor | None) -> torch.dtype:
    """Mostly the result's dtype, which autocast and promotion decide, and masks and indices do not."""
    if op in _COMPARISONS and len(args) > 1 and isinstance(args[1], (Tensor, int, float)):
        return torch.result_type(args[0], args[1])
    if output is None:
        return operands[0].dtype
    if not operands or op in CASTS or op in CONSTANTS or op.startswith("new_") or op.endswith("_like"):
        return output.dtype
    first = operands[0]
    reads_first = not output.is_floating_point() and (first.is_floating_point() or op in _SUMMARIES | _COMPARISONS)
    return first.dtype if first.is_complex() or (reads_first and not output.is_complex()) else output.dtype


def _variant(op: str, args: tuple) -> str:
    if op not in ("__getitem__", "__setitem__"):
        return ""
    parts = args[1] if isinstance(args[1], tuple) else (args[1],)
    is_view = all(part is None or part is ... or isinstance(part, (int, slice)) or _is_scalar(part) for part in parts)
    if op == "__getitem__":
        return "as_strided" if is_view else "index"
    if not is_view:
        return "index_put_"
    return "copy_" if isinstance(args[2], Tensor) else "fill_"


def _is_scalar(index: Any) -> bool:
    return getattr(index, "ndim", None) == 0 and index.dtype != torch.bool
