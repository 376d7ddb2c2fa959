"""Copies of a run's state on the host, to find out what hooks have changed and to take that back."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from accel.checkpoint.trees import Keys
from accel.checkpoint.weights import is_sharded, local_part


class TensorCopy:
    """Of a sharded tensor, it holds this rank's shard."""

    def __init__(self, tensor: Any) -> None:
        self._values = local_part(tensor).to("cpu", copy=True)
        self._layout = (
            (tensor.device_mesh, tensor.placements, tensor.shape, tensor.stride()) if is_sharded(tensor) else None
        )

    def equals(self, tensor: Any) -> bool:
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
            return False
        return tensor.dtype == self._values.dtype and torch.equal(local_part(tensor).cpu(), self._values)

    def copy_to(self, tensor: Tensor) -> None:
        local_part(tensor).copy_(self._values)

    def tensor(self) -> Tensor:
        if self._layout is None:
            return self._values
        from torch.distributed.tensor import DTensor

        mesh, placements, shape, stride = self._layout
        return DTensor.from_local(self._values.to(mesh.device_type), mesh, placements, shape=shape, stride=stride)


def is_copyable(value: Any) -> bool:
    return isinstance(value, Tensor) and not torch.nn.parameter.is_lazy(value) and not value.is_meta


def snapshot(value: Any) -> Any:
    if isinstance(value, Tensor):
        return TensorCopy(value) if is_copyable(value) else value
    if isinstance(value, (dict, list)):
        return _rebuilt(value, snapshot)
    try:
        return copy.deepcopy(value)
    except (TypeError, RuntimeError):  # A lock or a tensor with a graph, which no checkpoint brings back either.
        return value


def restored(value: Any) -> Any:
    """What `snapshot` was given."""
    if isinstance(value, TensorCopy):
        return value.tensor()
    return _rebuilt(value, restored) if isinstance(value, (dict, list)) else value


def _rebuilt(container: Any, convert: Any) -> Any:
    twin = copy.copy(container)
    for key in list(container) if isinstance(container, dict) else range(len(container)):
        twin[key] = convert(container[key])
    return twin


def differences(old: Any, new: Any, path: Keys = ()) -> Iterator[Keys]:
    """The places where a live value differs from its snapshot."""
    if isinstance(old, dict) and isinstance(new, Mapping) and old.keys() == new.keys():
        for key in old:
            yield from differences(old[key], new[key], (*path, key))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, (*path, index))
    elif not _same(old, new):
        yield path


def differs(old: Any, new: Any) -> bool:
    return next(differences(old, new), None) is not None


def _same(old: Any, new: Any) -> bool:
    if isinstance(old, TensorCopy):
        return old.equals(new)
    try:
        return not isinstance(old, (dict, list)) and bool(old is new or old == new)
    except (ValueError, RuntimeError, TypeError):  # An array has no single truth value.
        return False
