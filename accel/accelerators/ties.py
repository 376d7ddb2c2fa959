"""Moving a module without untying its weights.

`Module.to` edits parameters in place only between the devices that torch has built in. On the way to or from XLA or
a plug-in's device it makes a new one for each layer, which also strands any optimizer that holds the old ones.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from accel.internals import carry_hooks


@contextmanager
def keeping_ties(module: nn.Module) -> Iterator[None]:
    """What layers shared before the block, they share after it. Parameters keep their identity, class and hooks."""
    kinds = [
        [(owner, *item) for owner in module.modules() for item in named(owner, recurse=False, remove_duplicate=False)]
        for named in (nn.Module.named_parameters, nn.Module.named_buffers)
    ]
    yield
    for places in kinds:
        moved: dict[int, Tensor] = {}
        for owner, name, old in places:
            new: Any = getattr(owner, name, None)
            if id(old) not in moved:
                moved[id(old)] = _refilled(old, new) if type(new) is nn.Parameter and new is not old else new
            if new is not moved[id(old)]:
                setattr(owner, name, moved[id(old)])


def _refilled(old: Tensor, new: Tensor) -> Tensor:
    """`old` with the contents of `new`, so that references to it stay good; `new` where torch cannot do that."""
    vars(new).update(vars(old))
    twin = nn.Parameter(new.detach(), new.requires_grad)  # A recurrent layer's weak reference would bar a swap.
    twin.grad = new.grad
    vars(twin).update(vars(old))
    kind = type(old)
    try:
        torch.utils.swap_tensors(old, twin)
    except RuntimeError:  # An autograd graph or a weak reference still holds `old`.
        carry_hooks(old, new)
        return new
    old.__class__ = kind
    carry_hooks(old, old)
    return old
