"""apex's normalization layers in plain torch. Pickled models name this module, so it keeps its name."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel.migration.state import Migration

__all__ = ["FusedLayerNorm", "FusedRMSNorm", "MixedFusedLayerNorm", "MixedFusedRMSNorm"]


class _Norm(nn.Module):
    _centres = True
    _mixed = False
    weight: nn.Parameter | None
    bias: nn.Parameter | None

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        super().__init__()
        name = next(kind.__name__ for kind in type(self).__mro__ if kind.__module__ == __name__)
        if self._mixed and not elementwise_affine:
            raise RuntimeError(f"{name} needs a weight: elementwise_affine cannot be False.")
        if memory_efficient:
            warnings.warn(f"{name} drops memory_efficient=True. The results are the same.", stacklevel=2)
        if Migration.active:
            Migration.active.note(f"apex.normalization.{name}")
        shape: Any = normalized_shape if isinstance(normalized_shape, Sequence) else (normalized_shape,)
        self.normalized_shape, self.eps, self.elementwise_affine = torch.Size(shape), eps, elementwise_affine
        for part, wanted in (("weight", elementwise_affine), ("bias", elementwise_affine and self._centres)):
            self.register_parameter(part, nn.Parameter(torch.empty(self.normalized_shape)) if wanted else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        dtype = self.weight.dtype if self._mixed and self.weight is not None else input.dtype
        if torch.amp.is_autocast_available(input.device.type) and torch.is_autocast_enabled(input.device.type):
            dtype = torch.get_autocast_dtype(input.device.type)  # apex casts the input and the weights to it.
        wide = torch.promote_types(input.dtype, torch.float32)
        x = input.to(wide)
        weight, bias = (None if part is None else part.to(wide) for part in (self.weight, self.bias))
        if self._centres:
            return F.layer_norm(x, self.normalized_shape, weight, bias, self.eps).to(dtype)
        x = x * torch.rsqrt(x.square().mean(tuple(range(-len(self.normalized_shape), 0)), keepdim=True) + self.eps)
        return (x if weight is None else x * weight).to(dtype)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}, elementwise_affine={self.elementwise_affine}"


class FusedLayerNorm(_Norm):
    pass


class FusedRMSNorm(_Norm):
    _centres = False


class MixedFusedLayerNorm(FusedLayerNorm):
    _mixed = True


class MixedFusedRMSNorm(FusedRMSNorm):
    _mixed = True
