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
from accel.errors import CheckpointError
from accel.notices import notice

META = "meta.ckpt"
INDEX = ".metadata"
CHECKSUMS_KEY = "accel_checksums"

Checksums = Mapping[str, Mapping[int, int]]
"""For each file, the checksum of the piece that starts at each offset. Format 1 has none."""

_SHARD = re.compile(r"__\d+_\d+\.distcp")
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
        "ChunkStorageMetadata",
        "TensorProperties",
        "_MEM_FORMAT_ENCODING",
    },
}


def has_shards(folder: Path) -> bool:
    return any(map(_SHARD.fullmatch, os.listdir(folder)))


def check_destination(path: Path) -> None:
    """Refuses a folder that is in use for something else, because saving replaces the folder as a whole."""
    if not path.is_dir():
        return
    own, others = _entries(path)
    is_in_use = bool(others) and not own and path.suffix != ".ckpt"
    if is_in_use or any(map(_is_reserved, others)) or Path.cwd().is_relative_to(path.resolve()):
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


def remove_folder(folder: Path) -> None:
    """Deletes a sharded checkpoint. Whatever else is in its folder stays there."""
    own, others = _entries(folder)
    if others:
        for entry in own:
            entry.unlink()
        notice(f"The folder {folder} stays, because accel did not write {others[0].name} in it.")
    else:
        # Renamed first, so that a kill cannot leave half the shards under a checkpoint's name.
        shutil.rmtree(folder.rename(temporary_beside(folder)))


def _entries(folder: Path) -> tuple[list[Path], list[Path]]:
    """What accel wrote in `folder`, and the rest. Other programs give their shards the same names, but have no META."""
    entries = sorted(folder.iterdir())
    is_checkpoint = (folder / META).is_file() and (folder.suffix == ".ckpt" or (folder / INDEX).is_file())
    own = {entry for entry in entries if is_checkpoint and _is_reserved(entry) and not entry.is_dir()}
    return sorted(own), [entry for entry in entries if entry not in own]


def _is_reserved(entry: Path) -> bool:
    return entry.name in (META, INDEX) or bool(_SHARD.fullmatch(entry.name))


def checksum(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "big")


def read_index(folder: Path, checksums: Checksums | None) -> Any:
    """torch's record of where each piece of each tensor is. Its own reader would unpickle that without limits."""
    data = (folder / INDEX).read_bytes()
    if checksums and checksum(data) != checksums[INDEX][0]:
        raise ValueError(f"{INDEX} does not match its checksum")
    return _IndexUnpickler(io.BytesIO(data)).load()


def piece_bytes(folder: Path, place: Any) -> bytes:
    """One rank's part of one tensor, as torch.save wrote it. `place` is its entry in the index."""
    with open(folder / Path(place.relative_path).name, "rb") as file:
        file.seek(place.offset)
        return file.read(place.length)


def read_piece(folder: Path, place: Any, checksums: Checksums | None) -> io.BytesIO:
    data = piece_bytes(folder, place)
    if not checksums:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            verify(archive)
    elif checksum(data) != checksums[place.relative_path][place.offset]:
        raise ValueError(f"{place.relative_path} does not match its checksum")
    return io.BytesIO(data)


def verify_shards(folder: Path, checksums: Checksums | None) -> None:
    """Raises if any piece is missing or damaged."""
    for place in read_index(folder, checksums).storage_data.values():
        read_piece(folder, place, checksums)


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _INDEX_GLOBALS.get(module, ()):
            raise pickle.UnpicklingError(f"its index names {module}.{name}, which accel will not run")
        return super().find_class(module, name)
