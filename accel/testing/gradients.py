"""Recording gradients at fixed weights and without randomness, to compare ways of splitting a batch.

Weights after a few steps would not do: Adam turns a rounding error in a gradient near zero into a whole step.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

import accel
from accel import Callback, Module, Trainer
from accel.testing.attributes import attributes_of
from accel.testing.records import Job, Record

DROPOUT, NOISE, BATCH_NORM = "dropout off", "random noise held constant", "batch norm on its running statistics"
_SKETCH_SIZE = 1021  # A prime, so that the entries that are added up do not lie in one column.
_NOISE = {"randn": 0.5, "randn_like": 0.5, "rand": 0.5, "rand_like": 0.5}


def sketch(tensor: Tensor) -> Tensor:
    """A short linear summary, which keeps a large model's gradients small enough to store."""
    tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    tensor = tensor.detach().to_dense().cpu()
    flat = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).flatten().float()
    if len(flat) <= _SKETCH_SIZE:
        return flat.clone()
    return nn.functional.pad(flat, (0, -len(flat) % _SKETCH_SIZE)).view(-1, _SKETCH_SIZE).sum(0)


class _WithoutRandomness(TorchFunctionMode):
    """Every sample gets the same noise, so its place in a batch no longer matters."""

    def __init__(self, record: Record) -> None:
        self._record = record

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if "dropout" in name and args and isinstance(args[0], Tensor) and not name.startswith("native"):
            if kwargs.get("training", True) and kwargs.get("p", 1):
                self._record.adaptations.add(DROPOUT)
            return args[0]
        if kwargs.get("dropout_p"):
            self._record.adaptations.add(DROPOUT)
            kwargs["dropout_p"] = 0.0
        result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            if (constant := _constant(name, args, kwargs)) is not None:
                self._record.adaptations.add(NOISE)
                result.detach().fill_(constant)
            if result.is_floating_point() and result.requires_grad:
                self._record.epsilon = max(self._record.epsilon, torch.finfo(result.dtype).eps)
        return result


def _constant(name: str, args: Any, kwargs: dict[str, Any]) -> float | None:
    """A value that the random function of this name could have drawn; None for other functions."""
    numbers = [each for each in args if isinstance(each, (int, float))]
    if name in ("randint", "randint_like"):
        bounds = [0, *numbers, *(kwargs[key] for key in ("low", "high") if key in kwargs)]
        return (bounds[-2] + bounds[-1]) // 2
    if name == "uniform_":
        return sum(numbers) / 2 if len(numbers) == 2 else 0.5
    if name == "normal_":
        return numbers[0] + numbers[1] / 2 if len(numbers) == 2 else 0.5
    return 1 if name == "bernoulli_" else _NOISE.get(name)


def _steady_layers(module: nn.Module, adaptations: set[str]) -> None:
    for layer in module.modules():
        kinds = " ".join(kind.__name__ for kind in type(layer).__mro__)
        if layer.training and next(layer.children(), None) is None:
            if "BatchNorm" in kinds:
                adaptations.add(BATCH_NORM)
                layer.eval()
            elif any(word in kinds for word in ("Dropout", "DropPath", "StochasticDepth")):
                adaptations.update([DROPOUT] if getattr(layer, "p", 1) else [])
                layer.eval()
        for name, value in list(vars(layer).items()):  # Attention and recurrent layers drop out inside one kernel.
            if "dropout" in name and isinstance(value, float) and value and layer.training:
                adaptations.add(DROPOUT)
                setattr(layer, name, 0.0)


class GradientRecorder(Callback):
    """It stands last among the callbacks, so that it overrules what they do to the weights and the Trainer."""

    def __init__(self, job: Job, record: Record) -> None:
        self._job, self._record = job, record
        self._window = 2 if job.batches == "halves" and job.ranks == 1 else 1
        self._start: dict[str, Tensor] = {}
        self._generators: dict[str, Any] = {}
        self._batch = 0
        self._during_batch = ExitStack()

    def on_train_batch_start(self, trainer: Trainer, pl_module: Module, batch: Any, batch_idx: int) -> None:
        self._during_batch.close()
        self._batch, trainer.accumulate_grad_batches = batch_idx, self._window
        with torch.no_grad():
            for name, tensor in (*pl_module.named_parameters(), *pl_module.named_buffers()):
                if nn.parameter.is_lazy(tensor) or (isinstance(tensor, nn.Parameter) and not tensor.requires_grad):
                    continue
                if name not in self._start:
                    self._start[name] = tensor.clone()
                elif tensor.shape == self._start[name].shape:
                    tensor.copy_(self._start[name])
        _steady_layers(pl_module, self._record.adaptations)
        # Both halves get the whole batch's seed, so that what a step draws once for its batch is the same.
        accel.seed_everything(self._job.step_seed + batch_idx // self._window, verbose=False)
        if batch_idx == 0:
            self._generators = _generators(trainer)
            for name, layer in pl_module.named_modules() if trainer.world_size == 1 else ():
                if not isinstance(layer, torch.jit.ScriptModule):
                    self._during_batch.enter_context(layer.register_forward_hook(partial(self._see_output, name)))
        self._during_batch.enter_context(torch.compiler.set_stance("force_eager"))
        self._during_batch.enter_context(_WithoutRandomness(self._record))

    def _see_output(self, name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
        """Keeps the first sample's output, which is in the whole batch and in its first half."""
        if isinstance(output, Tensor) and output.dim() > 1 and output.is_floating_point() and len(output):
            key = f"{name or type(layer).__name__} {tuple(output.shape[1:])}"
            if key not in self._record.activations and output.layout == torch.strided:
                self._record.activations[key] = sketch(output[0])

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Module, optimizer: Optimizer) -> None:
        found = self._record.gradients.setdefault(self._batch // self._window, {})
        own = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        for name, parameter in pl_module.named_parameters():
            if id(parameter) in own and parameter.grad is not None and name not in found:
                found[name] = sketch(parameter.grad)
        for group in optimizer.param_groups:  # A second optimizer in this batch must find the weights unchanged.
            if group.get("lr"):
                group["lr"] = group["lr"] * 0

    def on_train_batch_end(self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._during_batch.close()
        record = self._record
        if batch_idx == 0:
            record.draws_privately = _generators(trainer) != self._generators
        if isinstance(outputs, Mapping):
            record.returns_weight |= outputs.get("weight") is not None
            if isinstance(outputs.get("loss"), Tensor):
                record.losses.append(float(outputs["loss"].detach().sum()))
        if self._window == 2 and batch_idx % 2 == 0:
            named = pl_module.named_parameters()
            record.first_half[batch_idx // 2] = {
                name: sketch(each.grad) for name, each in named if each.grad is not None
            }

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        self._during_batch.close()
        trainer.should_stop = True

    def on_exception(self, trainer: Trainer, pl_module: Module, exception: BaseException) -> None:
        self._during_batch.close()


def _generators(trainer: Trainer) -> dict[str, Any]:
    """The states of the generators that the step may draw from."""
    found = attributes_of(trainer).items()
    return {name: each.value for name, each in found if each.is_generator and each.owner != "data"}
