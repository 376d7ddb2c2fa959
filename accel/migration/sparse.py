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
any_became_dense = False


def _functions(names: str) -> set[Any]:
    return {getattr(home, name) for home in (torch, Tensor) for name in names.split() if hasattr(home, name)}


_SPARSE_IF_FIRST_IS = {getattr(Tensor, name).__get__ for name in ("data", "T", "mT")} | _functions(
    """clone detach to cuda cpu type type_as float double half bfloat16 t transpose permute unsqueeze index_select neg
    __neg__ abs __abs__ sqrt pow __pow__ div __truediv__ sign sin tanh log1p expm1 relu zeros_like empty_like
    tensor as_tensor long int bool negative square divide true_divide swapaxes swapdims round nan_to_num
    __getitem__ select narrow_copy sum new_zeros new_empty"""
)
_SPARSE_IF_ANY_IS = _functions("mul multiply __mul__ __rmul__")
_SPARSE_IF_ALL_ARE = {torch.sparse.mm} | _functions(
    "add __add__ sub subtract __sub__ mm matmul __matmul__ cat concat concatenate stack hstack vstack"
)
_OPERANDS = ("input", "data", "tensors", "other", "mat2")


def is_missing(m: Migration, tensor: Tensor, device: Any) -> bool:
    """Whether `device` lacks the tensor's layout."""
    return not m.target.has_sparse and tensor.layout in _SPARSE and m.is_target(device)


def dense(m: Migration, call: str, sparse: Tensor, device: Any, dtype: Any) -> Tensor:
    if sparse.requires_grad and sparse.is_leaf:
        raise _cannot_learn(m)
    return _in_place_of_sparse(m, call, sparse.to_dense().to(device, dtype))


def _in_place_of_sparse(m: Migration, call: str, tensor: Any) -> Tensor:
    global any_became_dense
    any_became_dense = True
    m.note(call, f"sparse -> dense, on {m.target.name}")
    return marked(tensor)


def marked(result: Any) -> Any:
    if isinstance(result, Tensor) and result.ndim:  # One entry, or the sum of all, is dense on CUDA too.
        vars(result)["_was_sparse"] = True
    return result


def would_give_sparse(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> bool:
    """Whether the call's result would be sparse on CUDA, so that it must not become a parameter either."""
    if torch.compiler.is_dynamo_compiling():
        return False
    if kwargs:
        if kwargs.get("layout") is torch.strided:
            return False
        args = (*args, *(kwargs[name] for name in _OPERANDS if name in kwargs))
    if not args:
        return False
    marks = [hasattr(each, "_was_sparse") for each in (args[0] if isinstance(args[0], list | tuple) else args[:2])]
    if not any(marks):
        return False
    return (
        (marks[0] and func in _SPARSE_IF_FIRST_IS)
        or func in _SPARSE_IF_ANY_IS
        or (all(marks) and func in _SPARSE_IF_ALL_ARE)
    )


def _cannot_learn(m: Migration) -> NotImplementedError:
    return NotImplementedError(
        f"{m.target.name} has no sparse tensors, and a dense one would also learn where this one has no entry."
        " Keep it on the CPU, or learn its values and pass them to torch.sparse_coo_tensor."
    )


def refuse_parameters(m: Migration, undo: ExitStack) -> None:
    new = torch.nn.Parameter.__new__

    def checked(cls: Any, data: Any = None, requires_grad: bool = True) -> Any:
        if not hasattr(data, "_was_sparse"):
            return new(cls, data, requires_grad)
        if requires_grad:
            raise _cannot_learn(m)
        return marked(new(cls, data, requires_grad))  # It may be unfrozen later.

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


def _to_dense(m: Migration, func: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    return func(tensor.clone() if hasattr(tensor, "_was_sparse") else tensor, *args, **kwargs)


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
    Tensor.to_dense: _to_dense,
    Tensor.to_sparse: _to_sparse,
    **{getattr(Tensor, f"to_sparse_{name}"): _to_sparse for name in _LAYOUTS[1:]},
    **{getattr(Tensor, name): _needs_entries for name in _ENTRIES.split()},
    **dict.fromkeys((torch.sparse.softmax, torch.sparse.log_softmax), _needs_entries),
}
