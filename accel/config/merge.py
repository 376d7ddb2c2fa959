"""Several files and overrides become one tree, with its interpolations resolved by OmegaConf.

In that tree a class is always `{class_path: ..., argument: ...}`, whichever way it was written.
"""

import re
from dataclasses import replace
from itertools import accumulate
from typing import Any

from accel.config.expansion import Expansion
from accel.config.parsing import MAX_DEPTH, Node, Size, parse_yaml, read_scalar, wrap
from accel.errors import MisconfigurationException

SECTIONS = ("seed_everything", "trainer", "model", "data", "ckpt_path", "fallback")
COMMAND_LINE = "command line"

_WRAPPERS = ("init_args", "dict_kwargs")
_OWN_KEYS = {name: name for name in ("class_path", "_partial_", *_WRAPPERS)} | {"_target_": "class_path"}
# `${a.b}`, `${..b}` and `${oc.select:a.b}`, but not `${oc.env:A}` or the escaped `\${a}`.
_REFERENCE = re.compile(r"(?<!\\)((?:\\\\)*\$\{\s*(?:oc\.select:\s*)?)(\.*)([\w\[][\w.\[\]-]*)(?=\s*[},$])")

KeyPath = tuple[Any, ...]


def normalise(node: Node, path: KeyPath = ()) -> Node:
    """Lift arguments out of `init_args`, settle the case of accel's own keys, and make references follow."""
    if isinstance(node.value, str):
        if _canonical(path) in [("model",), ("data",)] and "${" not in node.value:
            return replace(node, value={"class_path": node})
        return replace(node, value=_REFERENCE.sub(lambda match: _absolute_reference(match, path), node.value))
    children: dict[Any, Node] = {}
    for key, child in node.children.items():
        child = normalise(child, (*path, key))
        if str(key).lower() not in _WRAPPERS:
            entries = {_canonical((*path, key))[-1]: child}
        elif isinstance(child.value, dict | None):
            entries = child.children
        else:
            raise child.error("expected `name: value` lines below it.", _dotted((*path, key)))
        for name, entry in entries.items():
            if name in children:
                raise entry.error(f"the key {name!r} is given twice, first at {children[name].origin}. Keep one.")
            children[name] = entry
    return node.with_children(children)


def merge(old: Node | None, new: Node) -> Node:
    """Mappings merge key by key, and anything else replaces. An empty section changes nothing."""
    if old is None or not isinstance(old.value, dict):
        return new
    if not isinstance(new.value, dict):
        return old if new.is_blank else new
    children = dict(old.value)
    classes = {repr(node.value["class_path"].value) for node in (old, new) if "class_path" in node.value}
    if len(classes) == 2:
        children = {key: replace(child, inherited=True) for key, child in children.items()}
    for key, child in new.value.items():
        # A key moves to the end, so that of `lr` and `LR` the later one wins.
        children[key] = merge(children.pop(key, None), child)
    return Node(children, new.origin if "class_path" in new.value else old.origin)


def apply_override(tree: Node, override: str) -> Node:
    key, _, text = override.partition("=")
    path = _split(key.strip().lstrip("+"))
    if not 0 < len(path) <= MAX_DEPTH:
        raise MisconfigurationException(f"{COMMAND_LINE}: {override[:80]!r} is not like trainer.max_epochs=3.")
    value = Node(read_scalar(text), COMMAND_LINE, text)
    # Only a list, a mapping or a quoted word is YAML: a bare `#`, `*` or `: ` is text.
    if re.fullmatch(r"""\[.*|\{\s*\}|\{[^{}]*: .*|".*"|'.*'""", text, re.DOTALL):
        value = parse_yaml(text, f"{COMMAND_LINE}: {key}", numbered=False)
        value = _from_command_line(value)
    value = normalise(value, path)
    return _assign(tree, _canonical(path), value, key)


def referenced_sections(node: Node) -> set[Any]:
    """The top-level keys that interpolations name."""
    own = {path[0] for path in _references(node)}
    return own.union(*(referenced_sections(child) for child in node.children.values()))


def interpolate(tree: Node) -> Node:
    from omegaconf import OmegaConf

    _expanded_size(tree, tree, {}, 0)
    expansion = Expansion()
    try:
        with expansion.counting():
            resolved = OmegaConf.to_container(OmegaConf.create(tree.plain()), resolve=True, throw_on_missing=True)
    except Exception as error:  # A resolver may raise anything.
        key = str(getattr(error, "full_key", None) or "")
        node = _find(tree, _split(key)) or tree
        expansion.size.check(node.origin)
        if node.value == "???":
            raise node.error(f"this needs a value. Add {key}=VALUE to the command.", key) from None
        raise node.error(f"cannot resolve {node.plain()!r:.80}: {str(error).splitlines()[0]:.200}", key) from None
    expansion.size.check(tree.origin)  # A resolver may have caught the error.
    result = _attach(resolved, tree, tree)
    result.size.check(tree.origin)
    return result


def _from_command_line(node: Node) -> Node:
    children = {key: _from_command_line(child) for key, child in node.children.items()}
    return replace(node.with_children(children), origin=COMMAND_LINE)


def _assign(node: Node | None, path: KeyPath, value: Node, key: str) -> Node:
    if not path:
        return merge(node, value)
    if node is not None and isinstance(node.value, list):
        if path[0] not in node.children:
            raise value.error(f"{path[0]!r} is no position in this list of {len(node.value)}. They count from 0.", key)
        return node.with_children(node.children | {path[0]: _assign(node.value[path[0]], path[1:], value, key)})
    if len(path) == 1 or node is None or path[0] not in node.children:
        return merge(node, Node({path[0]: _assign(None, path[1:], value, key)}, COMMAND_LINE))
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
