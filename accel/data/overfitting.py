"""Loaders that give the same batches in every epoch."""

import copy
from typing import Any

from torch.utils import data

from accel.data.combined import CombinedLoader, is_collection
from accel.data.loaders import is_map_style
from accel.data.sources import altered
from accel.notices import notice, warn


def unshuffled(given: Any, split: str) -> Any:
    """Twins of these loaders that go through their samples in order. The user's own are left as they are."""
    if isinstance(given, CombinedLoader) or is_collection(given):
        twin = copy.copy(given) if isinstance(given, CombinedLoader) else CombinedLoader(given)
        twin.flattened = [unshuffled(loader, split) for loader in twin.flattened]
        return twin if isinstance(given, CombinedLoader) else twin.iterables
    if not isinstance(given, data.DataLoader) or not is_map_style(given):
        return given
    batcher: Any = given.batch_sampler
    if batcher is None and isinstance(given.sampler, data.BatchSampler):  # With batch_size=None.
        batcher = given.sampler
    sampler = given.sampler if batcher is None else getattr(batcher, "sampler", None)
    if sampler is None:
        warn(f"overfit_batches cannot fix the order of a {type(batcher).__name__}. Make it the same in every epoch.")
        return given
    if (ordered := _in_order(sampler, given.dataset)) is sampler:
        return given
    notice(f"overfit_batches reads the {split} loader in order, so that every epoch has the same batches.")
    if batcher is None:
        return altered(given, sampler=ordered)
    batcher = copy.copy(batcher)
    batcher.sampler = ordered
    if given.batch_sampler is None:
        return altered(given, sampler=batcher)
    return altered(given, sampler=ordered, batch_sampler=batcher)


def _in_order(sampler: Any, dataset: Any) -> Any:
    if isinstance(sampler, (data.SequentialSampler, list, tuple, range)):
        return sampler
    if isinstance(sampler, data.SubsetRandomSampler):  # The other samples may be the validation set.
        return list(sampler.indices)
    if not isinstance(sampler, data.DistributedSampler):
        return data.SequentialSampler(dataset)
    if sampler.shuffle:
        sampler = copy.copy(sampler)
        sampler.shuffle = False
    return sampler
