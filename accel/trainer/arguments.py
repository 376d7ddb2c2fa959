"""Checks on what is passed to a Trainer, each with the way out."""

import inspect
import os
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch

from accel.callbacks import Callback, Checkpoint, ModelCheckpoint, ModelSummary, ProgressBar, RichProgressBar, Timer
from accel.callbacks.cadence import to_timedelta
from accel.errors import MisconfigurationException, did_you_mean, if_lightnings
from accel.loggers import CSVLogger, Logger
from accel.loggers.logger import DummyLogger
from accel.notices import warn
from accel.trainer.module import Module

if TYPE_CHECKING:
    from accel.trainer.trainer import Trainer

_LACKING_ARGUMENTS = {
    "model_registry": "Upload the file at trainer.checkpoint_callback.best_model_path yourself.",
    "gpus": "Use accelerator='gpu' and `devices`.",
    "tpu_cores": "Use accelerator='tpu' and `devices`.",
    "resume_from_checkpoint": "Pass ckpt_path to `fit`.",
}
_LACKING_HOOKS = {
    **{
        f"{own}_epoch_end": f"on_{hook}_epoch_end"
        for own, hook in (("training", "train"), ("validation",) * 2, ("test",) * 2)
    },
    **{f"{phase}_step_end": f"{phase}_step" for phase in ("training", "validation", "test")},
    "configure_sharded_model": "configure_model",
}


def refuse_unknown(arguments: dict[str, Any], known: Iterable[str]) -> None:
    for name, value in arguments.items():
        if name not in _LACKING_ARGUMENTS:
            raise TypeError(f"Trainer has no argument {name!r}.{did_you_mean(name, known)}")
        if value:  # Configs that Lightning saved list every argument, at its idle default.
            raise MisconfigurationException(f"accel's Trainer has no `{name}`. {_LACKING_ARGUMENTS[name]}")


def check_barebones(**features: Any) -> None:
    for name, value in features.items():
        if value:
            raise MisconfigurationException(f"barebones=True turns off what {name}={value!r} asks for. Drop one.")


def whole(name: str, value: Any, least: int, default: Any = None) -> Any:
    if value is None:
        return default
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise MisconfigurationException(f"{name} is a whole number from {least} up, not {value!r}.")
    return int(value)


def global_batch(value: Any, accumulate_grad_batches: int) -> int | None:
    samples = whole("global_batch_size", value, 1)
    if samples and accumulate_grad_batches != 1:
        raise MisconfigurationException(
            f"global_batch_size={samples} works out the accumulation, so it cannot go with "
            f"accumulate_grad_batches={accumulate_grad_batches}. Use accumulate_grad_batches=1 with it."
        )
    return samples


def batch_limit(name: str, value: Any) -> int | float:
    """An int is a number of batches, and a float a share of them."""
    if value is None:
        return 1.0
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not value >= 0 or (value > 1 and value % 1):
        raise MisconfigurationException(f"{name} is a number of batches, or a fraction from 0.0 to 1.0, not {value!r}.")
    return int(value) if value > 1 else value


def validation_interval(value: Any, every_n_epochs: int | None) -> int | float | timedelta:
    is_duration = isinstance(value, (Mapping, timedelta)) or (isinstance(value, str) and ":" in value)
    if is_duration and (duration := to_timedelta(value, "val_check_interval")) is not None:
        return duration
    interval = batch_limit("val_check_interval", value)
    if not interval:
        raise MisconfigurationException("val_check_interval must be above 0. To skip validation, limit_val_batches=0.")
    if every_n_epochs is None and isinstance(interval, float) and interval != 1:
        raise MisconfigurationException("With check_val_every_n_epoch=None, val_check_interval is a number of batches.")
    return interval


def set_determinism(deterministic: bool | str | None, benchmark: bool | None) -> None:
    if deterministic not in (None, True, False, "warn"):
        raise MisconfigurationException(f"deterministic is True, False or 'warn', not {deterministic!r}.")
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS is not repeatable without it.
        if benchmark:
            warn("benchmark=True lets cuDNN choose kernels by timing, so runs may differ despite `deterministic`.")
        benchmark = bool(benchmark)
    if deterministic is not None:
        torch.use_deterministic_algorithms(bool(deterministic), warn_only=deterministic == "warn")
    if benchmark is not None:
        torch.backends.cudnn.benchmark = benchmark


def listed(name: str, given: Any, kind: type) -> list[Any]:
    items = (
        [] if given is None else list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    )
    for item in items:
        if not isinstance(item, kind):
            raise MisconfigurationException(
                f"{name} takes instances of accel's {kind.__name__}, not {item!r}.{if_lightnings(item)}"
            )
    return items


def make_loggers(given: Any, root: str, is_trial: bool) -> list[Logger]:
    if given is None or given is True:
        return [DummyLogger() if is_trial else CSVLogger(root)]
    loggers = [] if given is False else listed("logger", given, Logger)
    return [DummyLogger()] if loggers and is_trial else loggers


def make_callbacks(given: Any, max_time: Any, **switches: bool | None) -> list[Callback]:
    """The user's callbacks, and a default one for each switch that is not off."""
    callbacks = listed("callbacks", given, Callback)
    kinds = {
        "enable_progress_bar": (ProgressBar, RichProgressBar),
        "enable_model_summary": (ModelSummary, ModelSummary),
        "enable_checkpointing": (Checkpoint, ModelCheckpoint),
    }
    for switch, (kind, default) in kinds.items():
        present = [callback for callback in callbacks if isinstance(callback, kind)]
        if switches[switch] is False and present and kind is not ModelSummary:
            raise MisconfigurationException(
                f"{switch}=False, but callbacks has a {type(present[0]).__name__}. Drop one."
            )
        if switches[switch] is not False and not present:
            callbacks.append(default())
    if max_time is not None:
        if any(isinstance(callback, Timer) for callback in callbacks):
            raise MisconfigurationException("max_time adds a Timer, and callbacks has one already. Drop one.")
        callbacks.append(Timer(duration=max_time, interval="step"))
    return in_order(callbacks)


def in_order(callbacks: list[Callback]) -> list[Callback]:
    """Checkpoints last, so that they save what the others have done."""
    keys = [callback.state_key for callback in callbacks if _is_overridden("state_dict", callback, Callback)]
    if repeated := {key for key in keys if keys.count(key) > 1}:
        raise MisconfigurationException(
            f"Two callbacks would save their state as {repeated.pop()!r}. Give each its own `state_key`."
        )
    return sorted(callbacks, key=lambda callback: isinstance(callback, Checkpoint))


def check_not_running(trainer: "Trainer", fn: str) -> None:
    if trainer.state.status == "running":
        raise MisconfigurationException(
            f"`{fn}` was called inside `{trainer.state.fn}` of the same Trainer, whose state it would overwrite. Call "
            f"it after that has returned, or use a second Trainer: `Trainer(logger=False).{fn}(...)`."
        )


def check_module(trainer: "Trainer", module: Module, fn: str) -> None:
    name = type(module).__name__
    needed = {"fit": ["training_step", "configure_optimizers"], "validate": ["validation_step"], "test": ["test_step"]}
    for method in needed.get(fn, []):
        if not _is_overridden(method, module, Module):
            raise MisconfigurationException(f"`{fn}` needs {name} to define `{method}`.")
    for hook, instead in _LACKING_HOOKS.items():
        if callable(getattr(module, hook, None)):
            raise MisconfigurationException(f"accel never calls {name}.{hook}. Move its work to `{instead}`.")
    if fn == "predict" and module.predict_step is None:
        raise MisconfigurationException(f"`predict` needs {name}.predict_step, which is None.")
    from accel.compat import overrides

    overrides.report(trainer)
    for phase in ("training", "validation", "test", "predict"):
        if getattr(module, f"{phase}_step") is None:
            continue
        for argument in {"dataloader_iter", "optimizer_idx"} & set(
            inspect.signature(getattr(module, f"{phase}_step")).parameters
        ):
            raise MisconfigurationException(
                f"accel passes no `{argument}` to {name}.{phase}_step. Take `batch`; for several optimizers or "
                "batches at once, set `automatic_optimization = False`."
            )
    if fn != "fit":
        return
    if trainer.run_state.data.has("val") and not _is_overridden("validation_step", module, Module):
        warn(f"`fit` got validation data, but {name} has no `validation_step`, so nothing is validated.")
    if module.automatic_optimization:
        return
    if trainer.gradient_clip_val or trainer.accumulate_grad_batches != 1:
        raise MisconfigurationException(
            "Manual optimization takes no gradient_clip_val or accumulate_grad_batches. Call self.clip_gradients and "
            "optimizer.step() in training_step when they are due."
        )


def _is_overridden(name: str, instance: object, base: type) -> bool:
    from lightning_utilities.core.overrides import is_overridden  # Its package would slow `import accel` down.

    return is_overridden(name, instance, base)
