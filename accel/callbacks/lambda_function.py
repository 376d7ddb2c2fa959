"""A callback made of functions."""

from collections.abc import Callable
from typing import Any

from accel.callbacks.base import Callback
from accel.errors import did_you_mean

_HOOKS = ["setup", "teardown", *(name for name in vars(Callback) if name.startswith("on_"))]


class LambdaCallback(Callback):
    """A callback made of functions, as in `LambdaCallback(on_train_end=lambda trainer, module: ...)`.

    `setup`, `teardown` and each `on_` hook of `Callback` take a function with that hook's arguments but for `self`.
    """

    def __init__(
        self,
        setup: Callable[..., Any] | None = None,
        teardown: Callable[..., Any] | None = None,
        **hooks: Callable[..., Any] | None,
    ) -> None:
        for name, function in {"setup": setup, "teardown": teardown, **hooks}.items():
            if name not in _HOOKS:
                raise TypeError(f"LambdaCallback has no hook {name!r}.{did_you_mean(name, _HOOKS)}")
            if function is not None:
                if not callable(function):
                    raise TypeError(f"LambdaCallback's {name} is a function, not {function!r}.")
                setattr(self, name, function)
