"""The size of the gradients."""

import torch
from torch import Tensor, nn

from accel.checkpoint.weights import plain_name, whole

__all__ = ["grad_norm"]


def grad_norm(module: nn.Module, norm_type: float | str, group_separator: str = "/") -> dict[str, Tensor]:
    """Each gradient's norm and their total, for `log_dict`. Under FSDP all ranks call this together.

    The names are like `grad_2.0_norm/layer.weight`, with `group_separator` for the slash, and `grad_2.0_norm_total`.
    """
    order = float(norm_type)
    if not order > 0:
        raise ValueError(f"norm_type is a number above 0 or 'inf', not {norm_type!r}.")
    prefix, norms = f"grad_{order}_norm", {}
    for name, parameter in module.named_parameters():
        if (gradient := parameter.grad) is not None:
            values = gradient.coalesce().values() if gradient.is_sparse else whole(gradient.detach())
            wide = torch.promote_types(values.dtype, torch.float32)  # A sum of squares overflows float16 early.
            norms[prefix + group_separator + plain_name(name)] = torch.linalg.vector_norm(values, order, dtype=wide)
    if norms:
        device = next(iter(norms.values())).device
        each = torch.stack([norm.to(device) for norm in norms.values()])
        norms[f"{prefix}_total"] = torch.linalg.vector_norm(each, order)
    return norms
