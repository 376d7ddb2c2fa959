"""Saving and loading through a `CheckpointIO` plug-in, which is any object with Lightning's three methods."""

import inspect
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from accel.checkpoint.files import NOTES_KEY, as_stored, read_checkpoint, remove_checkpoint, write_checkpoint
from accel.checkpoint.portable import decode
from accel.compat.checkpoints import loads_weights_only
from accel.errors import MisconfigurationException

_METHODS = ("save_checkpoint", "load_checkpoint", "remove_checkpoint")


def plug_in(strategy: Any, plugins: Any) -> None:
    """Takes a Trainer's `plugins`."""
    listed = list(plugins) if isinstance(plugins, Sequence) and not isinstance(plugins, str) else [plugins]
    for plugin in listed:
        if not all(callable(getattr(plugin, name, None)) for name in _METHODS):
            raise MisconfigurationException(
                f"`plugins` takes only a CheckpointIO, not a {type(plugin).__name__}. Use `precision`, subclass a "
                "strategy or an accelerator, or launch with torchrun or srun."
            )
    if len(listed) > 1:
        raise MisconfigurationException(f"`plugins` has {len(listed)} CheckpointIO objects. Keep one.")
    if strategy.state_dict_type == "sharded":
        raise MisconfigurationException("A CheckpointIO writes one file. Drop it, or pass state_dict_type='full'.")
    if getattr(listed[0], "checkpoint_io", False) is None:  # A wrapper, such as AsyncCheckpointIO, with nothing in it.
        listed[0].checkpoint_io = _Files()
    strategy.checkpoint_io = listed[0]


class _Files:
    def save_checkpoint(self, checkpoint: dict[str, Any], path: str, storage_options: Any = None) -> None:
        if storage_options is not None:
            raise MisconfigurationException("`storage_options` need a CheckpointIO that reads them.")
        write_checkpoint(checkpoint, path)

    def load_checkpoint(self, path: str, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        return read_checkpoint(path, weights_only=weights_only)

    def remove_checkpoint(self, path: str) -> None:
        remove_checkpoint(path)


def save(plugin: Any, checkpoint: dict[str, Any], path: Any, storage_options: Any) -> None:
    plugin.save_checkpoint(as_stored(checkpoint), os.fspath(path), storage_options=storage_options)


def load(plugin: Any, path: Any, weights_only: bool | None) -> dict[str, Any]:
    # Plug-ins that were written before Lightning 2.6 lack the argument, and some have a default of their own.
    parameters = inspect.signature(plugin.load_checkpoint).parameters.values()
    takes_it = any(each.name == "weights_only" or each.kind is each.VAR_KEYWORD for each in parameters)
    options = {"weights_only": weights_only} if takes_it and weights_only is not None else {}
    checkpoint = plugin.load_checkpoint(os.fspath(path), **options)
    return decode(checkpoint, checkpoint.pop(NOTES_KEY, {}), loads_weights_only(weights_only))


def newest(roots: Iterable[str]) -> Path | None:
    """The last-written checkpoint. Only the plug-in knows the format, so nothing is passed over as damaged."""
    paths = [path for root in roots for path in Path(root).rglob("*.ckpt") if path.exists()]
    return max(paths, key=lambda path: path.stat().st_mtime_ns, default=None)
