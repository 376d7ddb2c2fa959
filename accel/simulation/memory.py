"""Device memory is host memory under another label. Device tensors are plain tensors: subclasses abort in autograd."""

from typing import Any

import torch
from torch import Tensor, UntypedStorage

from accel.simulation.card import GIB, card, fail

CPU = torch.device("cpu")
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

_set = torch.ops.aten.set_.source_Storage_storage_offset.redispatch
_empty = torch.ops.aten.empty.memory_format


class _Allocation:
    """Counts as used for as long as the storage that carries it lives."""

    def __init__(self, size: int) -> None:
        memory = self.memory = card.memory
        self.size = size
        memory.used += size
        memory.allocations += 1
        limit = card.kind.memory * memory.allowed_fraction
        if memory.used > limit:
            memory.used, self.size = memory.used - size, 0
            fail(
                torch.OutOfMemoryError,
                f"{card.kind.name.upper()} out of memory. Tried to allocate {size / GIB:.2f} GiB, with"
                f" {memory.used / GIB:.2f} GiB of {limit / GIB:.2f} GiB in use",
            )
        memory.largest = max(memory.largest, size)
        memory.peak = max(memory.peak, memory.used)
        card.tally.peak = max(card.tally.peak, memory.used)

    def __del__(self) -> None:
        self.memory.used -= self.size
        self.memory.frees += 1


def device_storage(host: Any) -> UntypedStorage:
    size = host.nbytes()
    if size != getattr(getattr(host, "_allocation", None), "size", 0):
        host._allocation = None  # A resized storage gives its old memory back first.
        host._allocation = _Allocation(size) if size else None
    storage: Any = torch._C._construct_storage_from_data_pointer(host.data_ptr(), card.device, size)
    storage._host = host  # The pointer owns nothing.
    return storage


def host_storage(storage: UntypedStorage) -> UntypedStorage:
    host = getattr(storage, "_host", None)
    if host is None:  # C++ wrapped a bare device pointer, as pickling does.
        return torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())  # type: ignore[return-value]
    return host


def host_view(tensor: Tensor) -> Tensor:
    return _point(_empty((0,), dtype=tensor.dtype, device=CPU), host_storage(tensor.untyped_storage()), tensor)


def device_view(host: Tensor) -> Tensor:
    blank = torch._C._acc.create_empty_tensor((0,), host.dtype)
    return _point(blank, device_storage(host.untyped_storage()), host)


def follow(tensor: Tensor, host: Tensor) -> None:
    """Catch up with a kernel that reshaped or reallocated `host`, as `resize_` and `out=` do."""
    storage, memory = tensor.untyped_storage(), host.untyped_storage()
    if (storage.data_ptr(), storage.nbytes()) != (memory.data_ptr(), memory.nbytes()):
        _point(tensor, device_storage(memory), host)
    elif (tensor.shape, tensor.stride()) != (host.shape, host.stride()):
        _point(tensor, storage, host)


def _point(target: Tensor, storage: UntypedStorage, like: Tensor) -> Tensor:
    _set(CPU_KERNEL, target, storage, like.storage_offset(), like.shape, like.stride())
    if like.is_conj():
        torch._C._set_conj(target, True)
    if like.is_neg():
        torch._C._set_neg(target, True)
    return target


def serve_storages() -> None:
    """A device made in Python has no allocator, and torch crashes where it asks for one. Ask the CPU's."""
    create, resize = UntypedStorage.__new__, UntypedStorage.resize_

    def new(cls: type, *args: Any, **kwargs: Any) -> UntypedStorage:
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type == card.device.type:
            return device_storage(create(cls, *args))
        return create(cls, *args, **kwargs)

    def resize_(self: Any, size: int) -> UntypedStorage:
        if not hasattr(self, "_host"):
            return resize(self, size)
        if not hasattr(self, "_swap_data_ptr_"):
            fail(NotImplementedError, f"torch {torch.__version__} cannot resize a simulated storage. Upgrade torch")
        resize(self._host, size)
        self._swap_data_ptr_(torch._C._construct_storage_from_data_pointer(0, card.device, 0))
        self._swap_data_ptr_(device_storage(self._host))
        return self

    def tag(storage: Any) -> str | None:
        # The real device's name, so that the file opens where the real device's would.
        return f"{card.kind.name}:0" if storage.device.type == card.device.type else None

    def restore(storage: Any, location: str) -> UntypedStorage | None:
        is_ours = location.partition(":")[0] in (card.kind.name, card.device.type)
        return device_storage(storage.clone()) if is_ours else None

    UntypedStorage.__new__ = new  # type: ignore[assignment]
    UntypedStorage.resize_ = resize_  # type: ignore[method-assign]
    torch.serialization.register_package(0, tag, restore)
