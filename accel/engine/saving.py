"""`Engine.save` and `Engine.load`: from a dict of live objects to a checkpoint, and back."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from accel import internals
from accel.checkpoint.trees import MISSING, Keys, value_at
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
from accel.strategies.base import parameters_of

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
    objects, strategy = _objects(state), step.strategy
    checkpoint, named = {key: _state_of(value) for key, value in state.items()}, _named_parameters(objects)
    for key, wanted in filters.items():
        checkpoint[key] = {name: value for name, value in checkpoint[key].items() if wanted(name, value)}
    optimizers = {_name(keys): value for keys, value in objects.items() if _is_optimizer(value)}
    shared: dict[str, Any] = {"parameter_names": {k: parameter_names(each, named) for k, each in optimizers.items()}}
    own: dict[str, Any] = {"rng": generators.state_dict()}
    loaders = [keys for keys, value in objects.items() if isinstance(value, PreparedLoader)]
    own["loaders"] = {_name(keys): value_at(checkpoint, keys) for keys in loaders}
    if mid_window and (trained := _trained(objects, named)):
        step.read_weights()
        if step.has_unsynced_gradients:
            held_gradients.shrink(strategy, step.parameters())
            own["gradients"] = dict(zip(trained, held_gradients.of(strategy, list(trained.values())), strict=True))
        if strategy.sharded or not step.has_unsynced_gradients:
            shared["gradients"] = {name: parameter.grad for name, parameter in trained.items()}
    if step.scaler:
        shared |= {"scaler": step.scaler.state_dict(), "verdicts": step.scaler.verdicts()}
    ranks = strategy.communicator.gather_to_rank_zero("a checkpoint", map_tensors(own, Tensor.cpu))
    ranks = step.topology.one_per_replica(ranks)
    return {**checkpoint, OWN_KEY: {**shared, "ranks": ranks}}


def unpack(
    checkpoint: dict[str, Any], state: dict[str, Any], strict: bool, step: Step, generators: Generators, path: object
) -> bool:
    """Takes the state's keys out of `checkpoint`. Returns whether gradients of an unfinished step came back."""
    if strict and (missing := [key for key in state if key not in checkpoint]):
        known = [key for key in checkpoint if not str(key).startswith("accel_")]
        raise _MissingKeys(f"{path} has no {missing}, only {known}. Pass strict=False to load what it has.")
    values = {key: checkpoint.pop(key) for key in state if key in checkpoint}
    objects, named = _objects({key: state[key] for key in values}), _named_parameters(_objects(state))
    saved, replica = checkpoint.pop(OWN_KEY, {}), step.topology.replica
    ranks = saved.get("ranks")
    own = ranks[replica % len(ranks)] if ranks else {}
    orders: dict[int, list[int]] = {}
    for keys, target in sorted(objects.items(), key=lambda entry: not _is_optimizer(entry[1])):
        if (value := value_at(values, keys)) is MISSING:
            raise _MissingKeys(f"{path} has no {_name(keys)!r}. Build the state as it was saved.")
        if isinstance(target, nn.Module):
            load_weights(target, value, strict, path)
        elif _is_optimizer(target):
            names = saved.get("parameter_names", {}).get(_name(keys))
            orders[id(target)] = restore_optimizer(target, value, names, named, path)
            internals.mark_stepped(target)  # Else a scheduler that steps next would warn of a wrong order.
        elif isinstance(target, LRScheduler):
            restore_scheduler(target, value, orders.get(id(unwrapped(target.optimizer)), []))
        elif isinstance(target, PreparedLoader):
            target.load_state_dict(own.get("loaders", {}).get(_name(keys), value))
        elif _is_stateful(target):
            target.load_state_dict(value)
        elif _is_live(target):  # An optimizer may hold this tensor, so it must stay the same object.
            with torch.no_grad():
                target.copy_(sharded_like(target, value))
        elif isinstance(parent := value_at(state, keys[:-1]), tuple):
            raise MisconfigurationException(f"`load` cannot replace {_name(keys)!r}, which is in a tuple. Use a list.")
        else:
            parent[keys[-1]] = value
    checkpoint |= {key: rest for key, value in values.items() if (rest := _unclaimed(value, state[key]))}
    trained = _trained(objects, named)
    for parameter in trained.values():
        parameter.grad = None  # A loop that goes back after a divergence must not keep its gradients.
    # Loading only weights, as for an evaluation, must not turn the run's generators back.
    if not own or not (trained or any(isinstance(each, PreparedLoader) for each in objects.values())):
        return False
    if step.scaler and "scaler" in saved:
        step.scaler.load_state_dict(saved["scaler"])
        step.scaler.repeat_verdicts(saved["verdicts"], step.strategy.root_device)
    generators.load_state_dict(own["rng"])
    if replica >= len(ranks):
        generators.branch_off()
    return bool(trained) and _restore_gradients(saved, step, trained)


def _restore_gradients(saved: dict[str, Any], step: Step, trained: dict[str, Tensor]) -> bool:
    parameters, ranks, topology = list(trained.values()), saved["ranks"], step.topology
    if "gradients" not in saved and "gradients" not in ranks[0]:
        return False
    for name, parameter in trained.items():
        if (gradient := saved.get("gradients", {}).get(name)) is not None:
            parameter.grad = sharded_like(parameter, gradient).to(parameter.device)
    if "gradients" in ranks[0]:  # The replicas will take the mean, which must not depend on their number.
        shares = [(list(map(share["gradients"].get, trained)), topology.replicas / len(ranks)) for share in ranks]
        held_gradients.restore(step.strategy, parameters, shares)
        step.note_unsynced(topology.world_size > 1)
    step.local.note_averaged(parameters)
    return True


def _objects(container: Any, keys: Keys = ()) -> dict[Keys, Any]:
    """The state's values, and those in the lists and dicts that hold modules, optimizers and the like."""
    found: dict[Keys, Any] = {}
    for key, value in _entries(container):
        inside = _objects(value, (*keys, key)) if _holds_live(value) else None
        found |= inside or {(*keys, key): unwrapped(unwrapped_module(value))}
    return found


def _unclaimed(saved: Any, given: Any) -> dict[Any, Any]:
    """What a saved dict has besides the keys of the one that is loaded into."""
    if not (isinstance(saved, dict) and isinstance(given, dict) and _holds_live(given)):
        return {}
    inner = {key: rest for key in given if (rest := _unclaimed(saved.get(key), given[key]))}
    return inner | {key: value for key, value in saved.items() if key not in given}


def _entries(container: Any) -> Iterable[tuple[Any, Any]]:
    return container.items() if isinstance(container, Mapping) else enumerate(container)


def _holds_live(value: Any) -> bool:
    if type(value) not in (dict, list, tuple):
        return False
    return any(_is_live(each) or _holds_live(each) for _, each in _entries(value))


def _is_live(value: Any) -> bool:
    if isinstance(value, Tensor):
        return isinstance(value, nn.Parameter) or (value.requires_grad and value.is_leaf)
    return _is_stateful(value) or _is_optimizer(value)


def _name(keys: Keys) -> str:
    return ".".join(map(str, keys))


def _state_of(value: Any) -> Any:
    if _holds_live(value):
        states = {key: _state_of(each) for key, each in _entries(value)}
        return states if isinstance(value, dict) else list(states.values())
    value = unwrapped(unwrapped_module(value))
    if isinstance(value, nn.Module):
        return plain_state_dict(value)
    if _is_optimizer(value):
        return portable_state(value)
    return value.state_dict() if _is_stateful(value) else value


def _named_parameters(objects: dict[Keys, Any]) -> dict[str, Tensor]:
    modules = {_name(keys): value for keys, value in objects.items() if isinstance(value, nn.Module)}
    return {f"{key}.{name}": each for key, module in modules.items() for name, each in plain_parameters(module).items()}


def _trained(objects: dict[Keys, Any], named: dict[str, Tensor]) -> dict[str, Tensor]:
    """The optimizers' parameters. One that is in no module of the state is named by its place in its optimizer."""
    names = {parameter: name for name, parameter in named.items()}
    trained: dict[Tensor, str] = {}
    for keys, value in objects.items():
        for index, parameter in enumerate(parameters_of(value) if _is_optimizer(value) else ()):
            trained.setdefault(parameter, names.get(parameter, _name((*keys, index))))
    return {name: parameter for parameter, name in trained.items()}


def _is_optimizer(value: Any) -> bool:
    return isinstance(value, Optimizer)


def _is_stateful(value: Any) -> bool:
    return all(callable(getattr(type(value), name, None)) for name in ("state_dict", "load_state_dict"))
