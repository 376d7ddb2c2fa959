"""`log_model`, for the loggers that keep checkpoints on a server."""

import os
from collections.abc import Callable
from typing import Any

from accel.errors import MisconfigurationException


class Uploads:
    """Uploads each checkpoint as it is saved ("all"), those still kept when a run ends (True), or none (False)."""

    def __init__(self, log_model: bool | str, upload: Callable[[str, bool], None]) -> None:
        if log_model not in (True, False, "all"):
            raise MisconfigurationException(f"`log_model` is {log_model!r}; use True, False or 'all'.")
        self._log_model = log_model
        self._upload = upload
        self._callbacks: list[Any] = []
        self._uploaded: dict[str, int] = {}

    def after_save(self, callback: Any) -> None:
        if self._log_model and callback not in self._callbacks:
            self._callbacks.append(callback)
        if self._log_model == "all" or (self._log_model and callback.save_top_k == -1):
            self.flush()

    def flush(self) -> None:
        for callback in self._callbacks:
            paths = {callback.last_model_path, callback.best_model_path, *callback.best_k_models}
            for written, path in sorted((os.stat(path).st_mtime_ns, path) for path in paths if os.path.exists(path)):
                if self._uploaded.get(path) != written:
                    self._upload(path, path == callback.best_model_path)
                    self._uploaded[path] = written
