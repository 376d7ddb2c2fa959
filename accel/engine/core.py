"""The part of the Engine on which the Trainer's loops run too: the Plan, carried out on this rank's device."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from accel.accelerators import Accelerator
from accel.checkpoint.loading import with_shards
from accel.checkpoint.weights import gathered
from accel.data.batches import map_tensors
from accel.engine import fusion
from accel.engine.generators import Generators
from accel.engine.plan import forward_only, make_plan
from accel.engine.precision import Precision, parse_precision
from accel.engine.programs import compile_forward
from accel.engine.scaler import LossScaler
from accel.engine.step import Step
from accel.notices import Change, notice
from accel.strategies import Strategy
from accel.strategies.replacements import follow_replacements


class EngineCore:
    precision: Precision
    step: Step

    def __init__(
        self,
        accelerator: str | Accelerator,
        devices: Any,
        strategy: str | Strategy,
        precision: str | int | None,
        num_nodes: int | str,
        compile: bool | Literal["step"],
        fused_optimizers: bool,
        sync_batchnorm: bool,
    ) -> None:
        self.plan, self.strategy = make_plan(accelerator, devices, strategy, precision, num_nodes, compile)
        self.accelerator = self.strategy.accelerator
        self.generators = Generators(self.strategy)
        self._may_use_tf32 = parse_precision(precision) == "auto"
        self._fused_optimizers, self._sync_batchnorm = fused_optimizers, sync_batchnorm
        self._announced = False
        self.compiles_step = compile == "step" and self.plan.compile_backend is not None
        self.may_join_step = self.compiles_step and not any(
            change == forward_only(change.reason) for change in self.plan.changes
        )
        """Whether the hardware and the precision allow one program for the whole step."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "step"}  # Each `fit` makes its own.

    def start(self) -> None:
        """Start the other ranks if nobody has, and set up this rank's device."""
        self.strategy.setup_environment()
        device = self.strategy.root_device
        if self._may_use_tf32 and self.accelerator.enable_tf32(device):
            self.announce(Change("matmul", "float32", "TF32", "precision='auto', and this card has it"))
        self.precision = Precision(self.plan.precision, self.accelerator, device, self.announce)

    def show_plan(self) -> None:
        """Once, after `start`. Later changes print as further lines of it, so other notices should come first."""
        if not self._announced:
            self._announced = True
            self.generators.say_if_unsaved()
            notice(str(self.plan))

    def start_training(self) -> Step:
        device = self.strategy.root_device
        scaler = LossScaler(self.accelerator.grad_scaler(device), self.strategy) if self.plan.loss_scaling else None
        self.step = Step(self.strategy, scaler)
        return self.step

    def announce(self, change: Change) -> None:
        """Add to the Plan a change that depends on the model."""
        if change not in self.plan.changes:
            self.plan = replace(self.plan, changes=(*self.plan.changes, change))
            if self._announced:
                notice(f"  {change}")

    def leave_step_apart(self, reason: str) -> None:
        """Before the start: `compile="step"` will compile the forward pass only."""
        self.may_join_step = False
        self.plan = replace(self.plan, changes=(*self.plan.changes, forward_only(reason)))

    @property
    def compiler(self) -> Callable[[Any], Any] | None:
        backend = self.plan.compile_backend
        if self.compiles_step:
            return partial(compile_forward, backend=backend, announce=self.announce)
        return partial(torch.compile, backend=backend) if backend else None

    def synchronize_batchnorm(self, module: nn.Module) -> list[nn.Module]:
        """The layers that now take their statistics over all ranks, each through a `forward` attribute."""
        if not self._sync_batchnorm or self.strategy.world_size == 1:
            return []
        from accel.strategies.batchnorm import synchronize_batchnorm

        return synchronize_batchnorm(module, self.strategy)

    def fuse(self, optimizer: Optimizer, schedulers: list[Any]) -> Optimizer:
        """The optimizer to step in place of this one, on the parameters that the module has now."""
        follow_replacements(optimizer)
        if not self._fused_optimizers:
            return optimizer
        optimizer, change = fusion.fuse(optimizer, schedulers, self.accelerator, self.strategy.root_device)
        if change:
            self.announce(change)
        return optimizer

    def ready_to_write(self, state: Any) -> Any:
        """Sharded tensors as the strategy saves them: as they are, or whole on rank 0. All ranks call this together."""
        strategy = self.strategy
        whole = strategy.sharded and strategy.state_dict_type != "sharded"
        return gathered(state, keep=strategy.is_global_zero) if whole else state

    def with_shards(self, checkpoint: dict[str, Any], path: Any, live: Mapping[str, Any]) -> dict[str, Any]:
        """Read this rank's shards, if the checkpoint has any. Only the rank that reads a damaged one would know."""
        return self.strategy.communicator.together("reading the shards", partial(with_shards, checkpoint, path, live))


def over_tensors(data: Any, device: torch.device, collective: Callable[[Tensor], Tensor]) -> Any:
    """Apply a collective to each tensor, number and array in `data`."""
    from lightning_utilities.core.apply_func import apply_to_collection

    tensors = apply_to_collection(data, (int, float, np.ndarray, np.generic), torch.as_tensor, device=device)
    return map_tensors(tensors, collective)
