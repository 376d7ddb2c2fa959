"""Values in nested dicts, lists and tuples, by the keys that lead to them."""

import copy
from collections.abc import Callable
from typing import Any

Keys = tuple[Any, ...]
MISSING = object()


def value_at(tree: Any, keys: Keys) -> Any:
    """`MISSING` where there is none."""
    try:
        for key in keys:
            tree = tree[key]
    except (LookupError, TypeError):
        return MISSING
    return tree


def replaced(value: Any, wanted: Callable[[Any], bool], convert: Callable[[Any, Keys], Any], keys: Keys = ()) -> Any:
    """`value` with each wanted item converted. Only the containers around those are copied, with their types."""
    if wanted(value):
        return convert(value, keys)
    if not isinstance(value, dict | list | tuple):
        return value
    items = value.items() if isinstance(value, dict) else enumerate(value)
    changed = {key: new for key, item in items if (new := replaced(item, wanted, convert, (*keys, key))) is not item}
    if not changed:
        return value
    result: Any = list(value) if isinstance(value, tuple) else copy.copy(value)
    for key, item in changed.items():
        result[key] = item
    if isinstance(value, tuple):
        return tuple.__new__(type(value), result)  # A named tuple's own constructor takes its items one by one.
    return result
