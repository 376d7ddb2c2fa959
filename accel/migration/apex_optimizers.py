"""apex's optimizers in plain torch, with apex's arguments, defaults and state, so that its checkpoints load.

Like apex's kernels they compute in float32 whatever the dtype of the weights, and count steps by group. They update
their state in place, so that a captured graph carries it from one replay to the next.
"""

import warnings
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from accel.migration.state import Migration

__all__ = ["FusedAdagrad", "FusedAdam", "FusedLAMB", "FusedSGD"]

_Group = dict[str, Any]


class _VendorFirst(type):
    """Calling the class gives the accelerator's own optimizer, where it has one that does the same."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        plain = super().__call__(*args, **kwargs)
        m = Migration.active
        if m is None:
            return plain
        placed = all(m.is_target(p.device) for group in plain.param_groups for p in group["params"])
        vendor = plain._vendor(m) if placed and cls.__module__ == __name__ else None  # A subclass keeps its methods.
        m.note(plain._call(), f"uses {type(vendor).__name__}" if vendor else "apex's update in plain torch")
        return vendor or plain


class _Fused(Optimizer, metaclass=_VendorFirst):
    def __getstate__(self) -> dict[str, Any]:
        options = ("adam_w_mode", "adagrad_w_mode", "master_weights", "capturable", "use_nvlamb", "wd_after_momentum")
        return super().__getstate__() | {name: vars(self)[name] for name in options if name in vars(self)}

    def zero_grad(self, set_to_none: bool = True) -> None:
        # With set_grad_none=False apex calls torch's zero_grad, which has also set None since torch 2.
        if Migration.active:
            Migration.active.note(f"{self._call()}.zero_grad")
        super().zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            work = [(group, [p for p in group["params"] if p.grad is not None]) for group in self.param_groups]
            gradients = [p.grad for _, parameters in work for p in parameters]
            if any(gradient.is_sparse for gradient in gradients):
                raise RuntimeError(f"{type(self).__name__} does not support sparse gradients.")
            self._begin_step(gradients)
            for group, parameters in work:
                for p in parameters:
                    state = dict(self.state[p])
                    weight = state.get("master", p).to(torch.promote_types(p.dtype, torch.float32))
                    weight = weight - group["lr"] * self._direction(group, state, weight, p.grad.to(weight.dtype))
                    if getattr(self, "master_weights", False):
                        state["master"] = weight
                    p.copy_(weight)
                    for name, value in state.items():
                        if (kept := self.state[p].setdefault(name, value)) is not value:
                            kept.copy_(value)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # torch has just rounded the state to each weight's dtype.
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for p, key in zip(group["params"], saved["params"], strict=True):
                for name, value in state_dict["state"].get(key, {}).items():
                    if isinstance(value, Tensor):
                        self.state[p][name] = value.to(p.device, torch.promote_types(p.dtype, torch.float32))

    def _call(self) -> str:
        return next(f"apex.optimizers.{kind.__name__}" for kind in type(self).__mro__ if kind.__module__ == __name__)

    def _begin_step(self, gradients: list[Tensor]) -> None:
        pass

    def _direction(self, group: _Group, state: dict[str, Tensor], weight: Tensor, gradient: Tensor) -> Tensor:
        """What is taken from the weight, before the learning rate."""
        raise NotImplementedError

    def _vendor(self, m: Migration) -> Optimizer | None:
        return None

    def _stock(self, m: Migration, kind: type[Optimizer], *names: str) -> Optimizer | None:
        """What the accelerator makes of torch's optimizer with the same settings, as it would in a Plan."""
        groups = [{k: v for k, v in group.items() if k != "bias_correction"} for group in self.param_groups]
        return m.accelerator.substitute_optimizer(kind(groups, **{name: self.defaults[name] for name in names}))


def _adam_direction(
    group: _Group, state: dict[str, Tensor], weight: Tensor, gradient: Tensor, decoupled: bool, averaging: bool = True
) -> Tensor:
    (beta1, beta2), decay = group["betas"], group["weight_decay"] * weight
    if not decoupled:
        gradient = gradient + decay
    mean = state["exp_avg"] = beta1 * state.get("exp_avg", 0) + (1 - beta1 if averaging else 1) * gradient
    square = state["exp_avg_sq"] = beta2 * state.get("exp_avg_sq", 0) + (1 - beta2) * gradient * gradient
    if group["bias_correction"]:
        mean, square = mean / (1 - beta1 ** group["step"]), square / (1 - beta2 ** group["step"])
    direction = mean / (square.sqrt() + group["eps"])
    return direction + decay if decoupled else direction


def _count_step(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        group["step"] = int(group.get("step", 0)) + 1


class FusedAdam(_Fused):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
    ) -> None:
        if amsgrad:
            raise RuntimeError("FusedAdam has no amsgrad, in apex or here. Use torch.optim.Adam.")
        settings = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        super().__init__(params, {**settings, "weight_decay": weight_decay})
        self.adam_w_mode, self.master_weights, self.capturable = adam_w_mode, master_weights, capturable
        if capturable:
            self._keep_on_device("lr")

    def _keep_on_device(self, name: str) -> None:
        """A graph would hold a number as it was during the capture."""
        for group in (group for group in self.param_groups if group["params"]):
            group[name] = torch.as_tensor(group.get(name, 0), dtype=torch.float32, device=group["params"][0].device)

    def _begin_step(self, gradients: list[Tensor]) -> None:
        if not getattr(self, "capturable", False):  # Older pickles lack it.
            return _count_step(self)
        self._keep_on_device("step")
        for group in (group for group in self.param_groups if group["params"]):
            group["step"] += 1

    def _direction(self, group: _Group, state: dict[str, Tensor], weight: Tensor, gradient: Tensor) -> Tensor:
        return _adam_direction(group, state, weight, gradient, self.adam_w_mode)

    def _vendor(self, m: Migration) -> Optimizer | None:
        if self.master_weights or self.capturable or not all(group["bias_correction"] for group in self.param_groups):
            return None
        kind = torch.optim.AdamW if self.adam_w_mode else torch.optim.Adam
        return self._stock(m, kind, "lr", "betas", "eps", "weight_decay")


class FusedLAMB(_Fused):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float = 1.0,
        use_nvlamb: bool = False,
    ) -> None:
        if amsgrad:
            raise RuntimeError("FusedLAMB has no amsgrad, in apex or here.")
        settings = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        more = {"weight_decay": weight_decay, "grad_averaging": grad_averaging, "max_grad_norm": max_grad_norm}
        super().__init__(params, settings | more)
        self.adam_w_mode, self.use_nvlamb = adam_w_mode, use_nvlamb

    def _begin_step(self, gradients: list[Tensor]) -> None:
        _count_step(self)
        if gradients:
            norm = torch.stack([gradient.float().norm() for gradient in gradients]).norm()
            self._clip = (norm / self.defaults["max_grad_norm"]).clamp(min=1)

    def _direction(self, group: _Group, state: dict[str, Tensor], weight: Tensor, gradient: Tensor) -> Tensor:
        gradient = gradient / self._clip
        direction = _adam_direction(group, state, weight, gradient, self.adam_w_mode, group["grad_averaging"])
        if not (self.use_nvlamb or group["weight_decay"]):
            return direction
        size, length = weight.norm(), direction.norm()
        return direction * torch.where((size > 0) & (length > 0), size / length, 1)

    def _vendor(self, m: Migration) -> Optimizer | None:
        # torch has no LAMB to offer the accelerator. Habana's takes adam_w_mode=False, and never reads it.
        if not (m.target.is_hpu and self.adam_w_mode):
            return None
        kind = import_module("habana_frameworks.torch.hpex.optimizers").FusedLamb
        return kind(self.param_groups, **self.defaults, use_lamb=self.use_nvlamb)


class FusedSGD(_Fused):
    def __init__(
        self,
        params: Any,
        lr: float | None = None,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool = False,
    ) -> None:
        if min(lr or 0, momentum, weight_decay) < 0:
            raise ValueError("lr, momentum and weight_decay cannot be negative.")
        if nesterov and (not momentum or dampening):
            raise ValueError("nesterov needs a momentum and no dampening.")
        if not materialize_master_grads:
            warnings.warn("FusedSGD drops materialize_master_grads=False: there are no master weights.", stacklevel=3)
        settings = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, {**settings, "nesterov": nesterov})
        if any(group["lr"] is None for group in self.param_groups):
            raise ValueError("FusedSGD needs an lr.")
        self.wd_after_momentum = wd_after_momentum

    def _direction(self, group: _Group, state: dict[str, Tensor], weight: Tensor, gradient: Tensor) -> Tensor:
        decay, momentum = group["weight_decay"] * weight, group["momentum"]
        direction = gradient.clone() if self.wd_after_momentum else gradient + decay
        if momentum:
            last = state.get("momentum_buffer")
            velocity = direction if last is None else momentum * last + (1 - group["dampening"]) * direction
            state["momentum_buffer"] = velocity
            direction = direction + momentum * velocity if group["nesterov"] else velocity
        return direction + decay if self.wd_after_momentum else direction

    def _vendor(self, m: Migration) -> Optimizer | None:
        if self.wd_after_momentum or self.defaults["lr"] is None:
            return None
        return self._stock(m, torch.optim.SGD, "lr", "momentum", "dampening", "weight_decay", "nesterov")


class FusedAdagrad(_Fused):
    """Never Habana's, which keeps its first learning rate whatever a scheduler sets."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
        adagrad_w_mode: bool = False,
    ) -> None:
        super().__init__(params, {"lr": lr, "eps": eps, "weight_decay": weight_decay})
        self.adagrad_w_mode = adagrad_w_mode

    def _direction(self, group: _Group, state: dict[str, Tensor], weight: Tensor, gradient: Tensor) -> Tensor:
        decay = group["weight_decay"] * weight
        if not self.adagrad_w_mode:
            gradient = gradient + decay
        total = state["sum"] = state.get("sum", 0) + gradient * gradient
        direction = gradient / (total.sqrt() + group["eps"])
        return direction + decay if self.adagrad_w_mode else direction
