"""`load_from_checkpoint`, and reading a checkpoint of either shape."""

import os
from collections.abc import Mapping
from typing import Any

import torch

from accel.checkpoint.atomic import local_path
from accel.checkpoint.files import read_checkpoint
from accel.checkpoint.frozen import FROZEN_KEY, check_frozen
from accel.checkpoint.hyperparameters import instantiate
from accel.checkpoint.materialize import materialize
from accel.checkpoint.weights import load_weights
from accel.errors import CheckpointError

Location = str | os.PathLike[str]


def read(path: Location, weights_only: bool | None) -> dict[str, Any]:
    return read_checkpoint(path, weights_only=weights_only is not False)


def with_shards(checkpoint: dict[str, Any], path: Location, live: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in what a sharded checkpoint keeps outside its `meta.ckpt`. `live` has the tensors to shard them like."""
    if not local_path(path).is_dir():
        return checkpoint
    from accel.checkpoint.sharded import load_shards

    return load_shards(checkpoint, local_path(path), live)


def load_module(
    cls: type[Any],
    path: Location,
    map_location: torch.device | str | None,
    strict: bool | None,
    weights_only: bool | None,
    overrides: dict[str, Any],
) -> Any:
    if "hparams_file" in overrides:
        raise TypeError("load_from_checkpoint has no `hparams_file`. Pass the values as keyword arguments.")
    checkpoint = with_shards(read(path, weights_only), path, {})
    if "state_dict" not in checkpoint:
        raise CheckpointError(f"{path} has no `state_dict`, so a Trainer did not save it. Load it with `Engine.load`.")
    module = instantiate(cls, checkpoint, "", overrides)
    module.configure_model()
    module.on_load_checkpoint(checkpoint)
    strict = module.strict_loading if strict is None else strict
    load_weights(module, checkpoint["state_dict"], strict, path, checkpoint.get(FROZEN_KEY, ()))
    materialize(module, torch.device("cpu"))
    check_frozen(module, checkpoint, path)
    return module.to(map_location) if isinstance(map_location, (str, torch.device)) else module


def load_datamodule(cls: type[Any], path: Location, weights_only: bool | None, overrides: dict[str, Any]) -> Any:
    checkpoint = read(path, weights_only)
    overrides.pop("map_location", None)  # A DataModule holds nothing to place.
    datamodule = instantiate(cls, checkpoint, "datamodule_", overrides)
    if cls.__qualname__ in checkpoint:
        datamodule.load_state_dict(checkpoint[cls.__qualname__])
    return datamodule
