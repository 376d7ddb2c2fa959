"""Gradient accumulation: an optimizer step gets the gradient of one big batch, however batches and ranks split it."""

from contextlib import ExitStack
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from accel.engine import held_gradients
from accel.engine.step import Step, checked_weight
from accel.engine.unread_weights import UnreadWeights, as_exact_as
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
        self._is_alone = step.topology.world_size == 1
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
        self.shows_gradients = False
        """Whether hooks see the gradients inside a window, and may add to them, so the unit must not be a guess."""
        self._unit = self._last_unit = 0.0
        self._unread = UnreadWeights(step.strategy, self._is_alone and not step.strategy.sharded)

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

    def may_leave_unread(self, loss: Tensor) -> bool:
        """Whether a batch inside the window can go backward before the host knows its weight."""
        if self._step.searches or (self.weighs_gradients and not self._may_weigh_gradients()):
            return False
        has_unit = not self._strategy.sharded if self._follows_weights else self._is_alone or bool(self._last_unit)
        return has_unit and self._unread.are_possible(loss)

    @property
    def _follows_weights(self) -> bool:
        """Whether the unit is worked out on the device. Float16 has no room for a guess."""
        return self._overflows_easily or (self.shows_gradients and self._is_alone)

    def backward_unread(self, loss: Tensor, weight: Tensor, parameters: list[Tensor]) -> None:
        self._unread.note_edits()  # Before the unit changes the gradients.
        usual = weight = as_exact_as(loss, weight)
        if self._follows_weights:
            if not self._is_alone:
                self._exchange(parameters, None, False, ())
                usual = self._usual_on_device(weight)
            unit = self._raise_unread_unit(parameters, usual)
            share = torch.where(unit > 0, weight / unit, 0)
        else:
            self._raise_unit(parameters, self._last_unit or self._unit or 1.0)
            share = weight / self._unit
        with self._unread.backward(weight, usual, parameters, share if self.weighs_gradients else None):
            weighted = loss / self.size if self.weighs_gradients else loss * (share / self.size)
            self._step.backward(weighted, parameters, True, None)

    def _usual_on_device(self, weight: float | Tensor) -> Tensor:
        """The mean that `_exchange` takes. Its bounds stand in where a square leaves float32's range."""
        total, squares = self._unread.sum_over_replicas(weight, weight * weight)
        return (squares / total).nan_to_num().clamp(total / self._step.topology.replicas, total)

    def _raise_unread_unit(self, parameters: list[Tensor], usual: Tensor) -> Tensor:
        """`_raise_unit` on the device. Returns the unit."""
        before = torch.stack([usual.new_full((), self._unit), *(each.common for each in self._unread.passes)]).max()
        unit = torch.maximum(before, usual)
        if self._unit or self._unread.passes:
            scale_gradients(parameters, torch.where(before > 0, before / unit, 1))
        return unit

    def read(self, *others: Tensor) -> list[float]:
        """Count the unread weights. The values of `others` come with the same wait for the device."""
        weights, usuals, values = self._unread.read(*others)
        for weight in weights:
            self.weight += checked_weight(weight, "training_step returned")
        if self._follows_weights:
            self._unit = max([self._unit, *usuals])
        return values

    def _raise_unit(self, parameters: list[Tensor], usual: float) -> None:
        if usual > self._unit:
            if self._unit:
                scale_gradients(parameters, self._unit / usual)
            self._unit = usual

    def backward(
        self, loss: Tensor | None, weight: float, parameters: list[Tensor], closes: bool, flags: tuple[float, ...]
    ) -> None:
        if self._unread.passes:
            self.read()
        self.weight += weight
        if self._is_alone:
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

    def _exchange(self, parameters: list[Tensor], weight: float | None, skips: bool, flags: tuple[float, ...]) -> float:
        """The one exchange of a step. Returns the mean of the ranks' weights, in which the large ones count most.

        None stands for a weight that is unread. If any rank has one, all take that mean on the device instead.
        """
        topology, own = self._step.topology, weight or 0.0
        total, weights, squares, skipping, unread, *self.flag_sums = self._step.exchange(
            "a training step", parameters, self.weight, own, own**2, skips, weight is None, *flags
        )
        if self._must_not_skip and 0 < skipping < topology.world_size:
            raise MisconfigurationException(_NO_SKIPPING)
        if unread:
            return 0.0 if weight is None else self._usual_on_device(weight).item()
        self.total_weight = total * topology.replicas / topology.world_size
        self._last_unit = max(self._unit, squares / weights if weights else 0.0) or self._last_unit
        return self._last_unit if weights else 0.0

    def state_dict(self, parameters: list[Tensor]) -> dict[str, Any]:
        """All ranks call this together."""
        window = mean = None
        if self.batches:
            if self._unread.passes:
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
