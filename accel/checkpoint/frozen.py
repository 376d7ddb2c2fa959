"""Checkpoints that leave out the frozen weights, and hold a checksum of each instead."""

import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from torch import nn

from accel.checkpoint.materialize import as_bytes, readers
from accel.checkpoint.weights import plain_parameters
from accel.errors import CheckpointError, MisconfigurationException, on_all_ranks

FROZEN_KEY = "accel_frozen_weights"
_AS_BUILT = "accel_checksums_as_built"


def note_as_built(module: nn.Module, checkpoint: Mapping[str, Any] | None) -> None:
    """Remember the weights that the program can build again. All ranks call this, before any are loaded."""
    if checkpoint is not None and FROZEN_KEY in checkpoint:
        vars(module)[_AS_BUILT] = checkpoint[FROZEN_KEY]
    elif _AS_BUILT not in vars(module):
        vars(module)[_AS_BUILT] = _checksums(module, plain_parameters(module))


def unchanged_frozen(module: nn.Module) -> dict[str, int]:
    """The checksums of the frozen weights, without those that have changed, such as a moving average."""
    frozen = _checksums(module, [name for name, each in plain_parameters(module).items() if not each.requires_grad])
    as_built = vars(module).get(_AS_BUILT, frozen)
    return {name: checksum for name, checksum in frozen.items() if as_built.get(name) == checksum}


def leave_out_frozen(checkpoint: dict[str, Any], module: nn.Module) -> None:
    frozen = {name: each for name, each in unchanged_frozen(module).items() if name in checkpoint["state_dict"]}
    for name in frozen:
        del checkpoint["state_dict"][name]
    checkpoint[FROZEN_KEY] = frozen


def check_frozen(module: nn.Module, checkpoint: Mapping[str, Any], path: object) -> None:
    """All ranks call this together, once the module has all its weights."""
    saved = checkpoint.get(FROZEN_KEY, {})
    live = _checksums(module, saved) if saved else {}
    if different := [name for name in saved if live.get(name) != saved[name]]:
        raise on_all_ranks(
            CheckpointError(
                f"{path} holds only the trainable weights, and {len(different)} of the frozen ones are not those that "
                f"it was saved with, such as {different[0]}. Build the model from the same pretrained weights, or the "
                "same seed, in the same precision."
            )
        )


def _checksums(module: nn.Module, names: Iterable[str]) -> dict[str, int]:
    """Of those parameters that have a value, or will be given one."""
    live, read, found = plain_parameters(module), readers(module), {}
    for name in names:
        if name in live and not nn.parameter.is_lazy(live[name]):
            with suppress(MisconfigurationException):
                found[name] = zlib.crc32(as_bytes(read[id(live[name])]()))
    return found
