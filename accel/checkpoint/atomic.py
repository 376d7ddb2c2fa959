"""Replacing a file so that a kill or a full disk at any moment leaves either the old one or the new one."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from accel.errors import MisconfigurationException

_ABANDONED_AFTER_SECONDS = 3600


def local_path(path: str | os.PathLike[str]) -> Path:
    """Refuses a URL, which would otherwise become a local folder called `s3:`."""
    if "://" in os.fspath(path):
        raise MisconfigurationException(
            f"{os.fspath(path)!r} is a URL, and accel reads and writes only local paths. Mount or copy the storage."
        )
    return Path(path).expanduser()


def temporary_beside(path: Path) -> Path:
    return path.with_name(f".accel-{os.urandom(6).hex()}.tmp")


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
    """Deletes what killed writers left. A recent file may be another process's work in progress."""
    for leftover in folder.glob(".accel-*.tmp"):
        with suppress(OSError):
            if time.time() - leftover.lstat().st_mtime > _ABANDONED_AFTER_SECONDS:
                leftover.unlink()


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot sync a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
