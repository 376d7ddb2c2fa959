"""Finds a call's row in a table, and says what that row allows."""

from functools import cache
from typing import NamedTuple

import torch

from accel.operators.calls import CASTS, CONSTANTS, Call
from accel.operators.tables import Row, rows_named

# One operator under several names. A name without a row of its own takes the rows of the others.
_SYNONYMS = [
    *(("abs", "absolute"), ("neg", "negative"), ("sub", "subtract"), ("mul", "multiply"), ("trunc", "fix")),
    *((f"a{op}", f"arc{op}") for op in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")),
    *(("ge", "greater_equal"), ("gt", "greater"), ("le", "less_equal"), ("lt", "less"), ("ne", "not_equal")),
    *((f"__{op}__", f"bitwise_{op}", f"__i{op}__") for op in ("and", "or", "xor")),
    ("__lshift__", "bitwise_left_shift", "__ilshift__"),
    ("__rshift__", "bitwise_right_shift", "__irshift__"),
    ("div", "divide", "true_divide"),
    ("cat", "concat", "concatenate"),
    ("clamp", "clip", "clamp_min", "clamp_max"),
    ("transpose", "swapaxes", "swapdims", "mT"),
    ("permute", "movedim", "moveaxis", "T"),
    ("expand", "expand_as", "broadcast_to"),
    ("view", "view_as"),
    ("new_empty", "new"),
    ("reshape", "reshape_as"),
    ("clone", "contiguous"),
    ("split", "split_with_sizes"),
    ("sigmoid", "expit"),
    ("matmul", "linalg.matmul"),
    ("cross", "linalg.cross"),
    ("normal", "randn", "randn_like"),
    ("uniform", "rand", "rand_like"),
    ("random", "randint", "randint_like"),
    ("to", *CASTS, *CONSTANTS),
    ("cross_entropy", "CrossEntropyLoss"),
    ("conv_transpose3d", "ConvTranspose3d"),
    ("channel_shuffle", "ChannelShuffle"),
    ("interpolate", "upsample"),
    ("grid_sample", "grid_sampler"),
    ("group_norm", "native_group_norm"),
    ("hardtanh", "relu6"),
]
# Other operators that often do the same job. One is suggested only where the table lists it for the dtype.
_ALTERNATIVES = {
    "view": ("reshape",),
    "flatten": ("reshape", "view"),
    "reshape": ("view",),
    "unflatten": ("reshape",),
    "narrow": ("index_select",),
    "chunk": ("split",),
    "clip": ("clamp",),
    "hardtanh": ("clamp",),
    "relu6": ("clamp",),
    "tile": ("repeat",),
    "argsort": ("sort",),
    "linalg.norm": ("linalg.vector_norm",),
    "__getitem__": ("index_select", "gather"),
    "einsum": ("matmul",),
    "scaled_dot_product_attention": ("matmul", "softmax"),
    "multi_head_attention_forward": ("linear", "matmul", "softmax"),
}
# 8x4 narrows only the weights of these. Everything else computes on 8-bit activations, as under 8x8.
_WEIGHTED = ("conv", "linear")
_QUANTIZED_DTYPES = {"8x8": "int8", "16x8": "int16", "8x4": "int4"}
_FLOAT_NAMES = {torch.float64: "fp64", torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


class Judgement(NamedTuple):
    dtype: str
    verdict: str
    row: str | None
    remedy: str | None


class _Need(NamedTuple):
    """What a row has to list."""

    target: str
    dtype: str
    profile: str
    mode: str | None

    def met_by(self, row: Row) -> bool:
        if self.target == "hpu":  # Gaudi computes int64 as int32.
            return self.dtype in row.dtypes or (self.dtype == "int64" and "int32" in row.dtypes)
        return self.profile in row.profiles and (
            self.mode in row.quantization if self.mode else self.dtype in row.dtypes
        )


@cache
def judge(call: Call, target: str, quantize: str | None) -> Judgement:
    need = _need(call, target, quantize)
    rows = _rows(target, call.namespace, call.op) or _rows(target, call.namespace, call.variant)
    if listed := next(filter(need.met_by, rows), None):
        return Judgement(need.dtype, "supported", listed.api, None)
    remedy = "; ".join(filter(None, [_other_dtypes(rows, need), _other_calls(call.op, need)])) or None
    return Judgement(need.dtype, "dtype" if rows else "unlisted", rows[0].api if rows else None, remedy)


def _need(call: Call, target: str, quantize: str | None) -> _Need:
    if quantize and call.dtype.is_floating_point:
        mode = "8x8" if quantize == "8x4" and not call.op.startswith(_WEIGHTED) else quantize
        return _Need(target, _QUANTIZED_DTYPES[mode], "INT", mode)
    dtype = _FLOAT_NAMES.get(call.dtype) or str(call.dtype).removeprefix("torch.")
    return _Need(target, dtype, "INT" if quantize else "FP", None)


def _rows(target: str, namespace: str, op: str) -> list[Row]:
    """The rows of the closest spelling that has any: `torch.sum` and `Tensor.sum` disagree, so the written one wins."""
    if namespace.startswith("torch.ops."):  # A custom operator is not torch's, whatever it is called.
        return []
    base = op if op.endswith("__") else op.removesuffix("_")
    synonyms = next((group for group in _SYNONYMS if base in group), ())
    for name in (op, base, f"{base}_", *(synonym + suffix for synonym in synonyms for suffix in ("", "_"))):
        if found := rows_named(target, name):
            return [row for home, row in found if home == namespace] or [row for _, row in found]
    return []


def _other_dtypes(rows: list[Row], need: _Need) -> str:
    if need.mode:
        options = [mode for row in rows for mode in row.quantization]
        options = options or [dtype for row in rows for dtype in row.dtypes]
    else:
        options = [dtype for row in rows for dtype in row.dtypes if need._replace(dtype=dtype).met_by(row)]
        floats = [dtype for dtype in options if dtype in _FLOAT_NAMES.values()]
        if need.target == "vgf":  # Its integer columns are quantized values, which no cast reaches.
            options = floats + [mode for row in rows for mode in row.quantization if need.profile == "FP"]
        elif need.dtype in _FLOAT_NAMES.values():
            options = floats or options
    return f"runs in {', '.join(dict.fromkeys(options))}" if options else ""


def _other_calls(op: str, need: _Need) -> str:
    spellings = [f"{home}.{op}" for home, row in rows_named(need.target, op) if need.met_by(row)]
    others = [name for name in _ALTERNATIVES.get(op, ()) if any(map(need.met_by, _rows(need.target, "torch", name)))]
    names = spellings[:1] or others
    if not names:
        return ""
    return f"{', '.join(names)} {'is' if len(names) == 1 else 'are'} listed for {need.mode or need.dtype}"
