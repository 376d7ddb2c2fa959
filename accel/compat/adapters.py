"""The few of Lightning's remaining classes that reach into its loops, made to work with accel's."""

import functools
import inspect
from collections.abc import Callable
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import accel
from accel.checkpoint.hyperparameters import HyperparametersMixin
from accel.checkpoint.portable import loaded_subclasses
from accel.errors import MisconfigurationException
from accel.hyperparameters import AttributeDict


def adapt(api: str) -> None:
    """`api` is one of Lightning's, such as "lightning.pytorch", with accel's classes in it."""
    import_module(f"{api}.strategies").ParallelStrategy.register(accel.strategies.DDPStrategy)
    if api.endswith("fabric"):
        return
    callbacks = import_module(f"{api}.callbacks")
    _adapt_weight_averaging(callbacks.StochasticWeightAveraging)
    _adapt_finder(callbacks.BatchSizeFinder, "scale_batch_size", "optimal_batch_size")
    _adapt_finder(callbacks.LearningRateFinder, "lr_find", "optimal_lr")
    _adapt_summary(import_module(f"{api}.utilities.model_summary").ModelSummary)
    if given := getattr(import_module(f"{api}.core.mixins.hparams_mixin"), "_given_hyperparameters", None):
        _save_configs_of_cli(given)


def _around(cls: type, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces a method with a function that takes that method first."""

    def replace(outer: Callable[..., Any]) -> None:
        inner = getattr(cls, name)

        @functools.wraps(inner)
        def method(*args: Any, **kwargs: Any) -> Any:
            return outer(inner, *args, **kwargs)

        setattr(cls, name, method)

    return replace


class _WithoutLoop:
    """A Trainer whose loop and accumulation can be changed to no effect."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.fit_loop = SimpleNamespace(max_batches=0, max_epochs=trainer.max_epochs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trainer, name)


def _adapt_weight_averaging(cls: Any) -> None:
    """For batch norm it adds an epoch in which it switches backward off. Here that epoch's gradients are dropped."""
    if cls.__module__.startswith("accel."):
        return

    def without_loop(hook: Any, callback: Any, trainer: Any, *args: Any) -> None:
        hook(callback, view := _WithoutLoop(trainer), *args)
        trainer.max_epochs = view.fit_loop.max_epochs

    def on_before_optimizer_step(callback: Any, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if callback._max_epochs != -1 and trainer.current_epoch == callback.swa_end + 1:
            pl_module.zero_grad(set_to_none=True)

    @_around(cls, "setup")
    def setup(hook: Any, callback: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if trainer.strategy.sharded:
            raise MisconfigurationException("StochasticWeightAveraging cannot be sharded. Use WeightAveraging.")
        hook(callback, trainer, *args, **kwargs)

    start_epoch = cls.on_train_epoch_start

    @_around(cls, "on_fit_start")
    def on_fit_start(hook: Any, callback: Any, trainer: Any, pl_module: Any) -> None:
        hook(callback, trainer, pl_module)
        if callback._scheduler_state is not None:
            # A resumed run needs the scheduler before the optimizers load. That epoch's update is not repeated.
            view: Any = _WithoutLoop(trainer)
            view.current_epoch, callback._initialized = callback.swa_start, False
            latest, callback._latest_update_epoch = callback._latest_update_epoch, callback.swa_start
            start_epoch(callback, view, pl_module)
            callback._latest_update_epoch = latest

    for name in ("on_train_epoch_start", "on_train_epoch_end", "on_train_end"):
        _around(cls, name)(without_loop)
    cls.on_before_optimizer_step = on_before_optimizer_step


def _adapt_finder(cls: Any, method: str, result: str) -> None:
    """It would run a fit inside a fit. accel's Tuner does its search just before the fit."""
    if cls.__module__.startswith("accel."):
        return
    cls.setup, cls.on_fit_start = accel.Callback.setup, accel.Callback.on_fit_start

    @_around(cls, method)
    def refuse(*args: Any, **kwargs: Any) -> None:
        raise MisconfigurationException(
            f"On accel, a {cls.__name__} searches only at the start of `fit`. At other points, end the run and call "
            f"`Tuner(trainer).{method}(model)`."
        )

    @_around(accel.Trainer, "fit")
    def search_and_fit(fit: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        finders = [each for each in trainer.callbacks if isinstance(each, cls)]
        for finder in [each for each in finders if type(each).on_fit_start is cls.on_fit_start]:
            given = inspect.signature(fit).bind(trainer, *args, **kwargs).arguments
            search = getattr(accel.tuner.Tuner(trainer), method)
            own = {**vars(finder), "_num_training": vars(finder).get("_num_training_steps")}
            options = {name: own.get(f"_{name}", given.get(name)) for name in inspect.signature(search).parameters}
            options = {name: value for name, value in options.items() if name in given or f"_{name}" in own}
            setattr(finder, result, search(**options))
        fit(trainer, *args, **kwargs)


def _adapt_summary(cls: Any) -> None:
    @_around(cls, "_forward_example_input")
    def forward_example(forward: Any, summary: Any) -> None:
        model = summary._model
        trainer, model._trainer = model._trainer, None  # With a Trainer, it would ask for a precision plug-in.
        model._on_before_batch_transfer = lambda batch: model.on_before_batch_transfer(batch, 0)
        model._apply_batch_transfer_handler = lambda batch: model.on_after_batch_transfer(
            model.transfer_batch_to_device(batch, model.device, 0), 0
        )
        try:
            forward(summary)
        finally:
            model._trainer = trainer
            del model._on_before_batch_transfer, model._apply_batch_transfer_handler


def _save_configs_of_cli(given: Any) -> None:
    """LightningCLI has a module save each object's config in its place, and parses these when it loads a checkpoint."""

    @_around(HyperparametersMixin, "save_hyperparameters")
    def save(inner: Any, owner: Any, *names: Any, frame: Any = None, **options: Any) -> None:
        inner(owner, *names, frame=frame or inspect.stack(0)[2].frame, **options)
        configs = given.get()
        if configs is None or not all(isinstance(name, str) for name in names):
            return
        objects = [name for name, value in owner.hparams.items() if type(value) not in (bool, int, float, str)]
        wanted = objects if names else [*objects, "_class_path", "_instantiator"]
        owner.hparams.update({name: configs[name] for name in wanted if name in configs})
        owner._hparams_initial = AttributeDict(owner.hparams)


def build_as_cli(cls: type, hparams: dict[str, Any]) -> Any:
    """Builds the module that LightningCLI saved. A file may name no code but Lightning's own function for that."""
    module, _, function = str(hparams.pop("_instantiator")).rpartition(".")
    known = {f"{each.__module__}.{each.__qualname__}" for each in (cls, *loaded_subclasses(cls))}
    if module not in ("lightning.pytorch.cli", "pytorch_lightning.cli") or function != "instantiate_module":
        raise MisconfigurationException(f"The checkpoint asks to run {module}.{function}, which is not LightningCLI's.")
    if "_class_path" in hparams and hparams["_class_path"] not in known:
        raise MisconfigurationException(
            f"The checkpoint holds a {hparams['_class_path']}, which is no imported subclass of {cls.__name__}. "
            "Import it, and load the checkpoint with that class."
        )
    parameters = inspect.signature(cls).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        hparams = {name: value for name, value in hparams.items() if name in parameters}
    return import_module(module).instantiate_module(cls, hparams)


def trust_in_darts(serialization: Any) -> None:
    """Darts loads a saved model's callbacks if Lightning defines them. Those that stand in for them count too."""
    offered = vars(import_module("pytorch_lightning.callbacks")).values()
    serialization.add_safe_globals(
        [each for each in offered if isinstance(each, type) and each.__module__.startswith("accel.callbacks.")]
    )
