"""Keeps transformers' models on torch's own layers where its `kernels` package would refuse the device.

A model from `from_pretrained` asks that package for kernels at each change of mode, and it raises for `hpu`.
"""

import functools
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from accel.accelerators.imports import AfterImport
from accel.notices import notice

_BUILT_FOR = ("cpu", "cuda", "mps", "xpu", "npu", "neuron", "rocm", "tpu")


@functools.cache
def guard_hub_kernels() -> None:
    """Holds for the rest of the process, whether transformers is imported before or after."""
    AfterImport("transformers.integrations.hub_kernels", _guard)


def _guard(module: ModuleType) -> None:
    if kernelize := vars(module).get("_kernels_kernelize"):
        vars(module)["_kernels_kernelize"] = functools.partial(_kernelize, kernelize)


def _kernelize(kernelize: Callable[..., Any], model: torch.nn.Module, *, device: Any = None, **options: Any) -> Any:
    if device == "cuda":  # A migrated program says so of weights that are elsewhere, and must not get CUDA's kernels.
        device = next((weight.device.type for weight in model.parameters() if not weight.is_meta), "cpu")
    if device in (None, *_BUILT_FOR):
        return kernelize(model, device=device, **options)
    _say_once(str(device))
    with import_module("kernels").use_kernel_mapping({}, inherit_mapping=False):
        return kernelize(model, device="cpu", **options)


@functools.cache
def _say_once(device: str) -> None:
    notice(f"transformers' Hub kernels do not support {device}, so its models run on torch's own layers.")
