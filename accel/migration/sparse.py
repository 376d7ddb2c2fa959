"""Sparse tensors on a device that has none. They become dense, and what would then give other numbers raises."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from accel.migration.patches import assign
from accel.migration.state import Migration

_LAYOUTS = ("coo", "csr", "csc", "bsr", "bsc")
_SPARSE = {getattr(torch, f"sparse_{name}") for name in _LAYOUTS}
FACTORIES = [getattr(torch, f"sparse_{name}_tensor") for name in (*_LAYOUTS, "compressed")]


def is_missing(m: Migration, tensor: Tensor, device: Any) -> bool:
    """Whether `device` lacks the tensor's layout."""
    return not m.target.has_sparse and tensor.layout in _SPARSE and m.is_target(device)


def dense(m: Migration, call: str, sparse: Tensor, device: Any, dtype: Any) -> Tensor:
    if sparse.requires_grad and sparse.is_leaf:
        raise _cannot_learn(m)
    return _in_place_of_sparse(m, call, sparse.to_dense().to(device, dtype))


def _in_place_of_sparse(m: Migration, call: str, tensor: Any) -> Tensor:
    m.note(call, f"sparse -> dense, on {m.target.name}")
    tensor._was_sparse = True
    return tensor


def _cannot_learn(m: Migration) -> NotImplementedError:
    return NotImplementedError(
        f"{m.target.name} has no sparse tensors, and a dense one would also learn where this one has no entry."
        " Keep it on the CPU, or learn its values and pass them to torch.sparse_coo_tensor."
    )


def refuse_parameters(m: Migration, undo: ExitStack) -> None:
    new = torch.nn.Parameter.__new__

    def checked(cls: Any, data: Any = None, requires_grad: bool = True) -> Any:
        if requires_grad and hasattr(data, "_was_sparse"):
            raise _cannot_learn(m)
        return new(cls, data, requires_grad)

    if not m.target.has_sparse:
        assign(undo, torch.nn.Parameter, "__new__", staticmethod(checked))


def _require_grad(m: Migration, func: Any, tensor: Tensor, /, requires_grad: bool = True) -> Any:
    if requires_grad and hasattr(tensor, "_was_sparse") and tensor.is_leaf:
        raise _cannot_learn(m)
    return func(tensor, requires_grad)


def _is_affected(m: Migration, tensor: Tensor) -> bool:
    if m.target.has_sparse or not m.is_target(tensor.device):
        return False
    return tensor.layout == torch.strided and not tensor.is_nested


def _to_sparse(m: Migration, func: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    if not _is_affected(m, tensor):
        return func(tensor, *args, **kwargs)
    if hasattr(tensor, "_was_sparse"):
        return tensor
    if tensor.requires_grad and torch.is_grad_enabled():
        raise _cannot_learn(m)
    return _in_place_of_sparse(m, "torch.Tensor.to_sparse", tensor.clone())


def _coalesce(m: Migration, func: Any, tensor: Tensor, /) -> Tensor:
    return tensor if _is_affected(m, tensor) else func(tensor)


def _needs_entries(m: Migration, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A dense tensor cannot tell an entry of 0 from no entry."""
    if args and _is_affected(m, args[0]):
        raise NotImplementedError(
            f"{m.target.name} has no sparse tensors, so this one is dense and has no entries for {func.__name__}."
            " Call it on the CPU, before the tensor moves."
        )
    return func(*args, **kwargs)


_ENTRIES = "indices _indices values _values _nnz crow_indices col_indices ccol_indices row_indices"
HANDLERS: dict[Any, Callable[..., Any]] = {
    Tensor.requires_grad_: _require_grad,
    Tensor.requires_grad.__set__: _require_grad,  # type: ignore[attr-defined]
    Tensor.coalesce: _coalesce,
    Tensor.to_sparse: _to_sparse,
    **{getattr(Tensor, f"to_sparse_{name}"): _to_sparse for name in _LAYOUTS[1:]},
    **{getattr(Tensor, name): _needs_entries for name in _ENTRIES.split()},
    **dict.fromkeys((torch.sparse.softmax, torch.sparse.log_softmax), _needs_entries),
}
