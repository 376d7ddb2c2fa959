"""Habana's FusedAdamW and FusedSGD, made to stand in for the stock classes.

As they come, they differ from torch in ways that change a run: FusedAdamW counts steps for a whole group, so a
parameter that is unfrozen later gets the wrong bias correction; FusedSGD fails on a group without gradients; both
ignore options that they lack. So the stand-ins keep torch's groups and state, and at each step hand Habana's class
only what it gets right, and the rest to the stock class.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, AdamW, Optimizer

# The bridge's class, the hyperparameters that it takes, and the dtypes that its kernel is built for.
_KERNELS: dict[type, tuple[str, tuple[str, ...], tuple[torch.dtype, ...]]] = {
    AdamW: ("FusedAdamW", ("lr", "betas", "eps", "weight_decay"), (torch.float32, torch.bfloat16)),
    SGD: ("FusedSGD", ("lr", "momentum", "weight_decay", "dampening", "nesterov"), (torch.float32,)),
}
# Dampening is here because torch leaves it out of a parameter's first step, and the kernel is never told which that is.
_STOCK_ONLY = ("amsgrad", "maximize", "dampening", "differentiable", "capturable", "fused", "foreach")


def substitute(stock: Optimizer) -> Optimizer | None:
    if type(stock) not in _KERNELS:
        return None
    name, hyperparameters, _ = _KERNELS[type(stock)]
    for group in stock.param_groups:
        if _takes_group(group) and (taken := [p for p in group["params"] if _takes_parameter(stock, p)]):
            # By name: the bridge's defaults and its order of arguments are not torch's.
            fused = _stand_in(name)(taken, **{key: group[key] for key in hyperparameters})
            # Share the groups, state, defaults and hooks. Not a scheduler's wrapper of `step`: it calls the old class.
            vars(fused).update({key: value for key, value in vars(stock).items() if key != "step"})
            fused.stock = stock
            fused.register_load_state_dict_post_hook(partial(_share_again, [stock, fused]))
            return fused
    return None


def _share_again(optimizers: list[Optimizer], loaded: Optimizer) -> None:
    for optimizer in optimizers:  # Loading replaces the groups and the state, and users may still hold the stock one.
        optimizer.param_groups, optimizer.state = loaded.param_groups, loaded.state


def _takes_group(group: dict[str, Any]) -> bool:
    numbers = (group["lr"], group["weight_decay"], *group.get("betas", ()))
    return not any(group.get(key) for key in _STOCK_ONLY) and not any(isinstance(n, Tensor) for n in numbers)


def _takes_parameter(stock: Optimizer, parameter: Tensor) -> bool:
    return (
        parameter.device.type == "hpu"
        and parameter.dtype in _KERNELS[type(stock)][2]
        and not hasattr(parameter, "device_mesh")
        and not torch.nn.parameter.is_lazy(parameter)
        and parameter.is_contiguous()
        and (parameter.grad is None or not parameter.grad.is_sparse)
    )


@cache
def _stand_in(name: str) -> type:
    base = getattr(import_module("habana_frameworks.torch.hpex.optimizers"), name)

    def step(self: Any, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        cohorts, rest = _sort_by_kernel(self)
        if cohorts:
            _step_groups(base, self, cohorts)
        for cohort in cohorts if isinstance(self.stock, AdamW) else ():
            for parameter in cohort["params"]:  # Habana's class has counted the step in the cohort.
                self.state[parameter]["step"] = torch.tensor(float(cohort["step"]), device="cpu")
        if rest:
            _step_groups(type(self.stock), self.stock, rest)
        return loss

    return type(name, (base,), {"step": step, "__module__": __name__})


def _sort_by_kernel(optimizer: Any) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Groups for Habana's class, each of one dtype and one step count, and groups for the stock class."""
    cohorts, rest = [], []
    for group in optimizer.param_groups:
        taken, left = defaultdict(list), []
        takes_group = _takes_group(group)
        for parameter in group["params"]:
            if parameter.grad is None:
                continue
            if takes_group and _takes_parameter(optimizer.stock, parameter):
                state = optimizer.state.get(parameter, {})
                if state.get("momentum_buffer", True) is None:  # How older torch releases saved "not started".
                    del state["momentum_buffer"]
                taken[int(state.get("step", 0)), parameter.dtype].append(parameter)
            else:
                left.append(parameter)
        for (steps, _), parameters in taken.items():
            cohorts.append({**group, "params": parameters, **(_adamw_keys(group, steps) if "betas" in group else {})})
        if left:
            rest.append({**group, "params": left})
    return cohorts, rest


def _adamw_keys(group: dict[str, Any], steps: int) -> dict[str, Any]:
    # The kernel adds eps before the bias correction and torch after it, so eps must shrink by sqrt(correction).
    # Each new eps compiles the kernel again: go by factors of sqrt(2), which is 11 values for beta2=0.999.
    correction = 1 - group["betas"][1] ** (steps + 1)
    return {"step": steps, "bias_correction": True, "eps": group["eps"] * 2 ** (round(math.log2(correction)) / 2)}


def _step_groups(cls: Any, optimizer: Optimizer, groups: list[dict[str, Any]]) -> None:
    step = cls.step.__wrapped__ if hasattr(cls.step, "hooked") else cls.step  # The hooks have run already.
    kept, optimizer.param_groups = optimizer.param_groups, groups
    try:
        step(optimizer)
    finally:
        optimizer.param_groups = kept
