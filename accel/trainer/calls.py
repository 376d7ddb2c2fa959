"""Calling hooks. Only those that are overridden are called, so the others cost nothing."""

import inspect
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType
from typing import TYPE_CHECKING, Any

from accel.callbacks import Callback, Checkpoint, EarlyStopping, WeightAveraging
from accel.data.generators import closure_of, codes_in
from accel.errors import MisconfigurationException
from accel.notices import warn
from accel.strategies.base import parameters_of
from accel.trainer.module import Module
from accel.trainer.probes import Probe

if TYPE_CHECKING:
    from accel.trainer.trainer import Trainer

Hook = Callable[..., Any]
_KEYWORDS = inspect.Parameter.VAR_KEYWORD
_SAVE_POINTS = ("on_train_batch_end", "on_validation_end", "on_train_epoch_end", "on_train_end")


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


def call_with_stage(hook: Hook, stage: Any) -> None:
    """By keyword, as Lightning does, unless the hook has its own name for it or takes `*args`."""
    parameters = inspect.signature(hook).parameters
    named = parameters.get("stage")
    if named.kind is not named.POSITIONAL_ONLY if named else [p.kind for p in parameters.values()] == [_KEYWORDS]:
        hook(stage=stage)
    else:
        hook(stage)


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
        self._waiting_savers: deque[Callable[[], None]] = deque()
        self._before_hook: Probe | None = None
        """The weights as the running hook found them, while hooks of the user wait behind it."""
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

    def of_users(self, *names: str) -> list[Hook]:
        """Those of these hooks that the module, or a callback that may change the weights, overrides."""
        hooks = [getattr(hook, "func", hook) for name in names for hook in self.get(name)]
        return [hook for hook in hooks if not _is_harmless(hook)]

    def mention(self, words: set[str], *names: str) -> bool:
        """Whether any of these words stands in the code of the user's hooks, or in a function that they name."""
        queue = [(hook, getattr(hook, "__self__", None)) for hook in self.of_users(*names)]
        for function, owner in queue:
            function = inspect.unwrap(function)
            if not hasattr(function, "__code__") or words & (used := set(_words(function.__code__))):
                return True
            for pair in _functions_named(used, function, owner):
                queue += [] if any(pair[0] is seen for seen, _ in queue) else [pair]
        return False

    def call(self, name: str, *args: Any) -> None:
        for hook in self.get(name):
            hook(*args)

    def call_savers(self, hooks: list[Hook], *args: Any) -> None:
        self._waiting_savers.extend(partial(hook, *args) for hook in hooks)
        try:
            self.finish_savers()
        finally:
            self._waiting_savers.clear()

    def finish_savers(self) -> None:
        """Called before a file is written, so that it holds what every checkpoint callback decides at this point."""
        if self._before_hook and self._has_swapped(self._before_hook):
            return warn(
                "A hook saves a checkpoint after changing the weights, so the batch's later hooks cannot run first, "
                "and a run resumed from that file would lack what they do. Resume from a ModelCheckpoint's file."
            )
        while self._waiting_savers:
            self._waiting_savers.popleft()()

    def as_savers(self, name: str, arguments: int) -> Hook:
        """These hooks as one. A file that one of them saves waits for the others."""
        hooks = self.get(name)
        last = max((i for i, hook in enumerate(hooks) if not _is_harmless(getattr(hook, "func", hook))), default=0)
        hooks = [fitted(hook, arguments) for hook in hooks]
        return partial(self.call_savers, [partial(self._probing, hook, i < last) for i, hook in enumerate(hooks)])

    def _probing(self, hook: Hook, others_wait: bool, *args: Any) -> None:
        """It may swap an average in for its file, and the others must not take that for the trained weights."""
        outer = self._before_hook
        self._before_hook = Probe(self._trained()) if others_wait else None
        try:
            hook(*args)
        finally:
            self._before_hook = outer

    def _has_swapped(self, probe: Probe) -> bool:
        strategy, swapped = self._trainer.strategy, probe.differs(self._trained())
        return strategy.communicator.any("what a hook changed", swapped) if strategy.sharded else swapped

    def _trained(self) -> list[Any]:
        return [each for each in parameters_of(*self._trainer.optimizers) if each.requires_grad]


def _is_harmless(hook: Hook) -> bool:
    is_accels = (getattr(hook, "__module__", None) or "").startswith("accel.callbacks")
    return is_accels and not isinstance(getattr(hook, "__self__", None), WeightAveraging)


def _words(code: CodeType) -> Iterator[str]:
    for part in codes_in(code):
        yield from (*part.co_names, *part.co_freevars)
        for constant in part.co_consts:  # The names of keyword arguments are tuples of strings.
            yield from (each for each in (constant if isinstance(constant, tuple) else [constant]) if type(each) is str)


def _functions_named(words: set[str], function: Any, owner: Any) -> Iterator[tuple[Any, Any]]:
    """The user's functions among these words, each with its `self`: also the methods of an object that one names."""
    known = {**function.__globals__, **closure_of(function)}
    for value in (inspect.getattr_static(owner, word, known.get(word)) for word in words):
        if _is_users_function(value):
            yield value, owner
        elif value is not None:
            methods = (inspect.getattr_static(value, word, None) for word in (*words, "__call__"))
            yield from ((method, value) for method in methods if _is_users_function(method))


def _is_users_function(value: Any) -> bool:
    return inspect.isfunction(value) and (value.__module__ or "").partition(".")[0] not in ("accel", "torch")
