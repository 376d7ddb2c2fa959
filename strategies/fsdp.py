"""Fully sharded training, for models that outgrow one device."""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.utils.checkpoint import checkpoint

from accel.accelerators import Accelerator
from accel.checkpoint.atomic import local_path
from accel.checkpoint.sharded import save_sharded
from accel.errors import MisconfigurationException
from accel.strategies.base import scale_gradients
from accel.strategies.ddp import DDPStrategy

Policy = Collection[type[nn.Module] | str] | Callable[[nn.Module], bool]
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


class _Root(nn.Module):
    """FSDP gathers weights around a `forward`, and steps need not call theirs. So the step is this one's forward."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.whole: dict[Tensor, Tensor] = {}
        """For each sharded parameter, the whole one that autograd sees."""
        self.reached: set[int] = set()
        self._running = False

    def forward(self, step: Callable[[], Any]) -> Any:
        self._running = True
        try:
            return step()
        finally:
            self._running = False

    def run(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return step(*args, **kwargs) if self._running else self(partial(step, *args, **kwargs))

    def screen(self, key: int, gradient: Tensor) -> None:
        self.reached.add(key)


class FSDPStrategy(DDPStrategy):
    """Shards weights, gradients and optimizer state with `fully_shard`, one block at a time.

    A policy is a set of module classes or class names, or a function of a module. Without `auto_wrap_policy`,
    the blocks are the members of the outermost `ModuleList`s and `Sequential`s.
    """

    _name = "fsdp"
    sharded = communicates_in_backward = True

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
        self._modules.append(module)
        self._survey_modules()
        if "_fsdp_root" not in vars(module):  # It stays sharded, for the next run.
            vars(module)["_fsdp_root"] = self._shard(module)
        vars(module)["_fsdp_root"].set_requires_gradient_sync(False)

    @property
    def _roots(self) -> list[Any]:
        return [vars(module)["_fsdp_root"] for module in self._modules]

    def _shard(self, module: nn.Module) -> _Root:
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
        mesh = DeviceMesh.from_group(self._device_group, self.root_device.type)
        chosen = _select(module, self._wrap_policy, "auto_wrap_policy") if self._wrap_policy else _blocks(module)
        blocks = [block for block in reversed(chosen) if not _shares_weights(block, module)]  # Inner ones first.
        for block in blocks:
            fully_shard(block, mesh=mesh, reshard_after_forward=self._reshard_blocks)
        root = _Root(module)
        fully_shard(root, mesh=mesh, reshard_after_forward=True)
        if hasattr(root, "set_reduce_scatter_unused_params"):  # Older releases need every rank to use the same.
            root.set_reduce_scatter_unused_params(True)  # type: ignore[operator]
        for unit in (*blocks, root):
            _watch_gradients(unit, root)
        module.forward = partial(root.run, module.forward)  # For calls from hooks, and after the run.
        return root

    def teardown(self, module: nn.Module) -> None:
        """The shards stay on their devices: the whole model may not fit anywhere."""
        self._modules = [other for other in self._modules if other is not module]
        self._survey_modules()

    def wrap_step(self, step: Callable[..., Any], module: nn.Module | None = None) -> Callable[..., Any]:
        return partial(vars(self.lightning_module if module is None else module)["_fsdp_root"].run, step)

    @contextmanager
    def reducing_gradients(self, parameters: list[Tensor], factor: float) -> Iterator[None]:
        known = {id(parameter) for parameter in parameters if parameter.grad is not None}
        for root in self._roots:
            root.set_requires_gradient_sync(True)
        yield
        for root in self._roots:
            root.set_requires_gradient_sync(False)
            known |= root.reached
            root.reached.clear()
        own = [index for index, parameter in enumerate(parameters) if id(parameter) in known]
        reached = set().union(*self.communicator.gather("which parameters have gradients", own))
        for index, parameter in enumerate(parameters):
            if index not in reached:
                parameter.grad = None
        if (scale := factor * self.world_size) != 1:  # FSDP has taken the mean.
            scale_gradients(parameters, scale)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: str | os.PathLike[str], storage_options: Any = None
    ) -> None:
        if self.state_dict_type == "sharded":
            save_sharded(checkpoint, local_path(filepath), self._group)
        else:
            super().save_checkpoint(checkpoint, filepath, storage_options)

    def accumulating_parameters(self, parameters: list[Tensor]) -> list[Tensor]:
        whole = {shard: each for root in self._roots for shard, each in root.whole.items()}
        return [whole.get(parameter, parameter) for parameter in parameters]


def _watch_gradients(unit: Any, root: _Root) -> None:
    sharded = list(unit.parameters())
    unit.unshard()
    for shard, whole in zip(sharded, unit.parameters(), strict=True):
        if whole is not shard:  # The others belong to inner units.
            root.whole[shard] = whole
            trained = whole.requires_grad  # A frozen one may thaw later, and only a trained one takes a hook.
            whole.requires_grad_(True).register_hook(partial(root.screen, id(shard)))
            whole.requires_grad_(trained)
    unit.reshard()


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
