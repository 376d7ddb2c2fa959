"""A sharded module: its steps, which may branch, write to the weights, and run backward passes of their own."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.utils.hooks import RemovableHandle

from accel import internals
from accel.data.batches import map_tensors
from accel.distributed.lockstep import Lockstep, Schedule
from accel.errors import MisconfigurationException, on_all_ranks
from accel.strategies import widening
from accel.strategies.aliases import collecting_aliases
from accel.strategies.shards import Weight
from accel.strategies.units import Unit

_FULL_WIDTH = "Pass mixed_precision=False to the strategy, which gathers float32 and takes more memory."
_ABOUT_DTYPES = ("dtype", "scalar type", "weight type", "same type")


class Root(nn.Module):
    """FSDP gathers weights around a `forward`, and steps need not call theirs. So the step is this one's forward.

    The last unit has the weights outside all blocks.
    """

    def __init__(self, module: nn.Module, policy: MixedPrecisionPolicy) -> None:
        super().__init__()
        self.module, self.policy = module, policy
        self.names = {layer: name for name, layer in module.named_modules()}
        self.lockstep: Lockstep
        self.autocast: Callable[[torch.dtype], AbstractContextManager[Any]]
        self.label, self.calls = "", 0
        self.units: list[Unit] = []
        self.weights: list[Weight] = []
        self.narrow_dtype: torch.dtype | None = None
        """The dtype of the gathered weights, where it is not the shards'."""
        self._widening: list[RemovableHandle] = []
        self.schedule: Schedule | None = None
        self.in_trainer_step = self.steps_by_hand = self.reduces = False
        self.is_in_use = False
        """Whether a run or an Engine has set it up and has not ended."""
        self.is_irregular = False
        """Whether the ranks have run different blocks since the last backward pass."""
        self.request: Callable[[Unit, bool], None] | None = None
        """In a backward pass that the ranks do not run alike: asks all for a unit's gather, or with True its sum."""
        self._expected: dict[str, list[int]] = {}
        self._gathers_on_demand = False

    def add(self, unit: Unit) -> None:
        self.units.append(unit)
        self.weights += unit.weights
        narrowed = (weight.whole.dtype for weight in unit.weights if weight.is_narrow)
        self.narrow_dtype = next(narrowed, self.narrow_dtype)

    def hook_widening(self) -> None:
        for handle in self._widening:
            handle.remove()
        self._widening = widening.add_hooks(self.module) if self.narrow_dtype else []

    def change_policy(self, policy: MixedPrecisionPolicy) -> bool:
        """Between runs, for the units that the module has not sharded itself. False if it cannot be."""
        if policy == self.policy:
            return True
        if self.is_in_use:
            return False
        self.release()
        changed = [internals.replace_precision_policy(unit.module, self.policy, policy) for unit in self.units]
        units, self.units, self.weights, self.narrow_dtype = self.units, [], [], None
        for unit in units:
            unit.find_weights()
            self.add(unit)
        self.hook_widening()
        if all(changed):
            self.policy = policy
        return all(changed)

    def forward(self, step: Callable[[], Any]) -> Any:
        return step()

    def set_reducing(self, reduces: bool) -> None:
        self.reduces = reduces
        for unit in self.units:
            unit.module.set_requires_gradient_sync(reduces, recurse=False)

    def run(self, step: Callable[..., Any], in_trainer_step: bool, /, *args: Any, **kwargs: Any) -> Any:
        """Call `step` with the root's weights gathered. All ranks do so together."""
        if self.schedule is not None:
            if self._gathers_on_demand:
                self._gather_on_demand()
            return step(*args, **kwargs)
        if self.narrow_dtype and not torch.is_autocast_enabled(self.lockstep.device.type):  # A call from a hook.
            with self.autocast(self.narrow_dtype):
                result = self._run(step, in_trainer_step, args, kwargs)
            return map_tensors(result, lambda tensor: tensor.float() if tensor.dtype == self.narrow_dtype else tensor)
        return self._run(step, in_trainer_step, args, kwargs)

    def _run(self, step: Callable[..., Any], in_trainer_step: bool, args: Any, kwargs: Any) -> Any:
        trains = torch.is_grad_enabled()
        what = f"{getattr(step, '__name__', 'a call')} of {self.label}{'' if trains else ' under no_grad'}"
        if not in_trainer_step:  # Nothing else says that the other ranks have made this call too.
            self.lockstep.group.sum(what)
        self.calls += 1
        self.release()  # A call without a backward pass may have left weights gathered, which are old by now.
        for weight in self.weights:
            weight.check_shard()
            weight.change, weight.is_written = None, False
        try:
            with self.lockstep.step(self._expected.get(what, ()), lambda index: self.units[index].serve()) as schedule:
                self.schedule, self.in_trainer_step = schedule, in_trainer_step
                self.steps_by_hand = in_trainer_step and not self.module.automatic_optimization
                with collecting_aliases([weight for weight in self.weights if weight.is_narrow]):
                    result = self(lambda: step(*args, **kwargs))
            for unit in self.units:
                unit.keep_changes()
                if unit.reshard or not trains:
                    unit.module.reshard()
        except RuntimeError as error:
            if explanation := self._explain(str(error)):
                raise MisconfigurationException(explanation) from error
            raise
        finally:
            self.schedule, self.in_trainer_step, self.steps_by_hand = None, False, False
            for unit in self.units:
                unit.forget_step()
        if schedule.is_uniform:
            self._expected[what] = schedule.history
        self.is_irregular |= trains and not schedule.is_uniform
        self._check_changes()
        return result

    def _explain(self, error: str) -> str | None:
        if "mixed torch.Tensor and DTensor" in error:
            return (
                "Under FSDP a block's weights are whole only inside its own forward, and the step combined a shard "
                "with an ordinary tensor. Move that code into the block or into a hook such as on_train_batch_end, or "
                "leave the layer out of auto_wrap_policy. After manual_backward or an optimizer's step, the other "
                "weights are shards too, until their layer is called. Under tensor parallelism, check the plan."
            )
        if self.steps_by_hand and "more than one element of the written-to tensor" in error:
            return (
                f"{error}\nUnder FSDP the gradients belong to the shards, and a step sees gathered weights until its "
                "backward pass. Use self.manual_backward and self.clip_gradients, or the optimizer's parameters."
            )
        if self.narrow_dtype and any(word in error.lower() for word in _ABOUT_DTYPES):
            return (
                f"{error}\nFSDP gathers the weights as {self.narrow_dtype}. If this operation needs them in float32, "
                f"cast them there with .float(). Or: {_FULL_WIDTH}"
            )
        return None

    # Backward passes and optimizer steps inside a step.

    def release(self) -> None:
        """Put the shards in the layers, for the optimizer to change."""
        if self.schedule is not None:
            self.settle()
        for unit in self.units:
            unit.module.reshard()

    def settle(self) -> None:
        """The weights that are gathered now are about to be freed, in the middle of a step."""
        for unit in self.units:
            unit.keep_changes()
        if not self._gathers_on_demand:
            self._gathers_on_demand = True
            own = {weight.name for weight in self.units[-1].weights}
            paths = {name.rsplit(".", depth)[0] for name in own for depth in range(1, name.count(".") + 1)}
            for layer, name in self.names.items():
                if name in paths:
                    layer.register_forward_pre_hook(self._gather_on_demand, prepend=True)

    @torch.compiler.disable
    def _gather_on_demand(self, *_: Any) -> None:
        """Not sooner, so that `clip_grad_norm_(self.parameters())` after a backward pass finds the gradients."""
        if self.schedule is not None and (own := self.units[-1]).weights and not own.is_gathered:
            self.schedule.enter(own.index)
            own.serve()

    @contextmanager
    def interrupted(self, loss: Tensor) -> Iterator[Tensor]:
        """For a backward pass inside a step. Gives the loss as if the step had returned it."""
        schedule = self.schedule
        assert schedule is not None
        schedule.meet("a backward pass")
        self.is_irregular |= not schedule.is_uniform
        loss = self(loss.clone)
        self.settle()
        self.schedule, self.steps_by_hand, by_hand = None, False, self.steps_by_hand
        try:
            yield loss
        finally:
            self.schedule, self.steps_by_hand = schedule, by_hand

    # Writes to the weights.

    def _check_changes(self) -> None:
        """Each rank keeps its own part of an update, which is right only if all made the same update."""
        for weight in self.weights:
            weight.check_shard()
        changed = [(weight, weight.change) for weight in self.weights if weight.change is not None]
        zero = torch.zeros((), dtype=torch.int32, device=self.lockstep.device)
        total = torch.stack([zero, *(change for _, change in changed)]).sum()
        is_written = zero + any(weight.is_written for weight in self.weights)
        lost = torch.stack([is_written, *(change for weight, change in changed if not weight.is_exact)]).any()
        lowest, highest = self.lockstep.extremes_on_device("comparing in-place updates", total, lost)
        if highest[1]:
            own = [weight.name for weight, change in changed if weight.is_written or (not weight.is_exact and change)]
            name = next(name for names in self.lockstep.group.gather("a lost update", own) for name in names)
            raise on_all_ranks(
                MisconfigurationException(
                    f"The step wrote to {name} while it was gathered. That is a copy in 16 bits, or off the host under "
                    "cpu_offload, so the shard cannot take the update. Move it into a hook such as "
                    f"on_train_batch_end. Or, without cpu_offload: {_FULL_WIDTH}"
                )
            )
        if lowest != highest:
            names = [f"a change to {weight.name} with checksum {int(change)}" for weight, change in changed if change]
            advice = (
                "Under FSDP an in-place update must be the same on every rank, so it cannot depend on the rank's own "
                "batch or random numbers. Combine the ranks' values first, with trainer.strategy.reduce or broadcast."
            )
            raise self.lockstep.difference("what they wrote to the weights", names, advice)
