"""Noticing writes through `tensor.data`, which has a count of writes of its own and leaves the tensor's alone."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch
from torch import Tensor

from accel.checkpoint.weights import local_part
from accel.strategies.shards import Weight


@contextmanager
def collecting_aliases(weights: list[Weight]) -> Iterator[None]:
    """In this block, what `.data` gives for a weight's whole, or for a view of it, is added to the weight's `aliases`.

    An assignment to the whole's `.data` counts as a write to one of those.
    """
    by_identity = {id(weight.whole): weight for weight in weights}
    by_storage = {weight.gathered_storage: weight for weight in weights}
    dtypes = {weight.whole.dtype for weight in weights}

    def owner(tensor: Tensor) -> Weight | None:
        found = by_identity.get(id(tensor))
        if found is None and tensor.dtype in dtypes:
            with suppress(RuntimeError):  # Sparse tensors, and those of torch.func, have no storage.
                return by_storage.get(local_part(tensor).untyped_storage())
        return found

    with ExitStack() as stack:
        if weights:
            if "data" in vars(Tensor):  # The step of one sharded module has called another.
                stack.callback(setattr, Tensor, "data", vars(Tensor)["data"])
            else:
                stack.callback(delattr, Tensor, "data")
            Tensor.data = _collecting(Tensor.data, owner)  # type: ignore[assignment, arg-type]
        yield


def _collecting(original: property, owner: Callable[[Tensor], Weight | None]) -> property:
    @torch.compiler.disable
    def get(tensor: Tensor) -> Tensor:
        alias = original.__get__(tensor)
        if weight := owner(tensor):
            weight.aliases.append(alias)
        return alias

    @torch.compiler.disable
    def assign(tensor: Tensor, new: Tensor) -> None:
        is_whole = (weight := owner(tensor)) is not None and weight.whole is tensor
        # `module.to` assigns too: the same memory, or the same values in another dtype.
        if is_whole and new.dtype == tensor.dtype and new.untyped_storage() is not tensor.untyped_storage():
            torch.autograd.graph.increment_version(get(tensor))
        original.__set__(tensor, new)

    return property(get, assign)
