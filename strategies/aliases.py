"""Noticing writes through `parameter.data`, which has a count of writes of its own and leaves the parameter's alone."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor


@contextmanager
def collecting_aliases(lists: Mapping[int, list[Tensor]]) -> Iterator[None]:
    """In this block, what `.data` gives for a parameter is added to the list under that parameter's id, if any.

    An assignment to `.data` counts as a write to one of those.
    """
    with ExitStack() as stack:
        for kind in (nn.Parameter, DTensor) if lists else ():
            if "data" in vars(kind):  # The step of one sharded module has called another.
                stack.callback(setattr, kind, "data", vars(kind)["data"])
            else:
                stack.callback(delattr, kind, "data")
            kind.data = _collecting(kind.data, lists)  # type: ignore[assignment, arg-type]
        yield


def _collecting(original: property, lists: Mapping[int, list[Tensor]]) -> property:
    @torch.compiler.disable
    def get(tensor: Tensor) -> Tensor:
        alias = original.__get__(tensor)
        if id(tensor) in lists:
            lists[id(tensor)].append(alias)
        return alias

    @torch.compiler.disable
    def assign(tensor: Tensor, new: Tensor) -> None:
        # `module.to` assigns too: the same memory, or the same values in another dtype.
        if id(tensor) in lists and new.dtype == tensor.dtype and new.untyped_storage() is not tensor.untyped_storage():
            torch.autograd.graph.increment_version(get(tensor))
        original.__set__(tensor, new)

    return property(get, assign)
