"""Reading a torch file that holds pickled objects, without importing or calling anything that it names."""

import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

import torch

_STORAGE_TYPES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
    "ComplexFloat": torch.complex64,
    "ComplexDouble": torch.complex128,
}


class Unread(NamedTuple):
    """A tensor whose values stay in the file."""

    place: Any
    shape: tuple[int, ...]
    dtype: torch.dtype


class StandIn:
    """Takes the place of a class or function, and of whatever pickle makes with it."""

    name = ""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = add = __init__

    def __call__(self, *args: Any) -> "StandIn":
        return self

    def __repr__(self) -> str:
        return f"<unloaded {self.name}>"


class _Attributes(dict):
    def __setstate__(self, state: dict[str, Any]) -> None:
        self.update(state)


def read_inert(file: Path) -> Any:
    with zipfile.ZipFile(file) as archive:
        name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        return _Unpickler(archive, name).load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile, member: str) -> None:
        super().__init__(archive.open(member))
        self._archive, self._root = archive, member.removesuffix("data.pkl")

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if module == "torch" and name.removesuffix("Storage") in _STORAGE_TYPES:
            return _STORAGE_TYPES[name.removesuffix("Storage")]
        if module == "torch._utils" and name.startswith("_rebuild_tensor_v"):
            return lambda *args: self._tensor(*args)
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if module.startswith("pathlib"):
            return lambda *parts: "/".join(parts).replace("//", "/")
        if name in ("AttributeDict", "Namespace"):
            return type(name, (_Attributes,), {})
        return OrderedDict if name == "OrderedDict" else type("StandIn", (StandIn,), {"name": f"{module}.{name}"})

    def persistent_load(self, saved: Any) -> Any:
        return saved[1:3]

    def _tensor(self, storage: Any, offset: int, shape: tuple[int, ...], *rest: Any) -> Any:
        dtype, key = next((each for each in rest if isinstance(each, torch.dtype)), storage[0]), storage[1]
        if shape:
            return Unread((key, offset), shape, dtype)
        with self._archive.open(f"{self._root}data/{key}") as file:  # A score.
            file.seek(offset * dtype.itemsize)
            return torch.frombuffer(bytearray(file.read(dtype.itemsize)), dtype=dtype)[0]
