"""Several files and overrides become one tree, with its interpolations resolved by OmegaConf.

In that tree a class is always `{class_path: ..., argument: ...}`, whichever way it was written.
"""

import re
from collections.abc import Collection
from dataclasses import replace
from itertools import accumulate
from typing import Any

from accel.config.expansion import Expansion
from accel.config.faults import report
from accel.config.parsing import MAX_DEPTH, Node, Size, parse_yaml, read_scalar, wrap
from accel.errors import MisconfigurationException

IN_OWN_FILES = ("trainer", "model", "data", "optimizer", "lr_scheduler")
SECTIONS = ("seed_everything", *IN_OWN_FILES, "ckpt_path", "weights_only", "verbose", "return_predictions", "fallback")
COMMAND_LINE = "command line"

_WRAPPERS = ("init_args", "dict_kwargs")
_OWN_KEYS = {name: name for name in ("class_path", "_partial_", *_WRAPPERS)} | {"_target_": "class_path"}
# `${a.b}`, `${..b}` and `${oc.select:a.b}`, but not `${oc.env:A}` or the escaped `\${a}`.
_REFERENCE = re.compile(r"(?<!\\)((?:\\\\)*\$\{\s*(?:oc\.select:\s*)?)(\.*)([\w\[][\w.\[\]-]*)(?=\s*[},$])")

_HYDRA_RESOLVER = re.compile(r"(?<!\\)((?:\\\\)*\$\{\s*hydra):\s*")
_CLASS_NAME = re.compile(r"(\w+[.:])*[A-Z]\w*")
_LISTS = ("callbacks", "logger", "plugins")

KeyPath = tuple[Any, ...]


class Flag(str):
    """An override that was typed as one of LightningCLI's flags, without its dashes."""


def normalise(node: Node, path: KeyPath = ()) -> Node:
    """Lift arguments out of `init_args`, settle the case of accel's own keys, and make references follow."""
    if isinstance(node.value, str):
        section = _canonical(path)[0] if len(path) == 1 and "${" not in node.value else None
        if section in IN_OWN_FILES and node.value.lower().endswith((".yaml", ".yml", ".json")):
            return replace(node, value={"_file_": node})
        if section in ("model", "data"):
            return replace(node, value={"class_path": node})
        text = _HYDRA_RESOLVER.sub(r"\1.", node.value)
        return replace(node, value=_REFERENCE.sub(lambda match: _absolute_reference(match, path), text))
    children: dict[Any, Node] = {}
    for key, child in node.children.items():
        child = normalise(child, (*path, key))
        if str(key).lower() == "_target_":
            child = replace(child, is_target=True)
        if str(key).lower() not in _WRAPPERS:
            entries = {_canonical((*path, key))[-1]: child}
        elif isinstance(child.value, dict | None):
            entries = child.children
        else:
            report(child.error("expected `name: value` lines below it.", _dotted((*path, key))))
            continue
        for name, entry in entries.items():
            if name in children:
                report(entry.error(f"the key {name!r} is given twice, first at {children[name].origin}. Keep one."))
            children[name] = entry
    return node.with_children(children)


def merge(old: Node | None, new: Node) -> Node:
    """Mappings merge key by key, `key+` adds to a list, and anything else replaces. An empty section is no change."""
    if not isinstance(new.value, dict):
        return old if old and isinstance(old.value, dict) and new.is_blank else new
    if old and new.value and "class_path" not in new.value:
        old = as_class(old)
    if old is None or not isinstance(old.value, dict):
        old = replace(new, value={})
    children = dict(old.value)
    classes = {repr(node.value["class_path"].value) for node in (old, new) if "class_path" in node.value}
    if len(classes) == 2:
        children = {key: replace(child, inherited=True) for key, child in children.items()}
    for key, child in new.value.items():
        name = key[:-1] if isinstance(key, str) and key.endswith("+") else None
        if name and (name in children or name in _LISTS):
            children[name] = replace(child, value=[*as_list(children.pop(name, None)), *as_list(child)])
        else:
            # A key moves to the end, so that of `lr` and `LR` the later one wins.
            children[key] = merge(children.pop(key, None), child)
    return Node(children, new.origin if "class_path" in new.value else old.origin)


def as_class(node: Node) -> Node:
    """A class's bare name as a mapping that can take its arguments."""
    is_name = isinstance(node.value, str) and _CLASS_NAME.fullmatch(node.value)
    return replace(node, value={"class_path": node}, text=None) if is_name else node


def as_list(node: Node | None) -> list[Node]:
    if node is None or node.value is None or node.value is False:
        return []
    return node.value if isinstance(node.value, list) else [node]


def apply_override(tree: Node, override: str) -> Node:
    key, _, text = override.partition("=")
    path = _split(key.strip().lstrip("+~"))
    if not 0 < len(path) <= MAX_DEPTH:
        raise MisconfigurationException(f"{COMMAND_LINE}: {override[:80]!r} is not like trainer.max_epochs=3.")
    if key.startswith("~"):
        return _without(tree, _canonical(path), key)
    value = Node(read_scalar(text), COMMAND_LINE, text)
    # Only a list, a mapping or a quoted word is YAML: a bare `#`, `*` or `: ` is text.
    if re.fullmatch(r"""\[.*|\{\s*\}|\{[^{}]*: .*|\{\s*".*|".*"|'.*'""", text, re.DOTALL):
        value = parse_yaml(text, f"{COMMAND_LINE}: {key}", numbered=False)
        value = _from_command_line(value)
    value = normalise(value, path)
    old = _find(tree, _canonical(path))
    names_class = isinstance(override, Flag) or path in [("optimizer",), ("lr_scheduler",)]
    if names_class and old and isinstance(old.value, dict):
        value = as_class(value)  # The new class keeps the arguments.
    return _assign(tree, _canonical(path), value, key)


def references(node: Node) -> set[KeyPath]:
    """The keys that interpolations name."""
    return set(_references(node)).union(*(references(child) for child in node.children.values()))


def interpolate(tree: Node, keys: Collection[Any]) -> Node:
    """The sections `keys` of `tree`, resolved. A value that cannot be is reported, and marked as failed."""
    from omegaconf import OmegaConf

    _expanded_size(tree, tree, {}, 0)
    expansion = Expansion()

    def resolved(node: Node, path: KeyPath) -> Node:
        if not isinstance(node.value, str) or not ("${" in node.value or node.value == "???"):
            return node.with_children({key: resolved(child, (*path, key)) for key, child in node.children.items()})
        try:
            OmegaConf.create([node.value])
            value = root
            for key in path:
                value = value[key]
            if OmegaConf.is_config(value):
                value = OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
            return _attach(value, node, tree)
        except Exception as error:  # A resolver may raise anything.
            expansion.size.check(node.origin)
            problem = f"cannot resolve {node.value!r:.80}: {str(error).splitlines()[0]:.200}"
            if node.value == "???":
                problem = f"this needs a value. Add {_dotted(path)}=VALUE to the command."
            report(node.error(problem, _dotted(path)))
            return replace(node, failed=True)

    root: Any = OmegaConf.create(_well_formed(tree))
    with expansion.counting():
        result = replace(tree, value={key: resolved(tree.value[key], (key,)) for key in keys})
    expansion.size.check(tree.origin)  # A resolver may have caught the error.
    result.size.check(tree.origin)
    return result


def _well_formed(node: Node) -> Any:
    """Plain values, with `???` for an interpolation that OmegaConf would refuse the whole tree for."""
    from omegaconf import OmegaConf

    if isinstance(node.value, str) and "${" in node.value:
        try:
            OmegaConf.create([node.value])
        except Exception:
            return "???"
    return node.with_children({key: _well_formed(child) for key, child in node.children.items()}).value


def _without(node: Node, path: KeyPath, key: str) -> Node:
    if path[0] not in node.children:
        raise MisconfigurationException(f"{COMMAND_LINE}: {key}: the config has no such key to remove.")
    children = dict(node.children)
    if len(path) == 1:
        del children[path[0]]
    else:
        children[path[0]] = _without(children[path[0]], path[1:], key)
    return node.with_children(children)


def _from_command_line(node: Node) -> Node:
    children = {key: _from_command_line(child) for key, child in node.children.items()}
    return replace(node.with_children(children), origin=COMMAND_LINE)


def _assign(node: Node | None, path: KeyPath, value: Node, key: str) -> Node:
    if not path:
        return merge(node, value)
    if node is not None and isinstance(node.value, list):
        if isinstance(path[0], str) and node.value and isinstance(as_class(node.value[-1]).value, dict):
            path = (
                len(node.value) - 1,
                *path,
            )  # As in LightningCLI, an argument goes to the class that was added last.
        if path[0] not in node.children:
            raise value.error(f"{path[0]!r} is no position in this list of {len(node.value)}. They count from 0.", key)
        return node.with_children(node.children | {path[0]: _assign(node.value[path[0]], path[1:], value, key)})
    if len(path) == 1 or node is None or path[0] not in node.children:
        for part in reversed(path):
            value = Node({part: value}, COMMAND_LINE)
        return merge(node, value)
    return node.with_children(node.children | {path[0]: _assign(node.value[path[0]], path[1:], value, key)})


def _attach(resolved: Any, node: Node, tree: Node) -> Node:
    """The resolved values, at the origins of the nodes that they came from."""
    if isinstance(node.value, str):
        if resolved == node.value:
            return node
        whole = re.fullmatch(r"\$\{([\w.-]+)\}", node.value)
        if whole and (source := _find(tree, _split(whole[1]))):
            return replace(_attach(resolved, source, tree), origin=node.origin, inherited=node.inherited)
        return replace(wrap(resolved, node.origin), inherited=node.inherited)
    return node.with_children({key: _attach(resolved[key], child, tree) for key, child in node.children.items()})


def _expanded_size(node: Node, tree: Node, known: dict[int, Size | None], depth: int) -> Size:
    """Refuses a loop, or interpolations that multiply, before OmegaConf sets out to expand them."""
    if id(node) not in known:
        Size(1, depth, 0).check(node.origin)
        known[id(node)] = None
        parts = list(node.children.values())
        parts += [target for path in _references(node) if (target := _find(tree, path))]
        own = Size(1, 0, 0) if node.children else replace(node.size, depth=_bracket_depth(node.value))
        known[id(node)] = own.holding([_expanded_size(part, tree, known, depth + 1) for part in parts])
    size = known[id(node)]
    if size is None:
        raise node.error("this value refers to itself through interpolations.")
    size.check(node.origin)
    return size


def _bracket_depth(value: Any) -> int:
    brackets = re.findall(r"[][{}]", value) if isinstance(value, str) and "${" in value else []
    return max(accumulate((1 if bracket in "[{" else -1 for bracket in brackets), initial=0))


def _references(node: Node) -> list[KeyPath]:
    found = _REFERENCE.finditer(node.value) if isinstance(node.value, str) else ()
    return [path for match in found if (path := _split(match[3]))]


def _absolute_reference(match: re.Match[str], path: KeyPath) -> str:
    start, dots, key = match.groups()
    if match.string[match.end() :].startswith("$") or len(dots) > len(path):
        return match[0]  # OmegaConf will build the key, or refuse it.
    base = path[: -len(dots)] if dots else ()
    return start + _dotted(_canonical((*base, *_split(key))))


def _canonical(path: KeyPath) -> KeyPath:
    keys: list[Any] = []
    for key in path:
        lower = str(key).lower()
        if (not keys and lower in SECTIONS) or keys == ["trainer"]:
            key = lower
        if lower not in _WRAPPERS or not keys:
            keys.append(_OWN_KEYS.get(lower, key))
    return tuple(keys)


def _split(key: str) -> KeyPath:
    return tuple(int(part) if re.fullmatch("[0-9]{1,9}", part) else part for part in re.findall(r"[^.\[\]]+", key))


def _dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def _find(tree: Node, path: KeyPath) -> Node | None:
    for key in path:
        if key not in tree.children:
            return None
        tree = tree.children[key]
    return tree
