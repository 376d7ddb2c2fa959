"""`check`: one step of a model on the CPU, under a Watcher."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from accel.accelerators import CPUAccelerator, HPUAccelerator
from accel.engine.plan import choose_precision
from accel.engine.precision import Precision, parse_precision
from accel.errors import MisconfigurationException
from accel.notices import Change
from accel.operators.borrow import borrowed
from accel.operators.inputs import cpu_copy, forward_inputs
from accel.operators.report import Report
from accel.operators.watch import Watcher
from accel.trainer.calls import fitted, overrides
from accel.trainer.module import Module
from accel.trainer.optimizer_config import parse_optimizers
from accel.trainer.trainer import Trainer


def check(
    model: nn.Module,
    example_inputs: Any,
    target: str = "hpu",
    *,
    precision: str | int | None = None,
    quantize: str | None = None,
) -> Report:
    """Run `model` once on the CPU, and judge each operator that it calls by the table of `target`.

    For "hpu", an accel Module runs its `training_step` on `example_inputs`, a batch, at the precision that a Trainer
    would use on a Gaudi card when asked for `precision`. Any other module runs `forward`. For "vgf", every model runs
    `forward` in evaluation mode, and is judged in its own dtypes or in those of `quantize`: "8x8", "16x8" or "8x4".

    The model's weights, buffers, gradients and modes, the inputs and the random generators are left as they were.

    A `forward` takes a tensor, a tuple of arguments or a dict of keywords. That of an accel Module also takes a batch:
    of a tuple it gets the leading parts, without the last unless it requires it, and of a dict the keys that it names.
    The check holds one copy of the weights in CPU memory.
    """
    watcher = Watcher(target, "cpu", quantize, model)
    changes: list[Change] = []
    name = parse_precision(precision)
    if target == "hpu":
        name = choose_precision(name, HPUAccelerator(), torch.device("cpu"), changes)
    elif name != "32-true":
        raise MisconfigurationException("VGF takes the model in its own dtypes: cast the model, or pass `quantize`.")
    trains = target == "hpu" and isinstance(model, Module) and overrides(model, "training_step", Module)
    # Only a Trainer turns float64 weights and batches into float32 for the card.
    numbers = Precision(name, HPUAccelerator() if trains else CPUAccelerator(), torch.device("cpu"), changes.append)

    with borrowed(model), torch.set_grad_enabled(target == "hpu"):
        if target == "vgf":
            model.eval()
        for module in model.modules():
            if isinstance(module, Module):
                vars(module)["log"] = _do_nothing
        numbers.convert_module(model)
        batch = numbers.convert_input(cpu_copy(example_inputs))
        if trains and isinstance(model, Module):
            step = _training_step(model, batch, numbers)
        else:
            args, kwargs = forward_inputs(model, batch)
            step = partial(model, *args, **kwargs)
        with numbers.forward_context(), watcher:
            step()
    return replace(watcher.report(), precision=name if target == "hpu" else None, changes=tuple(dict.fromkeys(changes)))


def _training_step(model: Module, batch: Any, numbers: Precision) -> Callable[[], Any]:
    """Prepares a borrowed module for a step outside a fit, whose other hooks might write files."""
    if model._trainer is None:
        model.trainer = Trainer(accelerator="cpu", devices=1, logger=False)
    if not model.automatic_optimization:
        _lend_optimizers(model, numbers)
    return partial(fitted(model.training_step, 2), batch, 0)


def _lend_optimizers(model: Module, numbers: Precision) -> None:
    """New optimizers over the borrowed weights, for a step that runs its own."""
    optimizers, configs = parse_optimizers(model.configure_optimizers(), automatic=False)
    schedulers = [config.scheduler for config in configs]

    def manual_backward(loss: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        with numbers.outside_forward():
            loss.backward(*args, **kwargs)

    vars(model).update(
        optimizers=lambda use_pl_optimizer=True: optimizers[0] if len(optimizers) == 1 else optimizers,
        lr_schedulers=lambda: schedulers[0] if len(schedulers) == 1 else schedulers or None,
        manual_backward=manual_backward,
        clip_gradients=_do_nothing,
        toggle_optimizer=_do_nothing,
    )


def _do_nothing(*args: Any, **kwargs: Any) -> None: ...
