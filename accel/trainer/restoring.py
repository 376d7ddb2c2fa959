"""Giving each part of a run its state from a checkpoint, in the order in which the parts come to exist."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from accel.callbacks import Callback, Checkpoint
from accel.checkpoint import hyperparameters
from accel.checkpoint.frozen import FROZEN_KEY
from accel.checkpoint.layouts import LAYOUTS_KEY, with_layouts
from accel.checkpoint.weights import load_weights, plain_parameters
from accel.engine.optimizer_state import restore_optimizer, restore_scheduler
from accel.errors import CheckpointError
from accel.notices import warn
from accel.trainer.calls import overrides
from accel.trainer.progress import progress_in_lightning
from accel.trainer.saving import SCALER_KEY

if TYPE_CHECKING:
    from accel.trainer.run_state import RunState


@dataclass
class Saved:
    """What the training loop still needs of a checkpoint once the model has been restored."""

    ranks: list[dict[str, Any]]
    """Each saved replica's own state. Empty for a checkpoint of Lightning's, or one from before training began."""
    optimization: dict[str, Any]
    sharded_gradients: list[Any] | None
    """The replicas' mean gradients, from a sharded run that was saved inside an accumulation window."""
    callbacks: dict[str, Any]

    @classmethod
    def of(cls, checkpoint: dict[str, Any]) -> "Saved":
        keys = ("optimizer_states", "optimizer_parameter_names", "lr_schedulers", SCALER_KEY)
        optimization = {key: checkpoint[key] for key in keys if key in checkpoint}
        loop = checkpoint.get("accel", {})
        return cls(loop.get("ranks", []), optimization, loop.get("sharded_gradients"), checkpoint.get("callbacks", {}))

    def own(self, replica: int) -> dict[str, Any]:
        return self.ranks[replica % len(self.ranks)] if self.ranks else {}


def restore_progress(run: "RunState", checkpoint: dict[str, Any]) -> None:
    """Before any hook of a resumed `fit`."""
    if "optimizer_states" not in checkpoint:
        raise CheckpointError(
            f"{run.loaded_from} holds only weights, so training cannot go on from it. Start a new run from them "
            "with load_from_checkpoint."
        )
    for owner in (run.module, run.trainer.datamodule):
        if owner is not None:
            hyperparameters.warn_of_differences(owner, checkpoint, run.loaded_from)
    saved = checkpoint.get("accel")
    run.progress.load_state_dict(saved["progress"] if saved else progress_in_lightning(checkpoint).state_dict())
    if saved:
        run.metrics.load_state_dict(saved)
    if own := Saved.of(checkpoint).own(run.strategy.communicator.topology.replica):
        run.data.load_origins(own)
    logs = list(saved["loggers"] if saved else ())
    for logger in run.trainer.loggers:
        match = next((index for index, (kind, _) in enumerate(logs) if kind == type(logger).__name__), None)
        logger.resume({} if match is None else logs.pop(match)[1], run.progress.rounds_stepped)


def restore_model(run: "RunState", checkpoint: dict[str, Any]) -> None:
    module, datamodule, fitting = run.module, run.trainer.datamodule, run.trainer.state.fn == "fit"
    if datamodule is not None and type(datamodule).__qualname__ in checkpoint:
        datamodule.load_state_dict(checkpoint[type(datamodule).__qualname__])
    before = dict(checkpoint["state_dict"])
    for hook in run.hooks.of_module("on_load_checkpoint"):
        hook(checkpoint)
    _follow_renaming(checkpoint, before)
    load_weights(
        module,
        checkpoint["state_dict"],
        module.strict_loading is not False,
        run.loaded_from,
        checkpoint.get(FROZEN_KEY, ()),
    )
    for hook in run.hooks.of_callbacks("on_load_checkpoint"):
        hook(checkpoint)
    states = dict(checkpoint.get("callbacks", {}))
    for key, layouts in checkpoint.get(LAYOUTS_KEY, {}).items():
        states[key] = with_layouts(states.get(key), layouts, plain_parameters(module))
    for callback in run.trainer.callbacks:
        if isinstance(callback, Checkpoint) and not fitting:
            continue  # Testing an early checkpoint must not make it forget the later ones.
        if (state := states.pop(callback.state_key, None)) and overrides(callback, "load_state_dict", Callback):
            callback.load_state_dict(state)
    if fitting and (unused := [str(key) for key, state in states.items() if state]):
        warn(f"The checkpoint has state for callbacks that this Trainer lacks: {', '.join(unused)}.")


def _follow_renaming(checkpoint: dict[str, Any], before: dict[str, Any]) -> None:
    """Where `on_load_checkpoint` has moved a weight to another key, its optimizer state goes with it."""
    after = checkpoint["state_dict"]
    keys = {id(tensor): name for name, tensor in after.items()}
    for groups in checkpoint.get("optimizer_parameter_names", ()):
        for names in groups:
            moved = (name in before and after.get(name) is not before[name] for name in names)
            names[:] = [keys.get(id(before[n]), n) if has else n for n, has in zip(names, moved, strict=True)]


def restore_optimizers(run: "RunState", saved: dict[str, Any]) -> None:
    trainer, states, schedules = run.trainer, saved["optimizer_states"], saved.get("lr_schedulers", [])
    found, wanted = (len(states), len(schedules)), (len(trainer.optimizers), len(trainer.lr_scheduler_configs))
    if found != wanted:
        raise CheckpointError(
            f"{run.loaded_from} has {found[0]} optimizer(s) and {found[1]} scheduler(s), but the module has "
            f"{wanted[0]} and {wanted[1]}. To keep only the weights, start a new run with load_from_checkpoint."
        )
    names, parameters = saved.get("optimizer_parameter_names") or [None] * len(states), plain_parameters(run.module)
    orders = {
        id(optimizer): restore_optimizer(optimizer, state, own_names, parameters, run.loaded_from)
        for optimizer, state, own_names in zip(trainer.optimizers, states, names, strict=True)
    }
    for config, state in zip(trainer.lr_scheduler_configs, schedules, strict=True):
        restore_scheduler(config.scheduler, state, orders.get(id(getattr(config.scheduler, "optimizer", None)), []))
    if (scaler := run.engine.step.scaler) and saved.get(SCALER_KEY):
        scaler.load_state_dict(saved[SCALER_KEY])
