"""Gradient accumulation: an optimizer step gets the gradient of one big batch, however batches and ranks split it."""

from contextlib import ExitStack
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from accel.engine import held_gradients
from accel.engine.step import Step, checked_weight
from accel.engine.unread_weights import UnreadWeights
from accel.errors import MisconfigurationException
from accel.strategies.base import scale_gradients

_NO_SKIPPING = (
    "training_step returned None, but with sync_batchnorm or sync_grads every rank must run the backward pass. To skip "
    "a batch, return {'loss': loss, 'weight': 0}."
)


def _weighed(share: float, gradient: Tensor | None) -> Tensor | None:
    if gradient is None:  # An autograd function may give none for one of its inputs.
        return None
    return gradient * share if share else torch.zeros_like(gradient)


class Window:
    """The batches of one optimizer step.

    A loss of weight w goes backward as loss * w / (unit * size), where `unit` is a usual weight, so that gradients keep
    their usual range. The last pass multiplies them by unit * size / (the total weight on all replicas). All ranks use
    one unit, because a backward pass may send gradients from one rank's loss through another's graph.
    """

    def __init__(self, step: Step, dtype: torch.dtype) -> None:
        self._step, self._strategy = step, step.strategy
        self._overflows_easily = dtype == torch.float16
        self.size = 1
        self.batches = 0
        """The batches so far; 0 between windows."""
        self.batches_in_last = 0
        """The batches in the open window, or else in the one that closed last."""
        self.weight = 0.0
        """This replica's, without the weights that are still unread."""
        self.total_weight = 0.0
        """That of all replicas, known once the window has closed."""
        self.flag_sums: list[float] | None = None
        """The sums over the ranks of the flags that were sent with the weights."""
        self.weighs_gradients = False
        """Put a batch's weight on the gradients and not on the loss, since hooks may run passes of their own."""
        self._unit = self._last_unit = 0.0
        self._unread = UnreadWeights(drops_gradients=step.topology.world_size == 1 and not step.strategy.sharded)

    def add_batch(self, size: int, is_last: bool) -> tuple[bool, bool]:
        """Count a batch. Returns whether it opens a window, which then has this size, and whether it closes one."""
        opens = not self.batches
        self.size = size if opens else self.size
        closes = is_last or self.batches + 1 >= self.size
        self.batches_in_last = self.batches + 1
        self.batches = 0 if closes else self.batches_in_last
        return opens, closes

    def reset(self) -> None:
        """The gradients have been cleared."""
        self._unit = self.weight = 0.0
        self._unread.clear()

    def may_leave_unread(self) -> bool:
        """Whether a batch inside the window can go backward before the host knows its weight."""
        strategy, topology = self._strategy, self._step.topology
        if (self.weighs_gradients and not self._may_weigh_gradients()) or (self._overflows_easily and strategy.sharded):
            return False
        # Another rank's gradients may flow through this rank's graph, and must not be masked with its own.
        is_shared = strategy.shares_statistics or strategy.needs_every_rank or topology.replicas < topology.world_size
        return topology.world_size == 1 or not (is_shared or self._must_agree())

    def backward_unread(self, loss: Tensor, weight: Tensor, parameters: list[Tensor]) -> None:
        if self._overflows_easily:
            share = self._raise_unread_unit(parameters, weight)
        else:
            self._raise_unit(parameters, self._last_unit or self._unit or 1.0)
            share = weight / self._unit
        trained = self._strategy.backward_parameters(parameters)
        with self._unread.backward(weight, trained, share if self.weighs_gradients else None):
            weighted = loss / self.size if self.weighs_gradients else loss * (share / self.size)
            self._step.backward(weighted, parameters, True, None)

    def _raise_unread_unit(self, parameters: list[Tensor], weight: Tensor) -> Tensor:
        """`_raise_unit` on the device, for float16, which has no room for a guessed unit. Returns weight / unit."""
        before = torch.stack([weight.new_full((), self._unit), *self._unread.weights]).max()
        unit = torch.maximum(before, weight)
        if self._unit or self._unread:
            scale_gradients(parameters, torch.where(before > 0, before / unit, 1))
        return torch.where(unit > 0, weight / unit, 0)

    def read(self, weight: Tensor | None = None) -> float:
        """Count the unread weights. The value of `weight` comes with the same wait for the device."""
        numbers = self._unread.read() if weight is None else self._unread.read(weight)
        numbers = [checked_weight(number, "training_step returned") for number in numbers]
        value = 0.0 if weight is None else numbers.pop()
        for number in numbers:
            self.weight += number
        if self._overflows_easily:
            self._unit = max([self._unit, *numbers])
        return value

    def _raise_unit(self, parameters: list[Tensor], usual: float) -> None:
        if usual > self._unit:
            if self._unit:
                scale_gradients(parameters, self._unit / usual)
            self._unit = usual

    def backward(
        self, loss: Tensor | None, weight: float, parameters: list[Tensor], closes: bool, flags: tuple[float, ...]
    ) -> None:
        if self._unread:
            self.read()
        self.weight += weight
        if self._step.topology.world_size == 1:
            self.total_weight, usual = self.weight, weight
        elif closes or self._must_agree():
            usual = self._exchange(parameters, weight, loss is None, flags)
        else:
            usual = self._last_unit
        self._raise_unit(parameters, usual)
        divisor = self.size * self._unit / weight if weight else torch.inf
        factor = self.size * self._unit / (self.total_weight or torch.inf) if closes else None
        if loss is None:
            self._strategy.skip_backward()
        if loss is None or divisor == self.size or not self._may_weigh_gradients():
            weighted = loss if loss is None or divisor == 1 else loss / divisor
            return self._step.backward(weighted, parameters, weight > 0, factor)
        share = self.size / divisor
        with ExitStack() as hooks:
            for parameter in filter(attrgetter("requires_grad"), parameters):
                hooks.callback(parameter.register_hook(partial(_weighed, share)).remove)
            self._step.backward(loss / self.size, parameters, weight > 0, factor)

    def _may_weigh_gradients(self) -> bool:
        """Not where a gradient comes from several ranks' losses."""
        return self.weighs_gradients and not self._strategy.communicates_in_backward and not self._strategy.sharded

    def _must_agree(self) -> bool:
        """Inside a window the last unit will do, unless there is none or a far larger weight could overflow."""
        return not self._last_unit or self._overflows_easily or self._must_not_skip

    @property
    def _must_not_skip(self) -> bool:
        """A rank that skipped a pass with collectives would leave the others waiting. Under FSDP it serves them."""
        return self._strategy.communicates_in_backward and not self._strategy.sharded

    def _exchange(self, parameters: list[Tensor], weight: float, skips: bool, flags: tuple[float, ...]) -> float:
        """The one exchange of a step. Returns the mean of the ranks' weights, in which the large ones count most."""
        topology = self._step.topology
        total, weights, squares, skipping, *self.flag_sums = self._step.exchange(
            "a training step", parameters, self.weight, weight, weight**2, skips, *flags
        )
        if self._must_not_skip and 0 < skipping < topology.world_size:
            raise MisconfigurationException(_NO_SKIPPING)
        self.total_weight = total * topology.replicas / topology.world_size
        self._last_unit = max(self._unit, squares / weights if weights else 0.0) or self._last_unit
        return self._last_unit if weights else 0.0

    def state_dict(self, parameters: list[Tensor]) -> dict[str, Any]:
        """All ranks call this together."""
        window = mean = None
        if self.batches:
            if self._unread:
                self.read()
            held_gradients.shrink(self._strategy, parameters)
            gradients = held_gradients.of(self._strategy, parameters)
            window = {"unit": self._unit, "weight": self.weight, "size": self.size, "gradients": gradients}
            mean = [parameter.grad for parameter in parameters] if self._strategy.sharded else None
        own = {"window": window, "batches_in_window": self.batches, "last_unit": self._last_unit}
        return {**own, "sharded_gradients": mean}

    def load_state_dict(
        self, saved: list[dict[str, Any]], mean: list[Any] | None, parameters: list[Tensor], size: int | None
    ) -> None:
        """`saved` has each saved replica's state, and `mean` a sharded run's gradients.

        Without `size`, the window keeps its own.
        """
        topology = self._step.topology
        own = saved[topology.replica % len(saved)]
        self._last_unit = own.get("last_unit", 0.0)
        if own["window"] is None:
            return
        windows = [share["window"] for share in saved]
        self.batches, self.size = own["batches_in_window"], size or own["window"]["size"]
        if self.size * topology.replicas == own["window"]["size"] * len(saved):  # The same step, in other rounds.
            self.batches = max(1, self.batches * len(saved) // topology.replicas)
        self._unit = max(window["unit"] for window in windows)
        self.weight = sum(window["weight"] for window in windows[topology.replica :: topology.replicas])
        if not self._unit:
            return
        shares = [(each["gradients"], each["unit"] * each["size"] / (self._unit * self.size)) for each in windows]
        held_gradients.restore(self._strategy, parameters, shares)
        if mean is not None:
            held_gradients.add(parameters, mean, shares[0][1] * len(saved) / topology.replicas)
