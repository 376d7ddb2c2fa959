"""W&B's helper processes in an outage: one that sends an offline run, and watching and leaving W&B's own."""

import os
import shlex
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from accel.notices import notice, warn

_PAUSE_SECONDS = 60.0
_BAD_USAGE = 2
_MOST_RETRIES = 3
# `--live` would wait for ever on the log of a run that was killed. That run's end of the pipe closes in any case.
_WANDB_WHILE_PARENT_LIVES = """
import os, runpy, threading
threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
runpy.run_module("wandb", run_name="__main__")
"""


class Sync:
    """W&B cannot take an open run online, but its command can follow an offline run's log and send that."""

    def __init__(self, folder: str, settings: Any) -> None:
        self._folder = os.path.abspath(folder)
        server = {"WANDB_BASE_URL": settings.base_url, "WANDB_API_KEY": settings.api_key}
        self._variables = {k: v for k, v in os.environ.items() if k not in ("WANDB_SERVICE", "WANDB_MODE")}
        self._variables |= {name: value for name, value in server.items() if value}
        self._has_ended = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="accel: Sending to W&B", daemon=True)
        self._thread.start()

    def finish(self, seconds: float) -> None:
        """Call it as the process ends, once the run is finished."""
        if not os.path.isdir(self._folder):
            return
        self._has_ended.set()
        self._thread.join(seconds)
        if self._is_sent():
            notice("W&B works again, and has the run.")
        else:
            notice(f"W&B still lacks the run's end. Run `wandb sync {shlex.quote(self._folder)}`.")

    def _follow(self) -> None:
        while not self._has_ended.is_set() and not self._is_sent():
            is_too_old = self._wandb("beta", "sync", "--live") == _BAD_USAGE
            self._has_ended.wait(None if is_too_old else _PAUSE_SECONDS)
        if not self._is_sent():
            self._wandb("sync")

    def _wandb(self, *words: str) -> int | None:
        command = [sys.executable, "-c", _WANDB_WHILE_PARENT_LIVES, *words, self._folder]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with suppress(OSError), subprocess.Popen(command, env=self._variables, start_new_session=True, **pipes) as sync:
            return sync.wait()
        return None

    def _is_sent(self) -> bool:
        return any(Path(self._folder).glob("*.synced"))


class Retries:
    """W&B's process retries in silence, and no public call tells of it. Its log does."""

    def __init__(self) -> None:
        self._log, self._position, self._in_a_row = "", 0, 0

    def warn_once(self, run: Any) -> None:
        if self._in_a_row > _MOST_RETRIES:
            return
        with suppress(AttributeError, TypeError, OSError):  # A disabled run has no log.
            self._log = self._log or os.fspath(run.settings.log_internal)
            with open(self._log, "rb") as file:
                file.seek(self._position)
                for line in iter(file.readline, b""):
                    is_sent = b'"filestream: request sent"' in line
                    self._in_a_row = 0 if is_sent else self._in_a_row + (b'"api: retrying' in line)
                self._position = file.tell()
        if self._in_a_row > _MOST_RETRIES:
            warn(f"W&B cannot be reached (see {self._log}). Training goes on, and W&B catches up when it can.")


def limit_exit(seconds: float, folder: str, is_wanted: Callable[[], bool]) -> None:
    """Python's exit waits for W&B's process, for a time that was fixed when the run opened. This cuts it short."""
    import psutil

    def watch() -> None:
        threading.main_thread().join()
        time.sleep(seconds)
        for child in psutil.Process().children() if is_wanted() else ():
            with suppress(psutil.Error):
                if child.name().startswith("wandb-core"):
                    notice(f"W&B still lacks the run's end. Run `wandb sync --include-online {shlex.quote(folder)}`.")
                    child.kill()

    threading.Thread(target=watch, name="accel: Leaving W&B", daemon=True).start()
