"""Copying, comparing and describing a constructor's arguments, which can be anything."""

import copy
import dataclasses
import functools
import hashlib
import re
import sys
from argparse import Namespace
from collections.abc import Mapping
from datetime import timedelta
from enum import Enum
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from accel.checkpoint.credentials import OPTIONS_KEY, recordable, without_url_passwords
from accel.checkpoint.portable import Unloaded, config_contents

UNKNOWN = "<not loaded>"
"""How `describe` shows a value that holds an object which was left pickled."""

_SCALARS = (type(None), int, float, complex, str, bytes, Enum, PurePath, timedelta, range, np.generic)
_LONGEST_TEXT = 120
_MOST_KEYS = 200
_MOST_ITEMS = 1000
"""A larger container is taken for a data set, and not followed item by item where that can be avoided."""
_BUILT_IN = {type(None), bool, int, float, str}


def is_scalar(value: Any) -> bool:
    return isinstance(value, (*_SCALARS, torch.dtype, torch.device))


def is_text_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.str_) and value.dtype.kind == "U"


def _is_omegaconf(value: Any) -> bool:
    return bool((omegaconf := sys.modules.get("omegaconf")) and omegaconf.OmegaConf.is_config(value))


def contents(value: Any) -> dict[Any, Any] | None:
    """The entries of a dict, namespace, dataclass or DictConfig; None for anything else."""
    if isinstance(value, Namespace | SimpleNamespace):
        return dict(vars(value))
    if dataclasses.is_dataclass(type(value)) and not isinstance(value, torch.nn.Module):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        return {**{name: getattr(value, name) for name in names}, **getattr(value, "__dict__", {})}
    if _is_omegaconf(value) and isinstance(value, Mapping):
        from omegaconf.errors import OmegaConfBaseException

        try:
            return dict(value)
        except OmegaConfBaseException:  # Some value is missing, and the program may never need it.
            return config_contents(value)
    return dict(value) if isinstance(value, dict) else None


def snapshot(value: Any) -> Any:
    """A copy that later changes to the containers in `value` leave alone. Tensors and other objects are shared."""
    if type(value) in (list, tuple, set, dict) and len(value) > _MOST_ITEMS:
        return copy.copy(value)
    if type(value) in (list, tuple, set):
        return type(value)(map(snapshot, value))
    if type(value) in _BUILT_IN:
        return value
    try:
        if _is_omegaconf(value):
            return copy.copy(value)
        if (entries := contents(value)) is None:
            return value
        result = copy.copy(value)
        for key, item in entries.items():
            if isinstance(value, dict):
                result[key] = snapshot(item)
            else:
                object.__setattr__(result, key, snapshot(item))
    except Exception:  # A read-only container refuses in its own way, and needs no copy.
        return value
    return result


def same(a: Any, b: Any) -> bool:
    """Whether either can stand for the other: equal data of equal types, or the very same object."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(same, a, b))
    if is_scalar(a) or isinstance(a, set):
        return bool(a == b)
    if _is_omegaconf(a):
        return same(config_contents(a), config_contents(b))
    first, second = contents(a), contents(b)
    return first is not None and second is not None and same(list(first.items()), list(second.items()))


def data_size(value: Any) -> float:
    """About how many numbers and characters `value` holds; infinite if it holds objects that are not data."""
    if is_scalar(value):
        return len(value) if isinstance(value, str | bytes) else 1
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.numel() if isinstance(value, torch.Tensor) else value.size
    if _is_omegaconf(value):
        return data_size(config_contents(value))
    if (entries := contents(value)) is not None:
        value = list(entries.values())
    if not isinstance(value, list | tuple | set | frozenset):
        return float("inf")
    sample = _sample(list(value))
    return sum(map(data_size, sample)) * len(value) / max(len(sample), 1)


def _sample(items: Any) -> Any:
    return items[:: len(items) // _MOST_ITEMS + 1]


def has_secret(name: Any, value: Any, in_options: bool = False) -> bool:
    """Whether a URL anywhere in `value` has a password. Secrets in `storage_options` count only if `in_options`."""
    queue, seen = [(name, value)], {}
    for key, item in queue:
        if isinstance(item, str | PurePath) and without_url_passwords(text := _as_text(item)) != text:
            return True
        if type(item) in _BUILT_IN or id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(key, str) and key == OPTIONS_KEY and isinstance(item, Mapping):
            if in_options:
                return True
        elif is_text_array(item):
            queue.append((None, item.tolist()))
        elif (entries := contents(item)) is not None:
            queue += [*entries.items(), *((None, each) for each in entries)]
        elif isinstance(item, list | tuple | set | frozenset) or _is_omegaconf(item):
            items = config_contents(item) if _is_omegaconf(item) else item
            queue += ((None, each) for each in items if not isinstance(each, int | float))
    return False


def _as_text(value: str | PurePath) -> str:
    return value if isinstance(value, str) else value.as_posix()


def describe(values: Mapping[Any, Any], parent: str = "") -> dict[str, str]:
    """A short text for each value, under names such as `optimizer.lr`. Equal values give equal texts in any process."""
    texts = {}
    for key, value in values.items():
        name = parent + without_url_passwords(f"{key}")
        try:
            value = recordable(key, value)
            if (entries := contents(value)) and len(entries) <= _MOST_KEYS:
                texts.update(describe(entries, f"{name}."))
                continue
            text = without_url_passwords(_text(value))
        except Exception:  # An object's own repr can raise anything, and a tensor may have no data.
            text = type(value).__qualname__
        if UNKNOWN in text:
            text = UNKNOWN
        elif len(text) > _LONGEST_TEXT:
            text = f"{text[: _LONGEST_TEXT // 2]}... (checksum {digest(text)})"
        texts[name] = text
    return texts


def without_addresses(text: str) -> str:
    return re.sub(r"\s+at\s+0x[0-9a-fA-F]+", "", text)


def _text(value: Any) -> str:
    if isinstance(value, Unloaded):
        return UNKNOWN
    if isinstance(value, Enum):
        return _text(value.value)
    if isinstance(value, PurePath):
        return repr(value.as_posix())
    if isinstance(value, np.generic):
        value = value.item()
    if is_scalar(value):
        return repr(int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value)
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        value = (value.float() if value.dtype is torch.bfloat16 else value).numpy()
    if isinstance(value, np.ndarray):
        if value.size <= _MOST_KEYS or value.dtype.hasobject:
            return _text(value.tolist())
        return f"an array of shape {list(value.shape)} (checksum {digest(np.ascontiguousarray(value).data)})"
    if _is_omegaconf(value):
        return _text(config_contents(value))
    if (entries := contents(value)) is not None:
        return (
            "{"
            + ", ".join(sorted(f"{_text(key)}: {_text(recordable(key, item))}" for key, item in entries.items()))
            + "}"
        )
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(map(_text, value))) + "}"
    if isinstance(value, list | tuple):
        if len(value) <= _MOST_ITEMS:
            return "[" + ", ".join(map(_text, value)) + "]"
        is_flat = _BUILT_IN.issuperset(map(type, value))
        return f"{len(value):,} items: {repr(list(value)) if is_flat else _text(_sample(value))}"
    if isinstance(value, functools.partial):
        return f"partial({_text(value.func)}, {_text(value.args)}, {_text(value.keywords)})"
    if isinstance(name := getattr(value, "__qualname__", None), str):
        return name
    # The default repr names the module too, which is `__main__` only while that file is the script.
    has_repr = type(value).__repr__ is not object.__repr__
    return " ".join(without_addresses(repr(value)).split()) if has_repr else f"a {type(value).__qualname__}"


def digest(data: Any) -> str:
    return hashlib.sha256(data.encode(errors="backslashreplace") if isinstance(data, str) else data).hexdigest()[:10]
