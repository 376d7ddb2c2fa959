"""Turns an example, or a loader's batch, into the arguments of a model's `forward`."""

from collections.abc import Mapping
from inspect import Parameter, signature
from typing import Any, NamedTuple

import torch
from torch import nn

from accel.data.batches import map_tensors
from accel.errors import MisconfigurationException
from accel.trainer.module import Module


class Inputs(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def cpu_copy(batch: Any) -> Any:
    """A model may change its inputs in place."""

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        twin = tensor.detach().to("cpu", copy=True)
        return twin.contiguous() if twin.layout == torch.strided else twin  # ExecuTorch takes no other strides.

    return map_tensors(batch, copy)


def forward_inputs(model: nn.Module, example: Any) -> Inputs:
    """A tuple or list holds positional arguments, and a mapping keyword arguments.

    An accel Module takes batches, so there the parts that `forward` does not need, the targets, are left out.
    """
    name = type(model).__name__
    if getattr(model.forward, "__func__", None) is nn.Module.forward:
        raise MisconfigurationException(f"{name} has no `forward`. Define one that maps inputs to outputs.")
    declared = signature(model.forward)
    parameters = declared.parameters.values()
    kinds = {parameter.kind for parameter in parameters}
    required = [p.name for p in parameters if p.default is p.empty and p.kind <= Parameter.POSITIONAL_OR_KEYWORD]

    if isinstance(example, Mapping):
        takes_whole = len(required) == 1 and required[0] not in example
        inputs = Inputs((example,), {}) if takes_whole else Inputs((), dict(example))
    elif isinstance(example, (tuple, list)) and not isinstance(example, nn.utils.rnn.PackedSequence):
        inputs = Inputs(tuple(example), {})
    else:
        inputs = Inputs((example,), {})
    if isinstance(model, Module):
        if Parameter.VAR_KEYWORD not in kinds:
            inputs = inputs._replace(kwargs={k: v for k, v in inputs.kwargs.items() if k in declared.parameters})
        if Parameter.VAR_POSITIONAL not in kinds:
            # In a batch that fills every parameter, the last part is still the target: `forward(x, mask=None)`.
            count = min(max(len(required), len(inputs.args) - 1, 1), len(declared.parameters))
            inputs = inputs._replace(args=inputs.args[:count])
    try:
        declared.bind(*inputs.args, **inputs.kwargs)
    except TypeError as error:
        raise MisconfigurationException(
            f"The example does not fit {name}.forward({', '.join(declared.parameters)}): {error}. "
            "Pass its arguments as a tuple, or its keyword arguments as a dict."
        ) from None
    return inputs
