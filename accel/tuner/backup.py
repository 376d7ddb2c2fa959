"""A module as it was, to put back after a trial."""

from collections import deque
from typing import Any

import torch
from torch import Tensor, nn

from accel import internals
from accel.checkpoint.weights import is_sharded
from accel.trainer.snapshots import TensorCopy, is_copyable

_MOST_ITEMS = 10_000
"""A longer container is taken for data: it gets its items back, and they are not looked into."""


class Backup:
    """Of each layer: its class, its attributes, and what the containers and tensors among those hold.

    All is put back in place, because optimizers, hooks and closures refer to these objects. A state dict would miss
    gradients, modes, metrics, lazy layers and whatever `setup` adds.
    """

    def __init__(self, module: nn.Module) -> None:
        self._classes: list[tuple[Any, type]] = []
        self._contents: list[tuple[Any, Any]] = []
        self._tensors: list[_TensorBackup] = []
        pending: list[Any] = [module]
        seen: dict[int, Any] = {}
        while pending:
            if id(part := pending.pop()) not in seen:
                seen[id(part)] = part
                pending.extend(self._note(part))

    def _note(self, part: Any) -> list[Any]:
        """Returns the parts inside it."""
        if isinstance(part, Tensor) and part.is_leaf and part.layout == torch.strided:
            self._tensors.append(_TensorBackup(part))
            self._classes.append((part, type(part)))
            return [part.grad]
        if isinstance(part, nn.Module):
            self._classes.append((part, type(part)))
            return [vars(part)]
        if not isinstance(part, (dict, list, set, deque, tuple)):
            return []
        items = list(part.values() if isinstance(part, dict) else part)
        if not isinstance(part, tuple):
            self._contents.append((part, dict(part) if isinstance(part, dict) else items))
        return items if len(items) <= _MOST_ITEMS else []

    def restore(self) -> None:
        for container, items in self._contents:
            if not _holds(container, items):
                container.clear()
                (container.update if isinstance(container, (dict, set)) else container.extend)(items)
        for tensor in self._tensors:
            tensor.restore()
        for part, kind in self._classes:
            if type(part) is not kind:
                part.__class__ = kind


def _holds(container: Any, items: Any) -> bool:
    def identities(each: Any) -> list[int]:
        return list(map(id, (*each, *each.values()) if isinstance(each, dict) else each))

    return identities(container) == identities(items)


class _TensorBackup:
    """The copy is on the host, so that it takes none of the memory that a trial measures."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._memory = tensor, tensor.data
        self._gradient, self._requires_grad = tensor.grad, tensor.requires_grad
        self._values = TensorCopy(tensor) if is_copyable(tensor) else None

    def restore(self) -> None:
        tensor, memory = self._tensor, self._memory
        with torch.inference_mode(memory.is_inference()):
            if self._values and not self._values.equals(memory):
                self._values.copy_to(memory)
            tensor.grad = None
            try:
                if not is_sharded(tensor):
                    tensor.data = memory
            except RuntimeError:  # torch assigns only between some kinds of device.
                internals.replace_contents(tensor, memory.detach())
            tensor.requires_grad, tensor.grad = self._requires_grad, self._gradient
