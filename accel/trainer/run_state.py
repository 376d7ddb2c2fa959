"""What the loops, the Module and accel's own callbacks share. It belongs to a Trainer, and outlives each run."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from torch import nn

from accel import internals
from accel.callbacks import Callback, Checkpoint
from accel.callbacks.notebook import in_kernel
from accel.checkpoint.background import Writer
from accel.distributed.cluster import detect_cluster
from accel.engine.core import EngineCore
from accel.errors import MisconfigurationException, if_lightnings
from accel.profilers import Profiler
from accel.trainer import arguments as check
from accel.trainer.calls import Hooks
from accel.trainer.datamodule import DataModule
from accel.trainer.metrics import Metrics
from accel.trainer.module import Module
from accel.trainer.predictions import Predictions
from accel.trainer.progress import Progress

if TYPE_CHECKING:
    from accel.trainer.fit import FitLoop
    from accel.trainer.splits import Splits
    from accel.trainer.trainer import Trainer


class RunState:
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
        self.writer = Writer()
        self.saves_in_background = False
        """Whether an `AsyncCheckpointIO` has asked it of every ModelCheckpoint."""
        self.synchronized_layers: list[nn.Module] = []
        self.is_logging_step = False
        self.epoch_is_whole = True
        """False at the end of an epoch that `max_steps` or `should_stop` cut short."""

    @property
    def has_module(self) -> bool:
        return self.module is not None

    # Each run sets these two anew. The defaults serve a copy, and a module that was connected but has not run.

    @cached_property
    def data(self) -> "Splits":
        from accel.trainer.splits import Splits

        return Splits(self, {}, None)

    @cached_property
    def hooks(self) -> Hooks:
        return Hooks(self.trainer, self.module)

    @property
    def runs_elsewhere(self) -> bool:
        """Whether this is a notebook's kernel, which hands its runs to ranks in other processes."""
        return self.strategy.world_size > 1 and self.strategy.num_nodes == 1 and in_kernel() and not detect_cluster()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the module, the counters and the metrics, but not the loop with its loaders and closures."""
        kept = {name: value for name, value in vars(self).items() if name not in ("data", "hooks")}
        return {**kept, "fit": None, "outer_trainer": None}

    def take_connected_module(self) -> None:
        """Go on with the module that `strategy.connect` was given, if it is another."""
        if (model := self.strategy.lightning_module) is not None and model is not self.module:
            self._take_model("connect", model)
            self.strategy.lightning_module, self.module.trainer = self.module, self.trainer
            self.fit, self.hooks = None, Hooks(self.trainer, self.module)
            self.trainer.optimizers, self.trainer.lr_scheduler_configs = [], []

    def attach(self, fn: str, model: Any, datamodule: DataModule | None, **loaders: Any) -> None:
        """Take the arguments of `fit`, `validate`, `test` or `predict`."""
        from accel.trainer.splits import Splits

        trainer = self.trainer
        check.check_not_running(trainer, fn)
        if model is None:
            self.take_connected_module()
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
        if isinstance(loaders[first], DataModule) or (
            hasattr(loaders[first], "train_dataloader") and if_lightnings(loaders[first])
        ):
            datamodule, loaders[first] = loaders[first], None
        if datamodule is not None and not isinstance(datamodule, DataModule):
            raise MisconfigurationException(
                f"datamodule takes an accel DataModule, not a {type(datamodule).__name__}.{if_lightnings(datamodule)}"
            )
        if all(loader is None for loader in loaders.values()):
            return self.trainer.datamodule if datamodule is None else datamodule
        if datamodule is not None:
            raise MisconfigurationException(f"`{fn}` got both loaders and a datamodule. Pass one of them.")
        return None

    def _take_model(self, fn: str, model: Any) -> None:
        model, compiler = internals.uncompiled(model)
        if not isinstance(model, Module):
            raise TypeError(
                f"`{fn}` needs a subclass of accel.Module, not a {type(model).__name__}.{if_lightnings(model)} "
                "For Lightning code of your own, `import accel as L`."
            )
        if self.fit and model is not self.module:
            self.fit.resuming.forget_rollback()
        self.module, self.compiler = model, compiler or self.engine.compiler

    def wait_for_saves(self) -> None:
        """All ranks call this together."""
        self.writer.check(self.strategy.communicator, wait=True)

    def save_logs(self) -> None:
        for logger in self.trainer.loggers if self.strategy.is_global_zero else ():
            logger.save()


def _running_trainer(module: Module) -> "Trainer | None":
    try:
        return module.trainer if module.trainer.state.status == "running" else None
    except RuntimeError:  # It has no Trainer yet.
        return None
