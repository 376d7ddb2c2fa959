"""The bridge's fused optimizers, clipping and attention, with their own defaults, state and arithmetic."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, required

from accel.simulation.card import card, fail
from accel.simulation.lazy import mark_step


class FusedOptimizer(Optimizer):
    def __init__(self, params: Any, **defaults: Any) -> None:
        for name in ("lr", "eps", "momentum", "dampening", "weight_decay", "lr_decay"):
            if defaults.get(name, 0) < 0:
                raise ValueError(f"Invalid {name}: {defaults[name]}")
        super().__init__(params, defaults)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        mark_step()
        with torch.no_grad():
            self._update()
        return loss

    def _update(self) -> None:
        raise NotImplementedError

    def _learners(self, group: dict[str, Any]) -> Iterator[tuple[Tensor, Tensor, dict[str, Any]]]:
        for weight in group["params"]:
            if weight.grad is not None:
                if weight.device.type != card.device.type:
                    fail(RuntimeError, f"{type(self).__name__} needs its parameters on hpu, not {weight.device}")
                yield weight, weight.grad, self.state[weight]


def _move_moments(state: dict[str, Any], grad: Tensor, betas: tuple[float, float], share: float) -> None:
    state["exp_avg"].mul_(betas[0]).add_(grad, alpha=share)
    state["exp_avg_sq"].mul_(betas[1]).addcmul_(grad, grad, value=1 - betas[1])


def _corrections(group: dict[str, Any]) -> list[float]:
    """Counts a step, in the group: the count in each parameter's state is never read."""
    group["step"] = group.get("step", 0) + 1
    return [1 - beta ** group["step"] if group.get("bias_correction", True) else 1.0 for beta in group["betas"]]


class FusedAdamW(FusedOptimizer):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        bias_correction: bool = True,
        moments_dtype: Any = None,
    ) -> None:
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, bias_correction=bias_correction
        )
        self.moments_dtype = moments_dtype

    def _update(self) -> None:
        dtypes = self.moments_dtype if isinstance(self.moments_dtype, tuple) else (self.moments_dtype,) * 2
        for group in self.param_groups:
            if not (learners := list(self._learners(group))):
                continue
            first, second = _corrections(group)
            for weight, grad, state in learners:
                if not state:
                    mean, square = (torch.zeros_like(weight, dtype=dtype) for dtype in dtypes)
                    state.update(step=0, exp_avg=mean, exp_avg_sq=square)
                _move_moments(state, grad, group["betas"], 1 - group["betas"][0])
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                # Unlike torch's AdamW, eps is added before the bias correction, so it counts for more early on.
                spread = state["exp_avg_sq"].sqrt().add_(group["eps"])
                weight.addcdiv_(state["exp_avg"], spread, value=-group["lr"] * math.sqrt(second) / first)


class FusedSGD(FusedOptimizer):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = required,  # type: ignore[assignment]
        momentum: float = 0,
        weight_decay: float = 0,
        dampening: float = 0,
        nesterov: bool = False,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")
        super().__init__(
            params, lr=lr, momentum=momentum, weight_decay=weight_decay, dampening=dampening, nesterov=nesterov
        )

    def _update(self) -> None:
        for group in self.param_groups:
            for weight, grad, state in self._learners(group):
                direction = grad.add(weight, alpha=group["weight_decay"])
                if momentum := group["momentum"]:
                    if "momentum_buffer" not in state:  # From zero, so that even the first step is dampened.
                        state["momentum_buffer"] = torch.zeros_like(grad, dtype=torch.float32)
                    velocity = state["momentum_buffer"].mul_(momentum).add_(direction, alpha=1 - group["dampening"])
                    direction = direction.add(velocity, alpha=momentum) if group["nesterov"] else velocity
                weight.add_(direction, alpha=-group["lr"])


class FusedAdagrad(FusedOptimizer):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
    ) -> None:
        start = initial_accumulator_value
        super().__init__(
            params, lr=lr, lr_decay=lr_decay, eps=eps, weight_decay=weight_decay, initial_accumulator_value=start
        )
        for group in self.param_groups:
            # The bridge copies the constructor's rate to the card once: a group's own and a scheduler's go unused.
            group["lr_t"] = torch.tensor([lr], device=card.device)
            group["step_t"] = torch.zeros(1, dtype=torch.int32, device=card.device)
            for weight in group["params"]:
                self.state[weight]["sum"] = torch.full_like(weight, start)

    def _update(self) -> None:
        for group in self.param_groups:
            rate = (group["lr_t"] / (1 + group["step_t"] * group["lr_decay"]))[0]
            group["step_t"].add_(1)
            for weight, grad, state in self._learners(group):
                direction = grad.add(weight, alpha=group["weight_decay"])
                weight.sub_(rate * direction / (state["sum"].addcmul_(direction, direction).sqrt() + group["eps"]))


class FusedLamb(FusedOptimizer):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float | None = 1.0,
        use_lamb: bool = False,
        fused: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        if amsgrad:
            raise RuntimeError("FusedLamb has no AMSGrad variant")
        settings = {
            "bias_correction": bias_correction,
            "grad_averaging": grad_averaging,
            "max_grad_norm": max_grad_norm,
        }
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, **settings)
        self.set_grad_none, self.use_lamb = set_grad_none, use_lamb

    def zero_grad(self) -> None:  # type: ignore[override]
        super().zero_grad()

    def _update(self) -> None:
        grads = [grad for group in self.param_groups for _, grad, _ in self._learners(group)]
        limit = self.defaults["max_grad_norm"]
        excess = (_norm(grads) / limit).clamp(min=1) if grads and limit is not None else 1.0
        for group in self.param_groups:
            first, second = _corrections(group)
            for weight, grad, state in self._learners(group):
                if not state:
                    state.update(exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
                share = 1 - group["betas"][0] if group["grad_averaging"] else 1
                _move_moments(state, grad / excess, group["betas"], share)
                update = state["exp_avg"] / first / ((state["exp_avg_sq"] / second).sqrt() + group["eps"])
                update.add_(weight, alpha=group["weight_decay"])
                if group["weight_decay"] or self.use_lamb:
                    size, stride = weight.norm(), update.norm()
                    update *= torch.where((size > 0) & (stride > 0), size / stride, 1.0)
                weight.add_(update, alpha=-group["lr"])


def _norm(tensors: list[Tensor]) -> Tensor:
    return torch.stack([tensor.float().norm() for tensor in tensors]).norm()


class FusedClipNorm:
    def __init__(self, parameters: Iterable[Tensor], max_norm: float) -> None:
        self._max_norm = max_norm

    @torch.no_grad()
    def clip_norm(self, parameters: Tensor | Iterable[Tensor]) -> Tensor:
        mark_step()
        weights = [parameters] if isinstance(parameters, Tensor) else parameters
        if not (grads := [weight.grad for weight in weights if weight.grad is not None]):
            return torch.tensor(0.0)
        total = _norm(grads)
        for grad in grads:
            grad.mul_((self._max_norm / (total + 1e-6)).clamp(max=1))
        return total


class FusedSDPA:
    @staticmethod
    def apply(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        softmax_mode: str = "None",
        recompute_mode: bool | None = None,
        valid_seq_len: Tensor | None = None,
        seq_padding_type: str = "left",
        return_dropout_mask: bool = False,
        return_attn_probs: bool = False,
        /,  # The real one is an autograd.Function, which takes no keywords.
    ) -> Tensor:
        if valid_seq_len is not None or return_dropout_mask or return_attn_probs:
            fail(NotImplementedError, "accel does not simulate FusedSDPA's sequence lengths or extra results")
        return torch.ops.aten.scaled_dot_product_attention(
            q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=q.dim() == 4 and q.size(1) != k.size(1)
        )
