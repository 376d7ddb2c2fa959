"""The optimizer as the user's code sees it, and what kind of closure an optimizer takes."""

import dis
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch.optim import LBFGS, Optimizer

from accel.errors import MisconfigurationException
from accel.strategies.base import parameters_of

Closure = Callable[[], Any]


class Stepper(Protocol):
    def __call__(self, optimizer: Optimizer, closure: Closure | None, options: dict[str, Any], /) -> Any: ...


class WrappedOptimizer:
    """The optimizer, with a `step` that also unscales gradients, calls hooks and keeps the ranks together."""

    optimizer: Optimizer
    _step: Stepper
    _toggle: Callable[[Optimizer], AbstractContextManager[None]] | None

    def __init__(self, optimizer: Optimizer, step: Stepper, toggle: Any = None) -> None:
        vars(self).update(optimizer=optimizer, _step=step, _toggle=toggle)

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

    def __repr__(self) -> str:
        return repr(self.optimizer)

    def step(self, closure: Closure | None = None, **kwargs: Any) -> Any:
        return self._step(self.optimizer, closure, kwargs)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        zero_grad(self.optimizer, *args, **kwargs)

    def toggle_model(self, sync_grad: bool = True) -> AbstractContextManager[None]:
        """`toggle_optimizer` for a block. Gradients are averaged at each backward pass, whatever `sync_grad` says."""
        if self._toggle is None:
            raise MisconfigurationException("toggle_model needs a Trainer. Call requires_grad_ on the other models.")
        return self._toggle(self.optimizer)


def unwrapped(optimizer: Any) -> Optimizer:
    return optimizer.optimizer if type(optimizer) is WrappedOptimizer else optimizer


def zero_grad(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
    method = optimizer.zero_grad
    if args or kwargs or getattr(method, "__func__", None) is not Optimizer.zero_grad:
        return method(*args, **kwargs)
    for parameter in parameters_of(optimizer):  # All that torch's own does, at a tenth of its cost.
        parameter.grad = None


def searches(optimizer: Optimizer) -> bool:
    """Whether the optimizer evaluates the loss again inside its step, and decides by its value."""
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return isinstance(optimizer, LBFGS) or (closure is not None and closure.default is closure.empty)


def takes_closure(optimizer: Optimizer) -> bool:
    """False where running the closure just before `step` comes to the same, as for torch's own but LBFGS."""
    if isinstance(optimizer, LBFGS):
        return True
    step: Any = optimizer.step
    while _is_torchs(step) and hasattr(step, "__wrapped__"):  # Profiling, `no_grad` and schedulers wrap it.
        step = step.__wrapped__
    if _is_torchs(step):
        return False
    parameters = inspect.signature(step, follow_wrapped=False).parameters
    if "closure" not in parameters:  # A wrapper passes it on among its keywords.
        return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if not hasattr(step, "__code__"):
        return True
    # Many optimizers accept a closure only to match torch's signature, and never read it.
    operands = (instruction.argval for instruction in dis.get_instructions(step))
    return any("closure" in (names if isinstance(names, tuple) else (names,)) for names in operands)


def _is_torchs(function: Any) -> bool:
    """By where its code stands, since `functools.wraps` copies `__module__`."""
    return getattr(function, "__globals__", {}).get("__name__", "").startswith("torch.")


def check_clipping(value: Any, algorithm: Any) -> None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, (int, float)) or not value >= 0):
        raise MisconfigurationException(f"gradient_clip_val is a number from 0 up, not {value!r}.")
    if algorithm is not None and str(algorithm).lower() not in ("norm", "value"):
        raise MisconfigurationException(f"gradient_clip_algorithm is 'norm' or 'value', not {algorithm!r}.")
