"""Saving and loading through a `CheckpointIO` plug-in, which is any object with Lightning's three methods."""

import inspect
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from accel.checkpoint import background, storage, times
from accel.checkpoint.files import NOTES_KEY, as_stored, read_checkpoint, remove_checkpoint, write_checkpoint
from accel.checkpoint.portable import decode
from accel.compat.checkpoints import loads_weights_only
from accel.compat.class_paths import is_lightnings, why_needless
from accel.errors import MisconfigurationException
from accel.notices import notice

_METHODS = ("save_checkpoint", "load_checkpoint", "remove_checkpoint")


class AsyncCheckpointIO:
    """What a config gets for Lightning's class of this name."""

    def __init__(self, checkpoint_io: Any = None) -> None:
        self.checkpoint_io = checkpoint_io


def plug_in(strategy: Any, plugins: Any) -> bool:
    """Takes a Trainer's `plugins`, and says whether they ask for saves in the background."""
    listed = list(plugins) if isinstance(plugins, Sequence) and not isinstance(plugins, str) else [plugins]
    listed = [plugin for plugin in listed if not _is_needless_environment(type(plugin))]
    if not listed:
        return False
    kind = type(listed[0])
    # accel's own writer takes its place. Lightning's lets the old file be deleted before the new one is whole.
    if kind.__name__ == "AsyncCheckpointIO" and (kind is AsyncCheckpointIO or is_lightnings(kind.__module__)):
        inner = [each for each in (listed[0].checkpoint_io, *listed[1:]) if each is not None]
        if inner:
            plug_in(strategy, inner)
        return True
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
    if getattr(listed[0], "checkpoint_io", False) is None:  # A wrapper with nothing in it.
        listed[0].checkpoint_io = Files()
    strategy.checkpoint_io = listed[0]
    return False


def _is_needless_environment(kind: type) -> bool:
    if reason := kind.__name__.endswith("Environment") and why_needless(f"{kind.__module__}.{kind.__name__}"):
        notice(f"The plug-in {kind.__name__} is left out, because {reason}.")
    return bool(reason)


class Files:
    """accel's own files, as a plug-in."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str, storage_options: Any = None) -> None:
        write_checkpoint(checkpoint, storage.any_path(path, storage_options))

    def load_checkpoint(self, path: str, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        return read_checkpoint(path, weights_only=weights_only)

    def remove_checkpoint(self, path: str) -> None:
        remove_checkpoint(path)


def save(plugin: Any, checkpoint: dict[str, Any], path: Any, storage_options: Any) -> None:
    def write(contents: dict[str, Any]) -> None:
        plugin.save_checkpoint(contents, os.fspath(path), storage_options=storage_options)

    background.submit(write, as_stored(checkpoint))


def load(plugin: Any, path: Any, weights_only: bool | None) -> dict[str, Any]:
    # Plug-ins that were written before Lightning 2.6 lack the argument, and some have a default of their own.
    parameters = inspect.signature(plugin.load_checkpoint).parameters.values()
    takes_it = any(each.name == "weights_only" or each.kind is each.VAR_KEYWORD for each in parameters)
    options = {"weights_only": weights_only} if takes_it and weights_only is not None else {}
    checkpoint = plugin.load_checkpoint(os.fspath(path), **options)
    return decode(checkpoint, checkpoint.pop(NOTES_KEY, {}), loads_weights_only(weights_only))


def newest(roots: Iterable[str], wanted: Callable[[storage.AnyPath], bool]) -> storage.AnyPath | None:
    """The last-written checkpoint. Only the plug-in knows the format, so nothing is passed over as damaged."""
    paths = [path for root in roots for path in storage.find(storage.any_path(root), ".ckpt")]
    return max(filter(wanted, paths), key=times.age_of, default=None)
