"""What accel adds around `fully_shard`, which assumes that all ranks run the same code and change no weight in it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from accel.data.batches import leaves
from accel.distributed.graph import mark
from accel.distributed.lockstep import Lockstep, Schedule
from accel.errors import MisconfigurationException
from accel.internals import version

_ANCHOR = "accel_anchor"
BRANCH_ADVICE = (
    "Under FSDP all ranks must train the same sharded blocks in a step. Leave a layer that only some batches use out "
    "of auto_wrap_policy: it then stays with the root, which any rank may use or skip. Or use strategy='ddp'."
)


class Weight:
    """One parameter: the shard that the optimizer has, and the whole that a forward pass sees while it is gathered."""

    def __init__(self, name: str, shard: Any, whole: Tensor) -> None:
        self.name, self.shard, self.whole = name, shard, whole
        self.held: Tensor | None = None
        """This rank's gradient from earlier passes, while it waits to be summed."""
        self.is_used = self.is_filled = False
        """Whether this rank had a gradient in the current reducing pass, and whether it sent zeros instead."""
        self.repeats: bool | None = None
        """Whether two ranks' shards began with the same values when last compared."""
        self.change: Tensor | None = None
        """A checksum of what the current step has done to the whole."""
        self._gathered = whole.data
        self._storage = shard.untyped_storage()
        self._before: tuple[Tensor, Tensor, int | None] | None = None

    def own_part(self, whole: Tensor) -> Tensor:
        mesh = self.shard.device_mesh
        rows = -(-len(whole) // mesh.size())
        return whole[mesh.get_local_rank() * rows :][:rows]

    def note_values(self) -> None:
        self._before = self.own_part(self._gathered).clone(), _bit_sum(self._gathered), version(self.shard)

    def keep_changes(self, in_step: bool) -> None:
        """Copy into the shard what was written to the whole since `note_values`, which FSDP would throw away."""
        assert self._before is not None
        (before, checksum, shard_version), self._before = self._before, None
        if in_step and version(self.shard) != shard_version:
            raise MisconfigurationException(
                f"The step changed a shard of {self.name} while FSDP had the whole gathered, so the step did not see "
                "the change. Reach the parameter through its module, not through an optimizer or a list made earlier."
            )
        if self.whole.data_ptr() != self._gathered.data_ptr():  # After `weight.data = ...`.
            self.whole.data = self._gathered.copy_(self.whole)
        after, local = self.own_part(self._gathered), self.shard.to_local().data
        torch.where(after != before, after, local, out=local)
        change = _bit_sum(self._gathered) - checksum
        self.change = change if self.change is None else self.change + change

    def check_shard(self) -> None:
        if self.shard.untyped_storage() is not self._storage:
            self._storage = self.shard.untyped_storage()
            raise MisconfigurationException(
                f"Something assigned to {self.name}.data, which torch ignores for a parameter that FSDP has sharded. "
                "Update it in place, with copy_, lerp_ or clamp_ under torch.no_grad()."
            )

    def prepare_reduction(self) -> None:
        """FSDP sums only the gradients that exist, so each rank must bring one for every trained parameter."""
        whole, held, self.held = self.whole, self.held, None
        if held is not None:
            whole.grad = held if whole.grad is None else whole.grad.add_(held)
        self.is_used |= whole.grad is not None or (self.shard.grad is not None and not self.is_filled)
        if whole.grad is None and whole.requires_grad:
            whole.grad, self.is_filled = whole.new_zeros(whole.shape), True


class Unit:
    """A module whose parameters are gathered together, around its forward.

    FSDP sums a unit's gradients when backward reaches the unit's inputs, or else at the very end. That would depend on
    whether this rank's inputs require a gradient, so each call gets an extra input that always does: its anchor.
    """

    def __init__(self, root: "Root", module: Any, name: str, mesh: DeviceMesh, reshard: bool) -> None:
        self.module, self.name, self.reshard = module, name, reshard
        self.is_running = False
        self._root, self._index, self._anchor = root, len(root.units), None
        names = [name for name, _ in module.named_parameters()]
        # The order of the hooks: _before_gather, FSDP's, _after_gather, forward, _before_reshard, FSDP's.
        module.register_forward_pre_hook(self._after_gather, prepend=True, with_kwargs=True)
        module.register_forward_hook(self._before_reshard)
        fully_shard(module, mesh=mesh, reshard_after_forward=reshard)
        module.register_forward_pre_hook(self._before_gather, prepend=True, with_kwargs=True)
        shards = list(module.parameters())
        module.unshard()
        self.weights = [
            Weight(own.removeprefix("module.") if module is root else f"{name}.{own}", shard, whole)
            for own, shard, whole in zip(names, shards, module.parameters(), strict=True)
            if whole is not shard  # The others belong to inner units.
        ]
        module.reshard()

    def note_values(self) -> None:
        with torch.no_grad():
            for weight in self.weights:
                weight.note_values()

    def keep_changes(self) -> None:
        with torch.no_grad():
            for weight in self.weights:
                weight.keep_changes(self._root.in_trainer_step)

    def serve(self) -> None:
        """Take part in a gather that another rank needs."""
        if self.is_running and self.reshard:
            self.keep_changes()
            self.module.reshard()
        self.module.unshard()
        if self.is_running or not self.reshard:
            self._stay_gathered()
        else:
            self.module.reshard()

    def _stay_gathered(self) -> None:
        if self not in self._root.gathered:
            self.note_values()
        if not self.reshard and self._root.schedule is not None:
            self._root.gathered[self] = None

    @torch.compiler.disable
    def _before_gather(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._root.schedule is not None and module is not self._root:
            self._root.schedule.enter(self._index)
        if not torch.is_grad_enabled():
            return None
        return args, {**kwargs, _ANCHOR: torch.zeros((), device=self._root.lockstep.device, requires_grad=True)}

    @torch.compiler.disable
    def _after_gather(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        self._anchor = anchor = kwargs.pop(_ANCHOR, None)
        if anchor is not None and anchor.grad_fn is not None:  # FSDP's node, which sums the gradients.
            anchor.grad_fn.register_prehook(self._before_reduction)
        self.is_running = True
        self._stay_gathered()
        return args, kwargs

    @torch.compiler.disable
    def _before_reshard(self, module: nn.Module, args: Any, output: Any) -> None:
        self.is_running = False
        if self not in self._root.gathered:
            self.keep_changes()
        anchor, self._anchor = self._anchor, None
        if anchor is not None:
            outputs = (leaf for leaf in leaves(output) if isinstance(leaf, Tensor))
            mark(outputs, f"{self.name} (call {self._root.calls} of {self._root.label})", anchor)

    def _before_reduction(self, gradients: Any) -> None:
        for weight in self.weights if self._root.reduces else ():
            weight.prepare_reduction()


class Root(nn.Module):
    """FSDP gathers weights around a `forward`, and steps need not call theirs. So the step is this one's forward."""

    def __init__(self, module: nn.Module, blocks: list[nn.Module], mesh: DeviceMesh, reshard: bool) -> None:
        super().__init__()
        self.module = module
        self.lockstep: Lockstep
        self.label, self.calls = "", 0
        self.schedule: Schedule | None = None
        self.in_trainer_step = self.reduces = False
        self.gathered: dict[Unit, None] = {}
        """The blocks of the running step that keep their weights until backward."""
        self._expected: dict[str, list[int]] = {}
        self.units: list[Unit] = []
        names = {layer: name for name, layer in module.named_modules()}
        for block in blocks:
            self.units.append(Unit(self, block, names[block], mesh, reshard))
        self.units.append(Unit(self, self, type(module).__name__, mesh, True))
        self.weights = [weight for unit in self.units for weight in unit.weights]

    def forward(self, step: Callable[[], Any]) -> Any:
        return step()

    def set_reducing(self, reduces: bool) -> None:
        self.reduces = reduces
        self.set_requires_gradient_sync(reduces)  # type: ignore[operator]

    def run(self, step: Callable[..., Any], in_trainer_step: bool, /, *args: Any, **kwargs: Any) -> Any:
        """Call `step` with the root's weights gathered. All ranks do so together."""
        if self.schedule is not None:
            return step(*args, **kwargs)
        trains = torch.is_grad_enabled()
        what = f"{getattr(step, '__name__', 'a call')} of {self.label}{'' if trains else ' under no_grad'}"
        if not in_trainer_step:  # Nothing else says that the other ranks have made this call too.
            self.lockstep.group.sum(what)
        self.calls += 1
        for weight in self.weights:
            weight.check_shard()
            weight.change = None
        try:
            with self.lockstep.step(self._expected.get(what, ()), lambda index: self.units[index].serve()) as schedule:
                self.schedule, self.in_trainer_step = schedule, in_trainer_step
                result = self(lambda: step(*args, **kwargs))
            for unit in self.gathered:
                unit.keep_changes()
                if not trains:
                    unit.module.reshard()
        except RuntimeError as error:
            if "mixed torch.Tensor and DTensor" not in str(error):
                raise
            raise MisconfigurationException(
                "Under FSDP a block's weights are whole only inside its own forward, and the step combined a shard "
                "with an ordinary tensor. Move that code into the block or into a hook such as on_train_batch_end, or "
                "leave the layer out of auto_wrap_policy."
            ) from error
        finally:
            self.schedule, self.in_trainer_step, self.gathered = None, False, {}
            for unit in self.units:
                unit.is_running = False
        if schedule.is_uniform:
            self._expected[what] = schedule.history
        elif trains:  # FSDP prefetches in backward by what this rank ran in forward.
            names = [self.units[index].name if index >= 0 else "no further block" for index in schedule.history]
            raise self.lockstep.difference("the blocks that they ran", names, BRANCH_ADVICE)
        self._check_changes()
        return result

    def _check_changes(self) -> None:
        """Each rank keeps its own part of an update, which is right only if all made the same update."""
        for weight in self.weights:
            weight.check_shard()
        changes = {weight.name: weight.change for weight in self.weights if weight.change is not None}
        total = torch.stack([torch.zeros((), dtype=torch.int32, device=self.lockstep.device), *changes.values()]).sum()
        if not self.lockstep.agree("comparing in-place updates", total):
            names = [f"a change to {name} with checksum {int(change)}" for name, change in changes.items() if change]
            advice = (
                "Under FSDP an in-place update must be the same on every rank, so it cannot depend on the rank's own "
                "batch or random numbers. Combine the ranks' values first, with trainer.strategy.reduce or broadcast."
            )
            raise self.lockstep.difference("what they wrote to the weights", names, advice)


def _bit_sum(tensor: Tensor) -> Tensor:
    bits = {1: torch.uint8, 2: torch.int16}.get(tensor.element_size(), torch.int32)
    return tensor.reshape(-1).view(bits).sum(dtype=torch.int32)
