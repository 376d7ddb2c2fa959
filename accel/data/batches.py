"""Work on the tensors inside a batch, however it is nested."""

import copy
import zlib
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor


def _apply(batch: Any, wanted: Callable[[Any], bool], function: Callable[[Any], Any]) -> Any:
    """Not lightning-utilities' `apply_to_collection`, which passes over frozen dataclasses and deep-copies others."""
    if wanted(batch):
        return function(batch)
    if isinstance(batch, (list, tuple)):
        items = [_apply(item, wanted, function) for item in batch]
        if type(batch) is not list and all(new is old for new, old in zip(items, batch, strict=True)):
            return batch
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if isinstance(batch, Mapping):
        twin: Any = copy.copy(batch) if isinstance(batch, (dict, UserDict)) else {}
        for key, item in batch.items():
            twin[key] = _apply(item, wanted, function)
        return twin
    if is_dataclass(batch) and not isinstance(batch, type):
        twin = copy.copy(batch)
        for field in fields(batch):
            object.__setattr__(twin, field.name, _apply(getattr(batch, field.name, None), wanted, function))
        return twin
    return batch


def map_tensors(batch: Any, function: Callable[[Tensor], Any]) -> Any:
    return _apply(batch, torch.is_tensor, function)


def move_batch(batch: Any, device: torch.device, move_tensor: Callable[[Tensor], Tensor] | None = None) -> Any:
    """Move the tensors, and the objects that move themselves, such as a `PackedSequence`."""

    def move(item: Any) -> Any:
        moved = move_tensor(item) if move_tensor and isinstance(item, Tensor) else item.to(device)
        return item if moved is None else moved  # Some classes move in place.

    if type(batch) is list and move_tensor is None and all(type(item) is Tensor for item in batch):
        return [tensor.to(device) for tensor in batch]  # The usual batch, without the cost of a general walk.
    return _apply(batch, _is_movable, move)


def _is_movable(item: Any) -> bool:
    return callable(getattr(type(item), "to", None))


def leaves(batch: Any) -> Iterator[Any]:
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    elif is_dataclass(batch):
        batch = [getattr(batch, field.name) for field in fields(batch)]
    if isinstance(batch, (list, tuple)):
        for item in batch:
            yield from leaves(item)
    else:
        yield batch


def guess_batch_size(batch: Any) -> int | None:
    """The length of the first tensor."""
    first = batch[0] if type(batch) is list and batch else batch
    if not isinstance(first, Tensor):
        first = next((leaf for leaf in leaves(batch) if isinstance(leaf, Tensor)), None)
    return None if first is None else first.size(0) if first.dim() else 1


def fingerprint(batch: Any) -> int:
    """A checksum of the tensors, numbers and text in a batch; 0 if it holds none."""
    checksum = 0
    for leaf in leaves(batch):
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_nested:
            flat = leaf.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
            checksum = zlib.crc32(flat.view(torch.uint8).numpy().data, checksum)
        elif isinstance(leaf, (str, bytes, int, float)):
            checksum = zlib.crc32(repr(leaf).encode(), checksum)
        elif hasattr(leaf, "tobytes"):
            checksum = zlib.crc32(leaf.tobytes(), checksum)
    return checksum
