"""Recording the operations that would have filled a meta tensor, and running them later for that tensor alone."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from accel import internals
from accel.errors import MisconfigurationException

_CPU, _META = torch.device("cpu"), torch.device("meta")
_UNINITIALISED = ("empty", "empty_like", "empty_strided", "new_empty")
_EXPOSE_MEMORY = ("numpy", "__array__", "data_ptr")
_clock = itertools.count()


class History(list["Operation"]):
    """The operations that made one storage and wrote to it."""

    __hash__ = object.__hash__  # type: ignore[assignment]


_meta_histories: WeakKeyDictionary[Any, History] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor as it was after the first `length` operations on its storage."""

    history: History
    length: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    storage_bytes: int

    @classmethod
    def of(cls, tensor: Tensor, history: History) -> "Value":
        layout = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        return cls(history, len(history), tensor.dtype, *layout, tensor.untyped_storage().nbytes())

    def __deepcopy__(self, memo: Any) -> "Value":
        return self

    @property
    def source(self) -> Callable[[], Tensor] | None:
        """The function given to `record_source`, if the value is just what that returns."""
        if self.length != 1 or self.history[0].arguments != ((), {}):
            return None
        first = self.history[0].results[0]
        is_whole = (first.shape, first.stride, first.offset) == (self.shape, self.stride, self.offset)
        return self.history[0].function if is_whole else None

    def operations(self) -> list["Operation"]:
        """All that the value depends on, in the order in which it was recorded."""
        found: dict[Operation, None] = {}
        waiting = [self]
        while waiting:
            value = waiting.pop()
            for operation in value.history[: value.length]:
                if operation not in found:
                    found[operation] = None
                    waiting += _leaves(operation.arguments, Value)
        return sorted(found, key=lambda operation: operation.time)

    def compute(self) -> Tensor:
        """The whole tensor, on the CPU. Elements that nothing wrote are NaN."""
        storages: dict[History, Any] = {}
        with torch.no_grad(), _CPU, torch.random.fork_rng(devices=[]), ExitStack() as stack:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            for operation in self.operations():
                operation.run(storages)
            return self.view(storages)

    def view(self, storages: dict[History, Any]) -> Tensor:
        if self.history not in storages:
            blank = _blanked(torch.empty(self.storage_bytes // self.dtype.itemsize, dtype=self.dtype))
            storages[self.history] = blank.untyped_storage()
        return torch.empty(0, dtype=self.dtype).set_(storages[self.history], self.offset, self.shape, self.stride)


@dataclass(eq=False)
class Operation:
    function: Callable[..., Any]
    arguments: Any = ((), {})
    random_state: Tensor | None = None
    results: dict[int, Value] = field(default_factory=dict)
    """The new tensors, by their place among those that the function returns."""
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    time: int = field(default_factory=lambda: next(_clock))

    def run(self, storages: dict[History, Any]) -> None:
        def real(item: Any) -> Any:
            if isinstance(item, torch.device) or (isinstance(item, str) and item == _META.type):
                return _CPU
            if isinstance(item, torch.Generator):
                return torch.default_generator
            return item.view(storages) if isinstance(item, Value) else item

        torch.set_default_dtype(self.default_dtype)
        if self.random_state is not None:
            torch.set_rng_state(self.random_state)
        args, kwargs = _mapped(self.arguments, real)
        returned = _leaves(self.function(*args, **kwargs), Tensor)
        for place, value in self.results.items():
            tensor = returned[place].to(_CPU, value.dtype)
            if getattr(self.function, "__name__", "") in _UNINITIALISED:
                _blanked(tensor)
            if tensor.stride() == value.stride and tensor.storage_offset() == value.offset == 0:
                storages[value.history] = tensor.untyped_storage()
            else:
                value.view(storages).copy_(tensor)


def recorded_value(tensor: Tensor) -> Value | None:
    history = _meta_histories.get(tensor.untyped_storage()) if is_plain(tensor) and tensor.is_meta else None
    return Value.of(tensor, history) if history else None


def record_source(tensor: Tensor, read: Callable[[], Tensor]) -> Value:
    """Make `read()` the value of a meta tensor, in place of all that was recorded for it."""
    history = History([operation := Operation(read)])
    if is_plain(tensor) and tensor.is_meta:
        _meta_histories[tensor.untyped_storage()] = history
    else:
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device=_META)
    operation.results[0] = Value.of(tensor, history)
    return operation.results[0]


class EmptyParameter(nn.Parameter):
    """A parameter's class while it waits for its value. It counts the writes that a meta tensor would not count."""

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, new: Tensor) -> None:
        is_conversion = (new.dtype, new.stride()) != (self.dtype, self.stride())
        if not is_conversion and new.untyped_storage() is not self.untyped_storage():
            torch.autograd.graph.increment_version(self)
        Tensor.data.__set__(self, new)  # type: ignore[attr-defined]

    @property
    def is_meta(self) -> bool:  # type: ignore[override]
        frame: Any = inspect.currentframe()
        if frame.f_back.f_globals is vars(nn.init):  # It asks in order to skip its work.
            torch.autograd.graph.increment_version(self)
        return super().is_meta


def is_plain(tensor: Any) -> bool:
    is_known = type(tensor) in (Tensor, nn.Parameter, EmptyParameter)
    return is_known and tensor.layout == torch.strided and not tensor.is_quantized


class Recorder(TorchFunctionMode):
    """Notes how each tensor is made and changed. Real tensors are followed too, since a parameter may come from one."""

    def __init__(self) -> None:
        super().__init__()
        self._real_histories: WeakKeyDictionary[Any, History] = WeakKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        inputs = _leaves((args, kwargs), Tensor)
        if not all(map(is_plain, inputs)):
            return func(*args, **kwargs)
        if name == "__get__" and func.__self__.__name__ == "is_meta" and args[0].is_meta:
            self._record_skipped_initializer()
        if name == "__set__" and len(inputs) == 2 and args[0].is_meta:  # `parameter.data = tensor`
            return func(args[0], args[1] if args[1].is_meta else self.emptied(args[1]))
        if name in _EXPOSE_MEMORY and not args[0].is_meta:  # Writes from outside torch cannot be followed.
            self._real_histories.pop(args[0].untyped_storage(), None)
        generator = kwargs.get("generator") or torch.default_generator
        state, versions = generator.get_state(), [internals.version(tensor) for tensor in inputs]
        result = func(*args, **kwargs)
        changed = [each for each, before in zip(inputs, versions, strict=True) if internals.version(each) != before]
        if any(each.is_meta for each in inputs) and any(not each.is_meta for each in changed):
            raise MisconfigurationException(
                f"`{name}` writes the values of an empty parameter into a real tensor, such as a buffer, and there are "
                "none yet. Assign the result as a new tensor, or build this layer outside `init_module`."
            )
        known = {id(tensor.untyped_storage()) for tensor in inputs}
        outputs = enumerate(_leaves(result, Tensor))
        made = {place: each for place, each in outputs if is_plain(each) and id(each.untyped_storage()) not in known}
        # A real tensor without a history is copied when something reads it, so its changes need no record.
        changed = [each for each in changed if each.is_meta or each.untyped_storage() in self._real_histories]
        if not changed and not made:
            return result
        if name == "__deepcopy__":
            func, args = torch.clone, args[:1]
        if name in ("to", *_UNINITIALISED):
            state = None
        elif not all(tensor.is_cpu for tensor in (*changed, *made.values())):
            state = _fresh_state(generator)
        self._record(func, (args, kwargs), state, changed, made)
        return result

    def emptied(self, tensor: Tensor) -> Tensor:
        """A meta tensor for a real one's memory. The program may go on writing through either."""
        tensor, storage = tensor.detach(), tensor.untyped_storage()
        if (history := self._real_histories.get(storage)) is not None:
            flat = torch.empty(storage.nbytes() // tensor.itemsize, dtype=tensor.dtype, device=_META)
            _meta_histories[flat.untyped_storage()] = history
            return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        # Not copied: `torch.Tensor(rows, columns)` has no record, and takes no memory while nothing touches it.
        empty = torch.empty_like(tensor, device=_META)
        record_source(empty, tensor.cpu().clone)
        return empty

    def _record(
        self, function: Any, arguments: Any, state: Tensor | None, changed: Iterable[Tensor], made: Mapping[int, Tensor]
    ) -> None:
        operation = Operation(function, _mapped(arguments, self._frozen), state)
        for tensor in (*changed, *made.values()):
            self._histories(tensor).setdefault(tensor.untyped_storage(), History()).append(operation)
        for place, tensor in made.items():
            operation.results[place] = self._frozen(tensor)

    def _histories(self, tensor: Tensor) -> WeakKeyDictionary[Any, History]:
        return _meta_histories if tensor.is_meta else self._real_histories

    def _frozen(self, item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item.copy() if isinstance(item, np.ndarray) else item
        histories, storage = self._histories(item), item.untyped_storage()
        if item.is_meta or storage in histories:
            return Value.of(item, histories.setdefault(storage, History()))
        kept = item.detach().to(_CPU, copy=True)
        history = History([operation := Operation(kept.clone)])
        operation.results[0] = Value.of(kept, history)
        return operation.results[0]

    def _record_skipped_initializer(self) -> None:
        """Some functions of `nn.init` ask `is_meta` and then return at once, so the call itself is recorded."""
        frame = inspect.currentframe()
        own = ("_record_skipped_initializer", "__torch_function__", "is_meta")
        while frame is not None and frame.f_code.co_name in own:
            frame = frame.f_back
        if frame is not None and frame.f_globals is vars(nn.init) and frame.f_code.co_name in frame.f_globals:
            function = frame.f_globals[frame.f_code.co_name]
            given = {name: frame.f_locals[name] for name in inspect.signature(function).parameters}
            state = _fresh_state(given.get("generator") or torch.default_generator)
            self._record(function, ((), given), state, _leaves(given, Tensor), {})


def _fresh_state(generator: torch.Generator) -> Tensor:
    """Meta tensors draw no random numbers, so each operation on one gets a seed of its own."""
    seed = torch.randint(2**62, (), generator=generator, device=generator.device)
    return torch.Generator().manual_seed(int(seed)).get_state()


def _blanked(tensor: Tensor) -> Tensor:
    return tensor.fill_(math.nan if tensor.is_floating_point() or tensor.is_complex() else 0)


def _mapped(item: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(item, dict):
        return {key: _mapped(each, convert) for key, each in item.items()}
    if type(item) in (list, tuple):
        return type(item)(_mapped(each, convert) for each in item)
    return convert(item)


def _leaves(item: Any, kind: type) -> list[Any]:
    if isinstance(item, dict | list | tuple):
        return [leaf for each in (item.values() if isinstance(item, dict) else item) for leaf in _leaves(each, kind)]
    return [item] if isinstance(item, kind) else []
