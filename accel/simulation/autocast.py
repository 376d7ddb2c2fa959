"""Which operators `torch.autocast` runs in which dtype on the device."""

import threading
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.library import Library

from accel.accelerators.autocast_lists import CONVOLUTIONS, GPU_LOW, GPU_WIDEST
from accel.simulation.card import card, fail
from accel.simulation.kernels import aten_operators, tree_map


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_SELF_PROMOTING = _names("cat stack index_copy")

# The default lists of the Gaudi bridge. The norms lower their input, and leave their weights alone.
_GAUDI_NORMS = _names("batch_norm group_norm instance_norm layer_norm")
_GAUDI_LOW = CONVOLUTIONS | _names(
    """addmm addbmm baddbmm bmm dot dropout feature_dropout leaky_relu linear matmul mean mm mul mv softmax log_softmax
    scaled_dot_product_attention"""
)
_GAUDI_FLOAT32 = _names(
    """acos addcdiv asin atan2 bilinear binary_cross_entropy binary_cross_entropy_with_logits cdist cosh
    cosine_embedding_loss cosine_similarity cross_entropy_loss dist div divide embedding embedding_bag erfinv exp expm1
    hinge_embedding_loss huber_loss kl_div l1_loss log log10 log1p log2 logsumexp margin_ranking_loss mse_loss
    multi_margin_loss multilabel_margin_loss nll_loss pdist poisson_nll_loss pow reciprocal renorm rsqrt sinh
    smooth_l1_loss soft_margin_loss softplus tan topk triplet_margin_loss true_divide"""
)


class _Casts(threading.local):
    """torch keeps the 16-bit copy of each trained weight until the outermost autocast block ends."""

    def __init__(self) -> None:
        self._kept: dict[Tensor, Tensor] = {}

    def of(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        is_plain = type(tensor) in (Tensor, torch.nn.Parameter)
        is_weight = is_plain and tensor.requires_grad and tensor.is_leaf and tensor.dtype == torch.float32
        if not (is_weight and not tensor._is_view() and torch.is_grad_enabled() and torch.is_autocast_cache_enabled()):
            return tensor.to(dtype)
        if tensor not in self._kept or self._kept[tensor].dtype != dtype:
            self._kept[tensor] = tensor.to(dtype)
        return self._kept[tensor]

    def clear(self) -> None:
        self._kept.clear()


_casts = _Casts()


def register_autocast(library: Library, fallbacks: Library) -> None:
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    clear = torch.clear_autocast_cache

    def clear_autocast_cache() -> None:
        clear()
        _casts.clear()

    torch.clear_autocast_cache = clear_autocast_cache
    for op, name, has_kernel in aten_operators():
        if card.kind.name == "hpu":
            listed = not op._schema.is_mutable and name in _GAUDI_LOW | _GAUDI_NORMS | _GAUDI_FLOAT32
            policy = "input" if name in _GAUDI_NORMS else "low" if name in _GAUDI_LOW else "float32"
        else:
            listed = has_kernel(f"Autocast{card.kind.name.upper()}")
            policy = "low" if name in GPU_LOW else "widest" if name in GPU_WIDEST else "float32"
            if name == "binary_cross_entropy" and card.kind.name != "mps":
                policy = "banned"
        # The CPU's own list adds the operators for which it has no half-precision kernel.
        if not listed and has_kernel("AutocastCPU") and name not in _SELF_PROMOTING:
            listed, policy = True, "low" if name in GPU_LOW else "float32"
        if listed:
            library.impl(op, partial(_cast_and_run, op, policy), "AutocastPrivateUse1")


def _cast_and_run(op: OpOverload, policy: str, /, *args: Any, **kwargs: Any) -> Any:
    if policy == "banned":
        fail(RuntimeError, "binary_cross_entropy and BCELoss are unsafe to autocast. Use BCEWithLogitsLoss")
    dtype = torch.get_autocast_dtype(card.device.type)
    if policy == "float32" or (policy == "widest" and any(_is_float32(arg) for arg in args)):
        dtype = torch.float32

    def cast(value: Any) -> Any:
        eligible = isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64
        return _casts.of(value, dtype) if eligible and not value.is_cpu else value

    autocast_key = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)  # type: ignore[attr-defined]
    with torch._C._ExcludeDispatchKeyGuard(autocast_key), torch._C.DisableTorchFunction():
        args = (cast(args[0]), *args[1:]) if policy == "input" else tree_map(cast, args)
        # The packet, because a number may stand where this overload has a tensor.
        return op.overloadpacket(*args, **kwargs)


def _is_float32(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.float32
