"""A sharded checkpoint: a folder with each rank's shards, and an ordinary checkpoint that names them."""

import os
import pickle
import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException

from accel.checkpoint.atomic import temporary_beside
from accel.checkpoint.files import SHARDED_META, write_checkpoint
from accel.checkpoint.weights import is_sharded
from accel.distributed.group import Group
from accel.errors import CheckpointError

_MARK = "accel_shard"
_METADATA_GLOBALS = {
    "torch": {"Size"} | {name for name, value in vars(torch).items() if isinstance(value, torch.dtype)},
    "torch.serialization": {"_get_layout"},
    "pathlib": {"PosixPath", "WindowsPath"},
    "pathlib._local": {"PosixPath", "WindowsPath"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorStorageMetadata",
        "ChunkStorageMetadata",
        "TensorProperties",
        "_MEM_FORMAT_ENCODING",
    },
}


def save_sharded(checkpoint: dict[str, Any], path: Path, group: Group) -> None:
    shards: dict[str, Any] = {}

    def set_aside(value: Any, key: str) -> Any:
        if is_sharded(value):
            shards[key] = value
            return {_MARK: key, "shape": list(value.shape), "dtype": value.dtype}
        return _rebuilt(value, key, set_aside)

    meta = {**checkpoint, **{key: set_aside(checkpoint[key], key) for key in _holders(checkpoint)}}
    staging = group.broadcast("naming a checkpoint's folder", temporary_beside(path))

    def write_shards() -> None:
        try:
            dcp.save(shards, checkpoint_id=staging, process_group=group.process_group)
        except (CheckpointException, OSError) as error:  # The first is not an `Exception`.
            causes = [cause for cause, _ in getattr(error, "failures", {}).values()] or [error]
            raise CheckpointError(f"Could not write {path}: {causes[0]}. Earlier checkpoints are untouched.") from None

    def finish() -> None:
        write_checkpoint(meta, staging / SHARDED_META)
        _move_into_place(staging, path)

    try:
        group.together("writing shards", write_shards)
        group.on_rank_zero("finishing a checkpoint", finish)
    finally:
        if group.topology.rank == 0:
            shutil.rmtree(staging, ignore_errors=True)


def _move_into_place(staging: Path, path: Path) -> None:
    """One folder cannot replace another at once, so the old one stays a checkpoint until the new is there."""
    previous = path.with_name(f"{path.stem}-previous{path.suffix}")
    if path.exists():
        shutil.rmtree(previous, ignore_errors=True)
        os.replace(path, previous)
    os.replace(staging, path)
    if previous.is_file():
        previous.unlink()
    shutil.rmtree(previous, ignore_errors=True)


def load_shards(checkpoint: dict[str, Any], path: Path, live: Mapping[str, Any]) -> dict[str, Any]:
    shards: dict[str, Any] = {}
    by_shape = {tuple(tensor.shape): tensor for tensor in live.values() if is_sharded(tensor)}

    def make_room(value: Any, key: str) -> Any:
        if isinstance(value, dict) and _MARK in value:
            if (like := by_shape.get(tuple(value["shape"]))) is not None:
                shards[value[_MARK]] = torch.empty_like(like, dtype=value["dtype"])
            else:
                shards[value[_MARK]] = torch.empty(value["shape"], dtype=value["dtype"], device="cpu")
            return shards[value[_MARK]]
        return _rebuilt(value, key, make_room)

    filled = {**checkpoint, **{key: make_room(checkpoint[key], key) for key in _holders(checkpoint)}}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is ")
            dcp.load(shards, storage_reader=_Reader(path), no_dist=True)  # Each rank reads what it needs by itself.
    except (CheckpointException, OSError, pickle.UnpicklingError, EOFError) as error:
        causes = [cause for cause, _ in getattr(error, "failures", {}).values()] or [error]
        raise CheckpointError(f"The shards in {path} are missing or damaged: {causes[0]}") from None
    return filled


def _holders(checkpoint: dict[str, Any]) -> list[str]:
    return [key for key in ("state_dict", "optimizer_states") if key in checkpoint]


def _rebuilt(value: Any, key: str, convert: Any) -> Any:
    if isinstance(value, dict):
        return {name: convert(item, f"{key}/{name}") for name, item in value.items()}
    if isinstance(value, list):
        return [convert(item, f"{key}/{index}") for index, item in enumerate(value)]
    return value


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _METADATA_GLOBALS.get(module, ()):
            raise pickle.UnpicklingError(f"its index names {module}.{name}, which accel will not run")
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):
    """torch's own reader unpickles the folder's index without limits."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        with open(Path(self.path) / ".metadata", "rb") as file:
            return _MetadataUnpickler(file).load()
