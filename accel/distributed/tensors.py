"""Collectives that torch lacks: a broadcast of many tensors, and a sum of sparse ones."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

_BROADCAST_BYTES = 2**26


def broadcast_tensors(tensors: Iterable[Tensor], group: "dist.ProcessGroup") -> None:
    """Overwrite each dense tensor with rank 0's, in a few large messages."""
    batches: dict[torch.dtype, list[Tensor]] = {}
    sizes: dict[torch.dtype, int] = {}
    for tensor in tensors:
        if tensor.layout == torch.strided and tensor.numel():
            batches.setdefault(tensor.dtype, []).append(tensor.data)
            sizes[tensor.dtype] = sizes.get(tensor.dtype, 0) + tensor.nbytes
            if sizes[tensor.dtype] > _BROADCAST_BYTES:
                sizes[tensor.dtype] = 0
                _broadcast_batch(batches.pop(tensor.dtype), group)
    for batch in batches.values():
        _broadcast_batch(batch, group)


def _broadcast_batch(batch: list[Tensor], group: "dist.ProcessGroup") -> None:
    flat = torch.cat([tensor.reshape(-1) for tensor in batch])
    dist.broadcast(flat.view(torch.uint8) if flat.dtype == torch.bool else flat, group=group, group_src=0)
    if group.rank():
        for tensor, part in zip(batch, flat.split([tensor.numel() for tensor in batch]), strict=True):
            tensor.copy_(part.view(tensor.shape))


def sum_sparse_gradient(weight: Tensor, factor: float, group: "dist.ProcessGroup") -> None:
    """Sum `factor` times an embedding's gradient over the ranks. It stays sparse unless some rank's is dense."""
    own = None if weight.grad is None else weight.grad * factor
    if own is not None and own.is_sparse:
        own = own.coalesce()
    length = own.values().shape[0] if own is not None and own.is_sparse else 0
    facts = [own is not None, own is not None and not own.is_sparse, length]
    summary = torch.tensor(facts, dtype=torch.int32, device=weight.device)
    dist.all_reduce(summary, dist.ReduceOp.MAX, group)
    is_used, is_dense, longest = summary.tolist()
    if is_dense:
        total = weight.new_zeros(weight.shape)
        dist.all_reduce(total if own is None else total.add_(own), group=group)
        weight.grad = total
    elif is_used:
        rows = torch.full((max(longest, 1),), -1, dtype=torch.int64, device=weight.device)  # -1 marks padding.
        values = weight.new_zeros(len(rows), *weight.shape[1:])
        if own is not None:
            rows[:length], values[:length] = own.indices()[0], own.values()
        rows, values = _concatenated(rows, group), _concatenated(values, group)
        real = rows >= 0
        total = torch.sparse_coo_tensor(rows[real][None], values[real], weight.shape, check_invariants=False)
        weight.grad = total.coalesce()


def _concatenated(tensor: Tensor, group: "dist.ProcessGroup") -> Tensor:
    parts = tensor.new_empty(group.size(), *tensor.shape)
    dist.all_gather(list(parts.unbind()), tensor, group)
    return parts.flatten(0, 1)
