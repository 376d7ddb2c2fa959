"""A library's subclass that needs the insides of a callback or logger of Lightning's is built on that one.

Such a subclass overrides or calls a method, often a private one, that accel's class of the same name lacks. On accel's
class the override would never run. So Lightning's class is put between the two: its code does the work, and the
Trainer still knows the kind of callback that it has.
"""

import dis
import inspect
import types
from collections.abc import Iterator
from functools import cache
from typing import Any

from accel.callbacks import Callback
from accel.loggers import Logger

_ROOTS = (Callback, Logger)
_originals: dict[type, type] = {}
"""accel's class for each of Lightning's."""


def keep(theirs: type, ours: type) -> None:
    if not issubclass(ours, _ROOTS):
        return
    if not _originals:
        for root in _ROOTS:
            _watch_subclasses(root)
    _originals[theirs] = ours


def _watch_subclasses(root: Any) -> None:
    earlier = vars(root).get("__init_subclass__")

    def __init_subclass__(cls: Any, **kwargs: Any) -> None:
        (earlier.__get__(None, cls) if earlier else super(root, cls).__init_subclass__)(**kwargs)
        if not cls.__module__.startswith("accel."):
            _choose_base(cls)

    root.__init_subclass__ = classmethod(__init_subclass__)


def _choose_base(cls: type) -> None:
    if has_lightnings_code(cls):
        return
    ours = next(base for base in cls.__mro__ if base.__module__.startswith("accel."))
    written = [base for base in cls.__mro__ if not issubclass(ours, base)]
    used = {name for base in written for name in _names_in(base)} - {name for base in written for name in _stored(base)}
    candidates = [theirs for theirs, each in _originals.items() if each is ours and ours not in _ROOTS]
    candidates.sort(key=lambda theirs: "fabric" in theirs.__module__)  # Among equals, the one for a Trainer.
    needed = {theirs: len((used & _insides(theirs)) - _insides(ours)) for theirs in candidates}
    if any(needed.values()):
        between = _between(max(needed, key=needed.__getitem__), ours)
        bases = [between if base is ours else base for base in cls.__bases__]
        cls.__bases__ = tuple(dict.fromkeys([*bases, between]))


def _functions(cls: type) -> Iterator[Any]:
    for value in vars(cls).values():
        function = getattr(value, "fget", None) or getattr(value, "__func__", value)
        if inspect.isfunction(function):
            yield inspect.unwrap(function)


def _names_in(cls: type) -> Iterator[str]:
    """What the class defines, and the attributes that its methods name."""
    yield from vars(cls)
    for function in _functions(cls):
        yield from getattr(getattr(function, "__code__", None), "co_names", ())


def _stored(cls: type) -> set[str]:
    """The attributes that the class's methods set."""
    codes = [function.__code__ for function in _functions(cls) if hasattr(function, "__code__")]
    return {each.argval for code in codes for each in dis.get_instructions(code) if each.opname == "STORE_ATTR"}


@cache
def _insides(cls: type) -> set[str]:
    return {name for name in set(dir(cls)).union(*map(_stored, cls.__mro__)) if not name.startswith("__")}


def has_lightnings_code(cls: type) -> bool:
    return any(base in _originals for base in cls.__mro__)


@cache
def _between(theirs: type, ours: type) -> type:
    """A subclass of both, in which only Lightning's code runs."""
    root = next(each for each in _ROOTS if issubclass(ours, each))
    their_root = [base for base in theirs.__mro__ if _originals.get(base) is root][-1]
    silenced: dict[str, Any] = {"__init__": lambda self, *args, **kwargs: None}
    for name in dir(ours):
        if name in vars(root) and not name.startswith(("__", "_abc_")):
            silenced[name] = vars(root)[name]
        elif isinstance(inspect.getattr_static(ours, name), property):
            silenced[name] = None  # Lightning's class may keep a plain attribute under this name.
    silenced |= {name: getattr(object, name) for name in ("__getstate__",) if hasattr(object, name)}
    # The Trainer tells an unused hook by its being accel's own empty one.
    unused = {
        name: value
        for name, value in vars(root).items()
        if name.startswith("on_") and getattr(theirs, name, None) is getattr(their_root, name, False)
    }
    return _new_class(theirs.__name__, (theirs, _new_class(f"Silent{ours.__name__}", (ours,), silenced)), unused)


def _new_class(name: str, bases: tuple[type, ...], attributes: dict[str, Any]) -> type:
    return types.new_class(name, bases, exec_body=lambda body: body.update(attributes, __module__=__name__))
