"""Replacing a file so that a kill or a full disk at any moment leaves either the old one or the new one."""

import itertools
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar

from accel.checkpoint.credentials import without_url_secrets
from accel.errors import MisconfigurationException, check_path

P = TypeVar("P", bound=Any)

_ABANDONED_AFTER_SECONDS = 3600


def local_path(path: str | os.PathLike[str]) -> Path:
    """Refuses a URL, which would otherwise become a local folder called `s3:`."""
    check_path(path)
    if "://" in os.fspath(path):
        raise MisconfigurationException(
            f"{without_url_secrets(os.fspath(path))!r} is a URL, and only local paths work here. Name a local one."
        )
    return Path(path).expanduser()


def numbered(path: P) -> Iterator[P]:
    """`a.txt`, `a-2.txt` and so on, for a writer that must not replace what is there."""
    yield path
    for number in itertools.count(2):
        yield path.with_stem(f"{path.stem}-{number}")


def temporary_name() -> str:
    return f".accel-{os.urandom(6).hex()}.tmp"


def temporary_beside(path: Path) -> Path:
    return path.with_name(temporary_name())


@contextmanager
def replacing(path: Path, mode: str = "wb", *, durable: bool = True, **options: Any) -> Iterator[IO[Any]]:
    """A file that takes the place of `path` once the block ends well. `durable` also outlasts a power cut."""
    temporary = temporary_beside(path)
    try:
        with open(temporary, mode, **options) as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary, path)
    except BaseException:
        with suppress(OSError):
            temporary.unlink()
        raise
    if durable:
        _sync_folder(path.parent)


def remove_abandoned(folder: Path) -> None:
    """Deletes the files and folders that killed writers left. A recent one may be another process's work."""
    for leftover in folder.glob(".accel-*.tmp"):
        if not re.fullmatch(r"\.accel-[0-9a-f]{12}\.tmp", leftover.name):
            continue
        with suppress(OSError):
            is_folder = leftover.is_dir() and not leftover.is_symlink()
            entries = [leftover, *(leftover.iterdir() if is_folder else ())]
            if time.time() - max(entry.lstat().st_mtime for entry in entries) > _ABANDONED_AFTER_SECONDS:
                (shutil.rmtree if is_folder else os.unlink)(leftover)


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot sync a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
