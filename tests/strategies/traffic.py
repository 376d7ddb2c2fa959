"""Records the collectives that a rank issues."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Collective(NamedTuple):
    name: str
    group: str
    dtype: torch.dtype
    size: int


class Traffic(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.events = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "c10d":
            leaves = tree_leaves(args)
            group = dist.ProcessGroup.unbox(next(leaf for leaf in leaves if isinstance(leaf, torch.ScriptObject)))
            tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
            name = function.__name__.split(".")[0].strip("_")
            self.events.append(Collective(name, group.group_name, tensors[0].dtype, tensors[0].numel()))
        return function(*args, **(kwargs or {}))
