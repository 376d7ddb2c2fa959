"""Clipping and the updates of SGD, Adam and AdamW, written so that they can be compiled with the backward pass.

They work on the stock optimizer's own state. Every number that a scheduler may change enters in one tensor, so a new
value needs no new program.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from accel import internals
from accel.engine import fusion

State = dict[str, Any]
counting_hooks: list[Callable[..., None]] = []
"""Global optimizer hooks that only count steps, as a simulated device's do. They are called after a compiled update."""


class Rule(NamedTuple):
    """The options of a parameter group that choose between formulas."""

    adam: bool
    maximize: bool
    decoupled: bool = False
    amsgrad: bool = False
    momentum: bool = False
    nesterov: bool = False


class Updates:
    """Reads one optimizer afresh at every step, and gives the arguments for `update`."""

    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        self.optimizer, self._device, self._dtype = optimizer, device, torch.float32
        self._is_stock = fusion.StockStep()
        self._settings: Any = None
        self._rules: tuple[Rule, ...] = ()
        self._numbers = torch.empty(0)
        self._ids: list[int] = []
        self._unsuitable: str | None = None
        self._states: list[list[State]] = []
        self._states_found_by: list[int] | None = None
        self._unused: dict[Tensor, State] = {}
        """Empty states for parameters that have had no gradient yet, and so have no state in the optimizer."""

    def obstacle(self, parameters: list[Tensor]) -> str | None:
        """Why `update` would not do what the optimizer's own `step` does."""
        optimizer = self.optimizer
        if type(optimizer) not in (SGD, Adam, AdamW):
            return f"{type(optimizer).__name__} is none of torch's SGD, Adam and AdamW"
        if not self._is_stock(optimizer) or getattr(optimizer.zero_grad, "__func__", None) is not Optimizer.zero_grad:
            return "the optimizer is patched"
        if fusion.is_observed(optimizer, len(counting_hooks)):
            return "a hook or a profiler watches the optimizer's step"
        if (ids := list(map(id, parameters))) != self._ids:
            self._ids, self._unsuitable = ids, self._check(parameters)
            self._settings, self._states_found_by = None, None
            self._dtype = torch.float64 if any(each.dtype == torch.float64 for each in parameters) else torch.float32
        return self._unsuitable

    def _check(self, parameters: list[Tensor]) -> str | None:
        if len(set(map(id, parameters))) < len(parameters):
            return "the optimizer lists a parameter twice"
        if any(group["differentiable"] for group in self.optimizer.param_groups):
            return "the optimizer is differentiable"
        for parameter in parameters:
            if type(parameter) not in (Tensor, torch.nn.Parameter) or parameter.layout != torch.strided:
                return "a parameter is not a plain, dense tensor"
            if parameter.is_complex() or parameter.device.type != self._device.type:
                return f"a parameter is {parameter.dtype} on {parameter.device}"
        return None

    def arguments(self, clipping: str | None, limit: float) -> tuple[Any, ...]:
        groups = self.optimizer.param_groups
        read = _read_sgd if type(self.optimizer) is SGD else _read_adam
        settings = list(map(read, groups))
        if (limit, settings) != self._settings:
            self._settings, self._rules = (limit, settings), tuple(Rule(*switches) for switches, _ in settings)
            rows = [(*numbers, limit) for _, numbers in settings]
            self._numbers = torch.tensor(rows, dtype=self._dtype, device="cpu").to(self._device, non_blocking=True)
        return self._rules, self._current_states(), self._numbers, clipping

    def sources(self) -> list[Any]:
        """The objects that `arguments` reads."""
        optimizer, groups = self.optimizer, self.optimizer.param_groups
        return [optimizer, optimizer.state, groups, *groups, *(value for group in groups for value in group.values())]

    def _current_states(self) -> list[list[State]]:
        """Hashing tensors is slow, so the last answer stands while the optimizer holds the same objects."""
        groups, known = self.optimizer.param_groups, self.optimizer.state
        mark = [*map(id, known), *map(id, known.values()), *[len(group["params"]) for group in groups]]
        if mark != self._states_found_by or not all(known.values()):
            found = [[(each, known.get(each)) for each in group["params"]] for group in groups]
            self._states = [
                [state or self._empty_state(parameter, group) for parameter, state in members]
                for members, group in zip(found, groups, strict=True)
            ]
            self._states_found_by = mark if all(state for members in found for _, state in members) else None
        return self._states

    def _empty_state(self, parameter: Tensor, group: dict[str, Any]) -> State:
        """With zeros for moments, the first step runs the same program as the others."""
        adam = type(self.optimizer) is not SGD
        if not (adam or group["momentum"]) or not (parameter.requires_grad or parameter.grad is not None):
            return {}
        if not adam and group["dampening"]:  # SGD does not dampen the first gradient, so `update` makes this buffer.
            self._unused[parameter] = {}
        elif not self._unused.get(parameter):
            state = self._unused[parameter] = {}
            if adam:
                device = parameter.device if group["fused"] or group["capturable"] else "cpu"
                state["step"] = torch.zeros((), dtype=torch.float32, device=device)
            moments = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 2 + group["amsgrad"]] if adam else ()
            state.update({name: torch.zeros_like(parameter) for name in moments or ("momentum_buffer",)})
        return self._unused[parameter]

    def finish(self, parameters: list[Tensor], gradients: list[Any]) -> None:
        """After `update`, leave everything as the optimizer's own `step` would."""
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        internals.mark_stepped(self.optimizer)
        for hook in counting_hooks:
            hook(self.optimizer, (), {})
        for parameter in self._unused and [each for each in self._unused if each.grad is not None]:
            if (state := self._unused.pop(parameter)) and not self.optimizer.state.get(parameter):
                self.optimizer.state[parameter] = state


def _read_sgd(group: dict[str, Any]) -> tuple[tuple[bool, ...], tuple[float, ...]]:
    switches = False, group["maximize"], False, False, bool(group["momentum"]), group["nesterov"]
    return switches, (float(group["lr"]), float(group["weight_decay"]), group["momentum"], 1 - group["dampening"])


def _read_adam(group: dict[str, Any]) -> tuple[tuple[bool, ...], tuple[float, ...]]:
    (first, second), lr, decay = map(float, group["betas"]), float(group["lr"]), float(group["weight_decay"])
    logs = math.log(first) if first else -math.inf, math.log(second) if second else -math.inf
    decoupled = group["decoupled_weight_decay"]
    numbers = lr, 1 - lr * decay if decoupled else decay, group["eps"], 1 - first, second, 1 - second, *logs
    return (True, group["maximize"], decoupled, group["amsgrad"]), numbers


def update(
    parameters: list[Tensor],
    gradients: list[Any],
    rules: tuple[Rule, ...],
    states: list[list[State]],
    numbers: Tensor,
    clipping: str | None,
) -> list[Any]:
    """Clip and step. Returns the clipped gradients; None stands for a parameter that has none."""
    with torch.no_grad():
        if clipping and any(gradient is not None for gradient in gradients):
            gradients = _clipped(gradients, clipping, numbers[0, -1])
        start = 0
        for index, rule in enumerate(rules):
            members = zip(parameters[start:], gradients[start:], states[index], strict=False)
            start += len(states[index])
            if stepping := [member for member in members if member[1] is not None]:
                (_adam if rule.adam else _sgd)(stepping, rule, numbers[index])
    return gradients


def _clipped(gradients: list[Any], algorithm: str, limit: Tensor) -> list[Any]:
    if algorithm == "value":
        return [None if each is None else each.clamp(-limit.to(each.dtype), limit.to(each.dtype)) for each in gradients]
    norms = [torch.linalg.vector_norm(each) for each in gradients if each is not None]
    factor = (limit / (torch.linalg.vector_norm(torch.stack(norms)) + 1e-6)).clamp(max=1.0)
    return [None if each is None else (each * factor).to(each.dtype) for each in gradients]


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _with_decay(gradient: Tensor, weights: Tensor, decay: Tensor) -> Tensor:
    """A weight may be infinite, as a forbidden transition's is, and zero times that is NaN."""
    return torch.where(decay == 0, gradient, gradient + weights * decay)


def _sgd(members: list[Any], rule: Rule, numbers: Tensor) -> None:
    lr, decay, momentum, undampened, _ = numbers.unbind()
    for parameter, gradient, state in members:
        weights = _wide(parameter)
        change = _with_decay(_wide(-gradient if rule.maximize else gradient), weights, decay)
        if rule.momentum:
            if (buffer := state.get("momentum_buffer")) is None:
                velocity = change
                state["momentum_buffer"] = change.to(parameter.dtype, copy=True)
            else:
                velocity = _wide(buffer) * momentum + change * undampened
                buffer.copy_(velocity)
            change = change + velocity * momentum if rule.nesterov else velocity
        parameter.copy_(weights - change * lr)


def _adam(members: list[Any], rule: Rule, numbers: Tensor) -> None:
    lr, decay, eps, first_rate, second_kept, second_rate, first_log, second_log, _ = numbers.unbind()
    steps = torch.stack([state["step"] for _, _, state in members]).to(numbers) + 1
    # Stacking makes the compiler store the bias corrections, and not work them out again for each element.
    corrections = torch.stack([lr / -torch.expm1(steps * first_log), torch.rsqrt(-torch.expm1(steps * second_log))])
    for index, (parameter, gradient, state) in enumerate(members):
        weights, gradient = _wide(parameter), _wide(-gradient if rule.maximize else gradient)
        if rule.decoupled:
            weights = weights * decay
        else:
            gradient = _with_decay(gradient, weights, decay)
        first = _wide(state["exp_avg"])
        first = first + (gradient - first) * first_rate
        second = _wide(state["exp_avg_sq"]) * second_kept + gradient * gradient * second_rate
        state["step"].add_(1)
        state["exp_avg"].copy_(first)
        state["exp_avg_sq"].copy_(second)
        if rule.amsgrad:
            second = torch.maximum(_wide(state["max_exp_avg_sq"]), second)
            state["max_exp_avg_sq"].copy_(second)
        parameter.copy_(weights - first * corrections[0, index] / (second.sqrt() * corrections[1, index] + eps))
