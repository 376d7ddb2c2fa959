"""Checkpoints that leave out the frozen weights, and hold a checksum of each instead."""

import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from accel.checkpoint.weights import plain_parameters, whole
from accel.errors import CheckpointError, on_all_ranks

FROZEN_KEY = "accel_frozen_weights"
_AS_BUILT = "accel_checksums_as_built"


def note_as_built(module: nn.Module, checkpoint: Mapping[str, Any] | None) -> None:
    """Remember the weights that the program can build again. All ranks call this together, before training."""
    if checkpoint is not None and FROZEN_KEY in checkpoint:
        vars(module)[_AS_BUILT] = checkpoint[FROZEN_KEY]
    elif _AS_BUILT not in vars(module):
        vars(module)[_AS_BUILT] = {name: _checksum(each) for name, each in plain_parameters(module).items()}


def unchanged_frozen(module: nn.Module) -> dict[str, int]:
    """The checksums of the frozen weights, without those that have changed, such as a moving average."""
    frozen = {name: _checksum(each) for name, each in plain_parameters(module).items() if not each.requires_grad}
    as_built = vars(module).get(_AS_BUILT, frozen)
    return {name: checksum for name, checksum in frozen.items() if as_built.get(name) == checksum}


def leave_out_frozen(checkpoint: dict[str, Any], module: nn.Module) -> None:
    frozen = {name: each for name, each in unchanged_frozen(module).items() if name in checkpoint["state_dict"]}
    for name in frozen:
        del checkpoint["state_dict"][name]
    checkpoint[FROZEN_KEY] = frozen


def check_frozen(module: nn.Module, checkpoint: Mapping[str, Any], path: object) -> None:
    """All ranks call this together, once the module has all its weights."""
    live = plain_parameters(module)
    saved = checkpoint.get(FROZEN_KEY, {})
    if different := [name for name in saved if name not in live or _checksum(live[name]) != saved[name]]:
        raise on_all_ranks(
            CheckpointError(
                f"{path} holds only the trainable weights, and {len(different)} of the frozen ones are not those that "
                f"it was saved with, such as {different[0]}. Build the model from the same pretrained weights, or the "
                "same seed, in the same precision."
            )
        )


def _checksum(tensor: Tensor) -> int:
    if isinstance(tensor, nn.UninitializedParameter):
        return 0
    data = whole(tensor.detach()).cpu().contiguous().reshape(-1)
    return zlib.crc32(data.view(torch.uint8).numpy().data)
