"""What a program gets when it reads a value that is not there, and the record of the lines that did."""

import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from accel.estimate.storage import is_fake
from accel.simulation.blame import blamed_line

_GO_BETWEENS = (
    *("accel.estimate.mode.", "accel.estimate.values.", "accel.simulation.", "accel.migration.", "torch._tensor."),
    *("torch._dynamo.", "torch._compile.", "torch._ops.", "torch.utils._device.", "torch.distributed.tensor."),
    *("torch.functional.", "torch._jit_internal.", "torch.overrides."),
)
# These read values to report or to check them, which changes no tensor's size.
_OBSERVERS = ("accel.", "torch.", "torchmetrics.")
_NOT_OBSERVERS = ("accel.demos.", "torch.optim.lbfgs.")


class DependsOnValues(BaseException):
    """No Exception, so that the program's own handlers do not take it for an answer."""


class Reads:
    def __init__(self) -> None:
        self.in_step = False
        self.of_fakes: dict[str, None] = {}
        """The lines that got a placeholder."""
        self.of_batches: dict[str, None] = {}
        """The lines of a step that read real values, which another batch may change."""

    def real(self) -> None:
        if self.in_step and not _is_observer() and not _reader().startswith("transformers."):
            self.of_batches[blamed_line()] = None

    def fake(self, decision: str | None = None) -> None:
        """Called before a placeholder is given out. A `decision` by it would change what the step does."""
        if _is_observer():
            return
        if decision and self.in_step:
            raise DependsOnValues(f"{blamed_line()} {decision}")
        self.of_fakes[blamed_line()] = None

    def number(self, tensor: Tensor) -> bool | int | float:
        self.fake(None if tensor.is_floating_point() else "takes a branch or a size from a tensor")
        if tensor.dtype == torch.bool:
            return False
        # accel skips a batch of weight 0, and torch's loss scaler skips a step unless its count of overflows is 0.
        number = int(not _reader().startswith(("torch.", "torchmetrics.")))
        return float(number) if tensor.is_floating_point() else number

    def watch_methods(self) -> None:
        """`tolist` and `numpy` are no operators, and the operator behind `item` can return only a plain number."""
        item = Tensor.item

        def watched_item(tensor: Tensor) -> Any:
            if self.in_step and is_fake(tensor) and not _is_observer():
                self.fake()
                return _Unknown(1)
            return item(tensor)

        def watched(method: Callable[..., Any]) -> Callable[..., Any]:
            def read(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
                self.fake() if is_fake(tensor) else self.real()
                with torch.utils._python_dispatch._disable_current_modes():
                    return method(tensor, *args, **kwargs)

            return read

        Tensor.item = watched_item  # type: ignore[method-assign, assignment]
        Tensor.tolist, Tensor.numpy = watched(Tensor.tolist), watched(Tensor.numpy)  # type: ignore[method-assign]


class _Unknown(float):
    """The result of `item()`. It can be logged and computed with, but decides nothing."""

    __hash__ = float.__hash__

    def __index__(self) -> NoReturn:
        raise DependsOnValues(f"{blamed_line()} takes a size from a tensor's item()")


def _deciding(method: Callable[..., Any]) -> Callable[..., Any]:
    def decide(*numbers: Any) -> Any:
        if not _is_observer():
            raise DependsOnValues(f"{blamed_line()} decides by a tensor's item()")
        return method(*numbers)

    return decide


def _computing(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *numbers: NotImplemented if method(*numbers) is NotImplemented else _Unknown(1)


for _name in ("lt", "le", "gt", "ge", "eq", "ne", "bool", "int"):
    setattr(_Unknown, f"__{_name}__", _deciding(getattr(float, f"__{_name}__")))
for _name in ("add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "rtruediv", "floordiv", "pow", "neg", "abs"):
    setattr(_Unknown, f"__{_name}__", _computing(getattr(float, f"__{_name}__")))


def _reader() -> str:
    """The module whose code asked for the value, with a dot at its end."""
    frame: Any = sys._getframe(1)
    while (module := f"{frame.f_globals.get('__name__')}.").startswith(_GO_BETWEENS) and frame.f_back:
        frame = frame.f_back
    return module


def _is_observer() -> bool:
    return (module := _reader()).startswith(_OBSERVERS) and not module.startswith(_NOT_OBSERVERS)
