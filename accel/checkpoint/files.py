"""Checkpoint files: writing them atomically, reading them safely, and finding the newest."""

import os
import pickle
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from accel.checkpoint.atomic import local_path, remove_abandoned, replacing, temporary_beside
from accel.checkpoint.lightning import harmless_globals
from accel.checkpoint.portable import decode, encode
from accel.errors import CheckpointError
from accel.notices import notice, warn

FORMAT_VERSION = 1
VERSION_KEY = "accel_format_version"
NOTES_KEY = "accel_types"
SHARDED_META = "meta.ckpt"

_ZIP_MAGIC = b"PK\x03\x04"
_OLD_TORCH_MAGIC = b"\x80\x02\x8a\x0a"


class _NotWhole(CheckpointError):
    """The file is truncated, damaged or foreign: no argument and no release of accel can read it."""


def write_checkpoint(checkpoint: dict[str, Any], path: str | os.PathLike[str]) -> None:
    """Writes all of `checkpoint` or nothing. A file that was at `path` stays whole until the new one is."""
    path = local_path(path)
    plain, notes = encode({**checkpoint, VERSION_KEY: FORMAT_VERSION})
    if notes:
        plain[NOTES_KEY] = notes
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        remove_abandoned(path.parent)
        with replacing(path) as file:
            torch.save(plain, file)
    except (OSError, RuntimeError) as error:
        # torch's zip writer hides a full disk behind an error of its own.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise CheckpointError(
            f"Could not write the checkpoint {path}: {cause}. Earlier checkpoints are untouched. "
            "Check that the folder is writable and has room, or choose another."
        ) from error


def read_checkpoint(path: str | os.PathLike[str], *, weights_only: bool = True) -> dict[str, Any]:
    """A checkpoint of accel's or Lightning's, on the CPU. Of a sharded folder, all but the shards."""
    checkpoint = _load(local_path(path), weights_only)
    try:
        return decode(checkpoint, checkpoint.pop(NOTES_KEY, {}), weights_only)
    except Exception as error:  # The notes come from the file, and unpickling can raise anything.
        raise CheckpointError(f"Could not rebuild the values in {path}: {type(error).__name__}: {error}") from error


def newest_checkpoint(root: str | os.PathLike[str]) -> Path | None:
    """The last-written checkpoint under `root` that training can go on from. Says which newer ones it passes over."""
    found = sorted(((path.stat().st_mtime_ns, path) for path in _checkpoints(local_path(root))), reverse=True)
    for _, same_time in groupby(found, key=lambda entry: entry[0]):
        # Clocks are coarse on some file systems, so the step settles a tie.
        steps = {path: step for _, path in same_time if (step := _resumable_step(path)) is not None}
        if steps:
            return max(steps, key=steps.__getitem__)
    return None


def remove_checkpoint(path: str | os.PathLike[str]) -> None:
    path = local_path(path)
    try:
        if path.is_dir() and not path.is_symlink():
            # Renamed first, so that a kill cannot leave half the shards under a checkpoint's name.
            shutil.rmtree(path.rename(temporary_beside(path)))
        else:
            path.unlink(missing_ok=True)
    except OSError as error:
        raise CheckpointError(f"Could not delete the old checkpoint {path}: {error}") from error


def link_checkpoint(target: str, link: str) -> bool:
    """Points `link` at `target` atomically. False where links are not to be had, as for most users of Windows."""
    temporary = temporary_beside(Path(link))
    try:
        temporary.symlink_to(os.path.relpath(target, temporary.parent), target_is_directory=os.path.isdir(target))
        os.replace(temporary, link)
    except OSError as error:
        with suppress(OSError):
            temporary.unlink()
        warn(f"Could not make {link} a link ({error.strerror}), so it is saved in full.")
        return False
    return True


def _checkpoints(root: Path) -> Iterator[Path]:
    for folder, folders, files in os.walk(root):
        paths = (Path(folder, name) for name in (*folders, *files) if name.endswith(".ckpt"))
        yield from (path for path in paths if path.exists())
        folders[:] = [name for name in folders if not name.startswith(".") and not name.endswith(".ckpt")]


def _resumable_step(path: Path) -> int | None:
    try:
        checkpoint = _load(path, weights_only=True, mmap=True)
    except _NotWhole as error:
        notice(f"Passing over a file: {error}")
        return None
    except CheckpointError:
        return 0  # Whole, but newer or pickled. Reading it says so, which is better than quietly losing its progress.
    if path.is_file() and "optimizer_states" not in checkpoint:
        notice(f"Passing over {path}: it holds only weights.")
        return None
    return checkpoint.get("global_step", 0)


def _load(path: Path, weights_only: bool, mmap: bool = False) -> dict[str, Any]:
    if path.is_dir():
        if not (path / SHARDED_META).is_file():
            raise _NotWhole(f"{path} is a folder and not a checkpoint. Name a .ckpt file in it.")
        path = path / SHARDED_META
    try:
        is_zip = _check_container(path)
        checkpoint = _torch_load(path, weights_only, is_zip, mmap)
    except FileNotFoundError:
        raise CheckpointError(f"The checkpoint {path} does not exist.") from None
    except PermissionError as error:
        raise CheckpointError(f"Could not read the checkpoint {path}: {error}") from error

    if not isinstance(checkpoint, dict) or not checkpoint.keys() & {VERSION_KEY, "state_dict"}:
        raise _NotWhole(
            f"{path} is a foreign file: torch saved it, but it is not a checkpoint of accel's or Lightning's. "
            "If it holds bare weights, use `model.load_state_dict(torch.load(path))`."
        )
    version = checkpoint.get(VERSION_KEY, FORMAT_VERSION)
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} was written by a newer accel: it has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade with `pip install -U accel-trainer`."
        )
    return checkpoint


def _check_container(path: Path) -> bool:
    """Refuses what is plainly truncated or foreign, and says whether the file has torch's zip format."""
    with open(path, "rb") as file:
        magic = file.read(4)
    if magic == _OLD_TORCH_MAGIC:
        return False
    if not _ZIP_MAGIC.startswith(magic):
        raise _NotWhole(f"{path} is a foreign file, not a checkpoint: torch did not save it.")
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        raise _NotWhole(
            f"{path} is truncated: it ends after {path.stat().st_size:,} bytes. Copy it again, or use an earlier one."
        ) from None
    if not any(name.endswith("/data.pkl") for name in names) or any(name.endswith("/constants.pkl") for name in names):
        raise _NotWhole(f"{path} is a foreign file, not a checkpoint: it is some other zip archive.")
    return True


def _torch_load(path: Path, weights_only: bool, is_zip: bool, mmap: bool) -> Any:
    refused: list[str] = []
    try:
        allowed: list[Any] = []
        if weights_only and is_zip:
            allowed, refused = harmless_globals(torch.serialization.get_unsafe_globals_in_checkpoint(path))
        with torch.serialization.safe_globals(allowed):
            return torch.load(path, map_location="cpu", weights_only=weights_only, mmap=mmap and is_zip)
    except (PermissionError, MemoryError):
        raise
    except Exception as error:  # Damaged bytes fail in many ways inside torch and pickle.
        if weights_only and isinstance(error, pickle.UnpicklingError) and (refused or allowed or not is_zip):
            raise CheckpointError(
                f"{path} holds pickled objects ({', '.join(refused) or 'of unknown kinds'}), and loading them could "
                "run code. If you trust the file, pass `weights_only=False`."
            ) from None
        if isinstance(error, ImportError | AttributeError) and not weights_only:
            raise CheckpointError(f"{path} needs code that cannot be imported here: {error}") from error
        raise _NotWhole(
            f"{path} is damaged or truncated ({type(error).__name__}). Copy it again, or use an earlier one."
        ) from error
