"""Copies of the attributes in which a sampler or a dataset keeps its order, as plain values that compare quickly."""

import math
import operator
from collections import Counter, OrderedDict, defaultdict, deque
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from accel.data.batches import fingerprint

_ATOMS = {int, float, bool, str, type(None)}
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "deque": deque, "set": set}
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_LONGEST_ORDER, _LONGEST_DATA = 2**25, 2**22
"""The most numbers that are copied from a sampler's attribute, and from a dataset's."""
_LONGEST_OPENED = 2**16
"""A dataset's container of more values is its corpus. Its order is watched, and not what is in its items."""
_SAMPLED = 4096


class Attribute(NamedTuple):
    path: str
    value: Any
    in_sampler: bool


def _size(value: Any) -> int:
    """About how many values it holds, judged by its first item."""
    if isinstance(value, (Tensor, np.ndarray)):
        return math.prod(value.shape)
    if isinstance(value, (list, tuple, dict)) and value:
        return len(value) * _size(next(iter(value.values() if isinstance(value, dict) else value)))
    return 1


def is_too_large(attribute: Attribute) -> bool:
    _, value, in_sampler = attribute
    if isinstance(value, (Tensor, np.ndarray)):
        return _size(value) > (_LONGEST_ORDER if in_sampler else _LONGEST_DATA)
    return isinstance(value, (list, tuple, dict)) and len(value) > _LONGEST_ORDER


def sample(value: Any) -> Any:
    """Enough of a large array to see that it has been shuffled."""
    if isinstance(value, dict) or (isinstance(value, Tensor) and value.layout != torch.strided):
        return None
    rows = value[:: max(1, len(value) // _SAMPLED)]
    return fingerprint(rows if isinstance(value, (list, tuple)) else rows[(slice(None), *[0] * (value.ndim - 1))])


def assign(owner: Any, name: str, packed: Any, in_place: bool, first_items: list[Any]) -> None:
    """What the run changed in place is restored in place, since other objects may share it."""
    current = vars(owner).get(name) if name else owner
    if packed[0] == "same" or (
        packed[0] != "order" and try_to_pack(Attribute(name, current, True), None, []) == packed
    ):
        return
    if packed[0] == "order":
        order = range(packed[2]) if packed[1] is None else _unpack(packed[1])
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


def try_to_pack(attribute: Attribute, first: Any, first_items: list[Any]) -> Any:
    """None for what cannot be packed. A list of samples or other objects is packed as an order of its first items."""
    _, value, in_sampler = attribute
    if not in_sampler and isinstance(value, (list, tuple, dict)) and _size(value) > _LONGEST_OPENED:
        if not isinstance(value, list) and value is first:
            return ("same",)
        if order := _as_order(value, first_items):
            return order
    try:
        return _pack(list(value) if isinstance(value, list) else value, opens=2 if in_sampler else 1)
    except TypeError:
        return _as_order(value, first_items)


def _as_order(value: Any, first_items: list[Any]) -> Any:
    if not isinstance(value, list):
        return None
    if len(value) == len(first_items) and all(map(operator.is_, value, first_items)):
        return "order", None, len(first_items)
    places = {id(item): index for index, item in enumerate(first_items)}
    order = [places.get(id(item)) for item in value]
    return None if None in order else ("order", _pack(order), len(first_items))


def _pack(value: Any, opens: int = 0) -> tuple[Any, ...]:
    """Numbers, text, indices and weights, as tuples that `==` can compare. Raises TypeError on anything else.

    Dicts and float arrays are taken down to a depth of `opens`. Below that they are samples.
    """
    kind, inner = type(value), partial(_pack, opens=opens - 1)
    if kind in _ATOMS:
        return "atom", value
    if kind is Tensor and value.is_cpu and value.layout == torch.strided:
        return "tensor", _pack(value.detach().numpy(), opens)
    if kind is np.ndarray or isinstance(value, np.generic):
        is_index = value.dtype.kind in "iu" and value.ndim <= 2
        if is_index or (value.dtype.kind in "iufcbU" and (opens > 0 or not value.ndim)):
            return "array" if kind is np.ndarray else "scalar", value.dtype.str, value.shape, value.tobytes()
    if kind in (defaultdict, *_MAPPINGS.values()) and opens > 0:
        name = "dict" if kind is defaultdict else kind.__name__
        return name, _pack(list(value)), _pack(list(value.values()), opens)
    if kind in _SEQUENCES.values() and getattr(value, "maxlen", None) is None:
        kinds = set(map(type, value))
        if kinds == {int} and len(value) > 8 and 0 <= min(value) <= max(value) < 2**63:
            return kind.__name__, "indices", _pack(np.array(list(value), np.min_scalar_type(max(value))))
        if kinds <= _ATOMS:
            return kind.__name__, "atoms", tuple(value)
        return kind.__name__, "packed", tuple(map(inner, value))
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
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](dict(zip(*map(_unpack, rest), strict=True)))
    form, items = rest
    items = _unpack(items).tolist() if form == "indices" else items if form == "atoms" else map(_unpack, items)
    return _SEQUENCES[kind](items)
