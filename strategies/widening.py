"""Giving float32 weights to those of torch's layers that cannot use 16-bit ones, after a 16-bit gather."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.utils.parametrize import ParametrizationList
from torch.utils.hooks import RemovableHandle

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_NORMS = (*_BATCH_NORMS, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d, nn.LayerNorm, nn.GroupNorm)
# Autocast leaves their arithmetic alone, and their inputs or buffers are float32.
_ALWAYS = (*_NORMS, nn.Bilinear, nn.EmbeddingBag, ParametrizationList)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def add_hooks(module: nn.Module) -> list[RemovableHandle]:
    handles = []
    for layer in filter(_may_widen, module.modules()):
        if not isinstance(layer, FSDPModule):  # Its unit does this, between the gather and the layer's own hooks.
            handles.append(layer.register_forward_pre_hook(widen, prepend=True))
        handles.append(layer.register_forward_hook(_restore, always_call=True))
    return handles


def widen(layer: nn.Module, args: Any) -> None:
    if _may_widen(layer) and (isinstance(layer, _ALWAYS) or hasattr(layer, "weight_orig") or _is_float32_region(args)):
        for name, parameter in layer.named_parameters(recurse=False):
            vars(layer)[name] = parameter.float()


def _may_widen(layer: nn.Module) -> bool:
    """Not if it may write to its weights, since that would reach only the copy."""
    if isinstance(layer, _ALWAYS):
        return getattr(layer, "max_norm", None) is None
    return isinstance(layer, (nn.Linear, *_CONVOLUTIONS)) and type(layer).forward.__module__.startswith("torch.nn.")


def _is_float32_region(args: Any) -> bool:
    """Whether the model has turned autocast off for this call, as is usual for a router or a head."""
    is_wide = bool(args) and isinstance(args[0], Tensor) and args[0].dtype == torch.float32
    return is_wide and not torch.is_autocast_enabled(args[0].device.type)


def _restore(layer: nn.Module, args: Any, output: Any) -> None:
    for name, _ in layer.named_parameters(recurse=False):
        vars(layer).pop(name, None)
