"""The shapes that an operator returns, from torch's fake kernels. A model repeats itself, so the answers are kept."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses import fake_tensor


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    view_of: tuple[int, int] | None = None
    """Which of the operator's tensors it shares memory with, and how many elements after that one it starts."""


class NeedsValues(Exception):
    """The size of the result depends on the values of the arguments."""


def nested(function: Callable[[Any], Any], value: Any, kind: type = Tensor) -> Any:
    """`value` with `function` applied to each item of that kind in its lists and tuples."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, (list, tuple)):
        items = [nested(function, item, kind) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def found_in(value: Any, kind: type = Tensor) -> Iterator[Any]:
    if isinstance(value, kind):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from found_in(item, kind)


def layout_of(tensor: Tensor) -> Layout:
    return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)


class Shapes:
    def __init__(self) -> None:
        self._mode = fake_tensor.FakeTensorMode()
        self._known: dict[Any, Any] = {}

    def of(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The operator's result, with a Layout in place of each tensor."""
        key = (op, _key(args), tuple(kwargs), _key(tuple(kwargs.values())), torch.get_default_dtype())
        if key not in self._known:
            self._known[key] = self._infer(op, nested(layout_of, args), nested(layout_of, list(kwargs.items())))
        return self._known[key]

    def _infer(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        def make(layout: Layout) -> Tensor:
            return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=layout.device)

        if op._opname == "_pin_memory":  # It has no fake kernel.
            return args[0]
        if op._opname == "_grouped_mm" and (dtype := args[0].dtype) != torch.bfloat16:
            # The real kernel takes other dtypes too, and the fake one does not.
            narrow = [layout._replace(dtype=torch.bfloat16) for layout in args[:2]]
            return self._infer(op, (*narrow, *args[2:]), kwargs)._replace(dtype=dtype)
        try:
            with self._mode:
                args, kwargs = nested(make, (args, kwargs), Layout)
                result = op(*args, **dict(kwargs))
        except (fake_tensor.DynamicOutputShapeException, fake_tensor.DataDependentOutputException):
            raise NeedsValues from None
        storages = [tensor.untyped_storage() for tensor in found_in((args, kwargs))]

        def describe(tensor: Tensor) -> Layout:
            # A schema need not declare its views, and those of FSDP's operators do not.
            views = (
                (at, int(tensor.storage_offset()))
                for at, each in enumerate(storages)
                if each is tensor.untyped_storage()
            )
            return layout_of(tensor)._replace(view_of=next(views, None))

        return nested(describe, result)


def _key(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    if isinstance(value, (list, tuple)):
        return tuple(map(_key, value))
    return type(value), value  # 1, 1.0 and True are equal, and give different dtypes.
