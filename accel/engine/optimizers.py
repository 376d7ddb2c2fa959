"""From finished gradients to an optimizer step: unscaling, hooks, clipping and closures."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import LBFGS, Optimizer

from accel.errors import MisconfigurationException
from accel.strategies.base import parameters_of

if TYPE_CHECKING:
    from accel.trainer.optimization import Optimization


def searches(optimizer: Optimizer) -> bool:
    """Whether the optimizer evaluates the loss again inside its step, and decides by its value."""
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return isinstance(optimizer, LBFGS) or (closure is not None and closure.default is closure.empty)


def takes_closure(optimizer: Optimizer) -> bool:
    """torch's own optimizers, but for LBFGS, would only call it once, which has been done."""
    if type(optimizer).__module__.startswith("torch.optim") and not isinstance(optimizer, LBFGS):
        return False
    return "closure" in inspect.signature(optimizer.step).parameters


class LossScaler:
    """torch's GradScaler, asked whether to step instead of being left to do it."""

    def __init__(self, scaler: torch.amp.GradScaler) -> None:
        self.scaler = scaler
        self._unscaled: dict[int, _StandIn] = {}
        self._used: list[_StandIn] = []  # The scaler knows them by id, so they must live until it is updated.

    def unscale(self, optimizer: Optimizer) -> None:
        if id(optimizer) not in self._unscaled:
            self._unscaled[id(optimizer)] = stand_in = _StandIn(optimizer)
            self._used.append(stand_in)
            self.scaler.unscale_(stand_in)  # type: ignore[arg-type]

    def allows_step(self, optimizer: Optimizer) -> bool:
        """Whether the unscaled gradients are finite. This waits for the device."""
        stand_in = self._unscaled.pop(id(optimizer))
        if not any(parameter.grad is not None for parameter in parameters_of(optimizer)):
            self._used.remove(stand_in)
            return False
        self.scaler.step(stand_in)  # type: ignore[arg-type]
        return stand_in.stepped

    def update(self) -> None:
        """Once per batch, since all of a batch's losses were scaled alike."""
        if self._used:
            self.scaler.update()
            self._used.clear()
            self._unscaled.clear()


class _StandIn:
    def __init__(self, optimizer: Optimizer) -> None:
        self.param_groups = optimizer.param_groups
        self.stepped = False

    def step(self) -> None:
        self.stepped = True


class WrappedOptimizer:
    """What `self.optimizers()` gives: the optimizer, with a `step` that goes through the Trainer."""

    optimizer: Optimizer
    _optimization: "Optimization"

    def __init__(self, optimizer: Optimizer, optimization: "Optimization") -> None:
        vars(self).update(optimizer=optimizer, _optimization=optimization)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.optimizer)  # For `isinstance`, which schedulers and users' code ask.

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("optimizer"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "step":  # A scheduler wraps it, and would make ours call itself.
            vars(self)[name] = value
        else:
            setattr(self.optimizer, name, value)

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        return self._optimization.step(self.optimizer, closure, kwargs)

    @contextmanager
    def toggle_model(self, sync_grad: bool = True) -> Iterator[None]:
        """`toggle_optimizer` for a block. Gradients are averaged at each backward pass, whatever `sync_grad` says."""
        with self._optimization.module.toggled_optimizer(self.optimizer):
            yield


def unwrapped(optimizer: Any) -> Optimizer:
    return optimizer.optimizer if type(optimizer) is WrappedOptimizer else optimizer


def check_clipping(value: Any, algorithm: Any) -> None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, (int, float)) or not value >= 0):
        raise MisconfigurationException(f"gradient_clip_val is a number from 0 up, not {value!r}.")
    if algorithm is not None and str(algorithm).lower() not in ("norm", "value"):
        raise MisconfigurationException(f"gradient_clip_algorithm is 'norm' or 'value', not {algorithm!r}.")
