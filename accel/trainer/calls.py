"""Calling hooks. Only those that are overridden are called, so the others cost nothing."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from accel.callbacks import Callback, Checkpoint, EarlyStopping
from accel.errors import MisconfigurationException
from accel.trainer.module import Module

if TYPE_CHECKING:
    from accel.trainer.trainer import Trainer

Hook = Callable[..., Any]
_SAVE_POINTS = ("on_train_batch_end", "on_validation_end", "on_train_epoch_end")


def overrides(instance: object, name: str, base: type) -> bool:
    method = getattr(instance, name, None)
    return method is not None and getattr(method, "__func__", None) is not getattr(base, name, None)


def fitted(hook: Hook, available: int) -> Hook:
    """`hook`, made to take `available` arguments and drop the last ones if it does not want them."""
    kinds = [parameter.kind for parameter in inspect.signature(hook).parameters.values()]
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        return hook
    wanted = sum(kind in (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD) for kind in kinds)
    return hook if wanted >= available else lambda *args: hook(*args[:wanted])


def with_loader_index(hook: Hook, arguments: int, loaders: int) -> Hook:
    """`hook`, made to take `arguments` arguments and the loader's index, which it gets only where it matters."""
    parameters = inspect.signature(hook).parameters
    index = parameters.get("dataloader_idx")
    if loaders > 1 and index is None and fitted(hook, arguments + 1) is not hook:
        name = getattr(getattr(hook, "func", hook), "__qualname__", "The step")
        raise MisconfigurationException(f"There are {loaders} loaders, so {name} needs an argument `dataloader_idx=0`.")
    if index is not None and (loaders > 1 or index.default is index.empty):
        leading = min(arguments, list(parameters).index("dataloader_idx"))
        return lambda *args: hook(*args[:leading], dataloader_idx=args[-1])
    if loaders > 1:
        return hook
    plain = fitted(hook, arguments)
    return lambda *args: plain(*args[:-1])


class Hooks:
    def __init__(self, trainer: "Trainer", module: Module) -> None:
        self._trainer, self._module = trainer, module
        for callback in trainer.callbacks:
            vars(callback).update(log=module.log, log_dict=module.log_dict)

    def _of(self, name: str, wanted: Callable[[Callback], bool]) -> list[Hook]:
        callbacks = [c for c in self._trainer.callbacks if wanted(c) and overrides(c, name, Callback)]
        return [partial(getattr(callback, name), self._trainer, self._module) for callback in callbacks]

    def of_callbacks(self, name: str) -> list[Hook]:
        late: tuple[type, ...] = (Checkpoint,) if name in _SAVE_POINTS else ()
        late += (EarlyStopping,) if name == "on_train_epoch_end" else ()
        return self._of(name, lambda callback: not isinstance(callback, late))

    def of_module(self, name: str) -> list[Hook]:
        return [getattr(self._module, name)] if overrides(self._module, name, Module) else []

    def only(self, name: str, kind: type) -> list[Hook]:
        """The hooks that `get` leaves out, because they need the others' results."""
        return self._of(name, lambda callback: isinstance(callback, kind))

    def get(self, name: str) -> list[Hook]:
        return self.of_callbacks(name) + self.of_module(name)

    def has_users(self, *names: str) -> bool:
        """Whether the module, or a callback that is not accel's, overrides any of these hooks."""
        hooks = [getattr(hook, "func", hook) for name in names for hook in self.get(name)]
        return any(not getattr(hook, "__module__", "").startswith("accel.callbacks") for hook in hooks)

    def call(self, name: str, *args: Any) -> None:
        for hook in self.get(name):
            hook(*args)

    def call_only(self, name: str, kind: type) -> None:
        for hook in self.only(name, kind):
            hook()
