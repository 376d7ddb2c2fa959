"""The Trainer: it checks its arguments, makes the Plan, and hands the work to the loops."""

import inspect
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any, Literal

from torch.optim import Optimizer

from accel.accelerators import Accelerator
from accel.callbacks import Callback
from accel.checkpoint import storage
from accel.checkpoint.context import context
from accel.checkpoint.empty import empty_parameters
from accel.engine.core import EngineCore
from accel.engine.optimizers import check_clipping
from accel.engine.precision import init_context
from accel.errors import MisconfigurationException
from accel.loggers import Logger
from accel.notices import notice, safe_print, warn
from accel.profilers import Profiler, resolve_profiler
from accel.strategies import Strategy
from accel.trainer import arguments as check
from accel.trainer.datamodule import DataModule
from accel.trainer.finding import apply_storage_options
from accel.trainer.module import Module
from accel.trainer.optimizer_config import LRSchedulerConfig
from accel.trainer.properties import TrainerProperties
from accel.trainer.run_state import RunState
from accel.trainer.states import TrainerState

Location = str | os.PathLike[str] | None
_DEFAULT_EPOCHS = 1000


class Trainer(TrainerProperties):
    """Runs a Module on whatever hardware there is.

    `fit`, `validate`, `test` and `predict` each take loaders or a DataModule, or find `train_dataloader` and its
    siblings on the module. The module is back on the CPU when a run ends, unless it is sharded.

    After a run on one process, a Trainer can be pickled or copied. The copy has the module, counters, callbacks and
    metrics, but no loaders and no place in the data.

    Args:
        accelerator: "auto", "cpu", "cuda", "mps", "xla", "hpu", "xpu", "gpu", "tpu", a registered name or an instance.
        strategy: "auto", "single_device", "ddp", "fsdp", "model_parallel", another registered name or an instance.
        devices: On each node: a count, a list of indices, or -1 for all. "auto" is all, and on the CPU one process.
        num_nodes: The number of machines. "auto" takes it from the launcher.
        precision: "32-true" (the default), "64-true", "16-mixed", "bf16-mixed", "16-true", "bf16-true", or "auto" for
            the device's fastest safe choice.
        logger: A logger, several, or False for none. By default a `CSVLogger` in `default_root_dir`.
        callbacks: A callback or a list. They run in this order, but those that save checkpoints come last.
        fast_dev_run: Run this many batches of each kind, one for True, without logs or checkpoints.
        max_epochs: Stop after this many epochs; -1 for no limit. Of `max_epochs`, `max_steps` and `max_time`, the first
            that is reached ends the run. If none is set, it ends after 1000 epochs.
        min_epochs: `should_stop`, early stopping and `max_time` wait for this many epochs.
        max_steps: Stop after this many optimizer steps; -1 for no limit.
        min_steps: Like `min_epochs`, in optimizer steps.
        max_time: Stop after this much training, resumed runs included: "DD:HH:MM:SS", a dict such as `{"hours": 2}`, or
            a timedelta.
        limit_train_batches: An int is a number of batches for each rank, and a float a share of them. By default all.
        limit_val_batches: The same for validation; 0 turns it off.
        limit_test_batches: The same for `test`.
        limit_predict_batches: The same for `predict`.
        overfit_batches: Train and validate on this many batches, or this share, with shuffling off. It replaces
            `limit_train_batches` and `limit_val_batches`.
        val_check_interval: Validate every so many batches (an int), after a share of the epoch (a float), or after a
            time, written as for `max_time`. By default at the epoch's end.
        check_val_every_n_epoch: Validate only in every n-th epoch. With None, `val_check_interval` counts across
            epochs.
        num_sanity_val_steps: The validation batches to try before a fresh run: 2 by default, and -1 for all.
        log_every_n_steps: The optimizer steps between two rows of per-step metrics: 50 by default, and 0 for no rows.
        enable_checkpointing: Unless False, add a `ModelCheckpoint` if `callbacks` has none.
        enable_progress_bar: Unless False, add a `RichProgressBar` if `callbacks` has no bar.
        enable_model_summary: Unless False, add a `ModelSummary` if `callbacks` has none.
        enable_autolog_hparams: Give the loggers the hyperparameters and the graph when a run starts.
        accumulate_grad_batches: The batches that each rank takes for one optimizer step.
        global_batch_size: The samples in one optimizer step, on any hardware. It sets `accumulate_grad_batches`, and
            makes the training limit and `val_check_interval` count such steps.
        gradient_clip_val: Clip the whole step's unscaled gradient to this.
        gradient_clip_algorithm: "norm" (the default) or "value".
        deterministic: Sets torch's global switch for deterministic algorithms; "warn" only warns where there is none.
            None leaves it alone.
        benchmark: Sets `torch.backends.cudnn.benchmark`. None leaves it alone, unless `deterministic` turns it off.
        inference_mode: Run `validate`, `test` and `predict` under `torch.inference_mode`, where the device and the
            strategy allow. False means `torch.no_grad`.
        use_distributed_sampler: Deal each loader's batches to the ranks. With False, each rank reads its loader as it
            is.
        profiler: "simple", "pytorch" or a `Profiler`.
        detect_anomaly: Train with autograd's anomaly detection.
        barebones: For timing: no logs, `self.log`, checkpoints, bar, summary or sanity check. Asking for one of them
            too is an error.
        plugins: A `CheckpointIO`: an object with `save_checkpoint`, `load_checkpoint` and `remove_checkpoint`. Atomic
            writes and checks for damage are then its job, and "last" is the newest `.ckpt` file. Lightning's
            `AsyncCheckpointIO` turns on `background` for every `ModelCheckpoint`.
        sync_batchnorm: Batch norms take their statistics over all ranks.
        reload_dataloaders_every_n_epochs: Ask for the training and validation loaders again this often; 0 for never.
        default_root_dir: The folder or URL for logs and checkpoints. By default the working folder.
        compile: True compiles the forward passes, and "step" the whole training step.
        fused_optimizers: Run Adam and AdamW fused, and use a vendor's own optimizers, where that is safe.
        migrate: Run CUDA code on the chosen accelerator during each run, as `accel.migrate` does. Earlier code, such as
            a `.cuda()` in `__init__`, is not covered.
        storage_options: fsspec's options for the run's URLs.
        **lacking: Arguments that only Lightning has. One that asks for something is refused, with the way out.

    Attributes:
        training: Whether the training loop is running, and not a validation inside it.
        sanity_checking: Whether the sanity check is running.
        validating: Whether a validation other than the sanity check is running.
        testing: Whether the test loop is running.
        predicting: Whether the prediction loop is running.
    """

    def __init__(
        self,
        *,
        accelerator: str | Accelerator = "auto",
        strategy: str | Strategy = "auto",
        devices: list[int] | str | int = "auto",
        num_nodes: int | Literal["auto"] = 1,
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
        overfit_batches: int | float = 0.0,
        val_check_interval: int | float | str | timedelta | dict[str, int] | None = None,
        check_val_every_n_epoch: int | None = 1,
        num_sanity_val_steps: int | None = None,
        log_every_n_steps: int | None = None,
        enable_checkpointing: bool | None = None,
        enable_progress_bar: bool | None = None,
        enable_model_summary: bool | None = None,
        enable_autolog_hparams: bool = True,
        accumulate_grad_batches: int = 1,
        global_batch_size: int | None = None,
        gradient_clip_val: int | float | None = None,
        gradient_clip_algorithm: str | None = None,
        deterministic: bool | str | None = None,
        benchmark: bool | None = None,
        inference_mode: bool = True,
        use_distributed_sampler: bool = True,
        profiler: Profiler | str | None = None,
        detect_anomaly: bool = False,
        barebones: bool = False,
        plugins: Any = None,
        sync_batchnorm: bool = False,
        reload_dataloaders_every_n_epochs: int = 0,
        default_root_dir: str | os.PathLike[str] | None = None,
        compile: bool | Literal["step"] = False,
        fused_optimizers: bool = True,
        migrate: bool = False,
        storage_options: dict[str, Any] | None = None,
        **lacking: Any,
    ) -> None:
        if lacking:
            check.refuse_unknown(lacking, inspect.signature(Trainer).parameters)
        self.barebones = barebones
        if barebones:
            check.check_barebones(
                logger=logger,
                enable_checkpointing=enable_checkpointing,
                enable_progress_bar=enable_progress_bar,
                enable_model_summary=enable_model_summary,
                log_every_n_steps=log_every_n_steps,
                num_sanity_val_steps=num_sanity_val_steps,
                fast_dev_run=fast_dev_run,
                detect_anomaly=detect_anomaly,
                profiler=profiler,
            )
            logger = enable_checkpointing = enable_progress_bar = enable_model_summary = False
            log_every_n_steps = num_sanity_val_steps = 0
        engine = EngineCore(
            accelerator, devices, strategy, precision, num_nodes, compile, fused_optimizers, sync_batchnorm
        )
        self.accelerator, self.strategy = engine.accelerator, engine.strategy
        context.use(self.strategy)
        saves_in_background = False
        if plugins:
            from accel.compat.checkpoint_io import plug_in

            saves_in_background = plug_in(self.strategy, plugins)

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
        self.global_batch_size = check.global_batch(global_batch_size, self.accumulate_grad_batches)
        reload = reload_dataloaders_every_n_epochs
        self.reload_dataloaders_every_n_epochs = check.whole("reload_dataloaders_every_n_epochs", reload, 0, 0)
        check_clipping(gradient_clip_val, gradient_clip_algorithm)
        self.gradient_clip_val, self.gradient_clip_algorithm = gradient_clip_val, gradient_clip_algorithm
        self.fast_dev_run = (
            fast_dev_run if isinstance(fast_dev_run, bool) else check.whole("fast_dev_run", fast_dev_run, 0)
        )
        if self.fast_dev_run:
            self._limit_to(int(self.fast_dev_run))
        self.overfit_batches = check.batch_limit("overfit_batches", overfit_batches or 0.0)
        if self.overfit_batches:
            self.limit_train_batches = self.limit_val_batches = self.overfit_batches

        self.default_root_dir = storage.absolute(storage.any_path(default_root_dir or ".", storage_options))
        self.storage_options = storage_options
        self.loggers = check.make_loggers(logger, self.default_root_dir, bool(self.fast_dev_run))
        """The loggers that `logger` asked for, as a list. It can be set."""
        self.enable_autolog_hparams = enable_autolog_hparams
        self.callbacks = check.make_callbacks(
            callbacks,
            None if self.fast_dev_run else max_time,
            enable_checkpointing=enable_checkpointing,
            enable_progress_bar=enable_progress_bar,
            enable_model_summary=enable_model_summary,
        )
        chosen_profiler = resolve_profiler(profiler)
        self.profiler = chosen_profiler or Profiler()
        check.set_determinism(deterministic, benchmark)
        self._has_time_limit = max_time is not None

        self.state = TrainerState()
        """`fn` is the method that was called, `stage` the loop that runs, and `status` how far the run has come."""
        self.should_stop = False
        """Set it on any rank to end `fit` after the current optimizer step."""
        self.datamodule: DataModule | None = None
        """The DataModule of the latest run, if it had one."""
        self.optimizers: list[Optimizer] = []
        """The optimizers of the latest `fit`."""
        self.lr_scheduler_configs: list[LRSchedulerConfig] = []
        """Each scheduler of the latest `fit`, as `scheduler`, with its `interval` and other options."""
        self._ckpt_path: str | None = None
        self.run_state = RunState(
            self, engine, chosen_profiler, inference_mode, use_distributed_sampler, detect_anomaly, migrate
        )
        self.run_state.saves_in_background = saves_in_background
        apply_storage_options(self)

    @property
    def ckpt_path(self) -> str | None:
        """The checkpoint that the latest run loaded. One that is set here serves every run that is given none."""
        return self.run_state.loaded_from or self._ckpt_path

    @ckpt_path.setter
    def ckpt_path(self, path: Location) -> None:
        self._ckpt_path, self.run_state.loaded_from = None if path is None else os.fspath(path), None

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
        """Train, and validate if the module has a `validation_step`.

        Args:
            model: The module to train.
            train_dataloaders: A DataLoader or any iterable of batches, a list or dict of them, or a DataModule.
            val_dataloaders: The validation loader, or a list or dict of them.
            datamodule: Gives the loaders, in place of the two above.
            ckpt_path: The checkpoint to resume from: a path, a URL, "best", or "last" for the newest whole one. If
                there is none, "last" starts fresh.
            weights_only: False lets the checkpoint run code as it loads, so pass it only for a file that you trust.
        """
        self.run_state.attach("fit", model, datamodule, train=train_dataloaders, val=val_dataloaders)
        if self.max_epochs is None:
            self.max_epochs = -1 if self.max_steps != -1 or self._has_time_limit else _DEFAULT_EPOCHS
            if self.max_epochs == _DEFAULT_EPOCHS:
                warn(f"No max_epochs, max_steps or max_time is set, so `fit` stops after {_DEFAULT_EPOCHS} epochs.")
        self.should_stop = False
        self.run_state.progress.restart_epoch()  # An earlier `fit` may have failed in the middle of one.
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
        """Run one epoch of `validation_step`.

        Args:
            model: By default the latest run's module, with the weights of its best checkpoint if `fit` saved one.
            dataloaders: A loader, a list or dict of them, or a DataModule.
            ckpt_path: The weights to load first: a path, a URL, "best" or "last".
            verbose: Print the metrics.
            datamodule: Gives the loaders, in place of `dataloaders`.
            weights_only: As in `fit`.

        Returns:
            A dict of metrics for each loader.
        """
        self.run_state.attach("validate", model, datamodule, val=dataloaders)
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
        """Run one epoch of `test_step`, and return a dict of metrics for each loader.

        `model`, `dataloaders`, `ckpt_path`, `verbose`, `datamodule` and `weights_only` are as in `validate`.
        """
        self.run_state.attach("test", model, datamodule, test=dataloaders)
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
        """Run `predict_step`, or else `forward`, on each batch.

        Args:
            model: As in `validate`.
            dataloaders: A loader, a list or dict of them, or a DataModule.
            datamodule: Gives the loaders, in place of `dataloaders`.
            return_predictions: False returns None and keeps no output in memory, unless a `BasePredictionWriter` writes
                whole epochs.
            ckpt_path: As in `validate`.
            weights_only: As in `fit`.

        Returns:
            Each batch's output, on the CPU and in the loader's order; with several loaders, a list for each. Every rank
                gets all of them.
        """
        self.run_state.attach("predict", model, datamodule, predict=dataloaders)
        return self._run(self._weights_for(model, ckpt_path), weights_only, return_predictions is not False)

    @contextmanager
    def init_module(self, empty_init: bool | None = None) -> Iterator[None]:
        """Layers built in this block get the precision's dtype. With `empty_init`, parameters take no memory yet."""
        with init_context(self.precision), empty_parameters() if empty_init else nullcontext():
            yield

    def save_checkpoint(
        self,
        filepath: str | os.PathLike[str],
        weights_only: bool | None = None,
        storage_options: Any = None,
        *,
        trainable_only: bool = False,
    ) -> None:
        """Write a checkpoint atomically. Call it on every rank.

        Called from `on_train_batch_end`, it waits for that batch's other hooks, unless the calling hook has changed the
        weights, as by swapping in an average.

        Args:
            filepath: A path or a URL.
            weights_only: Leave out what only resuming needs, such as the optimizers' state.
            storage_options: fsspec's options for the URL, or those of a `CheckpointIO` plug-in.
            trainable_only: Leave out the frozen weights. Without a `ModelCheckpoint` that has this option, it cannot
                know which of them have changed, and leaves out all.
        """
        apply_storage_options(self, filepath)
        if self.strategy.checkpoint_io is None:  # A plug-in has its own use for the options.
            storage.any_path(filepath, storage_options)
        self.run_state.take_connected_module()
        if not self.run_state.has_module:
            raise MisconfigurationException("There is no model to save before fit, validate, test or predict.")
        if self.run_state.runs_elsewhere:
            from accel.trainer.notebook import save_weights

            return save_weights(self.run_state, filepath, bool(weights_only), trainable_only, storage_options)
        from accel.trainer.saving import save

        save(self.run_state, filepath, bool(weights_only), trainable_only, storage_options)

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Print once on each node."""
        if self.local_rank == 0:
            safe_print(*args, **kwargs)

    def _run(self, ckpt_path: Location, weights_only: bool | None, keep_predictions: bool = True) -> Any:
        from accel.trainer.run import run  # The loops load with the first run, which keeps the Trainer's import short.

        path = self._ckpt_path if ckpt_path is None else ckpt_path
        if self.run_state.runs_elsewhere:
            from accel.trainer.notebook import run_in_ranks

            return run_in_ranks(self.run_state, path, weights_only, keep_predictions)
        context.use(self.strategy)
        try:
            return run(self.run_state, path, weights_only, keep_predictions)
        finally:
            context.use(self.strategy, has_ended=True)

    def _weights_for(self, model: Module | None, ckpt_path: Location) -> Location:
        given = model is not None or ckpt_path is not None or self._ckpt_path is not None
        if not given and getattr(self.checkpoint_callback, "best_model_path", None):
            notice(
                f"`{self.state.fn}` got no model, so it uses the best checkpoint. Pass the model to keep its weights."
            )
            return "best"
        return ckpt_path

    def _shown(self, results: list[dict[str, float]], verbose: bool) -> list[dict[str, float]]:
        values = {name: value for result in results for name, value in result.items()}
        for name, value in values.items() if verbose and self.is_global_zero else ():
            safe_print(f"{name:<{max(map(len, values))}}  {value:.6g}")
        return results
