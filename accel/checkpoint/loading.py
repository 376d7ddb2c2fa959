"""`load_from_checkpoint`, and reading a checkpoint of either shape."""

import functools
import inspect
import os
from collections.abc import Callable, Mapping
from typing import IO, Any, TypeVar

import torch

from accel.checkpoint.credentials import OPTIONS_KEY
from accel.checkpoint.files import read_checkpoint
from accel.checkpoint.frozen import FROZEN_KEY, check_frozen
from accel.checkpoint.hyperparameters import entries_of, instantiate
from accel.checkpoint.materialize import materialize
from accel.checkpoint.storage import any_path, is_url
from accel.checkpoint.weights import load_weights
from accel.errors import CheckpointError

Location = str | os.PathLike[str]
F = TypeVar("F", bound=Callable[..., Any])


def in_either_order(shared: int, *theirs: str) -> Callable[[F], F]:
    """Lets a `load_from_checkpoint` take Lightning's positional arguments too, which differ after `shared` of them."""

    def decorate(method: Any) -> Any:
        parameters = inspect.signature(method).parameters.values()
        ours = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD][1 + shared :]

        @functools.wraps(method)
        def load_from_checkpoint(cls: type, /, *args: Any, **kwargs: Any) -> Any:
            from accel.compat.checkpoints import name_arguments

            named = name_arguments(args[shared:], ours, theirs) if args[shared:] else {}
            return method(cls, *args[:shared], **named, **kwargs)

        return load_from_checkpoint

    return decorate


def _read_to_build(
    cls: type, source: Any, weights_only: bool | None, hparams_file: Any, overrides: dict[str, Any]
) -> dict[str, Any]:
    """Takes `storage_options` out of `overrides`, unless the class has an argument of that name too."""
    from accel.compat.checkpoints import as_path

    if is_url(source):
        any_path(source, overrides.get(OPTIONS_KEY))
    with as_path(source) as path:
        checkpoint = read_checkpoint(path, weights_only=weights_only)
        checkpoint = with_shards(checkpoint, path, {}) if issubclass(cls, torch.nn.Module) else checkpoint
    keys = entries_of(cls, checkpoint)
    if hparams_file is not None:
        from accel.compat.hparams_file import read_hparams

        checkpoint[keys.hparams] = read_hparams(hparams_file)
        checkpoint.pop(keys.record, None)  # It would bring back values that the file replaces.
    constructors = (vars(base)["__init__"] for base in cls.__mro__ if inspect.isfunction(vars(base).get("__init__")))
    if OPTIONS_KEY in overrides and not any(OPTIONS_KEY in inspect.signature(x).parameters for x in constructors):
        saved = checkpoint.get(keys.hparams)
        if not isinstance(saved, Mapping) or OPTIONS_KEY not in saved:
            del overrides[OPTIONS_KEY]
    return checkpoint


def with_shards(checkpoint: dict[str, Any], path: Location, live: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in what a sharded checkpoint keeps outside its `meta.ckpt`. `live` has the tensors to shard them like."""
    if not any_path(path).is_dir():
        return checkpoint
    from accel.checkpoint.sharded import load_shards

    return load_shards(checkpoint, any_path(path), live)


def load_module(
    cls: type[Any],
    path: Location | IO[bytes],
    map_location: torch.device | str | None,
    strict: bool | None,
    weights_only: bool | None,
    hparams_file: Location | None,
    overrides: dict[str, Any],
) -> Any:
    checkpoint = _read_to_build(cls, path, weights_only, hparams_file, overrides)
    if "state_dict" not in checkpoint:
        raise CheckpointError(f"{path} has no `state_dict`, so a Trainer did not save it. Load it with `Engine.load`.")
    module = instantiate(cls, checkpoint, overrides)
    module.configure_model()
    module.on_load_checkpoint(checkpoint)
    strict = module.strict_loading is not False if strict is None else strict
    load_weights(module, checkpoint["state_dict"], strict, path, checkpoint.get(FROZEN_KEY, ()))
    materialize(module, torch.device("cpu"))
    check_frozen(module, checkpoint, path)
    return module.to(map_location) if isinstance(map_location, (str, torch.device)) else module


def load_datamodule(
    cls: type[Any],
    path: Location | IO[bytes],
    weights_only: bool | None,
    hparams_file: Location | None,
    overrides: dict[str, Any],
) -> Any:
    checkpoint = _read_to_build(cls, path, weights_only, hparams_file, overrides)
    overrides.pop("map_location", None)  # A DataModule holds nothing to place.
    datamodule = instantiate(cls, checkpoint, overrides)
    if cls.__qualname__ in checkpoint:
        datamodule.load_state_dict(checkpoint[cls.__qualname__])
    return datamodule
