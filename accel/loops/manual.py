"""Manual optimization: the user's step calls backward and the optimizers, and the ranks follow along."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from accel.errors import MisconfigurationException
from accel.loops.optimization import Optimization
from accel.loops.sources import Round
from accel.loops.stepping import parameters_of

if TYPE_CHECKING:
    from accel.trainer import Trainer


class ManualOptimization(Optimization):
    def __init__(self, trainer: "Trainer", flags: Callable[[], tuple[float, ...]]) -> None:
        super().__init__(trainer, flags)
        self._weight = 1.0
        self._backward_passes = 0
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
        self._backward_passes += 1
        if self._weight:
            self.watch.see(loss, progress.global_step, progress.epoch, progress.batch_idx)
        if ranks > 1:
            total = sum(row[0] for row in self.strategy._share("manual_backward", self._weight))
            loss = loss * (self._weight * ranks / total)
        with self.trainer._precision.outside_forward():
            parameters = list(dict.fromkeys(parameters_of(*self.optimizers))) or list(self.module.parameters())
            self.run_backward(
                self.backward_pass(loss, *args, **kwargs), parameters, not self._weight, lambda: 1 / ranks
            )
            self.mark_step()
        for hook in self.after_backward:
            hook()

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
            self.strategy._share(f"the step of optimizer {self.optimizers.index(optimizer)}")
            if not self._backward_passes and any(p.grad is not None for p in parameters_of(optimizer)):
                raise MisconfigurationException(
                    "The ranks have not averaged these gradients. Call self.manual_backward, not loss.backward."
                )
        with self.trainer._precision.outside_forward():
            result = self.apply_step(optimizer, loss, again if closure else None, options)
        self.progress.global_step += 1
        return result
