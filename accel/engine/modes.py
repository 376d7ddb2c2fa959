"""Giving each layer its train or eval mode back."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def keeping_modes(module: nn.Module) -> Iterator[None]:
    # `train` reaches a shared layer through each of its parents, so it is listed after each.
    modes = [(layer, layer.training) for _, layer in module.named_modules(remove_duplicate=False)]
    try:
        yield
    finally:
        for layer, training in modes:
            if layer.training != training:
                _set_mode(layer, training)


def _set_mode(layer: nn.Module, training: bool) -> None:
    """Through its own methods, where it may do more, as LoRA's layers take their update out of the weight."""
    if inspect.signature(layer.train).parameters:
        layer.train(training)
    else:
        (layer.train if training else layer.eval)()
    layer.training = training
