"""Manual optimization: the user's step calls backward and the optimizers, and the ranks follow along."""

import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from accel.data.sources import Round
from accel.engine.optimizers import parameters_of
from accel.trainer.optimization import Optimization

if TYPE_CHECKING:
    from accel.trainer.trainer import Trainer


class ManualOptimization(Optimization):
    def __init__(self, trainer: "Trainer", flags: Callable[[], tuple[float, ...]]) -> None:
        super().__init__(trainer, flags)
        self._weight = 1.0
        self._averaged: dict[Tensor, weakref.ref[Tensor]] = {}
        if trainer._compiler is not None:  # They are called from inside the compiled step, and cannot be traced.
            names = ("manual_backward", "step", "clip")
            vars(self).update({name: torch.compiler.disable(getattr(self, name)) for name in names})

    def run_batch(self, batch: Any, batch_idx: int, deal: Round) -> tuple[Any, bool]:
        self._weight = 0.0 if not deal.present else 1.0 if deal.samples is None else float(deal.samples)
        returned = self.training_step(batch, batch_idx)
        if self.scaler:
            self.scaler.update()
        if isinstance(returned, Mapping):
            return dict(returned), True
        return {"loss": returned.detach()} if isinstance(returned, Tensor) else {}, True

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """The weights go into the loss and ranks average plainly, which leaves earlier gradients as they are."""
        ranks, progress = self.strategy.world_size, self.progress
        if self._weight:
            self.watch.see(loss, progress.global_step, progress.epoch, progress.batch_idx)
        if ranks > 1:
            (total,) = self.strategy.communicator.sum("manual_backward", self._weight)
            loss = loss * (self._weight * ranks / total)
        with self.trainer._precision.outside_forward():
            parameters = list(dict.fromkeys(parameters_of(*self.optimizers))) or list(self.module.parameters())
            self.run_backward(self.backward_pass(loss, *args, **kwargs), parameters, not self._weight, 1 / ranks)
            self.mark_step()
        if ranks > 1:
            self._averaged = {each: weakref.ref(each.grad) for each in parameters if each.grad is not None}
        for hook in self.after_backward:
            hook()

    def _average_stray_gradients(self, optimizer: Optimizer) -> None:
        """Gradients from `loss.backward()` or an assignment are each rank's own, so the weights would part."""
        parameters, averaged = parameters_of(optimizer), self._averaged
        stray = [p for p in parameters if p.grad is not None and not (p in averaged and averaged[p]() is p.grad)]
        what = f"the step of optimizer {self.optimizers.index(optimizer)}"
        total, strays = self.strategy.communicator.sum(what, self._weight, len(stray))
        if strays:
            for parameter in () if self._weight else parameters:
                parameter.grad = None
            self.run_backward(None, parameters, False, self._weight / total)

    def step(self, optimizer: Optimizer, closure: Callable[[], Any] | None, options: dict[str, Any]) -> Any:
        def evaluate() -> Any:
            loss = closure() if closure else None
            if self.searches and isinstance(loss, Tensor):
                return self.mean_over_ranks(loss.detach(), self._weight)
            return loss

        def again() -> Any:
            with self.trainer._precision.forward_context():
                return evaluate()

        loss = evaluate()
        if self.strategy.world_size > 1:
            self._average_stray_gradients(optimizer)
        with self.trainer._precision.outside_forward():
            result = self.apply_step(optimizer, loss, again if closure else None, options)
        self.progress.global_step += 1
        return result
