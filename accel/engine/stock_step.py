"""Stepping torch's own optimizers without the Python around their arithmetic, which costs a small model as much."""

import inspect
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch.nn import Parameter
from torch.optim import SGD, Optimizer

from accel import internals
from accel.engine import fusion

_IS_STOCK = "accel_is_stock"
_PLAIN = frozenset({Parameter})


def step(optimizer: Optimizer, options: dict[str, Any]) -> Any:
    """`optimizer.step(**options)`, to the last bit. The short way is taken only where nothing watches the call."""
    if options or not _is_plain(optimizer):
        return fusion.step(optimizer, options)
    was_enabled, groups = torch.is_grad_enabled(), optimizer.param_groups
    internals.set_grad_enabled(False)
    try:
        if type(optimizer) is SGD and all(map(_only_descends, groups)):
            _descend(groups)
        else:
            _step_unwrapped(optimizer)
    finally:
        internals.set_grad_enabled(was_enabled)
    internals.mark_stepped(optimizer)
    return None


def _step_unwrapped(optimizer: Optimizer) -> None:
    undecided = list(filter(_would_loop, optimizer.param_groups))
    is_plain = len(undecided) == len(optimizer.param_groups)
    for group in undecided:
        group["foreach"] = False
        is_plain = is_plain and _PLAIN.issuperset(map(type, group["params"]))
    try:
        with internals.without_autograd() if is_plain else nullcontext():
            _unwrapped(type(optimizer).step)(optimizer)
    finally:
        for group in undecided:
            group["foreach"] = None


@cache
def _unwrapped(method: Any) -> Any:
    return inspect.unwrap(method)


@cache
def _is_torchs(kind: type) -> bool:
    return getattr(torch.optim, kind.__name__, None) is kind and kind is not torch.optim.LBFGS


def _is_plain(optimizer: Optimizer) -> bool:
    kind: type = type(optimizer)
    if not _is_torchs(kind) or optimizer.defaults.get("fused") or optimizer.defaults.get("differentiable"):
        return False
    is_stock = vars(optimizer).get(_IS_STOCK) or vars(optimizer).setdefault(_IS_STOCK, fusion.StockStep())
    return not fusion.is_observed(optimizer) and is_stock(optimizer)


def _would_loop(group: dict[str, Any]) -> bool:
    """Torch decides against `foreach` anew in each step, if any parameter that has a gradient is on the host."""
    last = group["params"][-1] if group["params"] else None
    return group.get("foreach", False) is None and type(last) is Parameter and last.is_cpu and last.grad is not None


def _only_descends(group: dict[str, Any]) -> bool:
    extras = group["momentum"] or group["weight_decay"] or group["maximize"] or group["fused"]
    return not extras and type(group["lr"]) is float and _would_loop(group)


def _descend(groups: list[dict[str, Any]]) -> None:
    for group in groups:
        alpha = -group["lr"]
        for parameter in group["params"]:
            if (gradient := parameter.grad) is not None:
                parameter.add_(gradient, alpha=alpha)
