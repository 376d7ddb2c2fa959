"""What a loader carries from one epoch to the next: its generators, and what its samplers keep for themselves."""

import copy
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, Sampler

from accel.data.batches import fingerprint
from accel.data.generators import attributes_of, generators_in, get_state, is_generator, parts_of, set_state
from accel.data.samplers import comes_from, is_stateful, samplers_of

_ATOMS = {int, float, bool, str, type(None)}
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "deque": deque, "set": set}
_LONGEST = 2**25
"""A longer list or array is taken for the data itself, such as a corpus of tokens, which must not be copied."""


class LoaderState:
    """Takes and restores snapshots of plain values.

    Samplers, iterable datasets and whatever has a `set_epoch` decide the order. Their attributes are saved only once
    they have changed, which keeps a checkpoint small and lets a new run's arguments win.
    """

    def __init__(self, loader: Any, asked: bool = False) -> None:
        """With `asked`, the loader or its dataset is saved through its own `state_dict`."""
        self._loader, self._asked = None if isinstance(loader, (list, tuple)) else loader, asked
        self._first: dict[str, tuple[Any, list[Any], Any]] = {}
        """Each attribute as it was at first: the object, its items if it is a list, and its packed form."""
        for path, value in self._attributes(parts_of(self._loader)):
            items = list(value) if isinstance(value, list) else []
            self._first[path] = value, items, _try_to_pack(value, items)
        self._changed: set[str] = set()

    def generators(self) -> dict[str, Any]:
        return generators_in(parts_of(self._loader))

    def snapshot(self) -> dict[str, Any]:
        parts, attributes = parts_of(self._loader), {}
        for path, value in self._attributes(parts):
            first, items, packed_first = self._first.get(path, (None, [], None))
            packed = _try_to_pack(value, items)
            if packed is not None and (packed != packed_first or path in self._changed):
                self._changed.add(path)
                attributes[path] = packed, value is first
        return {
            "generators": {path: get_state(generator) for path, generator in generators_in(parts).items()},
            "samplers": {path: copy.deepcopy(each.state_dict()) for path, each in self._stateful(parts).items()},
            "epochs": {path: part.epoch for path, part in parts.items() if _counts_epochs(part)},
            "attributes": attributes,
        }

    def completed(self, earlier: Any) -> Any:
        """An earlier snapshot, with the first values of the attributes that have changed only since."""
        if not isinstance(earlier, dict):
            return earlier
        firsts = {path: (first[2], True) for path, first in self._first.items() if path in self._changed and first[2]}
        return {**earlier, "attributes": firsts | earlier["attributes"]}

    def for_other_ranks(self, snapshot: dict[str, Any]) -> dict[str, Any]:
        """The part that ranks share in order to deal. A dataset's generators stay each rank's own."""
        of_order = generators_in(parts_of(self._loader, without=getattr(self._loader, "dataset", None)))
        shared = {id(each) for path, each in of_order.items() if not path.startswith("loader.collate_fn")}
        paths = [path for path, generator in self.generators().items() if id(generator) in shared]
        return {"generators": {path: snapshot["generators"][path] for path in paths}, "samplers": snapshot["samplers"]}

    def restore(self, snapshot: Any, in_mid_epoch: bool = False) -> None:
        """In mid-epoch a sampler loads its state only if it differs, since loading may also act on the next epoch."""
        if isinstance(snapshot, list):
            return self._restore_format_1(snapshot)
        parts = parts_of(self._loader)
        for path, epoch in snapshot.get("epochs", {}).items():
            if _counts_epochs(part := parts.get(path)) and part.epoch != epoch:  # type: ignore[union-attr]
                parts[path].set_epoch(epoch)
        parts = parts_of(self._loader)  # `set_epoch` may have made a generator.
        for path, sampler in self._stateful(parts).items():
            saved = snapshot["samplers"].get(path)
            if saved is not None and not (in_mid_epoch and fingerprint(saved) == fingerprint(sampler.state_dict())):
                sampler.load_state_dict(copy.deepcopy(saved))
        owners = self._owners(parts)
        for path, (packed, in_place) in snapshot.get("attributes", {}).items():
            owner, _, name = path.rpartition(".")
            if owner in owners:
                self._changed.add(path)
                _assign(owners[owner], name, packed, in_place, self._first.get(path, (None, []))[1])
        for path, generator in generators_in(parts).items():
            if path in snapshot["generators"]:
                set_state(generator, snapshot["generators"][path])

    def _restore_format_1(self, states: list[Any]) -> None:
        samplers = samplers_of(self._loader)
        owned = [value for owner in (self._loader, *samplers) for value in attributes_of(owner).values()]
        found = {id(each): each for each in (*filter(is_generator, owned), *filter(is_stateful, samplers))}
        for each, state in zip(found.values(), states, strict=False):
            if is_generator(each):
                set_state(each, state)
            else:
                each.load_state_dict(copy.deepcopy(state))

    def _samplers(self, parts: dict[str, Any]) -> set[int]:
        loaders = [self._loader, *(part for part in parts.values() if isinstance(part, DataLoader))]
        return {id(sampler) for loader in loaders for sampler in samplers_of(loader)}

    def _stateful(self, parts: dict[str, Any]) -> dict[str, Any]:
        samplers = self._samplers(parts)
        return {path: part for path, part in parts.items() if id(part) in samplers and is_stateful(part)}

    def _owners(self, parts: dict[str, Any]) -> dict[str, Any]:
        samplers = self._samplers(parts)

        def decides_order(part: Any) -> bool:
            if id(part) in samplers:
                return not is_stateful(part)
            if isinstance(part, nn.Module) or comes_from(part, "datasets", "torchdata"):
                return False
            chosen = part is self._loader or isinstance(part, (Sampler, IterableDataset)) or _has_set_epoch(part)
            return chosen and not (self._asked and is_stateful(part))

        return {path: part for path, part in parts.items() if decides_order(part)}

    def _attributes(self, parts: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        """A sampler that is itself a list has that as its attribute, without a name."""
        dataset = getattr(self._loader, "dataset", self)
        for path, owner in self._owners(parts).items():
            for name, value in (attributes_of(owner) | ({"": owner} if isinstance(owner, list) else {})).items():
                if value is not dataset and _length(value) <= _LONGEST:
                    yield f"{path}.{name}", value


def _length(value: Any) -> int:
    if isinstance(value, (Tensor, np.ndarray)):
        return value.size if isinstance(value, np.ndarray) else value.numel()
    return len(value) if isinstance(value, (list, tuple, dict)) else 0


def _has_set_epoch(part: Any) -> bool:
    return hasattr(type(part), "set_epoch")


def _counts_epochs(part: Any) -> bool:
    return _has_set_epoch(part) and type(getattr(part, "epoch", None)) is int


def _assign(owner: Any, name: str, packed: Any, in_place: bool, first_items: list[Any]) -> None:
    """What the run changed in place is restored in place, since other objects may share it."""
    current = vars(owner).get(name) if name else owner
    if _try_to_pack(current, first_items) == packed:
        return
    if packed[0] == "order":
        order = _unpack(packed[1])
        if packed[2] != len(first_items):  # The data has changed, so the saved order means nothing.
            return
        value = [first_items[index] for index in order]
    else:
        value = _unpack(packed)
    if isinstance(current, defaultdict) and isinstance(value, dict):
        value = defaultdict(current.default_factory, value)
    same_shape = isinstance(current, (Tensor, np.ndarray)) and current.shape == getattr(value, "shape", None)
    if in_place and (isinstance(current, list) or (same_shape and current.ndim)):
        current[:] = value
    elif name:
        vars(owner)[name] = value


def _try_to_pack(value: Any, first_items: list[Any]) -> Any:
    """None for what cannot be packed. A list of samples or other objects is packed as an order of its first items."""
    try:
        return _pack(list(value) if isinstance(value, list) else value, nested=False)
    except TypeError:
        places = {id(item): index for index, item in enumerate(first_items)}
        if isinstance(value, list) and all(id(item) in places for item in value):
            return "order", _pack([places[id(item)] for item in value]), len(first_items)
        return None


def _pack(value: Any, nested: bool = True) -> tuple[Any, ...]:
    """Numbers, text, indices and weights, as tuples that `==` can compare. Raises TypeError on anything else."""
    kind = type(value)
    if kind in _ATOMS:
        return "atom", value
    if kind is Tensor and value.is_cpu and value.layout == torch.strided:
        return "tensor", _pack(value.detach().numpy(), nested)
    if kind is np.ndarray or isinstance(value, np.generic):
        is_index = value.dtype.kind in "iu" and value.ndim <= 2
        if is_index or (value.dtype.kind in "fbU" and value.ndim <= (0 if nested else 1)):
            return "array" if kind is np.ndarray else "scalar", value.dtype.str, value.shape, value.tobytes()
    if kind in (dict, defaultdict) and not nested:
        return "dict", _pack(list(value)), _pack(list(value.values()))
    if kind in _SEQUENCES.values() and getattr(value, "maxlen", None) is None:
        kinds = set(map(type, value))
        if kinds == {int} and len(value) > 8 and 0 <= min(value) <= max(value) < 2**63:
            return kind.__name__, "indices", _pack(np.array(list(value), np.min_scalar_type(max(value))))
        if kinds <= _ATOMS:
            return kind.__name__, "atoms", tuple(value)
        return kind.__name__, "packed", tuple(map(_pack, value))
    raise TypeError(f"A {kind.__name__} is not saved.")


def _unpack(packed: tuple[Any, ...]) -> Any:
    kind, *rest = packed
    if kind == "atom":
        return rest[0]
    if kind == "tensor":
        return torch.from_numpy(_unpack(rest[0]))
    if kind in ("array", "scalar"):
        array = np.frombuffer(rest[2], rest[0]).reshape(rest[1]).copy()
        return array if kind == "array" else array[()]
    if kind == "dict":
        return dict(zip(*map(_unpack, rest), strict=True))
    form, items = rest
    items = _unpack(items).tolist() if form == "indices" else items if form == "atoms" else map(_unpack, items)
    return _SEQUENCES[kind](items)
