"""A fixed number of samples in each optimizer step, whatever the loader's batch size and the number of ranks."""

from typing import Any, NamedTuple

from accel.data.combined import CombinedLoader, is_collection
from accel.distributed.communicator import Communicator
from accel.errors import MisconfigurationException


class GlobalBatch(NamedTuple):
    samples: int
    batch_size: int
    window: int
    """The batches in a step: those of all replicas where they are dealt, else those of each."""
    drop_last: bool


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, int(number**0.5) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def split_global_batch(samples: int, loader: Any, dealt: bool, communicator: Communicator) -> GlobalBatch:
    """All ranks call this together."""
    if is_collection(loader) or isinstance(loader, CombinedLoader):
        raise MisconfigurationException(
            "global_batch_size counts the samples of one training loader, and there are several. Join their datasets "
            "in one loader, or use accumulate_grad_batches."
        )
    batcher = getattr(loader, "batch_sampler", None)
    batcher = loader if batcher is None else batcher
    sizes: set[Any] = set(communicator.gather("the loaders' batch sizes", getattr(batcher, "batch_size", None)))
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        raise MisconfigurationException(
            f"global_batch_size needs the loader's batch size, and this {type(batcher).__name__} has no `batch_size`. "
            "Use a DataLoader with a batch_size, give it that attribute, or use accumulate_grad_batches."
        )
    if len(sizes) > 1:
        raise MisconfigurationException(f"global_batch_size needs one batch size on all ranks, not {sorted(sizes)}.")
    size, readers = sizes.pop(), 1 if dealt else communicator.topology.replicas
    if samples % (size * readers):
        raise MisconfigurationException(_does_not_divide(samples, size, readers))
    return GlobalBatch(samples, size, samples // (size * readers), getattr(batcher, "drop_last", False) is True)


def _does_not_divide(samples: int, size: int, readers: int) -> str:
    unit = size * readers
    below = samples - samples % unit
    ways = [f"global_batch_size={' or '.join(str(each) for each in (below, below + unit) if each)}"]
    if samples % readers == 0:
        ways.insert(0, f"a batch size out of {divisors(samples // readers)}")
    if readers == 1:
        return f"The loader's batch size {size} does not divide global_batch_size={samples}. Use {', or '.join(ways)}."
    return (
        f"Each of {readers} ranks reads its own batches of {size}, and {unit} does not divide "
        f"global_batch_size={samples}. Use {', or '.join(ways)}. A map-style dataset without a DistributedSampler "
        "works on any number of ranks."
    )
