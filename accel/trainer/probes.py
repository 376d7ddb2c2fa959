"""Small samples of the weights, which show cheaply that others have been swapped in."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from accel.checkpoint.weights import local_part

_VALUES, _TENSORS = 1024, 8


class Probe:
    def __init__(self, weights: list[Tensor]) -> None:
        self._samples = list(map(_sample, _some(weights)))

    def differs(self, weights: list[Tensor]) -> bool:
        pairs = zip(self._samples, map(_sample, _some(weights)), strict=False)
        return not all(torch.equal(old, new.to(old)) for old, new in pairs)


def _some(weights: list[Tensor]) -> list[Tensor]:
    return weights[:: max(1, len(weights) // _TENSORS)]


def _sample(weight: Any) -> Tensor:
    if nn.parameter.is_lazy(weight) or weight.layout != torch.strided:
        return torch.empty(0)
    values = local_part(weight).flatten()
    return values[:: max(1, len(values) // _VALUES)].nan_to_num()


@contextmanager
def before_forward(layer: nn.Module, look: Callable[[], None]) -> Iterator[None]:
    """Calls `look` before each of the layer's eager forward passes in this block."""
    with layer.register_forward_pre_hook(_Hook(look)):
        yield


class _Hook:
    def __init__(self, look: Callable[[], None] | None = None) -> None:
        self._look = look

    def __call__(self, *_: Any) -> None:
        if not torch.compiler.is_compiling() and not torch.jit.is_tracing() and self._look:
            self._look()

    def __reduce__(self) -> tuple[Any, ...]:
        """In a copy of the layer it does nothing."""
        return _Hook, ()
