"""Batch weights that are still on the device. Reading one makes the host wait, so a step's are read together."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from accel import internals
from accel.distributed.graph import any_collective, python_functions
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
        self._made: set[Tensor] = set()
        """The parameters that had no gradient until one of these passes gave them one."""
        self._left: dict[Tensor, tuple[weakref.ref[Tensor], int | None]] = {}
        """Their gradients, and the versions of those, as the last pass left them."""
        self._edited: set[Tensor] = set()

    def are_possible(self, loss: Tensor) -> bool:
        """Not where gradients flow between the ranks' graphs, since a NaN here would spoil the others'."""
        strategy, topology = self._strategy, self._topology
        if topology.world_size == 1:
            return True
        return not (
            strategy.shares_statistics
            or strategy.needs_every_rank
            or topology.replicas < topology.world_size
            or (strategy.communicates_in_backward and not strategy.sharded)
            or any_collective(python_functions(loss))
        )

    def sum_over_replicas(self, *numbers: float | Tensor) -> Tensor:
        """In float32, on the device. The host does not wait."""
        ones = torch.ones((), dtype=torch.float32, device=self._strategy.root_device)
        self._strategy.sum_over_replicas([sums := torch.stack([ones * each for each in numbers]).float()])
        return sums

    def clear(self) -> None:
        self.passes, self._made, self._left, self._edited = [], set(), {}, set()

    def note_edits(self) -> None:
        """Find those of their gradients that other code has replaced or changed since the last pass."""
        for parameter, (known, version) in self._left.items():
            gradient = parameter.grad
            if gradient is None or gradient is not known() or internals.version(gradient) != version:
                self._edited.add(parameter)
        self._left = {}

    @contextmanager
    def backward(
        self, weight: Tensor, common: Tensor, parameters: list[Tensor], share: Tensor | None = None
    ) -> Iterator[None]:
        """Surrounds a pass, whose gradients count `share` times if that is given.

        If the weight is zero, the loss may be NaN, and multiplying by zero would keep that.
        """
        trained = [each for each in self._strategy.backward_parameters(parameters) if each.requires_grad]
        self.note_edits()
        cleared = {each for each in trained if each.grad is None} if self._drops_gradients else set()
        for earlier in (self._made, self._edited, *(each.reached for each in self.passes)):
            earlier.difference_update(cleared)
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
        self._made |= cleared & reached
        gradients = ((each, each.grad) for each in self._made if each.grad is not None)
        self._left = {each: (weakref.ref(gradient), internals.version(gradient)) for each, gradient in gradients}

    def read(self, *others: Tensor) -> tuple[list[float], list[float], list[float]]:
        """The weights so far, their common weights, and `others`, with one wait for the device."""
        passes, count = self.passes, len(self.passes)
        numbers = torch.stack([*(each.weight for each in passes), *(each.common for each in passes), *others]).tolist()
        weights, commons = numbers[:count], numbers[count : 2 * count]
        self.note_edits()
        counted = (each.reached for each, common in zip(passes, commons, strict=True) if common)
        for parameter in self._made.difference(*counted):
            # Clipping leaves zeros as they are. To tell takes a second wait, but only after a weight of zero.
            if parameter.grad is not None and not (parameter in self._edited and parameter.grad.any()):
                parameter.grad = None
        self.clear()
        return weights, commons, numbers[2 * count :]


def as_exact_as(loss: Tensor, weight: Tensor) -> Tensor:
    """A count arrives as float32, which would round a float64 loss's share."""
    return weight.to(loss.dtype) if loss.dtype == torch.float64 else weight
