"""`Engine.save` and `Engine.load`: from a dict of live objects to a checkpoint, and back."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from accel import internals
from accel.checkpoint.weights import load_weights, plain_parameters, plain_state_dict, sharded_like
from accel.data.batches import map_tensors
from accel.engine import held_gradients
from accel.engine.fusion import portable_state
from accel.engine.generators import Generators
from accel.engine.loader import PreparedLoader
from accel.engine.optimizer_state import parameter_names, restore_optimizer, restore_scheduler
from accel.engine.optimizers import unwrapped
from accel.engine.step import Step
from accel.engine.wrapped_module import unwrapped_module
from accel.errors import CheckpointError, MisconfigurationException

OWN_KEY = "accel_engine"
Filters = Mapping[str, Callable[[str, Any], bool]]


class _MissingKeys(CheckpointError, KeyError):
    """Fabric raises a KeyError here, and code written for it may catch one."""

    __str__ = CheckpointError.__str__


def pack(
    state: Mapping[str, Any], filters: Filters, step: Step, generators: Generators, mid_window: bool
) -> dict[str, Any]:
    """All ranks call this together. `mid_window` says that there are gradients which no step has used yet."""
    if unknown := [key for key in filters if key not in state or not callable(filters[key])]:
        raise MisconfigurationException(f"`filter` maps keys of the state to functions, and {unknown[0]!r} does not.")
    objects = {key: unwrapped(unwrapped_module(value)) for key, value in state.items()}
    strategy, named = step.strategy, _named_parameters(objects)
    checkpoint = {key: _state_of(value) for key, value in objects.items()}
    for key, wanted in filters.items():
        checkpoint[key] = {name: value for name, value in checkpoint[key].items() if wanted(name, value)}
    optimizers = {key: value for key, value in objects.items() if _is_optimizer(value)}
    shared = {"parameter_names": {key: parameter_names(value, named) for key, value in optimizers.items()}}
    own: dict[str, Any] = {"rng": generators.state_dict()}
    own["loaders"] = {key: checkpoint[key] for key, value in objects.items() if isinstance(value, PreparedLoader)}
    if mid_window and optimizers:
        parameters = step.parameters()
        if step.has_unsynced_gradients:
            held_gradients.shrink(strategy, parameters)
            own["gradients"] = held_gradients.of(strategy, parameters)
        if strategy.sharded or not step.has_unsynced_gradients:
            shared["gradients"] = [parameter.grad for parameter in parameters]  # type: ignore[assignment]
    ranks = strategy.communicator.gather_to_rank_zero("a checkpoint", map_tensors(own, Tensor.cpu))
    ranks = step.topology.one_per_replica(ranks)
    return {**checkpoint, OWN_KEY: {**shared, "ranks": ranks, "scaler": step.scaler and step.scaler.state_dict()}}


def unpack(
    checkpoint: dict[str, Any], state: dict[str, Any], strict: bool, step: Step, generators: Generators, path: object
) -> bool:
    """Takes the state's keys out of `checkpoint`. Returns whether gradients of an unfinished step came back."""
    if strict and (missing := [key for key in state if key not in checkpoint]):
        known = [key for key in checkpoint if not str(key).startswith("accel_")]
        raise _MissingKeys(f"{path} has no {missing}, only {known}. Pass strict=False to load what it has.")
    objects = {key: unwrapped(unwrapped_module(value)) for key, value in state.items() if key in checkpoint}
    saved, replica, named = checkpoint.pop(OWN_KEY, {}), step.topology.replica, _named_parameters(state)
    ranks = saved.get("ranks")
    own = ranks[replica % len(ranks)] if ranks else {}
    orders: dict[int, list[int]] = {}
    for key, target in sorted(objects.items(), key=lambda entry: not _is_optimizer(entry[1])):
        value = checkpoint.pop(key)
        if isinstance(target, nn.Module):
            load_weights(target, value, strict, path)
        elif _is_optimizer(target):
            names = saved.get("parameter_names", {}).get(key)
            orders[id(target)] = restore_optimizer(target, value, names, named, path)
            internals.mark_stepped(target)  # Else a scheduler that steps next would warn of a wrong order.
        elif isinstance(target, LRScheduler):
            restore_scheduler(target, value, orders.get(id(unwrapped(target.optimizer)), []))
        elif isinstance(target, PreparedLoader):
            target.load_state_dict(own.get("loaders", {}).get(key, value))
        elif _is_stateful(target):
            target.load_state_dict(value)
        elif isinstance(target, nn.Parameter):  # An optimizer may hold it, so it must stay the same object.
            with torch.no_grad():
                target.copy_(sharded_like(target, value))
        else:
            state[key] = value
    # Loading only weights, as for an evaluation, must not turn the run's generators back.
    if not own or not any(_is_optimizer(each) or isinstance(each, PreparedLoader) for each in objects.values()):
        return False
    generators.load_state_dict(own["rng"])
    if replica >= len(ranks):
        generators.branch_off()
    if step.scaler and saved["scaler"]:
        step.scaler.load_state_dict(saved["scaler"])
    return any(map(_is_optimizer, objects.values())) and _restore_gradients(saved, step)


def _restore_gradients(saved: dict[str, Any], step: Step) -> bool:
    parameters, ranks, topology = step.parameters(), saved["ranks"], step.topology
    if "gradients" not in saved and "gradients" not in ranks[0]:
        return False
    for parameter, gradient in zip(parameters, saved.get("gradients", [None] * len(parameters)), strict=True):
        parameter.grad = None if gradient is None else sharded_like(parameter, gradient).to(parameter.device)
    if "gradients" in ranks[0]:  # The replicas will take the mean, which must not depend on their number.
        shares = [(share["gradients"], topology.replicas / len(ranks)) for share in ranks]
        held_gradients.restore(step.strategy, parameters, shares)
        step.note_unsynced(topology.world_size > 1)
    step.local.note_averaged(parameters)
    return True


def _state_of(value: Any) -> Any:
    if isinstance(value, nn.Module):
        return plain_state_dict(value)
    if _is_optimizer(value):
        return portable_state(value)
    return value.state_dict() if _is_stateful(value) else value


def _named_parameters(state: Mapping[str, Any]) -> dict[str, Tensor]:
    modules = {key: unwrapped_module(value) for key, value in state.items() if isinstance(value, nn.Module)}
    return {f"{key}.{name}": each for key, module in modules.items() for name, each in plain_parameters(module).items()}


def _is_optimizer(value: Any) -> bool:
    return isinstance(value, Optimizer)


def _is_stateful(value: Any) -> bool:
    return all(callable(getattr(type(value), name, None)) for name in ("state_dict", "load_state_dict"))
