"""Replaying a compiled program from a device's recording of its kernels, which reads and writes fixed addresses."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from accel import internals

Program = Callable[..., Any]


class Recording:
    """A program of tensors that is recorded at its second call. Each replay overwrites the last one's results.

    Weights, and whatever the program changes, are used where they are. The other arguments are copied in.
    """

    def __init__(
        self, program: Program, new_graph: Callable[[], Any], capture: Callable[[Any], AbstractContextManager[Any]]
    ) -> None:
        self._program, self._new_graph, self._capture = program, new_graph, capture
        self._in_place: list[bool] = []
        self._addresses: list[int] | None = None
        self._graph: Any = None
        self._inputs: list[Tensor] = []
        self._results: Any = None

    def __call__(self, *args: Tensor) -> Any:
        if self._addresses is None or self._addresses_in(args) != self._addresses:
            return self._run_directly(args)
        if self._graph is None:
            pairs = zip(args, self._in_place, strict=True)
            self._inputs = [
                each if stays else each.new_empty_strided(each.shape, each.stride()) for each, stays in pairs
            ]
        for own, given, in_place in zip(self._inputs, args, self._in_place, strict=True):
            if not in_place:
                _stored(own).copy_(_stored(given.detach()))
        if self._graph is None:
            self._record()
        self._graph.replay()
        return self._results

    def _addresses_in(self, args: tuple[Tensor, ...]) -> list[int]:
        return [each.data_ptr() for each, in_place in zip(args, self._in_place, strict=True) if in_place]

    def _run_directly(self, args: tuple[Tensor, ...]) -> Any:
        """A first call loads kernels, which cannot be recorded. It also shows which arguments the program changes."""
        self._graph, self._inputs, self._results = None, [], None
        before = list(map(internals.version, args))
        results = self._program(*args)
        self._in_place = [
            isinstance(each, torch.nn.Parameter) or count is None or internals.version(each) != count
            for each, count in zip(args, before, strict=True)
        ]
        self._addresses = self._addresses_in(args)
        return results

    def _record(self) -> None:
        graph = self._new_graph()
        with self._capture(graph):
            self._results = self._program(*self._inputs)
        self._graph = graph


def with_own_results(program: Program) -> Program:
    """`program`, made to return copies. The user may keep a loss or a gradient for longer than a step."""
    return lambda *args: [each.clone() if isinstance(each, Tensor) else each for each in program(*args)]


def _stored(tensor: Tensor) -> Tensor:
    """An expanded tensor cannot be written to, but the elements that it stores can."""
    shape = [size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.as_strided(shape, tensor.stride())
