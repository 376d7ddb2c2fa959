"""Gradients that accel did not make: those of a plain `loss.backward()`, and those that the user assigned or changed.

Each rank has its own, so they must be averaged before a step, or the ranks' weights would part. What had been averaged
already is the same on all ranks, and a weighted mean leaves it as it is.
"""

import weakref
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from accel import internals
from accel.errors import MisconfigurationException, RankMismatchError, on_all_ranks
from accel.strategies.base import Strategy


class LocalGradients:
    def __init__(self, strategy: Strategy, parameters: Callable[[], list[Tensor]]) -> None:
        self._strategy, self._parameters = strategy, parameters
        self.weight = 1.0
        """What this rank's batch counts for."""
        self.active = False
        """Whether a backward pass that reaches the watched parameters now is the user's own, and counts."""
        self.obstacle: str | None = None
        """Why such a pass cannot count now, with the way out."""
        self.passes = 0
        """How many such passes have counted."""
        self._hooks: dict[Tensor, Any] = {}
        self._averaged: dict[Tensor, tuple[weakref.ref[Tensor], int | None]] = {}
        self._pending = False

    def watch(self, parameters: list[Tensor]) -> None:
        for parameter in self._strategy.backward_parameters(parameters):
            if parameter not in self._hooks and (parameter.is_floating_point() or parameter.is_complex()):
                trained = parameter.requires_grad  # A frozen one may thaw later, and only a trained one takes a hook.
                self._hooks[parameter] = parameter.requires_grad_().register_post_accumulate_grad_hook(self._arrived)
                parameter.requires_grad_(trained)

    def close(self) -> None:
        for hook in self._hooks.values():
            hook.remove()
        self._hooks.clear()

    def _arrived(self, parameter: Tensor) -> None:
        if not self.active or self._pending:
            return
        if self.obstacle:
            raise MisconfigurationException(f"A plain `backward()` reached the weights {self.obstacle}")
        if self._strategy.world_size > 1:
            self._pending = True
            self.passes += 1
            # Averaged when the pass ends, so that the user's clipping sees the whole gradient. Else the step does it.
            internals.after_backward(self.average)

    def note_averaged(self, parameters: list[Tensor]) -> None:
        """These parameters' gradients are the same on all ranks now."""
        for parameter in parameters:
            if (gradient := parameter.grad) is not None:
                self._averaged[parameter] = weakref.ref(gradient), internals.version(gradient)

    def average_if_replaced(self, parameters: list[Tensor]) -> None:
        if self._pending or self._changes(parameters)[0]:
            self.average()

    def average_before_step(self, optimizer_index: int, parameters: list[Tensor]) -> None:
        """All ranks call this. It goes on answering those that are still in a backward pass of their own."""
        replaced, edited = self._changes(parameters)
        self._pending |= replaced
        # Most edits, such as clipping, are the same on all ranks. A checksum shows that for less than averaging costs.
        mark = 1 + zlib.crc32(repr(_sums(edited)).encode()) % 2**16 if edited else 0
        while not self._exchange(optimizer_index, mark):
            mark = 0

    def average(self) -> None:
        self._pending = True
        self._exchange(None, 0)

    def _exchange(self, optimizer_index: int | None, mark: int) -> bool:
        """Averages if any rank needs it. Returns whether all ranks have come to the optimizer's step."""
        strategy, weight, index = self._strategy, self.weight, optimizer_index or 0
        topology = strategy.communicator.topology
        pending, self._pending = self._pending, False
        own = (pending, optimizer_index is not None, index, index**2, mark, mark**2, weight, weight**2)
        wanted, stepping, *pairs = strategy.communicator.sum("an optimizer's step", *own)
        same_index, same_mark, same_weight = map(partial(all_equal, topology.world_size), pairs[::2], pairs[1::2])
        if stepping == topology.world_size and not same_index:
            message = "The ranks are stepping different optimizers. Every rank must step the same ones, in one order."
            raise on_all_ranks(RankMismatchError(message))
        if wanted and strategy.communicates_in_backward and not same_weight:
            raise on_all_ranks(
                MisconfigurationException(
                    "A plain `backward()` sent gradients between ranks whose batches differ in size, so they cannot "
                    "be weighted afterwards. Call self.manual_backward(loss), or the Engine's `backward`."
                )
            )
        if (wanted or not same_mark) and (total := pairs[4] * topology.replicas / topology.world_size):
            parameters = self._parameters()
            for parameter in () if weight else parameters:
                parameter.grad = None  # Multiplying by zero would keep a NaN.
            with strategy.reducing_gradients(parameters, weight / total):
                pass
            self.note_averaged(parameters)
        return stepping == topology.world_size

    def _changes(self, parameters: list[Tensor]) -> tuple[bool, list[Tensor]]:
        """Whether any gradient is another tensor than the one that was averaged, and those changed in place since."""
        replaced, edited = False, []
        for parameter in () if self._strategy.sharded else parameters:  # No two ranks hold the same shard.
            if (gradient := parameter.grad) is not None:
                known, version = self._averaged.get(parameter, (None, None))
                if known is None or known() is not gradient:
                    replaced = True
                elif version is None or version != internals.version(gradient):
                    edited.append(gradient)
        return replaced, edited


def _sums(tensors: list[Tensor]) -> list[float]:
    sums = [tensor.sum(dtype=torch.promote_types(tensor.dtype, torch.float32)).abs() for tensor in tensors]
    return torch.stack([each.to(sums[0].device) for each in sums]).tolist()


def all_equal(count: int, total: float, squares: float) -> bool:
    """Whether `count` whole numbers with this sum and this sum of squares are all the same."""
    return count * round(squares) == round(total) ** 2
