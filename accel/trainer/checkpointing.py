"""What a Trainer puts into a checkpoint, and takes out of one."""

import os
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import torch

from accel import hyperparameters
from accel.callbacks import Callback, Checkpoint
from accel.checkpoint.weights import (
    gathered,
    load_weights,
    plain_parameters,
    plain_state_dict,
)
from accel.data.batches import map_tensors
from accel.engine.fusion import portable_state
from accel.engine.optimizer_state import parameter_names, restore_optimizer
from accel.errors import CheckpointError
from accel.notices import notice, warn
from accel.trainer import resume
from accel.trainer.calls import overrides
from accel.trainer.state import Progress

if TYPE_CHECKING:
    from accel.trainer.trainer import Trainer

_LIGHTNING_LAYOUT = "2.6.0"
"""The release whose main keys these are. Lightning's `load_from_checkpoint` needs one named."""
_SCALER_KEY = "MixedPrecision"


def save(trainer: "Trainer", path: str | os.PathLike[str], weights_only: bool) -> None:
    strategy, module = trainer.strategy, trainer.lightning_module
    trainer._save_logs()
    strategy.check_weights(module)
    checkpoint = _model_part(trainer)
    if not weights_only:
        checkpoint.update(_training_part(trainer))
    in_shards = getattr(strategy, "state_dict_type", "full") == "sharded"
    if strategy.sharded and not in_shards:
        for key in ("state_dict", "optimizer_states"):
            if key in checkpoint:
                checkpoint[key] = gathered(checkpoint[key], keep=strategy.is_global_zero)
    for hook in trainer._hooks.of_callbacks("on_save_checkpoint") if not weights_only else ():
        hook(checkpoint)
    module.on_save_checkpoint(checkpoint)
    strategy.save_checkpoint(checkpoint, path)


def _model_part(trainer: "Trainer") -> dict[str, Any]:
    checkpoint = {
        "epoch": trainer.current_epoch,
        "global_step": trainer.global_step,
        "pytorch-lightning_version": _LIGHTNING_LAYOUT,
        "state_dict": plain_state_dict(trainer.lightning_module),
    }
    for prefix, owner in (("", trainer.lightning_module), ("datamodule_", trainer.datamodule)):
        if owner is not None:
            checkpoint.update(hyperparameters.to_checkpoint(owner, prefix))
    if trainer.datamodule is not None and (state := trainer.datamodule.state_dict()):
        checkpoint[type(trainer.datamodule).__qualname__] = state
    return checkpoint


def _training_part(trainer: "Trainer") -> dict[str, Any]:
    loop = getattr(trainer, "_fit", None)
    own = dict(loop.frozen or resume.capture(loop)) if loop else {}
    progress = own.pop("progress", trainer._progress)
    callbacks = {callback.state_key: callback.state_dict() for callback in trainer.callbacks} | own.pop("callbacks", {})
    schedules = own.pop("lr_schedulers", None) or [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs]
    optimizers = [portable_state(optimizer) for optimizer in trainer.optimizers]
    groups = (group for state in optimizers for group in state.get("param_groups", ()))
    for group, rates in zip(groups, own.pop("rates", ()), strict=False):
        group.update(rates)
    if trainer.world_size > 1:
        own = map_tensors(own, torch.Tensor.cpu)
    ranks = trainer.strategy.communicator.gather("a checkpoint", own)
    part = {
        "optimizer_states": optimizers,
        "optimizer_parameter_names": [
            parameter_names(each, plain_parameters(trainer.lightning_module)) for each in trainer.optimizers
        ],
        "lr_schedulers": schedules,
        "callbacks": {key: state for key, state in callbacks.items() if state},
        "accel": {
            "progress": asdict(progress),
            "ranks": ranks if loop else [],
            "callback_metrics": dict(trainer.callback_metrics),
            "evaluation_steps": dict(trainer._evaluation_steps),
            "loggers": [(type(logger).__name__, logger.resume_state()) for logger in trainer.loggers],
        },
    }
    if loop and loop.optimization.scaler:
        part[_SCALER_KEY] = loop.optimization.scaler.scaler.state_dict()
    return part


def resume_logs(trainer: "Trainer", checkpoint: dict[str, Any]) -> None:
    saved = list(checkpoint.get("accel", {}).get("loggers", ()))
    for logger in trainer.loggers:
        match = next((index for index, (kind, _) in enumerate(saved) if kind == type(logger).__name__), None)
        logger.resume({} if match is None else saved.pop(match)[1], trainer._progress.rounds_stepped)


def restore_model(trainer: "Trainer", checkpoint: dict[str, Any]) -> None:
    module, datamodule = trainer.lightning_module, trainer.datamodule
    if datamodule is not None and type(datamodule).__qualname__ in checkpoint:
        datamodule.load_state_dict(checkpoint[type(datamodule).__qualname__])
    module.on_load_checkpoint(checkpoint)
    load_weights(module, checkpoint["state_dict"], module.strict_loading, trainer.ckpt_path)
    fitting = trainer.state.fn == "fit"
    for hook in trainer._hooks.of_callbacks("on_load_checkpoint"):
        hook(checkpoint)
    states = dict(checkpoint.get("callbacks", {}))
    for callback in trainer.callbacks:
        if isinstance(callback, Checkpoint) and not fitting:
            continue  # Testing an early checkpoint must not make it forget the later ones.
        if (state := states.pop(callback.state_key, None)) and overrides(callback, "load_state_dict", Callback):
            callback.load_state_dict(state)
    if states and fitting:
        warn(f"The checkpoint has state for callbacks that this Trainer lacks: {', '.join(map(str, states))}.")


def restore_progress(trainer: "Trainer", checkpoint: dict[str, Any]) -> None:
    if "optimizer_states" not in checkpoint:
        raise CheckpointError(
            f"{trainer.ckpt_path} holds only weights, so training cannot go on from it. Start a new run from them "
            "with load_from_checkpoint."
        )
    for prefix, owner in (("", trainer.lightning_module), ("datamodule_", trainer.datamodule)):
        if owner is not None:
            hyperparameters.warn_of_differences(owner, checkpoint, prefix, trainer.ckpt_path)
    own = checkpoint.get("accel")
    progress = Progress(**own["progress"]) if own else _lightning_progress(checkpoint)
    if progress.epoch_finished:
        progress.next_epoch()
    vars(trainer._progress).update(vars(progress))
    if own:
        trainer.callback_metrics.update(own["callback_metrics"])
        trainer._evaluation_steps.update(own["evaluation_steps"])
        if ranks := own["ranks"]:
            trainer._data.origin = ranks[trainer.global_rank % len(ranks)]["loader_origin"]


def _lightning_progress(checkpoint: dict[str, Any]) -> Progress:
    loop, step = checkpoint.get("loops", {}).get("fit_loop", {}), checkpoint.get("global_step", 0)
    epochs = loop.get("epoch_progress", {}).get("current", {})
    batches = loop.get("epoch_loop.batch_progress", {})
    epoch = epochs.get("processed", checkpoint.get("epoch", 0))
    if epochs.get("started", epoch) > epoch:
        if batches.get("is_last_batch"):
            epoch += 1
        else:
            notice(f"Lightning saved this in epoch {epoch} without its place in the data: that epoch restarts.")
    return Progress(epoch, step, step, batches.get("total", {}).get("processed", step))


def restore_optimizers(trainer: "Trainer", checkpoint: dict[str, Any]) -> None:
    states, schedules = checkpoint["optimizer_states"], checkpoint.get("lr_schedulers", [])
    found, wanted = (len(states), len(schedules)), (len(trainer.optimizers), len(trainer.lr_scheduler_configs))
    if found != wanted:
        raise CheckpointError(
            f"{trainer.ckpt_path} has {found[0]} optimizer(s) and {found[1]} scheduler(s), but the module has "
            f"{wanted[0]} and {wanted[1]}. To keep only the weights, start a new run with load_from_checkpoint."
        )
    names = checkpoint.get("optimizer_parameter_names") or [None] * len(states)
    for optimizer, state, own in zip(trainer.optimizers, states, names, strict=True):
        restore_optimizer(optimizer, state, own, plain_parameters(trainer.lightning_module), trainer.ckpt_path)
    for config, state in zip(trainer.lr_scheduler_configs, schedules, strict=True):
        config.scheduler.load_state_dict(state)
    if (scaler := trainer._fit.optimization.scaler) and checkpoint.get(_SCALER_KEY):
        scaler.scaler.load_state_dict(checkpoint[_SCALER_KEY])
