"""An optimizer's state in a checkpoint, and the names of the parameters that it belongs to."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from accel.checkpoint.weights import sharded_like
from accel.engine.fusion import load_portable_state
from accel.strategies.base import parameters_of

Names = list[list[str | None]]


def parameter_names(optimizer: Optimizer, parameters: Mapping[str, Tensor]) -> Names:
    """For each group, its parameters' names; None for a tensor that `parameters` lacks."""
    names = {id(parameter): name for name, parameter in reversed(list(parameters.items()))}
    return [[names.get(id(parameter)) for parameter in group["params"]] for group in optimizer.param_groups]


def restore_optimizer(
    optimizer: Optimizer, state: dict[str, Any], names: Names | None, parameters: Mapping[str, Tensor], path: object
) -> None:
    """Load a state that was saved with `names`, or without any, from the file at `path`."""
    own = parameters_of(optimizer)
    for index, moments in state.get("state", {}).items():
        moments.update({key: sharded_like(own[index], value) for key, value in moments.items()})
    load_portable_state(optimizer, state)
