"""What `Engine.setup` gives for a module: the module, with its forward pass in the Plan's precision."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from accel import internals
from accel.engine.precision import Precision

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")


class WrappedModule(nn.Module):
    """Attributes, parameter names and the state dict are those of `module`."""

    module: nn.Module
    device: torch.device

    def __init__(
        self, module: nn.Module, device: torch.device, precision: Precision, prepare: Callable[[Any, nn.Module], Any]
    ) -> None:
        """`prepare` readies one of the module's methods for the strategy and the compiler."""
        super().__init__()
        self.add_module("module", module)
        vars(self).update(module=module, device=device, training=module.training, _precision=precision)
        vars(self).update(_prepare=prepare, _forward=prepare(module, module), _methods={})
        for name in _STEPS:
            if callable(getattr(module, name, None)):
                self.mark_forward_method(name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(self._forward, *args, **kwargs)

    def mark_forward_method(self, method: Callable[..., Any] | str) -> None:
        """Run another method, such as `generate`, as `forward` is run: in the precision, and on gathered weights."""
        name = method if isinstance(method, str) else method.__name__
        self._methods[name] = partial(self._run, self._prepare(getattr(self.module, name), self.module))

    def _run(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        precision: Precision = vars(self)["_precision"]
        if not precision.changes_forward and not precision.converts_input:
            return method(*args, **kwargs)
        args, kwargs = precision.convert_forward_input((args, kwargs))
        with precision.forward_context():
            outputs = method(*args, **kwargs)
        return precision.convert_output(outputs)

    def __getattr__(self, name: str) -> Any:
        own = vars(self)
        if "_methods" not in own:
            return super().__getattr__(name)
        return own["_methods"].get(name) or getattr(own["module"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_methods" not in vars(self):
            return super().__setattr__(name, value)
        if name in vars(self):
            vars(self)[name] = value
        if name not in vars(self) or name == "training":
            setattr(self.module, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]  # type: ignore[index]

    def __deepcopy__(self, memo: dict[int, Any]) -> "WrappedModule":
        """A target network or a moving average runs in the same precision, and no strategy knows of it."""
        return WrappedModule(copy.deepcopy(self.module, memo), self.device, self._precision, lambda method, _: method)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.copy, (self.module,)  # Where it is loaded there is no Engine.

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(*args, **kwargs)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        return self.module.named_parameters(*args, **kwargs)

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.Tensor]]:
        return self.module.named_buffers(*args, **kwargs)


def unwrapped_module(module: Any) -> Any:
    """The user's own module inside accel's wrapper and torch.compile's. Anything else is given back."""
    module = internals.uncompiled(module)[0]
    return module.module if isinstance(module, WrappedModule) else module
