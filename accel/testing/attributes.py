"""Short descriptions of values, and of the plain attributes of a program, that two processes can compare."""

import itertools
import pickle
import random
import sys
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from enum import Enum
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import accel
from accel.loggers import Logger
from accel.testing.records import Attribute

_SCALARS = (bool, int, float, complex, str, bytes, type(None), Enum, np.generic, range, itertools.count)
_CONTAINERS = (list, tuple, deque, set, frozenset, Mapping)
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_DATA = (*_SCALARS, *_CONTAINERS, *_GENERATORS, Tensor, np.ndarray)
_ACCELS = ("accel.callbacks", "accel.testing")
_LOADER_PARTS = ("dataset", "sampler", "batch_sampler", "collate_fn", "generator")
_NOT_THE_USERS = {*vars(nn.Module()), "param_groups"} - {"training"}
_MOST_ITEMS, _MOST_OBJECTS, _MOST_DEPTH = 64, 8, 5


def checksum(tensor: Tensor) -> int:
    tensor = tensor.detach()
    tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    if tensor.is_nested:
        return zlib.crc32(repr([checksum(part) for part in tensor.unbind()]).encode())
    if tensor.is_meta or nn.parameter.is_lazy(tensor):
        return 0
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    # A copy, because `numpy` fixes a storage's size for good, and FSDP resizes its own.
    flat = tensor.cpu().resolve_conj().flatten().clone(memory_format=torch.contiguous_format)
    return zlib.crc32(flat.view(torch.uint8).numpy().data)


def parts(value: Any, name: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The tensors and plain values in a batch or a state, however they are nested, each with its path."""
    if isinstance(value, (Tensor, np.ndarray, *_SCALARS)):
        yield name, value
    elif depth < _MOST_DEPTH and not isinstance(value, type):
        if callable(getattr(value, "items", None)):
            children = [(f"{name}[{key!r}]", item) for key, item in value.items()]
        elif isinstance(value, (list, tuple)):
            children = [(f"{name}[{index}]", item) for index, item in enumerate(value)]
        else:
            children = [(f"{name}.{key}", item) for key, item in _fields(value).items()]
        for path, item in children:
            yield from parts(item, path, depth + 1)


def checksums(value: Any, name: str) -> dict[str, Any]:
    return {path: checksum(part) if isinstance(part, Tensor) else describe(part) for path, part in parts(value, name)}


def describe(value: Any, depth: int = 0) -> str:
    """Equal values give equal text. Of a large value only a sample is read, since a dataset may be huge."""
    if isinstance(value, _SCALARS):
        text = repr(value[:10_000] if isinstance(value, (str, bytes)) else value)
        return text if len(text) <= 40 else _tagged("a text", text.encode())
    if isinstance(value, Tensor):
        if _is_freed(value):
            return "a tensor"
        if type(value) is Tensor and value.layout == torch.strided and not (value.is_nested or value.is_meta):
            if value.numel() == 1:
                return repr(value.item())
            value = value[:: max(1, value.numel() // 100_000)] if value.numel() else value
        return f"a tensor #{checksum(value):08x}"
    if isinstance(value, np.ndarray):
        return _tagged("an array", repr(value.flat[:: max(1, value.size // 1000)].tolist()).encode())
    if isinstance(value, torch.Generator):
        return f"a generator #{checksum(value.get_state()):08x}"
    if isinstance(value, _GENERATORS):
        return _tagged("a generator", b"" if isinstance(value, random.SystemRandom) else pickle.dumps(value))
    if isinstance(value, _CONTAINERS) and depth < 3:
        items = itertools.islice(value.items() if isinstance(value, Mapping) else value, _MOST_ITEMS >> depth)
        texts = [describe(item, depth + 1) for item in items]
        texts = sorted(texts) if isinstance(value, (set, frozenset)) else texts
        return _tagged(f"{len(value)} items", repr(texts).encode())
    return type(value).__name__


def _is_freed(tensor: Tensor) -> bool:
    """FSDP frees the memory of whole parameters between steps, and reading one would crash the process."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_plain and not tensor.untyped_storage().size()


def _tagged(kind: str, content: bytes) -> str:
    return f"{kind} #{zlib.crc32(content):08x}"


def _fields(value: Any) -> dict[str, Any]:
    slots = getattr(type(value), "__slots__", ())
    return {name: getattr(value, name, None) for name in slots} | dict(getattr(value, "__dict__", {}))


def attributes_of(trainer: accel.Trainer) -> dict[str, Attribute]:
    """The state that a program keeps outside its parameters, under names such as `Model.layer.count`."""
    walk = _Walk()
    roots: list[tuple[str, list[Any]]] = [
        ("module", [trainer.lightning_module]),
        ("callback", [each for each in trainer.callbacks if not type(each).__module__.startswith(_ACCELS)]),
        ("optimizer", [*trainer.optimizers, *(config.scheduler for config in trainer.lr_scheduler_configs)]),
        ("data", [trainer.datamodule]),
    ]
    # The loader goes first, so that a dataset that the module holds counts as data.
    walk.seen.update(id(each) for _, objects in roots for each in objects)
    walk.visit(trainer.train_dataloader, "train_dataloader", "data", 0)
    for owner, objects in roots:
        for each in objects:
            if each is not None and (owner != "optimizer" or _is_users(type(each))):
                walk.enter(each, type(each).__name__, owner, 0)
    return walk.found


def _is_users(kind: type) -> bool:
    package = kind.__module__.partition(".")[0]
    return package not in ("accel", "torch", "numpy") and package not in sys.stdlib_module_names


def _may_hold_state(value: Any) -> bool:
    """The user's state, that is, and not torch's or accel's own."""
    if isinstance(value, (type, ModuleType, accel.Trainer, Logger)):
        return False
    is_machinery = type(value).__module__.startswith(("torch._", "torch.distributed", "accel."))
    return isinstance(value, (nn.Module, torch.utils.data.Dataset)) or not is_machinery


class _Walk:
    def __init__(self) -> None:
        self.found: dict[str, Attribute] = {}
        self.seen: set[int] = set()

    def visit(self, value: Any, name: str, owner: str, depth: int) -> None:
        if isinstance(value, _DATA):
            # An instance's attribute comes first, and hides its class's of the same name.
            self.found.setdefault(name, Attribute(owner, describe(value), isinstance(value, _GENERATORS)))
            if isinstance(value, (list, tuple, dict)) and len(value) <= _MOST_OBJECTS and depth < _MOST_DEPTH:
                for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                    if not isinstance(item, _DATA) or isinstance(item, _GENERATORS):
                        self.visit(item, f"{name}[{key!r}]", owner, depth + 1)
        elif id(value) not in self.seen and depth < _MOST_DEPTH and _may_hold_state(value):
            self.seen.add(id(value))
            self.enter(value, name, owner, depth + 1)

    def enter(self, value: Any, name: str, owner: str, depth: int) -> None:
        fields = _fields(value)
        if isinstance(value, DataLoader):
            fields = {key: fields.get(key) for key in _LOADER_PARTS}
        if isinstance(value, torch.optim.Optimizer):
            fields.pop("state", None)
        if isinstance(value, nn.Module):
            fields.update(value.named_buffers(recurse=False))
            if owner != "module":  # Such as a callback's averaged copy, which no checkpoint holds by itself.
                fields.update(value.named_parameters(recurse=False))
            for key, child in value.named_children():
                self.visit(child, f"{name}.{key}", owner, min(depth, 1))
        for key, item in fields.items():
            if key not in _NOT_THE_USERS and not str(key).startswith("accel_"):
                is_dataset = isinstance(item, torch.utils.data.Dataset)
                label = f"{name}.{key}" + (f" ({type(item).__name__})" if is_dataset else "")
                self.visit(item, label, owner, depth)
        for kind in filter(_is_users, type(value).__mro__):
            self._shared(kind, kind.__name__)
            source = sys.modules.get(kind.__module__)
            if source is not None and "-packages" not in (getattr(source, "__file__", None) or ""):
                self._shared(source, kind.__module__)

    def _shared(self, holder: Any, name: str) -> None:
        if id(holder) in self.seen:
            return
        self.seen.add(id(holder))
        for key, item in list(vars(holder).items()):
            if not key.startswith("__") and (isinstance(item, _DATA) or type(item).__module__ == name):
                self.visit(item, f"{name}.{key}", "shared", _MOST_DEPTH - 1)
