"""What the loggers that write to `save_dir/name/version_N` share: choosing that folder, and finding it again."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from accel.checkpoint.atomic import numbered
from accel.checkpoint.remote import Remote, StorageError
from accel.checkpoint.storage import AnyPath, Options, any_path, lexists, writing
from accel.checkpoint.values import without_addresses
from accel.errors import MisconfigurationException, check_path
from accel.loggers.base import Logger, agreed, flat, is_rank_zero, plain
from accel.notices import notice

# A version number says nothing about whose folder it is, once folders have been moved or deleted. This file does.
_ID_FILE = ".run_id"


class FolderLogger(Logger):
    def __init__(
        self,
        save_dir: str | os.PathLike[str],
        name: str | None,
        version: int | str | None,
        storage_options: Options = None,
    ) -> None:
        self._save_dir = str(any_path(save_dir, storage_options))
        self.storage_options = storage_options
        self._name = name or ""
        check_path(os.path.join(self._save_dir, self._name, str(version or "")))
        self._version = version
        self._version_is_given = version is not None
        self._run_id: str | None = None
        self._hparams: dict[str, Any] = {}
        self._hparams_file: str | None = None  # This logger wrote it, and may add to it.
        self._may_change_hparams = False  # Whether it wrote that file in the present run.

    @property
    def name(self) -> str:
        return self._name

    @property
    def version(self) -> int | str:
        if self._version is None:
            self._version = self._next_version()
        return self._version

    @property
    def save_dir(self) -> str:
        return self._save_dir

    @property
    def root_dir(self) -> str:
        return os.path.join(self._save_dir, self._name)

    @property
    def log_dir(self) -> str:
        return str(self._folder(self.version))

    def resume_state(self) -> dict[str, Any]:
        return {"version": self._version, "run_id": self._run_id}

    def _rejoin(self, state: dict[str, Any]) -> bool:
        """Takes the folder that `state` was saved from, if it is here. Says whether the log in it goes on."""
        if self._version_is_given:
            return True
        if state.get("run_id") and state["run_id"] == self._read_id(state["version"]):
            self._version, self._run_id = state["version"], state["run_id"]
            return True
        if state:
            notice(f"The log of the checkpoint's run is not in {self.root_dir}, so a new one starts.")
        return False

    def agree_on_version(self, broadcast: Callable[[Any], Any]) -> None:
        def claim() -> Any:
            self._claim()
            return self._version, self._run_id

        self._version, self._run_id = agreed(broadcast, claim)
        self._may_change_hparams = False

    def _claim(self) -> None:
        """Makes the folder. Of two runs that start together, each gets its own."""
        if self._run_id is not None and (isinstance(folder := self._folder(self.version), Remote) or folder.is_dir()):
            return
        try:
            while self._version is None:
                version = self._next_version()
                self._version = version if _make_new(self._folder(version)) else None
            self._folder(self._version).mkdir(parents=True, exist_ok=True)
            self._run_id = self._read_id(self._version)
            if not self._run_id:
                self._run_id = os.urandom(8).hex()
                with writing(self._folder(self._version) / _ID_FILE, durable=False) as file:
                    file.write(self._run_id.encode())
        except OSError as error:
            raise MisconfigurationException(
                f"Cannot write logs to {self.root_dir}: {error}. Choose another `default_root_dir` or `save_dir`."
            ) from error

    def _folder(self, version: int | str) -> AnyPath:
        return any_path(self.root_dir) / (version if isinstance(version, str) else f"version_{version}")

    def _next_version(self) -> int:
        names: list[str] = []
        with suppress(FileNotFoundError, NotADirectoryError):
            names = [entry.name for entry in any_path(self.root_dir).iterdir()]
        return max((int(match[1]) for name in names if (match := re.fullmatch(r"version_(\d+)", name))), default=-1) + 1

    def _read_id(self, version: int | str) -> str | None:
        try:
            return (self._folder(version) / _ID_FILE).read_text("utf-8", "replace")
        except StorageError:
            raise
        except OSError:
            return None

    def _write_hparams(self, params: Any) -> None:
        """Never changes what an earlier run recorded: other values go to `hparams-2.yaml`, and so on."""
        if not is_rank_zero():
            return
        self._claim()
        self._hparams.update(plain(params) or {})
        first, new = any_path(self.log_dir) / "hparams.yaml", _comparable(self._hparams)
        for path in numbered(first):
            if not lexists(path):
                if path != first:
                    notice(f"{first} holds other hyperparameters, so these are in {path.name}.")
                break
            old = _read_hparams(path)
            if old is not None and new <= old:
                return
            if str(path) == self._hparams_file and (self._may_change_hparams or (old is not None and old <= new)):
                break
        text = "{}\n"
        if self._hparams:  # Importing yaml takes as long as many small steps.
            import yaml

            text = yaml.safe_dump(self._hparams, allow_unicode=True, sort_keys=False)
        with writing(path, durable=False) as file:
            file.write(text.encode())
        self._may_change_hparams |= str(path) != self._hparams_file
        self._hparams_file = str(path)


def _make_new(folder: AnyPath) -> bool:
    """False if another run was first."""
    if isinstance(folder, Remote):
        return (folder / _ID_FILE).create(os.urandom(8).hex().encode())
    try:
        folder.mkdir(parents=True)
    except FileExistsError:
        if not lexists(folder):
            raise
        return False
    return True


def _comparable(hparams: dict[str, Any]) -> set[str]:
    """An object's address differs between runs, and NaN equals nothing. As text without addresses, both compare."""
    return {without_addresses(repr(entry)) for entry in flat(hparams).items()}


def _read_hparams(path: AnyPath) -> set[str] | None:
    import yaml

    try:
        saved = yaml.safe_load(path.read_bytes())
    except (OSError, ValueError, yaml.YAMLError):
        return None
    return _comparable(saved) if isinstance(saved, dict) else None


def one_folder(save_dir: Any, root_dir: Any) -> Any:
    """Fabric's loggers call the first argument `root_dir`."""
    if (save_dir is None) == (root_dir is None):
        raise TypeError("A logger needs one folder. Pass `save_dir`, or Fabric's `root_dir`.")
    return root_dir if save_dir is None else save_dir
