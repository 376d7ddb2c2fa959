"""Watches torch calls as they are made, and notes which module and line made each."""

import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from accel.operators.calls import CONSTANTS, Call, describe, tensors_in
from accel.operators.report import Finding, Report, urgency
from accel.operators.tables import check_target, rows_named
from accel.operators.verdicts import judge

# Frames that only pass a call on.
_GO_BETWEENS = ("torch.", "accel.migration.", "accel.operators.watch.")
# What these compute for themselves is not the model's doing, and the user cannot rewrite it.
_MACHINERY = (
    *("torch.optim.", "torch.amp.", "torch.distributed.", "torch.serialization.", "torch._tensor_str."),
    *("torch.nn.init.", "torch.nn.utils.clip_grad.", "habana_frameworks.", "torch_xla."),
)


class Watcher(TorchFunctionMode):
    """Judges the calls made on `device_type` while it is active. It can be entered any number of times.

    Module paths start from `model`, or else from the outermost module that is running.
    """

    def __init__(
        self, target: str = "hpu", device_type: str = "hpu", quantize: str | None = None, model: nn.Module | None = None
    ) -> None:
        super().__init__()
        check_target(target, quantize)
        self._target, self._device_type, self._quantize, self._model = target, device_type, quantize, model
        self._counts: Counter[tuple[Call, str, str]] = Counter()
        self._paths: WeakKeyDictionary[nn.Module, dict[int, str]] = WeakKeyDictionary()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not torch.compiler.is_compiling():
            with torch._C.DisableTorchFunction():  # Other modes must not take our questions for the user's.
                call = describe(func, args, kwargs, result)
                if call and any(tensor.device.type == self._device_type for tensor in tensors_in((result, args))):
                    self._record(call, sys._getframe(1))
        return result

    def report(self) -> Report:
        findings = []
        for (call, module, location), count in self._counts.items():
            dtype, verdict, row, remedy = judge(call, self._target, self._quantize)
            name = f"{call.namespace}.{call.op}"
            findings.append(Finding(call.op, dtype, verdict, module, location, count, remedy, name, row))
        findings.sort(key=urgency)
        return Report(self._target, findings, quantize=self._quantize)

    def _record(self, call: Call, frame: FrameType) -> None:
        if self._target == "vgf" and call.op in CONSTANTS:  # An export stores these as data.
            return
        location = _user_line(frame)
        if location is None:
            return
        modules = _running_modules(frame)
        # The padding layers all call F.pad, but have rows of their own that differ from its row.
        if call.op == "pad" and modules and "Pad" in (layer := type(modules[0]).__name__):
            call = replace(call, namespace="torch.nn", op=layer) if rows_named(self._target, layer) else call
        self._counts[call, self._path(modules), location] += 1

    def _path(self, modules: list[nn.Module]) -> str:
        if not modules:
            return ""
        root = modules[-1] if self._model is None else self._model
        if id(modules[0]) not in self._paths.get(root, ()):
            self._paths[root] = {id(module): path for path, module in root.named_modules()}
        paths = self._paths[root]
        # A layer made inside `forward` has no path, so its maker answers for it.
        return next((paths[id(module)] for module in modules if id(module) in paths), "")


def _user_line(frame: FrameType | None) -> str | None:
    """The nearest line outside torch and accel; None where the call is accel's own, or an optimizer's."""
    in_model = False
    while frame is not None:
        source = f"{frame.f_globals.get('__name__')}."
        if source.startswith("accel.demos.") or not source.startswith(("torch.", "accel.", *_MACHINERY)):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        in_model = in_model or frame.f_code.co_name in ("forward", "_call_impl")
        passes_on = frame.f_code.co_name == "__torch_function__" or (
            source.startswith(_GO_BETWEENS) and not source.startswith(_MACHINERY)
        )
        if not in_model and not passes_on:
            return None
        frame = frame.f_back
    return None


def _running_modules(frame: FrameType | None) -> list[nn.Module]:
    """Innermost first. Forward hooks would miss `training_step`, and any other method that is called directly."""
    modules = []
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            owner = frame.f_locals.get("self")
            if isinstance(owner, nn.Module) and "_modules" in vars(owner):
                modules.append(owner)
        frame = frame.f_back
    return modules
