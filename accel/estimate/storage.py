"""Storages that take no memory, and the count of what they would take."""

import mmap
import sys
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from accel.estimate.shapes import Layout

WEIGHTS, GRADIENTS, OPTIMIZER, ACTIVATIONS = PARTS = ("weights", "gradients", "optimizer", "activations")
_NO_RESERVE = 0x4000  # MAP_NORESERVE, without which Linux refuses a mapping that is larger than its memory.
_MAPPING: dict[str, int] = {"flags": mmap.MAP_PRIVATE | _NO_RESERVE} if sys.platform == "linux" else {}
_set = torch.ops.aten.set_.source_Storage_storage_offset.redispatch
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def fake_tensor(layout: Layout) -> Tensor:
    """A plain tensor over pages that no kernel writes to, so the system never provides them.

    torch's FakeTensor is a subclass, which optimizers, `Module.to` and transformers all treat in another way than the
    tensors of a real run.
    """
    shape, strides, dtype, device, _ = layout
    elements = 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    pages = np.frombuffer(mmap.mmap(-1, max(1, elements * dtype.itemsize), **_MAPPING), np.uint8)
    storage: Any = torch._C._construct_storage_from_data_pointer(pages.ctypes.data, device, elements * dtype.itemsize)
    storage._pages, storage._is_fake = pages, True
    is_host = device.type == "cpu"
    blank = torch.empty(0, dtype=dtype, device=device) if is_host else torch._C._acc.create_empty_tensor((0,), dtype)
    _set(_CPU_KERNEL, blank, storage, 0, shape, strides)
    return blank


def storage_of(tensor: Any) -> Any:
    """That of this rank's part, or None for a layout that has none."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    return tensor.untyped_storage() if tensor.layout == torch.strided else None


def is_fake(tensor: Tensor) -> bool:
    return hasattr(storage_of(tensor), "_is_fake")


def forget_values(tensor: Tensor) -> None:
    if (storage := storage_of(tensor)) is not None:
        storage._is_fake = True


@dataclass
class _Use:
    """Outlives its storage: what a tensor was for may be known only after the peak."""

    part: str


class _Allocation:
    """Counts for as long as the storage that carries it lives."""

    def __init__(self, ledger: "Ledger", size: int, part: str) -> None:
        self.ledger, self.size, self.use = ledger, 0, _Use(part)
        self.resize(size)

    def resize(self, size: int) -> None:
        self.ledger.change(self.use, size - self.size)
        self.size = size

    def __del__(self) -> None:
        self.resize(0)


class Ledger:
    """Every allocation and release on one kind of device."""

    def __init__(self, device_type: str) -> None:
        self.device_type = device_type
        self.host = None if device_type == "cpu" else Ledger("cpu")
        self.used = self.peak = 0
        self.default_part = ACTIVATIONS
        self._changes: list[tuple[_Use, int]] = []
        self._changes_at_peak = 0

    def change(self, use: _Use, size: int) -> None:
        self._changes.append((use, size))
        self.used += size
        if self.used > self.peak:
            self.peak, self._changes_at_peak = self.used, len(self._changes)

    def count(self, tensor: Tensor, part: str | None = None) -> None:
        """Count a tensor's storage, once, and with `part` say what it holds."""
        if self.host and tensor.is_cpu:
            self.host.count(tensor, part)
        if tensor.device.type != self.device_type or (storage := storage_of(tensor)) is None:
            return
        if not hasattr(storage, "_counted"):
            storage._counted = _Allocation(self, storage.nbytes(), self.default_part)
        if part:
            storage._counted.use.part = part

    def parts_at_peak(self) -> dict[str, int]:
        sizes: Counter[str] = Counter()
        for use, size in self._changes[: self._changes_at_peak]:
            sizes[use.part] += size
        return {part: sizes[part] for part in PARTS}


def follow_resizes() -> None:
    """FSDP frees and restores gathered weights by resizing their storage, which is no operator."""
    resize, size_of = UntypedStorage.resize_, UntypedStorage.size

    def resize_(self: Any, size: int) -> UntypedStorage:
        if counted := getattr(self, "_counted", None):
            counted.resize(size)
            counted.use.part = WEIGHTS
        if not hasattr(self, "_pages"):
            return resize(self, size)
        self._resized_to = size
        return self

    UntypedStorage.resize_ = resize_  # type: ignore[method-assign]
    UntypedStorage.size = lambda self: getattr(self, "_resized_to", size_of(self))  # type: ignore[method-assign]
