"""Work on the tensors inside a batch, however it is nested."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor


class _HasTo(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return callable(getattr(instance, "to", None))


class _Movable(metaclass=_HasTo):
    """Tensors, and batch classes that move themselves, such as `PackedSequence`."""


def map_tensors(batch: Any, function: Callable[[Tensor], Any]) -> Any:
    return apply_to_collection(batch, Tensor, function, allow_frozen=True)


def move_batch(batch: Any, device: torch.device, move_tensor: Callable[[Tensor], Tensor] | None = None) -> Any:
    def move(item: Any) -> Any:
        moved = move_tensor(item) if move_tensor and isinstance(item, Tensor) else item.to(device)
        return item if moved is None else moved  # Some classes move in place.

    if type(batch) in (list, tuple) and all(type(item) is Tensor for item in batch):
        return type(batch)(map(move, batch))  # The usual batch, without the cost of a general walk.
    return apply_to_collection(batch, _Movable, move, allow_frozen=True)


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
    first = next((leaf for leaf in leaves(batch) if isinstance(leaf, Tensor)), None)
    return None if first is None else len(first) if first.dim() else 1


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
