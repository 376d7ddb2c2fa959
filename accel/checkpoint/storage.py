"""The one way to files that may be local or at a URL: `any_path` gives a `Path`, or a `Remote` that acts like one."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from accel.checkpoint.atomic import remove_abandoned, replacing, temporary_name
from accel.checkpoint.credentials import without_url_passwords, without_url_secrets
from accel.checkpoint.remote import Remote, file_system_class
from accel.errors import MisconfigurationException, check_path

AnyPath = Path | Remote
Location = str | os.PathLike[str] | Remote
Options = Mapping[str, Any] | None

_LOCAL = re.compile(r"(file|local)://(localhost(?=/))?", re.IGNORECASE)
_FLATTENED = re.compile(r"(s3a?|gs|gcs|az|abfss?|hdfs|sftp|https?|memory):[/\\](?!/)")
_options: dict[str, Mapping[str, Any]] = {}
"""By URL. Paths travel as text, in checkpoints too, and credentials must not travel with them."""


def is_url(path: Any) -> bool:
    return isinstance(path, str | os.PathLike | Remote) and "://" in (text := _text(path)) and not _LOCAL.match(text)


def any_path(path: Location, storage_options: Options = None) -> AnyPath:
    """A URL gets the options that were last given for it or for a folder above it. This makes no request."""
    if not isinstance(storage_options, Mapping | None):
        raise MisconfigurationException(f"`storage_options` is a dict, not a {type(storage_options).__name__}.")
    if isinstance(path, Remote) and storage_options is None:
        return path
    text = _text(path)
    if not is_url(text):
        check_path(text)
        if _FLATTENED.match(text) or ("://" not in text and without_url_passwords(text) != text):
            raise MisconfigurationException(
                f"{without_url_secrets(re.sub(':/', '://', text, count=1))!r} has lost a slash, as a URL does in a "
                "`Path`. Pass it as a string."
            )
        return Path(text[local.end() :] if (local := _LOCAL.match(text)) else text).expanduser()
    url = _checked(text)
    if storage_options is not None:
        for inner in [known for known in _options if is_within(known, url)]:
            del _options[inner]
        _options[url] = dict(storage_options)
    above = [known for known in list(_options) if is_within(url, known)]
    return Remote(url, _options[max(above, key=len)] if above else {})


def absolute(path: Location) -> str:
    found = any_path(path)
    return os.path.abspath(found) if isinstance(found, Path) else found.url


def real(path: Location) -> str:
    """One spelling for each place, without links."""
    found = any_path(path)
    return os.path.realpath(found) if isinstance(found, Path) else found.url


def is_within(inner: str, outer: str) -> bool:
    """For two results of `real`."""
    return f"{inner}/".startswith(f"{outer}/") if is_url(inner) else Path(inner).is_relative_to(outer)


def lexists(path: AnyPath) -> bool:
    return os.path.lexists(path) if isinstance(path, Path) else path.exists()


def find(root: AnyPath, suffix: str) -> Iterator[AnyPath]:
    """The files and folders under `root` whose names end so. It enters no such folder, hidden one or link."""
    entries: list[AnyPath] = []
    with suppress(OSError if isinstance(root, Path) else FileNotFoundError):
        entries = list(root.iterdir())
    for entry in entries:
        if entry.name.endswith(suffix):
            yield from [entry] if entry.exists() else []
        elif not entry.name.startswith(".") and not entry.is_symlink() and entry.is_dir():
            yield from find(entry, suffix)


def read_range(path: AnyPath, start: int, length: int) -> bytes:
    if isinstance(path, Remote):
        return path.read_range(start, length)
    with open(path, "rb") as file:
        file.seek(start)
        return file.read(length)


@contextmanager
def local_copy(path: AnyPath) -> Iterator[Path]:
    """A local file as it is, or a download that lasts for the block."""
    if isinstance(path, Path):
        yield path
        return
    with scratch_folder() as folder:
        path.download(folder / path.name)
        yield folder / path.name


@contextmanager
def writing(path: AnyPath, *, durable: bool = True) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once the block ends well. Its folder is made if need be."""
    if isinstance(path, Path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, durable=durable) as file:
            yield file
        return
    # Through a local file, so that an upload can start again, and so that a failed block uploads nothing.
    with scratch_folder() as folder:
        with open(folder / path.name, "wb") as file:
            yield file
        path.upload(folder / path.name)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """For files on their way to or from a store. What a killed process leaves, a later one removes."""
    remove_abandoned(root := Path(tempfile.gettempdir()))
    (folder := root / temporary_name()).mkdir(0o700)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _text(path: Location) -> str:
    return path.url if isinstance(path, Remote) else os.fspath(path)


def _checked(text: str) -> str:
    if (public := without_url_secrets(text)) != text:
        raise MisconfigurationException(
            f"The URL for {public} has a password or a query in it, which would end up in logs and checkpoints. "
            "Pass credentials as `storage_options`."
        )
    check_path(text)
    protocol, _, rest = text.strip().partition("://")
    parts = [part for part in rest.split("/") if part not in ("", ".")]
    if "::" in protocol or "://" in rest or ".." in parts or not parts:
        raise MisconfigurationException(f"{text!r} is not a plain URL such as 's3://bucket/folder'.")
    url = f"{protocol.lower()}://{'/' * rest.startswith('/')}{'/'.join(parts)}"
    file_system_class(url)
    return url
