"""Checkpoints as Lightning's libraries write and read them."""

import copy
import io
import os
import shutil
import sys
import tempfile
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from accel.checkpoint.archive import PICKLE_PROTOCOL
from accel.checkpoint.credentials import recordable
from accel.checkpoint.portable import Note, Unloaded, encode
from accel.compat import switch
from accel.errors import MisconfigurationException


def encode_keeping_objects(value: Any, where: str = "checkpoint") -> tuple[Any, Note]:
    """Like `encode`, but objects stay in place for a library's own `torch.load`, unless they cannot be pickled."""
    if type(value) in (dict, OrderedDict):
        kept, notes = copy.copy(value), {}
        for key, item in value.items():
            is_accels = where == "checkpoint" and str(key).startswith("accel")
            convert = encode if is_accels else encode_keeping_objects
            kept[key], notes[key] = convert(recordable(key, item), f"{where}[{key!r}]")
    elif type(value) in (list, tuple):
        pairs = [encode_keeping_objects(item, f"{where}[{index}]") for index, item in enumerate(value)]
        kept, notes = type(value)(item for item, _ in pairs), {index: note for index, (_, note) in enumerate(pairs)}
    elif isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value):
        return value.detach().cpu(), {}
    else:
        return (value, {}) if _can_pickle(value) else encode(value, where)
    notes = {key: note for key, note in notes.items() if note}
    return kept, {"items": notes} if notes else {}


class _Sink(io.RawIOBase):
    def write(self, data: Any) -> int:
        return len(data)


def _can_pickle(value: Any) -> bool:
    if value is None or type(value) in (bool, int, float, str):
        return True
    try:
        torch.save(value, _Sink(), pickle_protocol=PICKLE_PROTOCOL)  # type: ignore[arg-type]
    except Exception:  # An object's own pickling code can raise anything.
        return False
    return not isinstance(value, Unloaded)


def loads_weights_only(asked: bool | None) -> bool:
    """Under the switch the default is the installed Lightning's, on which its libraries rely."""
    if asked is not None or not switch.is_on():
        return asked is not False
    if os.environ.get("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "").lower() in ("1", "y", "yes", "true"):
        return False
    versions = [getattr(sys.modules.get(name), "__version__", None) for name in switch.PACKAGES]
    return not any(tuple(map(int, version.split(".")[:2])) < (2, 6) for version in versions if version)


@contextmanager
def as_path(source: Any) -> Iterator[Any]:
    """A path as it is; an open file as a temporary copy, so that it gets the same checks."""
    if isinstance(source, str | os.PathLike) or not hasattr(source, "read"):
        yield source
        return
    if isinstance(source, io.TextIOBase):
        raise MisconfigurationException("The checkpoint was opened as text. Open it with mode 'rb'.")
    with tempfile.TemporaryDirectory(prefix="accel-") as folder:
        with open(path := os.path.join(folder, "open-file.ckpt"), "wb") as file:
            shutil.copyfileobj(source, file)
        yield path


def name_arguments(given: Sequence[Any], ours: Sequence[str], theirs: Sequence[str]) -> dict[str, Any]:
    """Names what was passed by position. Where the two orders part, accel's has a bool and Lightning's has none."""
    first = given[0]
    is_ours = isinstance(first, bool) or (first is None and len(given) <= len(ours) and not switch.is_on())
    names = ours if is_ours else theirs
    if len(given) > len(names):
        raise TypeError(f"load_from_checkpoint got too many positional arguments: the last are {', '.join(names)}.")
    return dict(zip(names, given, strict=False))
