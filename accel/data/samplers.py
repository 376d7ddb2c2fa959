"""What decides a loader's order: its samplers, and what kind of loader it is."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch.utils import data

_STOCK = (
    data.BatchSampler,
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
    range,
)
# A project's own package is often called `datasets` too.
_MODULES = {"datasets": "datasets.iterable_dataset", "torchdata": "torchdata."}

_told: ContextVar[frozenset[tuple[int, int]]] = ContextVar("told", default=frozenset())


def samplers_of(loader: Any) -> list[Any]:
    """The loader's batch sampler and sampler, and the samplers that those wrap."""
    found: list[Any] = []
    queue = [getattr(loader, "batch_sampler", None), getattr(loader, "sampler", None)]
    for sampler in queue:
        if sampler is not None and not any(sampler is known for known in found):
            found.append(sampler)
            queue += [getattr(sampler, "batch_sampler", None), getattr(sampler, "sampler", None)]
    return found


def are_stock(samplers: list[Any]) -> bool:
    return all(type(sampler) in _STOCK for sampler in samplers)


def draws_at_once(samplers: list[Any]) -> bool:
    """Whether the whole order is settled once the first index is drawn."""

    def draws_later(sampler: Any) -> bool:  # Without a generator of the user's, it seeds a new one at the start.
        shares = isinstance(sampler, data.RandomSampler) and sampler.generator is not None
        return shares and (sampler.replacement or sampler.num_samples > len(sampler.data_source))

    return are_stock(samplers) and not any(map(draws_later, samplers))


def shards_itself(loader: Any) -> bool:
    return any(isinstance(sampler, data.DistributedSampler) for sampler in samplers_of(loader))


def set_epoch(loader: Any, epoch: int) -> None:
    for sampler in samplers_of(loader):
        if callable(getattr(sampler, "set_epoch", None)) and (id(sampler), epoch) not in _told.get():
            sampler.set_epoch(epoch)


@contextmanager
def epoch_set_first(loaders: list[Any], epoch: int) -> Iterator[None]:
    """Tell the samplers the epoch now, and not again in this block. So hooks see it, and have the last word."""
    for loader in loaders:
        set_epoch(loader, epoch)
    samplers = [sampler for loader in loaders for sampler in samplers_of(loader)]
    token = _told.set(frozenset((id(sampler), epoch) for sampler in samplers))
    try:
        yield
    finally:
        _told.reset(token)


def is_stateful(thing: Any) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


def is_plain(loader: Any) -> bool:
    """Whether this is a DataLoader that gives one batch for each of its sampler's, and keeps no state."""
    return (
        isinstance(loader, data.DataLoader)
        and type(loader).__iter__ is data.DataLoader.__iter__
        and not is_stateful(loader)
    )


def comes_from(thing: Any, *libraries: str) -> bool:
    """Whether its class, or a base of it, is defined in one of these libraries. None of them has to be imported."""
    modules = [str(kind.__module__) for kind in type(thing).__mro__]
    return any(module.startswith(_MODULES[library]) for module in modules for library in libraries)
