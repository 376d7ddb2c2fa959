"""Adapts another library's module without paying for its import in programs that never use it."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


class AfterImport:
    """Calls `adapt` with the submodule `name`: now if it is loaded, and otherwise as soon as it is."""

    def __init__(self, name: str, adapt: Callable[[ModuleType], None]) -> None:
        self._name, self._adapt = name, adapt
        if name in sys.modules:
            adapt(sys.modules[name])
        else:
            sys.meta_path.insert(0, self)

    def cancel(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == self._name else None
        if spec is not None:
            loader: Any = spec.loader
            load = loader.exec_module
            loader.exec_module = lambda module: (load(module), self._adapt(module))
        return spec
