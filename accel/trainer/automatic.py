"""Automatic optimization: the Trainer runs the backward pass and the optimizer around the user's `training_step`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from accel.data.sources import Round
from accel.engine.optimizers import Closure, zero_grad
from accel.engine.step import as_scalar, checked_weight, is_on_device, weight_of
from accel.errors import MisconfigurationException
from accel.notices import warn
from accel.strategies.base import parameters_of
from accel.trainer.calls import overrides
from accel.trainer.compiled import CompiledStep
from accel.trainer.module import Module
from accel.trainer.optimization import Optimization

if TYPE_CHECKING:
    from accel.trainer.run_state import RunState

_OWN_BACKWARD = "Use torch.autograd.grad, add that loss to the one returned, or set `automatic_optimization = False`."


class AutomaticOptimization(Optimization):
    def __init__(self, run: "RunState", flags: Callable[[], tuple[float, ...]]) -> None:
        super().__init__(run)
        self._flags = flags if run.strategy.world_size > 1 else tuple  # One rank sends none.
        self._before_zero_grad = run.hooks.get("on_before_zero_grad")
        self._own_step, self._own_zeroing, self._own_clipping = (
            overrides(run.module, name, Module)
            for name in ("optimizer_step", "optimizer_zero_grad", "configure_gradient_clipping")
        )
        if self.step.before_update and run.strategy.world_size > 1 and not run.strategy.sharded:
            self.step.before_update = [partial(self._call_sharing_gradients, self.step.before_update)]
        self.step.before_update.append(self._clip)
        self.window.weighs_gradients = bool(run.hooks.of_users("on_before_backward", "backward"))
        self.window.shows_gradients = bool(self.after_backward)
        self._batches: list[tuple[Any, int, Round]] = []
        """The window's batches, kept only for an optimizer that may evaluate them again."""
        self._weighted_loss = 0.0
        self._outputs: dict[str, Any] | None = None
        self._has_begun = False
        self._compiled = CompiledStep(run, self.training_step) if run.engine.compiles_step else None
        if self._compiled:
            self.training_step = self._compiled.training_step

    def run_batch(self, batch: Any, batch_idx: int, deal: Round) -> tuple[Any, bool]:
        opens, closes = self.window.add_batch(self.trainer.accumulate_grad_batches, deal.last)
        optimizer, self._outputs = self._optimizer, None
        if self._compiled and self._run_whole_step(self._compiled, optimizer, batch, batch_idx, deal):
            return self._outputs, True
        if opens:
            self._batches.clear()
        if needs_closure := self._own_step or self.step.may_call_closure(optimizer):
            self._batches.append((batch, batch_idx, deal))
        if closes and needs_closure:
            self._step_with_closure(optimizer, batch, batch_idx, deal, opens)
        else:
            self._forward_and_backward(batch, batch_idx, deal, opens, closes)
            if closes:
                self.update(optimizer, None, {})
        if closes and self.step.scaler:
            self.step.scaler.update()
        return self._outputs, closes

    def _step_with_closure(self, optimizer: Any, batch: Any, batch_idx: int, deal: Round, opens: bool) -> None:
        def closure() -> Tensor | None:
            if self._outputs is not None:
                return self._evaluate_again()
            self._forward_and_backward(batch, batch_idx, deal, opens, True)
            return self._window_loss()

        if self._own_step and optimizer is not None:
            self.module.optimizer_step(self.progress.epoch, batch_idx, self.wrapped[0], closure)
            if self._outputs is None:
                raise MisconfigurationException("optimizer_step must call optimizer.step(closure=optimizer_closure).")
        else:
            self.update(optimizer, closure, {})

    def _run_whole_step(self, compiled: CompiledStep, optimizer: Any, batch: Any, batch_idx: int, deal: Round) -> bool:
        """False if the update is still to come. `training_step` then gives what the program has computed."""
        window, progress, weight = self.window, self.progress, weight_of(deal)
        if not compiled.begin(optimizer, window.size == window.batches_in_last == 1 and weight > 0):
            return False
        if (outputs := compiled.whole_step(batch, batch_idx)) is None:
            return False
        window.weight = window.total_weight = weight
        self._outputs, self.step.updated, self._has_begun = outputs, True, True
        self.nonfinite.see(outputs["loss"], progress.global_step, progress.epoch, batch_idx)
        progress.global_step += 1
        return True

    def _forward_and_backward(self, batch: Any, batch_idx: int, deal: Round, opens: bool, closes: bool) -> None:
        loss, weight = self._read(self._call_training_step(batch, batch_idx), deal)
        if (optimizer := self._optimizer) is None:
            return
        if opens:
            self._open_window(optimizer, batch_idx)
        if isinstance(weight, Tensor) and loss is not None and not closes and self.window.may_leave_unread(loss):
            counted = loss.detach().masked_fill(weight == 0, 0)
            self.nonfinite.see(counted, self.progress.global_step, self.progress.epoch, batch_idx)
            self.window.backward_unread(loss, weight, parameters_of(optimizer))
        else:
            if isinstance(weight, Tensor) or self.step.searches:
                weight = self._count_on_host(loss, weight)
            if loss is not None and weight:
                self.nonfinite.see(loss, self.progress.global_step, self.progress.epoch, batch_idx)
            self.window.backward(loss, weight, parameters_of(optimizer), closes, self._flags() if closes else ())
        if loss is not None and self.after_backward:
            # A backward pass in these hooks counts. Inside the window, its gradients go with the next ones.
            with self.taking_own_gradients(self.window.weight, closes or bool(self.step.scaler)):
                for hook in self.after_backward:
                    hook()

    def _count_on_host(self, loss: Tensor | None, weight: float | Tensor) -> float:
        """The weight's value. A line search needs the loss too, which comes with the same wait for the device."""
        losses = [as_scalar(loss)] if loss is not None and self.step.searches else []
        if isinstance(weight, Tensor):
            number, *values = self.window.read(weight, *(each.to(weight.device) for each in losses))
            weight = checked_weight(number, "training_step returned")
        else:
            values = [each.item() for each in losses]
        if values and weight:
            self._weighted_loss += values[0] * weight  # On the host, since some devices lack float64.
        return weight

    def update(self, optimizer: Any, closure: Closure | None, options: dict[str, Any]) -> Any:
        loss = closure() if closure else None
        self.step.updated = False
        if self.window.total_weight and optimizer is not None:
            if self._compiled and self._compiled.update():
                self.step.updated = True
            else:
                loss = self.step.update(optimizer, loss, closure, options)
        self.progress.global_step += 1
        return loss

    @property
    def _optimizer(self) -> Optimizer | None:
        return self.step.optimizers[0] if self.step.optimizers else None

    def _call_training_step(self, batch: Any, batch_idx: int) -> Any:
        """Gradients are cleared after a window's first step, so its own backward pass would count only in others."""
        if self.window.size > 1 or self.window.batches_in_last > 1:  # A resume may have shrunk the window.
            self._has_begun = True  # If the window shrinks later, the gradients there are the last step's.
            with self.refusing_own_gradients(f"in training_step, which spoils accumulated gradients. {_OWN_BACKWARD}"):
                return self.training_step(batch, batch_idx)
        returned = self.training_step(batch, batch_idx)
        if not self._has_begun:
            self._has_begun = True
            if any(parameter.grad is not None for parameter in self.step.parameters()):
                warn(f"training_step made gradients of its own, which are cleared before the step. {_OWN_BACKWARD}")
        return returned

    def _read(self, returned: Any, deal: Round) -> tuple[Tensor | None, float | Tensor]:
        """The loss and its weight, which is a tensor if it is on the device."""
        if isinstance(returned, Mapping) and "loss" in returned:
            loss, weight, self._outputs = returned["loss"], returned.get("weight"), dict(returned)
        else:
            loss, weight, self._outputs = returned, None, {}
        if loss is None:
            return None, 0.0
        if not isinstance(loss, Tensor):
            raise MisconfigurationException(
                f"training_step returned a {type(loss).__name__}. Return the loss tensor, a dict with 'loss', or None."
            )
        self._outputs["loss"] = loss.detach()
        if weight is not None and is_on_device(weight):
            return loss, as_scalar(weight) if deal.present else 0.0
        weight = weight_of(deal) if weight is None else checked_weight(weight, "training_step returned")
        return loss, weight if deal.present else 0.0

    def _open_window(self, optimizer: Optimizer, batch_idx: int) -> None:
        self.window.reset()
        self._weighted_loss = 0.0
        for hook in self._before_zero_grad:
            hook(optimizer)
        if self._own_zeroing:
            self.module.optimizer_zero_grad(self.progress.epoch, batch_idx, optimizer)
        else:
            zero_grad(optimizer)

    def _call_sharing_gradients(self, hooks: list[Callable[[Optimizer], None]], optimizer: Optimizer) -> None:
        local = self.step.local
        obstacle, local.obstacle = local.obstacle, None  # The gradients have been unscaled.
        with self.taking_own_gradients(self.window.weight):
            for hook in hooks:
                hook(optimizer)
        local.obstacle = obstacle

    def _clip(self, optimizer: Optimizer) -> None:
        value, algorithm = self.trainer.gradient_clip_val, self.trainer.gradient_clip_algorithm
        if value or self._own_clipping:
            self.module.configure_gradient_clipping(
                optimizer, gradient_clip_val=value, gradient_clip_algorithm=algorithm
            )

    # For optimizers that evaluate the loss themselves.

    def _window_loss(self) -> Tensor | None:
        assert self._outputs is not None
        if not self.step.searches or not self.window.total_weight:
            return self._outputs.get("loss")
        own = parameters_of(self._optimizer)[0].new_full((), self._weighted_loss / (self.window.weight or 1))
        return self.step.mean_over_replicas(own, self.window.weight)

    def _evaluate_again(self) -> Tensor | None:
        """The whole window, at the weights that the optimizer is trying. Only the first evaluation is logged."""
        if self.step.scaler:
            raise MisconfigurationException(
                "A closure cannot run twice under a loss scaler. Use precision='bf16-mixed'."
            )
        if len(self._batches) < self.window.batches_in_last:
            raise MisconfigurationException(
                "The optimizer evaluates its whole accumulation window again, and the checkpoint is from the middle of "
                "one. Resume from a checkpoint that was saved at an optimizer step."
            )
        metrics, outputs = self.run.metrics, self._outputs
        muted, metrics.muted = metrics.muted, True
        for index, batch in enumerate(self._batches):
            self._forward_and_backward(*batch, index == 0, index == len(self._batches) - 1)
        loss = self._window_loss()
        metrics.muted, self._outputs = muted, outputs
        return loss
