"""A sharded checkpoint's folder: which files in it are accel's, replacing or removing those, and checking them."""

import hashlib
import io
import os
import pickle
import re
import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from accel.checkpoint.archive import verify
from accel.checkpoint.atomic import numbered, temporary_beside
from accel.checkpoint.remote import Remote
from accel.checkpoint.storage import AnyPath, read_range
from accel.errors import CheckpointError
from accel.notices import notice

META = "meta.ckpt"
INDEX = ".metadata"
CHECKSUMS_KEY = "accel_checksums"

Checksums = Mapping[str, Mapping[int, int]]
"""For each file, the checksum of the piece that starts at each offset. Format 1 has none."""

# A store cannot rename a folder, so there each save's files have a tag of their own, and META says which count.
_TAG = r"\.[0-9a-f]{12}"
_SHARD = re.compile(rf"__\d+_\d+({_TAG})?\.distcp")
_INDEX = re.compile(rf"\.metadata({_TAG})?")
_INDEX_GLOBALS = {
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
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "TensorProperties",
        "_MEM_FORMAT_ENCODING",
    },
}


def main_file(path: AnyPath) -> AnyPath:
    return path / META if (path / META).is_file() else path


def has_shards(folder: AnyPath) -> bool:
    return any(_SHARD.fullmatch(entry.name) for entry in folder.iterdir())


def tagged(name: str, tag: str) -> str:
    return f"{INDEX}.{tag}" if name == INDEX else name.replace(".", f".{tag}.")


def is_unfinished(folder: AnyPath) -> bool:
    """Whether this is only what a save to a store, or a removal, left when it was cut short."""
    entries: list[Any] = list(folder.iterdir())
    return bool(entries) and all(map(_is_tagged, entries))


def check_destination(path: AnyPath) -> None:
    """Refuses a folder that is in use for something else, because saving replaces the folder as a whole."""
    if not path.is_dir():
        return
    own, others = _entries(path)
    is_in_use = bool(others) and not own and path.suffix != ".ckpt"
    is_current = isinstance(path, Path) and Path.cwd().is_relative_to(path.resolve())
    if is_in_use or any(map(_is_reserved, others)) or is_current:
        raise CheckpointError(
            f"{path} is a folder with other uses, and a sharded checkpoint needs one of its own. Nothing was changed. "
            f"Name a new one, such as {path / 'model.ckpt'}."
        )


def move_into_place(staging: Path, path: Path) -> None:
    """One folder cannot replace another at once, so the old one stays a checkpoint until the new is there."""
    if not os.path.lexists(path):
        staging.rename(path)
        return
    names = numbered(path.with_stem(f"{path.stem}-previous"))
    previous = path.rename(next(name for name in names if not os.path.lexists(name)))
    try:
        staging.rename(path)
    except OSError:
        previous.rename(path)
        raise
    if previous.is_symlink() or not previous.is_dir():
        previous.unlink()
        return
    for entry in _entries(previous)[1]:
        if not os.path.lexists(path / entry.name):
            entry.rename(path / entry.name)
    remove_folder(previous)


def remove_replaced(folder: Remote, checksums: Checksums) -> None:
    """Once a store has the new META: deletes what earlier saves under this name wrote."""
    if folder.is_file():
        folder.unlink()
    for entry in _entries(folder)[0]:
        if entry.name != META and entry.name not in checksums:
            entry.unlink(missing_ok=True)


def remove_folder(folder: AnyPath) -> None:
    """Deletes a sharded checkpoint. Whatever else is in its folder stays there."""
    own, others = _entries(folder)
    if isinstance(folder, Path) and not others:
        # Renamed first, so that a kill cannot leave half the shards under a checkpoint's name.
        shutil.rmtree(folder.rename(temporary_beside(folder)))
        return
    for entry in sorted(own, key=lambda entry: entry.name != META):
        entry.unlink(missing_ok=True)
    if others:
        notice(f"The folder {folder} stays, because accel did not write {others[0].name} in it.")
    else:
        folder.rmdir()


def _entries(folder: AnyPath) -> tuple[list[Any], list[Any]]:
    """What accel wrote in `folder`, and the rest. Other programs give their shards the same names, but have no META."""
    entries: list[Any] = sorted(folder.iterdir(), key=str)
    files = {entry.name for entry in entries if _is_reserved(entry) and not entry.is_dir()}
    is_checkpoint = META in files and (folder.suffix == ".ckpt" or any(map(_INDEX.fullmatch, files)))
    own = {entry for entry in entries if entry.name in files and (is_checkpoint or _is_tagged(entry))}
    return sorted(own), [entry for entry in entries if entry not in own]


def _is_reserved(entry: AnyPath) -> bool:
    return entry.name == META or bool(_SHARD.fullmatch(entry.name) or _INDEX.fullmatch(entry.name))


def _is_tagged(entry: AnyPath) -> bool:
    match = _SHARD.fullmatch(entry.name) or _INDEX.fullmatch(entry.name)
    return bool(match and match[1])


def checksum(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "big")


def read_index(folder: AnyPath, checksums: Checksums | None) -> Any:
    """torch's record of where each piece of each tensor is. Its own reader would unpickle that without limits."""
    name = next(filter(_INDEX.fullmatch, checksums or ()), INDEX)
    data = (folder / name).read_bytes()
    if checksums and checksum(data) != checksums[name][0]:
        raise ValueError(f"{name} does not match its checksum")
    return _IndexUnpickler(io.BytesIO(data)).load()


def piece_bytes(folder: AnyPath, place: Any) -> bytes:
    """One rank's part of one tensor, as torch.save wrote it. `place` is its entry in the index."""
    return read_range(folder / Path(place.relative_path).name, place.offset, place.length)


def read_piece(folder: AnyPath, place: Any, checksums: Checksums | None) -> io.BytesIO:
    data = piece_bytes(folder, place)
    if not checksums:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            verify(archive)
    elif checksum(data) != checksums[place.relative_path][place.offset]:
        raise ValueError(f"{place.relative_path} does not match its checksum")
    return io.BytesIO(data)


def verify_shards(folder: AnyPath, checksums: Checksums | None) -> None:
    """Raises if any piece is missing or damaged."""
    for place in read_index(folder, checksums).storage_data.values():
        read_piece(folder, place, checksums)


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _INDEX_GLOBALS.get(module, ()):
            raise pickle.UnpicklingError(f"its index names {module}.{name}, which accel will not run")
        return super().find_class(module, name)
