"""Fully sharded training, for models that outgrow one device."""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.optim import Optimizer
from torch.utils.checkpoint import checkpoint

from accel.accelerators import Accelerator
from accel.checkpoint.atomic import local_path
from accel.checkpoint.sharded import save_sharded
from accel.errors import MisconfigurationException, RankMismatchError, on_all_ranks
from accel.strategies.base import scale_gradients
from accel.strategies.ddp import DDPStrategy
from accel.strategies.sharding import BRANCH_ADVICE, Root, Weight

Policy = Collection[type[nn.Module] | str] | Callable[[nn.Module], bool]
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_SAMPLE = 8
_ROOT = "accel_fsdp_root"
"""The key of a sharded module's Root in its `__dict__`. As an attribute it would become a child of the module."""


class FSDPStrategy(DDPStrategy):
    """Shards weights, gradients and optimizer state with `fully_shard`, one block at a time.

    A policy is a set of module classes or class names, or a function of a module. Without `auto_wrap_policy`,
    the blocks are the members of the outermost `ModuleList`s and `Sequential`s.
    """

    sharded = communicates_in_backward = True
    _backward_advice = BRANCH_ADVICE

    def __init__(
        self,
        *,
        auto_wrap_policy: Policy | None = None,
        activation_checkpointing_policy: Policy | None = None,
        sharding_strategy: str = "FULL_SHARD",
        state_dict_type: str = "full",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if self._reduce_dtype is not None:
            raise MisconfigurationException("FSDPStrategy sums gradients in their own dtype. Leave reduce_dtype out.")
        if sharding_strategy not in ("FULL_SHARD", "SHARD_GRAD_OP"):
            raise MisconfigurationException(
                f"sharding_strategy is 'FULL_SHARD' or 'SHARD_GRAD_OP', not {sharding_strategy!r}. For none, use DDP."
            )
        if state_dict_type not in ("full", "sharded"):
            raise MisconfigurationException(f"state_dict_type is 'full' or 'sharded', not {state_dict_type!r}.")
        self._wrap_policy, self._checkpointing_policy = auto_wrap_policy, activation_checkpointing_policy
        self._reshard_blocks = sharding_strategy == "FULL_SHARD"
        self.state_dict_type = state_dict_type

    def obstacle(self, accelerator: Accelerator, devices: int) -> str | None:
        if not accelerator.supports_fsdp or accelerator.distributed_strategy is None:
            return "accel does not shard on that device. Pass strategy='auto'."
        return None

    def setup_module(self, module: nn.Module) -> None:
        if _ROOT not in vars(module):  # It stays sharded, for the next run.
            vars(module)[_ROOT] = self._shard(module)
        root = vars(module)[_ROOT]
        root.lockstep, root.label = self._lockstep, f"sharded model {len(self._modules) + 1}"
        root.set_reducing(False)
        self._hold([*self._modules, module])

    def _shard(self, module: nn.Module) -> Root:
        if any(isinstance(layer, FSDPModule) for layer in module.modules()) or any(
            p.is_meta for p in module.parameters()
        ):
            raise MisconfigurationException(
                "FSDPStrategy shards the module itself, from real weights. Build it on the CPU, do not call "
                "fully_shard, and name the blocks with auto_wrap_policy."
            )
        # The model may not fit one device, so it stays where it is until each block has been cut up.
        on_host = all(parameter.is_cpu for parameter in module.parameters())
        self._take_weights_of_rank_zero(module, self._group.process_group if on_host else self._device_group)
        if self._checkpointing_policy is not None:
            for layer in _select(module, self._checkpointing_policy, "activation_checkpointing_policy"):
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        chosen = _select(module, self._wrap_policy, "auto_wrap_policy") if self._wrap_policy else _blocks(module)
        blocks = [block for block in reversed(chosen) if not _shares_weights(block, module)]  # Inner ones first.
        root = Root(module, blocks, self._mesh, self._reshard_blocks)
        module.forward = partial(root.run, module.forward, False)  # For calls from hooks, and after the run.
        return root

    def teardown(self, module: nn.Module) -> None:
        """The shards stay on their devices: the whole model may not fit anywhere."""
        self._hold([other for other in self._modules if other is not module])

    def wrap_step(self, step: Callable[..., Any], module: nn.Module | None = None) -> Callable[..., Any]:
        module = self.lightning_module if module is None else module
        return partial(vars(module)[_ROOT].run, step, module is self.lightning_module)

    def _weights(self) -> list[Weight]:
        return [weight for module in self._modules for weight in vars(module)[_ROOT].weights]

    @contextmanager
    def reducing_gradients(self, parameters: list[Tensor], factor: float) -> Iterator[None]:
        weights = self._weights()
        # Kept from FSDP until a pass reaches them, since the ranks may have different ones.
        for weight in weights:
            weight.held, weight.whole.grad = weight.whole.grad, None
            weight.is_used = weight.is_filled = False
        for module in self._modules:
            vars(module)[_ROOT].set_reducing(True)
        try:
            yield
        finally:
            for module in self._modules:
                vars(module)[_ROOT].set_reducing(False)
        with torch.no_grad(), self._group.waiting("the sum of the gradients"):
            self._finish_reduction(weights)
        if (scale := factor * self._group.topology.replicas) != 1:  # FSDP has taken the mean.
            scale_gradients(parameters, scale)

    def _finish_reduction(self, weights: list[Weight]) -> None:
        """Average the earlier gradients that the pass did not reach, and drop those that only had zeros filled in."""
        for weight, (is_used, is_held) in zip(weights, self._survey(weights), strict=True):
            shard, held, weight.held = weight.shard, weight.held, None
            if is_held:
                total = weight.whole.new_zeros(shard.shape) if held is None else held.contiguous()
                dist.all_reduce(total, group=self._device_group)
                if shard.grad is None:
                    shard.grad = torch.zeros_like(shard)
                shard.grad.to_local().add_(weight.own_part(total), alpha=1 / self._group.topology.replicas)
            elif weight.is_filled and not is_used:
                shard.grad = None

    def _survey(self, weights: list[Weight]) -> list[list[float]]:
        """For each weight, on how many ranks it is used and held.

        The same message carries the first values of two shards. On some devices torch draws a shard's random numbers
        as if it were the whole, so ranks that are seeded alike fill a re-initialised layer with copies of one part.
        """
        if not weights:
            return []
        replica = self._group.topology.replica
        rows = [[weight.is_used, weight.held is not None, *[0] * (2 * _SAMPLE)] for weight in weights]
        message = torch.tensor(rows, dtype=torch.float32, device=self.root_device)
        for row, weight in zip(message, weights if replica < 2 else (), strict=False):
            sample = weight.shard.to_local().detach().flatten()[:_SAMPLE].real
            row[2 + replica * _SAMPLE :][: len(sample)] = sample
        dist.all_reduce(message, group=self._device_group)
        sums = message.tolist()
        for weight, (_, _, *values) in zip(weights, sums, strict=True):
            repeats = values[:_SAMPLE] == values[_SAMPLE:] and len(set(values)) > _SAMPLE - 2
            if repeats and weight.repeats is False and self._check_replicas:
                raise on_all_ranks(
                    RankMismatchError(
                        f"The shards of {weight.name} have become copies of each other. The usual cause is "
                        "re-initialising a sharded layer in a hook where the ranks draw the same random numbers. Draw "
                        "the whole tensor, and copy in distribute_tensor(whole, p.device_mesh, p.placements). If the "
                        "copies are intended, pass check_replicas=False to the strategy."
                    )
                )
            weight.repeats = repeats
        return [row[:2] for row in sums]

    def check_optimizers(self, optimizers: list[Optimizer]) -> None:
        super().check_optimizers(optimizers)
        for weight in (weights := self._weights()):
            weight.repeats = None  # Whatever the run starts from is intended.
        with self._group.waiting("comparing the shards"):
            self._survey(weights)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: str | os.PathLike[str], storage_options: Any = None
    ) -> None:
        if self.state_dict_type == "sharded":
            save_sharded(checkpoint, local_path(filepath), self._group)
        else:
            super().save_checkpoint(checkpoint, filepath, storage_options)

    def accumulating_parameters(self, parameters: list[Tensor]) -> list[Tensor]:
        whole = {weight.shard: weight.whole for weight in self._weights()}
        return [whole.get(parameter, parameter) for parameter in parameters]


def _blocks(module: nn.Module) -> list[nn.Module]:
    found = []
    for child in module.children():
        if isinstance(child, _CONTAINERS):
            for member in child.children():
                if isinstance(member, (nn.ModuleList, nn.ModuleDict)):  # These have no forward to gather around.
                    found += _blocks(nn.ModuleList([member]))
                elif next(member.parameters(), None) is not None and type(member).forward is not nn.Module.forward:
                    found.append(member)
        else:
            found += _blocks(child)
    return list(dict.fromkeys(found))


def _select(module: nn.Module, policy: Policy, argument: str) -> list[nn.Module]:
    def matches(layer: nn.Module) -> bool:
        if isinstance(policy, type):
            return isinstance(layer, policy)
        if callable(policy):
            return policy(layer)
        names = {name for cls in type(layer).__mro__ for name in (cls.__name__, f"{cls.__module__}.{cls.__name__}")}
        return any(kind in names if isinstance(kind, str) else isinstance(layer, kind) for kind in policy)

    if chosen := [layer for layer in module.modules() if layer is not module and matches(layer)]:
        return chosen
    kinds = ", ".join(sorted({type(layer).__name__ for layer in module.modules()}))
    raise MisconfigurationException(f"{argument} matches no layer of the model, which has: {kinds}.")


def _shares_weights(block: nn.Module, module: nn.Module) -> bool:
    """A weight that is also used outside its block has to stay with the root, which is gathered all step long."""
    inside = set(block.modules())
    own = set(block.parameters())
    return any(own.intersection(layer.parameters(recurse=False)) for layer in module.modules() if layer not in inside)
