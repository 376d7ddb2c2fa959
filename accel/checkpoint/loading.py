"""`load_from_checkpoint`, and reading a checkpoint of either shape."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from accel.checkpoint.files import read_checkpoint
from accel.checkpoint.weights import load_weights
from accel.hyperparameters import instantiate

if TYPE_CHECKING:
    from accel.trainer.datamodule import DataModule
    from accel.trainer.module import Module

M = TypeVar("M", bound="Module")
D = TypeVar("D", bound="DataModule")
Location = str | os.PathLike[str]


def read(path: Location, weights_only: bool | None) -> dict[str, Any]:
    return read_checkpoint(path, weights_only=weights_only is not False)


def with_shards(checkpoint: dict[str, Any], path: Location, live: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in what a sharded checkpoint keeps outside its `meta.ckpt`. `live` has the tensors to shard them like."""
    if not Path(path).expanduser().is_dir():
        return checkpoint
    from accel.checkpoint.sharded import load_shards

    return load_shards(checkpoint, Path(path).expanduser(), live)


def load_module(
    cls: type[M],
    path: Location,
    map_location: torch.device | str | None,
    strict: bool | None,
    weights_only: bool | None,
    overrides: dict[str, Any],
) -> M:
    if "hparams_file" in overrides:
        raise TypeError("load_from_checkpoint has no `hparams_file`. Pass the values as keyword arguments.")
    checkpoint = with_shards(read(path, weights_only), path, {})
    module = instantiate(cls, checkpoint.get("hyper_parameters", {}), checkpoint.get("hparams_name"), overrides)
    module.configure_model()
    module.on_load_checkpoint(checkpoint)
    load_weights(module, checkpoint["state_dict"], module.strict_loading if strict is None else strict, path)
    return module.to(map_location) if isinstance(map_location, (str, torch.device)) else module


def load_datamodule(cls: type[D], path: Location, weights_only: bool | None, overrides: dict[str, Any]) -> D:
    checkpoint = read(path, weights_only)
    overrides.pop("map_location", None)  # A DataModule holds nothing to place.
    saved = checkpoint.get("datamodule_hyper_parameters", {})
    datamodule = instantiate(cls, saved, checkpoint.get("datamodule_hparams_name"), overrides)
    if cls.__qualname__ in checkpoint:
        datamodule.load_state_dict(checkpoint[cls.__qualname__])
    return datamodule
