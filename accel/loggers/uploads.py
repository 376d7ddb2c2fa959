"""`log_model`, for the loggers that keep checkpoints on a server."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from accel.checkpoint import storage
from accel.checkpoint.atomic import temporary_beside
from accel.checkpoint.storage import AnyPath
from accel.checkpoint.times import age_of
from accel.errors import MisconfigurationException
from accel.loggers.sender import PATIENCE, Sender, summary
from accel.notices import notice

_MOST_HELD = 4


class Uploads:
    """Uploads each checkpoint as it is saved ("all"), those still kept when a run ends (True), or none (False).

    With a `sender`, it does so in the background.
    """

    def __init__(self, log_model: bool | str, upload: Callable[[str, bool], None], sender: Sender | None) -> None:
        if log_model not in (True, False, "all"):
            raise MisconfigurationException(f"`log_model` is {log_model!r}; use True, False or 'all'.")
        self._log_model = log_model
        self._upload = upload
        self._sender = sender
        self._callbacks: list[Any] = []
        self._queued: dict[str, int] = {}

    def after_save(self, callback: Any) -> None:
        if self._log_model and callback not in self._callbacks:
            self._callbacks.append(callback)
        if self._log_model == "all" or (self._log_model and callback.save_top_k == -1):
            self._queue_new()

    def finish(self, keep_waiting: Callable[[], bool]) -> None:
        """A large file can take any time, so only `keep_waiting` can tell a slow upload from an outage."""
        self._queue_new()
        if (sender := self._sender) is None:
            return
        while not sender.finish(0) and keep_waiting():
            failures = sender.failures
            if sender.finish(PATIENCE):
                return
            if sender.failures > failures and sender.error:
                break
        if not len(sender):
            return
        cause = f" ({summary(sender.error)})" if sender.error else ""
        notice(f"{len(sender)} of the run's checkpoints could not be uploaded{cause}.")

    def _queue_new(self) -> None:
        for callback in self._callbacks:
            names = filter(None, {callback.last_model_path, callback.best_model_path, *callback.best_k_models})
            try:
                paths = {name: path for name in names if (path := storage.any_path(name)).exists()}
                saves = sorted((age_of(path).written, name) for name, path in paths.items())
            except OSError as error:  # The next save, or the end of the run, looks again.
                notice(f"Could not look for checkpoints to upload: {error}")
                continue
            for written, name in saves:
                if self._queued.get(name) != written:
                    self._queue(paths[name], name == callback.best_model_path)
                    self._queued[name] = written

    def _queue(self, path: AnyPath, is_best: bool) -> None:
        if self._sender is None:
            self._send(path, None, is_best)
        else:  # Few are held, since an outage must not fill the disk.
            held = _held(path) if isinstance(path, Path) and len(self._sender) < _MOST_HELD else None
            self._sender.put(partial(self._send, path, held, is_best))

    def _send(self, path: AnyPath, held: Path | None, is_best: bool) -> None:
        if held and held.exists():
            with suppress(FileNotFoundError):  # After an hour, a save clears it away as abandoned.
                self._upload(str(held), is_best)
                shutil.rmtree(held.parent, ignore_errors=True)
                return
        if not path.exists():
            raise FileNotFoundError(f"{path} was deleted before its turn came")
        if isinstance(path, Path):
            self._upload(str(path), is_best)
            return
        with storage.scratch_folder() as folder:
            for file in path.iterdir() if path.is_dir() else [path]:
                target = folder / path.name / ("" if file is path else file.name)
                target.parent.mkdir(exist_ok=True)
                file.download(target)
            self._upload(str(folder / path.name), is_best)


def _held(path: Path) -> Path | None:
    """Hard links that keep a checkpoint's bytes when a later save replaces it. None where links are not to be had."""
    link = temporary_beside(path) / path.name
    with suppress(OSError):
        link.parent.mkdir()
        if path.is_dir():
            shutil.copytree(path, link, copy_function=os.link)
        else:
            os.link(path.resolve(), link)
        return link
    shutil.rmtree(link.parent, ignore_errors=True)
    return None
