"""Manual optimization: the user's step calls backward and the optimizers, as in a loop on the Engine."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from accel.data.sources import Round
from accel.engine.optimizers import Closure
from accel.engine.step import weight_of
from accel.trainer.optimization import Optimization

if TYPE_CHECKING:
    from accel.trainer.run_state import RunState


class ManualOptimization(Optimization):
    def __init__(self, run: "RunState") -> None:
        self._precision = run.engine.precision
        if run.compiler is not None:  # They are called from inside the compiled step, and cannot be traced.
            names = ("manual_backward", "update", "clip")
            vars(self).update({name: torch.compiler.disable(getattr(self, name)) for name in names})
        super().__init__(run)

    def run_batch(self, batch: Any, batch_idx: int, deal: Round) -> tuple[Any, bool]:
        with self.taking_own_gradients(weight_of(deal)):
            returned = self.training_step(batch, batch_idx)
        if self.step.scaler:
            self.step.scaler.update()
        if isinstance(returned, Mapping):
            return dict(returned), True
        return {"loss": returned.detach()} if isinstance(returned, Tensor) else {}, True

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        progress, weight = self.progress, self.step.local.weight
        if weight:
            self.nonfinite.see(loss, progress.global_step, progress.epoch, progress.batch_idx)
        with self._precision.outside_forward():
            self.step.add_gradients(loss, weight, True, args, kwargs)
        for hook in self.after_backward:
            hook()

    def clip(self, optimizer: Optimizer, algorithm: str, limit: float) -> None:
        self.step.strategy.release_weights()
        super().clip(optimizer, algorithm, limit)

    def update(self, optimizer: Optimizer, closure: Closure | None, options: dict[str, Any]) -> Any:
        def in_precision() -> Any:
            with self._precision.forward_context():
                loss = closure and closure()
            self.step.strategy.release_weights()
            return loss

        self.step.strategy.release_weights()
        with self._precision.outside_forward():
            result = self.step.update_on_request(optimizer, closure and in_precision, options)
        self.progress.global_step += 1
        return result
