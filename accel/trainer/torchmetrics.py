"""What the loops need to know about torchmetrics objects, without importing the library."""

import sys
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from accel import internals
from accel.data.batches import map_tensors
from accel.errors import MisconfigurationException
from accel.strategies import Strategy

States = dict[str, dict[str, Any]]


def is_metric(value: Any) -> bool:
    library = sys.modules.get("torchmetrics")
    return library is not None and isinstance(value, library.Metric)


def metrics_in(module: nn.Module) -> dict[str, Any]:
    if "torchmetrics" not in sys.modules:
        return {}
    found = {}
    for name, child in internals.child_modules(module).items():  # Under `named_children` a collection copies its state.
        found.update({name: child} if is_metric(child) else {})
        found.update({f"{name}.{inner}": metric for inner, metric in metrics_in(child).items()})
    return found


def path(module: nn.Module, metric: Any) -> str:
    """Other ranks and later runs find a metric by its place in the module."""
    for name, candidate in metrics_in(module).items():
        if candidate is metric:
            return name
    raise MisconfigurationException(
        f"A logged {type(metric).__name__} is not an attribute of the module. Assign it in __init__, or put it in a "
        "ModuleDict or MetricCollection that is one."
    )


def find(module: nn.Module, where: str, name: str) -> Any:
    if (metric := metrics_in(module).get(where)) is None:
        raise MisconfigurationException(f"{name!r} was logged from the metric {where!r}, which this module lacks.")
    return metric


def batch_value(name: str, metric: Any) -> Any:
    if metric._forward_cache is None:
        raise MisconfigurationException(
            f"{name!r} has no value for this step. Call the metric, not its `update`, or log it with on_step=False."
        )
    return metric._forward_cache


def snapshot(module: nn.Module) -> States:
    def copied(state: Any) -> Any:
        return state.detach().clone() if isinstance(state, Tensor) else list(state)

    return {
        where: {"updates": metric._update_count, "state": {k: copied(v) for k, v in metric.metric_state.items()}}
        for where, metric in metrics_in(module).items()
    }


def restore(module: nn.Module, shares: list[States]) -> None:
    """Give each metric the state of all `shares` together: several where there were more ranks than now."""
    for where, metric in metrics_in(module).items():
        if saved := [share[where] for share in shares if where in share]:
            _combine(metric, saved, syncing=False)
            metric._update_count, metric._computed = sum(entry["updates"] for entry in saved), None


def _combine(metric: Any, entries: list[dict[str, Any]], syncing: bool) -> None:
    # A state that has seen nothing may not have its final shape yet.
    states = [entry["state"] for entry in entries if entry["updates"]] or [entry["state"] for entry in entries]
    states = map_tensors(states, lambda tensor: tensor.to(metric.device))
    for key, reduce in metric._reductions.items():
        parts = [state[key] for state in states]
        if isinstance(parts[0], list):
            joined = [item for part in parts for item in part]
            setattr(metric, key, reduce(joined) if syncing and reduce and joined else joined)
        elif len(parts) == 1:
            setattr(metric, key, parts[0])
        else:
            setattr(metric, key, reduce(torch.stack(parts)) if reduce else torch.stack(parts))


def connect(module: nn.Module, strategy: Strategy, stack: ExitStack) -> None:
    """Until the stack closes, `compute` gathers over the strategy's ranks, some of which may have seen nothing."""
    for metric in metrics_in(module).values():
        if strategy.sharded:  # Sharding moves only parameters and buffers.
            metric.to(strategy.root_device)
        if metric.dist_sync_fn is not None or metric.process_group is not None:
            continue
        # Other ranks may exist from an earlier run and not be in this one. And a cached result would skip a gather.
        settings = {"distributed_available_fn": bool} if strategy.world_size == 1 else {"compute_with_cache": False}
        stack.callback(vars(metric).update, {key: getattr(metric, key) for key in settings})
        vars(metric).update(settings)
        if strategy.world_size > 1:
            vars(metric)["_sync_dist"] = partial(_sync, metric, strategy)
            stack.callback(vars(metric).pop, "_sync_dist")


def _sync(metric: Any, strategy: Strategy, *_: Any, **__: Any) -> None:
    """In one exchange. The library's own has one for each item of a list, and ranks' lists differ in length."""
    own = map_tensors(metric.metric_state, lambda tensor: tensor.detach().cpu())
    entry = {"state": own, "updates": metric._update_count}
    _combine(metric, strategy.communicator.gather_replicas("a torchmetrics compute", entry), syncing=True)
