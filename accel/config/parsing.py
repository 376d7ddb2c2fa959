"""YAML as people type it, read into values that remember where they stood and how they were spelt.

PyYAML's own loader keeps the last of two equal keys, expands aliases without limit, and reads `1e-3` as text, `010` as
8 and `1:30` as 90. So this file takes only its parser.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import yaml

from accel.checkpoint.credentials import without_url_passwords
from accel.config.faults import report
from accel.errors import MisconfigurationException

MAX_VALUES = 20_000
MAX_DEPTH = 20
MAX_CHARACTERS = 2**21

_WORDS = {
    **dict.fromkeys(["true", "yes", "on"], True),
    **dict.fromkeys(["false", "no", "off"], False),
    **dict.fromkeys(["null", "~", ""]),
}
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_FLOAT = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:e[-+]?[0-9]+)?")
_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")}


@dataclass(frozen=True)
class Node:
    value: Any
    """A scalar, a list of nodes or a dict of nodes."""
    origin: str
    """`file:line`, or "command line"."""
    text: str | None = None
    """What was typed, unless it stood in quotes. An argument that wants text gets `1.10` or `no` from here."""
    inherited: bool = False
    """Whether this is an argument of a class that a later file replaced."""
    is_target: bool = False
    """Whether this is a class that was named in Hydra's way."""
    failed: bool = False
    """Whether a fault has been reported for this value, so that it needs no more checks."""

    @property
    def is_blank(self) -> bool:
        return self.value is None and self.text == ""

    @property
    def children(self) -> dict[Any, "Node"]:
        if isinstance(self.value, list):
            return dict(enumerate(self.value))
        return self.value if isinstance(self.value, dict) else {}

    def with_children(self, children: dict[Any, "Node"]) -> "Node":
        if isinstance(self.value, list):
            return replace(self, value=list(children.values()))
        return replace(self, value=children) if isinstance(self.value, dict) else self

    @cached_property
    def size(self) -> "Size":
        own = Size(1, 0, len(self.value) if isinstance(self.value, str) else 0)
        return own.holding([child.size for child in self.children.values()])

    def plain(self) -> Any:
        return self.with_children({key: child.plain() for key, child in self.children.items()}).value

    def error(self, problem: str, key: str = "") -> MisconfigurationException:
        return MisconfigurationException(without_url_passwords(": ".join(filter(None, (self.origin, key, problem)))))


@dataclass(frozen=True)
class Size:
    """What a value comes to with everything that it refers to written out."""

    values: int
    depth: int
    characters: int

    def holding(self, parts: list["Size"]) -> "Size":
        return Size(
            self.values + sum(part.values for part in parts),
            max([self.depth, *(part.depth + 1 for part in parts)]),
            self.characters + sum(part.characters for part in parts),
        )

    def check(self, origin: str) -> None:
        if self.depth > MAX_DEPTH:
            raise MisconfigurationException(f"{origin}: the config is nested more than {MAX_DEPTH} levels deep.")
        if self.values > MAX_VALUES or self.characters > MAX_CHARACTERS:
            raise MisconfigurationException(
                f"{origin}: with its aliases and interpolations written out, the config has more than {MAX_VALUES:,} "
                f"values or {MAX_CHARACTERS // 2**20} MB of text. Keep data in a file of its own and give its path."
            )


def wrap(value: Any, origin: str) -> Node:
    """Plain values as a tree of nodes."""
    node = Node(list(value) if isinstance(value, tuple) else value, origin)
    return node.with_children({key: wrap(child, origin) for key, child in node.children.items()})


def read_scalar(text: str) -> Any:
    """The value of an unquoted word."""
    word = text.strip().lower().replace("\N{MINUS SIGN}", "-")
    if text == "None":  # Lower-case "none" is a common option.
        return None
    if word in _WORDS:
        return _WORDS[word]
    if len(word) > 400:
        return text
    if _INTEGER.fullmatch(word):
        return int(word)
    if re.fullmatch(r"0x[0-9a-f]+", word):
        return int(word, 16)
    if _FLOAT.fullmatch(word):
        return float(word)
    if re.fullmatch(r"[-+]?\.inf|\.nan", word):
        return float(word.replace(".", ""))
    return text


def parse_yaml(text: str, source: str, *, numbered: bool = True) -> Node:
    # Text pasted from a web page is indented with no-break spaces.
    text = re.sub(r"(?m)^[ \xa0-]*(\w+:[ \xa0]+)?", lambda start: start[0].replace("\xa0", " "), text)
    reader = _Reader(yaml.parse(text, yaml.SafeLoader), source, numbered)
    try:
        documents = [node for node in reader.documents() if not node.is_blank]
    except yaml.MarkedYAMLError as error:
        assert error.problem_mark is not None
        raise MisconfigurationException(f"{reader.origin(error.problem_mark.line)}: {_explain(error, text)}") from None
    except yaml.reader.ReaderError as error:
        origin = reader.origin(text.count("\n", 0, error.position))
        raise MisconfigurationException(f"{origin}: remove the control character U+{error.character:04X}.") from None
    if len(documents) > 1:
        raise documents[1].error("a second YAML document begins here. Put it in a file of its own and name both.")
    return documents[0] if documents else Node(None, source, "")


class _Reader:
    def __init__(self, events: Iterator[Any], source: str, numbered: bool) -> None:
        self.events = events
        self.source = source
        self.numbered = numbered
        self.anchors: dict[str, Node] = {}
        self.count = 0

    def origin(self, line: int) -> str:
        return f"{self.source}:{line + 1}" if self.numbered else self.source

    def documents(self) -> list[Node]:
        return [self.node(event, 0) for event in self.events if isinstance(event, yaml.NodeEvent)]

    def node(self, event: Any, depth: int) -> Node:
        here = Node(None, self.origin(event.start_mark.line))
        self.count += 1
        Size(self.count // 2, depth, 0).check(here.origin)  # Keys are events too.
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise here.error(f"*{event.anchor} needs a finished &{event.anchor} above it. If it is text, quote it.")
            return self.anchors[event.anchor]
        if event.tag and event.tag not in _TAGS:
            raise here.error(f"the tag {event.tag} is not supported. Name a class with class_path.")
        if isinstance(event, yaml.SequenceStartEvent):
            node = replace(here, value=list(self.items(depth)))
        elif isinstance(event, yaml.MappingStartEvent):
            node = replace(here, value=_mapping(list(self.items(depth)), event.flow_style or False))
        elif event.tag.endswith(":str") if event.tag else event.style:
            node = replace(here, value=event.value)
        else:
            node = replace(here, value=read_scalar(event.value), text=event.value)
        node.size.check(node.origin)
        if event.anchor:
            self.anchors[event.anchor] = node
        return node

    def items(self, depth: int) -> Iterator[Node]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield self.node(event, depth + 1)


def _mapping(items: list[Node], in_braces: bool) -> dict[Any, Node]:
    merged: dict[Any, Node] = {}
    own: dict[Any, Node] = {}
    for key, value in zip(items[::2], items[1::2], strict=True):
        if isinstance(key.value, list | dict):
            raise key.error("a key must be a word. If the braces or brackets are text, put them in quotes.")
        name = key.value if type(key.value) is int or key.text is None else key.text
        last = next(reversed(own), None)
        if in_braces and type(name) is int and value.is_blank and own and own[last].text:
            joined = f"{own[last].text},{key.text}"  # In `{devices: 0,1}` YAML takes the 1 for a key.
            own[last] = replace(own[last], value=joined, text=joined)
        elif name in own:
            report(key.error(f"the key {name!r} is given twice, first at {own[name].origin}. Keep one."))
        elif key.text == "<<":
            for source in reversed(value.value if isinstance(value.value, list) else [value]):
                if not isinstance(source.value, dict):
                    raise key.error("`<<` takes the alias of a mapping.")
                merged.update(source.value)
        else:
            own[name] = replace(value, origin=key.origin)
    return {**merged, **own}


def _explain(error: yaml.MarkedYAMLError, text: str) -> str:
    assert error.problem_mark is not None
    line = (text.split("\n")[error.problem_mark.line :] or [""])[0]
    if "\t" in line:
        return "this line has a tab, which YAML does not allow. Use spaces."
    if line.startswith("```"):
        return "this line is a Markdown code fence. Delete it, and the one at the end."
    problem = f"this is not valid YAML: {error.problem}"
    if error.context_mark and error.context_mark.line != error.problem_mark.line:
        problem += f" ({error.context} from line {error.context_mark.line + 1})"
    if "escape" in problem:
        return f"{problem}. Put a Windows path in single quotes."
    if "${" in line and "flow" in (error.context or ""):
        return f"{problem}. Inside braces or brackets, put ${{...}} in quotes."
    return f"{problem}. Check the indentation, the quotes, and that a space follows each key's colon."
