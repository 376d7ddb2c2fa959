"""Batch normalisation over the batches of all ranks, on any device. torch's own needs a GPU and counts padding."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from accel.errors import MisconfigurationException
from accel.strategies.base import Strategy

_STOCK = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm


def synchronize_batchnorm(module: nn.Module, strategy: Strategy) -> list[nn.Module]:
    """Give each stock batch-norm layer a synchronised `forward`, and return the layers."""
    layers: dict[str, nn.Module] = {name: layer for name, layer in module.named_modules() if isinstance(layer, _STOCK)}
    for name, layer in layers.items():
        if not any(type(layer).forward is stock.forward for stock in _STOCK):
            raise MisconfigurationException(
                f"sync_batchnorm cannot replace the forward of {type(layer).__name__}. Use torch's own BatchNorm."
            )
        layer.forward = partial(_forward, layer, strategy, what=f"the synchronised batch norm {name}")  # type: ignore[arg-type]
        strategy.shares_statistics = True
    return list(layers.values())


def _forward(layer: BatchNorm, strategy: Strategy, inputs: Tensor, what: str = "a synchronised batch norm") -> Tensor:
    """Pickled layers name this function, so its first three arguments stay as they are."""
    if not layer.training:
        return type(layer).forward(layer, inputs)  # type: ignore[arg-type]
    return normalize(layer, inputs, strategy.sum_statistics, what)


@torch.compiler.disable
def normalize(layer: BatchNorm, inputs: Tensor, sum_over_ranks: Callable[..., Tensor], what: str) -> Tensor:
    """`sum_over_ranks` is differentiable. Its first call also gets `what`, the name of the exchange."""
    values = inputs if inputs.dtype == torch.float64 else inputs.float()
    across, shape = [0, *range(2, values.dim())], (1, -1, *[1] * (values.dim() - 2))
    own = torch.cat([values.sum(across), values.new_full((1,), values.numel() // values.shape[1])])
    sums = sum_over_ranks(own, what)
    count = sums[-1].detach()
    mean = sums[:-1] / count.clamp(min=1)
    # Two sums, since the variance as E[x^2] - E[x]^2 would cancel where the mean is large.
    centred = values - mean.view(shape)
    squares = sum_over_ranks(centred.square().sum(across))
    _track(layer, mean.detach(), squares.detach() / (count - 1).clamp(min=1))
    outputs = centred * (squares / count.clamp(min=1) + layer.eps).rsqrt().view(shape)
    if layer.weight is not None:
        outputs = outputs * layer.weight.view(shape)
    return (outputs if layer.bias is None else outputs + layer.bias.view(shape)).to(inputs.dtype)


def _track(layer: BatchNorm, mean: Tensor, variance: Tensor) -> None:
    if layer.running_mean is None or layer.running_var is None or layer.num_batches_tracked is None:
        return
    layer.num_batches_tracked += 1
    momentum = 1 / layer.num_batches_tracked if layer.momentum is None else layer.momentum
    layer.running_mean += momentum * (mean - layer.running_mean)
    layer.running_var += momentum * (variance - layer.running_var)
