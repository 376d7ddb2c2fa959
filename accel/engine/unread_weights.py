"""Batch weights that are still on the device. Reading one makes the host wait, so a step's are read together."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from accel import internals
from accel.strategies.base import Strategy


class _Pass(NamedTuple):
    weight: Tensor
    common: Tensor
    """What the replicas have made of their weights, or else the weight again."""
    reached: set[Tensor]


class UnreadWeights:
    def __init__(self, strategy: Strategy, drops_gradients: bool) -> None:
        """With `drops_gradients`, a parameter gets no gradient from passes whose common weight is zero."""
        self._strategy, self._topology = strategy, strategy.communicator.topology
        self._drops_gradients = drops_gradients
        self.passes: list[_Pass] = []
        self._without_gradient: set[Tensor] = set()
        self._left: dict[Tensor, tuple[int, int | None] | None] = {}
        """Marks of their gradients, as the last pass left them."""

    def are_possible(self) -> bool:
        """Not where another rank's gradients flow through this rank's graph, which a NaN here would spoil."""
        strategy, topology = self._strategy, self._topology
        is_shared = strategy.shares_statistics or strategy.needs_every_rank or topology.replicas < topology.world_size
        return topology.world_size == 1 or not (
            is_shared or (strategy.communicates_in_backward and not strategy.sharded)
        )

    def clear(self) -> None:
        self.passes, self._without_gradient, self._left = [], set(), {}

    def note_edits(self) -> None:
        """A gradient that other code has made or changed since the last pass is not ours to drop."""
        self._without_gradient -= {each for each, mark in self._left.items() if _mark(each.grad) != mark}
        self._left = {}

    @contextmanager
    def backward(
        self, weight: Tensor, common: Tensor, parameters: list[Tensor], share: Tensor | None = None
    ) -> Iterator[None]:
        """Surrounds a pass, whose gradients count `share` times if that is given.

        If the weight is zero, the loss may be NaN, and multiplying by zero would keep that.
        """
        trained = [each for each in self._strategy.backward_parameters(parameters) if each.requires_grad]
        if self._drops_gradients:
            self.note_edits()
            cleared = {parameter for parameter in trained if parameter.grad is None}
            self._without_gradient |= cleared
            for earlier in self.passes:
                earlier.reached.difference_update(cleared)
        reached: set[Tensor] = set()
        self.passes.append(_Pass(weight, common, reached))
        is_zero, is_alone = weight == 0, self._topology.world_size == 1

        def mask(parameter: Tensor, gradient: Tensor | None) -> Tensor | None:
            if gradient is None:  # An autograd Function may give a parameter none.
                return None
            reached.add(parameter)
            gradient = gradient if share is None else gradient * share
            if not gradient.is_sparse:  # The user's own collectives may bring another rank's gradient, which stays.
                return gradient.masked_fill(is_zero if is_alone else is_zero & gradient.isnan(), 0)
            gradient = gradient.coalesce()
            gradient.values().masked_fill_(is_zero, 0)
            return gradient

        with ExitStack() as hooks:
            for parameter in trained:
                hooks.callback(parameter.register_hook(partial(mask, parameter)).remove)
            yield
        self._left = {parameter: _mark(parameter.grad) for parameter in self._without_gradient}

    def read(self, *others: Tensor) -> tuple[list[float], list[float], list[float]]:
        """The weights so far, their common weights, and `others`, with one wait for the device."""
        passes, count = self.passes, len(self.passes)
        numbers = torch.stack([*(each.weight for each in passes), *(each.common for each in passes), *others]).tolist()
        weights, commons = numbers[:count], numbers[count : 2 * count]
        self.note_edits()
        counted = (each.reached for each, common in zip(passes, commons, strict=True) if common)
        for parameter in self._without_gradient.difference(*counted):
            parameter.grad = None
        self.clear()
        return weights, commons, numbers[2 * count :]


def _mark(gradient: Tensor | None) -> tuple[int, int | None] | None:
    return None if gradient is None else (id(gradient), internals.version(gradient))
