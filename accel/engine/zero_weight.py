"""The backward pass of a batch of weight zero, whose loss may well be NaN."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from accel.distributed.graph import nodes_behind


@contextmanager
def discarding_gradients(parameters: list[Tensor]) -> Iterator[None]:
    """For one process. Multiplying by zero would keep a NaN, and give unused parameters a gradient."""
    kept = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in zip(parameters, kept, strict=True):
            parameter.grad = gradient


@contextmanager
def clearing_nans(loss: Tensor, parameters: list[Tensor]) -> Iterator[None]:
    """For several ranks, where the others' gradients may flow through this rank's graph and must be kept.

    The pass starts from zero, so all that this rank's own loss adds is zero, or NaN where zero met a NaN or an
    infinity. Each node clears those before they are added to what came from another rank.
    """
    with ExitStack() as hooks:
        for node in nodes_behind(loss):
            hooks.callback(node.register_hook(lambda gradients, _: tuple(map(_cleared, gradients))).remove)
        for parameter in parameters:  # Reentrant checkpointing builds graphs that the walk above cannot see.
            if parameter.requires_grad:
                hooks.callback(parameter.register_hook(_cleared).remove)
        yield


def _cleared(gradient: Any) -> Any:
    return gradient if gradient is None or gradient.is_sparse else gradient.masked_fill(gradient.isnan(), 0)
