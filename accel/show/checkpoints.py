"""What a checkpoint holds, and whether it is whole."""

import dataclasses
import math
import warnings
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import torch

from accel.checkpoint import archive, files, folders, storage, times
from accel.checkpoint.credentials import recordable
from accel.checkpoint.portable import Unloaded
from accel.checkpoint.remote import StorageError
from accel.checkpoint.storage import AnyPath
from accel.errors import CheckpointError
from accel.loggers.base import flat, plain
from accel.notices import notice, printable
from accel.show.inert import StandIn, Unread, read_inert

_LIGHTNING_META = "meta.pt"
_PARTS = {"state_dict": "weights", "optimizer_states": "optimizers", "accel": "resuming", "accel_engine": "resuming"}


@dataclass
class Checkpoint:
    path: str
    whole: bool | None = None
    """None where it could not be told."""
    problem: str | None = None
    written_by: str | None = None
    format: int | None = None
    sharded: bool = False
    holds_pickles: bool = False
    saved: str | None = None
    bytes: int | None = None
    step: int | None = None
    epoch: int | None = None
    hyperparameters: dict[str, Any] = field(default_factory=dict)
    scores: dict[str, float] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    """The plain entries of a file that has no Trainer's layout, such as the Engine's."""
    parts: dict[str, int] = field(default_factory=dict)
    """The bytes of the tensors in each."""


def is_sharded_folder(path: AnyPath) -> bool:
    return path.is_dir() and ((path / folders.META).is_file() or folders.has_shards(path))


def read(path: AnyPath) -> Checkpoint:
    """Reads every byte, and compares it with its checksum."""
    report = Checkpoint(str(path))
    try:
        report.sharded = path.is_dir()
        stored = [entry for entry in path.iterdir() if entry.is_file()] if report.sharded else [path]
        report.bytes = sum(entry.stat().st_size for entry in stored)
        is_lightnings = report.sharded and (path / _LIGHTNING_META).is_file()
        main = path / _LIGHTNING_META if is_lightnings else path
        contents = _contents(main, report)
        try:
            _describe(contents, report)
        except Exception as error:  # Any program may have written the file, with any values under these keys.
            notice(printable(f"Not all of {path} can be shown ({type(error).__name__}: {error})."))
        if report.sharded:
            _check_shards(path, contents.get(folders.CHECKSUMS_KEY), report, is_lightnings)
        written = datetime.fromtimestamp(times.age_of(path).written / 1e9).astimezone()
        report.saved = written.isoformat(" ", "seconds")
        if archive.has_checksums(folders.main_file(main)):
            report.whole = True
        else:
            notice(printable(f"{path} was saved without checksums, so changed values would go unnoticed."))
    except (CheckpointError, OSError) as error:
        has_lost_its_form = isinstance(error, files.ForeignError) and (report.sharded or path.suffix == ".ckpt")
        report.whole = False if isinstance(error, files.DamagedError) or has_lost_its_form else None
        report.problem = str(error)
    return report


def _contents(path: AnyPath, report: Checkpoint) -> dict[str, Any]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They tell a program how to get objects back.
            return files.read_checkpoint(path, weights_only=True, any_dict=True, mmap=True)
    except files.PickledError as error:
        report.holds_pickles, problem = True, f"{error}".partition(" If you trust")[0]
    # Objects can be pickled in ways that no stand-in fits.
    with storage.local_copy(path / folders.META if path.is_dir() else path) as file, suppress(Exception):
        if isinstance(contents := read_inert(file), dict):
            return contents
    raise CheckpointError(problem)


def _check_shards(path: AnyPath, checksums: Any, report: Checkpoint, is_lightnings: bool) -> None:
    try:
        folders.verify_shards(path, checksums)
    except (StorageError, PermissionError):
        raise
    except Exception as error:  # Damaged bytes fail in many ways inside zipfile and pickle.
        raise files.DamagedError(f"The shards in {path} are missing or damaged: {error}.") from error
    if is_lightnings:  # Only the index knows its tensors.
        for name, entry in folders.read_index(path, None).state_dict_metadata.items():
            if hasattr(entry, "size"):
                size = math.prod(entry.size) * entry.properties.dtype.itemsize
                report.parts[_part(name)] = report.parts.get(_part(name), 0) + size


def _describe(contents: dict[str, Any], report: Checkpoint) -> None:
    report.format = contents.get(files.VERSION_KEY)
    release = contents.get("pytorch-lightning_version")
    if report.format:
        report.written_by = "accel's Engine" if "accel_engine" in contents else "accel"
    else:
        report.written_by = f"Lightning {release}" if release else "torch.save"
    numbers = {key: _number(value) for key, value in contents.items()}
    steps = (numbers.get(key) for key in ("global_step", "step", "iteration", "iter_num"))
    report.step, report.epoch = next((step for step in steps if step is not None), None), numbers.get("epoch")
    for key, prefix in (("hyper_parameters", ""), ("hparams", ""), ("datamodule_hyper_parameters", "data/")):
        if isinstance(values := _shown(contents.get(key)), dict):
            report.hyperparameters |= flat(values, prefix)
    report.scores = dict(_scores(contents))
    seen: set[Any] = set()
    for key, value in contents.items():
        is_weights = key == "state_dict" and isinstance(value, Mapping)
        pieces = {f"{key}.{name}": item for name, item in value.items()} if is_weights else {str(key): value}
        sizes = {name: sum(_sizes(item, seen)) for name, item in pieces.items()}
        for name in filter(sizes.get, sizes):
            report.parts[_part(name)] = report.parts.get(_part(name), 0) + sizes[name]
        is_own = str(key).startswith("accel_") or key in ("hyper_parameters", "hparams", "step", "epoch")
        if not release and not is_own and (numbers[key] is not None or not any(sizes.values())):
            report.values |= _shown({key: value})


def _part(name: str) -> str:
    top, _, rest = name.partition(".")
    return f"weights/{rest.partition('.')[0]}" if top == "state_dict" and rest else _PARTS.get(top, top)


def _scores(contents: dict[str, Any]) -> Iterator[tuple[str, float]]:
    found = dict(_entries(contents, "accel", "callback_metrics"))
    for state in _entries(contents, "callbacks").values():
        if isinstance(state, Mapping) and (monitor := state.get("monitor")):
            if "accel" not in contents:
                found.setdefault(monitor, state.get("current_score"))
            found[f"{monitor} (best so far)"] = state.get("best_model_score")
    return ((str(name), number) for name, value in found.items() if (number := _number(value)) is not None)


def _entries(value: Any, *keys: str) -> Mapping[Any, Any]:
    for key in keys:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value if isinstance(value, Mapping) else {}


def _number(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_meta:
        value = value.item()
    return value if isinstance(value, int | float) and not isinstance(value, bool) else None


def _sizes(value: Any, seen: set[Any]) -> Iterator[int]:
    """A tensor that stands in several places, as tied weights do, is stored and counted once."""
    place: Any
    if isinstance(value, torch.Tensor) and value.layout != torch.strided:
        sparse = value.to_sparse_coo().coalesce()
        place, size = id(value), sparse.values().nbytes + sparse.indices().nbytes
    elif isinstance(value, torch.Tensor):
        place, size = (value.data_ptr(), value.shape), value.nbytes
    elif isinstance(value, Unread):
        place, size = (value.place, value.shape), math.prod(value.shape) * value.dtype.itemsize
    elif isinstance(value, dict) and "accel_shard" in value:
        place, size = (value["accel_shard"], None), math.prod(value["shape"]) * value["dtype"].itemsize
    else:
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
        for item in items:
            yield from _sizes(item, seen)
        return
    if place not in seen:
        seen.add(place)
        yield size


def _shown(value: Any) -> Any:
    """Like `plain`, for values that may be large or not loaded."""
    if isinstance(value, Unloaded | StandIn):
        return repr(value)
    if isinstance(value, type) and issubclass(value, StandIn):
        return value.name
    if isinstance(value, Unread) or math.prod(getattr(value, "shape", None) or ()) > 16:
        return f"<tensor of shape {list(value.shape)}>"
    if isinstance(value, Namespace) or (dataclasses.is_dataclass(value) and hasattr(value, "__dict__")):
        value = vars(value)
    if isinstance(value, dict):
        return {str(_shown(key)): _shown(recordable(key, item)) for key, item in value.items()}
    return [_shown(item) for item in value] if isinstance(value, list | tuple) else plain(value)
