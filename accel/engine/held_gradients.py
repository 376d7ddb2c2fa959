"""Saving the gradients that each rank holds by itself, in the middle of an accumulation window."""

import torch
from torch import Tensor

from accel.checkpoint.weights import sharded_like
from accel.strategies.base import Strategy

Gradients = list[Tensor | None]
_MOST_BYTES_KEPT_APART = 2**28


def shrink(strategy: Strategy, parameters: list[Tensor]) -> None:
    """Where all ranks' gradients together are too much for one file, rank 0 takes their sum and the others drop theirs.

    The run itself goes on from that sum, so that it and a resumed run still add in the same order.
    """
    topology = strategy.communicator.topology
    if strategy.sharded:  # The shards have the mean already. This drops those that are only zeros filled in.
        with strategy.reducing_gradients(parameters, 1 / topology.replicas):
            return
    size = sum(parameter.nbytes for parameter in parameters if parameter.requires_grad)
    if topology.replicas == 1 or size * topology.replicas <= _MOST_BYTES_KEPT_APART:
        return
    dense = [parameter.grad is not None and not parameter.grad.is_sparse for parameter in parameters]
    counts = torch.tensor(dense, dtype=torch.float32, device=strategy.root_device)
    strategy.sum_over_replicas([counts])
    for parameter, count in zip(parameters, counts.tolist(), strict=True):
        if count:
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
            strategy.sum_over_replicas([gradient])
            parameter.grad = None if topology.replica else gradient


def of(strategy: Strategy, parameters: list[Tensor]) -> Gradients:
    """Under sharding a rank has none of its own."""
    return [None if strategy.sharded else parameter.grad for parameter in parameters]


def restore(strategy: Strategy, parameters: list[Tensor], shares: list[tuple[Gradients, float]]) -> None:
    """Add each saved replica's gradients, times its scale, to those of one replica, or to the shards' mean."""
    topology = strategy.communicator.topology
    for gradients, scale in shares if strategy.sharded else shares[topology.replica :: topology.replicas]:
        add(parameters, gradients, scale / topology.replicas if strategy.sharded else scale)


def add(parameters: list[Tensor], gradients: Gradients, scale: float) -> None:
    for parameter, gradient in zip(parameters, gradients, strict=True):
        if gradient is not None:
            gradient = sharded_like(parameter, gradient).to(parameter.device, parameter.dtype) * scale
            parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient
