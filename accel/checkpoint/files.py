"""Checkpoint files: writing them atomically, reading them safely, and finding the newest."""

import os
import pickle
import re
import shutil
import zipfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from accel.checkpoint import archive, background, folders, storage
from accel.checkpoint.atomic import remove_abandoned, temporary_beside
from accel.checkpoint.lightning import harmless_globals
from accel.checkpoint.portable import decode, encode
from accel.checkpoint.remote import StorageError
from accel.checkpoint.storage import AnyPath, Location, any_path
from accel.checkpoint.times import TIME_KEY, Age, age_of, copied_together, stamped
from accel.errors import CheckpointError, MissingCheckpointError
from accel.notices import notice, warn

FORMAT_VERSION = 2
VERSION_KEY = "accel_format_version"
NOTES_KEY = "accel_types"

_OWN_NAME = re.compile(r"(last|interrupted|meta|epoch=\d+.*|.*step=\d+.*)(-v\d+)?\.ckpt")
_ZIP_MAGIC = b"PK\x03\x04"
_OLD_TORCH_MAGIC = b"\x80\x02\x8a\x0a"
_WAY_OUT = "Copy it again, or use an earlier one."
_TRAINING_KEYS = {"state_dict", "optimizer_states"}


class ForeignError(CheckpointError):
    """The file is not a checkpoint."""


class DamagedError(CheckpointError):
    """The file is truncated, or its bytes have changed."""


class PickledError(CheckpointError):
    """The file is whole, but opens only with `weights_only=False`."""


def as_stored(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """What `torch.save` is given: plain values on the host. Under `replace_lightning`, objects stay as they are."""
    from accel.compat import checkpoints, switch

    convert = checkpoints.encode_keeping_objects if switch.is_on() else encode
    plain, notes = convert({**checkpoint, VERSION_KEY: FORMAT_VERSION})
    return {**plain, NOTES_KEY: notes} if notes else plain


def write_checkpoint(checkpoint: dict[str, Any], path: Location) -> None:
    """Writes all of `checkpoint` or nothing. A file that was at `path` stays whole until the new one is."""
    background.submit(partial(write_stored, path=any_path(path)), as_stored(checkpoint))


def write_stored(plain: dict[str, Any], path: AnyPath) -> None:
    """Writes what `as_stored` gave, at once."""
    plain = stamped(plain, path)
    try:
        if isinstance(path, Path):
            remove_abandoned(path.parent)
        elif path.is_dir():  # An object store would keep both, and readers would take the folder.
            raise IsADirectoryError("it is a folder")
        with storage.writing(path) as file, archive.computing_checksums():
            torch.save(plain, file, pickle_protocol=archive.PICKLE_PROTOCOL)
    except (OSError, RuntimeError) as error:
        # torch's zip writer hides a full disk behind an error of its own.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise CheckpointError(
            f"Could not write the checkpoint {path}: {cause}. Earlier checkpoints are untouched. "
            "Check that the folder is writable and has room, or choose another."
        ) from error


def read_checkpoint(
    path: Location, *, weights_only: bool | None = True, any_dict: bool = False, mmap: bool = False
) -> dict[str, Any]:
    """A checkpoint of accel's or Lightning's, or `any_dict`, on the CPU. Of a sharded folder, all but the shards."""
    from accel.compat.checkpoints import loads_weights_only

    weights_only = loads_weights_only(weights_only)
    try:
        checkpoint = _load(any_path(path), weights_only, mmap, any_dict)
    except StorageError as error:
        raise CheckpointError(f"Could not read the checkpoint {path}: {error}") from None
    checkpoint.pop(TIME_KEY, None)
    try:
        return decode(checkpoint, checkpoint.pop(NOTES_KEY, {}), weights_only)
    except Exception as error:  # The notes come from the file, and unpickling can raise anything.
        raise CheckpointError(f"Could not rebuild the values in {path}: {type(error).__name__}: {error}") from error


def newest_checkpoint(*roots: Location, wanted: Callable[[AnyPath], bool] | None = None) -> AnyPath | None:
    """The last-written checkpoint under `roots` that training can go on from. Says which newer ones it passes over.

    None means that training has not saved any. If it has, and all are damaged, this raises.
    """
    try:
        paths = {storage.absolute(path): path for root in roots for path in storage.find(any_path(root), ".ckpt")}
        return _newest(list(filter(wanted, paths.values())))
    except StorageError as error:  # Starting afresh, or from an older one, would lose the run's progress.
        raise CheckpointError(f"Could not look for the last checkpoint: {error}") from None


def _newest(paths: list[AnyPath]) -> AnyPath | None:
    ages = {path: age_of(path) for path in paths}
    damaged: list[DamagedError] = []
    newest, step = _newest_whole(ages, damaged)
    if newest is None and damaged:
        raise CheckpointError(
            f"Every checkpoint that training could go on from is damaged ({len(damaged)} found). The newest: "
            f"{damaged[0]} To start afresh, move them away or leave out `ckpt_path`."
        )
    if newest is not None and not (age := ages[newest]).is_recorded:
        copies = {path: own for path, own in ages.items() if own < age and copied_together(age, own)}
        other, other_step = _newest_whole(copies, damaged)
        if other_step > step:
            notice(f"Passing over {newest}: its time may be that of a copy, and {other} is at a later step.")
            return other
    return newest


def _newest_whole(ages: dict[AnyPath, Age], damaged: list[DamagedError]) -> tuple[AnyPath | None, int]:
    """With its step. Adds to `damaged` what it passes over that may have held training."""
    paths = sorted(ages, key=lambda path: (ages[path], str(path)), reverse=True)
    for _, same_time in groupby(paths, key=lambda path: ages[path].written):
        steps: dict[AnyPath, int] = {}
        for path in same_time:
            try:
                steps[path] = _resumable_step(path)
            except (ForeignError, DamagedError) as error:
                notice(f"Passing over a file: {error}")
                if isinstance(error, DamagedError) and _may_hold_training(path):
                    damaged.append(error)
        if steps:  # Clocks are coarse on some file systems, so the step settles a tie.
            return max(steps.items(), key=lambda entry: entry[1])
    return None, 0


def is_taken(path: Location) -> bool:
    """Whether a save under this name would replace anything but the remains of an unfinished one."""
    path = any_path(path)
    try:
        return storage.lexists(path) and not (path.is_dir() and folders.is_unfinished(path))
    except StorageError as error:
        raise CheckpointError(f"Could not write the checkpoint {path}: {error}") from None


def remove_checkpoint(path: Location) -> None:
    path = any_path(path)
    try:
        if path.is_dir() and not path.is_symlink():
            folders.remove_folder(path)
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


def link_or_copy(target: str, link: str) -> None:
    if link_checkpoint(target, link):
        return
    if os.path.isdir(target):
        folders.check_destination(Path(link))
        folders.move_into_place(shutil.copytree(target, temporary_beside(Path(link))), Path(link))
    else:
        with open(target, "rb") as source, storage.writing(Path(link)) as copy:
            shutil.copyfileobj(source, copy)


def _may_hold_training(path: AnyPath) -> bool:
    """For a file that does not load: False only if it is certain that the Trainer could not have resumed from it."""
    words = archive.pickled_words(folders.main_file(path))
    return words is None or words >= _TRAINING_KEYS


def _resumable_step(path: AnyPath) -> int:
    try:
        checkpoint = _load(path, weights_only=True, mmap=True)
    except (ForeignError, DamagedError):
        raise
    except CheckpointError as error:
        if isinstance(error, PickledError) and not _may_hold_training(path):
            raise ForeignError(f"{path} holds no Trainer's state.") from None
        return 0  # Whole, but newer or pickled. Reading it says so, which is better than quietly losing its progress.
    if not checkpoint.keys() >= _TRAINING_KEYS:
        raise ForeignError(f"{path} holds {'only weights' if 'state_dict' in checkpoint else 'no state of a Trainer'}.")
    if path.is_dir():
        try:
            folders.verify_shards(path, checkpoint.get(folders.CHECKSUMS_KEY))
        except StorageError:
            raise
        except (PermissionError, MemoryError):
            return 0  # Not known to be damaged. Reading it gives the error.
        except Exception as error:  # Damaged bytes fail in many ways inside zipfile and pickle.
            raise DamagedError(f"The shards in {path} are missing or damaged: {error}.") from error
    return checkpoint.get("global_step", 0)


def _load(path: AnyPath, weights_only: bool, mmap: bool = False, any_dict: bool = False) -> dict[str, Any]:
    path = folders.main_file(path)
    if path.is_dir():
        if folders.is_unfinished(path):
            raise ForeignError(f"{path} is not a checkpoint: its save did not finish. Use an earlier one.")
        if folders.has_shards(path) and not (path / "meta.pt").exists():  # Lightning's shards come with that file.
            raise DamagedError(f"{path} is damaged: it has shards, but no {folders.META}.")
        raise ForeignError(f"{path} is a folder and not a checkpoint. Name a .ckpt file in it.")
    try:
        with storage.local_copy(path) as file:  # A mapping outlasts its file, but not on Windows.
            is_zip = _check_container(file, path)
            checkpoint = _torch_load(file, path, weights_only, is_zip, mmap and (file is path or os.name == "posix"))
    except FileNotFoundError:
        raise MissingCheckpointError(f"The checkpoint {path} does not exist.") from None
    except PermissionError as error:
        raise CheckpointError(f"Could not read the checkpoint {path}: {error}") from error

    if not isinstance(checkpoint, dict) or not (any_dict or checkpoint.keys() & {VERSION_KEY, "state_dict"}):
        raise ForeignError(
            f"{path} is a foreign file: torch saved it, but it is not a checkpoint of accel's or Lightning's. "
            "If it holds bare weights, use `model.load_state_dict(torch.load(path))`."
        )
    version = checkpoint.get(VERSION_KEY, FORMAT_VERSION)
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} was written by a newer accel: it has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade accel: run `git pull` and `pip install .` in its clone."
        )
    return checkpoint


def _check_container(file: Path, path: AnyPath) -> bool:
    """Refuses what is truncated, damaged or foreign, and says whether the file has torch's zip format."""
    magic = storage.read_range(file, 0, 4)
    if magic == _OLD_TORCH_MAGIC:
        return False
    try:
        zipped = zipfile.ZipFile(file)
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        if not any(magic) and magic:  # After a power cut, a file can be all zeros.
            raise DamagedError(f"{path} is damaged: it begins with zeros. {_WAY_OUT}") from None
        if not _ZIP_MAGIC.startswith(magic):
            if _OWN_NAME.fullmatch(path.name) or _has_zip_members(file):
                raise DamagedError(f"{path} is damaged: it does not begin as torch's files do. {_WAY_OUT}") from None
            raise ForeignError(f"{path} is a foreign file, not a checkpoint: torch did not save it.") from None
        raise DamagedError(f"{path} is truncated: it ends after {file.stat().st_size:,} bytes. {_WAY_OUT}") from None
    with zipped:
        # A damaged list of members may have lost a name, so either of two that torch always writes will do.
        names = {name.partition("/")[2] for name in zipped.namelist()}
        if not names & {"data.pkl", "byteorder"} or "constants.pkl" in names:
            raise ForeignError(f"{path} is a foreign file, not a checkpoint: it is some other zip archive.")
        try:
            archive.verify(zipped)
        except Exception as error:  # Damaged headers fail in many ways inside zipfile.
            raise DamagedError(f"{path} is damaged ({error!s:.100}). {_WAY_OUT}") from error
    return True


def _has_zip_members(path: Path) -> bool:
    with open(path, "rb") as file:
        return any(b"/data/" in block and _ZIP_MAGIC in block for block in iter(lambda: file.read(2**20), b""))


def _torch_load(file: Path, path: AnyPath, weights_only: bool, is_zip: bool, mmap: bool) -> Any:
    source: Any = file
    allowed: list[Any] = []
    refused: list[str] = []
    try:
        if weights_only and is_zip:
            source = archive.safely_loadable(file)
            allowed, refused = harmless_globals(torch.serialization.get_unsafe_globals_in_checkpoint(source))
            if source is not file:
                source.seek(0)
        with torch.serialization.safe_globals(allowed):
            mapped = mmap and is_zip and source is file
            return torch.load(source, map_location="cpu", weights_only=weights_only, mmap=mapped)
    except (PermissionError, MemoryError):
        raise
    except Exception as error:  # Damaged bytes fail in many ways inside torch and pickle.
        is_intact = not is_zip or refused or allowed or archive.pickled_words(file) is not None
        if weights_only and isinstance(error, pickle.UnpicklingError) and is_intact:
            raise PickledError(
                f"{path} holds pickled objects ({', '.join(refused) or 'of unknown kinds'}), and loading them could "
                "run code. If you trust the file, pass `weights_only=False`."
            ) from None
        if isinstance(error, ImportError | AttributeError) and not weights_only:
            raise CheckpointError(f"{path} needs code that cannot be imported here: {error}") from error
        raise DamagedError(f"{path} is damaged or truncated ({type(error).__name__}). {_WAY_OUT}") from error
