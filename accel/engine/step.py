"""The training step that the Trainer and the Engine share: a backward pass, clipping, and the optimizer's update."""

import math
import zlib
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from accel.checkpoint.weights import is_sharded
from accel.data.sources import Round
from accel.engine import stock_step
from accel.engine.local_gradients import LocalGradients, all_equal
from accel.engine.optimizers import Closure, searches, takes_closure
from accel.engine.plan import check_optimizers
from accel.engine.scaler import LossScaler
from accel.engine.unread_weights import UnreadWeights, as_exact_as
from accel.engine.write_detector import WriteDetector
from accel.engine.zero_weight import clearing_nans, discarding_gradients
from accel.errors import MisconfigurationException, RankMismatchError, on_all_ranks
from accel.notices import warn
from accel.strategies import SingleDeviceStrategy
from accel.strategies.base import Strategy, parameters_of

_NOTHING = nullcontext()
_USE_OURS = "Call self.manual_backward(loss) under manual optimization, or the Engine's `backward`."
_WHICH_BATCH = (
    "The loop has taken several batches, as `zip` and reading ahead do, and they are split unlike over the ranks. This "
    "loss counts by the last of them. Pass `weight=` to `backward`, with 0 for a batch at which "
    "`engine.is_padding_batch` was true, or use drop_last=True."
)


class Step:
    def __init__(self, strategy: Strategy, scaler: LossScaler | None) -> None:
        self.strategy, self.scaler = strategy, scaler
        self.topology = strategy.communicator.topology
        self.optimizers: list[Optimizer] = []
        self.modules: list[nn.Module] = []
        """Modules whose gradients are averaged even where no optimizer holds their parameters."""
        self.before_backward: list[Callable[[Tensor], None]] = []
        self.before_update: list[Callable[[Optimizer], None]] = []
        self.updated = True
        """False after an update that the loss scaler, or a total weight of zero, called off."""
        self.searches = False
        """Whether an optimizer decides by the value of the loss, which must then be the same on all ranks."""
        self.has_unsynced_gradients = False
        self.local = LocalGradients(strategy, self.parameters)
        self.unread = UnreadWeights(strategy, drops_gradients=not strategy.sharded)
        """The weights that `add_gradients` got on the device."""
        self._taking_closures: list[Optimizer] = []
        self._outside = nn.ParameterDict()
        self._holding: set[Tensor] = set()
        """The parameters that were trained in a pass whose gradients have not been sent."""
        self._mark_step = strategy.accelerator.mark_step
        self._backward_pass, self._optimizer_step = self._run_backward, stock_step.step
        self.note_unsynced(False)

    def set_optimizers(self, optimizers: list[Optimizer]) -> None:
        self.optimizers = list(optimizers)
        self._taking_closures = list(filter(takes_closure, optimizers))
        self.searches = any(map(searches, optimizers))
        check_optimizers(optimizers, self.strategy, loss_scaling=self.scaler is not None)
        self.watch_parameters()

    def watch_parameters(self) -> None:
        """Look out for the user's own backward passes, where those would miss the scaler or the other ranks."""
        if self.scaler or self.topology.world_size > 1:
            self.local.watch(self.parameters())

    def time_with(self, timed: Callable[[str, Any], Any]) -> None:
        self._backward_pass = timed("backward", self._backward_pass)
        self._optimizer_step = timed("optimizer", self._optimizer_step)

    def parameters(self) -> list[Tensor]:
        others = (parameter for module in self.modules for parameter in module.parameters())
        return list(dict.fromkeys([*parameters_of(*self.optimizers), *others]))

    def share_outside_parameters(self, modules: list[nn.Module]) -> None:
        """Trained tensors that no module holds, such as a learnt temperature, start from rank 0's values too."""
        if self.topology.world_size == 1:
            return
        known = {parameter for module in (*modules, self._outside) for parameter in module.parameters()}
        new = [each for each in parameters_of(*self.optimizers) if each not in known]
        new = [each for each in new if not is_sharded(each) and not each.is_meta]
        values = self.strategy.communicator.broadcast("sharing the weights", [each.detach().cpu() for each in new])
        with torch.no_grad():
            for tensor, value in zip(new, values or (), strict=False):  # Unlike optimizers are reported later.
                tensor.copy_(value if value.shape == tensor.shape else tensor)
                self._outside[f"tensor {len(self._outside)} of those outside the modules"] = tensor

    def check_weights(self, modules: list[nn.Module]) -> None:
        for module in [*modules, self._outside] if self._outside else modules:
            self.strategy.check_weights(module)

    def may_call_closure(self, optimizer: Optimizer | None) -> bool:
        return optimizer in self._taking_closures

    # Backward.

    def backward(
        self,
        loss: Tensor | None,
        parameters: list[Tensor],
        counts: bool,
        factor: float | None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """One pass of a weighted loss, which is left out if it is None and adds nothing unless it `counts`.

        With a `factor`, the gradients then become the sum over the replicas of `factor` times their own.
        """
        if loss is not None:
            loss = self.scaler.scale(loss) if self.scaler else loss
            for hook in self.before_backward:
                hook(loss)
        active, self.local.active = self.local.active, False
        try:
            self._backward_pass(loss, parameters, counts, factor, args, kwargs)
        finally:
            self.local.active = active
        if self.topology.world_size > 1 and not self.strategy.sharded:
            self._send_frozen(parameters, factor)
        self._mark_step()

    def _send_frozen(self, parameters: list[Tensor], factor: float | None) -> None:
        """A layer that has been frozen since an earlier pass of this step still has its gradient from that pass."""
        if factor is None:
            self._holding.update(parameter for parameter in parameters if parameter.requires_grad)
        elif self._holding:
            frozen = [each.requires_grad_() for each in parameters if each in self._holding and not each.requires_grad]
            self._holding.clear()
            with self.strategy.reducing_gradients(frozen, factor):
                pass
            for parameter in frozen:
                parameter.requires_grad_(False)

    def _run_backward(
        self, loss: Tensor | None, parameters: list[Tensor], counts: bool, factor: float | None, args: Any, kwargs: Any
    ) -> None:
        strategy, optimizer = self.strategy, self.optimizers[0] if len(self.optimizers) == 1 else None
        if counts and factor == 1 and loss is not None and type(strategy) is SingleDeviceStrategy:
            return strategy.backward(loss, optimizer, *args, **kwargs)  # Nothing to reduce, scale or undo.
        with _NOTHING if factor is None else strategy.reducing_gradients(parameters, factor):
            if loss is not None:
                with _NOTHING if counts else self._leaving_no_trace(loss, parameters):
                    strategy.backward(loss, optimizer, *args, **kwargs)

    def _leaving_no_trace(self, loss: Tensor, parameters: list[Tensor]) -> Any:
        if self.topology.world_size == 1 and not self.strategy.sharded:
            return discarding_gradients(parameters)
        return clearing_nans(loss, parameters)

    def add_gradients(
        self, loss: Tensor, weight: float | Tensor, sync: bool, args: Any, kwargs: Any, rival: float | None = None
    ) -> None:
        """Add the gradient of the weighted mean of the replicas' losses to those that are there.

        The weight goes into the loss and the replicas average plainly, which leaves earlier gradients as they are.
        A weight that is a tensor stays unread. `rival` is the weight of another batch that the loss may be from.
        """
        ranks, replicas = self.topology.world_size, self.topology.replicas
        if ranks == 1 and not self.strategy.sharded:
            if isinstance(weight, Tensor):
                with self.unread.backward(weight, weight, self.parameters()):
                    return self.backward(loss, [], True, 1, *args, **kwargs)
            self.read_weights()
            if weight:
                return self.backward(loss, [], True, 1, *args, **kwargs)
        parameters = self.parameters()
        if not self.has_unsynced_gradients and ranks > 1:
            self.local.average_if_replaced(parameters)
        own = 0.0 if isinstance(weight, Tensor) else weight
        rival = own if rival is None else rival
        total, rivals, syncing, unread = self.exchange(
            "a call of manual_backward or backward", parameters, own, rival, sync, isinstance(weight, Tensor)
        )
        if unread:
            (common,) = self.unread.sum_over_replicas(weight)
            if isinstance(weight, Tensor) and not syncing:
                with self.unread.backward(weight, common, parameters):
                    part = torch.where(common > 0, as_exact_as(loss, weight) * ranks / common, 0)
                    self.backward(loss * part, parameters, True, None, *args, **kwargs)
                self.note_unsynced(True)
                return self.local.note_averaged(parameters)
            own, total = checked_weight(weight, "backward got"), common.item()
        elif not math.isclose(own * rivals, rival * total):
            warn(_WHICH_BATCH)
        self.read_weights()
        share = own * ranks / total if total else 0.0
        weighted = None if not total and not self.strategy.sharded else loss if share == 1 else loss * share
        self.backward(weighted, parameters, own > 0, 1 / replicas if syncing else None, *args, **kwargs)
        self.note_unsynced(not syncing)
        self.local.note_averaged(parameters)

    def read_weights(self, *others: Tensor) -> list[float]:
        """Check the unread weights, and `others`, whose values come with the same wait for the device."""
        if not self.unread.passes and not others:
            return []
        earlier, _, values = self.unread.read(*others)
        return [checked_weight(each, "backward got") for each in earlier + values][len(earlier) :]

    def exchange(self, what: str, parameters: list[Tensor], *values: float) -> list[float]:
        """The sums of `values` over the ranks, which must be about to send the gradients of the same parameters."""
        mark = zlib.crc32(bytes([parameter.requires_grad for parameter in parameters])) % 2**16
        ranks, marks, squares, *sums = self.strategy.communicator.sum(what, 1, mark, mark**2, *values)
        if not all_equal(int(ranks), marks, squares):
            message = "The ranks have frozen different parameters. Call requires_grad_ alike on every rank."
            raise on_all_ranks(RankMismatchError(message))
        return sums

    def note_unsynced(self, unsynced: bool) -> None:
        """Say whether the gradients are each replica's own, weighted and waiting to be averaged."""
        self.has_unsynced_gradients = unsynced
        causes = {
            "under a loss scaler, which would shrink its gradients": self.scaler,
            "under FSDP, which would not share its gradients": self.strategy.sharded,
            "while no_backward_sync held other gradients back": unsynced,
        }
        self.local.obstacle = next((f"{cause}. {_USE_OURS}" for cause, holds in causes.items() if holds), None)

    def _sync_held_gradients(self) -> None:
        """The last pass before a step may have stood inside `no_backward_sync`, as at the end of an odd epoch."""
        self.read_weights()
        if self.has_unsynced_gradients:
            self.backward(None, parameters := self.parameters(), True, 1 / self.topology.replicas)
            self.note_unsynced(False)
            self.local.note_averaged(parameters)

    # Clipping.

    def clip(self, module: nn.Module | None, optimizer: Optimizer, algorithm: str, limit: float, **options: Any) -> Any:
        """Clip the whole, unscaled gradient by "norm" or by "value"."""
        self._sync_held_gradients()
        shared = self.topology.world_size > 1 and self.local.active
        if shared:
            self.local.average_if_replaced(parameters_of(optimizer))
        if self.scaler:
            self.scaler.unscale(optimizer)
        if algorithm == "norm":
            return self.strategy.clip_gradients_norm(module, optimizer, limit, **options)
        return self.strategy.clip_gradients_value(module, optimizer, limit)

    # The update.

    def update(self, optimizer: Optimizer, loss: Any, again: Closure | None, options: dict[str, Any]) -> Any:
        """Step on the gradients that are there, which are those of `loss`. `again` makes new ones."""
        self._prepare(optimizer)
        self.updated = self.scaler is None or self.scaler.allows_step(optimizer)
        if not self.updated:
            return None
        if again is None or not self.may_call_closure(optimizer):
            return self._apply(optimizer, options, loss)
        with ExitStack() as stack:
            detector, unread = WriteDetector(stack, parameters_of(optimizer)), [loss]

            def closure() -> Any:
                detector.stop()
                # The first call needs no new pass, unless the optimizer has moved the weights or cleared the gradients.
                if unread and not detector.needs_new_gradients:
                    return unread.pop()
                unread.clear()
                return self._evaluate(optimizer, again)

            return self._apply(optimizer, {**options, "closure": closure}, loss)

    def update_on_request(self, optimizer: Optimizer, closure: Closure | None, options: dict[str, Any]) -> Any:
        """What the user's own `optimizer.step(closure)` does."""

        def evaluate() -> Any:
            loss = closure() if closure else None
            self._average_for(optimizer)
            if self.searches and isinstance(loss, Tensor):
                return self.mean_over_replicas(loss.detach(), self.local.weight)
            return loss

        if closure is None or self.scaler or not self.may_call_closure(optimizer):
            return self.update(optimizer, evaluate(), closure and evaluate, options)
        self._average_for(optimizer)  # The optimizer may read the gradients that are there before it calls the closure.
        self.updated = True
        return self._apply(optimizer, {**options, "closure": lambda: self._evaluate(optimizer, evaluate)}, None)

    def _average_for(self, optimizer: Optimizer) -> None:
        self._sync_held_gradients()
        if self.topology.world_size > 1:
            self.local.average_before_step(self.optimizers.index(optimizer), parameters_of(optimizer))

    def _evaluate(self, optimizer: Optimizer, closure: Closure) -> Any:
        if self.scaler:
            raise MisconfigurationException(
                f"{type(optimizer).__name__} needs new gradients inside its step, which a loss scaler does not allow. "
                "Use precision='bf16-mixed'."
            )
        with torch.enable_grad():
            loss = closure()
        self._prepare(optimizer)
        return loss

    def _prepare(self, optimizer: Optimizer) -> None:
        if self.scaler:
            self.scaler.unscale(optimizer)
        for hook in self.before_update:
            hook(optimizer)

    def _apply(self, optimizer: Optimizer, options: dict[str, Any], loss: Any) -> Any:
        returned = self._optimizer_step(optimizer, options)
        self._mark_step()
        return loss if returned is None else returned

    def mean_over_replicas(self, loss: Tensor, weight: float) -> Tensor:
        """A line search must see one loss on all ranks, or they would take different numbers of steps."""
        if self.topology.world_size == 1:
            return loss
        own = loss.item() * weight if weight else 0.0
        total, weights = self.strategy.communicator.sum("a closure's loss", own, weight)
        return loss.new_tensor(total / weights)


def weight_of(deal: Round) -> float:
    """What a batch counts for unless the user says otherwise."""
    return 0.0 if not deal.present else 1.0 if deal.samples is None else float(deal.samples)


def is_on_device(number: Any) -> bool:
    """Whether this is one number that the host would have to wait for."""
    return type(number) is Tensor and not number.is_cpu and number.numel() == 1


def as_scalar(number: Tensor) -> Tensor:
    """A copy, since the user or the optimizer may change the original in place."""
    return number.detach().reshape(()).to(number.dtype if number.dtype == torch.float64 else torch.float32, copy=True)


def checked_weight(weight: Any, given_by: str) -> float:
    size = math.prod(getattr(weight, "shape", ()))
    if size != 1 or not hasattr(weight, "__float__"):
        what = f"has the shape {list(weight.shape)}" if size != 1 else f"is a {type(weight).__name__}"
        raise MisconfigurationException(
            f"The weight that {given_by} {what}, and must be one number: what the batch's mean loss counts for. To "
            "weight samples, take the loss (losses * weights).sum() / weights.sum() and the weight weights.sum()."
        )
    number = float(weight.item() if hasattr(weight, "item") else weight)
    if not 0 <= number < math.inf:
        raise MisconfigurationException(f"{given_by} weight={number}. It must be finite, from 0 up.")
    return number
