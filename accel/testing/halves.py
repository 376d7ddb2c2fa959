"""A few of a program's batches, each as a whole and as two halves with the same samples."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from accel.testing.attributes import checksums, parts

BATCHES = 4


class Cut(NamedTuple):
    whole: Any
    first: Any
    second: Any


class CannotCut(Exception):
    pass


def cut(given: Any) -> tuple[list[Cut], bool]:
    """Also returns whether tensors were sliced, on the guess that their first dimension counts samples."""
    if isinstance(given, Mapping) or (isinstance(given, (list, tuple)) and given and _is_loader(given[0])):
        each, sliced = zip(*map(cut, given.values() if isinstance(given, Mapping) else given), strict=True)
        shape = (lambda batches: dict(zip(given, batches, strict=True))) if isinstance(given, Mapping) else list
        return [Cut(*map(shape, zip(*cuts, strict=True))) for cuts in zip(*each, strict=False)], any(sliced)
    if (
        isinstance(given, DataLoader)
        and type(given).__iter__ is DataLoader.__iter__
        and given.batch_sampler is not None
    ):
        # A dataset may need its workers, and a collate function may refuse another number of samples.
        with suppress(Exception):
            if cuts := _from_samples(list(islice(_groups(given), BATCHES)), given.collate_fn):
                return cuts, False
    if cuts := [each for each in map(_sliced, islice(given, BATCHES)) if each]:
        return cuts, True
    raise CannotCut("its batches cannot be cut in two: it is not clear where their samples are, or they have only one")


def _is_loader(thing: Any) -> bool:
    return isinstance(thing, DataLoader) or (isinstance(thing, Iterable) and not hasattr(thing, "__getitem__"))


def _groups(loader: DataLoader) -> Iterator[list[Any]]:
    """The samples of each batch, in an even number. Batches of one sample are joined."""
    if isinstance(loader.dataset, IterableDataset):
        raw = DataLoader(loader.dataset, loader.batch_size, collate_fn=_as_they_are)
    else:
        raw = DataLoader(loader.dataset, batch_sampler=loader.batch_sampler, collate_fn=_as_they_are)
    group: list[Any] = []
    for samples in raw:
        if not isinstance(samples, list):
            raise CannotCut("the dataset collates its own batches")
        group += samples
        if len(group) > 1:
            yield group[: len(group) // 2 * 2]
            group = []


def _as_they_are(samples: Any) -> Any:
    return samples


def _from_samples(groups: list[list[Any]], collate: Any) -> list[Cut]:
    cuts = [_collated(samples, collate) for samples in groups]
    # A sampler may batch samples of one length, whose halves never differ in weight. So every other cut joins
    # halves of two batches, if the collate function takes that.
    for index in range(1, len(groups), 2):
        size = min(len(groups[index - 1]), len(groups[index])) // 2
        with suppress(Exception):
            cuts[index] = _collated(groups[index - 1][-size:] + groups[index][:size], collate)
    return cuts


def _collated(samples: list[Any], collate: Any) -> Cut:
    middle = len(samples) // 2
    # Copies, because a collate function may change its samples.
    whole, again, first, second = (
        collate([apply_to_collection(sample, Tensor, Tensor.clone, allow_frozen=True) for sample in chosen])
        for chosen in (samples, samples, samples[:middle], samples[middle:])
    )
    marks = checksums(whole, "")
    if marks != checksums(again, "") or (marks and marks == checksums(first, "")):
        raise CannotCut("the collate function draws random numbers, or leaves samples out")
    return Cut(whole, first, second)


def _sliced(batch: Any) -> Cut | None:
    sizes = {len(part) for _, part in parts(batch, "") if isinstance(part, Tensor) and part.dim()}
    if len(sizes) != 1 or not (middle := sizes.pop() // 2):
        return None

    def rows(start: int, stop: int) -> Any:
        return apply_to_collection(batch, Tensor, lambda each: (each[start:stop] if each.dim() else each).clone())

    halves = Cut(rows(0, 2 * middle), rows(0, middle), rows(middle, 2 * middle))
    return None if _shapes(halves.first, 0) == _shapes(batch, 0) else halves


def _shapes(batch: Any, first_dimension: int) -> list[tuple[int, ...]]:
    return [tuple(part.shape[first_dimension:]) for _, part in parts(batch, "") if isinstance(part, Tensor)]


def is_padded(cuts: list[Cut]) -> bool:
    """Whether a sample's shape depends on its batch."""
    return any(_shapes(each.whole, 1) != _shapes(half, 1) for each in cuts for half in each[1:])


class StandIn(list):
    """A list of batches that answers for the loader, since hooks may reach for its dataset or sampler."""

    def __init__(self, batches: Iterable[Any], loader: Any) -> None:
        super().__init__(batches)
        for name in ("dataset", "sampler", "batch_size"):
            if hasattr(loader, name):
                setattr(self, name, getattr(loader, name))
