"""Lets XLA partition a scatter over shards of unequal length, as those of a ragged batch are.

XLA pads such indices with a 32-bit constant, and aborts the process if they have 64 bits. Most scatters are the
backward pass of a lookup, such as an embedding, `gather` or `max`, so the user cannot choose their dtype.

The kernels wrapped here are all those in torch_xla 2.9 that hand a caller's indices to `xla::Scatter`. Every other
spelling, in place or not, forward or backward, comes down to one of them.

`all` and `any` are wrapped too: XLA can only partition them over booleans.
"""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

# The position of the indices among each kernel's arguments.
_INDICES_AT = {
    **dict.fromkeys(("embedding_dense_backward", "index_put_", "_index_put_impl_", "put_"), 1),
    **dict.fromkeys(("max_unpool2d", "max_unpool3d"), 1),
    **dict.fromkeys(("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce"), 2),
    **dict.fromkeys(("scatter_add", "scatter_reduce.two", "index_add"), 2),
}
_INT32_MAX = 2**31 - 1


@functools.cache
def narrow_scatter_indices() -> torch.library.Library:
    """Holds for the rest of the process, as SPMD does: the cache keeps the library alive."""
    wrappers: dict[str, Any] = {name: functools.partial(_narrowing, name) for name in _INDICES_AT}
    # The first two refuse 32-bit indices, so they become `index_put`.
    wrappers |= dict.fromkeys(("index_fill_.int_Scalar", "index_fill_.int_Tensor"), _index_fill)
    wrappers |= {"index_copy": _index_copy, "masked_scatter": _masked_scatter}
    wrappers |= dict.fromkeys(("all", "all.dim", "any", "any.dim"), _over_booleans)
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, wrapper in wrappers.items():
            kernel = torch.library.get_kernel(f"aten::{name}", "XLA")
            library.impl(name, functools.partial(wrapper, kernel.call_boxed), "XLA", with_keyset=True)
    return library


def _narrowing(name: str, kernel: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    at, reach = _INDICES_AT[name], args[0].numel() if name == "put_" else max(args[0].shape, default=0)
    if reach > _INT32_MAX:  # Narrowed indices would wrap around.
        return kernel(keys, *args, **kwargs)
    indices = _narrowed(args[at]) if isinstance(args[at], Tensor) else _narrowed_list(args[0], args[at])
    return kernel(keys, *args[:at], indices, *args[at + 1 :], **kwargs)


def _narrowed(index: Tensor) -> Tensor:
    if index.dtype != torch.int64:
        return index
    # Those of `max_pool` and `cummax` only claim 64 bits, and their cast fails until a sum has widened them.
    return (index + index.new_zeros(())).int()


def _narrowed_list(tensor: Tensor, indices: list[Tensor | None]) -> list[Tensor | None]:
    """torch_xla would turn a mask into 64-bit positions. One that does not fit is left for it to refuse."""
    result: list[Tensor | None] = []
    for index in indices:
        if index is None:
            result.append(None)
        elif index.dtype in (torch.bool, torch.uint8) and index.shape == tensor.shape[len(result) :][: index.dim()]:
            positions = _narrowed(index.nonzero())
            result += [aten.select_copy(positions, 1, dim) for dim in range(index.dim())]
        else:
            result.append(_narrowed(index))
    return result


def _index_copy(kernel: Any, keys: Any, tensor: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    if not (tensor.dim() and index.dim() == 1 and index.dtype == torch.int64):
        return kernel(keys, tensor, dim, index, source)
    return aten.index_put(tensor, [*[None] * (dim % tensor.dim()), index], source)


def _index_fill(kernel: Any, keys: Any, tensor: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    if not (tensor.dim() and index.dim() == 1 and index.dtype == torch.int64):
        return kernel(keys, tensor, dim, index, value)
    filling = value.to(tensor.device, tensor.dtype) if isinstance(value, Tensor) else tensor.new_full((), value)
    return aten.index_put_(tensor, [*[None] * (dim % tensor.dim()), index], filling)


def _masked_scatter(kernel: Any, keys: Any, tensor: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """As a lookup. The scatter has a length that depends on the mask, which XLA cannot split into unequal shards."""
    if not (0 < tensor.numel() <= _INT32_MAX and source.numel() and source.dtype == tensor.dtype):
        return kernel(keys, tensor, mask, source)
    mask = aten.expand_copy(mask, torch.broadcast_shapes(mask.shape, tensor.shape))
    turns = (aten.view_copy(mask, [-1]).int().cumsum(0, dtype=torch.int32) - 1).clamp(min=0)
    values = aten.view_copy(source, [-1]).index_select(0, turns)
    return torch.where(mask, aten.view_copy(values, mask.shape), tensor)


def _over_booleans(kernel: Any, keys: Any, tensor: Tensor, *args: Any) -> Tensor:
    result = kernel(keys, tensor if tensor.dtype == torch.bool else tensor != 0, *args)
    return result.to(torch.uint8) if tensor.dtype == torch.uint8 else result
