"""Which parameter each sharded tensor of a callback's state is laid out like, so that a resume shards it alike."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any

from torch import Tensor

from accel.checkpoint.trees import Keys, replaced
from accel.checkpoint.weights import is_sharded, sharded_like, whole
from accel.data.batches import map_tensors

LAYOUTS_KEY = "accel_sharded_like"
Layouts = dict[str, list[str | None]]
"""By the keys of a value, a parameter's name for each tensor in it. None for a tensor that is not sharded like any."""


def layouts_in(state: Any, parameters: Mapping[str, Tensor]) -> Layouts:
    """Several parameters may have a tensor's layout. It goes by the one that its key names, or else by the next one."""
    alike: dict[Any, list[str]] = {}
    for parameter, name in {each: name for name, each in parameters.items() if is_sharded(each)}.items():
        alike.setdefault(_layout(parameter), []).append(name)
    turns, found = {layout: cycle(names) for layout, names in alike.items()}, {}

    def name_of(tensor: Tensor, keys: Keys) -> str | None:
        if (layout := _layout(tensor)) not in alike:
            return None
        return keys[-1] if keys and keys[-1] in alike[layout] else next(turns[layout])

    def note(value: Any, keys: Keys) -> Any:
        names: list[str | None] = []
        map_tensors(value, lambda tensor: names.append(name_of(tensor, keys)) or tensor)  # type: ignore[func-returns-value]
        if any(names):
            found[repr(keys)] = names
        return value

    replaced(state, _is_leaf, note)
    return found


def with_layouts(state: Any, layouts: Layouts, parameters: Mapping[str, Tensor]) -> Any:
    """`state`, with those tensors sharded as their parameters are now. All ranks call this together."""

    def lay_out(tensor: Tensor, name: str | None) -> Tensor:
        if (like := parameters.get(name or "")) is None or _layout(tensor) == _layout(like):
            return tensor
        return sharded_like(like, whole(tensor))  # A sharded folder is read by shapes alone.

    def convert(value: Any, keys: Keys) -> Any:
        if repr(keys) not in layouts:
            return value
        names = iter(layouts[repr(keys)])
        return map_tensors(value, lambda tensor: lay_out(tensor, next(names, None)))

    return replaced(state, _is_leaf, convert)


def _layout(tensor: Any) -> Any:
    return (tensor.shape, tensor.device_mesh, tensor.placements) if is_sharded(tensor) else None


def _is_leaf(value: Any) -> bool:
    return not isinstance(value, dict | list | tuple)
