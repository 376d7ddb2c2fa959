"""What the loops, the Module and accel's own callbacks share. It belongs to a Trainer, and outlives each run."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import nn

from accel import internals
from accel.callbacks import Callback, Checkpoint
from accel.engine.core import EngineCore
from accel.errors import MisconfigurationException
from accel.profilers import Profiler
from accel.trainer import arguments as check
from accel.trainer.calls import Hooks
from accel.trainer.datamodule import DataModule
from accel.trainer.metrics import Metrics
from accel.trainer.module import Module
from accel.trainer.predictions import Predictions
from accel.trainer.state import Progress

if TYPE_CHECKING:
    from accel.trainer.fit import FitLoop
    from accel.trainer.splits import Splits
    from accel.trainer.trainer import Trainer


class RunState:
    data: "Splits"
    hooks: Hooks

    def __init__(
        self,
        trainer: "Trainer",
        engine: EngineCore,
        profiler: Profiler | None,
        inference_mode: bool,
        use_distributed_sampler: bool,
        detect_anomaly: bool,
        migrate: bool,
    ) -> None:
        self.trainer, self.engine, self.strategy, self.profiler = trainer, engine, engine.strategy, profiler
        self.inference_mode, self.use_distributed_sampler = inference_mode, use_distributed_sampler
        self.detect_anomaly, self.migrate = detect_anomaly, migrate
        self.progress = Progress()
        self.metrics = Metrics(trainer, self.progress)
        self.module: Module = None  # type: ignore[assignment]
        self.compiler: Callable[[Any], Any] | None = None
        self.fit: FitLoop | None = None
        """The loop of the latest `fit`, which checkpoints need after it has ended too."""
        self.predictions = Predictions()
        self.outer_trainer: Trainer | None = None
        """Another Trainer, from one of whose hooks this run was started on the same module."""
        self.loaded_from: str | None = None
        self.synchronized_layers: list[nn.Module] = []
        self.is_logging_step = False
        self.epoch_is_whole = True
        """False at the end of an epoch that `max_steps` or `should_stop` cut short."""

    @property
    def has_module(self) -> bool:
        return self.module is not None

    def attach(self, fn: str, model: Any, datamodule: DataModule | None, **loaders: Any) -> None:
        """Take the arguments of `fit`, `validate`, `test` or `predict`."""
        from accel.trainer.splits import Splits

        trainer = self.trainer
        check.check_not_running(trainer, fn)
        datamodule = self._choose_datamodule(fn, datamodule, loaders)
        earlier = self.data if fn != "fit" and self.has_module and model in (None, self.module) else None
        if model is not None or not self.has_module:
            self._take_model(fn, model)
        module = self.strategy.lightning_module = self.module
        trainer.datamodule, trainer.state.fn = datamodule, fn
        self.data = Splits(self, loaders, earlier)
        check.check_module(trainer, module, fn)
        self.outer_trainer = _running_trainer(module)
        module.trainer = trainer
        if datamodule is not None:
            datamodule.trainer = trainer
        if own := check.listed("configure_callbacks", module.configure_callbacks(), Callback):
            replaced = {base for callback in own for base in type(callback).__mro__} - {Callback, Checkpoint, object}
            trainer.callbacks = check.in_order([c for c in trainer.callbacks if type(c) not in replaced] + own)
        self.hooks = Hooks(trainer, module)
        self.metrics.clear()

    def _choose_datamodule(self, fn: str, datamodule: DataModule | None, loaders: dict[str, Any]) -> DataModule | None:
        first = next(iter(loaders))
        if isinstance(loaders[first], DataModule):
            datamodule, loaders[first] = loaders[first], None
        if datamodule is not None and not isinstance(datamodule, DataModule):
            raise MisconfigurationException(f"datamodule takes an accel DataModule, not a {type(datamodule).__name__}.")
        if all(loader is None for loader in loaders.values()):
            return self.trainer.datamodule if datamodule is None else datamodule
        if datamodule is not None:
            raise MisconfigurationException(f"`{fn}` got both loaders and a datamodule. Pass one of them.")
        return None

    def _take_model(self, fn: str, model: Any) -> None:
        model, compiler = internals.uncompiled(model)
        if not isinstance(model, Module):
            raise TypeError(
                f"`{fn}` needs a subclass of accel.Module, not a {type(model).__name__}. For Lightning code, "
                "`import accel as L`."
            )
        if self.fit and model is not self.module:
            self.fit.resuming.forget_rollback()
        self.module, self.compiler = model, compiler or self.engine.compiler

    def save_logs(self) -> None:
        for logger in self.trainer.loggers if self.strategy.is_global_zero else ():
            logger.save()


def _running_trainer(module: Module) -> "Trainer | None":
    try:
        return module.trainer if module.trainer.state.status == "running" else None
    except RuntimeError:  # It has no Trainer yet.
        return None
