"""Turns a checkpoint into tensors and plain values, and back.

Each value that `torch.load(weights_only=True)` would refuse is replaced by its plain form: a Path by its text, an enum
by its value. A separate note says what it was. Notes are a stored format: add kinds, and never change one.
"""

import dataclasses
import io
import pickle
import re
import sys
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from datetime import timedelta
from enum import Enum
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import torch

from accel.checkpoint.archive import PICKLE_PROTOCOL
from accel.checkpoint.credentials import recordable
from accel.errors import CheckpointError
from accel.internals import set_state_dict_metadata, state_dict_metadata
from accel.notices import warn

Note = dict[str, Any]
_copies: ContextVar[dict[int, tuple[torch.Tensor, torch.Tensor]] | None] = ContextVar("copies", default=None)
"""Each tensor and its copy on the host, so that one which stands in several places is copied and stored once."""

_PLAIN = {type(None), bool, int, float, complex, str, torch.Size, torch.dtype, torch.device}


class Unloaded:
    """Stands for an object that only pickle can rebuild. Any use of it says how to get the real one."""

    def __init__(self, where: str, note: Note) -> None:
        self._where = where
        self.note = note

    def __repr__(self) -> str:
        return f"<unloaded {self.note['name']}>"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    def explain(self) -> str:
        what = f"{self._where} is a {self.note['name']}"
        if self.note["data"] is None:
            return f"{what}, which could not be saved. Pass the value again yourself."
        return (
            f"{what}, which only pickled code can rebuild, so it was not loaded. "
            "Pass the value again yourself or, if you trust the file, pass `weights_only=False`."
        )

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise CheckpointError(self.explain())

    __call__ = __getitem__ = __iter__ = __bool__ = __float__ = __index__ = _refuse


def encode(value: Any, where: str = "checkpoint") -> tuple[Any, Note]:
    """The plain form of `value`, and the note that `decode` needs; the note is empty when nothing was replaced."""
    if (copies := _copies.get()) is None:
        token = _copies.set({})
        try:
            return encode(value, where)
        finally:
            _copies.reset(token)
    kind = type(value)
    if kind in _PLAIN or (kind is bytes and value):
        return value, {}
    if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value):
        if id(value) not in copies:
            copies[id(value)] = value, value.detach().cpu()
        on_host = copies[id(value)][1].detach()
        return (on_host, {}) if type(on_host) is torch.Tensor else _pickled(on_host, where)
    if isinstance(value, Enum):
        by_value = type(value.value) in _PLAIN
        return value.value if by_value else value.name, {"kind": "enum", "by_value": by_value, **_class_name(kind)}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcU" and value.dtype.char not in "gG":
        return _encode_numpy(value)
    if isinstance(value, PurePath):
        return value.as_posix(), {"kind": "path"}
    if kind is timedelta:
        return value.total_seconds(), {"kind": "timedelta"}
    if kind is bytes:  # Pickle writes empty bytes with a call that torch refuses.
        return "", {"kind": "bytes"}
    if kind is range:
        return [value.start, value.stop, value.step], {"kind": "range"}
    if isinstance(value, str):
        return str.__str__(value), {}
    if isinstance(value, dict):
        return _encode_dict(value, where)
    if kind in (list, tuple):
        return _encode_sequence(value, where)
    if kind in (set, frozenset):
        return _as(list(value), where, kind=kind.__name__)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return _as(tuple(value), where, kind="namedtuple", **_class_name(kind))
    if isinstance(value, Namespace) or kind is SimpleNamespace:
        return _as(vars(value), where, **container_note(value))
    if (omegaconf := sys.modules.get("omegaconf")) and omegaconf.OmegaConf.is_config(value):
        return _as(config_contents(value), where, kind="omegaconf")
    if dataclasses.is_dataclass(kind) and not isinstance(value, torch.nn.Module):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return _as({**fields, **getattr(value, "__dict__", {})}, where, kind="dataclass", **_class_name(kind))
    if kind is Unloaded:
        return repr(value), value.note
    return _pickled(value, where)


def container_note(value: Any) -> Note:
    """The note with which `decode` makes a container of this type from a dict of its entries."""
    if isinstance(value, Namespace | SimpleNamespace):
        return {"kind": "namespace" if isinstance(value, Namespace) else "simple namespace"}
    if not isinstance(value, dict):
        return (
            {"kind": "dataclass", **_class_name(type(value))}
            if dataclasses.is_dataclass(value)
            else {"kind": "omegaconf"}
        )
    # A dict with attribute access. One with other state could not be rebuilt without running its code.
    attributes = getattr(value, "__dict__", None)
    if attributes is None or isinstance(value, OrderedDict | Counter | defaultdict):
        return {}
    if attributes and attributes.keys() != value.keys():
        return {}
    return {"kind": "dict", "attributes": bool(attributes), **_class_name(type(value))}


def config_contents(config: Any) -> Any:
    """An OmegaConf node as dicts and lists, with the interpolations that can be resolved filled in."""
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        return OmegaConf.to_container(config, resolve=True)
    except OmegaConfBaseException:
        contents: Any = OmegaConf.to_container(config, resolve=False)
    for key in list(contents) if isinstance(contents, dict) else range(len(contents)):
        try:
            item = config[key]
        except OmegaConfBaseException:
            continue
        contents[key] = config_contents(item) if OmegaConf.is_config(item) else item
    return contents


def _as(contents: Any, where: str, **note: Any) -> tuple[Any, Note]:
    plain, inner = encode(contents, where)
    return plain, {**inner, **note}


def _class_name(cls: type) -> Note:
    return {"module": cls.__module__, "name": cls.__qualname__}


def _encode_numpy(value: Any) -> tuple[Any, Note]:
    note = {"kind": "numpy", "dtype": value.dtype.str, "shape": None if isinstance(value, np.generic) else value.shape}
    if isinstance(value, np.generic) or value.dtype.kind == "U":
        return value.tolist(), note
    # torch.save cannot write every unsigned type, and the bits come back whole from a signed one.
    stored = f"i{value.itemsize}" if value.dtype.kind == "u" and value.itemsize > 1 else value.dtype.str[1:]
    return torch.from_numpy(value.astype(stored, order="C")), note


def _encode_sequence(value: Any, where: str) -> tuple[Any, Note]:
    if _PLAIN.issuperset(map(type, value)):
        return value, {}
    pairs = [encode(item, f"{where}[{index}]") for index, item in enumerate(value)]
    notes = {index: note for index, (_, note) in enumerate(pairs) if note}
    return type(value)(plain for plain, _ in pairs), {"items": notes} if notes else {}


def _encode_dict(value: dict, where: str) -> tuple[Any, Note]:
    plain: Any = type(value)() if type(value) in (OrderedDict, Counter) else {}
    if type(value) is OrderedDict:
        set_state_dict_metadata(plain, encode(state_dict_metadata(value))[0])
    note = container_note(value)
    for key, item in value.items():
        plain_key, key_note = encode(key, f"a key of {where}")
        if not isinstance(plain_key, Hashable) or plain_key in plain:
            return _pickled(value, where)
        plain[plain_key], item_note = encode(recordable(key, item), f"{where}[{plain_key!r}]")
        if key_note:
            note.setdefault("keys", {})[plain_key] = key_note
        if item_note:
            note.setdefault("items", {})[plain_key] = item_note
    return plain, note


def _pickled(value: Any, where: str) -> tuple[str, Note]:
    """Keeps the pickle as inert bytes, so that the rest of the file still opens safely."""
    name = type(value).__qualname__
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer, pickle_protocol=PICKLE_PROTOCOL)
    except Exception as error:  # An object's own pickling code can raise anything, and the weights matter more.
        warn(f"{where} is a {name} that cannot be pickled ({error}). The checkpoint is saved without it.")
        data = None
    else:
        warn(
            f"{where} is a {name}, which loads only with `weights_only=False`. "
            "If it is a hyperparameter, leave it out with `save_hyperparameters(ignore=...)`."
        )
        data = torch.frombuffer(bytearray(buffer.getbuffer()), dtype=torch.uint8)
    return f"<{name} at {id(value):#x}>", {"kind": "pickle", "name": name, "data": data}


def decode(value: Any, note: Note, weights_only: bool, where: str = "checkpoint") -> Any:
    """Undoes `encode`. It imports nothing that the note names, and unpickles only when `weights_only` is false."""
    items, keys = note.get("items", {}), note.get("keys", {})
    if isinstance(value, dict):
        for key in items.keys() & value.keys():
            value[key] = decode(value[key], items[key], weights_only, f"{where}[{key!r}]")
        if keys:
            entries = [(decode(key, keys.get(key, {}), weights_only, where), item) for key, item in value.items()]
            value = type(value)(dict(entries))
    elif items and isinstance(value, list | tuple):
        value = type(value)(decode(x, items.get(i, {}), weights_only, f"{where}[{i}]") for i, x in enumerate(value))

    match note.get("kind"):
        case None:
            return value
        case "path":
            return Path(value)
        case "timedelta":
            return timedelta(seconds=value)
        case "bytes":
            return b""
        case "range":
            return range(*value)
        case "set":
            return set(value)
        case "frozenset":
            return frozenset(value)
        case "namespace":
            return Namespace(**value)
        case "simple namespace":
            return SimpleNamespace(**value)
        case "numpy":
            array = np.asarray(value.numpy() if isinstance(value, torch.Tensor) else value).astype(note["dtype"])
            return array[()] if note["shape"] is None else array.reshape(note["shape"])
        case "omegaconf":
            from omegaconf import OmegaConf

            return OmegaConf.create(_without_interpolation(value), flags={"allow_objects": True})
        case "enum" | "namedtuple" | "dataclass" | "dict":
            return _instance(value, note, where)
        case "pickle":
            return _unpickled(note, weights_only, where)
    raise ValueError(f"{where} has the unknown kind {note['kind']!r}")


def _without_interpolation(value: Any) -> Any:
    """OmegaConf would run `${resolver:...}` in a string, and a file must not be able to ask for that."""
    if isinstance(value, dict):
        return {key: _without_interpolation(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_interpolation(item) for item in value]
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    return value


def loaded_subclasses(base: type) -> Iterator[type]:
    """Every class below `base` that this process has already defined."""
    seen: set[int] = set()
    waiting = [base]
    while waiting:
        below: list[type] = type.__subclasses__(waiting.pop())
        for cls in reversed(below):  # The latest first: a notebook defines a class again with each run of its cell.
            if id(cls) not in seen:
                seen.add(id(cls))
                waiting.append(cls)
                yield cls


def _instance(value: Any, note: Note, where: str) -> Any:
    kind = note["kind"]
    base = {"enum": Enum, "namedtuple": tuple, "dataclass": object, "dict": dict}[kind]
    marker = {"enum": "__members__", "namedtuple": "_fields", "dataclass": "__dataclass_fields__", "dict": "keys"}[kind]
    named: list[Any] = [c for c in loaded_subclasses(base) if c.__qualname__ == note["name"] and hasattr(c, marker)]
    # A script's classes live in __main__ while it trains, and under the script's name once it is imported.
    found = [cls for cls in named if cls.__module__ == note["module"]] or [
        cls for cls in named if "__main__" in (cls.__module__, note["module"])
    ]
    if not found:
        warn(f"{where} was a {note['module']}.{note['name']}, which is not imported, so it is loaded as {value!r}.")
        return value
    cls = found[0]
    if kind == "dict":
        entries = dict.__new__(cls)
        dict.update(entries, value)
        if note["attributes"]:
            object.__setattr__(entries, "__dict__", entries)
        return entries
    if kind == "dataclass":
        instance = object.__new__(cls)
        for name, item in value.items():
            object.__setattr__(instance, name, item)
        return instance
    try:
        if kind == "namedtuple":
            if len(value) != len(cls.__match_args__):
                raise TypeError("the number of fields has changed")
            return tuple.__new__(cls, value)
        return cls(value) if note["by_value"] else cls[value]
    except (AttributeError, KeyError, TypeError, ValueError):
        warn(f"{where} no longer fits {note['name']}, so it is loaded as {value!r}.")
        return value


def _unpickled(note: Note, weights_only: bool, where: str) -> Any:
    if note["data"] is not None:
        try:  # Even a safe load succeeds where the user has called torch.serialization.add_safe_globals.
            return torch.load(io.BytesIO(note["data"].numpy().tobytes()), "cpu", weights_only=weights_only)
        except pickle.UnpicklingError:
            if not weights_only:
                raise
    placeholder = Unloaded(where, note)
    warn(placeholder.explain())
    return placeholder
