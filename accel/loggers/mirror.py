"""A store cannot append to a file, so a log that goes to one is written locally and uploaded as it grows."""

import shutil
import tempfile
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from accel.checkpoint import storage
from accel.checkpoint.remote import retrying
from accel.notices import warn

_UPLOAD_SECONDS = 30.0


class Mirror:
    """Where a logger writes the files of `folder`. For a local folder that is the folder itself."""

    def __init__(self, folder: str, fetch: str = "") -> None:
        """`fetch` is a pattern for the files that the logger goes on from."""
        self.folder, self._fetch = folder, fetch
        self._is_remote = storage.is_url(folder)
        self._local = None if self._is_remote else Path(folder).absolute()
        self._uploaded: dict[str, tuple[int, int]] = {}
        self._worker: ThreadPoolExecutor | None = None
        self._latest: Future[None] | None = None
        self._pushed_at = time.monotonic()
        self._problem, self._failures = "", 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Mirror, (self.folder, self._fetch), None if self._is_remote else {"_local": self._local}

    def open(self) -> Path:
        """The local folder."""
        if self._local is None:
            local = Path(tempfile.mkdtemp(prefix="accel-logs-"))
            for file in storage.any_path(self.folder).glob(self._fetch) if self._fetch else ():
                (local / file.name).write_bytes(file.read_bytes())
            self._local, self._uploaded = local, _stamps(local)
        return self._local

    @property
    def is_due(self) -> bool:
        return self._is_remote and time.monotonic() - self._pushed_at > _UPLOAD_SECONDS

    def push(self) -> None:
        """Starts to upload what has changed, and does not wait."""
        if not self._is_remote or self._local is None:
            return
        self._pushed_at = time.monotonic()
        self._worker = self._worker or ThreadPoolExecutor(1, "accel-logs")
        if self._latest is None or self._latest.running() or self._latest.done():
            try:
                self._latest = self._worker.submit(self._upload, self._local)
            except RuntimeError:  # Python is exiting.
                self.close()

    def close(self) -> None:
        if not self._is_remote or self._local is None:
            return
        failures = self._failures
        if self._worker is not None:
            self._worker.shutdown(cancel_futures=True)
        self._worker = self._latest = None
        # Waiting out the retries twice would outlast a scheduler's warning.
        with retrying(self._failures == failures):
            self._upload(self._local)
        if self._problem:
            warn(f"The log in {self.folder} lacks its end: {self._problem}. All of it is in {self._local}.")
        else:
            shutil.rmtree(self._local, ignore_errors=True)
            self._local = None

    def _upload(self, local: Path) -> None:
        try:
            folder, stamps = storage.any_path(self.folder), _stamps(local)
            for name in sorted(stamps, reverse=True):  # Rows that were set aside go before the file that loses them.
                if stamps[name] != self._uploaded.get(name):
                    with open(local / name, "rb") as source, storage.writing(folder / name) as copy:
                        shutil.copyfileobj(source, copy)
                    self._uploaded[name] = stamps[name]
            for name in self._uploaded.keys() - stamps.keys():
                (folder / name).unlink(missing_ok=True)
                del self._uploaded[name]
            self._problem = ""
        except OSError as error:
            if not self._problem and self._worker is not None:
                warn(f"Could not upload the log: {error}. Training goes on, and the log catches up when it can.")
            self._problem, self._failures = str(error), self._failures + 1


def _stamps(folder: Path) -> dict[str, tuple[int, int]]:
    files = (path for path in folder.rglob("[!.]*") if path.is_file())
    return {path.relative_to(folder).as_posix(): (path.stat().st_size, path.stat().st_mtime_ns) for path in files}
