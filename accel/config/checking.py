"""Checking a config's values against the signatures of the classes that will get them."""

import inspect
import os
import sys
import types
import typing
from collections import abc
from contextlib import suppress
from dataclasses import replace
from enum import Enum
from pathlib import Path
from typing import Any, Literal

import torch

from accel.config.objects import PATH_ARGUMENT, Call, PathText, Reference, import_object
from accel.config.parsing import Node, read_scalar
from accel.errors import MisconfigurationException, check_path, did_you_mean
from accel.notices import notice

_NO_FIT: Any = object()
_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", type(None): "null"}
_SEQUENCES = (list, tuple, set, abc.Sequence, abc.MutableSequence, abc.Set, abc.Collection, abc.Iterable)
_MAPPINGS = (dict, abc.Mapping, abc.MutableMapping)
_PATHS = (Path, os.PathLike)


class Checker:
    def __init__(self, folders: list[Path]) -> None:
        self.folders = folders

    def value(self, node: Node, annotation: Any, key: str) -> Any:
        """`node` as a value of type `annotation`, with a `Call` for each object that is still to be built."""
        options = _options(annotation)
        if isinstance(node.value, dict) and "class_path" in node.value:
            return self._object(node, options, key)
        takes_path = any(_kind(option) in _PATHS for option in options)
        if isinstance(node.value, str) and (takes_path or PATH_ARGUMENT.search(key)):
            try:
                check_path(node.value)
            except MisconfigurationException as error:
                raise node.error(str(error), key) from None
        if isinstance(node.value, str) and takes_path:
            text = os.path.expanduser(node.value)
            return PathText(text) if str in options else Path(text)
        # First the value as YAML read it; then as other types could read what was typed.
        readings = [node]
        if isinstance(node.value, str):
            readings.append(replace(node, value=read_scalar(node.value)))
        if isinstance(number := readings[-1].value, float) and number.is_integer():
            readings.append(replace(node, value=int(number)))
        if node.text and node.text.lower() not in ("null", "~"):
            readings.append(replace(node, value=node.text))
        for reading in readings:
            for option in sorted(options, key=lambda option: option is not type(reading.value)):
                if (value := self._fit(reading, option, key)) is not _NO_FIT:
                    return value
        if isinstance(node.value, str) and any(_is_object(option) for option in options):
            return self._object(replace(node, value={"class_path": node}), options, key)
        found = "nothing" if node.is_blank else repr(node.plain())
        raise node.error(f"expected {_any_of(options)}, not {found:.80}.", key)

    def call(self, reference: Reference, node: Node, key: str, *, partial: bool = False) -> Call:
        """Check the entries of `node` as the arguments of `reference`."""
        parameters, takes_any = _parameters(reference.target)
        given: dict[str, Node] = {}
        for typed, child in node.children.items():
            if typed in ("class_path", "_partial_"):
                continue
            matches = [name for name in parameters if name.lower() == str(typed).lower()]
            name = matches[0] if len(matches) == 1 else str(typed)
            if name in given and _source(given[name]) == _source(child) and ":" in child.origin:
                raise child.error(f"the key {name!r} is given twice, first at {given[name].origin}. Keep one.")
            if name in parameters or takes_any:
                given[name] = child
            elif child.inherited:
                notice(f"{child.origin}: {key}.{name} is left out, because {reference.name} does not take it.")
            else:
                hint = did_you_mean(name.lower(), parameters) or f" It takes: {', '.join(parameters) or 'nothing'}."
                raise child.error(f"{reference.name} has no argument {name!r}.{hint}", f"{key}.{name}")
        arguments = {
            name: self.value(child, _annotation(parameters.get(name), child), f"{key}.{name}")
            for name, child in given.items()
        }
        missing = [name for name in parameters if parameters[name].default is inspect.Parameter.empty]
        if not partial and (missing := [name for name in missing if name not in given]):
            raise node.error(f"{reference.name} needs a value for {', '.join(missing)}.", key)
        return Call(reference.name, reference.target, arguments, replace(node, value=given), key, partial)

    def _object(self, node: Node, options: list[Any], key: str) -> Call:
        reference = import_object(node.value["class_path"], f"{key}.class_path", self.folders)
        target = reference.target
        kinds = [_kind(option) for option in options]
        if "_partial_" in node.value and self.value(node.value["_partial_"], bool, f"{key}._partial_"):
            return self.call(reference, node, key, partial=True)
        if inspect.isclass(target) and Any not in options and not any(_is_subclass(target, kind) for kind in kinds):
            if abc.Callable in kinds:  # As in LightningCLI: an optimizer waits for its parameters.
                return self.call(reference, node, key, partial=True)
            raise node.error(f"expected {_any_of(options)}, which {reference.name} is not.", key)
        return self.call(reference, node, key)

    def _fit(self, node: Node, option: Any, key: str) -> Any:
        value, kind, inner = node.value, _kind(option), typing.get_args(option)
        if isinstance(value, dict) and (option is Any or kind in _MAPPINGS):
            wanted = inner[1] if len(inner) == 2 else Any
            return {name: self.value(child, wanted, f"{key}.{name}") for name, child in value.items()}
        if isinstance(value, list) and (option is Any or kind in _SEQUENCES):
            each = inner if kind is tuple and inner and ... not in inner else [inner[0] if inner else Any] * len(value)
            if len(each) != len(value):
                return _NO_FIT
            items = [self.value(child, each[index], f"{key}.{index}") for index, child in enumerate(value)]
            return tuple(items) if kind is tuple else set(items) if kind in (set, abc.Set) else items
        if option is Any or (kind is type(value) and kind in _WORDS):
            return value
        if kind is float and type(value) is int and abs(value) < 1e300:
            return float(value)
        if kind is Literal:
            return _choose(value, [(choice, choice) for choice in inner])
        if _is_subclass(kind, Enum):
            return _choose(value, [(name, member) for member in kind for name in (member.name, member.value)])
        if not isinstance(value, str):
            return _NO_FIT
        if kind in _PATHS:
            return Path(value)  # A name that YAML took for a number.
        if kind is torch.dtype and isinstance(dtype := getattr(torch, value.lower().removeprefix("torch."), 0), kind):
            return dtype
        if kind is torch.device:
            with suppress(RuntimeError):
                return torch.device(value)
        if kind in (type, abc.Callable):
            return import_object(node, key, self.folders)
        return _NO_FIT


def _parameters(target: Any) -> tuple[dict[str, inspect.Parameter], bool]:
    """The named parameters with their annotations evaluated, and whether other names may be taken too."""
    functions = [target]
    if inspect.isclass(target):
        functions = [vars(base)["__init__"] for base in target.__mro__[:-1] if "__init__" in vars(base)]
    if not functions:
        return {}, target.__new__ is not object.__new__
    parameters: dict[str, inspect.Parameter] = {}
    takes_any = False
    for function in functions:
        try:
            own = list(inspect.signature(function).parameters.values())[inspect.isclass(target) :]
        except ValueError:  # Written in C.
            return parameters, True
        namespace = vars(sys.modules.get(getattr(function, "__module__", ""), types))
        for parameter in own:
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                parameter = parameter.replace(annotation=_evaluate(parameter.annotation, namespace))
                if takes_any and parameter.default is parameter.empty:
                    parameter = parameter.replace(default=None)  # The subclass may fill it in itself.
                parameters.setdefault(parameter.name, parameter)
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in own):
            break
        takes_any = True
    return parameters, takes_any


def _evaluate(annotation: Any, namespace: dict[str, Any]) -> Any:
    try:
        return typing.get_type_hints(types.SimpleNamespace(__annotations__={"it": annotation}), namespace)["it"]
    except Exception:  # Such as a name that is imported only under TYPE_CHECKING.
        return Any


def _annotation(parameter: inspect.Parameter | None, node: Node) -> Any:
    if parameter is None:
        return Any
    if parameter.annotation is not parameter.empty:
        return parameter.annotation | None if parameter.default is None else parameter.annotation
    # A default is only a hint (`dropout=0` takes 0.1), so it judges nothing but text.
    hints: dict[type, Any] = {bool: bool, int: int | float, float: float}
    return hints.get(type(parameter.default), Any) if isinstance(node.value, str) else Any


def _options(annotation: Any) -> list[Any]:
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        return [option for member in typing.get_args(annotation) for option in _options(member)]
    kind = _kind(annotation)
    checkable = kind is Literal or (inspect.isclass(kind) and typing.Protocol not in kind.__bases__)
    return [annotation if checkable and kind is not object else Any]


def _kind(option: Any) -> Any:
    return dict if typing.is_typeddict(option) else typing.get_origin(option) or option


def _is_subclass(cls: Any, base: Any) -> bool:
    return inspect.isclass(cls) and inspect.isclass(base) and issubclass(cls, base)


def _is_object(option: Any) -> bool:
    return _in_words(option).startswith("a class_path")


def _choose(value: Any, choices: list[tuple[Any, Any]]) -> Any:
    exact = [result for name, result in choices if type(name) is type(value) and name == value]
    any_case = [result for name, result in choices if isinstance(value, str) and str(name).lower() == value.lower()]
    return [*exact, *any_case, _NO_FIT][0]


def _any_of(options: list[Any]) -> str:
    return " or ".join(dict.fromkeys(_in_words(option) for option in options))


def _in_words(option: Any) -> str:
    kind = _kind(option)
    if kind is Literal:
        return " or ".join(map(repr, typing.get_args(option)))
    if _is_subclass(kind, Enum):
        return " or ".join(repr(member.name) for member in kind)
    if kind is tuple and (inner := typing.get_args(option)) and ... not in inner:
        return f"a list of {len(inner)}"
    groups = {
        _SEQUENCES: "a list",
        _MAPPINGS: "a mapping",
        _PATHS: "a path",
        (torch.dtype,): "a dtype",
        (torch.device,): "a device",
    }
    named = [words for kinds, words in groups.items() if kind in kinds]
    return _WORDS.get(kind) or [*named, f"a class_path ({kind.__name__})"][0]


def _source(node: Node) -> str:
    return node.origin.rpartition(":")[0]
