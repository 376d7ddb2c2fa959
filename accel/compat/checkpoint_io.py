"""Saving and loading through a `CheckpointIO` plug-in, which is any object with Lightning's three methods."""

import inspect
import os
from typing import Any

from accel.checkpoint.files import NOTES_KEY, as_stored
from accel.checkpoint.portable import decode
from accel.compat.checkpoints import loads_weights_only


def save(plugin: Any, checkpoint: dict[str, Any], path: Any, storage_options: Any) -> None:
    plugin.save_checkpoint(as_stored(checkpoint), os.fspath(path), storage_options=storage_options)


def load(plugin: Any, path: Any, weights_only: bool | None) -> dict[str, Any]:
    # Plug-ins that were written before Lightning 2.6 lack the argument, and some have a default of their own.
    parameters = inspect.signature(plugin.load_checkpoint).parameters.values()
    takes_it = any(each.name == "weights_only" or each.kind is each.VAR_KEYWORD for each in parameters)
    options = {"weights_only": weights_only} if takes_it and weights_only is not None else {}
    checkpoint = plugin.load_checkpoint(os.fspath(path), **options)
    return decode(checkpoint, checkpoint.pop(NOTES_KEY, {}), loads_weights_only(weights_only))
