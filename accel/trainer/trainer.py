"""The Trainer: it checks its arguments, makes the Plan, and hands the work to the loops."""

import inspect
import math
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from accel.accelerators import Accelerator
from accel.callbacks import Callback, Checkpoint
from accel.checkpoint.atomic import local_path
from accel.engine.optimizers import check_clipping
from accel.engine.plan import make_plan
from accel.engine.precision import Precision
from accel.errors import MisconfigurationException
from accel.loggers import Logger
from accel.notices import Change, notice, warn
from accel.profilers import Profiler, resolve_profiler
from accel.strategies import Strategy
from accel.trainer import arguments as check
from accel.trainer.calls import Hooks
from accel.trainer.datamodule import DataModule
from accel.trainer.metrics import Metrics
from accel.trainer.module import Module
from accel.trainer.optimizer_config import LRSchedulerConfig
from accel.trainer.properties import TrainerView
from accel.trainer.state import Progress, TrainerState

if TYPE_CHECKING:
    from accel.trainer.fit import FitLoop
    from accel.trainer.splits import Data

Location = str | os.PathLike[str] | None
_DEFAULT_EPOCHS = 1000


class Trainer(TrainerView):
    """Runs a Module on whatever hardware there is. docs/trainer.md describes each argument."""

    _data: "Data"
    _hooks: Hooks
    _fit: "FitLoop"
    _precision: Precision

    def __init__(
        self,
        *,
        accelerator: str | Accelerator = "auto",
        strategy: str | Strategy = "auto",
        devices: list[int] | str | int = "auto",
        num_nodes: int = 1,
        precision: str | int | None = None,
        logger: Logger | Iterable[Logger] | bool | None = None,
        callbacks: list[Callback] | Callback | None = None,
        fast_dev_run: int | bool = False,
        max_epochs: int | None = None,
        min_epochs: int | None = None,
        max_steps: int = -1,
        min_steps: int | None = None,
        max_time: str | timedelta | dict[str, int] | None = None,
        limit_train_batches: int | float | None = None,
        limit_val_batches: int | float | None = None,
        limit_test_batches: int | float | None = None,
        limit_predict_batches: int | float | None = None,
        val_check_interval: int | float | str | timedelta | dict[str, int] | None = None,
        check_val_every_n_epoch: int | None = 1,
        num_sanity_val_steps: int | None = None,
        log_every_n_steps: int | None = None,
        enable_checkpointing: bool | None = None,
        enable_progress_bar: bool | None = None,
        enable_model_summary: bool | None = None,
        enable_autolog_hparams: bool = True,
        accumulate_grad_batches: int = 1,
        gradient_clip_val: int | float | None = None,
        gradient_clip_algorithm: str | None = None,
        deterministic: bool | str | None = None,
        benchmark: bool | None = None,
        inference_mode: bool = True,
        use_distributed_sampler: bool = True,
        profiler: Profiler | str | None = None,
        detect_anomaly: bool = False,
        sync_batchnorm: bool = False,
        reload_dataloaders_every_n_epochs: int = 0,
        default_root_dir: str | os.PathLike[str] | None = None,
        compile: bool = False,
        fused_optimizers: bool = True,
        migrate: bool = False,
        **lacking: Any,
    ) -> None:
        if lacking:
            check.refuse_unknown(lacking, inspect.signature(Trainer).parameters)
        self.plan = make_plan(accelerator, devices, strategy, precision, num_nodes, compile)
        self.accelerator, self.strategy = self.plan._accelerator, self.plan._strategy

        self.max_epochs, self.min_epochs = (
            check.whole("max_epochs", max_epochs, -1),
            check.whole("min_epochs", min_epochs, 0),
        )
        self.max_steps, self.min_steps = (
            check.whole("max_steps", max_steps, -1, -1),
            check.whole("min_steps", min_steps, 0),
        )
        self.limit_train_batches = check.batch_limit("limit_train_batches", limit_train_batches)
        self.limit_val_batches = check.batch_limit("limit_val_batches", limit_val_batches)
        self.limit_test_batches = check.batch_limit("limit_test_batches", limit_test_batches)
        self.limit_predict_batches = check.batch_limit("limit_predict_batches", limit_predict_batches)
        self.check_val_every_n_epoch = check.whole("check_val_every_n_epoch", check_val_every_n_epoch, 1)
        self.val_check_interval = check.validation_interval(val_check_interval, self.check_val_every_n_epoch)
        sanity_steps = check.whole("num_sanity_val_steps", num_sanity_val_steps, -1, 2)
        self.num_sanity_val_steps = math.inf if sanity_steps == -1 else sanity_steps
        self.log_every_n_steps = check.whole("log_every_n_steps", log_every_n_steps, 0, 50)
        self.accumulate_grad_batches = check.whole("accumulate_grad_batches", accumulate_grad_batches, 1, 1)
        reload = reload_dataloaders_every_n_epochs
        self.reload_dataloaders_every_n_epochs = check.whole("reload_dataloaders_every_n_epochs", reload, 0, 0)
        check_clipping(gradient_clip_val, gradient_clip_algorithm)
        self.gradient_clip_val, self.gradient_clip_algorithm = gradient_clip_val, gradient_clip_algorithm
        self.fast_dev_run = (
            fast_dev_run if isinstance(fast_dev_run, bool) else check.whole("fast_dev_run", fast_dev_run, 0)
        )
        if self.fast_dev_run:
            self._limit_to(int(self.fast_dev_run))

        self.default_root_dir = os.path.abspath(local_path(default_root_dir or "."))
        self.loggers = check.make_loggers(False if self.fast_dev_run else logger, self.default_root_dir)
        self.enable_autolog_hparams = enable_autolog_hparams
        self.callbacks = check.make_callbacks(
            callbacks,
            None if self.fast_dev_run else max_time,
            enable_checkpointing=enable_checkpointing,
            enable_progress_bar=enable_progress_bar,
            enable_model_summary=enable_model_summary,
        )
        self._profiler = resolve_profiler(profiler)
        self.profiler = self._profiler or Profiler()
        check.set_determinism(deterministic, benchmark)
        self._inference_mode, self._use_distributed_sampler = inference_mode, use_distributed_sampler
        self._detect_anomaly, self._sync_batchnorm = detect_anomaly, sync_batchnorm
        self._fused_optimizers, self._migrate, self._has_time_limit = fused_optimizers, migrate, max_time is not None

        self.state = TrainerState()
        self.should_stop = False
        self.ckpt_path: str | None = None
        self.datamodule: DataModule | None = None
        self.optimizers: list[Optimizer] = []
        self.lr_scheduler_configs: list[LRSchedulerConfig] = []
        self._module: Module | None = None
        self._progress = Progress()
        self._metrics = Metrics(self)
        self._compiler: Callable[[Any], Any] | None = None
        self._evaluation_steps: dict[str, int] = {}
        self._synchronized_layers: list[torch.nn.Module] = []
        self._announced = self._is_logging_step = False
        self._epoch_is_whole = True

    def _limit_to(self, batches: int) -> None:
        self.limit_train_batches = self.limit_val_batches = batches
        self.limit_test_batches = self.limit_predict_batches = batches
        self.max_steps, self.max_epochs, self.num_sanity_val_steps = batches, 1, 0
        self.val_check_interval, self.check_val_every_n_epoch = 1.0, 1

    def fit(
        self,
        model: Module,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: DataModule | None = None,
        ckpt_path: Location = None,
        weights_only: bool | None = None,
    ) -> None:
        """Train. `ckpt_path` resumes a run: a path, or "last" for the newest checkpoint if there is one."""
        self._attach("fit", model, datamodule, train=train_dataloaders, val=val_dataloaders)
        if self.max_epochs is None:
            self.max_epochs = -1 if self.max_steps != -1 or self._has_time_limit else _DEFAULT_EPOCHS
            if self.max_epochs == _DEFAULT_EPOCHS:
                warn(f"No max_epochs, max_steps or max_time is set, so `fit` stops after {_DEFAULT_EPOCHS} epochs.")
        self.should_stop = False
        self._progress.restart_epoch()  # An earlier `fit` may have failed in the middle of one.
        self._run(ckpt_path, weights_only)

    def validate(
        self,
        model: Module | None = None,
        dataloaders: Any = None,
        ckpt_path: Location = None,
        verbose: bool = True,
        datamodule: DataModule | None = None,
        weights_only: bool | None = None,
    ) -> list[dict[str, float]]:
        """One validation epoch. Returns each loader's metrics."""
        self._attach("validate", model, datamodule, val=dataloaders)
        return self._shown(self._run(self._weights_for(model, ckpt_path), weights_only), verbose)

    def test(
        self,
        model: Module | None = None,
        dataloaders: Any = None,
        ckpt_path: Location = None,
        verbose: bool = True,
        datamodule: DataModule | None = None,
        weights_only: bool | None = None,
    ) -> list[dict[str, float]]:
        """One test epoch. Returns each loader's metrics."""
        self._attach("test", model, datamodule, test=dataloaders)
        return self._shown(self._run(self._weights_for(model, ckpt_path), weights_only), verbose)

    def predict(
        self,
        model: Module | None = None,
        dataloaders: Any = None,
        datamodule: DataModule | None = None,
        return_predictions: bool | None = None,
        ckpt_path: Location = None,
        weights_only: bool | None = None,
    ) -> list[Any] | None:
        """Each batch's prediction, on the CPU and in the loader's order; with several loaders, a list for each."""
        self._attach("predict", model, datamodule, predict=dataloaders)
        return self._run(self._weights_for(model, ckpt_path), weights_only, return_predictions is not False)

    def save_checkpoint(
        self, filepath: str | os.PathLike[str], weights_only: bool | None = None, storage_options: Any = None
    ) -> None:
        """Write a checkpoint atomically. Call it on every rank."""
        if storage_options is not None:
            raise MisconfigurationException("save_checkpoint has no `storage_options`. Save locally, then upload.")
        if self._module is None:
            raise MisconfigurationException("There is no model to save before fit, validate, test or predict.")
        from accel.trainer.checkpointing import save

        save(self, filepath, bool(weights_only))

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Print once on each node."""
        if self.local_rank == 0:
            print(*args, **kwargs)

    def _run(self, ckpt_path: Location, weights_only: bool | None, keep_predictions: bool = True) -> Any:
        from accel.trainer.run import run  # The loops load with the first run, which keeps the Trainer's import short.

        return run(self, ckpt_path, weights_only, keep_predictions)

    def _attach(self, fn: str, model: Any, datamodule: DataModule | None, **loaders: Any) -> None:
        from accel.trainer.splits import Data

        first = next(iter(loaders))
        if isinstance(loaders[first], DataModule):
            datamodule, loaders[first] = loaders[first], None
        if datamodule is not None and not isinstance(datamodule, DataModule):
            raise MisconfigurationException(f"datamodule takes an accel DataModule, not a {type(datamodule).__name__}.")
        if any(loader is not None for loader in loaders.values()):
            if datamodule is not None:
                raise MisconfigurationException(f"`{fn}` got both loaders and a datamodule. Pass one of them.")
        elif datamodule is None:
            datamodule = self.datamodule
        earlier = self._data if fn != "fit" and self._module is not None and model in (None, self._module) else None
        if model is not None or self._module is None:
            self._take_model(fn, model)
        module = self.lightning_module
        self.strategy.lightning_module = module
        module.trainer, self.datamodule, self.state.fn = self, datamodule, fn
        if datamodule is not None:
            datamodule.trainer = self
        self._data = Data(self, loaders, earlier)
        check.check_module(self, module, fn)
        if own := check.listed("configure_callbacks", module.configure_callbacks(), Callback):
            replaced = tuple(
                {base for callback in own for base in type(callback).__mro__} - {Callback, Checkpoint, object}
            )
            self.callbacks = check.in_order([c for c in self.callbacks if type(c) not in replaced] + own)
        self._hooks = Hooks(self, module)
        self._metrics.clear()

    def _take_model(self, fn: str, model: Any) -> None:
        backend = self.plan.compile_backend
        self._compiler = partial(torch.compile, backend=backend) if backend else None
        if isinstance(getattr(model, "_orig_mod", None), Module):  # What torch.compile(module) returns.
            model, self._compiler = model._orig_mod, model.dynamo_ctx
        if not isinstance(model, Module):
            raise TypeError(
                f"`{fn}` needs a subclass of accel.Module, not a {type(model).__name__}. For Lightning code, "
                "`import accel as L`."
            )
        self._module = model

    def _weights_for(self, model: Module | None, ckpt_path: Location) -> Location:
        if model is None and ckpt_path is None and getattr(self.checkpoint_callback, "best_model_path", None):
            notice(
                f"`{self.state.fn}` got no model, so it uses the best checkpoint. Pass the model to keep its weights."
            )
            return "best"
        return ckpt_path

    def _shown(self, results: list[dict[str, float]], verbose: bool) -> list[dict[str, float]]:
        values = {name: value for result in results for name, value in result.items()}
        for name, value in values.items() if verbose and self.is_global_zero else ():
            print(f"{name:<{max(map(len, values))}}  {value:.6g}")
        return results

    def _announce(self, change: Change) -> None:
        if change not in self.plan.changes:
            self.plan = replace(self.plan, changes=(*self.plan.changes, change))
            notice(f"  {change}")

    def _log_metrics(self, values: dict[str, Any]) -> None:
        self._metrics.record(values)

    def _save_logs(self) -> None:
        for logger in self.loggers if self.is_global_zero else ():
            logger.save()
