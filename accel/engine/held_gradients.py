"""Saving the gradients that each rank holds by itself, in the middle of an accumulation window."""

import torch
from torch import Tensor

from accel.strategies.base import Strategy

_MOST_BYTES_KEPT_APART = 2**28


def shrink(strategy: Strategy, parameters: list[Tensor]) -> None:
    """Where all ranks' gradients together are too much for one file, rank 0 takes their sum and the others drop theirs.

    The run itself goes on from that sum, so that it and a resumed run still add in the same order.
    """
    topology = strategy.communicator.topology
    holders = strategy.accumulating_parameters(parameters)
    size = sum(holder.nbytes for holder in holders if holder.requires_grad)
    if topology.replicas == 1 or size * topology.replicas <= _MOST_BYTES_KEPT_APART:
        return
    dense = [holder.grad is not None and not holder.grad.is_sparse for holder in holders]
    counts = torch.tensor(dense, dtype=torch.float32, device=strategy.root_device)
    strategy.sum_over_replicas([counts])
    for holder, count in zip(holders, counts.tolist(), strict=True):
        if count:
            gradient = torch.zeros_like(holder) if holder.grad is None else holder.grad.to_dense()
            strategy.sum_over_replicas([gradient])
            holder.grad = None if topology.replica else gradient


def of(strategy: Strategy, parameters: list[Tensor]) -> list[Tensor | None]:
    return [holder.grad for holder in strategy.accumulating_parameters(parameters)]


def restore(strategy: Strategy, parameters: list[Tensor], shares: list[tuple[list[Tensor | None], float]]) -> None:
    """Add each saved replica's gradients, times its scale, to those of one replica."""
    topology = strategy.communicator.topology
    for gradients, scale in shares[topology.replica :: topology.replicas]:
        add(strategy, parameters, gradients, scale)


def add(strategy: Strategy, parameters: list[Tensor], gradients: list[Tensor | None], scale: float) -> None:
    for holder, gradient in zip(strategy.accumulating_parameters(parameters), gradients, strict=True):
        if gradient is not None:
            gradient = gradient.to(holder.device, holder.dtype) * scale
            holder.grad = gradient if holder.grad is None else holder.grad + gradient
