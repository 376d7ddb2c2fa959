"""Work on the tensors inside a batch, however it is nested. The batch that is passed in is never changed."""

import copy
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import is_dataclass
from types import MappingProxyType, MemberDescriptorType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

_ATOMS = frozenset({str, bytes, int, float, bool, type(None)})
_TENSORS = frozenset({Tensor})


def map_tensors(batch: Any, function: Callable[[Tensor], Any]) -> Any:
    """A batch of the same types, with `function` applied to each tensor."""
    if type(batch) is list and _TENSORS.issuperset(map(type, batch)):
        return [function(tensor) for tensor in batch]  # The usual batch, without the cost of a general walk.
    return _Mapper(torch.is_tensor, function).apply(batch)


def move_batch(batch: Any, device: torch.device, move_tensor: Callable[[Tensor], Tensor] | None = None) -> Any:
    """Move the tensors, and the objects that move themselves, such as a `PackedSequence`.

    `move_tensor` is called on each tensor in place of its `to`.
    """
    if type(batch) is list and move_tensor is None and _TENSORS.issuperset(map(type, batch)):
        return [tensor if tensor.device == device else tensor.to(device) for tensor in batch]

    def move(item: Any) -> Any:
        if isinstance(item, Tensor):
            return move_tensor(item) if move_tensor else item.to(device)
        if not _is_tensordict(item):  # Other classes may move in place, so they get a copy of their containers.
            item = map_tensors(item, lambda tensor: tensor)
        with moving_by(move_tensor, device):
            moved = item.to(device)
        return item if moved is None else moved

    return _Mapper(_is_movable, move).apply(batch)


def moving_by(move_tensor: Callable[[Tensor], Tensor] | None, device: torch.device) -> AbstractContextManager[Any]:
    """In this block, `tensor.to(device)` goes through `move_tensor`. The code inside still chooses what to move."""
    return nullcontext() if move_tensor is None else _Rerouting(move_tensor, device)


class _Rerouting(TorchFunctionMode):
    def __init__(self, move_tensor: Callable[[Tensor], Tensor], device: torch.device) -> None:
        super().__init__()
        self._move_tensor, self._names = move_tensor, (str(device), device.type)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") == "to" and isinstance(args[0], Tensor) and args[0].is_cpu:
            target = args[1] if len(args) > 1 else kwargs.get("device")
            if isinstance(target, (str, torch.device)) and str(target) in self._names:
                tensor = args[0]
                is_dense = tensor.layout == torch.strided and not tensor.is_nested
                # The mover does not wait for its copy, and after a blocking `to` the caller may refill the buffer.
                if not kwargs.get("non_blocking") and is_dense and tensor.is_pinned():
                    tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
                args = (self._move_tensor(tensor), *args[1:])
        return func(*args, **kwargs)


def compact(batch: Any) -> Any:
    """The batch on the CPU, with each tensor owning only its own elements. Pickling a view sends its whole storage."""

    def own_elements(tensor: Tensor) -> Tensor:
        plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
        return tensor.clone() if plain and tensor.untyped_storage().nbytes() > tensor.nbytes else tensor

    return map_tensors(move_batch(batch, torch.device("cpu")), own_elements)


def clone(batch: Any) -> Any:
    return map_tensors(batch, Tensor.clone)


def leaves(batch: Any, whole: Callable[[Any], bool] | None = None) -> Iterator[Any]:
    """What is inside all the containers, in order. Those that `whole` accepts are not opened."""
    stack: list[tuple[Any, tuple[int, ...]]] = [(batch, ())]
    while stack:
        item, parents = stack.pop()
        contents = None if whole and whole(item) else _contents(item)
        if contents is None:
            yield item
        elif id(item) not in parents:  # An object may point back to one that holds it.
            parents = (*parents, id(item))
            stack += [(child, parents) for child in reversed(contents)]


def guess_batch_size(batch: Any) -> int | None:
    """The number of samples in the first tensor, or in the first container that counts its own."""
    first = batch[0] if type(batch) is list and batch else batch
    if isinstance(first, Tensor):
        return _size(first)
    sizes = map(_size, leaves(batch, whole=lambda item: _size(item) is not None))
    return next((size for size in sizes if size is not None), None)


def fingerprint(batch: Any) -> int:
    """A checksum of the tensors, numbers and text in a batch; 0 if it holds none."""
    checksum = 0
    for leaf in leaves(batch):
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_nested:
            flat = leaf.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
            checksum = zlib.crc32(flat.view(torch.uint8).numpy().data, checksum)
        elif isinstance(leaf, (str, bytes, int, float)):
            checksum = zlib.crc32(repr(leaf).encode(), checksum)
        elif hasattr(leaf, "tobytes") and getattr(leaf, "dtype", None) != "O":  # The bytes of objects are addresses.
            checksum = zlib.crc32(leaf.tobytes(), checksum)
    return checksum


def _size(item: Any) -> int | None:
    if isinstance(item, Tensor):
        return item.size(0) if item.dim() else 1
    if isinstance(item, PackedSequence):
        return int(item.batch_sizes[0])
    if _is_tensordict(item):
        return item.batch_size[0] if item.batch_size else None
    if _is_graph(item):  # The number of graphs in a batch, or of seed nodes in a sampled graph.
        sizes = (getattr(owner, "batch_size", None) for owner in (item, *item.stores))
        return next((size for size in sizes if isinstance(size, int)), None)
    return None


# The kinds of container. Those of other libraries are known by their methods, so that none has to be imported.


def _is_movable(item: Any) -> bool:
    return callable(getattr(type(item), "to", None))


def _is_tensordict(item: Any) -> bool:
    """A TensorDict or a tensorclass."""
    return hasattr(type(item), "to_tensordict")


def _is_graph(item: Any) -> bool:
    """One of torch-geometric's data classes."""
    return hasattr(type(item), "stores_as")


def _is_record(item: Any) -> bool:
    """Whether this object's attributes are part of the batch."""
    if isinstance(item, (Tensor, nn.Module, type)):
        return False
    return is_dataclass(item) or isinstance(item, SimpleNamespace) or _is_movable(item)


def _attributes(item: Any) -> dict[str, Any]:
    found = dict(vars(item)) if type(item).__dictoffset__ else {}
    for kind in type(item).__mro__:
        if "__slots__" in vars(kind):
            slots = [name for name, slot in vars(kind).items() if isinstance(slot, MemberDescriptorType)]
            found |= {name: getattr(item, name) for name in slots if hasattr(item, name)}
    return found


def _contents(item: Any) -> list[Any] | None:
    if type(item) in _ATOMS or isinstance(item, Tensor):
        return None
    if isinstance(item, (list, tuple, deque)):
        return list(item)
    if _is_tensordict(item):
        return list(item.values(include_nested=True, leaves_only=True))
    if _is_graph(item):
        return [value for store in item.stores for value in store.values()]
    if isinstance(item, Mapping):
        return list(item.values())
    return list(_attributes(item).values()) or None if _is_record(item) else None


def _holds_tensors(item: Any) -> bool:
    return any(map(torch.is_tensor, leaves(item)))


class _Mapper:
    """Copies a batch's containers, and applies `function` to the items that are `wanted`."""

    def __init__(self, wanted: Callable[[Any], bool], function: Callable[[Any], Any]) -> None:
        self._wanted, self._function = wanted, function
        self._unfinished: dict[int, Any] = {}
        """The copies of the objects that are being walked, for attributes that point back to them."""

    def apply(self, item: Any) -> Any:
        if type(item) in _ATOMS:
            return item
        if self._wanted(item):
            return self._function(item)
        if type(item) is list:
            return [self.apply(each) for each in item]
        if type(item) is dict:
            return {key: self.apply(each) for key, each in item.items()}
        if id(item) in self._unfinished:
            return self._unfinished[id(item)]
        if isinstance(item, (list, tuple, deque)):
            return self._sequence(item)
        if _is_tensordict(item):
            return self._tensordict(item)
        if _is_graph(item):
            twin = copy.copy(item)
            for store in twin.stores:
                store.update({key: self.apply(value) for key, value in store.items()})
            return twin
        if isinstance(item, Mapping):
            return self._mapping(item)
        is_opaque = not _is_record(item) or (_is_movable(item) and not _holds_tensors(item))
        return item if is_opaque else self.record(item)

    def _sequence(self, old: Any) -> Any:
        if isinstance(old, PackedSequence):  # Its batch sizes must stay on the CPU.
            data, *orders = map(self.apply, (old.data, old.sorted_indices, old.unsorted_indices))
            return type(old)(data, old.batch_sizes, *orders)
        items = [self.apply(each) for each in old]
        if not isinstance(old, tuple):
            twin = copy.copy(old)
            twin.clear()
            twin.extend(items)
            return twin
        if all(new is each for new, each in zip(items, old, strict=True)):
            return old
        return tuple.__new__(type(old), items) if hasattr(old, "_fields") else type(old)(items)

    def _tensordict(self, old: Any) -> Any:
        pairs: list[tuple[Tensor, Any]] = []
        old.apply(lambda tensor: pairs.append((tensor, self.apply(tensor))), filter_empty=True)
        reshaped = any(new.shape != tensor.shape for tensor, new in pairs)  # Then its batch size no longer holds.
        results = (new for _, new in pairs)
        return old.apply(lambda _: next(results), filter_empty=False, **({"batch_size": []} if reshaped else {}))

    def _mapping(self, old: Mapping[Any, Any]) -> Any:
        before = dict(old)
        after = self.apply(before)
        if isinstance(old, MappingProxyType):
            return MappingProxyType(after)
        changes = {id(before[key]): new for key, new in after.items() if new is not before[key]}
        if not changes and not isinstance(old, dict) and not _holds_tensors(before):
            return old
        # Constructors differ and `copy.copy` may share the inner dict, so the values are replaced where they are kept.
        twin = _Mapper(lambda item: id(item) in changes, lambda item: changes[id(item)]).record(old)
        if isinstance(twin, dict):
            dict.update(twin, after)
        return twin if all(twin[key] is after[key] for key in after if id(before[key]) in changes) else after

    def record(self, old: Any) -> Any:
        try:
            twin = object.__new__(type(old))  # `copy.copy` fails on a class that forwards unknown attributes.
        except TypeError:  # It has a built-in base class.
            twin = copy.copy(old)
        self._unfinished[id(old)] = twin
        for name, value in _attributes(old).items():
            object.__setattr__(twin, name, self.apply(value))
        del self._unfinished[id(old)]
        return twin
