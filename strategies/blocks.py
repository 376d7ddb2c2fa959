"""Cutting a module into the blocks that FSDP gathers, and taking over those that the module has sharded itself."""

import inspect
import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from accel import internals
from accel.checkpoint.empty import slots
from accel.checkpoint.materialize import materialize, note_values
from accel.errors import MisconfigurationException
from accel.notices import warn
from accel.strategies.sharding import Root
from accel.strategies.units import Unit

Policy = Collection[type[nn.Module] | str] | Callable[..., bool]
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def recompute_in_backward(module: nn.Module, policy: Policy) -> None:
    for layer in _select(module, policy, "activation_checkpointing_policy"):
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)


def shard(module: nn.Module, policy: Policy | None, reshard: bool, device: torch.device, **options: Any) -> Root:
    """Shard what the module has not sharded itself, with these options of `fully_shard`, and fill what is empty."""
    own = [layer for layer in module.modules() if isinstance(layer, FSDPModule)]
    note_values(module)
    _check_parameters(module)
    taken = {inner for layer in own for inner in layer.modules()}
    chosen = _select(module, policy, "auto_wrap_policy") if policy else [] if own else _blocks(module)
    root = Root(module, options["mp_policy"])
    for block in reversed(chosen):  # Inner ones first.
        if block not in taken and not _shares_weights(block, module):
            fully_shard(block, reshard_after_forward=reshard, **options)
    if module not in own:
        fully_shard(root, reshard_after_forward=True, **options)
    groups = [internals.sharding_of(layer) for layer in reversed(list(root.modules())) if isinstance(layer, FSDPModule)]
    groups = list({group.layers[0]: group for group in groups}.values())
    _fill(module, device, any(group.offloads for group in groups))
    if any(group.is_tuned for group in groups):
        warn(
            "accel sets the order of FSDP's gathers, so it drops lists to prefetch and a partial reshard_after_forward."
        )
    for group in groups:
        first: Any = group.layers[0]
        first.set_modules_to_forward_prefetch([])
        first.set_modules_to_backward_prefetch([])
        if group is groups[-1]:
            root.add(Unit(root, group.layers, type(module).__name__, True, is_root=True))
        else:
            root.add(Unit(root, group.layers, root.names[first], group.reshards))
    root.hook_widening()
    return root


def check_coverage(root: Root, replicas: int) -> None:
    """Every gradient must be averaged over exactly the replicas."""
    for weight in root.weights:
        if (ranks := math.prod(weight.shard.device_mesh.shape[: weight.data_dimensions])) != replicas:
            raise MisconfigurationException(
                f"{weight.name} is sharded over {ranks} ranks, and the run has {replicas} replicas. Call fully_shard "
                "with mesh=self.device_mesh, or under ModelParallelStrategy with self.device_mesh['data_parallel']."
            )
    sharded = {weight.shard for weight in root.weights}
    for name, parameter in root.module.named_parameters():
        if parameter.requires_grad and parameter not in sharded:
            raise MisconfigurationException(
                f"{name} is trained but left out of fully_shard, so the replicas would not share its gradient. Take it "
                "out of ignored_params, or freeze it."
            )


def layout_error(name: str) -> MisconfigurationException:
    return MisconfigurationException(
        f"FSDP cuts parameters along their first dimension, and {name} is not contiguous, as after "
        "to(memory_format=torch.channels_last). Convert only the inputs to that format, or use strategy='ddp'."
    )


def _check_parameters(module: nn.Module) -> None:
    for name, parameter in module.named_parameters():
        if not parameter.dim():
            raise MisconfigurationException(f"FSDP cannot cut {name}, which has no dimensions. Give it the shape [1].")
        if not isinstance(parameter, DTensor) and not parameter.is_contiguous():
            raise layout_error(name)
    for name, layer in module.named_modules():
        if isinstance(layer, (nn.Embedding, nn.EmbeddingBag)) and layer.sparse and layer.weight.requires_grad:
            raise MisconfigurationException(
                f"FSDP cannot shard the sparse gradients of {name}. Pass sparse=False, or use strategy='ddp'."
            )


def _fill(module: nn.Module, device: torch.device, offloads: bool) -> None:
    buffers = set(module.buffers())
    for slot in slots(module) if offloads else ():
        if slot.tensor.is_meta and slot.tensor not in buffers:
            slot.reserve(torch.device("cpu"))
    materialize(module, device)


def _blocks(module: nn.Module) -> list[nn.Module]:
    found = []
    for child in [module] if isinstance(module, nn.Sequential) else module.children():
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

    if callable(policy) and "recurse" in inspect.signature(policy).parameters:
        picked: set[nn.Module] = set()
        _follow_torchs_policy(module, policy, picked)
        chosen = [layer for layer in module.modules() if layer is not module and layer in picked]
    else:
        chosen = [layer for layer in module.modules() if layer is not module and matches(layer)]
    if chosen:
        return chosen
    kinds = ", ".join(sorted({type(layer).__name__ for layer in module.modules()}))
    raise MisconfigurationException(f"{argument} matches no layer of the model, which has: {kinds}.")


def _follow_torchs_policy(layer: nn.Module, policy: Callable[..., bool], picked: set[nn.Module]) -> int:
    """For the policies of `torch.distributed.fsdp.wrap`. Returns how many of the layer's numbers are in blocks."""
    size = sum(parameter.numel() for parameter in layer.parameters())
    if not policy(module=layer, recurse=True, nonwrapped_numel=size):
        return 0
    inside = sum(_follow_torchs_policy(child, policy, picked) for child in layer.children())
    has_forward = type(layer).forward is not nn.Module.forward
    if has_forward and policy(module=layer, recurse=False, nonwrapped_numel=size - inside):
        picked.add(layer)
        return size
    return inside


def _shares_weights(block: nn.Module, module: nn.Module) -> bool:
    """A weight that is also used outside its block has to stay with the root, which is gathered all step long."""
    inside = set(block.modules())
    own = set(block.parameters())
    return any(own.intersection(layer.parameters(recurse=False)) for layer in module.modules() if layer not in inside)
