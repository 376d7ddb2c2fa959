"""Collecting the state of each part of a run into a checkpoint."""

import os
from typing import TYPE_CHECKING, Any

import torch

from accel.callbacks import Callback, Checkpoint, WeightAveraging
from accel.checkpoint import hyperparameters
from accel.checkpoint.frozen import leave_out_frozen
from accel.checkpoint.layouts import LAYOUTS_KEY, layouts_in
from accel.checkpoint.trees import Keys
from accel.checkpoint.weights import is_sharded, plain_parameters, plain_state_dict
from accel.data.batches import leaves, map_tensors
from accel.distributed.cluster import array_task
from accel.engine.fusion import portable_state
from accel.engine.optimizer_state import parameter_names
from accel.notices import warn
from accel.trainer.calls import overrides
from accel.trainer.module import Module
from accel.trainer.rollback import Patch, Rollback
from accel.trainer.scored import SCORED_KEY

if TYPE_CHECKING:
    from accel.trainer.run_state import RunState

SCALER_KEY = "MixedPrecision"
_LIGHTNING_LAYOUT = "2.6.0"
"""The release whose main keys these are. Lightning's `load_from_checkpoint` needs one named."""
_MOST_BYTES_COPIED_IN_CASE = 2**28


def save(
    run: "RunState",
    path: str | os.PathLike[str],
    weights_only: bool,
    trainable_only: bool = False,
    storage_options: Any = None,
) -> None:
    """All ranks call this together."""
    run.hooks.finish_savers()
    run.wait_for_saves()
    run.save_logs()
    run.strategy.check_weights(run.module)
    checkpoint, loop = main_entries(run, weights_only), run.fit
    scored = _averaged_weights(run, checkpoint["state_dict"])
    scored |= loop.scored.replacements({**checkpoint["state_dict"], **scored}) if loop else {}
    point = loop.resuming.point if loop and not weights_only else None
    if loop and not weights_only:
        loop.resuming.note_saving()
    patch = point.rollback.patch(checkpoint) if point and point.rollback else []
    if point and point.lacks_weights:
        warn(
            "Hooks ran at the end of `fit`, and what they did to the weights would be done again after a resume from "
            "this file. With a ModelCheckpoint among the callbacks, accel keeps the weights from before them."
        )
    if not weights_only and not loop and run.progress.total_batches:
        warn("This Trainer is a copy, or has another module than it trained, so a resume from this file is not exact.")
    if not weights_only:
        checkpoint["accel"] = _loop_entries(run)
    if trainable_only:
        leave_out_frozen(checkpoint, run.module)
    _gather_shards(run, checkpoint)
    scored, patch = run.engine.ready_to_write([scored, patch])
    patch += _earlier_additions(run, point.rollback) if point and point.rollback else []
    live = dict(checkpoint["state_dict"])
    _call_hooks(run, checkpoint, weights_only)
    for name, tensor in scored.items():
        if name in checkpoint.get("state_dict", ()) and checkpoint["state_dict"][name] is live[name]:  # No hook's own.
            checkpoint["state_dict"][name] = tensor
            checkpoint.setdefault(SCORED_KEY, []).append(name)
            patch.insert(0, (("state_dict", name), live[name]))
    if patch and "accel" in checkpoint:
        checkpoint["accel"]["patch"] = patch
    run.strategy.save_checkpoint(checkpoint, path, *[storage_options] * (storage_options is not None))


def _averaged_weights(run: "RunState", state_dict: dict[str, Any]) -> dict[str, Any]:
    """What a file shows in place of the trained weights, which are put in `state_dict` if the module lacks them now."""
    for callback in run.trainer.callbacks:
        if isinstance(callback, WeightAveraging):
            averaged, trained = callback.weights_to_save()
            state_dict.update(trained)
            return averaged
    return {}


def main_entries(run: "RunState", weights_only: bool = False) -> dict[str, Any]:
    """The entries that Lightning's checkpoints have too. They refer to the live tensors."""
    trainer, module, datamodule = run.trainer, run.module, run.trainer.datamodule
    checkpoint = {
        "epoch": trainer.current_epoch,
        "global_step": trainer.global_step,
        "pytorch-lightning_version": _LIGHTNING_LAYOUT,
        "state_dict": plain_state_dict(module),
        **hyperparameters.to_checkpoint(module),
    }
    if datamodule is not None:
        checkpoint.update(hyperparameters.to_checkpoint(datamodule))
        if state := datamodule.state_dict():
            checkpoint[type(datamodule).__qualname__] = state
    if weights_only:
        return checkpoint
    parameters = plain_parameters(module)
    checkpoint["optimizer_states"] = [portable_state(optimizer) for optimizer in trainer.optimizers]
    checkpoint["optimizer_parameter_names"] = [parameter_names(each, parameters) for each in trainer.optimizers]
    checkpoint["lr_schedulers"] = [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs]
    states = {callback.state_key: callback.state_dict() for callback in trainer.callbacks}
    checkpoint["callbacks"] = {key: state for key, state in states.items() if state}
    if run.fit and run.engine.step.scaler:
        checkpoint[SCALER_KEY] = run.engine.step.scaler.state_dict()
    return checkpoint


def _loop_entries(run: "RunState") -> dict[str, Any]:
    loop, ranks, gradients = run.fit, [], None
    point = loop.resuming.point if loop else None
    if loop:
        own = dict(point.own if point else loop.resuming.state_dict())
        gradients = run.engine.ready_to_write(own.pop("sharded_gradients", None))
        own = map_tensors(own, torch.Tensor.cpu) if run.strategy.world_size > 1 else own
        ranks = run.strategy.communicator.gather_to_rank_zero("a checkpoint", own)
    return {
        "progress": (point and point.progress) or run.progress.state_dict(),
        "ranks": run.strategy.communicator.topology.one_per_replica(ranks),
        "sharded_gradients": gradients,
        **run.metrics.state_dict(),
        "loggers": [(type(logger).__name__, logger.resume_state()) for logger in run.trainer.loggers],
        **({} if (task := array_task()) is None else {"array_task": task}),
    }


def _gather_shards(run: "RunState", checkpoint: dict[str, Any]) -> None:
    for key in ("state_dict", "optimizer_states"):
        if key in checkpoint:
            checkpoint[key] = run.engine.ready_to_write(checkpoint[key])
    states = checkpoint.get("callbacks", {}) if run.strategy.sharded else {}
    for key, own in states.items():
        if any(map(is_sharded, leaves(own))):
            states[key] = run.engine.ready_to_write(own)
            checkpoint.setdefault(LAYOUTS_KEY, {})[key] = layouts_in(own, plain_parameters(run.module))


def _call_hooks(run: "RunState", checkpoint: dict[str, Any], weights_only: bool) -> None:
    for hook in () if weights_only else run.hooks.of_callbacks("on_save_checkpoint"):
        hook(checkpoint)
    for hook in run.hooks.of_module("on_save_checkpoint"):
        hook(checkpoint)


def rollback_of_callbacks(run: "RunState", callbacks: list[Callback]) -> Rollback:
    return Rollback(run.strategy, _callback_entries(callbacks))


def _callback_entries(callbacks: list[Callback]) -> dict[Keys, Any]:
    stateful = [each for each in callbacks if overrides(each, "state_dict", Callback)]
    return {("callbacks", each.state_key): each.state_dict() for each in stateful if not isinstance(each, Checkpoint)}


def rollback_of_hooks(run: "RunState", hook_names: list[str], always: bool = False) -> tuple[Rollback, bool]:
    """A copy of all that these hooks could change, and whether the weights were too large to be part of it."""
    entries, hooks = _callback_entries(run.trainer.callbacks), run.hooks.of_users(*hook_names)
    if not hooks:
        return Rollback(run.strategy, entries), False
    checkpoint = main_entries(run)
    kept = {"lr_schedulers", type(run.trainer.datamodule).__qualname__}
    # Without a checkpoint callback the run may never be saved, and a large model may not fit the host.
    too_large = sum(each.nbytes for each in run.module.parameters()) > _MOST_BYTES_COPIED_IN_CASE
    if lacks_weights := too_large and not always and not run.trainer.checkpoint_callbacks:
        states = enumerate(checkpoint["optimizer_states"])
        entries |= {("optimizer_states", index, "param_groups"): state.get("param_groups") for index, state in states}
    else:
        kept |= {"state_dict", "optimizer_states", "optimizer_parameter_names"}
    entries |= {(key,): value for key, value in checkpoint.items() if key in kept}
    # What an `on_save_checkpoint` adds comes from its owner's attributes.
    owners = [each for each in _saving_owners(run) if any(getattr(hook, "__self__", None) is each for hook in hooks)]
    return Rollback(run.strategy, entries, owners), lacks_weights


def _saving_owners(run: "RunState") -> list[Any]:
    callbacks = [each for each in run.trainer.callbacks if overrides(each, "on_save_checkpoint", Callback)]
    return [*callbacks, *[run.module] * overrides(run.module, "on_save_checkpoint", Module)]


def _earlier_additions(run: "RunState", rollback: Rollback) -> Patch:
    """What the `on_save_checkpoint` hooks would have added before the last hooks changed their owners' attributes."""
    with rollback.earlier_attributes() as changed:
        if not changed:
            return []
        scratch = main_entries(run)
        known = set(scratch)
        _gather_shards(run, scratch)
        _call_hooks(run, scratch, weights_only=False)
    return [((key,), value) for key, value in scratch.items() if key not in known]
