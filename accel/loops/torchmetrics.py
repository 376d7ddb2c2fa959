"""What the loops need to know about torchmetrics objects, without importing the library."""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from accel.batches import map_tensors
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
    for name, child in module._modules.items():  # Not `named_children`, under which a collection copies its state.
        if child is not None:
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
        saved = [share[where] for share in shares if where in share]
        for key, reduce in metric._reductions.items() if saved else ():
            parts = map_tensors([entry["state"][key] for entry in saved], lambda tensor: tensor.to(metric.device))  # noqa: B023
            if isinstance(parts[0], list):
                setattr(metric, key, [item for part in parts for item in part])
            elif len(parts) == 1:
                setattr(metric, key, parts[0])
            else:
                setattr(metric, key, reduce(torch.stack(parts)) if reduce else torch.stack(parts))
        if saved:
            metric._update_count, metric._computed = sum(entry["updates"] for entry in saved), None


def connect(module: nn.Module, strategy: Strategy) -> list[tuple[Any, dict[str, Any]]]:
    """Make `compute` gather over the strategy's ranks, some of which may have seen nothing. Returns what it changed."""
    changed = []
    for metric in metrics_in(module).values():
        if metric.dist_sync_fn is None and metric.process_group is None:
            # A cached result on one rank would leave the others waiting.
            settings = {"dist_sync_fn": partial(_gather, strategy), "compute_with_cache": False}
            if strategy.world_size == 1:  # Other ranks may exist from an earlier run, but they are not in this one.
                settings = {"distributed_available_fn": bool}
            changed.append((metric, {key: getattr(metric, key) for key in settings}))
            vars(metric).update(settings)
    return changed


def _gather(strategy: Strategy, tensor: Tensor, group: Any = None) -> list[Tensor]:
    parts = strategy._gather("a torchmetrics compute", tensor.detach().cpu())
    # A rank without samples offers an empty float tensor, which would turn integer labels into floats.
    return [part.to(tensor.device) for part in [part for part in parts if part.numel()] or parts]
