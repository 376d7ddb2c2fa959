"""Compiling for `compile="step"`. Dynamo's guards decide at each call whether a program still fits."""

import os
import re
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import wraps
from itertools import count
from pathlib import Path
from textwrap import shorten
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from accel import internals
from accel.accelerators import Accelerator
from accel.data.batches import map_tensors
from accel.notices import Change

NOT_COMPILED = "not compiled"
"""What a Program's function returns, having done nothing, unless Dynamo is tracing it."""
_FIXED_SHAPES = 4
_MOST_PROGRAMS, _MOST_IN_A_ROW = 32, 4
# These count, so they are inputs from the start: a resumed run then has the same program as an unbroken one.
_COUNTERS = r".*\.progress\.(global_step|epoch),L\['batch_idx'\]"
_LIBRARIES = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}")
_numbers = count()


class CannotCompile(Exception):
    """Nothing has run. `hopeless` says that compiling smaller parts would fail in the same way."""

    def __init__(self, reason: str, hopeless: bool = False) -> None:
        super().__init__(reason)
        self.hopeless = hopeless


class StaleArguments(CannotCompile):
    """The function changes an object from which its arguments were worked out."""


class Program:
    """A function that runs as one graph or not at all. It takes `(parameters, kept, batch, ...)`.

    `parameters` are the only tensors that may need gradients, and `kept` holds others that outlive a step.
    `sources` gives the objects that `kept` was read from.
    """

    def __init__(
        self,
        function: Any,
        accelerator: Accelerator,
        device: torch.device,
        announce: Callable[[Change], None],
        sources: Callable[[], list[Any]],
    ) -> None:
        self._accelerator, self._device, self._announce, self._read_sources = accelerator, device, announce, sources
        # Dynamo files programs, and what it has seen change, under a function's code and name. No two runs share them.
        name = f"{function.__name__}_{next(_numbers)}"
        function = FunctionType(function.__code__.replace(co_name=name), function.__globals__, name)
        self._run = internals.without_compiling(function)
        self._compile_and_run = torch.compile(function, backend=_weakly(self._compile_graph), fullgraph=True)
        self._code = function.__code__
        weakref.finalize(self, internals.forget_programs, self._code).atexit = False
        self._shapes: set[tuple[Any, ...]] = set()
        self._in_a_row = self._graphs = 0
        self._parameters: set[int] = set()
        self._sources: set[int] = set()
        self._replays = accelerator.replays_graphs(device)
        self._refusal: CannotCompile | None = None

    def __call__(self, *args: Any) -> Any:
        if (result := self._run(*args)) is NOT_COMPILED:
            return self._compile(*args)
        self._in_a_row = 0
        return result

    def _compile(self, parameters: list[Tensor], kept: Any, batch: Any, *more: Any) -> Any:
        if self._in_a_row >= _MOST_IN_A_ROW or self._graphs >= _MOST_PROGRAMS:
            cause = re.sub(r"method\S*\.__self__", "self", internals.last_failed_guard(self._code))
            reason = f"the step keeps reading new Python values that need a program each ({shorten(cause, 160)})"
            raise CannotCompile(reason, hopeless=True)
        self._parameters, lasting = set(map(id, parameters)), _tensors(kept)
        self._sources = set(map(id, self._read_sources())) if kept else set()
        graphs, shapes, self._refusal = self._graphs, len(self._shapes), None
        counters = ",".join(filter(None, [torch.compiler.config.dynamic_sources, _COUNTERS]))
        try:
            with (
                internals.marked(lasting + self._fixed(_tensors(batch)), lasting if self._replays else []),
                internals.tracing(trace_autograd_ops=True, recompile_limit=_MOST_PROGRAMS + 1, suppress_errors=False),
                torch.compiler.config.patch(dynamic_sources=counters),  # type: ignore[attr-defined]
            ):
                result = self._compile_and_run(parameters, kept, batch, *more)
        except internals.compile_errors() as error:
            raise self._refusal or CannotCompile(f"the step is not one graph ({_summary(error)})") from error
        if result is NOT_COMPILED:
            raise CannotCompile("torch.compile is turned off", hopeless=True)
        if self._graphs == graphs:
            self._in_a_row = 0
        elif len(self._shapes) == shapes:
            self._in_a_row += 1
        return result

    def _fixed(self, tensors: list[Tensor]) -> list[Tensor]:
        """Each of the first few shapes gets a program of its own, so that no rounding depends on earlier batches."""
        self._shapes.add(tuple(tensor.shape for tensor in tensors))
        if len(self._shapes) <= _FIXED_SHAPES:
            return tensors
        reason = f"the batches have over {_FIXED_SHAPES} shapes; a resumed run then agrees to rounding only"
        self._announce(Change("compile", "a program for each shape", "one for any shape", reason))
        return []

    def _compile_graph(self, graph: Any, inputs: list[Any]) -> Callable[..., Any]:
        accelerator, device = self._accelerator, self._device
        self._refusal = self._check(graph, inputs)
        if self._refusal:
            raise self._refusal
        replayed = self._replays and _is_all_on(device, graph)
        if self._replays and not replayed:
            reason = "the step reads numbers or tensors on the host, which a recording would freeze in"
            self._announce(Change("compile", "a replayed graph", "kernels launched one by one", reason))
        options = accelerator.step_options(device, replayed)
        try:
            program = internals.compile_graph(accelerator.compile_backend, options, graph, inputs)
        except Exception as error:
            if not internals.is_restart(error):
                self._refusal = CannotCompile(f"the backend cannot compile the whole step ({_summary(error)})")
            raise
        self._graphs += 1
        return accelerator.replaying(program, device) if replayed else program

    def _check(self, graph: Any, inputs: list[Any]) -> CannotCompile | None:
        """The program hands out the gradients of `parameters` only, and from its last backward pass only."""
        if any(isinstance(each, Tensor) and each.requires_grad and id(each) not in self._parameters for each in inputs):
            return CannotCompile("a tensor needs a gradient and is not in the optimizer; freeze it, or add it")
        passes = [node.kwargs for node in graph.graph.nodes if node.target is torch.autograd.grad]
        # Dynamo writes `loss.backward()` as a call of `grad` with `allow_unused`.
        if any("allow_unused" in options and not options.get("create_graph") for options in passes[:-1]):
            return CannotCompile("the step runs a backward pass of its own")
        if (effects := internals.deferred_effects()) is None:
            return CannotCompile(f"torch {torch.__version__} does not tell what else the step changes")
        changed, adds_hooks = effects
        if adds_hooks:
            return CannotCompile("the step puts a hook on a parameter's gradient")
        if self._sources & {*changed, *map(id, inputs)}:
            return StaleArguments("training_step changes the optimizer or the Trainer")
        return None


@dataclass(frozen=True)
class _LenientBackend:
    """A graph that the backend fails on runs as it is. Equal backends share their programs."""

    backend: Any
    announce: Callable[[Change], None] = field(compare=False)

    def __call__(self, graph: Any, inputs: list[Any]) -> Callable[..., Any]:
        try:
            return internals.compile_graph(self.backend, {}, graph, inputs)
        except Exception as error:
            if internals.is_restart(error):
                raise
            self.announce(
                Change("compile", "step", "a part left uncompiled", f"the backend failed ({_summary(error)})")
            )
            return graph.forward


def compile_forward(method: Callable[..., Any], backend: Any, announce: Callable[[Change], None]) -> Callable[..., Any]:
    """`torch.compile`, with a Program's guards and random numbers."""
    compiled = torch.compile(method, backend=_LenientBackend(backend, _weakly(announce)))

    @wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        with internals.tracing(
            suppress_errors=True
        ):  # Where Dynamo itself fails, it warns and runs that part as it is.
            return compiled(*args, **kwargs)

    return call


def _weakly(method: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo keeps every backend for good, which must not keep the model of a finished run in memory."""
    reference = weakref.WeakMethod(method)
    return lambda *args: alive(*args) if (alive := reference()) else None


def _is_all_on(device: torch.device, graph: Any) -> bool:
    """Whether every input is a tensor, and every tensor is on this device."""
    for node in graph.graph.nodes:
        value = node.meta.get("example_value")
        if value.device.type != device.type if isinstance(value, Tensor) else node.op == "placeholder":
            return False
    return True


def _tensors(data: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(data, lambda tensor: found.append(tensor) or tensor)  # type: ignore[func-returns-value]
    return found


def _summary(error: Exception) -> str:
    """The first line of the message, and the last of the user's lines that Dynamo was tracing."""
    message = shorten(str(error).strip().partition("\n")[0], 160) or type(error).__name__
    frames = [each for each in getattr(error, "real_stack", None) or () if not each.filename.startswith(_LIBRARIES)]
    return f"{Path(frames[-1].filename).name}:{frames[-1].lineno}: {message}" if frames else message
