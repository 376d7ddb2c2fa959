"""The calls that built an object, as a checkpoint stores them, and making one of those calls again.

A record is `{"calls": [...], "values": [...]}`, with a call for each `__init__` that ran, the outermost first. It gives
each argument's source, so that nothing is stored twice:

    ("hparam", name)            that hyperparameter
    ("value", index)            an item of "values"
    ("config", note, sources)   a dict, namespace or the like, with a source for each key
    ("left out", was_given)     nowhere
"""

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from inspect import Parameter
from typing import Any

from accel.checkpoint.credentials import recordable
from accel.checkpoint.portable import container_note, decode
from accel.checkpoint.values import contents, data_size, has_secret, is_scalar, same, snapshot
from accel.notices import notice

Source = tuple[Any, ...]

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_SMALL = 10_000
"""The most numbers and characters in an argument that is stored although nobody asked to save it."""
_ANY_DATA = 2**62
_MOST_UNSAVED_KEYS = 1000


class Call:
    """One `__init__`'s arguments, as they were before it could change them."""

    def __init__(self, cls: type, signature: inspect.Signature, given: Mapping[str, Any]) -> None:
        self.cls = cls
        self.parameters = list(signature.parameters.values())[1:]
        self.named: dict[str, Any] = {}
        self.rest: tuple[Any, ...] = ()
        self.defaults = set()
        for parameter in self.parameters:
            if parameter.kind is Parameter.VAR_POSITIONAL:
                self.rest = tuple(given.get(parameter.name, ()))
            elif parameter.kind is Parameter.VAR_KEYWORD:
                self.named.update(given.get(parameter.name, {}))
            else:
                self.named[parameter.name] = given.get(parameter.name, parameter.default)
                if self.named[parameter.name] is parameter.default:
                    self.defaults.add(parameter.name)
        self.before = [snapshot(value) for value in (*self.named.values(), *self.rest)]

    def names_for(self, passed_on: tuple[Any, ...]) -> list[str]:
        """What this call names the values that a subclass took as `*args`, if it got them all in a row."""
        names = [parameter.name for parameter in self.parameters if parameter.kind in _POSITIONAL]
        values = [*(self.named[name] for name in names), *self.rest]
        for start in range(len(values) - len(passed_on) + 1):
            if all(a is b for a, b in zip(values[start:], passed_on, strict=False)):
                return names[start : start + len(passed_on)]
        return []


@dataclass
class Construction:
    """What is known of an object while its constructors run."""

    calls: list[Call] = field(default_factory=list)
    excluded: dict[Any, Any] = field(default_factory=dict)
    """The arguments that the user chose not to save."""
    saves_all: bool = False

    def record(self, hparams: Mapping[Any, Any]) -> dict[str, Any]:
        values: list[Any] = []

        def source(name: Any, original: Any, value: Any, limit: float) -> Source | None:
            if name in hparams and same(hparams[name], value):
                return "hparam", name
            if self.is_excluded(original):
                return None
            value = recordable(name, value)
            if not is_scalar(value):
                for other, saved in hparams.items():
                    if same(saved, value):
                        return "hparam", other
            entries = contents(value) or {}
            kept = {key: item for key, item in entries.items() if not self._is_ignored_key(key, item)}
            is_config = len(kept) < len(entries) or kept.keys() & hparams.keys()
            if is_config and len(kept.keys() - hparams.keys()) <= _MOST_UNSAVED_KEYS:
                originals = contents(original) or {}
                found = {key: source(key, originals.get(key), item, limit) for key, item in kept.items()}
                return ("config", container_note(value), found) if all(found.values()) else None
            if data_size(value) > limit or any(map(self.is_excluded, _items(original))):
                return None
            if name not in hparams and has_secret(name, value):  # Nobody asked to save it.
                return None
            index = next((index for index, stored in enumerate(values) if same(stored, value)), len(values))
            values[index : index + 1] = [value]
            return "value", index

        calls = []
        for depth, call in enumerate(self.calls):
            rest = next(filter(None, (inner.names_for(call.rest) for inner in self.calls[depth + 1 :])), [])
            rest = [] if call.named.keys() & set(rest) else rest
            rest += [f"args[{index}]" for index in range(len(rest), len(call.rest))]
            arguments: dict[str, Source] = {}
            originals = (*call.named.values(), *call.rest)
            for name, original, value in zip((*call.named, *rest), originals, call.before, strict=True):
                limit = _SMALL if depth else math.inf if name in hparams else _ANY_DATA if self.saves_all else _SMALL
                is_wanted = name in hparams or name not in self.excluded
                found = source(name, original, value, limit) if is_wanted else None
                arguments[name] = found or ("left out", name not in call.defaults)
            calls.append(
                {
                    "class": (call.cls.__module__, call.cls.__qualname__),
                    "parameters": [parameter.name for parameter in call.parameters],
                    "arguments": arguments,
                    "rest": rest,
                }
            )
        return {"calls": calls, "values": values}

    def _is_ignored_key(self, key: Any, value: Any) -> bool:
        return key in self.excluded and same(self.excluded[key], value)

    def is_excluded(self, value: Any) -> bool:
        """A subclass may have the same object under another name. Equal numbers and words are often one object."""
        is_shared = is_scalar(value) or same(value, ())
        return not is_shared and any(value is other for other in self.excluded.values())


def arguments_with_secrets(record: Mapping[str, Any]) -> set[Any]:
    """Those that the record holds as they were given, because the constructor changed them before it saved them."""
    queue = [entry for call in record.get("calls", ()) for entry in call["arguments"].items()]
    for _, source in queue:
        queue += source[2].items() if source[0] == "config" else ()
    return {name for name, source in queue if source[0] == "value" and has_secret(name, record["values"][source[1]])}


def _items(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else (contents(value) or {}).values()


def repeat(
    cls: type, record: Mapping[str, Any], hparams: Mapping[Any, Any], guess: dict[str, Any], overrides: dict[str, Any]
) -> Any:
    """Build `cls` by its recorded call. `guess` holds the arguments to try if the record has none for this class."""
    parameters = inspect.signature(cls).parameters
    named = {name: parameter for name, parameter in parameters.items() if parameter.kind not in _VARIADIC}
    call, is_own = _find_call(cls, list(parameters), record.get("calls", []))
    sources, rest = call.get("arguments", {}), call.get("rest", [])
    unused = dict(overrides)

    def value_of(source: Source, is_argument: bool = False) -> Any:
        if source[0] != "config":
            return (hparams if source[0] == "hparam" else record["values"])[source[1]]
        entries = {key: value_of(item) for key, item in source[2].items() if is_stored(item)}
        for key in (source[2].keys() & overrides.keys()) - named.keys() - sources.keys() if is_argument else ():
            entries[key] = overrides[key]
            unused.pop(key, None)
        return decode(entries, source[1], weights_only=True)

    def is_stored(source: Source) -> bool:
        return source[1] in hparams if source[0] == "hparam" else source[0] != "left out"

    values = {name: value_of(source, True) for name, source in sources.items() if is_stored(source)}
    # An `on_save_checkpoint` may have put back an argument that `save_hyperparameters` ignored.
    values |= {name: guess[name] for name in sources.keys() & guess.keys() if sources[name][0] == "left out"}
    if not is_own:
        values = {**{name: value for name, value in guess.items() if name in named or not call}, **values}
    kinds = {parameter.kind: name for name, parameter in parameters.items()}
    if Parameter.VAR_POSITIONAL not in kinds:
        rest = []
    if Parameter.VAR_KEYWORD not in kinds:
        values = {name: value for name, value in values.items() if name in named or name in rest}
    values.update(unused)

    required = [name for name, parameter in named.items() if parameter.default is Parameter.empty]
    if kinds.get(Parameter.VAR_POSITIONAL) in unused:
        for name in rest:
            values.pop(name, None)
        extra = list(values.pop(kinds[Parameter.VAR_POSITIONAL]))
    else:
        required += rest
        extra = [values[name] for name in rest if name in values]
    if missing := [name for name in required if name not in values]:
        raise TypeError(
            f"The checkpoint has no value for {', '.join(missing)} of {cls.__name__}. Pass it to load_from_checkpoint, "
            "or call self.save_hyperparameters() in __init__."
        )
    if lost := [name for name, source in sources.items() if source == ("left out", True) and name not in values]:
        notice(f"{cls.__name__} was given {', '.join(lost)}, which the checkpoint lacks. It is built without.")
    by_place = _POSITIONAL if extra else (Parameter.POSITIONAL_ONLY,)
    first = [values.pop(name, parameter.default) for name, parameter in named.items() if parameter.kind in by_place]
    return cls(*first, *extra, **{name: value for name, value in values.items() if name not in rest})


def _find_call(cls: type, parameters: list[str], calls: list[dict[str, Any]]) -> tuple[dict[str, Any], bool]:
    """The call of the constructor that `cls` has, or else of its nearest parent's; and whether it is the first."""
    for depth, owner in enumerate(base for base in cls.__mro__ if "__init__" in vars(base)):
        # A script's classes are in __main__ only while it runs, and classes move. So the module only settles a tie.
        found = [call for call in calls if call["class"][1] == owner.__qualname__]
        found = [call for call in found if call["class"][0] == owner.__module__] or found
        if not depth:  # A class that was renamed still has its parameters.
            found = found or [call for call in calls[:1] if call["parameters"] == parameters]
        if found and (not depth or found[0]["arguments"]):
            return found[0], not depth and found[0]["parameters"] == parameters
    return {}, False
