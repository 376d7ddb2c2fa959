"""Operators that torch calls on a GPU and not on a CPU, written with those that a CPU has."""

from typing import Any

import torch
from torch import Tensor
from torch.library import Library
from torch.nn.attention import SDPBackend

aten = torch.ops.aten


def register_composites(library: Library) -> None:
    composites: dict[str, Any] = {
        "_thnn_fused_lstm_cell": _lstm_cell,
        "_thnn_fused_gru_cell": _gru_cell,
        "scaled_dot_product_attention": _attention,
        "batch_norm_stats": _batch_norm_stats,
        "batch_norm_gather_stats_with_counts": _batch_norm_gather_stats,
        "batch_norm_elemt": _batch_norm_apply,
        "batch_norm_backward_reduce": _batch_norm_backward_sums,
        "batch_norm_backward_elemt": _batch_norm_backward_apply,
    }
    for name, function in composites.items():
        # Above autograd, so that it differentiates the parts; and below, for inference mode.
        for key in ("AutogradPrivateUse1", "PrivateUse1"):
            library.impl(name, unobserved(function), key)


def unobserved(function: Any) -> Any:
    """Hidden from the operator watcher and other modes, which are after the calls that the user wrote."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return function(*args, **kwargs)

    return call


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    from_input: Tensor, from_hidden: Tensor, cell: Tensor, bias: Tensor | None = None, hidden_bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(from_input, bias) + _biased(from_hidden, hidden_bias)
    enter, forget, candidate, leave = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * candidate.tanh()
    return leave.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    state: Tensor,
    bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    reset, update, new = _biased(from_input, bias).chunk(3, 1)
    hidden_reset, hidden_update, hidden_new = _biased(from_hidden, hidden_bias).chunk(3, 1)
    candidate = (new + (reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return (state - candidate) * (update + hidden_update).sigmoid() + candidate, from_input


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    **options: Any,
) -> Tensor:
    """The CPU's flash kernel where it applies: like a GPU's, it keeps no attention matrix."""
    arguments = query, key, value, mask, dropout, causal
    is_traced = any(type(tensor) not in (Tensor, torch.nn.Parameter) for tensor in (query, key, value))
    learns_mask = mask is not None and mask.requires_grad
    if is_traced or learns_mask or aten._fused_sdp_choice(*arguments, **options) != SDPBackend.FLASH_ATTENTION.value:
        return aten.scaled_dot_product_attention.default.decompose(*arguments, **options)
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -torch.inf)
    flash = aten._scaled_dot_product_flash_attention_for_cpu
    return flash(query, key, value, dropout, causal, attn_mask=mask, scale=options.get("scale"))[0]


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.view(1, -1, *[1] * (like.dim() - 2))


def _other_dims(batch: Tensor) -> list[int]:
    return [0, *range(2, batch.dim())]


def _widened(batch: Tensor) -> Tensor:
    return batch.to(torch.promote_types(batch.dtype, torch.float32))


def _batch_norm_stats(batch: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_widened(batch), _other_dims(batch), correction=0)
    return mean, (variance + eps).rsqrt()


def _batch_norm_gather_stats(
    batch: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    total = counts.sum()
    shares = (counts / total).unsqueeze(1)
    mean = (means * shares).sum(0)
    variance = ((invstds.pow(-2) - eps + (means - mean).square()) * shares).sum(0)
    if running_mean is not None and running_var is not None:
        running_mean.lerp_(mean.to(running_mean.dtype), momentum)
        running_var.lerp_((variance * total / (total - 1)).to(running_var.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def _batch_norm_apply(
    batch: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    result = (batch - _per_channel(mean, batch)) * _per_channel(invstd if weight is None else invstd * weight, batch)
    return (result if bias is None else result + _per_channel(bias, batch)).to(batch.dtype)


def _batch_norm_backward_sums(
    grad: Tensor, batch: Tensor, mean: Tensor, invstd: Tensor, *unused: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    grad_sum = _widened(grad).sum(_other_dims(batch))
    centred_sum = (grad * (batch - _per_channel(mean, batch))).sum(_other_dims(batch))
    return grad_sum, centred_sum, centred_sum * invstd, grad_sum.clone()


def _batch_norm_backward_apply(
    grad: Tensor,
    batch: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    grad_sum: Tensor,
    centred_sum: Tensor,
    counts: Tensor,
) -> Tensor:
    total = counts.sum()
    slope = _per_channel(centred_sum * invstd.square() / total, batch)
    result = grad - _per_channel(grad_sum / total, batch) - (batch - _per_channel(mean, batch)) * slope
    return (result * _per_channel(invstd if weight is None else invstd * weight, batch)).to(batch.dtype)
