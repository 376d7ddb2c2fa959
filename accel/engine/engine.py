"""The Engine: accel for a training loop of your own."""

import inspect
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from accel import internals
from accel.accelerators import Accelerator
from accel.checkpoint.empty import empty_parameters
from accel.checkpoint.storage import Options, any_path
from accel.distributed.signals import Signals, catch_signals
from accel.engine import saving
from accel.engine.core import EngineCore, over_tensors
from accel.engine.loader import PreparedLoader
from accel.engine.memory import explain_out_of_memory
from accel.engine.optimizers import WrappedOptimizer, unwrapped
from accel.engine.own_loop import OwnLoop
from accel.engine.plan import Plan
from accel.engine.wrapped_module import WrappedModule, unwrapped_module
from accel.errors import MisconfigurationException, missing_attribute
from accel.notices import close_all, safe_print
from accel.randomness import seed_everything
from accel.strategies import Strategy

T = TypeVar("T")
Location = str | os.PathLike[str]


class Engine:
    """Puts the models, optimizers and loaders of your own loop on whatever hardware there is.

    Args:
        accelerator: As for the `Trainer`.
        strategy: As for the `Trainer`.
        devices: As for the `Trainer`.
        num_nodes: As for the `Trainer`.
        precision: As for the `Trainer`.
        compile: Compile the forward passes. The loop is yours, so "step" cannot join them with the update.
        fused_optimizers: As for the `Trainer`.
        sync_batchnorm: As for the `Trainer`.
        callbacks: An object or a list of them, whose methods `call` reaches.
        loggers: A logger or a list of them, for `log` and `log_dict`.
        plugins: Refused: use `precision`, or subclass a strategy.

    Attributes:
        seed_everything: The same as `accel.seed_everything`.
    """

    seed_everything = staticmethod(seed_everything)

    def __init__(
        self,
        *,
        accelerator: str | Accelerator = "auto",
        strategy: str | Strategy = "auto",
        devices: list[int] | str | int = "auto",
        num_nodes: int | Literal["auto"] = 1,
        precision: str | int | None = None,
        compile: bool | Literal["step"] = False,
        fused_optimizers: bool = True,
        sync_batchnorm: bool = False,
        callbacks: Any = None,
        loggers: Any = None,
        plugins: None = None,
    ) -> None:
        if plugins:
            raise MisconfigurationException("The Engine has no `plugins`. Use `precision`, or subclass a strategy.")
        options = (precision, num_nodes, compile, fused_optimizers, sync_batchnorm)
        self._core = EngineCore(accelerator, devices, strategy, *options)
        if self._core.may_join_step:
            self._core.leave_step_apart("your loop calls backward and the optimizer; a Trainer can join them")
        self._callbacks, self.loggers = _listed(callbacks), _listed(loggers)
        self._loop: OwnLoop | None = None
        self._signals: Signals | None = None
        self._cleanup = ExitStack()
        if type(self).run is not Engine.run:
            vars(self)["run"] = partial(self._run_launched, self.run)

    if not TYPE_CHECKING:  # It would make every misspelt attribute look fine.
        __getattr__ = missing_attribute

    # The hardware.

    @property
    def plan(self) -> Plan:
        """What was made of the request and the hardware, with the reason for each substitution."""
        return self._core.plan

    @property
    def accelerator(self) -> Accelerator:
        """The accelerator in use."""
        return self._core.accelerator

    @property
    def strategy(self) -> Strategy:
        """The strategy in use."""
        return self._core.strategy

    @property
    def device(self) -> torch.device:
        """This rank's device."""
        return self.strategy.root_device

    @property
    def global_rank(self) -> int:
        """This process's place among all, from 0."""
        return self.strategy.global_rank

    @property
    def local_rank(self) -> int:
        """This process's place on its node."""
        return self.strategy.local_rank

    @property
    def node_rank(self) -> int:
        """This node's place among the nodes."""
        return self.strategy.node_rank

    @property
    def world_size(self) -> int:
        """The number of processes on all nodes."""
        return self.strategy.world_size

    @property
    def is_global_zero(self) -> bool:
        """Whether this is rank 0."""
        return self.strategy.is_global_zero

    @property
    def is_padding_batch(self) -> bool:
        """Whether this rank has run out of batches and got a padding batch, whose loss counts for nothing."""
        return self.strategy.is_padding

    # Starting and stopping.

    def launch(self, function: Callable[..., Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        """Start the other ranks. With a `function`, return `function(engine, *args, **kwargs)`.

        One device needs no `launch`.
        """
        if function is None:
            self._start()
            return None
        if not callable(function):
            raise TypeError(f"launch takes a function, not {function!r}. Write launch(train), not launch(train()).")
        return self._run_launched(function, self, *args, **kwargs)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """A subclass may put its loop here. Calling it launches first."""
        raise NotImplementedError(f"{type(self).__name__} does not define `run`. Call `launch`, then write the loop.")

    def _run_launched(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        loop, first_error = self._start(), None
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            first_error = error
            explain_out_of_memory(error, self.strategy, self.plan.precision, loop.updates)
            self.strategy.on_exception(error)
            raise
        finally:
            self._cleanup.close()
            self._signals = None
            _save_logs(self.loggers, self.is_global_zero, first_error)

    def _start(self) -> OwnLoop:
        if self._loop is None:
            self._core.start()
            self._core.show_plan()
            self._loop = OwnLoop(self._core, partial(self.call, "on_after_optimizer_step", strategy=self.strategy))
            for logger in self.loggers:
                if hasattr(logger, "agree_on_version"):
                    logger.agree_on_version(partial(self.strategy.communicator.broadcast, "the log's folder"))
            weakref.finalize(self, _save_logs, self.loggers, self.is_global_zero)
        return self._loop

    def _launched(self) -> OwnLoop:
        if self._loop is None and self.world_size > 1:
            raise MisconfigurationException("On several devices, call the Engine's `launch` before its other methods.")
        return self._loop or self._start()

    def stop_requested(self) -> int:
        """The number of a SIGTERM, SIGUSR1 or SIGINT that has reached any rank, or 0. Call it on all, once a step.

        From the first call until the launched function returns, those signals no longer end the process: the loop is to
        save and leave.
        """
        self._launched()
        if self._signals is None:
            self._signals = self._cleanup.enter_context(catch_signals())
        communicator, own = self.strategy.communicator, self._signals.received
        return max(communicator.gather("a signal", own)) if communicator.any("stop_requested", own > 0) else 0

    # Setting up.

    def setup(
        self, module: nn.Module, *optimizers: Optimizer, scheduler: Any = None, move_to_device: bool = True
    ) -> Any:
        """Prepare a module and its optimizers.

        The prepared module runs its forward pass in the precision. It has the attributes and parameter names of yours,
        which is its `module`. Its `mark_forward_method("generate")` has another method run as `forward` is.

        Args:
            module: It is moved to the device, or sharded.
            *optimizers: Adam and AdamW are fused where that is safe.
            scheduler: Pass the optimizer's scheduler, so that it follows if a vendor's optimizer takes that one's
                place.
            move_to_device: False leaves the module where it is.

        Returns:
            The prepared module; with optimizers, a tuple of it, them, and the scheduler if one is given.
        """
        loop = self._launched()
        prepared = loop.add_module(module, move_to_device)
        schedulers = [] if scheduler is None else [scheduler]
        wrapped = [loop.add_optimizer(optimizer, schedulers) for optimizer in optimizers]
        self._adopt(module, wrapped)
        self.call("on_after_setup", fabric=self, module=prepared)
        return (prepared, *wrapped, *schedulers) if optimizers else prepared

    def setup_module(self, module: nn.Module, move_to_device: bool = True) -> WrappedModule:
        """Like `setup` without optimizers, with the same `move_to_device`."""
        prepared = self._launched().add_module(module, move_to_device)
        self._adopt(module, [])
        return prepared

    def _adopt(self, module: nn.Module, optimizers: list[WrappedOptimizer]) -> None:
        """An accel.Module logs and runs backward through the Engine, and `call` reaches its hooks."""
        if hasattr(type(module), "fabric_optimizers"):
            vars(module).update(fabric=self, fabric_optimizers=optimizers)
            if not any(module is callback for callback in self._callbacks):
                self._callbacks.append(module)

    def setup_optimizers(self, *optimizers: Optimizer) -> Any:
        """The prepared optimizer, or a tuple of several. Their modules must have been set up."""
        if not optimizers:
            raise MisconfigurationException("setup_optimizers needs at least one optimizer.")
        wrapped: list[WrappedOptimizer] = [self._launched().add_optimizer(optimizer, []) for optimizer in optimizers]
        return wrapped[0] if len(wrapped) == 1 else tuple(wrapped)

    def setup_dataloaders(
        self, *dataloaders: Any, use_distributed_sampler: bool = True, move_to_device: bool = True
    ) -> Any:
        """Return the prepared loader, or a list of several. All ranks must iterate one together.

        A prepared loader that was saved inside its loop, or after a `break`, goes on with its next batch. Once a loop
        has left one epoch early and begun the next, as with `islice`, a `break` counts as the epoch's end.
        `next(iter(loader))` without a step uses up no epoch.

        If a whole epoch is one round that leaves a rank without a batch, that rank gets a padding batch when gradients
        are enabled and a model is in train mode. A rank that gets none still answers the others' collectives.

        Args:
            *dataloaders: Any loaders that a Trainer takes.
            use_distributed_sampler: Deal the batches to the ranks. With False, each rank reads its loader as it is.
            move_to_device: Move each batch to the device.
        """
        if not dataloaders:
            raise MisconfigurationException("setup_dataloaders needs at least one loader.")
        add = self._launched().add_loader
        prepared: list[PreparedLoader] = [add(each, use_distributed_sampler, move_to_device) for each in dataloaders]
        return prepared[0] if len(prepared) == 1 else prepared

    @contextmanager
    def init_module(self, empty_init: bool | None = None) -> Iterator[None]:
        """Layers built in this block get the precision's dtype and the device, or with `empty_init` no memory yet."""
        self._launched()
        on_device = not self.strategy.sharded and self.device != torch.get_default_device()
        placement = empty_parameters() if empty_init else self.device if on_device else nullcontext()
        with self._core.precision.init_context(), placement:
            yield

    def to_device(self, obj: T) -> T:
        """Move a module in place, or the tensors in a batch."""
        self._launched()
        if isinstance(obj, nn.Module):
            self.accelerator.move_module(obj, self.device)
            return obj
        return self.strategy.batch_to_device(obj)

    # The step.

    def autocast(self) -> AbstractContextManager[Any]:
        """The precision of a prepared module's forward pass, for other code."""
        self._launched()
        return self._core.precision.forward_context()

    def backward(self, tensor: Tensor, *args: Any, weight: Any = None, model: Any = None, **kwargs: Any) -> None:
        """Add the gradient of the ranks' weighted mean loss.

        Args:
            tensor: This rank's mean loss.
            *args: For `Tensor.backward`.
            weight: What the loss counts for among the ranks. By default the size of the batch that a prepared loader
                gave last, and 1 outside a loader's loop. When an inner loop ends, the outer loop's batch counts again.
                A loop that holds several batches, as with `zip`, is warned where their weights differ. Device tensors
                usually cost one wait for each optimizer step; on several ranks, accumulate under `no_backward_sync`.
            model: Has no effect.
            **kwargs: For `Tensor.backward`.
        """
        self._launched().backward(tensor, weight, args, kwargs)

    def no_backward_sync(self, module: nn.Module, enabled: bool = True) -> AbstractContextManager[None]:
        """If `enabled`, backward passes in this block send no gradients. The next one outside it sends their sum.

        That holds for all prepared modules, and not only for this one.
        """
        if not isinstance(internals.uncompiled(module)[0], WrappedModule):
            raise TypeError("no_backward_sync takes the module that `setup` returned.")
        return self._launched().holding_gradients(enabled)

    def clip_gradients(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        clip_val: float | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor | None:
        """Clip the optimizer's whole, unscaled gradient, by value or by norm.

        Args:
            module: The prepared module.
            optimizer: The prepared optimizer.
            clip_val: The largest absolute value. Pass this or `max_norm`.
            max_norm: The largest norm.
            norm_type: The norm's order.
            error_if_nonfinite: Raise if the norm is NaN or infinite, except under a loss scaler, which skips that step.

        Returns:
            With `max_norm`, the norm before clipping.
        """
        step, module, optimizer = self._launched().step, unwrapped_module(module), unwrapped(optimizer)
        if clip_val is not None and max_norm is None:
            return step.clip(module, optimizer, "value", clip_val)
        if clip_val is not None or max_norm is None:
            raise MisconfigurationException("clip_gradients takes either `clip_val` or `max_norm`.")
        # An overflow is how a loss scaler finds its scale, and it skips that step.
        strict = error_if_nonfinite and not step.scaler
        return step.clip(module, optimizer, "norm", max_norm, norm_type=norm_type, error_if_nonfinite=strict)

    # Checkpoints.

    def save(
        self,
        path: Location,
        state: Mapping[str, Any],
        filter: saving.Filters | None = None,
        *,
        storage_options: Options = None,
    ) -> None:
        """Write a checkpoint atomically. Call it on every rank.

        It adds the random generators, the loss scaler, and gradients that no step has used yet.

        Args:
            path: A path or a URL.
            state: Modules, optimizers, prepared loaders, objects with a `state_dict`, lists and dicts of those, and
                plain values.
            filter: For a key of `state`, a function of an entry's name and value that says whether to keep it.
            storage_options: fsspec's options for the URL.
        """
        loop = self._launched()
        any_path(path, storage_options)
        _save_logs(self.loggers, self.is_global_zero)
        loop.end_epoch()
        checkpoint = saving.pack(state, filter or {}, loop.step, self._core.generators, loop.has_unused_gradients)
        self.strategy.save_checkpoint(self._core.ready_to_write(checkpoint), path)

    def load(
        self,
        path: Location,
        state: dict[str, Any] | None = None,
        strict: bool = True,
        *,
        weights_only: bool | None = None,
        storage_options: Options = None,
    ) -> dict[str, Any]:
        """Restore what `save` wrote, and return what else the file holds. Call it on every rank.

        Args:
            path: A path or a URL.
            state: Its objects are restored, and its other values replaced. What `save` added comes back only if it has
                an optimizer or a loader.
            strict: With False, the file may lack keys of `state`, and a module's keys need not match.
            weights_only: False lets the file run code as it loads, so pass it only for a file that you trust.
            storage_options: fsspec's options for the URL.
        """
        loop = self._launched()
        any_path(path, storage_options)
        live = {str(index): parameter for index, parameter in enumerate(loop.step.parameters())}
        checkpoint = self._core.with_shards(self.strategy.load_checkpoint(path, weights_only), path, live)
        if saving.unpack(checkpoint, {} if state is None else state, strict, loop.step, self._core.generators, path):
            loop.note_gradients()
        return {key: value for key, value in checkpoint.items() if not str(key).startswith("accel_")}

    def load_raw(
        self,
        path: Location,
        obj: Any,
        strict: bool = True,
        *,
        weights_only: bool | None = None,
        storage_options: Options = None,
    ) -> None:
        """Restore a module or an optimizer from a file that holds just its state dict.

        `strict`, `weights_only` and `storage_options` are as in `load`.
        """
        any_path(path, storage_options)
        step, raw = self._launched().step, self.strategy.load_checkpoint(path, weights_only)
        saving.unpack({"raw": raw}, {"raw": obj}, strict, step, self._core.generators, path)

    # Between ranks.

    def barrier(self, name: str | None = None) -> None:
        """Wait for all ranks. `name` has no effect."""
        self._launched()
        self.strategy.barrier(name)

    def broadcast(self, obj: T, src: int = 0) -> T:
        """The object of rank `src`."""
        self._launched()
        return self.strategy.broadcast(obj, src)

    def all_gather(self, data: Any, group: Any = None, sync_grads: bool = False) -> Any:
        """Stack each tensor in `data` over the ranks, in a new first dimension. One process gets it back unchanged.

        With `sync_grads`, gradients flow back to each rank. `group` must be None, or the group of all ranks.
        """
        return self._over_tensors(data, lambda tensor: self.strategy.all_gather(tensor, group, sync_grads))

    def all_cat(self, data: Any, sync_grads: bool = False) -> Any:
        """Join each tensor in `data` over the ranks along its first dimension, whose length may differ.

        Padding batches are left out. With `sync_grads`, gradients flow back to each rank.
        """
        return self._over_tensors(data, lambda tensor: self.strategy.all_cat(tensor, sync_grads))

    def all_reduce(self, data: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """Combine each tensor in `data` over the ranks, by the `reduce_op` "mean", "sum", "min" or "max".

        A tensor is changed in place, unless it needs a gradient or the result has another dtype. `group` must be None,
        or the group of all ranks.
        """

        def reduce(tensor: Tensor) -> Tensor:
            result = self.strategy.reduce(tensor, group, reduce_op)
            if result is not tensor and result.dtype == tensor.dtype and not tensor.requires_grad:
                return tensor.copy_(result)
            return result

        return self._over_tensors(data, reduce)

    def _over_tensors(self, data: Any, collective: Callable[[Tensor], Tensor]) -> Any:
        self._launched()
        return over_tensors(data, self.device, collective)

    @contextmanager
    def rank_zero_first(self, local: bool = False) -> Iterator[None]:
        """Rank 0, or with `local` each node's first rank, runs the block before the others do."""
        is_first = (self.local_rank if local else self.global_rank) == 0
        if not is_first:
            self.barrier()
        yield
        if is_first:
            self.barrier()

    # Output and callbacks.

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Print once on each node."""
        if self.local_rank == 0:
            safe_print(*args, **kwargs)

    @property
    def logger(self) -> Any:
        """The first logger, or None."""
        return self.loggers[0] if self.loggers else None

    def log(self, name: str, value: Any, step: int | None = None) -> None:
        """`log_dict` for one value, under the same `step`."""
        self.log_dict({name: value}, step)

    def log_dict(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Give rank 0's values to the loggers, under `step`. For a mean over the ranks, call `all_reduce` first."""
        if large := [name for name, value in metrics.items() if isinstance(value, Tensor) and value.numel() != 1]:
            raise MisconfigurationException(f"{large[0]!r} is a tensor of several numbers. Log its mean or its parts.")
        if self.loggers and self.is_global_zero:
            values = {name: value.item() if isinstance(value, Tensor) else value for name, value in metrics.items()}
            for logger in self.loggers:
                logger.log_metrics(values, step)

    def call(self, hook_name: str, *args: Any, **kwargs: Any) -> None:
        """Call the method of this name on each callback that has one, with those keyword arguments that it takes."""
        for callback in self._callbacks:
            if callable(method := getattr(callback, hook_name, None)):
                taken = inspect.signature(method).parameters
                takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values())
                method(*args, **{name: value for name, value in kwargs.items() if takes_all or name in taken})


Fabric = Engine


def _listed(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, (list, tuple)) else [given]


def _save_logs(loggers: list[Any], is_global_zero: bool, first_error: BaseException | None = None) -> None:
    close_all(loggers if is_global_zero else (), lambda logger: logger.save(), first_error)
