"""The arithmetic and the traffic of one operator."""

from typing import Any

import torch
import torch.distributed as dist
from torch._ops import OpOverload
from torch.utils.flop_counter import flop_registry

from accel.estimate.shapes import found_in


def flops(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> int:
    """Those of matrix products, convolutions and attention."""
    name = op._opname
    if name.startswith("_scaled_dot_product_") and "math" not in name:  # torch has no formula for the CPU's kernel.
        is_backward = name.endswith("backward")
        query, key, value = args[is_backward:][:3]
        scores = query.shape[:-1].numel() * key.shape[-2]
        # The backward pass computes the scores again, and two gradients for each of the two products.
        return 2 * scores * ((1 + 2 * is_backward) * query.shape[-1] + (1 + is_backward) * value.shape[-1])
    if name == "_grouped_mm":  # A matrix is divided between the groups, where a stack has one for each.
        left, right = args[:2]
        return 2 * left.shape[-2:].numel() * right.shape[-1] * (len(left) if left.dim() == right.dim() == 3 else 1)
    formula = flop_registry.get(op.overloadpacket)
    return formula(*args, **kwargs, out_val=result) if formula else 0


def bytes_sent(op: OpOverload, args: tuple[Any, ...], result: Any) -> int:
    """By one rank of a ring, which passes on all of the whole tensor but one share."""
    name = op._opname.replace("_", "")
    if not any(kind in name for kind in ("reduce", "gather", "scatter", "broadcast", "alltoall", "send")):
        return 0
    whole = max(sum(tensor.nbytes for tensor in found_in(value)) for value in (*args, result))
    if "broadcast" in name or "send" in name:
        return whole
    ranks = _group(op, args).size()
    return (2 if "allreduce" in name else 1) * whole * (ranks - 1) // ranks


def _group(op: OpOverload, args: tuple[Any, ...]) -> Any:
    if op.namespace == "c10d":
        return dist.ProcessGroup.unbox(next(found_in(args, torch.ScriptObject)))
    resolve: Any = dist.distributed_c10d._resolve_process_group
    return resolve(args[-1]) if isinstance(args[-1], str) else args[-1]
