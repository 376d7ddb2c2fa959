"""Faster forms of the stock optimizers, used only where they compute the same thing."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Adam, AdamW, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from accel.accelerators import Accelerator
from accel.notices import Change, notice

# These say how a step is computed, not what it computes, so they belong to the run and not to its checkpoint.
_IMPLEMENTATION_KEYS = ("fused", "foreach", "capturable")
_GUARD = "_accel_guard"
_FUSED_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def fuse(
    optimizer: Optimizer, schedulers: list[Any], accelerator: Accelerator, device: torch.device
) -> tuple[Optimizer, Change | None]:
    """The optimizer to step in place of this one, and what changed. Its schedulers follow it."""
    name = type(optimizer).__name__
    if any(group.get(key) is not None for group in optimizer.param_groups for key in ("fused", "foreach")):
        return optimizer, None
    substitute = accelerator.substitute_optimizer(optimizer)
    if substitute is not None and substitute is not optimizer:
        _rebind(schedulers, optimizer, substitute)
        reason = f"the vendor's own kernel for {accelerator.name()}; fused_optimizers=False keeps yours"
        return substitute, Change("optimizer", name, type(substitute).__name__, reason)
    # Not subclasses, which may step in their own way. Not SGD, whose fused CPU kernel loses updates.
    if type(optimizer) not in (Adam, AdamW) or not accelerator.fuses_adam(device):
        return optimizer, None
    safe = [group for group in optimizer.param_groups if _obstacle(group, device) is None]
    if not safe:
        return optimizer, None
    for settings in (optimizer.defaults, *safe):
        settings["fused"] = True
    guard = vars(optimizer)[_GUARD] = _Guard(device)
    optimizer.register_step_pre_hook(guard.before_step)
    optimizer.register_load_state_dict_post_hook(guard.forget)
    reason = "one kernel for all parameters is faster; fused_optimizers=False keeps yours"
    return optimizer, Change("optimizer", name, f"{name}(fused=True)", reason)


def step(optimizer: Optimizer, options: dict[str, Any]) -> Any:
    """`optimizer.step(**options)`. For a small model, torch's Python costs more than the fused kernel in it."""
    guard = vars(optimizer).get(_GUARD)
    if guard is None or options or _is_watched(optimizer):
        return optimizer.step(**options)
    guard.check(optimizer)
    calls = [_kernel_arguments(group, optimizer.state) for group in optimizer.param_groups]
    if not all(calls):
        return optimizer.step()
    with torch.no_grad():
        for group, tensors in zip(optimizer.param_groups, calls, strict=True):
            torch._foreach_add_(tensors[-1], 1)
            kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
            settings = {key: group[key] for key in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
            kernel(*tensors, beta1=group["betas"][0], beta2=group["betas"][1], **settings)
    vars(optimizer)["_opt_called"] = True  # A scheduler's wrapper around `step` notes this.
    return None


def _is_watched(optimizer: Optimizer) -> bool:
    """Whether a hook, a patch or a profiler expects `step` to be called."""
    patch = vars(optimizer).get("step")
    patched_in = getattr(getattr(patch, "__code__", None), "co_filename", "")
    return bool(
        len(optimizer._optimizer_step_pre_hooks) > 1
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or (patch is not None and not patched_in.endswith("lr_scheduler.py"))
        or not hasattr(type(optimizer).step, "hooked")
        or torch.autograd._profiler_enabled()
    )


def _kernel_arguments(group: dict[str, Any], state: dict[Tensor, Any]) -> list[list[Tensor]]:
    """Empty unless the group is the usual one: plain parameters of one kind, each with a gradient and its moments."""
    parameters = group["params"]
    if not parameters or not group["fused"] or group["amsgrad"] or group["capturable"] or type(group["lr"]) is Tensor:
        return []
    gradients, states = [parameter.grad for parameter in parameters], list(map(state.get, parameters))
    kind = Parameter, parameters[0].dtype, parameters[0].device
    for parameter, gradient, moments in zip(parameters, gradients, states, strict=True):
        if (
            gradient is None
            or gradient.is_sparse
            or not moments
            or (type(parameter), parameter.dtype, parameter.device) != kind
        ):
            return []
    first, second, steps = (
        [moments[key] for moments in states if moments] for key in ("exp_avg", "exp_avg_sq", "step")
    )
    return [parameters, gradients, first, second, [], steps]


def portable_state(optimizer: Optimizer) -> dict[str, Any]:
    """The optimizer's state as the stock, unfused class would save it."""
    return _unfused(optimizer.state_dict())


def load_portable_state(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """Load a state saved on any device, fused or not. The optimizer stays as fused as it was."""
    state = _unfused(state)
    # Unequal lengths are left for torch to report.
    for saved, live in zip(state.get("param_groups", ()), optimizer.param_groups, strict=False):
        saved.update({key: live[key] for key in _IMPLEMENTATION_KEYS if key in live})
    optimizer.load_state_dict(state)
    for group in optimizer.param_groups:
        if group.get("fused"):
            for parameter in group["params"]:
                _align_state(optimizer, parameter)


def _unfused(state: dict[str, Any]) -> dict[str, Any]:
    if "param_groups" not in state or "state" not in state:  # A wrapper with a format of its own.
        return state
    groups, moments = [dict(group) for group in state["param_groups"]], dict(state["state"])
    for group in groups:
        if group.get("fused"):
            group["fused"] = None
            for key in group["params"]:
                if isinstance(moments.get(key, {}).get("step"), Tensor):
                    moments[key] = {**moments[key], "step": moments[key]["step"].cpu()}
    return {**state, "state": moments, "param_groups": groups}


class _Guard:
    """Keeps fused Adam right at each step.

    The kernel walks the memory of a parameter, its gradient and its moments side by side without looking at
    their strides. Gradients change at every step, and groups can be added, so one look at the start is not enough.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._checked_strides: dict[int, tuple[int, ...]] = {}

    def forget(self, optimizer: Optimizer) -> None:
        self._checked_strides.clear()

    def before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            return self.check(optimizer)

        def checked_closure() -> Any:  # The gradients exist only once the closure has run.
            loss = closure()
            self.check(optimizer)
            return loss

        return (optimizer, checked_closure), {}

    def check(self, optimizer: Optimizer) -> None:
        checked = self._checked_strides
        for group in optimizer.param_groups:
            if group["fused"]:
                unusual = [
                    parameter
                    for parameter in group["params"]
                    if (grad := parameter.grad) is not None
                    and not checked.get(id(parameter)) == parameter.stride() == grad.stride()
                ]
                if unusual:
                    self._repair(optimizer, group, unusual)

    def _repair(self, optimizer: Optimizer, group: dict[str, Any], parameters: list[Any]) -> None:
        changed = [p for p in parameters if self._checked_strides.get(id(p)) != p.stride()]
        if changed and (reason := _obstacle(group, self._device)):
            group["fused"] = None
            for state in (optimizer.state.get(parameter) for parameter in group["params"]):
                if state and not group["capturable"]:
                    state["step"] = state["step"].cpu()
            notice(f"{type(optimizer).__name__} runs one parameter group unfused: {reason}.")
            return
        for parameter in changed:
            _align_state(optimizer, parameter)
            self._checked_strides[id(parameter)] = parameter.stride()
        for parameter in parameters:
            if not parameter.grad.is_sparse:  # Adam refuses those itself, fused or not.
                parameter.grad = _laid_out_like(parameter, parameter.grad)


def _obstacle(group: dict[str, Any], device: torch.device) -> str | None:
    """Why torch's fused Adam cannot take this group."""
    parameters = group["params"]
    if group["foreach"] is not None or group["differentiable"]:
        return "it sets foreach or differentiable"
    if any(isinstance(beta, Tensor) for beta in group["betas"]):
        return "its betas are tensors"
    if len(set(map(id, parameters))) < len(parameters):
        return "it lists a parameter twice"
    if len({getattr(parameter, "device_mesh", None) for parameter in parameters}) > 1:
        return "its parameters are not all sharded over the same devices"
    for parameter in parameters:
        local = parameter.detach().to_local() if hasattr(parameter, "device_mesh") else parameter
        if type(local) not in (Tensor, Parameter):
            return f"a parameter is a {type(local).__name__}"
        if local.dtype not in _FUSED_DTYPES or not (local.is_cpu or local.device.type == device.type):
            return f"a parameter is {local.dtype} on {local.device}"
        if local.layout != torch.strided or not _is_dense(local):
            return "a parameter does not fill its memory, as a strided slice does not"
    return None


def _is_dense(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return True
    return tensor.detach().permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()


def _align_state(optimizer: Optimizer, parameter: Tensor) -> None:
    state = optimizer.state.get(parameter, {})
    for key, value in state.items():
        if key == "step" and isinstance(value, Tensor):
            state[key] = value.to(parameter.device, torch.float32)
        elif isinstance(value, Tensor) and value.shape == parameter.shape:
            state[key] = _laid_out_like(parameter, value)


def _laid_out_like(parameter: Tensor, tensor: Tensor) -> Tensor:
    strides = zip(parameter.shape, parameter.stride(), tensor.stride(), strict=True)
    if all(size == 1 or ours == theirs for size, ours, theirs in strides):
        return tensor
    return torch.empty_like(parameter, dtype=tensor.dtype).copy_(tensor.detach())


def _rebind(schedulers: list[Any], old: Optimizer, new: Optimizer) -> None:
    for scheduler in schedulers:
        if getattr(scheduler, "optimizer", None) is old:
            scheduler.optimizer = new
            _track_steps(new)
        _rebind(getattr(scheduler, "_schedulers", []), old, new)  # SequentialLR and ChainedScheduler.


def _track_steps(optimizer: Any) -> None:
    """Do what a scheduler's constructor does to its optimizer. Without it, the scheduler warns of a wrong order."""
    step: Callable[..., Any] = optimizer.step
    if hasattr(step, "_wrapped_by_lr_sched"):
        return

    def tracked_step(*args: Any, **kwargs: Any) -> Any:
        optimizer._opt_called = True
        return step(*args, **kwargs)

    tracked_step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
    optimizer.step = tracked_step
