"""A config's top-level keys: which are accel's, where the usual Hydra template's belong, and which are mistakes."""

import inspect
from dataclasses import replace
from difflib import SequenceMatcher
from typing import Any

from accel.config.faults import report
from accel.config.merge import COMMAND_LINE, IN_OWN_FILES, SECTIONS, KeyPath
from accel.config.parsing import Node
from accel.errors import did_you_mean
from accel.notices import notice
from accel.trainer.trainer import Trainer

_TEMPLATE_KEYS = ("callbacks", "logger", "seed", "datamodule")
_OFTEN_TYPED = (*IN_OWN_FILES, "seed_everything", "ckpt_path", "callbacks", "logger")
_HINTS = {"seed": "Did you mean 'seed_everything'?", "datamodule": "Did you mean 'data'?"}
_SWITCHES = ("weights_only", "verbose", "return_predictions")
_STAGE_KEYS = (
    ("train", False, " `accel fit` trains despite `train: false`."),
    ("test", True, " `accel test` with `--ckpt PATH` runs the test."),
)


def accels_keys(tree: Node, references: set[KeyPath], is_hydras: bool, declared: set[Any]) -> list[Any]:
    """The keys that accel acts on. `declared` are those from a file, or from an override with a `+`."""
    variables = {path[0] for path in references}
    keys = [key for key in tree.children if _is_accels(key, tree, references, is_hydras)]
    others = [key for key in tree.children if key not in (*keys, *variables, "hydra") and not str(key).startswith("_")]
    own = []
    for key in others:
        node = tree.children[key]
        absent = [name for name in _OFTEN_TYPED if name not in tree.children]
        is_typed = key not in declared
        if is_hydras and not is_typed and not (near := _near_miss(str(key), absent)):
            own.append(str(key))
        else:
            hint = f"Did you mean {near!r}?" if is_hydras and not is_typed else _hint(key, tree)
            report(node.error(f"unknown key {key!r}. {hint}"))
    if own:
        advice = "".join(text for key, value, text in _STAGE_KEYS if key in own and tree.children[key].value is value)
        notice(f"{tree.origin}: accel does not act on the config's own keys {', '.join(own)}.{advice}")
    return keys


def settle(tree: Node, keys: list[Any]) -> Node:
    """The resolved tree with only accel's sections, the template's among them."""
    sections = {key: tree.value[key] for key in keys}
    for theirs, ours in (("seed", "seed_everything"), ("datamodule", "data")):
        if theirs in sections:
            sections[ours] = sections.pop(theirs)
    trainer = sections.get("trainer", Node(None, tree.origin))
    if not isinstance(trainer.value, dict | None):
        return replace(tree, value=sections)
    arguments = dict(trainer.children)
    for name in ("callbacks", "logger"):
        if (given := arguments.get(name)) and isinstance(given.value, dict) and _is_by_name(given):
            arguments[name] = replace(given, value=_objects(given, f"trainer.{name}"))
    if callbacks := sections.pop("callbacks", None):
        own = _objects(arguments.get("callbacks", Node(None, tree.origin)), "trainer.callbacks")
        known = [callback.plain() for callback in own]  # `trainer.callbacks` may refer to these.
        more = [callback for callback in _objects(callbacks, "callbacks") if callback.plain() not in known]
        arguments["callbacks"] = replace(callbacks, value=[*more, *own])
    if (logger := sections.pop("logger", None)) and logger.value not in (None, {}):
        if "logger" not in arguments or arguments["logger"].value is None:
            is_switch = isinstance(logger.value, bool)
            arguments["logger"] = logger if is_switch else replace(logger, value=_objects(logger, "logger"))
        elif arguments["logger"].origin != COMMAND_LINE:
            notice(f"{logger.origin}: the Trainer takes trainer.logger, which is set too, in place of `logger`.")
    if arguments:
        sections["trainer"] = replace(trainer, value=arguments)
    return replace(tree, value=sections)


def _is_accels(key: Any, tree: Node, references: set[KeyPath], is_hydras: bool) -> bool:
    node = tree.children[key]
    is_variable = any(path[0] == key for path in references)
    if key in ("optimizer", "lr_scheduler"):
        # One that the model takes through an interpolation is the model's to build.
        return (key,) not in references and ("class_path" in node.children or not (is_hydras or is_variable))
    if key in _SWITCHES:
        # A Hydra project's `verbose` is its own. Without `weights_only`, its checkpoints could not be loaded.
        return not is_variable and (not is_hydras or key == "weights_only")
    if key not in _TEMPLATE_KEYS:
        return key in SECTIONS
    if key == "seed":
        return is_hydras and "seed_everything" not in tree.children
    if key == "datamodule":
        return is_hydras and "data" not in tree.children and "class_path" in node.children
    return is_hydras and (key,) not in references and not isinstance(node.value, str)


def _is_by_name(node: Node) -> bool:
    return "class_path" not in node.value and any("class_path" in child.children for child in node.value.values())


def _objects(node: Node, key: str) -> list[Node]:
    """One object, a list of them or a mapping of names to them, as a list."""
    if node.value is None:
        return []
    if "class_path" in node.children or not isinstance(node.value, dict | list):
        return [node]
    objects = []
    for name, child in node.children.items():
        if isinstance(node.value, list) or "class_path" in child.children:
            objects.append(child)
        elif any(did_you_mean(str(word), ["_target_"]) and str(word).strip("_") != "tags" for word in child.children):
            report(child.error("expected a _target_. Is one of its keys misspelt?", f"{key}.{name}"))
        elif child.value is not None:
            notice(f"{child.origin}: {key}.{name} is left out, because it has no _target_.")
    return objects


def _near_miss(key: str, names: list[str]) -> str | None:
    """A name that `key` is a slip of the keyboard for. `train` and `model_name` are none."""
    word = key.lower()
    for name in names:
        swapped = sorted(word) == sorted(name)
        if abs(len(word) - len(name)) <= 1 and SequenceMatcher(None, word, name).ratio() >= (0.75 if swapped else 0.8):
            return name
    return None


def _hint(key: Any, tree: Node) -> str:
    owners = [name for name in SECTIONS if name in tree.children and key in tree.children[name].children]
    if key in inspect.signature(Trainer).parameters:
        owners.append("trainer")
    hint = _HINTS.get(key) or (f"Did you mean '{owners[0]}.{key}'?" if owners else "")
    known = dict.fromkeys(str(name) for name in (*SECTIONS, *tree.children) if name != key)
    return hint or did_you_mean(str(key).lower(), known).strip() or f"The keys are {', '.join(SECTIONS)}."
