"""What every run does around its loop: setting up, restoring, and ending well or badly."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from accel.callbacks import Checkpoint
from accel.checkpoint.loading import with_shards
from accel.checkpoint.weights import plain_state_dict
from accel.engine.fusion import fuse
from accel.engine.memory import explain_out_of_memory
from accel.engine.precision import Precision
from accel.hyperparameters import to_log
from accel.notices import Change, notice, warn
from accel.trainer import checkpointing as state
from accel.trainer import torchmetrics
from accel.trainer.evaluate import evaluate, predict
from accel.trainer.finding import checkpoint_folders, locate
from accel.trainer.fit import FitLoop
from accel.trainer.module import Module
from accel.trainer.optimizer_config import parse_optimizers

if TYPE_CHECKING:
    from accel.trainer.trainer import Trainer

Location = str | os.PathLike[str] | None


def run(trainer: "Trainer", ckpt_path: Location, weights_only: bool | None, keep_predictions: bool) -> Any:
    with _ending(trainer), ExitStack() as stack:
        _start_devices(trainer, stack)
        checkpoint = _open_checkpoint(trainer, ckpt_path, weights_only)
        _call_setup_hooks(trainer)
        checkpoint = _place_module(trainer, checkpoint, stack)
        stack.callback(trainer._data.close)
        result = None
        if trainer.state.fn == "fit":
            loop, saved = _prepare_fit(trainer, checkpoint), checkpoint and checkpoint.get("accel", {"ranks": []})
            del checkpoint  # It holds a second copy of the model.
            _fit(trainer, loop, saved)
        else:
            del checkpoint
            result = _evaluate(trainer, keep_predictions)
        trainer.strategy.teardown(trainer.lightning_module)
        if trainer.state.fn == "fit":
            trainer._hooks.call("on_fit_end")
        _call_everywhere(trainer, "teardown")
    return result


def _start_devices(trainer: "Trainer", stack: ExitStack) -> None:
    strategy, accelerator, plan = trainer.strategy, trainer.accelerator, trainer.plan
    strategy.setup_environment()
    stack.callback(accelerator.teardown)
    if not trainer._announced:
        trainer._announced = True
        notice(str(plan))
    if plan._tf32 and accelerator.enable_tf32(strategy.root_device):
        trainer._announce(Change("matmul", "float32", "TF32", "precision='auto', and this card has it"))
    trainer._precision = Precision(plan.precision, accelerator, strategy.root_device, trainer._announce)
    if trainer._migrate:
        from accel.migration import migrate

        stack.enter_context(migrate(to=accelerator))


def _open_checkpoint(trainer: "Trainer", asked: Location, weights_only: bool | None) -> dict[str, Any] | None:
    strategy = trainer.strategy
    checkpoint = trainer.ckpt_path = None
    path = (
        None
        if asked is None
        else strategy.communicator.on_rank_zero("finding the checkpoint", lambda: locate(trainer, asked))
    )
    if path is not None:
        trainer.ckpt_path = str(path)
        checkpoint = strategy.load_checkpoint(path, weights_only)
        notice(f"{'Resuming from' if trainer.state.fn == 'fit' else 'Loading'} {path}")
    if checkpoint and trainer.state.fn == "fit":
        state.restore_progress(trainer, checkpoint)
        state.resume_logs(trainer, checkpoint)
    for logger in trainer.loggers:
        logger.agree_on_version(lambda value: strategy.communicator.broadcast("agreeing on the log's folder", value))
    return checkpoint


def _call_everywhere(trainer: "Trainer", hook: str) -> None:
    if trainer.datamodule is not None:
        getattr(trainer.datamodule, hook)(trainer.state.fn)
    trainer._hooks.call(hook, trainer.state.fn)


def _call_setup_hooks(trainer: "Trainer") -> None:
    module, strategy = trainer.lightning_module, trainer.strategy
    for owner in (trainer.datamodule, module):
        if owner is not None and (strategy.local_rank if owner.prepare_data_per_node else strategy.global_rank) == 0:
            owner.prepare_data()
    strategy.communicator.sum("prepare_data")
    for layer in module.modules():
        if isinstance(layer, Module):
            layer._device = strategy.root_device  # Where it is about to be, which is what `setup` wants to know.
    _call_everywhere(trainer, "setup")
    with trainer._precision.init_context():
        module.configure_model()
    module.trainer = trainer


def _place_module(trainer: "Trainer", checkpoint: dict[str, Any] | None, stack: ExitStack) -> dict[str, Any] | None:
    module, strategy = trainer.lightning_module, trainer.strategy

    def restore() -> dict[str, Any] | None:
        if checkpoint is None:
            return None
        whole = with_shards(checkpoint, trainer.ckpt_path or "", plain_state_dict(module))
        state.restore_model(trainer, whole)
        return whole

    trainer._precision.convert_module(module)
    if strategy.sharded:  # Each rank then reads only its own shards.
        strategy.setup_module(module)
        restored = restore()
    else:
        restored = restore()
        strategy.setup_module(module)
    module.zero_grad()
    torchmetrics.connect(module, strategy, stack)
    trainer._synchronized_layers = []
    if trainer._sync_batchnorm and strategy.world_size > 1:
        from accel.strategies.batchnorm import synchronize_batchnorm

        trainer._synchronized_layers = synchronize_batchnorm(module, strategy)
        for layer in trainer._synchronized_layers:
            stack.callback(vars(layer).pop, "forward")
    if trainer._profiler:
        trainer._profiler.setup(trainer, trainer.state.fn or "")
        stack.callback(trainer._profiler.teardown)
    return restored


def _prepare_fit(trainer: "Trainer", checkpoint: dict[str, Any] | None) -> FitLoop:
    module = trainer.lightning_module
    optimizers, configs = parse_optimizers(module.configure_optimizers(), module.automatic_optimization)
    if not optimizers:
        warn("configure_optimizers gave no optimizer, so `fit` changes no weights.")
    for index, optimizer in enumerate(optimizers if trainer._fused_optimizers else ()):
        schedulers = [config.scheduler for config in configs]
        optimizers[index], change = fuse(optimizer, schedulers, trainer.accelerator, trainer.strategy.root_device)
        if change:
            trainer._announce(change)
    trainer.optimizers, trainer.lr_scheduler_configs = optimizers, configs
    trainer._fit = FitLoop(trainer)
    trainer._hooks.call("on_fit_start")
    _log_hyperparameters(trainer)
    if checkpoint:
        state.restore_optimizers(trainer, checkpoint)
    return trainer._fit


def _fit(trainer: "Trainer", loop: FitLoop, saved: dict[str, Any] | None) -> None:
    anomalies: AbstractContextManager[Any] = ExitStack()
    if trainer._detect_anomaly:
        anomalies = torch.autograd.set_detect_anomaly(True)
    with anomalies:
        loop.run(saved, lambda number: _save_and_exit(trainer, number))


def _save_and_exit(trainer: "Trainer", number: int) -> None:
    name = signal.Signals(number).name
    if trainer.fast_dev_run:
        notice(f"Stopped by {name}.")
    else:
        folders = checkpoint_folders(trainer) or [os.path.join(trainer.default_root_dir, "checkpoints")]
        path = Path(folders[0], "interrupted.ckpt")
        trainer.save_checkpoint(path)
        notice(f"Stopped by {name} after step {trainer.global_step}. Saved {path}; ckpt_path='last' goes on from it.")
    raise SystemExit(128 + number)


def _evaluate(trainer: "Trainer", keep_predictions: bool) -> Any:
    fn = trainer.state.stage = trainer.state.fn
    _log_hyperparameters(trainer)
    streams = trainer._data.streams({"validate": "val"}.get(fn or "", fn or ""))
    if not streams:
        return []
    if fn == "predict":
        predictions = predict(trainer, streams, keep_predictions)
        return None if not keep_predictions else predictions[0] if len(predictions) == 1 else predictions
    results = evaluate(trainer, "validation" if fn == "validate" else "test", streams)
    if fn == "validate":
        trainer._hooks.call_only("on_validation_end", Checkpoint)
    return results


def _log_hyperparameters(trainer: "Trainer") -> None:
    owners = [owner for owner in (trainer.datamodule, trainer.lightning_module) if owner and to_log(owner) is not None]
    values = {name: value for owner in owners for name, value in owner.hparams_initial.items()}
    for logger in trainer.loggers if trainer.is_global_zero and trainer.enable_autolog_hparams else ():
        if owners:
            logger.log_hyperparams(values)
        logger.log_graph(trainer.lightning_module)


@contextmanager
def _ending(trainer: "Trainer") -> Iterator[None]:
    trainer.state.status = "running"
    try:
        yield
    except BaseException as error:
        trainer.state.status = "interrupted"
        explain_out_of_memory(error, trainer)
        try:
            _report(trainer, error)
        finally:
            trainer.strategy.on_exception(error)
        raise
    else:
        trainer.state.status = "finished"
        _finalize_logs(trainer, "success")
    finally:
        trainer.state.stage = None
        trainer._metrics.enter_hooks(None)


def _report(trainer: "Trainer", error: BaseException) -> None:
    hooks: list[Callable[[BaseException], None]] = trainer._hooks.of_callbacks("on_exception")
    for hook in ([trainer.datamodule.on_exception] if trainer.datamodule else []) + hooks:
        hook(error)
    with suppress(OSError):  # A full disk may be the very error.
        _finalize_logs(trainer, "failed")


def _finalize_logs(trainer: "Trainer", status: str) -> None:
    for logger in trainer.loggers if trainer.is_global_zero else ():
        logger.finalize(status)
