"""Sharding, and sometimes a move, puts new parameters in a module. An optimizer built earlier must step those."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from torch import Tensor, nn
from torch.optim import Optimizer

from accel.checkpoint.weights import sharded_like
from accel.data.batches import map_tensors
from accel.errors import MisconfigurationException

_PLACE = "accel_former_place"


@contextmanager
def noting_replacements(module: nn.Module) -> Iterator[None]:
    """A parameter that is replaced in this block remembers its layer and name.

    The note is on the parameter: a list of them would keep the whole model in memory while it is being sharded.
    """
    for layer in module.modules():
        for name, parameter in layer.named_parameters(recurse=False):
            vars(parameter)[_PLACE] = layer, name
    try:
        yield
    finally:
        for parameter in module.parameters():
            vars(parameter).pop(_PLACE, None)


def follow_replacements(optimizer: Optimizer) -> None:
    """Give the optimizer the parameters that now stand where its own stood, with their state."""
    for group in optimizer.param_groups:
        for index, old in enumerate(group["params"]):
            if (place := vars(old).get(_PLACE)) is None:
                continue
            if (new := dict(place[0].named_parameters(recurse=False)).get(place[1], old)) is old:
                continue
            if state := optimizer.state.pop(old, None):
                optimizer.state[new] = map_tensors(state, partial(_placed_like, new))
            group["params"][index] = new


def _placed_like(parameter: Tensor, state: Tensor) -> Tensor:
    if state.is_meta:
        raise MisconfigurationException(
            "An optimizer made its state for weights that had no memory yet. Build it once they have: in "
            "configure_optimizers, or between the Engine's setup_module and setup_optimizers."
        )
    return sharded_like(parameter, state).to(parameter.device) if state.shape == parameter.shape else state
