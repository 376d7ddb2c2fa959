"""What automatic and manual optimization share: the Engine's step, wired to the Trainer's optimizers and hooks."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from accel.data.sources import Round
from accel.engine.accumulation import Window
from accel.engine.optimizers import Closure, WrappedOptimizer, unwrapped
from accel.engine.plan import forward_only
from accel.engine.precision import dtype_of
from accel.errors import MisconfigurationException
from accel.trainer.calls import fitted
from accel.trainer.nonfinite import LossWatch
from accel.trainer.steps import prepare_step, timed

if TYPE_CHECKING:
    from accel.trainer.run_state import RunState


class Optimization(ABC):
    def __init__(self, run: "RunState") -> None:
        self.run, self.trainer, self.module, self.progress = run, run.trainer, run.module, run.progress
        self.step = step = run.engine.start_training()
        self.window = Window(step, dtype_of(run.engine.plan.precision))
        """Under manual optimization it stays empty."""
        self.nonfinite = LossWatch(run.strategy.global_rank if run.strategy.world_size > 1 else None)
        self.training_step = prepare_step(run, "training_step", lambda method: fitted(method, 2))
        self.after_backward = run.hooks.get("on_after_backward")
        step.before_backward = run.hooks.get("on_before_backward")
        step.before_update = run.hooks.get("on_before_optimizer_step")
        step.time_with(partial(timed, run))
        self.take_optimizers()
        if run.engine.may_join_step and not run.module.automatic_optimization:
            run.engine.announce(forward_only("under manual optimization, training_step runs the optimizers"))

    def take_optimizers(self) -> None:
        """Called again when a hook has replaced one."""
        self.trainer.optimizers = list(map(unwrapped, self.trainer.optimizers))
        self.step.set_optimizers(self.trainer.optimizers)
        # Under manual optimization the user may update by hand what no optimizer holds.
        self.step.modules = [] if self.trainer.optimizers and self.module.automatic_optimization else [self.module]
        self.step.share_outside_parameters([self.module])
        toggle = self.module.toggled_optimizer
        self.wrapped: list[Any] = [WrappedOptimizer(each, self.update, toggle) for each in self.trainer.optimizers]

    @abstractmethod
    def run_batch(self, batch: Any, batch_idx: int, deal: Round) -> tuple[Any, bool]:
        """Train on one batch. Returns the step's outputs, and whether the batch closed its accumulation window."""

    @abstractmethod
    def update(self, optimizer: Optimizer, closure: Closure | None, options: dict[str, Any]) -> Any:
        """`step` of a wrapped optimizer."""

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        raise MisconfigurationException("manual_backward needs `self.automatic_optimization = False`.")

    def clip(self, optimizer: Optimizer, algorithm: str, limit: float) -> None:
        self.step.clip(self.module, optimizer, algorithm, limit)

    @contextmanager
    def taking_own_gradients(self, weight: float, active: bool = True) -> Iterator[None]:
        """In this block, a plain `loss.backward()` counts by this weight."""
        local = self.step.local
        self.step.watch_parameters()
        local.weight, local.active = weight, active
        try:
            yield
        finally:
            local.active = False

    @contextmanager
    def refusing_own_gradients(self, reason: str) -> Iterator[None]:
        local = self.step.local
        local.watch(self.step.parameters())
        obstacle, local.obstacle, local.active = local.obstacle, reason, True
        try:
            yield
        finally:
            local.obstacle, local.active = obstacle, False
