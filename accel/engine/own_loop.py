"""What the Engine keeps track of while the user's own loop runs: its models, optimizers, batch and gradients."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from accel import internals
from accel.checkpoint.context import context
from accel.checkpoint.materialize import materialize, note_values
from accel.data.loaders import make_source
from accel.data.stream import Stream
from accel.distributed.graph import leaves_behind
from accel.engine.batch_weights import BatchWeights
from accel.engine.core import EngineCore
from accel.engine.loader import PreparedLoader
from accel.engine.optimizers import Closure, WrappedOptimizer
from accel.engine.step import as_scalar, checked_weight, is_on_device
from accel.engine.wrapped_module import WrappedModule
from accel.errors import MisconfigurationException
from accel.strategies.base import parameters_of


class OwnLoop:
    def __init__(self, core: EngineCore, after_update: Callable[..., None]) -> None:
        self._core, self._strategy, self._after_update = core, core.strategy, after_update
        context.use(core.strategy)
        self.step = core.start_training()
        self.step.local.active = True
        self.backward_passes = self.updates = self.waits = 0
        self._batches, self._syncs = BatchWeights(), True
        self._passes_at_update: dict[int, int] = {}
        """For each optimizer, how many backward passes there had been when it last stepped."""
        self._passes_at_next_update = 0
        """A guess: the next step has as many as the last."""
        self._step_hooks: dict[Optimizer, RemovableHandle] = {}

    # Setting up.

    def add_module(self, module: nn.Module, move_to_device: bool) -> WrappedModule:
        core, strategy = self._core, self._strategy
        module, compiler = internals.uncompiled(module)
        compiler = compiler or core.compiler
        if isinstance(module, WrappedModule) or module in self.step.modules:
            raise MisconfigurationException("This module has been set up already. Use the one that `setup` returned.")
        if not self.step.modules:  # A device that takes its seed from the host's follows one set after `launch` too.
            strategy.accelerator.setup_device(strategy.root_device)
        note_values(module)
        core.precision.convert_module(module)
        if not strategy.sharded:  # A sharding strategy fills the module once it has cut it up.
            materialize(module, strategy.root_device if move_to_device else torch.device("cpu"))
        if move_to_device:
            strategy.setup_module(module)
        elif strategy.world_size > 1 or strategy.sharded:
            if any(parameter.device != strategy.root_device for parameter in module.parameters()):
                raise MisconfigurationException("On several ranks a module must be on its rank's device. Let it move.")
            strategy.setup_module(module)
        core.synchronize_batchnorm(module)
        self.step.modules.append(module)
        self.step.watch_parameters()

        def prepare(method: Any, owner: nn.Module) -> Any:
            return strategy.wrap_step(compiler(method) if compiler else method, owner)

        device = strategy.root_device if move_to_device else next(module.parameters(), torch.empty(0)).device
        return WrappedModule(module, device, core.precision, prepare)

    def add_optimizer(self, optimizer: Optimizer, schedulers: list[Any]) -> WrappedOptimizer:
        if type(optimizer) is WrappedOptimizer or optimizer in self.step.optimizers:
            raise MisconfigurationException("This optimizer has been set up already. Use the one that was returned.")
        optimizer = self._core.fuse(optimizer, schedulers)
        self.step.set_optimizers([*self.step.optimizers, optimizer])
        self.step.share_outside_parameters(self.step.modules)
        return WrappedOptimizer(optimizer, self._update)

    def add_loader(self, loader: Any, deals: bool, move_to_device: bool) -> PreparedLoader:
        if isinstance(loader, PreparedLoader):
            raise MisconfigurationException("This loader has been set up already. Use the one that was returned.")
        strategy = self._strategy
        seeded_alike = strategy.communicator.all_equal("comparing seeds", torch.initial_seed())
        own_seed = 0 if seeded_alike else self.step.topology.replica

        def open_stream() -> Stream:
            return Stream(make_source(loader, strategy, deals, True, own_seed), strategy, 1.0, "", pad=True)

        return PreparedLoader(loader, open_stream, strategy, self, move_to_device)

    # What the loaders ask and tell.

    @property
    def work(self) -> int:
        return self.backward_passes + self.step.local.passes + self.updates

    def is_training(self) -> bool:
        return not self.step.modules or any(module.training for module in self.step.modules)

    def take_batch(self, iteration: object, weight: float) -> None:
        self._batches.give(iteration, weight)
        self._follow_batch()

    def drop_batch(self, iteration: object, exhausted: bool) -> None:
        self._batches.end(iteration, exhausted)
        self._follow_batch()

    def _follow_batch(self) -> None:
        self.step.local.weight = weight = self._batches.current
        self._strategy.is_padding = not weight

    def end_epoch(self) -> None:
        self._strategy.sync_buffers()  # An optimizer that was not set up has not done it.
        self.step.check_weights(self.step.modules)

    # The step.

    def backward(self, loss: Tensor, weight: Any, args: Any, kwargs: Any) -> None:
        step = self.step
        if not step.modules and not step.optimizers and step.topology.world_size > 1:
            raise MisconfigurationException("No model has been set up, so no gradient would be shared. Call `setup`.")
        if step.scaler:
            if not step.optimizers:
                raise MisconfigurationException(
                    "Under a loss scaler the Engine must know the optimizer. Pass it to `setup` or `setup_optimizers`."
                )
            step.scaler.update()  # Not at the step, since a second optimizer may yet use the same gradients.
        latest, oldest = self._batches.current, self._batches.use()
        if weight is None:
            weight, rival = latest, oldest
        else:  # A padding batch counts for nothing, whatever the loop says.
            weight, rival = self._given_weight(loss, weight) if latest or oldest else 0.0, None
        self.backward_passes += 1
        step.local.weight = latest if isinstance(weight, Tensor) else weight
        if not self._core.precision.changes_forward:
            return step.add_gradients(loss, weight, self._syncs, args, kwargs, rival)
        with self._core.precision.outside_forward():
            step.add_gradients(loss, weight, self._syncs, args, kwargs, rival)

    def _given_weight(self, loss: Tensor, weight: Any) -> float | Tensor:
        step = self.step
        if not is_on_device(weight):
            return checked_weight(weight, "backward got")
        if not self._may_leave_unread(loss):
            return step.read_weights(as_scalar(weight))[0]
        for optimizer in step.optimizers:  # The loop may step the one that it gave to `setup`.
            if optimizer not in self._step_hooks:
                self._step_hooks[optimizer] = optimizer.register_step_pre_hook(self._read_before_step)
        return as_scalar(weight)

    def _may_leave_unread(self, loss: Tensor) -> bool:
        """Only if another pass is likely to come, and no gradient of this one can be used unseen."""
        step = self.step
        is_alone = step.topology.world_size == 1 and not self._strategy.sharded
        # One process may accumulate without `no_backward_sync`.
        is_last = self._syncs and not (is_alone and self.backward_passes + 1 < self._passes_at_next_update)
        if is_last or step.searches or not step.unread.are_possible(loss):
            return False
        seen = parameters_of(*step.optimizers) if is_alone else step.parameters()
        trained = self._strategy.backward_parameters([each for each in step.parameters() if each.requires_grad])
        return set(self._strategy.backward_parameters(seen)).issuperset([*trained, *leaves_behind(loss)])

    def _read_before_step(self, *_: Any) -> None:
        self.step.read_weights()

    @contextmanager
    def holding_gradients(self, enabled: bool) -> Iterator[None]:
        syncs, self._syncs = self._syncs, not enabled
        try:
            yield
        finally:
            self._syncs = syncs

    def _update(self, optimizer: Optimizer, closure: Closure | None, options: dict[str, Any]) -> Any:
        while self._step_hooks:  # This step reads the weights itself, and is faster without hooks.
            self._step_hooks.popitem()[1].remove()
        if id(optimizer) not in self._passes_at_update:
            self._strategy.check_optimizers([optimizer])
        result = self.step.update_on_request(optimizer, closure, options)
        self._strategy.sync_buffers()
        self.updates += 1
        self._batches.use()  # A plain backward pass has not.
        if passes := self.backward_passes - max(self._passes_at_update.values(), default=0):
            self._passes_at_next_update = self.backward_passes + passes
        self._passes_at_update[id(optimizer)] = self.backward_passes
        self._after_update(optimizer=optimizer)
        return result

    # Checkpoints.

    @property
    def has_unused_gradients(self) -> bool:
        """Whether an optimizer has gradients that are newer than its last step."""
        waiting = [o for o in self.step.optimizers if self._passes_at_update.get(id(o), 0) < self.backward_passes]
        return self.step.has_unsynced_gradients or any(p.grad is not None for p in parameters_of(*waiting))

    def note_gradients(self) -> None:
        self.backward_passes += 1
