"""Checking a config's values against the signatures of the classes that will get them."""

import inspect
import os
import re
import typing
from collections import abc
from contextlib import suppress
from dataclasses import is_dataclass, replace
from datetime import timedelta
from enum import Enum
from pathlib import Path
from typing import Any, Literal

import torch

from accel.checkpoint.credentials import OPTIONS_KEY, without_url_passwords
from accel.config.faults import fault_count, going_on, report
from accel.config.merge import as_class, as_list
from accel.config.names import Reference, import_object, own_classes
from accel.config.objects import PATH_ARGUMENT, Call, PathText, Unconverted
from accel.config.parsing import Node, read_scalar, wrap
from accel.config.signatures import annotation_of, is_subclass, kind_of, options_of, parameters_of
from accel.errors import MisconfigurationException, check_path, did_you_mean
from accel.notices import notice

_NO_FIT: Any = object()
_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", type(None): "null"}
_SEQUENCES = (list, tuple, set, abc.Sequence, abc.MutableSequence, abc.Set, abc.Collection, abc.Iterable)
_MAPPINGS = (dict, abc.Mapping, abc.MutableMapping)
_PATHS = (Path, os.PathLike)
_DIRECTIONS = ("class_path", "_partial_", "_convert_", "_recursive_")
_DURATION = re.compile(r"(?:(\d{1,6}) days?, *)?(\d{1,6}):(\d\d):(\d\d(?:\.\d+)?)")


class Checker:
    def __init__(self, folders: list[Path]) -> None:
        self.folders = folders

    def value(self, node: Node, annotation: Any, key: str) -> Any:
        """`node` as a value of type `annotation`, with a `Call` for each object that is still to be built.

        After a fault, which is reported, the result means nothing.
        """
        with going_on():
            return None if node.failed else self._value(node, options_of(annotation), key)
        return None

    def _value(self, node: Node, options: list[Any], key: str) -> Any:
        kinds = [kind_of(option) for option in options]
        if isinstance(node.value, dict | list) and _is_omegaconfs(kinds, node):
            return Unconverted(_as_written(node))
        if "class_path" in node.children:
            if set(kinds) <= {*_MAPPINGS, type(None)} and not node.value["class_path"].is_target:
                return _as_written(node)  # The class builds this one itself.
            return self._object(node, options, key)
        if key.endswith(".train_time_interval") and _DURATION.fullmatch(str(node.value)):
            options = [timedelta]  # LightningCLI's form for it. As text, the callback would want DD:HH:MM:SS.
        if _names_trainers_class(node, key):
            return self._object(as_class(node), options, key)
        takes_path = any(kind_of(option) in _PATHS for option in options)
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
        found = "nothing" if node.is_blank else without_url_passwords(repr(node.plain()))
        if OPTIONS_KEY in key.split(".") and not node.is_blank:  # It may be a secret.
            found = f"a {type(node.plain()).__name__}"
        raise node.error(f"expected {_any_of(options)}, not {found:.80}.", key)

    def call(self, reference: Reference, node: Node, key: str, *, partial: bool = False, later: int = 0) -> Call:
        """Check the entries of `node` as the arguments of `reference`. Its first `later` parameters come from accel."""
        parameters, takes_any = parameters_of(reference.target)
        given: dict[str, Node] = {}
        misspelt, faults = "", fault_count()
        for typed, child in node.children.items():
            if typed in _DIRECTIONS:
                continue
            if str(typed).removesuffix("+") in parameters and str(typed).endswith("+"):
                typed = typed[:-1]  # Adds to the argument's default.
                default = parameters[typed].default
                start = wrap(default, child.origin).value if isinstance(default, list | tuple) else []
                child = replace(child, value=[*start, *as_list(child)])
            matches = [name for name in parameters if name.lower() == str(typed).lower()]
            name = matches[0] if len(matches) == 1 else str(typed)
            if name in given and _source(given[name]) == _source(child) and ":" in child.origin:
                report(child.error(f"the key {name!r} is given twice, first at {given[name].origin}. Keep one."))
            if child.text == "null" and _is_idle(reference, parameters.get(name), node):
                continue
            if name in parameters or takes_any or name == "_args_":
                given[name] = _with_default_class(child, parameters.get(name))
            elif child.inherited:
                notice(f"{child.origin}: {key}.{name} is left out, because {reference.name} does not take it.")
            else:
                hint = did_you_mean(name.lower(), parameters) or f" It takes: {', '.join(parameters) or 'nothing'}."
                misspelt += did_you_mean(name.lower(), parameters)
                report(child.error(f"{reference.name} has no argument {name!r}.{hint}", f"{key}.{name}"))
        options = self._hydra_options(node, given, key)
        arguments = {
            name: Unconverted(_as_written(child))
            if "_recursive_" in options and child.children
            else self.value(child, annotation_of(parameters.get(name), child), f"{key}.{name}")
            for name, child in given.items()
        }
        needed = list(parameters.values())[later + len(given["_args_"].children if "_args_" in given else ()) :]
        missing = [each.name for each in needed if each.default is each.empty and each.name not in given]
        if not partial and (missing := [name for name in missing if repr(name) not in misspelt]):
            report(node.error(f"{reference.name} needs a value for {', '.join(missing)}.", key))
        node, is_sound = replace(node, value=given), fault_count() == faults
        return Call(reference.name, reference.target, arguments, node, key, partial, options, is_sound=is_sound)

    def _hydra_options(self, node: Node, given: dict[str, Node], key: str) -> dict[str, Any]:
        def option(name: str, annotation: Any, default: Any) -> Any:
            return self.value(node.value[name], annotation, f"{key}.{name}") if name in node.children else default

        options: dict[str, Any] = {}
        is_hydras = "class_path" in node.children and node.value["class_path"].is_target
        convert = option("_convert_", Literal["none", "partial", "object", "all"], "none" if is_hydras else "all")
        if convert == "none" and any(map(_has_plain_mapping, given.values())):
            options["_convert_"] = "none"
        if not option("_recursive_", bool, True):
            options["_recursive_"] = False
        return options

    def _object(self, node: Node, options: list[Any], key: str) -> Call | None:
        if node.value["class_path"].failed:
            return None
        kinds = [kind_of(option) for option in options]
        bases = [kind for kind, option in zip(kinds, options, strict=True) if option is not Any and _is_object(option)]
        reference = import_object(node.value["class_path"], f"{key}.class_path", self.folders, bases)
        target = reference.target
        if "_partial_" in node.value and self.value(node.value["_partial_"], bool, f"{key}._partial_"):
            return self.call(reference, node, key, partial=True)
        if inspect.isclass(target) and Any not in options and not any(is_subclass(target, kind) for kind in kinds):
            if abc.Callable in kinds:  # As in LightningCLI: an optimizer waits for its parameters.
                return self.call(reference, node, key, partial=True)
            raise node.error(f"expected {_any_of(options)}, which {reference.name} is not.", key)
        return self.call(reference, node, key)

    def _fit(self, node: Node, option: Any, key: str) -> Any:
        value, kind, inner = node.value, kind_of(option), typing.get_args(option)
        if isinstance(value, dict) and (option is Any or kind in _MAPPINGS):
            keys, wanted = inner if len(inner) == 2 else (Any, Any)
            if keys is int:  # JSON's keys are text.
                value = {read_scalar(name) if isinstance(name, str) else name: child for name, child in value.items()}
            return {name: self.value(child, wanted, f"{key}.{name}") for name, child in value.items()}
        if isinstance(value, dict) and _is_record(kind):
            return replace(self.call(Reference(kind.__name__, kind), node, key), is_implied=True)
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
        if is_subclass(kind, Enum):
            return _choose(value, [(name, member) for member in kind for name in (member.name, member.value)])
        if not isinstance(value, str):
            return _NO_FIT
        if kind in _PATHS:
            return Path(value)  # A name that YAML took for a number.
        if kind is torch.dtype and isinstance(dtype := getattr(torch, value.lower().removeprefix("torch."), 0), kind):
            return dtype
        if kind is timedelta and (duration := _DURATION.fullmatch(value.strip())):
            days, hours, minutes, seconds = (float(part or 0) for part in duration.groups())
            return timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds)
        if kind is torch.device:
            with suppress(RuntimeError):
                return torch.device(value)
        if kind in (type, abc.Callable):
            return import_object(node, key, self.folders)
        return _NO_FIT


def _names_trainers_class(node: Node, key: str) -> bool:
    """Whether text is a class, as in `--trainer.profiler=SimpleProfiler`, where it could be a word like `simple`."""
    if key not in ("trainer.accelerator", "trainer.strategy", "trainer.profiler") or not isinstance(node.value, str):
        return False
    return as_class(node) is not node and ("." in node.value or node.value.lower() in own_classes())


def _is_idle(reference: Reference, parameter: inspect.Parameter | None, node: Node) -> bool:
    """Whether a null is only Lightning's default for an argument that accel's class lacks, or gives another default."""
    from accel.compat.class_paths import is_lightnings

    named = node.children.get("class_path")
    if not (named and is_lightnings(str(named.value)) and reference.name.startswith("accel.")):
        return False
    if parameter is None:
        return reference.name != "accel.Trainer"  # It knows all of Lightning's.
    return parameter.default is not parameter.empty and not {type(None), Any} & set(options_of(parameter.annotation))


def _with_default_class(node: Node, parameter: inspect.Parameter | None) -> Node:
    """Arguments without a class are those of the parameter's default, as for `optimizer: OptimizerCallable = Adam`."""
    default = parameter and parameter.default
    if not isinstance(node.value, dict) or "class_path" in node.value or not inspect.isclass(default):
        return node
    if parameter and abc.Callable not in map(kind_of, options_of(parameter.annotation)):
        return node
    return replace(
        node, value={"class_path": Node(f"{default.__module__}.{default.__qualname__}", node.origin), **node.value}
    )


def _as_written(node: Node) -> Any:
    """Plain values, with each class in the form that it was named in."""
    plain = node.with_children({key: _as_written(child) for key, child in node.children.items()}).value
    if "class_path" not in node.children:
        return plain
    name = plain.pop("class_path")
    return (
        {"_target_": name, **plain} if node.value["class_path"].is_target else {"class_path": name, "init_args": plain}
    )


def _has_plain_mapping(node: Node) -> bool:
    if isinstance(node.value, dict):
        return "class_path" not in node.value
    return any(map(_has_plain_mapping, node.children.values()))


def _is_omegaconfs(kinds: list[Any], node: Node) -> bool:
    name = "DictConfig" if isinstance(node.value, dict) else "ListConfig"
    return any(getattr(kind, "__name__", "") == name for kind in kinds)


def _is_record(kind: Any) -> bool:
    """A dataclass, or its like from pydantic or attrs."""
    return is_dataclass(kind) or hasattr(kind, "__pydantic_fields__") or hasattr(kind, "__attrs_attrs__")


def _is_object(option: Any) -> bool:
    return _in_words(option).startswith("a class_path")


def _choose(value: Any, choices: list[tuple[Any, Any]]) -> Any:
    exact = [result for name, result in choices if type(name) is type(value) and name == value]
    any_case = [result for name, result in choices if isinstance(value, str) and str(name).lower() == value.lower()]
    return [*exact, *any_case, _NO_FIT][0]


def _any_of(options: list[Any]) -> str:
    return " or ".join(dict.fromkeys(_in_words(option) for option in options))


def _in_words(option: Any) -> str:
    kind = kind_of(option)
    if kind is Literal:
        return " or ".join(map(repr, typing.get_args(option)))
    if is_subclass(kind, Enum):
        return " or ".join(repr(member.name) for member in kind)
    if kind is tuple and (inner := typing.get_args(option)) and ... not in inner:
        return f"a list of {len(inner)}"
    groups = {
        _SEQUENCES: "a list",
        _MAPPINGS: "a mapping",
        _PATHS: "a path",
        (torch.dtype,): "a dtype",
        (torch.device,): "a device",
        (timedelta,): "a class_path (timedelta) or H:MM:SS",
    }
    named = [words for kinds, words in groups.items() if kind in kinds]
    return _WORDS.get(kind) or [*named, f"a class_path ({kind.__name__})"][0]


def _source(node: Node) -> str:
    return node.origin.rpartition(":")[0]
