"""Loss scaling for float16."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from accel.strategies.base import Strategy, parameters_of


class LossScaler:
    """torch's GradScaler, asked whether to step instead of being left to do it."""

    def __init__(self, scaler: torch.amp.GradScaler, strategy: Strategy) -> None:
        self._scaler, self._strategy = scaler, strategy
        self._unscaled: dict[int, _StandIn] = {}
        self._used: list[_StandIn] = []  # torch's scaler knows them by id, so they must live until it is updated.

    def scale(self, loss: Tensor) -> Tensor:
        return self._scaler.scale(loss)

    def unscale(self, optimizer: Optimizer) -> None:
        if id(optimizer) not in self._unscaled:
            self._unscaled[id(optimizer)] = stand_in = _StandIn(self._strategy.groups_to_unscale(optimizer))
            self._used.append(stand_in)
            self._scaler.unscale_(stand_in)  # type: ignore[arg-type]

    def allows_step(self, optimizer: Optimizer) -> bool:
        """Whether the unscaled gradients are finite. This waits for the device."""
        stand_in = self._unscaled.pop(id(optimizer))
        if not any(parameter.grad is not None for parameter in parameters_of(optimizer)):
            self._used.remove(stand_in)
            return False
        self._scaler.step(stand_in)  # type: ignore[arg-type]
        return stand_in.stepped

    def update(self) -> None:
        """Adjust the scale. Call it once all optimizers have used the gradients that have the present one."""
        if self._used:
            self._scaler.update()
            self._used.clear()
            self._unscaled.clear()

    def state_dict(self) -> dict[str, Any]:
        return self._scaler.state_dict()

    def verdicts(self) -> list[bool]:
        """For each step since the last update, whether its gradients were finite."""
        return [stand_in.stepped for stand_in in self._used if stand_in not in self._unscaled.values()]

    def repeat_verdicts(self, verdicts: list[bool], device: torch.device) -> None:
        """Show torch's scaler such gradients again, since its saved state leaves them out."""
        for is_finite in verdicts:
            weight = torch.zeros(1, device=device)
            weight.grad = self.scale(torch.full_like(weight, 0.0 if is_finite else torch.inf))
            self.unscale(optimizer := torch.optim.SGD([weight]))
            self.allows_step(optimizer)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.update()  # Steps from before the load must not count towards the loaded scale.
        self._scaler.load_state_dict(state)


class _StandIn:
    """Takes the optimizer's place before torch's scaler, and notes whether that would have stepped it."""

    def __init__(self, param_groups: list[dict[str, Any]]) -> None:
        self.param_groups = param_groups
        self.stepped = False

    def step(self) -> None:
        self.stepped = True
