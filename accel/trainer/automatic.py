"""Automatic optimization: each step gets the gradient of the one big batch, however that was split."""

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from accel.data.sources import Round
from accel.engine.optimizers import parameters_of
from accel.errors import MisconfigurationException
from accel.notices import warn
from accel.strategies.base import scale_gradients
from accel.trainer.calls import overrides
from accel.trainer.module import Module
from accel.trainer.optimization import Optimization

if TYPE_CHECKING:
    from accel.trainer.trainer import Trainer

_NO_SKIPPING = (
    "training_step returned None, but {} every rank must run the backward pass. To skip a batch, return "
    "{{'loss': loss, 'weight': 0}}."
)
Batch = tuple[Any, int, Round]


class AutomaticOptimization(Optimization):
    """A loss of weight w goes backward as loss * w / (unit * size), with `size` the batches in a full window.

    `unit` is the largest weight so far in the window, so no loss is ever scaled up and float16 cannot overflow.
    The last pass of the window multiplies by unit * size / (the total weight on all ranks).
    """

    def __init__(self, trainer: "Trainer", flags: Callable[[], tuple[float, ...]]) -> None:
        super().__init__(trainer, flags)
        self._before_zero_grad = trainer._hooks.get("on_before_zero_grad")
        self._own_clipping = overrides(self.module, "configure_gradient_clipping", Module)
        self._batches: list[Batch] = []
        self._size, self._unit, self._weight, self._total_weight = 1, 0.0, 0.0, 0.0
        self._weighted_loss: Any = 0.0
        self._outputs: dict[str, Any] | None = None

    def take_optimizers(self) -> None:
        super().take_optimizers()
        self._optimizer = self.optimizers[0] if self.optimizers else None
        self._own_step = overrides(self.module, "optimizer_step", Module)
        self._own_zeroing = overrides(self.module, "optimizer_zero_grad", Module)
        self._own_zeroing |= overrides(self._optimizer, "zero_grad", Optimizer)
        self._keeps_batches = self._own_step or bool(self._takes_closure)

    def run_batch(self, batch: Any, batch_idx: int, deal: Round) -> tuple[Any, bool]:
        if not self.batches_in_window:
            self._size = self.trainer.accumulate_grad_batches
            self._batches.clear()
        opens, closes = not self.batches_in_window, deal.last or self.batches_in_window + 1 >= self._size
        self.batches_in_window = 0 if closes else self.batches_in_window + 1
        current = batch, batch_idx, deal
        if self._keeps_batches:
            self._batches.append(current)
        self._outputs = None
        if not closes:
            self._accumulate(current, opens, False)
            return self._outputs, False

        def closure() -> Tensor | None:
            if self._outputs is None:
                self._accumulate(current, opens, True)
                return self._window_loss()
            return self._evaluate_again()

        if self._own_step and self._optimizer is not None:
            self.module.optimizer_step(self.progress.epoch, batch_idx, self.wrapped[0], closure)
            if self._outputs is None:
                raise MisconfigurationException("optimizer_step must call optimizer.step(closure=optimizer_closure).")
        else:
            self.step(self._optimizer, closure, {})
        if self.scaler:
            self.scaler.update()
        return self._outputs, True

    def step(self, optimizer: Any, closure: Callable[[], Any] | None, options: dict[str, Any]) -> Any:
        loss = closure() if closure else None
        self.stepped = False
        if self._total_weight and optimizer is not None:
            loss = self.apply_step(optimizer, loss, closure, options)
        self.progress.global_step += 1
        return loss

    def prepare_gradients(self, optimizer: Optimizer) -> None:
        super().prepare_gradients(optimizer)
        value, algorithm = self.trainer.gradient_clip_val, self.trainer.gradient_clip_algorithm
        if value or self._own_clipping:
            self.module.configure_gradient_clipping(
                optimizer, gradient_clip_val=value, gradient_clip_algorithm=algorithm
            )

    def _accumulate(self, current: Batch, opens: bool, closes: bool) -> None:
        batch, batch_idx, deal = current
        progress = self.progress
        loss, weight = self._read(self.training_step(batch, batch_idx), deal)
        if self._optimizer is None:
            return
        parameters = parameters_of(self._optimizer)
        if opens:
            self._open_window(self._optimizer, parameters, batch_idx)
        self._weight += weight
        self._raise_unit(weight, parameters, loss is None)
        run = None
        if loss is not None:
            if weight:
                self.watch.see(loss, progress.global_step, progress.epoch, batch_idx)
                if self.searches:
                    self._weighted_loss += loss.detach().double() * weight
            divisor = self._size * self._unit / weight if weight else math.inf
            run = self.backward_pass(loss if divisor == 1 else loss / divisor)
        factor = self._size * self._unit / (self._total_weight or math.inf) if closes else None
        self.run_backward(run, parameters, not weight, factor)
        self.mark_step()
        for hook in self.after_backward if run else ():
            hook()

    def _open_window(self, optimizer: Optimizer, parameters: list[Tensor], batch_idx: int) -> None:
        self._unit = self._weight = self._weighted_loss = 0.0
        for hook in self._before_zero_grad:
            hook(optimizer)
        if self._own_zeroing:
            self.module.optimizer_zero_grad(self.progress.epoch, batch_idx, optimizer)
        else:  # All that torch's `zero_grad` does, at a tenth of its cost.
            for parameter in parameters:
                parameter.grad = None

    def _read(self, returned: Any, deal: Round) -> tuple[Tensor | None, float]:
        """The loss and its weight."""
        if isinstance(returned, Mapping) and "loss" in returned:
            loss, weight, self._outputs = returned["loss"], returned.get("weight"), dict(returned)
        else:
            loss, weight, self._outputs = returned, None, {}
        if loss is None:
            if self.strategy.sharded:
                raise MisconfigurationException(_NO_SKIPPING.format("under FSDP"))
            return None, 0.0
        if not isinstance(loss, Tensor):
            raise MisconfigurationException(
                f"training_step returned a {type(loss).__name__}. Return the loss tensor, a dict with 'loss', or None."
            )
        self._outputs["loss"] = loss.detach()
        weight = float(weight) if weight is not None else 1.0 if deal.samples is None else float(deal.samples)
        if not 0 <= weight < math.inf:
            raise MisconfigurationException(f"training_step returned weight={weight}. It must be finite, from 0 up.")
        return loss, weight if deal.present else 0.0

    def _raise_unit(self, weight: float, parameters: list[Tensor], skips: bool) -> None:
        self._total_weight, weights, squares, skipping, *self.shared = self.strategy.communicator.sum(
            "a training step", self._weight, weight, weight**2, skips, *self.flags()
        )
        if self.strategy.communicates_in_backward and 0 < skipping < self.strategy.world_size:
            raise MisconfigurationException(_NO_SKIPPING.format("with sync_batchnorm or sync_grads"))
        unit = max(self._unit, squares / weights if weights != weight else weight)
        if self._unit and unit != self._unit:
            scale_gradients(self.strategy.accumulating_parameters(parameters), self._unit / unit)
        self._unit = unit

    def _window_loss(self) -> Tensor | None:
        assert self._outputs is not None
        if not self.searches or not self._total_weight:
            return self._outputs.get("loss")
        like = parameters_of(self._optimizer)[0]
        own = like.new_zeros(()) + self._weighted_loss / (self._weight or 1)
        return self.mean_over_ranks(own.detach().to(like.dtype), self._weight)

    def _evaluate_again(self) -> Tensor | None:
        """The whole window, at the weights that the optimizer is trying. Only the first evaluation is logged."""
        if self.scaler:
            raise MisconfigurationException(
                "A closure cannot run twice under a loss scaler. Use precision='bf16-mixed'."
            )
        metrics, outputs = self.trainer._metrics, self._outputs
        muted, metrics.muted = metrics.muted, True
        for index, batch in enumerate(self._batches):
            self._accumulate(batch, index == 0, index == len(self._batches) - 1)
        loss = self._window_loss()
        metrics.muted, self._outputs = muted, outputs
        return loss

    def step_schedulers(self, interval: str, plateau: bool) -> None:
        for config in self.trainer.lr_scheduler_configs:
            if config.interval != interval or config.reduce_on_plateau != plateau:
                continue
            done = math.ceil(self.progress.batch_idx / self._size) if interval == "step" else self.progress.epoch + 1
            if done % config.frequency or (interval == "step" and not self.stepped):
                continue
            metric = self.trainer.callback_metrics.get(config.monitor or "") if plateau else None
            if plateau and metric is None:
                known = sorted(self.trainer.callback_metrics)
                message = f"The plateau scheduler watches {config.monitor!r}, but only {known} have been logged."
                if config.strict:
                    raise MisconfigurationException(
                        f"{message} Log it, or match `frequency` to the validation cadence."
                    )
                warn(message)
            else:  # Each rank's scheduler must see the same value, or their learning rates would part.
                metric = (
                    self.strategy.communicator.broadcast("a plateau's metric", metric.cpu())
                    if metric is not None
                    else None
                )
                self.module.lr_scheduler_step(config.scheduler, metric)

    def window_state(self) -> dict[str, Any] | None:
        if not self.batches_in_window or self._optimizer is None:
            return None
        gradients = [p.grad for p in self.strategy.accumulating_parameters(parameters_of(self._optimizer))]
        return {"unit": self._unit, "weight": self._weight, "size": self._size, "gradients": gradients}

    def restore_window(self, shares: list[dict[str, Any]], batches: int) -> None:
        self.batches_in_window, self._size = batches, self.trainer.accumulate_grad_batches
        self._unit = max((share["unit"] for share in shares), default=0.0)
        self._weight = sum(share["weight"] for share in shares)
        parameters = self.strategy.accumulating_parameters(parameters_of(self._optimizer))
        for share in filter(lambda share: share["weight"], shares):
            scale = share["unit"] * share["size"] / (self._unit * self._size)
            for parameter, gradient in zip(parameters, share["gradients"], strict=True):
                if gradient is not None:
                    gradient = gradient.to(parameter.device, parameter.dtype) * scale
                    parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient
