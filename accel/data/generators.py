"""The random generators that a loader holds: finding them, saving them, and keeping other users out of their way."""

import pickle
import random
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from accel.data.batches import fingerprint
from accel.randomness import PrivateRandomness, derive_seed

_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_NOT_PARTS = (str, bytes, int, float, type(None), torch.Tensor, np.ndarray, np.generic, type, ModuleType)
# These lead away from the loader, or hold nothing that an epoch changes.
_NOT_OPENED = (
    "accel.trainer",
    "accel.engine",
    "accel.strategies",
    "datasets.iterable_",
    "logging",
    "threading",
    "queue",
)
_WITHOUT_GLOBAL_GENERATORS = ("builtins", "torch", "numpy", "pandas", "random", "typing", "abc", "collections")
_MOST_PARTS, _LONGEST_CONTAINER = 2000, 256


def parts_of(root: Any, without: Any = None) -> dict[str, Any]:
    """The objects that `root` leads to, nearest first, each under a path that is the same in every run."""
    found, seen = [("loader", root)], {id(root), id(without)}
    of_class = cache(_generators_of_class)
    for path, owner in found:
        for name, part in _children(owner, of_class) if len(found) < _MOST_PARTS else ():
            if not isinstance(part, _NOT_PARTS) and id(part) not in seen:
                seen.add(id(part))
                found.append((f"{path}.{name}", part))
    return dict(found)


def _children(owner: Any, of_class: Callable[[Any], dict[str, Any]]) -> Iterable[tuple[Any, Any]]:
    if type(owner) in (list, tuple, dict):  # A long one is the data itself.
        items = owner.items() if isinstance(owner, dict) else enumerate(owner)
        return list(items) if len(owner) <= _LONGEST_CONTAINER else ()
    if isinstance(owner, partial):
        return [("func", owner.func), ("args", owner.args), ("keywords", owner.keywords)]
    if isinstance(owner, MethodType):
        return [("self", owner.__self__)]
    if isinstance(owner, FunctionType):
        return {**_global_generators(owner), **closure_of(owner), "defaults": owner.__defaults__}.items()
    if str(type(owner).__module__).startswith(_NOT_OPENED):
        return ()
    return (of_class(type(owner)) | attributes_of(owner)).items()


def _generators_of_class(cls: type) -> dict[str, Any]:
    """Those that a class holds, and the global ones that its methods name."""
    found: dict[str, Any] = {}
    for base in cls.__mro__:
        if str(base.__module__).partition(".")[0] not in _WITHOUT_GLOBAL_GENERATORS:
            for name, value in vars(base).items():
                if isinstance(value, FunctionType):
                    found |= {f"{name}.{key}": each for key, each in _global_generators(value).items()}
                elif is_generator(value):
                    found[name] = value
    return found


def _global_generators(function: FunctionType) -> dict[str, Any]:
    names = names_in(function.__code__)
    return {name: value for name in names if is_generator(value := function.__globals__.get(name))}


def codes_in(code: CodeType) -> list[CodeType]:
    """This code, and that of the functions and comprehensions inside it."""
    codes = [code]
    for each in codes:
        codes += [constant for constant in each.co_consts if isinstance(constant, CodeType)]
    return codes


def names_in(code: CodeType) -> list[str]:
    """The globals and attributes that the code names."""
    return [name for each in codes_in(code) for name in each.co_names]


def closure_of(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # Not assigned yet.
            found[name] = cell.cell_contents
    return found


def attributes_of(owner: Any) -> dict[str, Any]:
    """A DataLoader's private attributes are left out, since they belong to its running iterator."""
    found = dict(vars(owner)) if type(owner).__dictoffset__ else {}
    return {name: value for name, value in found.items() if name[0] != "_"} if isinstance(owner, DataLoader) else found


def is_generator(thing: Any) -> bool:
    return isinstance(thing, _GENERATORS) and not isinstance(thing, random.SystemRandom)


def generators_in(parts: dict[str, Any]) -> dict[str, Any]:
    return {path: part for path, part in parts.items() if is_generator(part) and part is not torch.default_generator}


def get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def reseed(generators: Iterable[Any], seed: int) -> None:
    for index, generator in enumerate(generators):
        own = derive_seed(seed, index)
        if isinstance(generator, np.random.Generator):
            bits: Any = type(generator.bit_generator)
            set_state(generator, bits(own).state)
        elif isinstance(generator, torch.Generator):
            generator.manual_seed(own)
        else:
            generator.seed(own % 2**32)


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, torch.Tensor):
        return torch.equal(one, other)
    return one == other if isinstance(one, tuple) else pickle.dumps(one) == pickle.dumps(other)


class PrivateDraws:
    """What is drawn inside successive `with` blocks depends only on the state before the first, so it can be replayed.

    The global generators run on a private stream. A loader's own generator runs as in a plain loop until something
    else draws from it between two blocks. From then on it is forked: the blocks get a stream seeded from its state.
    """

    def __init__(self, rng: dict[str, Any], generators: dict[str, Any], forks: dict[str, int]) -> None:
        """`forks` has the block at which each generator was forked. A replay passes what the first run filled in."""
        self.host, self._generators, self._forks = PrivateRandomness(rng), generators, forks
        self._states = {path: get_state(generator) for path, generator in generators.items()}
        self._outer: dict[str, Any] = {}
        self._blocks = 0

    def __enter__(self) -> None:
        self.host.__enter__()
        for path, generator in self._generators.items():
            outer = get_state(generator)
            if path not in self._forks and not _same(outer, self._states[path]):
                self._forks[path] = self._blocks
            if self._forks.get(path, self._blocks + 1) <= self._blocks:
                self._outer[path] = outer
                set_state(generator, self._states[path])
                if self._forks[path] == self._blocks:
                    reseed([generator], fingerprint(self._states[path]))

    def __exit__(self, *_: object) -> None:
        self._states = {path: get_state(generator) for path, generator in self._generators.items()}
        while self._outer:
            path, outer = self._outer.popitem()
            set_state(self._generators[path], outer)
        self._blocks += 1
        self.host.__exit__()

    def state_dict(self) -> dict[str, Any]:
        return {"rng": self.host.state, "generators": self._states, "blocks": self._blocks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.host.state, self._blocks = state["rng"], state.get("blocks", self._blocks)
        for path, saved in state.get("generators", {}).items():
            if path in self._generators:
                set_state(self._generators[path], saved)
                self._states[path] = get_state(self._generators[path])
