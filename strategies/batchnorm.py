"""Batch normalisation over the batches of all ranks, on any device. torch's own needs a GPU and counts padding."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from accel.errors import MisconfigurationException
from accel.strategies.base import Strategy

_STOCK = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def synchronize_batchnorm(module: nn.Module, strategy: Strategy) -> list[nn.Module]:
    """Give each stock batch-norm layer a synchronised `forward`, and return the layers."""
    layers: list[nn.Module] = [layer for layer in module.modules() if isinstance(layer, _STOCK)]
    for layer in layers:
        if not any(type(layer).forward is stock.forward for stock in _STOCK):
            raise MisconfigurationException(
                f"sync_batchnorm cannot replace the forward of {type(layer).__name__}. Use torch's own BatchNorm."
            )
        layer.forward = partial(_forward, layer, strategy)  # type: ignore[arg-type]
    return layers


def _forward(layer: _BatchNorm, strategy: Strategy, inputs: Tensor) -> Tensor:
    if not layer.training:
        return type(layer).forward(layer, inputs)
    values = inputs if inputs.dtype == torch.float64 else inputs.float()
    variance, mean = torch.var_mean(values, [0, *range(2, values.dim())], correction=0)
    own = torch.stack([torch.full_like(mean, values.numel() // values.shape[1]), mean, variance])
    counts, means, variances = strategy.all_cat(own[None], sync_grads=True).unbind(1)
    total = counts.sum(0)
    mean = (counts * means).sum(0) / total
    variance = (counts * (variances + (means - mean) ** 2)).sum(0) / total
    _track(layer, mean.detach(), (variance * total / (total - 1).clamp(min=1)).detach())
    shape = (1, -1, *[1] * (values.dim() - 2))
    outputs = (values - mean.view(shape)) * (variance + layer.eps).rsqrt().view(shape)
    if layer.weight is not None:
        outputs = outputs * layer.weight.view(shape)
    return (outputs if layer.bias is None else outputs + layer.bias.view(shape)).to(inputs.dtype)


def _track(layer: _BatchNorm, mean: Tensor, variance: Tensor) -> None:
    if layer.running_mean is None or layer.running_var is None or layer.num_batches_tracked is None:
        return
    layer.num_batches_tracked += 1
    momentum = 1 / layer.num_batches_tracked if layer.momentum is None else layer.momentum
    layer.running_mean += momentum * (mean - layer.running_mean)
    layer.running_var += momentum * (variance - layer.running_var)
