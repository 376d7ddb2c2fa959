"""Finding the collectives that a backward pass will run, before it starts."""

import itertools
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

_KEY = "accel collectives"
_COLLECTIVE_NAME = re.compile("gather|reduce|scatter|broadcast|all_?to_?all|sync", re.IGNORECASE)
_counter = itertools.count()


class Mark(NamedTuple):
    order: int
    what: str
    anchor: Tensor | None
    """A tensor that the backward pass must reach too, if it reaches the marked one."""


def mark(tensors: Iterable[Tensor], what: str, anchor: Tensor | None = None) -> None:
    """Note that a backward pass through any of these tensors communicates."""
    note = Mark(next(_counter), what, anchor)
    for tensor in tensors:
        node: Any = tensor.grad_fn
        if node is not None:
            node.metadata.setdefault(_KEY, []).append(note)


def marks_behind(loss: Tensor) -> list[Mark]:
    """The marks that a backward pass from `loss` reaches, oldest first."""
    found = {note.order: note for node in nodes_behind(loss) for note in node.metadata.get(_KEY, ())}
    return [found[order] for order in sorted(found)]


def tied(loss: Tensor, marks: list[Mark]) -> Tensor:
    """The loss, with a backward pass that reaches the marks' anchors too."""
    anchors = [note.anchor for note in marks if note.anchor is not None]
    return _Tie.apply(loss, *anchors) if anchors else loss


def python_functions(loss: Tensor) -> set[str]:
    """The names of the graph's hand-written autograd Functions, whose backward may do anything."""
    names = {type(node).__name__ for node in nodes_behind(loss) if isinstance(node, BackwardCFunction)}
    return names - {"CompiledFunctionBackward"}


def any_collective(functions: set[str]) -> bool:
    """Whether one of these autograd Functions is named like a collective, as those of torch.distributed.nn are."""
    return any(map(_COLLECTIVE_NAME.search, functions))


def leaves_behind(loss: Tensor) -> list[Tensor]:
    """The tensors that a backward pass from `loss` gives a `grad`."""
    return [node.variable for node in nodes_behind(loss) if node.name().endswith("::AccumulateGrad")]


def nodes_behind(loss: Tensor) -> list[Any]:
    nodes: list[Any] = [] if loss.grad_fn is None else [loss.grad_fn]
    seen = {None, *nodes}
    for node in nodes:
        for following, _ in node.next_functions:
            if following not in seen:
                seen.add(following)
                nodes.append(following)
    return nodes


class _Tie(torch.autograd.Function):
    """The loss, with a backward pass that also visits the nodes behind the other tensors, and adds nothing to them."""

    @staticmethod
    def forward(context: Any, loss: Tensor, *others: Tensor) -> Tensor:
        return loss.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * (len(context.needs_input_grad) - 1)
