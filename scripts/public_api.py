"""What the reference shows, and what in it lacks documentation. The site and tests/test_reference.py both read this."""

import ast
import inspect
import re
from collections.abc import Iterator
from dataclasses import is_dataclass
from functools import cache
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any

from accel.strategies import Strategy

PACKAGES = (
    *("accel", "accel.callbacks", "accel.loggers", "accel.profilers", "accel.strategies", "accel.accelerators"),
    *("accel.tuner", "accel.weights", "accel.testing", "accel.utilities", "accel.operators", "accel.export"),
)
# docs/architecture.md says what is public. These have no underscore, since accel's own parts share them.
PRIVATE = {"run_state", "saved_hyperparameters", "weights_to_save", "fabric_optimizers"}
PUBLIC_OF_A_STRATEGY = {
    *("obstacle", "setup_environment", "init_process_group", "setup_module", "teardown", "batch_to_device"),
    *("backward", "reducing_gradients", "clip_gradients_norm", "clip_gradients_value", "batches_per_step"),
    *("merge_batches", "save_checkpoint", "load_checkpoint", "remove_checkpoint"),
    *("barrier", "broadcast", "reduce", "all_gather", "all_cat", "reduce_boolean_decision"),
}


@cache
def exports(package: str) -> dict[str, Any]:
    """The package's public objects, with an object's own name before its other names."""
    module = import_module(package)
    found = {name: getattr(module, name) for name in module.__all__}
    return dict(sorted(found.items(), key=lambda item: (item[0] != getattr(item[1], "__name__", ""), item[0])))


def is_ours(value: Any) -> bool:
    return getattr(value, "__module__", "").partition(".")[0] == "accel"


def is_public(cls: type) -> bool:
    return any(cls is value for package in PACKAGES for value in exports(package).values())


def members(cls: type) -> dict[str, str]:
    """The docstring of each public member, from the class and its private bases.

    A member that overrides one of a public base, and has no docstring of its own, is left to that base's entry.
    """
    bases = [base for base in cls.__mro__[1:] if is_public(base)]
    found: dict[str, str] = {}
    for owner in cls.__mro__:
        if is_ours(owner) and not any(issubclass(base, owner) for base in bases):
            for name, text in _declared(owner):
                found[name] = found.get(name) or text
    inherited = {name for base in bases for name in members(base)}
    return {
        name: text
        for name, text in found.items()
        if not name.startswith("_") and name not in PRIVATE and (text or name not in inherited)
        if name in PUBLIC_OF_A_STRATEGY or not issubclass(cls, Strategy)
    }


def gaps(value: Any) -> Iterator[str]:
    """What a class or a function leaves undocumented, and the arguments that it describes but does not take."""
    title = value.__name__
    text = (ast.get_docstring(_definition(value)) if inspect.isclass(value) else inspect.getdoc(value)) or ""
    if not text:
        yield title
    if not inspect.isclass(value):
        yield from _argument_gaps(title, value, text)
        return
    constructor, described = value.__init__, _entries("Attributes", text)
    is_inherited = any(constructor is base.__init__ for base in value.__mro__[1:] if is_public(base))
    if is_ours(constructor) and not is_inherited and not is_dataclass(value):
        yield from _argument_gaps(title, constructor, text, needs_all=True)
        arguments = inspect.signature(constructor).parameters
        described += [name for name in arguments if not hasattr(value, name)]  # Kept under the argument's name.
    for name, own in members(value).items():
        if not own and name not in described:
            yield f"{title}.{name}"
        elif inspect.isroutine(method := getattr(value, name, None)) and name not in described:
            yield from _argument_gaps(f"{title}.{name}", method, inspect.getdoc(method) or "")


def _argument_gaps(title: str, function: Any, text: str, needs_all: bool = False) -> Iterator[str]:
    """Each argument of a constructor, and each optional one elsewhere, stands under `Args:` or in backticks."""
    parameters, listed = inspect.signature(function).parameters, _entries("Args", text)
    for name, parameter in parameters.items():
        is_option = parameter.default is not parameter.empty and name != "dataloader_idx"
        is_named = parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) and name != "self"
        if (is_option or (needs_all and is_named)) and name not in listed and not re.search(rf"`{name}[`=(]", text):
            yield f"{title}({name})"
    yield from (f"{title} takes no {name}" for name in listed if name not in parameters)


def _entries(section: str, text: str) -> list[str]:
    block = re.search(rf"^{section}:\n((?:    .*\n?)+)", text, re.MULTILINE)
    return re.findall(r"^    \**(\w+):", block[1], re.MULTILINE) if block else []


@cache
def _parsed(path: str) -> ast.Module:
    return ast.parse(Path(path).read_text("utf-8"))


def _definition(cls: type) -> ast.ClassDef:
    body = _parsed(inspect.getfile(cls)).body
    return next(node for node in body if isinstance(node, ast.ClassDef) and node.name == cls.__name__)


def _declared(cls: type) -> Iterator[tuple[str, str]]:
    """The names that the class's body and its constructor define, each with its docstring."""
    body = _definition(cls).body
    for node, after in pairwise([*body, None]):
        if not isinstance(node, ast.FunctionDef):
            yield from ((target.id, _text(after)) for target in _targets(node) if isinstance(target, ast.Name))
        elif node.name != "__init__":
            yield node.name, ast.get_docstring(node) or ""
        else:
            for statement, following in pairwise([*node.body, None]):
                own = (each for each in _targets(statement) if isinstance(each, ast.Attribute))
                yield from ((each.attr, _text(following)) for each in own if ast.unparse(each.value) == "self")


def _targets(node: Any) -> list[ast.expr]:
    targets = node.targets if isinstance(node, ast.Assign) else [node.target] if isinstance(node, ast.AnnAssign) else []
    return [each for target in targets for each in getattr(target, "elts", [target])]


def _text(node: Any) -> str:
    return str(node.value.value) if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) else ""
