"""`compile="step"`: the forward pass, the backward pass, clipping and the update as one program.

Where something must come between the gradients and the update, such as further batches or a hook, the program ends at
the gradients. They then enter the ordinary step through autograd, so weights and hooks work as without it.
"""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from accel import internals
from accel.engine.plan import forward_only
from accel.engine.programs import NOT_COMPILED, CannotCompile, Program, StaleArguments
from accel.engine.updates import Updates, update
from accel.notices import Change
from accel.strategies.base import parameters_of
from accel.trainer.calls import fitted, overrides
from accel.trainer.module import Module
from accel.trainer.steps import Step, prepare_step, timed

if TYPE_CHECKING:
    from accel.trainer.run_state import RunState

_BEFORE_BACKWARD = ("on_before_zero_grad", "optimizer_zero_grad", "on_before_backward", "backward", "optimizer_step")
_BEFORE_UPDATE = ("on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping", "clip_gradients")


class CompiledStep:
    def __init__(self, run: "RunState", forward: Step) -> None:
        """`forward` is the training step with its forward pass compiled."""
        self._run, self._engine, self._fallback = run, run.engine, forward
        engine, device = run.engine, run.strategy.root_device
        self._step_program, self._update_program = (
            timed(run, action, Program(function, engine.accelerator, device, engine.announce, self._sources))
            for action, function in (("compiled step", _step), ("optimizer", _update))
        )
        self._method = fitted(run.module.training_step, 2)
        # Autocast belongs inside the program, around the forward pass only. Dynamo cannot trace a default dtype.
        mixed = engine.plan.precision.endswith("-mixed")
        self._autocast = engine.precision.forward_context if mixed else None
        self._default_dtype = engine.precision.init_context if engine.precision.changes_forward and not mixed else None
        self._updates: Updates | None = None
        self._parameters: list[Tensor] = []
        self._computed: list[Any] = []
        """What `whole_step` left for `training_step` to return."""
        self._may_update = False
        self._update_obstacle = self._overridden(_BEFORE_UPDATE, "comes before the update")
        self._joins = engine.may_join_step
        if not self._joins:
            self._fall_back(None)
        elif run.detect_anomaly:
            self._fall_back(CannotCompile("detect_anomaly checks each operation of the backward pass", hopeless=True))
        elif reason := self._overridden(_BEFORE_BACKWARD, "takes part in the backward pass"):
            self._fall_back(CannotCompile(reason))

    def _overridden(self, names: tuple[str, ...], what: str) -> str | None:
        run = self._run
        found = (name for name in names if run.hooks.of_callbacks(name) or overrides(run.module, name, Module))
        return next((f"{name} {what}" for name in found), None)

    def _sources(self) -> list[Any]:
        assert self._updates is not None
        return [self._run.trainer, *self._updates.sources()]

    def _leave_out_update(self, reason: str) -> None:
        self._may_update = False
        self._engine.announce(Change("compile", "step", "forward and backward, without the update", reason))

    def _fall_back(self, error: CannotCompile | None) -> None:
        """For the rest of this `fit`. Without an error, the Plan has the reason already."""
        self._joins = self._may_update = False
        if not (error and error.hopeless) and self._run.hooks.mention({"create_graph"}, "training_step"):
            reason = "a forward pass that is compiled by itself has no second derivatives"
            error = CannotCompile(f"{error}, and {reason}" if error else reason, hopeless=True)
        if error and error.hopeless:
            self._fallback = prepare_step(self._run, "training_step", lambda method: fitted(method, 2), compiles=False)
            self._engine.announce(Change("compile", "step", "nothing", str(error)))
        elif error:
            self._engine.announce(forward_only(str(error)))

    def begin(self, optimizer: Optimizer | None, is_whole_window: bool) -> bool:
        """Called for each batch. Returns whether to try `whole_step`."""
        if self._joins and optimizer is None:
            self._fall_back(CannotCompile("there is no optimizer"))
        if not self._joins or optimizer is None:
            return False
        if self._updates is None or self._updates.optimizer is not optimizer:
            self._updates = Updates(optimizer, self._run.strategy.root_device)
        self._parameters = parameters = parameters_of(optimizer)
        obstacle = self._update_obstacle or self._updates.obstacle(parameters)
        hooks = internals.gradient_hooks(parameters) if is_whole_window and not obstacle else ()
        if hooks and any(getattr(hook, "__self__", None) is not self._engine.step.local for hook in hooks):
            obstacle = "a parameter has a hook on its gradient"
        self._may_update = True
        if obstacle:
            self._leave_out_update(obstacle)
        return is_whole_window and not obstacle

    def whole_step(self, batch: Any, batch_idx: int) -> dict[str, Any] | None:
        """The step's outputs, or None if the weights have not been updated."""
        if (result := self._call(batch, batch_idx, self._update_arguments())) is None:
            return None
        returned, gradients, updated = result
        if not updated:
            self._computed.append(self._with_gradients(returned, gradients))
            return None
        self._finish_update(gradients)
        return returned if type(returned) is dict else {"loss": returned}

    def training_step(self, batch: Any, batch_idx: int) -> Any:
        """What the user's step returns. A backward pass from its loss hands out the gradients."""
        if self._computed:
            return self._computed.pop()
        if not self._joins or (result := self._call(batch, batch_idx, None)) is None:
            return self._fallback(batch, batch_idx)
        return self._with_gradients(*result[:2])

    def update(self) -> bool:
        """Clip and step on the gradients that are there. False if the optimizer itself has to."""
        if not self._may_update:
            return False
        gradients = [parameter.grad for parameter in self._parameters]
        try:
            gradients = self._update_program(self._parameters, self._update_arguments(), (), gradients)
        except CannotCompile as error:
            self._update_obstacle = str(error)
            self._leave_out_update(str(error))
            return False
        self._finish_update(gradients)
        return True

    def _call(self, batch: Any, batch_idx: int, arguments: Any) -> Any:
        everything = self._parameters, arguments, batch, batch_idx, self._method, self._autocast
        try:
            if self._default_dtype is None:
                result = self._step_program(*everything)
            else:
                with self._default_dtype():
                    result = self._step_program(*everything)
        except StaleArguments as error:
            self._update_obstacle = str(error)
            return self._leave_out_update(str(error))
        except CannotCompile as error:
            return self._fall_back(error)
        self._run.metrics.log_traced()
        return result

    def _update_arguments(self) -> tuple[Any, ...]:
        assert self._updates is not None
        trainer = self._run.trainer
        limit = trainer.gradient_clip_val or 0.0
        return self._updates.arguments((trainer.gradient_clip_algorithm or "norm").lower() if limit else None, limit)

    def _finish_update(self, gradients: list[Any]) -> None:
        assert self._updates is not None
        self._updates.finish(self._parameters, gradients)
        self._engine.accelerator.mark_step()

    def _with_gradients(self, returned: Any, gradients: list[Any] | None) -> Any:
        if gradients is None:
            return returned
        used = [index for index, gradient in enumerate(gradients) if gradient is not None]
        loss = returned["loss"] if type(returned) is dict else returned
        loss = _KnownGradients.apply(loss, [gradients[i] for i in used], *(self._parameters[i] for i in used))
        return {**returned, "loss": loss} if type(returned) is dict else loss


class _KnownGradients(torch.autograd.Function):
    """A loss whose gradients have been computed already."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *parameters: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Any, ...]:
        factor = factor.reshape(())
        return None, None, *(gradient * factor for gradient in ctx.saved_tensors)


# Dynamo traces the two functions below, and guards every Python value that they and the user's step read.


def _step(parameters: list[Tensor], arguments: Any, batch: Any, batch_idx: int, method: Step, autocast: Any) -> Any:
    """Returns what the user's step did, the gradients, and whether the weights were updated."""
    if not torch.compiler.is_dynamo_compiling():
        return NOT_COMPILED
    with autocast() if autocast is not None else nullcontext():
        returned = method(batch, batch_idx)
    has_outputs = isinstance(returned, Mapping)
    loss = returned.get("loss") if has_outputs else returned
    if not isinstance(loss, Tensor):
        return returned, None, False
    found = list(torch.autograd.grad(loss, [each for each in parameters if each.requires_grad], allow_unused=True))
    gradients = [_own(found.pop(0), parameter) if parameter.requires_grad else None for parameter in parameters]
    # A weight may be zero, which calls off the update, or invalid. The ordinary step judges it.
    updates = arguments is not None and not (has_outputs and returned.get("weight") is not None)
    if updates:
        gradients = update(parameters, gradients, *arguments)
    return _detached(dict(returned) if has_outputs else returned), gradients, updates


def _update(parameters: list[Tensor], arguments: Any, batch: Any, gradients: list[Any]) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        return NOT_COMPILED
    return update(parameters, gradients, *arguments)


def _own(gradient: Tensor | None, parameter: Tensor) -> Tensor | None:
    """As `backward` leaves it: laid out like the parameter, and not shared. Inductor drops needless copies."""
    return None if gradient is None else torch.empty_like(parameter).copy_(gradient.detach())


def _detached(value: Any) -> Any:
    if type(value) is dict:
        return {key: _detached(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)([_detached(each) for each in value])
    return value.detach() if isinstance(value, Tensor) else value
