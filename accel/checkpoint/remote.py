"""A URL that behaves like a `Path`. Every request to a store is made here, through fsspec, and retried."""

import errno
import io
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple, TypeVar

from accel.checkpoint.atomic import temporary_name
from accel.checkpoint.credentials import redacted
from accel.errors import MisconfigurationException
from accel.notices import notice

T = TypeVar("T")

_RETRY_VARIABLE = "ACCEL_STORAGE_RETRY_SECONDS"
_LASTING = (PermissionError, IsADirectoryError, NotADirectoryError, FileExistsError, NotImplementedError)
_LASTING_CODES = (errno.EINVAL, errno.ENOSPC, errno.EROFS, errno.EFBIG, errno.EPERM)
_TIME_KEYS = ("LastModified", "last_modified", "mtime", "updated", "created")
_GLANCE_SECONDS = 10.0
_retries = ContextVar("retries", default=True)


class StorageError(OSError):
    """A store refused a request or could not be reached. It says nothing about the file."""


class Stat(NamedTuple):
    st_size: int
    st_mtime_ns: int
    etag: str | None


@dataclass(frozen=True, order=True)
class Remote:
    """It has no `__fspath__`, so that code for local files fails on it and makes no folder called `s3:`."""

    url: str
    options: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    listed: Mapping[str, Any] | None = field(default=None, compare=False, repr=False)
    """What the listing that gave this entry said of it, which saves a request."""

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str | os.PathLike[str]) -> "Remote":
        return Remote("/".join([self.url, *PurePosixPath(os.fspath(name).lstrip("/")).parts]), self.options)

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> "Remote":
        return Remote(self.url.rpartition("/")[0], self.options) if "/" in self.url.partition("://")[2] else self

    def with_name(self, name: str) -> "Remote":
        return self.parent / name

    def with_stem(self, stem: str) -> "Remote":
        return self.with_name(stem + self.suffix)

    def absolute(self) -> "Remote":
        return self

    # Looking. fsspec's own `exists`, `isdir` and `walk` answer "nothing there" when the store cannot be reached.

    def exists(self) -> bool:
        return self._kind() is not None

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def is_file(self) -> bool:
        return self._kind() not in (None, "directory")

    def is_symlink(self) -> bool:
        return False

    def stat(self) -> Stat:
        info = self._info()
        when = next((info[key] for key in _TIME_KEYS if info.get(key)), 0)
        when = datetime.fromisoformat(when.replace("Z", "+00:00")) if isinstance(when, str) else when
        seconds = when.timestamp() if isinstance(when, datetime) else when
        return Stat(info["size"], int(seconds * 1e9), info.get("ETag") or info.get("etag"))

    def iterdir(self) -> Iterator["Remote"]:
        def entries(fs: Any, path: str) -> list[Any]:  # A store may list a folder's marker as one of its entries.
            return [info for info in fs.ls(path, detail=True) if info["name"].strip("/") != path.strip("/")]

        for info in self._request(entries):
            yield Remote(f"{self.url}/{info['name'].rstrip('/').rpartition('/')[2]}", self.options, info)

    def glob(self, pattern: str) -> Iterator["Remote"]:
        first, _, rest = pattern.partition("/")
        with suppress(FileNotFoundError):
            for entry in self.iterdir():
                if fnmatchcase(entry.name, first) and (not rest or entry.is_dir()):
                    yield from entry.glob(rest) if rest else [entry]

    def missing_bucket(self) -> "Remote | None":
        """The bucket, if the store says at once that there is none. An outage or a refusal says nothing."""
        protocol, _, rest = self.url.partition("://")
        bucket, missing = Remote(f"{protocol}://{rest.partition('/')[0]}", self.options), threading.Event()

        def look() -> None:
            with retrying(False), suppress(StorageError):
                if bucket.exists():
                    return
                probe = temporary_name()  # Some stores show no root, and yet take files.
                try:
                    self._request(lambda fs, path: fs.pipe_file(f"{path.rstrip('/')}/{probe}", b""))
                except FileNotFoundError:
                    missing.set()
                else:
                    (self / probe).unlink(missing_ok=True)

        if file_system_class(self.url).async_impl:  # On other stores, the first write makes every folder.
            (thread := threading.Thread(target=look, name="accel: Looking for the bucket", daemon=True)).start()
            thread.join(_GLANCE_SECONDS)  # A client has retries and time-outs of its own.
        return bucket if missing.is_set() else None

    # Reading.

    def read_bytes(self) -> bytes:
        return self._request(lambda fs, path: fs.cat_file(path))

    def read_text(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return self.read_bytes().decode(encoding, errors)

    def read_range(self, start: int, length: int) -> bytes:
        return self._request(lambda fs, path: fs.cat_file(path, start=start, end=start + length)) if length else b""

    def open(self, mode: str = "rb") -> IO[bytes]:
        """For reading a part of a file. `download` is faster for all of it."""
        if mode != "rb":
            raise ValueError(f"A URL opens only with mode 'rb', not {mode!r}.")
        return io.BufferedReader(_Ranges(self), 2**18)

    def download(self, file: Path) -> None:
        self._request(lambda fs, path: fs.get_file(path, str(file)))

    # Writing.

    def mkdir(self, parents: bool = True, exist_ok: bool = True) -> None:
        """Does nothing: folders are made with their first file."""

    def upload(self, file: Path) -> None:
        """Replaces this file. An object store shows an upload only once it is complete; others get a rename."""
        size = file.stat().st_size

        def put(fs: Any, path: str) -> None:
            target = f"{path.rpartition('/')[0]}/{temporary_name()}" if _can_rename(fs) else path
            _make_parent(fs, path)
            try:
                fs.put_file(str(file), target)
                if (arrived := fs.info(target)["size"]) != size:
                    raise OSError(f"{arrived:,} of {size:,} bytes arrived")
                if target != path:
                    fs.mv(target, path)
                    if fs.exists(target):  # Some refuse to replace a file, and do not say so.
                        raise FileExistsError("the store does not rename one file over another")
            except Exception:
                if target != path:
                    with suppress(Exception):
                        fs.rm_file(target)
                raise

        self._request(put)

    def create(self, data: bytes) -> bool:
        """Writes a small file unless there is one. Of two callers at once, one gets True, if the store can tell."""

        def put(fs: Any, path: str) -> None:
            _make_parent(fs, path)
            fs.pipe_file(path, data, mode="create")

        try:
            self._request(put)
        except StorageError:
            if not self.exists():
                raise
        return self.read_bytes() == data

    def unlink(self, missing_ok: bool = False) -> None:
        with suppress(FileNotFoundError) if missing_ok else nullcontext():
            self._request(lambda fs, path: fs.rm_file(path))

    def rmdir(self) -> None:
        """On an object store a folder goes with its last file, and this request could delete a bucket."""
        with suppress(FileNotFoundError):
            self._request(lambda fs, path: fs.async_impl or fs.rmdir(path))

    def _info(self) -> Mapping[str, Any]:
        return self.listed or self._request(lambda fs, path: fs.info(path))

    def _kind(self) -> str | None:
        try:
            return self._info()["type"]
        except FileNotFoundError:
            return None

    def _request(self, work: Callable[[Any, str], T]) -> T:
        """Raises only `FileNotFoundError` and `StorageError`, with no credentials in them or chained to them."""
        from fsspec.core import url_to_fs

        # Other hosts write here too, so no listing may be remembered.
        fresh = {"use_listings_cache": False} if file_system_class(self.url).async_impl else {}
        patience, pause, first_failure = _retry_seconds() if _retries.get() else 0, 0.25, None
        while True:
            try:
                fs, path = url_to_fs(self.url, **{**self.options, **fresh})
                fs.invalidate_cache()
                return work(fs, path)
            except Exception as error:  # The stores' clients have no common class of errors.
                problem = redacted(f"{type(error).__name__}: {error}", self.options)
                # A server that has restarted may have forgotten an upload, which can start again.
                is_missing = isinstance(error, FileNotFoundError) and "NoSuchUpload" not in str(error.__cause__)
                may_pass = not is_missing and _may_pass(error)
            if is_missing:
                raise FileNotFoundError(f"{self} was not found ({problem})")
            if first_failure is None and may_pass and patience:
                notice(f"{self}: {problem}. Trying again for up to {patience:g} s.")
            first_failure = first_failure or time.monotonic()
            left = first_failure + patience - time.monotonic()
            if not may_pass or left <= 0:
                raise StorageError(f"the request for {self} failed ({problem})")
            time.sleep(min(pause, left))
            pause = min(2 * pause, 10)


def file_system_class(url: str) -> Any:
    import fsspec

    protocol = url.partition("://")[0]
    try:
        return fsspec.get_filesystem_class(protocol)
    except (ImportError, ValueError) as error:
        way_out = "Run `pip install s3fs`." if protocol in ("s3", "s3a") else "Check the URL."
        raise MisconfigurationException(f"fsspec cannot open {url}: {str(error).rstrip('.')}. {way_out}") from None


@contextmanager
def retrying(enabled: bool) -> Iterator[None]:
    token = _retries.set(enabled)
    try:
        yield
    finally:
        _retries.reset(token)


def _retry_seconds() -> float:
    text = os.environ.get(_RETRY_VARIABLE) or "60"
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise MisconfigurationException(f"{_RETRY_VARIABLE} is {text!r}; use a number of seconds, 0 or more.")


def _may_pass(error: Exception) -> bool:
    if isinstance(error, (*_LASTING, TypeError, ValueError, ImportError, AttributeError)):
        return False
    if "interpreter shutdown" in str(error):
        return False
    is_refused = getattr(error, "status", None) in (400, 401, 403) or getattr(error, "errno", None) in _LASTING_CODES
    return not is_refused and not any(word in type(error).__name__ for word in ("Credential", "Auth", "Validation"))


def _can_rename(fs: Any) -> bool:
    """fsspec's own `mv` copies. The clients of object stores are the asynchronous ones."""
    from fsspec import AbstractFileSystem

    return not fs.async_impl and type(fs).mv is not AbstractFileSystem.mv


def _make_parent(fs: Any, path: str) -> None:
    if not fs.async_impl and (parent := path.rpartition("/")[0]):  # s3fs would create a misspelt bucket.
        fs.makedirs(parent, exist_ok=True)


class _Ranges(io.RawIOBase):
    def __init__(self, file: Remote) -> None:
        self._file, self._size, self._position = file, file.stat().st_size, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._file.read_range(self._position, max(0, min(len(buffer), self._size - self._position)))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
