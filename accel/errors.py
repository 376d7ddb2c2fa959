"""The exceptions that accel raises. This file imports no torch."""

import difflib
import os
from collections.abc import Iterable
from typing import Any

_LIGHTNING = ("lightning", "lightning_fabric", "pytorch_lightning")


class MisconfigurationException(ValueError):
    """What was asked cannot work. The message names the cause and the way out."""


class CheckpointError(RuntimeError):
    """A checkpoint could not be written or read."""


class MissingCheckpointError(CheckpointError, FileNotFoundError):
    """There is no checkpoint at a path."""


class RankMismatchError(RuntimeError):
    """The ranks of a run disagree on what to do next. Every rank raises it, with the same message."""


def on_all_ranks(error: Exception) -> Exception:
    """Mark an error that every rank raises at the same point, so that the program may catch it and go on."""
    error.on_all_ranks = True  # type: ignore[attr-defined]
    return error


def check_path(path: str | os.PathLike[str]) -> None:
    """Refuses what no file can be called. Python's own errors name no path, and `exists` just answers False."""
    try:
        os.fsencode(path)
    except UnicodeEncodeError as error:
        raise MisconfigurationException(
            f"The path {os.fspath(path)!r} cannot be written in this locale's encoding, {error.encoding}. "
            "Set PYTHONUTF8=1, or use another name."
        ) from None
    if "\0" in os.fspath(path):
        raise MisconfigurationException(
            f"The path {os.fspath(path)!r} has a NUL character, which no file name can hold. "
            "If a backslash was meant, double it or write `/`."
        )


def missing_attribute(owner: object, name: str) -> Any:
    """A `__getattr__` that gives an attribute of Lightning's, or says what to use in its place."""
    if not name.startswith("_") and not hasattr(type(owner), name):
        from accel.compat.attributes import entries

        entry = entries(type(owner)).get(name)
        if callable(entry):
            return entry(owner)
    else:
        entry = None
    fallbacks = [vars(base)["__getattr__"] for base in type(owner).__mro__ if "__getattr__" in vars(base)]
    others = fallbacks[fallbacks.index(missing_attribute) :] if missing_attribute in fallbacks else []
    try:
        # Another base, such as nn.Module, may have it. Else looking again raises what Python or a property raised.
        return next((each for each in others if each is not missing_attribute), object.__getattribute__)(owner, name)
    except AttributeError:
        if entry is None:
            raise
    raise AttributeError(f"accel's {type(owner).__name__} has no attribute {name!r}. Use {entry}.")


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence, with a leading space, that suggests the nearest choice; empty when none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def if_lightnings(value: object) -> str:
    """A sentence, with a leading space, for an object that is built on Lightning's classes; empty for any other."""
    if not any(cls.__module__.partition(".")[0] in _LIGHTNING for cls in type(value).__mro__):
        return ""
    from accel.compat.switch import is_on

    if is_on():
        return f" accel has nothing to put in place of Lightning's {type(value).__name__}."
    return (
        " It is built on Lightning: call `accel.replace_lightning()` before importing it, or start the script with "
        "`accel run --lightning`."
    )
