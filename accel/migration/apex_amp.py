"""`apex.amp` on torch's autocast, with apex's dynamic loss scaling where the target computes in float16."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.optim import Optimizer

from accel.migration.state import current

__all__ = ["initialize", "load_state_dict", "master_params", "scale_loss", "state_dict"]

_GROWTH_INTERVAL = 2000


@dataclass
class _Scale:
    value: float
    dynamic: bool
    lowest: float
    highest: float
    unskipped: int = 0

    def update(self, overflowed: bool) -> None:
        self.unskipped = 0 if overflowed else self.unskipped + 1
        if overflowed:
            self.value = max(self.lowest, self.value / 2)
        elif self.unskipped == _GROWTH_INTERVAL:
            self.value, self.unskipped = min(self.highest, self.value * 2), 0


class _Autocast:
    """Takes the place of a model's `forward`. A class, so that copies and pickles of the model get their own."""

    def __init__(self, model: nn.Module, device_type: str, dtype: torch.dtype, outputs: torch.dtype) -> None:
        self.__wrapped__ = model.forward
        self._device_type, self._dtype, self._outputs = device_type, dtype, outputs

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(self._device_type, self._dtype):
            result = self.__wrapped__(*args, **kwargs)
        # The loss is computed outside autocast, so it needs float32 as apex would have given it.
        return apply_to_collection(result, Tensor, lambda t: t.to(self._outputs) if t.is_floating_point() else t)


def initialize(
    models: Any,
    optimizers: Any = None,
    enabled: bool = True,
    opt_level: str = "O1",
    cast_model_type: torch.dtype | None = None,
    patch_torch_functions: bool | None = None,
    keep_batchnorm_fp32: bool | str | None = None,
    master_weights: bool | None = None,
    loss_scale: float | str | None = None,
    cast_model_outputs: torch.dtype | None = None,
    num_losses: int = 1,
    verbosity: int = 1,
    min_loss_scale: float | None = None,
    max_loss_scale: float = 2.0**24,
) -> Any:
    if opt_level not in ("O0", "O1", "O2", "O3"):
        raise RuntimeError(f"opt_level is {opt_level!r}, and must be O0, O1, O2 or O3, with the letter O.")
    m = current()
    m.note("apex.amp.initialize")
    mixed = enabled and opt_level != "O0"
    dtype = m.substitute(torch.float16) or torch.float16
    if loss_scale is None:
        loss_scale = "dynamic" if opt_level in ("O1", "O2") else 1.0
    dropped = {
        f"opt_level={opt_level}'s 16-bit weights": opt_level in ("O2", "O3"),
        "cast_model_type": cast_model_type is not None,
        "patch_torch_functions=False": patch_torch_functions is False,
        "keep_batchnorm_fp32=False": keep_batchnorm_fp32 in (False, "False"),
        "master_weights=False": master_weights is False,
        f"loss_scale ({m.target.scaling_obstacle})": m.target.scaling_obstacle and loss_scale not in ("dynamic", 1),
    }
    if mixed and (names := ", ".join(name for name, is_dropped in dropped.items() if is_dropped)):
        warnings.warn(f"apex.amp.initialize runs on autocast, and drops {names}.", stacklevel=2)

    if not mixed or m.target.scaling_obstacle:
        loss_scale = 1.0
    dynamic = loss_scale == "dynamic"
    start = min(2.0**16, max_loss_scale) if dynamic else float(loss_scale)
    m.memory["loss scales"] = [_Scale(start, dynamic, min_loss_scale or 0, max_loss_scale) for _ in range(num_losses)]
    if mixed:
        outputs = m.substitute(cast_model_outputs) or cast_model_outputs or torch.float32
        for model in _listed(models):
            model.forward = _Autocast(model, m.target.type, dtype, outputs)
    return models if optimizers is None else (models, optimizers)


@contextmanager
def scale_loss(
    loss: Tensor,
    optimizers: Any,
    loss_id: int = 0,
    model: Any = None,
    delay_unscale: bool = False,
    delay_overflow_check: bool = False,
) -> Iterator[Tensor]:
    """Unscales after every backward. The two `delay` options only save time, and the gradients are the same."""
    current().note("apex.amp.scale_loss")
    scale = _scales()[loss_id]
    if not scale.dynamic and scale.value == 1:
        yield loss.float()
        return
    optimizers = _listed(optimizers)
    for gradient in _gradients(optimizers):  # What has accumulated is unscaled again below, with the rest.
        gradient.mul_(scale.value)
    yield loss.float() * scale.value
    gradients = _gradients(optimizers)
    for gradient in gradients:
        gradient.div_(scale.value)
    if scale.dynamic and gradients and not any(isinstance(optimizer.step, _SkipOnce) for optimizer in optimizers):
        values = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
        overflowed = not torch.stack([value.isfinite().all().to(loss.device) for value in values]).all()
        scale.update(overflowed)
        if overflowed:
            for optimizer in optimizers:
                optimizer.step = _SkipOnce(optimizer)


class _SkipOnce:
    _wrapped_by_lr_sched = True  # Else a scheduler warns that `step` has been replaced.

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self._own_step = optimizer, vars(optimizer).get("step")

    def __call__(self, closure: Any = None) -> None:
        members = vars(self._optimizer)
        del members["step"]
        members["_opt_called"] = True
        if self._own_step:
            members["step"] = self._own_step


def master_params(optimizer: Optimizer) -> Iterator[Tensor]:
    current().note("apex.amp.master_params")
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def state_dict(destination: dict[str, Any] | None = None) -> dict[str, Any]:
    current().note("apex.amp.state_dict")
    state = {} if destination is None else destination
    for index, scale in enumerate(_scales()):
        state[f"loss_scaler{index}"] = {"loss_scale": scale.value, "unskipped": scale.unskipped}
    return state


def load_state_dict(state_dict: dict[str, Any]) -> None:
    current().note("apex.amp.load_state_dict")
    for index, scale in enumerate(_scales()):
        if scale.dynamic and (saved := state_dict.get(f"loss_scaler{index}")):
            scale.value, scale.unskipped = saved["loss_scale"], saved["unskipped"]


def _scales() -> list[_Scale]:
    if "loss scales" not in current().memory:
        raise RuntimeError("Call apex.amp.initialize first.")
    return current().memory["loss scales"]


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [value]


def _gradients(optimizers: list[Optimizer]) -> list[Tensor]:
    parameters = {p: None for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
    return [parameter.grad for parameter in parameters if parameter.grad is not None]
