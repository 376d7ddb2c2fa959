"""Faster forms of the stock optimizers, used only where they compute the same thing."""

from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Adam, AdamW, Optimizer

from accel import internals
from accel.accelerators import Accelerator
from accel.errors import MisconfigurationException
from accel.notices import Change, notice

# These say how a step is computed, not what it computes, so they belong to the run and not to its checkpoint.
IMPLEMENTATION_KEYS = ("fused", "foreach", "capturable")
_GUARD = "accel_guard"
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
_FUSED_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def fuse(
    optimizer: Optimizer, schedulers: list[Any], accelerator: Accelerator, device: torch.device
) -> tuple[Optimizer, Change | None]:
    """The optimizer to step in place of this one, and what changed. Its schedulers follow it."""
    name = type(optimizer).__name__
    if any(group.get(key) is not None for group in optimizer.param_groups for key in ("fused", "foreach")):
        if isinstance(optimizer, Adam) and optimizer.defaults.get("fused") and _GUARD not in vars(optimizer):
            _Guard(optimizer, device, may_unfuse=False)  # The user's own fused=True runs the same kernel.
        return optimizer, None
    # A substitute has a `step` of its own, so it would bypass a patch.
    substitute = None if _is_patched(optimizer) else accelerator.substitute_optimizer(optimizer)
    if substitute is not None and substitute is not optimizer:
        _rebind(schedulers, optimizer, substitute)
        reason = f"the vendor's own kernel for {accelerator.name()}; fused_optimizers=False keeps yours"
        return substitute, Change("optimizer", name, type(substitute).__name__, reason)
    # A subclass may step in its own way, and SGD's fused CPU kernel loses updates, so neither is fused.
    if type(optimizer) not in (Adam, AdamW) or not accelerator.fuses_adam(device):
        return optimizer, None
    if internals.fused_adam_kernels() is None:
        return optimizer, None
    safe = [group for group in optimizer.param_groups if _obstacle(group, device) is None]
    if not safe:
        return optimizer, None
    for settings in (optimizer.defaults, *safe):
        settings["fused"] = True
    _Guard(optimizer, device, may_unfuse=True)
    reason = "one kernel for all parameters is faster; fused_optimizers=False keeps yours"
    return optimizer, Change("optimizer", name, f"{name}(fused=True)", reason)


def step(optimizer: Optimizer, options: dict[str, Any]) -> Any:
    """`optimizer.step(**options)`. For a small model, torch's Python costs more than the fused kernel in it."""
    guard, kernels = vars(optimizer).get(_GUARD), internals.fused_adam_kernels()
    if guard is None or kernels is None or options or not guard.may_skip_step(optimizer):
        return optimizer.step(**options)
    guard.check(optimizer)
    calls = [_kernel_arguments(group, optimizer.state) for group in optimizer.param_groups]
    if not all(calls):
        return optimizer.step()
    add, adam, adamw = kernels
    with torch.no_grad():
        for group, tensors in zip(optimizer.param_groups, calls, strict=True):
            steps = tensors[-1]
            add(steps, [guard.one] * len(steps) if steps[0].is_cpu else 1)  # The CPU makes a tensor of each number.
            kernel = adamw if group["decoupled_weight_decay"] else adam
            settings = {key: group[key] for key in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
            kernel(*tensors, beta1=group["betas"][0], beta2=group["betas"][1], **settings)
    internals.mark_stepped(optimizer)
    return None


def _step_function(optimizer: Optimizer) -> Any:
    method: Any = optimizer.step
    return method.__func__ if type(method) is MethodType and method.__self__ is optimizer else method


def _is_patched(optimizer: Optimizer) -> bool:
    """Whether one of torch's optimizers has a `step` that is, or is wrapped in, code from outside torch.

    It goes by each function's source file, because `functools.wraps` gives a patch the name and marks of the original.
    """
    if not type(optimizer).__module__.startswith("torch.optim."):
        return False
    folders = [Path(torch.__file__).parent / name for name in ("optim", "utils")]  # `no_grad`'s wrapper is in utils.
    function = _step_function(optimizer)
    while type(function) is FunctionType and Path(function.__code__.co_filename).parent in folders:
        function = getattr(function, "__wrapped__", None)
    return function is not None


class StockStep:
    """Tells whether an optimizer's `step` is still torch's own, and remembers the function that it found so."""

    def __init__(self) -> None:
        self._function: Any = None

    def __call__(self, optimizer: Optimizer) -> bool:
        function = _step_function(optimizer)
        if function is not self._function and not _is_patched(optimizer):
            self._function = function
        return function is self._function


def is_observed(optimizer: Optimizer, known_hooks: int = 0) -> bool:
    """Whether a profiler, or any hook but the guard's and the known ones, expects `optimizer.step` to be called."""
    return internals.step_observers(optimizer) != known_hooks + (_GUARD in vars(optimizer))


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
    # `load_state_dict` reports a different number of groups.
    for saved, live in zip(state.get("param_groups", ()), optimizer.param_groups, strict=False):
        saved.update({key: live[key] for key in IMPLEMENTATION_KEYS if key in live})
    optimizer.load_state_dict(state)
    _restore_dtypes(optimizer, state)
    for group in optimizer.param_groups:
        if group.get("fused"):
            for parameter in group["params"]:
                _align_state(optimizer, parameter)


def _restore_dtypes(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """torch casts all state to its parameter's dtype, which rounds counters and scalars such as NAdam's product."""
    if "param_groups" not in state or "state" not in state:
        return
    for saved, live in zip(state["param_groups"], optimizer.param_groups, strict=False):
        for index, parameter in zip(saved["params"], live["params"], strict=False):
            entry = optimizer.state.get(parameter, {})
            for key, loaded in entry.items() if isinstance(entry, dict) else ():
                value = state["state"].get(index, {}).get(key)
                if key == "step" or not (isinstance(value, Tensor) and isinstance(loaded, Tensor)):
                    continue
                if value.dim() == 0 < parameter.dim() or not (value.is_floating_point() or value.is_complex()):
                    entry[key] = value.to(loaded.device)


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
    """Attaches itself to a fused Adam, and checks its tensors before each step.

    The kernel walks the memory of a parameter, its gradient and its moments side by side without looking at their
    shapes or strides. Any of them can be replaced between steps, so one look at the start is not enough.
    """

    def __init__(self, optimizer: Optimizer, device: torch.device, may_unfuse: bool) -> None:
        self._device, self._may_unfuse = device, may_unfuse
        self._layouts: dict[int, tuple[Any, ...]] = {}  # By a parameter's id: what was found fit for the kernel.
        self._is_stock = StockStep()
        self.one = torch.ones((), dtype=torch.float32, device="cpu")
        vars(optimizer)[_GUARD] = self
        optimizer.register_step_pre_hook(self._before_step)

    def may_skip_step(self, optimizer: Optimizer) -> bool:
        """Whether no patch, no profiler and no hook but this guard's expects `optimizer.step` to be called."""
        plain = self._may_unfuse and type(optimizer) in (Adam, AdamW)
        return plain and not is_observed(optimizer) and self._is_stock(optimizer)

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None and (type(optimizer) not in (Adam, AdamW) or internals.step_observers(optimizer) == 1):
            return self.check(optimizer)

        # A closure makes the gradients, and a later hook may edit the state. Adam calls this after both.
        def checked_closure() -> Any:
            loss = closure() if closure else None
            self.check(optimizer)
            return loss

        if len(args) > 1:
            return (optimizer, checked_closure, *args[2:]), kwargs
        return args, {**kwargs, "closure": checked_closure}

    def check(self, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups:
            if group["fused"] and (unusual := self._unusual(group, optimizer.state)):
                _check_shapes(optimizer, group)
                self._repair(optimizer, group, unusual)

    def _unusual(self, group: dict[str, Any], state: dict[Tensor, Any]) -> list[Tensor]:
        """The parameters that are new or changed, or whose gradient or moments are laid out in another way."""
        found = []
        for parameter in group["params"]:
            if (gradient := parameter.grad) is None:
                continue
            layout, moments = self._layouts.get(id(parameter)), state.get(parameter, {})
            for tensor in (parameter, gradient, *map(moments.get, _MOMENTS)):
                if tensor is not None and (tensor.shape, tensor.stride(), tensor.dtype) != layout:
                    found.append(parameter)
                    break
        return found

    def _repair(self, optimizer: Optimizer, group: dict[str, Any], parameters: list[Any]) -> None:
        layouts = {id(p): (p.shape, p.stride(), p.dtype) for p in parameters}
        changed = not layouts.items() <= self._layouts.items()
        if changed and self._may_unfuse and (reason := _obstacle(group, self._device)):
            group["fused"] = None
            for state in (optimizer.state.get(parameter) for parameter in group["params"]):
                if state and not group["capturable"]:
                    state["step"] = state["step"].cpu()
            notice(f"{type(optimizer).__name__} runs one parameter group unfused: {reason}.")
            return
        self._layouts.update(layouts)
        for parameter in parameters:
            _align_state(optimizer, parameter)
            if not parameter.grad.is_sparse:  # Adam refuses those itself, fused or not.
                parameter.grad = _laid_out_like(parameter, parameter.grad)


def _check_shapes(optimizer: Optimizer, group: dict[str, Any]) -> None:
    for index, parameter in enumerate(group["params"]):
        if parameter.grad is None:
            continue
        moments = optimizer.state.get(parameter, {})
        for key, tensor in {"gradient": parameter.grad, **{key: moments.get(key) for key in _MOMENTS}}.items():
            if tensor is not None and tensor.shape != parameter.shape:
                number = [each is group for each in optimizer.param_groups].index(True)
                raise MisconfigurationException(
                    f"Parameter {index} of {type(optimizer).__name__}'s group {number} has the shape "
                    f"{tuple(parameter.shape)}, but its {key} has {tuple(tensor.shape)}. Load a state only into "
                    "parameters in the order that it was saved in. After resizing a parameter, set its `grad` to None, "
                    "and resize or delete `optimizer.state[parameter]`."
                )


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
            internals.track_steps(new)
        _rebind(internals.inner_schedulers(scheduler), old, new)
