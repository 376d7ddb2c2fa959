"""The time that each checkpoint records, which decides what `ckpt_path="last"` takes."""

import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from accel.checkpoint import archive, folders, storage
from accel.checkpoint.storage import AnyPath, Location
from accel.errors import MisconfigurationException

TIME_KEY = "accel_written_ns"
"""It is the first entry, so that the first bytes of a file tell its age."""

_latest: dict[str, int] = {}
"""For each folder of a resumed run, the time that its next checkpoint must be later than."""


class Age(NamedTuple):
    written: int
    """As the file records it. Copying changes a file's own time, so that is the last resort."""
    modified: int
    is_recorded: bool


def age_of(path: AnyPath) -> Age:
    file = folders.main_file(path)
    stat, head = file.stat(), b""
    with suppress(PermissionError):  # Reading it will say so.
        head = storage.read_range(file, 0, min(stat.st_size, 1024)) if file.is_file() else b""
    recorded = archive.first_number(head, TIME_KEY)
    return Age(recorded or stat.st_mtime_ns, stat.st_mtime_ns, bool(recorded))


def copied_together(undated: Age, other: Age) -> bool:
    """Whether a file that records no time came sooner after `other` than `other` came after its own save."""
    return other.is_recorded and undated.modified - other.modified < other.modified - other.written


def go_on_from(checkpoint: Location, roots: Iterable[Location]) -> None:
    """What is saved under `roots` from now on is newer than `checkpoint`, even if this host's clock is behind."""
    with suppress(OSError, MisconfigurationException):  # Whatever reads or writes there will say so.
        written = age_of(storage.any_path(checkpoint)).written
        for root in map(storage.real, roots):
            _latest[root] = max(written, _latest.get(root, 0))


def stamped(checkpoint: dict[str, Any], path: Location) -> dict[str, Any]:
    """`checkpoint` with the time of a save to `path`."""
    folder = storage.real(storage.any_path(path).parent)
    roots = [root for root in list(_latest) if storage.is_within(folder, root)]
    now = max([time.time_ns(), *(_latest[root] + 1 for root in roots)])
    _latest.update(dict.fromkeys(roots, now))
    return {TIME_KEY: now, **{key: value for key, value in checkpoint.items() if key != TIME_KEY}}
