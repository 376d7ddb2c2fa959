"""Runs someone's model on the CPU and hands it back untouched."""

import sys
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from accel.errors import MisconfigurationException
from accel.randomness import get_host_state, set_host_state


@contextmanager
def borrowed(model: nn.Module) -> Iterator[None]:
    """Inside, `model` holds CPU copies of its tensors. Afterwards it has its own again, and the RNGs are as they were.

    A deepcopy would fail on a model that holds a lock or uses `weight_norm`, and closures in the copy would still
    reach the original.
    """
    if not isinstance(model, nn.Module):
        raise MisconfigurationException(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise MisconfigurationException("TorchScript hides its operators. Pass the model as it was before torch.jit.")
    with ExitStack() as undo:
        undo.callback(set_host_state, get_host_state())
        if "torch._dynamo" in sys.modules:
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        undo.enter_context(torch.inference_mode(False))
        _swap_tensors(model, {}, undo)
        model.cpu()  # For `Module.device`.
        yield


def _swap_tensors(value: Any, seen: dict[int, Any], undo: ExitStack) -> Any:
    """What stands in for `value`. Modules and containers stay, and get their contents back on `undo`."""
    if id(value) in seen:  # Tied weights stay tied.
        return seen[id(value)]
    if isinstance(value, Tensor):
        seen[id(value)] = _cpu_copy(value)
        return seen[id(value)]
    if isinstance(value, torch.Generator):
        undo.callback(value.set_state, value.get_state())
    elif isinstance(value, nn.Module):
        seen[id(value)] = value
        undo.callback(object.__setattr__, value, "__class__", type(value))  # A lazy layer changes class as it runs.
        _swap_tensors(vars(value), seen, undo)
    elif isinstance(value, (dict, list, set, deque)) and type(value).__module__ in ("builtins", "collections"):
        seen[id(value)] = value
        undo.callback(_refill, value, value.copy())
        if not isinstance(value, set):
            for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
                value[key] = _swap_tensors(item, seen, undo)
    return value


def _cpu_copy(tensor: Tensor) -> Tensor:
    if nn.parameter.is_lazy(tensor):
        return type(tensor)(requires_grad=tensor.requires_grad, dtype=tensor.dtype)  # type: ignore[call-arg]
    data = tensor.detach().to("cpu", copy=True)
    twin = nn.Parameter(data, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else data
    vars(twin).update(vars(tensor))
    return twin


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.update if isinstance(container, (dict, set)) else container.extend)(contents)
