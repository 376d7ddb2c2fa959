"""What automatic and manual optimization share: the optimizers, the step, and the schedulers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from accel.data.sources import Round
from accel.engine import fusion
from accel.engine.nonfinite import LossWatch
from accel.engine.optimizers import (
    LossScaler,
    WrappedOptimizer,
    check_clipping,
    searches,
    takes_closure,
    unwrapped,
)
from accel.engine.zero_weight import clearing_nans, discarding_gradients
from accel.errors import MisconfigurationException
from accel.trainer.calls import fitted
from accel.trainer.steps import prepare_step, timed

if TYPE_CHECKING:
    from accel.trainer.trainer import Trainer


class Optimization(ABC):
    batches_in_window = 0
    stepped = True
    """False after a step that the loss scaler, or a total weight of zero, called off."""
    shared: list[float] | None = None
    """Each rank's weight and then its flags, if they travelled with this step's gradients."""

    def __init__(self, trainer: "Trainer", flags: Callable[[], tuple[float, ...]]) -> None:
        self.trainer, self.module, self.strategy = trainer, trainer.lightning_module, trainer.strategy
        self.progress, self.flags = trainer._progress, flags
        self.mark_step = trainer.accelerator.mark_step
        self.watch = LossWatch(trainer.global_rank if trainer.world_size > 1 else None)
        self.scaler = None
        if trainer.plan.loss_scaling:
            self.scaler = LossScaler(trainer.accelerator.grad_scaler(self.strategy.root_device))
        self.take_optimizers()
        self.training_step = prepare_step(trainer, "training_step", lambda step: fitted(step, 2))
        self.run_backward = timed(trainer, "backward", self._backward)
        self._run_step = timed(trainer, "optimizer", fusion.step)
        self.before_backward = trainer._hooks.get("on_before_backward")
        self.after_backward = trainer._hooks.get("on_after_backward")
        self._before_step = trainer._hooks.get("on_before_optimizer_step")

    def take_optimizers(self) -> None:
        self.trainer.optimizers = list(map(unwrapped, self.trainer.optimizers))
        self.optimizers = list(self.trainer.optimizers)
        self.wrapped: list[Any] = [WrappedOptimizer(optimizer, self) for optimizer in self.optimizers]
        self._takes_closure = {id(optimizer) for optimizer in self.optimizers if takes_closure(optimizer)}
        self.searches = any(map(searches, self.optimizers))
        if self.searches and (self.scaler or self.strategy.sharded):
            raise MisconfigurationException(
                "An optimizer that evaluates the loss again, such as LBFGS, works neither with a loss scaler nor with "
                "FSDP. Use precision='bf16-mixed' or '32-true', and strategy='ddp'."
            )

    @abstractmethod
    def run_batch(self, batch: Any, batch_idx: int, deal: Round) -> tuple[Any, bool]:
        """Train on one batch. Returns the step's outputs, and whether the batch closed its accumulation window."""

    @abstractmethod
    def step(self, optimizer: Optimizer, closure: Callable[[], Any] | None, options: dict[str, Any]) -> Any:
        """`step` of a wrapped optimizer."""

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        raise MisconfigurationException("manual_backward needs `self.automatic_optimization = False`.")

    def backward_pass(self, loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.scaler:
            loss = self.scaler.scaler.scale(loss)
        for hook in self.before_backward:
            hook(loss)
        return loss, lambda: self.strategy.backward(loss, None, *args, **kwargs)

    def _backward(self, run: Any, parameters: list[Tensor], void: bool, factor: float | None) -> None:
        with ExitStack() as stack:
            if factor is not None:
                stack.enter_context(self.strategy.reducing_gradients(parameters, factor))
            if run and void:
                alone = self.strategy.world_size == 1
                stack.enter_context(discarding_gradients(parameters) if alone else clearing_nans(run[0], parameters))
            if run:
                run[1]()

    def prepare_gradients(self, optimizer: Optimizer) -> None:
        if self.scaler:
            self.scaler.unscale(optimizer)
        for hook in self._before_step:
            hook(optimizer)

    def apply_step(
        self, optimizer: Optimizer, loss: Any, again: Callable[[], Any] | None, options: dict[str, Any]
    ) -> Any:
        """Step on the gradients that are there. If the optimizer calls its closure twice, `again` makes new ones."""
        self.prepare_gradients(optimizer)
        self.stepped = self.scaler is None or self.scaler.allows_step(optimizer)
        if not self.stepped:
            return None
        if again is not None and id(optimizer) in self._takes_closure:
            unread = [loss]

            def closure() -> Any:
                if unread:
                    return unread.pop()
                with torch.enable_grad():
                    loss = again()
                self.prepare_gradients(optimizer)
                return loss

            options = {**options, "closure": closure}
        returned = self._run_step(optimizer, options)
        self.mark_step()
        return loss if returned is None else returned

    def mean_over_ranks(self, loss: Tensor, weight: float) -> Tensor:
        """A line search must see one loss on all ranks, or they would take different numbers of steps."""
        if self.strategy.world_size == 1:
            return loss
        sums = self.strategy.communicator.sum("a closure's loss", loss.item() * weight if weight else 0.0, weight)
        return loss.new_tensor(sums[0] / sums[1])

    def clip(self, optimizer: Optimizer, value: float | None, algorithm: str | None) -> None:
        check_clipping(value, algorithm)
        value = self.trainer.gradient_clip_val if value is None else value
        if not value:
            return
        optimizer = unwrapped(optimizer)
        if self.scaler:
            self.scaler.unscale(optimizer)
        if (algorithm or self.trainer.gradient_clip_algorithm or "norm").lower() == "norm":
            self.strategy.clip_gradients_norm(self.module, optimizer, value)
        else:
            self.strategy.clip_gradients_value(self.module, optimizer, value)

    def step_schedulers(self, interval: str, plateau: bool) -> None:
        """Under manual optimization the user steps them."""

    def window_state(self) -> dict[str, Any] | None:
        """The gradients of an unfinished accumulation window."""
        return None

    def restore_window(self, shares: list[dict[str, Any]], batches: int) -> None: ...
