"""The Module: a model together with its steps and optimizers."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING, Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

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
    """Define `training_step` and `configure_optimizers`; every other method is optional."""

    CHECKPOINT_HYPER_PARAMS_KEY = "hyper_parameters"
    CHECKPOINT_HYPER_PARAMS_NAME = "hparams_name"
    CHECKPOINT_HYPER_PARAMS_TYPE = "hparams_type"

    automatic_optimization = True
    example_input_array: Any = None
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

    # What users define. Each step may leave out `batch_idx`.

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """Return the mean loss, a dict with "loss" and optionally "weight", or None to skip the batch."""
        raise NotImplementedError(f"{type(self).__name__} does not define `training_step`.")

    def validation_step(self, *args: Any, **kwargs: Any) -> Any: ...

    def test_step(self, *args: Any, **kwargs: Any) -> Any: ...

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self(args[0] if args else kwargs["batch"])

    def configure_optimizers(self) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define `configure_optimizers`.")

    def configure_callbacks(self) -> "Sequence[Callback] | Callback":
        return []

    # Where the module stands.

    @property
    def trainer(self) -> "Trainer":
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
        """Whether a checkpoint must have exactly this module's weights. None means True."""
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
        return self._device

    @device.setter
    def device(self, device: torch.device) -> None:
        """Says where the module is about to be. `to` moves it."""
        self._device = device

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype

    def _apply(self: M, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> M:
        # Every `to`, `cuda` and `half` passes here; what it does to a probe, it does to the module.
        probe = fn(torch.empty(0, dtype=self._dtype, device=self._device))
        self._device, self._dtype = probe.device, probe.dtype
        return super()._apply(fn, recurse)

    @property
    def current_epoch(self) -> int:
        return self._trainer.current_epoch if self._trainer else 0

    @property
    def global_step(self) -> int:
        return self._trainer.global_step if self._trainer else 0

    @property
    def global_rank(self) -> int:
        return self._runner.global_rank if self._runner else 0

    @property
    def device_mesh(self) -> Any:
        """The strategy's `DeviceMesh`, from `setup` on. None unless the strategy shards."""
        return self._trainer.strategy.device_mesh if self._trainer else None

    @property
    def local_rank(self) -> int:
        return self._runner.local_rank if self._runner else 0

    @property
    def logger(self) -> "Logger | None":
        return self._runner.logger if self._runner else None

    @property
    def loggers(self) -> "list[Logger]":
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
        """Log a number, a one-element tensor or a torchmetrics metric. Values are always combined over the ranks."""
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
        """Stack each tensor in `data` over the ranks, in a new first dimension. One process gets it back unchanged."""
        gather = self.trainer.strategy.all_gather
        return over_tensors(data, self.device, lambda tensor: gather(tensor, group, sync_grads))

    def all_cat(self, data: Any, sync_grads: bool = False) -> Any:
        """Join each tensor in `data` over the ranks along its first dimension, whose length may differ."""
        join = self.trainer.strategy.all_cat
        return over_tensors(data, self.device, lambda tensor: join(tensor, sync_grads))

    # Optimization.

    @property
    def _optimization(self) -> "Optimization":
        if (loop := self.trainer.run_state.fit) is None:
            raise MisconfigurationException("The optimizers exist only once `fit` has started.")
        return loop.optimization

    def optimizers(self, use_pl_optimizer: bool = True) -> Any:
        """The optimizer, or a list of several, wrapped so that `step` handles precision, hooks and counting."""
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
        loss.backward(*args, **kwargs)

    def toggle_optimizer(self, optimizer: Optimizer) -> None:
        """Freeze the parameters that only the other optimizers hold, until `untoggle_optimizer`."""
        self._thaw()
        own = set(parameters_of(optimizer))
        for parameter in parameters_of(*self.trainer.optimizers):
            if parameter.requires_grad and parameter not in own:
                self._untoggled.append(parameter.requires_grad_(False))
        self.trainer.strategy.note_freezing()

    def untoggle_optimizer(self, optimizer: Optimizer) -> None:
        self._thaw()
        self.trainer.strategy.note_freezing()

    def _thaw(self) -> None:
        while self._untoggled:
            self._untoggled.pop().requires_grad_(True)

    @contextmanager
    def toggled_optimizer(self, optimizer: Optimizer) -> Iterator[None]:
        self.toggle_optimizer(optimizer)
        try:
            yield
        finally:
            self.untoggle_optimizer(optimizer)

    def clip_gradients(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Clip the unscaled gradients by "norm" or "value". What is not given comes from the Trainer."""
        check_clipping(gradient_clip_val, gradient_clip_algorithm)
        if limit := self.trainer.gradient_clip_val if gradient_clip_val is None else gradient_clip_val:
            algorithm = (gradient_clip_algorithm or self.trainer.gradient_clip_algorithm or "norm").lower()
            self._optimization.clip(unwrapped(optimizer), algorithm, limit)

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Optimizer, optimizer_closure: Callable[[], Any] | None = None
    ) -> None:
        optimizer.step(closure=optimizer_closure)

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
        optimizer.zero_grad()

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        if metric is None:
            scheduler.step()
        else:
            scheduler.step(metric)

    # Modes. The loops put each submodule's own mode back after an evaluation.

    def on_validation_model_zero_grad(self) -> None:
        self.zero_grad()

    def on_validation_model_eval(self) -> None:
        self.eval()

    def on_validation_model_train(self) -> None: ...

    def on_test_model_eval(self) -> None:
        self.eval()

    def on_test_model_train(self) -> None: ...

    def on_predict_model_eval(self) -> None:
        self.eval()

    def freeze(self: M) -> M:
        return self.requires_grad_(False).eval()

    def unfreeze(self: M) -> M:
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
        """Build the module from its saved hyperparameters, with `kwargs` in their place, and load its weights.

        The module is on the CPU unless `map_location` names a device. `weights_only=False` lets the file run code.
        `hparams_file`, in YAML or CSV, replaces the saved hyperparameters.
        """
        return load_module(cls, checkpoint_path, map_location, strict, weights_only, hparams_file, kwargs)

    def to_onnx(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("accel has no `to_onnx`. Call torch.onnx.export on the module.")

    def to_tensorrt(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("accel has no `to_tensorrt`. Call torch_tensorrt.compile on the module.")

    def to_torchscript(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("accel has no `to_torchscript`. Call torch.export.export on the module.")


LightningModule = Module
