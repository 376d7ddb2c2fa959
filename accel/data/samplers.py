"""What decides a loader's order: finding it, saving it, and giving it to other ranks."""

import copy
import random
from typing import Any

import numpy as np
import torch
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
    """torch's own samplers are done with the global generator after their first index."""
    return all(type(sampler) in _STOCK for sampler in samplers)


def shards_itself(loader: Any) -> bool:
    return any(isinstance(sampler, data.DistributedSampler) for sampler in samplers_of(loader))


def set_epoch(loader: Any, epoch: int) -> None:
    for sampler in samplers_of(loader):
        if callable(getattr(sampler, "set_epoch", None)):
            sampler.set_epoch(epoch)


def is_stateful(thing: Any) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


def is_plain(loader: Any) -> bool:
    """Whether this is a DataLoader that gives one batch for each of its sampler's, and keeps no state."""
    return (
        isinstance(loader, data.DataLoader)
        and type(loader).__iter__ is data.DataLoader.__iter__
        and not is_stateful(loader)
    )


class Shufflers:
    """The generators that a loader and its samplers own, and the samplers that can save themselves."""

    def __init__(self, loader: Any) -> None:
        samplers = samplers_of(loader)
        owned = [value for owner in (loader, *samplers) for value in getattr(owner, "__dict__", {}).values()]
        kinds = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
        found = [value for value in owned if isinstance(value, kinds)] + list(filter(is_stateful, samplers))
        self._all: list[Any] = list({id(value): value for value in found}.values())

    def get_state(self) -> list[Any]:
        return [_get_state(shuffler) for shuffler in self._all]

    def set_state(self, states: list[Any]) -> None:
        for shuffler, state in zip(self._all, states, strict=False):
            if is_stateful(shuffler):
                shuffler.load_state_dict(copy.deepcopy(state))
            elif isinstance(shuffler, np.random.Generator):
                shuffler.bit_generator.state = state
            elif isinstance(shuffler, random.Random):
                shuffler.setstate(state)
            else:
                shuffler.set_state(state)


def _get_state(shuffler: Any) -> Any:
    if isinstance(shuffler, np.random.Generator):
        return shuffler.bit_generator.state
    if isinstance(shuffler, random.Random):
        return shuffler.getstate()
    return copy.deepcopy(shuffler.state_dict()) if is_stateful(shuffler) else shuffler.get_state()
