"""The Module: a model together with its steps and optimizers."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING, Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from accel import internals
from accel.checkpoint.hyperparameters import HyperparametersMixin
from accel.checkpoint.loading import in_either_order, load_module
from accel.engine.core import over_tensors
from accel.engine.optimizers import check_clipping, unwrapped
from accel.errors import MisconfigurationException
from accel.notices import safe_print, warn
from accel.strategies.base import parameters_of
from accel.trainer.hooks import DataHooks, ModuleHooks

if TYPE_CHECKING:
    from accel.callbacks import Callback
    from accel.loggers import Logger
    from accel.trainer.optimization import Optimization
    from accel.trainer.trainer import Trainer

M = TypeVar("M", bound="Module")


class Module(ModuleHooks, DataHooks, HyperparametersMixin, nn.Module):
    """A `torch.nn.Module` with its steps and optimizers.

    Define `training_step` and `configure_optimizers`; every other method is optional. Each step may leave out
    `batch_idx`. An `on_` hook runs on every rank, and after the callbacks' hook of the same name unless `Callback` says
    otherwise.

    Attributes:
        CHECKPOINT_HYPER_PARAMS_KEY: The key of `hparams` in a checkpoint. A subclass may choose another.
        CHECKPOINT_HYPER_PARAMS_NAME: Likewise, for the name of the argument that held them.
        CHECKPOINT_HYPER_PARAMS_TYPE: Lightning's key for their type, which accel neither writes nor reads.
    """

    CHECKPOINT_HYPER_PARAMS_KEY = "hyper_parameters"
    CHECKPOINT_HYPER_PARAMS_NAME = "hparams_name"
    CHECKPOINT_HYPER_PARAMS_TYPE = "hparams_type"

    automatic_optimization = True
    """With False, `training_step` calls `manual_backward` and steps the optimizers and schedulers itself."""
    example_input_array: Any = None
    """An input for `forward`, from which the summary takes its shapes and TensorBoard its graph."""
    fabric: Any = None
    """The Engine that has set this module up, if one has."""
    fabric_optimizers: Sequence[Optimizer] = ()
    _strict_loading: bool | None = None
    _traced_logs: list[tuple[Any, ...]] | None = None

    def __init__(self) -> None:
        super().__init__()
        self._device = torch.empty(0).device
        self._dtype = torch.get_default_dtype()
        self._untoggled: list[Tensor] = []

    # What users define.

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """Takes `(batch, batch_idx)`, and returns the batch's mean loss, a dict with "loss", or None to skip it.

        The dict's "weight", such as a number of tokens, is what the loss counts for among the batches and ranks of an
        optimizer step. By default that is the number of samples that the DataLoader batched, or else 1.

        Weights that are device tensors are read together, with one wait for each optimizer step. They cost one for each
        batch with LBFGS, a hook after backward, or gradients that cross ranks. So they do on several ranks with float16
        and in a run's first batch, and under FSDP with float16 or a hook before backward.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define `training_step`.")

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        """Takes `(batch, batch_idx)`, and with several loaders `dataloader_idx`.

        Runs in eval mode, without gradients.
        """

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        """Like `validation_step`, for `Trainer.test`."""

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        """Like `validation_step`, for `Trainer.predict`, which returns its results. By default `self(batch)`."""
        return self(args[0] if args else kwargs["batch"])

    def configure_optimizers(self) -> Any:
        """Make the optimizers and schedulers. Called in each `fit`, once the module is on its device.

        A scheduler may be a dict with "scheduler", "interval" ("epoch", the default, or "step"), "frequency", "name",
        and for a plateau scheduler "monitor" and "strict". That kind steps only when its metric has been logged since
        its last step.

        Returns:
            An optimizer, a list of them, two lists `(optimizers, schedulers)`, a dict with "optimizer" and
                "lr_scheduler", a list of such dicts, or None. Several optimizers need manual optimization.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define `configure_optimizers`.")

    def configure_callbacks(self) -> "Sequence[Callback] | Callback":
        """Callbacks to add at the start of each run. They replace the Trainer's of the same class or a base of it."""
        return []

    # Where the module stands.

    @property
    def trainer(self) -> "Trainer":
        """The Trainer of the latest run. Before the first, reading it raises a RuntimeError."""
        if self._trainer is None:
            raise RuntimeError(f"{type(self).__name__} is not attached to a Trainer yet.")
        return self._trainer

    @trainer.setter
    def trainer(self, trainer: "Trainer | None") -> None:
        self._trainer = trainer
        self._traced_logs = None if trainer is None or trainer.barebones else trainer.run_state.metrics.traced
        for child in self.modules():
            if isinstance(child, Module) and child is not self:
                child.trainer = trainer

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_traced_logs": None, "fabric": None, "fabric_optimizers": ()}

    @property
    def strict_loading(self) -> bool:
        """Whether a checkpoint must have exactly this module's weights.

        Set it to False to allow other keys, or fewer.
        """
        return self._strict_loading is not False

    @strict_loading.setter
    def strict_loading(self, strict: bool | None) -> None:
        self._strict_loading = None if strict is None else bool(strict)

    @property
    def on_gpu(self) -> bool:
        """Whether the module is on an accelerator of any kind."""
        return vars(self).get("on_gpu", not torch.empty(0, device=self.device).is_cpu)

    @on_gpu.setter
    def on_gpu(self, value: bool) -> None:
        vars(self)["on_gpu"] = value

    @property
    def _runner(self) -> Any:
        return self._trainer or self.fabric

    @property
    def device(self) -> torch.device:
        """Where the module is, or from `setup` on, where the run is about to put it."""
        return self._device

    @device.setter
    def device(self, device: torch.device) -> None:
        """Says where the module is about to be. `to` moves it."""
        self._device = device

    @property
    def dtype(self) -> torch.dtype:
        """The floating-point dtype that the module was last cast to, or else torch's default when it was built."""
        return self._dtype

    def _apply(self: M, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> M:
        # Every `to`, `cuda` and `half` passes here; what it does to a probe, it does to the module.
        probe = fn(torch.empty(0, dtype=self._dtype, device=self._device))
        self._device, self._dtype = probe.device, probe.dtype
        return super()._apply(fn, recurse)

    @property
    def current_epoch(self) -> int:
        """The Trainer's `current_epoch`, or 0 without one."""
        return self._trainer.current_epoch if self._trainer else 0

    @property
    def global_step(self) -> int:
        """The Trainer's `global_step`, or 0 without one."""
        return self._trainer.global_step if self._trainer else 0

    @property
    def global_rank(self) -> int:
        """This process's place among all, or 0 without a Trainer or an Engine."""
        return self._runner.global_rank if self._runner else 0

    @property
    def device_mesh(self) -> Any:
        """The strategy's `DeviceMesh`, from `setup` on. None unless the strategy shards."""
        return self._trainer.strategy.device_mesh if self._trainer else None

    @property
    def local_rank(self) -> int:
        """This process's place on its node, or 0 without a Trainer or an Engine."""
        return self._runner.local_rank if self._runner else 0

    @property
    def logger(self) -> "Logger | None":
        """The run's first logger, or None."""
        return self._runner.logger if self._runner else None

    @property
    def loggers(self) -> "list[Logger]":
        """All of the run's loggers."""
        return self._runner.loggers if self._runner else []

    # Logging and talking to other ranks.

    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: str | Callable[[Any], Any] = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: Any = None,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        metric_attribute: str | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        """Record a metric, from a step or a hook of a training, validation or test epoch.

        An epoch's value is always combined over the ranks. With both `on_step` and `on_epoch`, the names end in `_step`
        and `_epoch`. Values stay on the device until a logging step.

        Args:
            name: The metric's name in the logs and in `trainer.callback_metrics`.
            value: A number, a one-element tensor, or a torchmetrics object that is an attribute of the module. An
                object that computes a dict logs `name/key` for each entry.
            prog_bar: Show it beside the progress bar.
            logger: False keeps it from the loggers.
            on_step: Log each step's value. By default only for a training batch.
            on_epoch: Log one value for the epoch. By default everywhere but in a training batch.
            reduce_fx: How batches and ranks are combined: "mean", weighted by `batch_size`, or "sum", "min" or "max".
            enable_graph: Refused if True: values are detached.
            sync_dist: Combine a training step's value over the ranks at every step, and not only at logging steps.
            sync_dist_group: Refused unless None: all ranks take part.
            add_dataloader_idx: With several loaders, add `/dataloader_idx_N` to the name. With False, a name combines
                all loaders that log it.
            batch_size: The value's weight in the mean. By default the DataLoader's count, or else the length of the
                batch's first tensor.
            metric_attribute: Has no effect: accel finds the torchmetrics object itself.
            rank_zero_only: Count only rank 0's value.
        """
        if enable_graph or sync_dist_group is not None:
            raise MisconfigurationException(
                "self.log has no `enable_graph` or `sync_dist_group`: values are detached and combined over all ranks. "
                "Keep the tensor yourself, or reduce it over your group before logging it."
            )
        options = (prog_bar, logger, on_step, on_epoch, reduce_fx, sync_dist, add_dataloader_idx, rank_zero_only)
        if torch.compiler.is_compiling():  # An append needs no graph break, and the loop logs the entry afterwards.
            if self._traced_logs is not None:
                value = value.detach().clone() if isinstance(value, Tensor) else value
                self._traced_logs.append((name, value, batch_size, options))
        elif self._trainer is None:
            if self.fabric is None:
                warn("self.log does nothing outside a Trainer's run.")
            elif logger is not False:
                self.fabric.log(name, value)
        elif self._trainer.barebones:
            warn("self.log does nothing with barebones=True.")
        else:
            self._trainer.run_state.metrics.log(name, value, batch_size, options)

    def log_dict(self, dictionary: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
        """`log` each item of a dict or a torchmetrics `MetricCollection`."""
        is_collection = hasattr(dictionary, "compute_groups")
        for name, value in dictionary.items(**({"copy_state": False} if is_collection else {})):
            self.log(name, value, *args, **kwargs)

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Print on rank 0 only."""
        if self.global_rank == 0:
            safe_print(*args, **kwargs)

    def all_gather(self, data: Any, group: Any = None, sync_grads: bool = False) -> Any:
        """Stack each tensor in `data` over the ranks, in a new first dimension. One process gets it back unchanged.

        With `sync_grads`, gradients flow back to each rank. `group` must be None, or the group of all ranks.

        Where a ragged last round gives unequal shapes, all ranks raise a `RankMismatchError`: use `all_cat`, or
        `drop_last=True`. Where the shapes agree, a padding batch has its row too, with a warning. With `sync_grads`,
        every rank's loss must depend on the result, also at weight zero.
        """
        gather = self.trainer.strategy.all_gather
        return over_tensors(data, self.device, lambda tensor: gather(tensor, group, sync_grads))

    def all_cat(self, data: Any, sync_grads: bool = False) -> Any:
        """Join each tensor in `data` over the ranks along its first dimension, whose length may differ.

        Padding batches are left out. With `sync_grads`, gradients flow back to each rank.
        """
        join = self.trainer.strategy.all_cat
        return over_tensors(data, self.device, lambda tensor: join(tensor, sync_grads))

    # Optimization.

    @property
    def _optimization(self) -> "Optimization":
        if (loop := self.trainer.run_state.fit) is None:
            raise MisconfigurationException("The optimizers exist only once `fit` has started.")
        return loop.optimization

    def optimizers(self, use_pl_optimizer: bool = True) -> Any:
        """The optimizer, or a list of several, wrapped so that `step` handles precision, hooks and counting.

        `use_pl_optimizer=False` gives them unwrapped.
        """
        if self._trainer is None and self.fabric is not None:
            optimizers = self.fabric_optimizers
        else:
            optimizers = self.trainer.optimizers and (
                self._optimization.wrapped if use_pl_optimizer else self.trainer.optimizers
            )
        return optimizers[0] if len(optimizers) == 1 else list(optimizers)

    def lr_schedulers(self) -> Any:
        """The scheduler, a list of several, or None."""
        schedulers = [config.scheduler for config in self.trainer.lr_scheduler_configs]
        return schedulers[0] if len(schedulers) == 1 else schedulers or None

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Backward with loss scaling and averaging over the ranks, for `automatic_optimization = False`."""
        if self._trainer is None and self.fabric is not None:
            self.fabric.backward(loss, *args, **kwargs)
        else:
            self._optimization.manual_backward(loss, *args, **kwargs)

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Runs each backward pass, on a loss that has been weighted and scaled. Override it, but do not call it."""
        internals.backward(loss, *args, **kwargs)

    def toggle_optimizer(self, optimizer: Optimizer) -> None:
        """Freeze the parameters that only the other optimizers hold, until `untoggle_optimizer`."""
        self._thaw()
        own = set(parameters_of(optimizer))
        for parameter in parameters_of(*self.trainer.optimizers):
            if parameter.requires_grad and parameter not in own:
                self._untoggled.append(parameter.requires_grad_(False))
        self.trainer.strategy.note_freezing()

    def untoggle_optimizer(self, optimizer: Optimizer) -> None:
        """Unfreeze what `toggle_optimizer` froze."""
        self._thaw()
        self.trainer.strategy.note_freezing()

    def _thaw(self) -> None:
        while self._untoggled:
            self._untoggled.pop().requires_grad_(True)

    @contextmanager
    def toggled_optimizer(self, optimizer: Optimizer) -> Iterator[None]:
        """A block between `toggle_optimizer` and `untoggle_optimizer`."""
        self.toggle_optimizer(optimizer)
        try:
            yield
        finally:
            self.untoggle_optimizer(optimizer)

    def clip_gradients(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Clip the unscaled gradients to `gradient_clip_val`, by the `gradient_clip_algorithm` "norm" or "value".

        What is not given comes from the Trainer.
        """
        check_clipping(gradient_clip_val, gradient_clip_algorithm)
        if limit := self.trainer.gradient_clip_val if gradient_clip_val is None else gradient_clip_val:
            algorithm = (gradient_clip_algorithm or self.trainer.gradient_clip_algorithm or "norm").lower()
            self._optimization.clip(unwrapped(optimizer), algorithm, limit)

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Override it to clip in your own way. Under automatic optimization it follows `on_before_optimizer_step`.

        `gradient_clip_val` and `gradient_clip_algorithm` are the Trainer's.
        """
        self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Optimizer, optimizer_closure: Callable[[], Any] | None = None
    ) -> None:
        """Runs each step under automatic optimization.

        An override must pass `optimizer_closure` to `optimizer.step`: it runs the last batch's forward and backward
        pass.
        """
        optimizer.step(closure=optimizer_closure)

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
        """Clears the gradients under automatic optimization, before the first backward pass of each optimizer step."""
        optimizer.zero_grad()

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        """Steps a scheduler when it is due, under automatic optimization.

        Override it for a scheduler whose `step` takes other arguments, such as timm's. `metric` is the monitored value
        for a plateau scheduler, and None for any other.
        """
        if metric is None:
            scheduler.step()
        else:
            scheduler.step(metric)

    # Modes. The loops put each submodule's own mode back after an evaluation.

    def on_validation_model_zero_grad(self) -> None:
        """Frees the gradients before a validation in `fit`. Not called in the middle of an accumulation window."""
        self.zero_grad()

    def on_validation_model_eval(self) -> None:
        """Sets eval mode, before `on_validation_start`."""
        self.eval()

    def on_validation_model_train(self) -> None:
        """Called after `on_validation_end`, when each layer has its earlier mode back."""

    def on_test_model_eval(self) -> None:
        """Sets eval mode, before `on_test_start`."""
        self.eval()

    def on_test_model_train(self) -> None:
        """Called after `on_test_end`, when each layer has its earlier mode back."""

    def on_predict_model_eval(self) -> None:
        """Sets eval mode, before `on_predict_start`."""
        self.eval()

    def freeze(self: M) -> M:
        """Turn off every parameter's gradient, and set eval mode."""
        return self.requires_grad_(False).eval()

    def unfreeze(self: M) -> M:
        """Turn on every parameter's gradient, and set train mode."""
        return self.requires_grad_(True).train()

    @classmethod
    @in_either_order(2, "hparams_file", "strict", "weights_only")
    def load_from_checkpoint(
        cls: type[M],
        checkpoint_path: str | os.PathLike[str] | IO[bytes],
        map_location: torch.device | str | None = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        *,
        hparams_file: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> M:
        """Build the module from its saved hyperparameters, and load its weights.

        Lightning's positional order is recognised too: by a file name in third place, by five arguments, or with
        Lightning replaced, by None in third place.

        Args:
            checkpoint_path: A path, a URL or an open file.
            map_location: The device for the module. By default the CPU.
            strict: Whether the keys must match exactly. By default `strict_loading`.
            weights_only: False lets the file run code as it loads, so pass it only for a file that you trust.
            hparams_file: A YAML or CSV file that replaces the saved hyperparameters.
            **kwargs: Constructor arguments in place of the saved ones, and `storage_options` for a URL. A constructor's
                `*args` goes by its name, as in `args=[...]`. A constructor that takes `storage_options` gets them too.
        """
        return load_module(cls, checkpoint_path, map_location, strict, weights_only, hparams_file, kwargs)

    def to_onnx(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Not supported. Use `torch.onnx.export`."""
        raise NotImplementedError("accel has no `to_onnx`. Call torch.onnx.export on the module.")

    def to_tensorrt(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Not supported. Use `torch_tensorrt.compile`."""
        raise NotImplementedError("accel has no `to_tensorrt`. Call torch_tensorrt.compile on the module.")

    def to_torchscript(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Not supported. Use `torch.export.export`."""
        raise NotImplementedError("accel has no `to_torchscript`. Call torch.export.export on the module.")


LightningModule = Module
