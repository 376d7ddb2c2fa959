"""Batch weights that are still on the device. Reading one makes the host wait, so a step's are read together."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor


class UnreadWeights:
    def __init__(self, drops_gradients: bool) -> None:
        """With `drops_gradients`, a parameter that only batches of weight zero have reached gets no gradient."""
        self._drops_gradients = drops_gradients
        self._batches: list[tuple[Tensor, set[Tensor]]] = []
        """Each weight, and the parameters that its backward pass reached."""
        self._without_gradient: set[Tensor] = set()

    def __bool__(self) -> bool:
        return bool(self._batches)

    @property
    def weights(self) -> list[Tensor]:
        return [weight for weight, _ in self._batches]

    def clear(self) -> None:
        self._batches, self._without_gradient = [], set()

    @contextmanager
    def backward(self, weight: Tensor, parameters: list[Tensor], share: Tensor | None) -> Iterator[None]:
        """Surrounds a pass, whose gradients count `share` times if that is given.

        If the weight is zero, the loss may be NaN, and multiplying by zero would keep that.
        """
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        if self._drops_gradients and not self._batches:
            self._without_gradient = {parameter for parameter in trained if parameter.grad is None}
        reached: set[Tensor] = set()
        self._batches.append((weight, reached))
        is_zero = weight == 0

        def mask(parameter: Tensor, gradient: Tensor | None) -> Tensor | None:
            if gradient is None:  # An autograd Function may give a parameter none.
                return None
            reached.add(parameter)
            gradient = gradient if share is None else gradient * share
            if not gradient.is_sparse:
                return gradient.masked_fill(is_zero, 0)
            gradient = gradient.coalesce()
            gradient.values().masked_fill_(is_zero, 0)
            return gradient

        with ExitStack() as hooks:
            for parameter in trained:
                hooks.callback(parameter.register_hook(partial(mask, parameter)).remove)
            yield

    def read(self, *others: Tensor) -> list[float]:
        """The weights so far, then `others`, with one wait for the device."""
        weights = torch.stack([*self.weights, *others]).tolist()
        counted = (reached for (_, reached), weight in zip(self._batches, weights, strict=False) if weight)
        for parameter in self._without_gradient.difference(*counted):
            parameter.grad = None
        self.clear()
        return weights
