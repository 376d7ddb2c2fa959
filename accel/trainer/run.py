"""What every run does around its loop: setting up, restoring, and ending well or badly."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from accel.callbacks import Checkpoint
from accel.checkpoint import frozen, hyperparameters
from accel.checkpoint.credentials import recordable
from accel.checkpoint.materialize import filled_afterwards, materialize, note_values
from accel.checkpoint.values import has_secret
from accel.checkpoint.weights import plain_state_dict
from accel.engine.memory import explain_out_of_memory
from accel.loggers.base import plain
from accel.loggers.ending import finalize_all
from accel.notices import notice, warn
from accel.trainer import torchmetrics
from accel.trainer.calls import call_with_stage, overrides
from accel.trainer.evaluate import evaluate, predict
from accel.trainer.finding import apply_storage_options, check_inherited, locate
from accel.trainer.fit import FitLoop
from accel.trainer.hook_changes import undo_earlier_fits
from accel.trainer.job_folders import check_buckets, check_visible, prepare_folders
from accel.trainer.module import Module
from accel.trainer.optimizer_config import check_default_stepping, parse_optimizers
from accel.trainer.restoring import Saved, restore_model, restore_progress
from accel.trainer.rollback import apply_patch
from accel.trainer.run_state import RunState
from accel.trainer.scored import SCORED_KEY

Location = str | os.PathLike[str] | None


def run(state: RunState, ckpt_path: Location, weights_only: bool | None, keep_predictions: bool) -> Any:
    fitting, result = state.trainer.state.fn == "fit", None
    with _ending(state), ExitStack() as stack:
        _start_devices(state, stack)
        checkpoint = _open_checkpoint(state, ckpt_path, weights_only)
        state.engine.show_plan()
        call_setup_hooks(state)
        if fitting:
            prepare_folders(state.trainer)
        checkpoint = _place_module(state, checkpoint, stack)
        stack.callback(state.data.close)
        loop = _prepare_fit(state, Saved.of(checkpoint) if checkpoint else None, stack) if fitting else None
        del checkpoint  # It holds a second copy of the model.
        if loop:
            with torch.autograd.set_detect_anomaly(True) if state.detect_anomaly else nullcontext():
                loop.fit()
        else:
            result = _evaluate(state, keep_predictions)
        if state.outer_trainer is None:
            state.strategy.teardown(state.module)
        if loop:
            state.hooks.call("on_fit_end")
            loop.resuming.finish()
        call_everywhere(state, "teardown")
        state.wait_for_saves()
        state.writer.close()
        if finish_writing := getattr(state.strategy.checkpoint_io, "teardown", None):
            finish_writing()
    return result


def _start_devices(state: RunState, stack: ExitStack) -> None:
    state.engine.start()
    stack.callback(state.engine.accelerator.teardown)
    if state.migrate:
        from accel.migration import migrate

        stack.enter_context(migrate(to=state.engine.accelerator))


def _open_checkpoint(state: RunState, asked: Location, weights_only: bool | None) -> dict[str, Any] | None:
    trainer, communicator = state.trainer, state.strategy.communicator
    checkpoint = state.loaded_from = None
    apply_storage_options(trainer, asked)
    if asked is not None and (
        path := communicator.on_rank_zero("finding the checkpoint", partial(locate, trainer, asked))
    ):
        state.loaded_from = str(path)
        check_visible(state.strategy, path)
        checkpoint = state.strategy.load_checkpoint(path, weights_only)
        if asked == "last" and trainer.state.fn == "fit":
            check_inherited(trainer, str(path), checkpoint)
        notice(f"{'Resuming from' if trainer.state.fn == 'fit' else 'Loading'} {path}")
        if trainer.state.fn == "fit":
            restore_progress(state, checkpoint)
        elif state.fit:
            state.fit.resuming.forget_rollback()
    for logger in trainer.loggers:
        logger.agree_on_version(partial(communicator.broadcast, "agreeing on the log's folder"))
    return checkpoint


def call_everywhere(state: RunState, hook: str) -> None:
    trainer = state.trainer
    for each in filter(None, [getattr(trainer.datamodule, hook, None), *state.hooks.get(hook)]):
        call_with_stage(each, trainer.state.fn)


def call_setup_hooks(state: RunState) -> None:
    module, strategy = state.module, state.strategy
    for owner in (state.trainer.datamodule, module):
        if not overrides(owner, "prepare_data", Module):
            continue
        if owner is not None and (strategy.local_rank if owner.prepare_data_per_node else strategy.global_rank) == 0:
            owner.prepare_data()
    strategy.communicator.sum("prepare_data")
    for layer in module.modules():
        if isinstance(layer, Module):
            layer.device = strategy.root_device  # Where it is about to be, which is what `setup` wants to know.
    call_everywhere(state, "setup")
    # A module stays sharded after a run, and torch cannot shard it again.
    if overrides(module, "configure_model", Module) and not strategy.has_sharded(module):
        with state.engine.precision.init_context(), strategy.configuring(module):
            module.configure_model()
    module.trainer = state.trainer


def _place_module(state: RunState, checkpoint: dict[str, Any] | None, stack: ExitStack) -> dict[str, Any] | None:
    module, strategy, trainer = state.module, state.strategy, state.trainer
    compares_frozen = trainer.state.fn == "fit" and any(getattr(x, "trainable_only", False) for x in trainer.callbacks)
    note_values(module)
    state.engine.precision.convert_module(module)
    with filled_afterwards(module, strategy.root_device) if checkpoint and strategy.sharded else nullcontext():
        if strategy.sharded:  # First, so that each rank reads only its own shards.
            strategy.setup_module(module)
        if checkpoint is not None:
            if compares_frozen:  # With the weights that the program builds, which the checkpoint is about to replace.
                frozen.note_as_built(module, checkpoint)
            checkpoint = state.engine.with_shards(checkpoint, state.loaded_from, plain_state_dict(module))
            if trainer.state.fn == "fit":
                apply_patch(checkpoint, checkpoint.get("accel", {}).pop("patch", []))
            restore_model(state, checkpoint)
    if not strategy.sharded:
        materialize(module, strategy.root_device)
        strategy.setup_module(module)
    if checkpoint and state.fit and trainer.state.fn != "fit":  # The hooks still have that fit's optimizers.
        state.fit.scored.note_loaded(checkpoint.get(SCORED_KEY, []))
    frozen.check_frozen(module, checkpoint or {}, state.loaded_from)
    if compares_frozen:
        frozen.note_as_built(module, checkpoint)
    if state.outer_trainer is None:  # The outer run may be in the middle of an accumulation window.
        module.zero_grad()
    torchmetrics.connect(module, strategy, stack)
    state.synchronized_layers = state.engine.synchronize_batchnorm(module)
    for layer in state.synchronized_layers:
        stack.callback(vars(layer).pop, "forward", None)
    if state.profiler:
        state.profiler.setup(trainer, trainer.state.fn or "")
        stack.callback(state.profiler.teardown)
    return checkpoint


def _prepare_fit(state: RunState, saved: Saved | None, stack: ExitStack) -> FitLoop:
    module, trainer = state.module, state.trainer
    if saved:
        undo_earlier_fits(state)
    optimizers, configs = parse_optimizers(module.configure_optimizers(), module.automatic_optimization)
    if not optimizers:
        warn("configure_optimizers gave no optimizer, so `fit` changes no weights.")
    if module.automatic_optimization and not overrides(module, "lr_scheduler_step", Module):
        for config in configs:
            check_default_stepping(config)
    schedulers = [config.scheduler for config in configs]
    trainer.optimizers = [state.engine.fuse(optimizer, schedulers) for optimizer in optimizers]
    trainer.lr_scheduler_configs = configs
    state.fit = loop = FitLoop(state, saved)
    stack.callback(state.engine.step.local.close)
    stack.callback(loop.resuming.changes.remember)
    loop.resuming.changes.call_start_hook("on_fit_start")
    check_buckets(trainer)  # That hook may have made them.
    _log_hyperparameters(state)
    return loop


def _evaluate(state: RunState, keep_predictions: bool) -> Any:
    fn = state.trainer.state.stage = state.trainer.state.fn
    _log_hyperparameters(state)
    streams = state.data.streams({"validate": "val"}.get(fn or "", fn or ""))
    if not streams:
        return []
    if fn == "predict":
        predictions = predict(state, streams, keep_predictions)
        return None if not keep_predictions else predictions[0] if len(predictions) == 1 else predictions
    results = evaluate(state, "validation" if fn == "validate" else "test", streams)
    if fn == "validate":
        state.hooks.call_savers(state.hooks.only("on_validation_end", Checkpoint))
    return results


def _log_hyperparameters(state: RunState) -> None:
    trainer = state.trainer
    parts = [hyperparameters.to_log(owner) for owner in (trainer.datamodule, state.module) if owner is not None]
    values = {name: value for part in parts for name, value in (part or {}).items()}
    # A logger of the user's gets the objects themselves, but no secret.
    secret = [name for name, value in values.items() if has_secret(name, value, in_options=True)]
    values |= {name: plain(recordable(name, values[name])) for name in secret}
    for logger in trainer.loggers if trainer.is_global_zero and trainer.enable_autolog_hparams else ():
        if any(part is not None for part in parts):
            logger.log_hyperparams(dict(values))
        logger.log_graph(state.module)


@contextmanager
def _ending(state: RunState) -> Iterator[None]:
    trainer = state.trainer
    trainer.state.status = "running"
    try:
        yield
    except BaseException as error:
        trainer.state.status = "interrupted"
        explain_out_of_memory(error, state.strategy, trainer.precision, trainer.global_step)
        try:
            _report(state, error)
        finally:
            state.strategy.on_exception(error)
        raise
    else:
        trainer.state.status = "finished"
        _finalize_logs(state, None)
    finally:
        trainer.state.stage = None
        state.metrics.traced.clear()
        state.metrics.enter_hooks(None)
        if (outer := state.outer_trainer) is not None:
            state.module.trainer = outer
            outer.accelerator.move_module(state.module, outer.strategy.root_device)


def _report(state: RunState, error: BaseException) -> None:
    state.writer.close()
    try:
        if (datamodule := state.trainer.datamodule) is not None:
            datamodule.on_exception(error)
        for hook in state.hooks.of_callbacks("on_exception"):
            hook(error)
    finally:
        _finalize_logs(state, error)


def _finalize_logs(state: RunState, error: BaseException | None) -> None:
    finalize_all(state.trainer.loggers if state.strategy.is_global_zero else (), error)
