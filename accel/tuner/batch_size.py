"""The search for the largest batch that fits in the device's memory."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.data import DataLoader

from accel.data.loaders import flatten
from accel.data.sources import length_of
from accel.engine.memory import is_out_of_memory
from accel.errors import MisconfigurationException
from accel.notices import notice
from accel.trainer.trainer import Trainer
from accel.tuner.attribute import Attribute
from accel.tuner.trials import StopAfter, Trials

SPLITS = {"fit": "train", "validate": "val", "test": "test", "predict": "predict"}


class SizeTrials:
    def __init__(self, trials: Trials, attribute: Attribute, method: str, steps: int, val_dataloaders: Any) -> None:
        self._trials, self._attribute, self._method, self._steps = trials, attribute, method, steps
        self._val_dataloaders = val_dataloaders
        self._loader_sizes: dict[int, list[int | None]] = {}
        self.samples: int | None = None
        """The length of the longest dataset, once a trial has shown it."""

    def fits(self, size: int) -> bool:
        callbacks: list[Any] = [StopAfter(self._steps)] if self._method == "fit" else []
        with self._trials.trial(callbacks, self._val_dataloaders) as (trainer, module):
            with self._attribute.set_to(size, module):
                try:
                    self._run(trainer, module, size)
                    fits = True
                except (RuntimeError, MemoryError) as error:
                    if not is_out_of_memory(error):
                        raise
                    fits = False
            self._look_at_loaders(trainer, size)
            if fits and self._method == "fit" and not trainer.global_step:
                raise MisconfigurationException(
                    f"A trial in batches of {size} took no optimizer step, so it says nothing about memory. "
                    "Lower init_val or max_val."
                )
        notice(f"Batch size {size} {'fits' if fits else 'runs out of memory'}.")
        return fits

    def _run(self, trainer: Trainer, module: Any, size: int) -> None:
        if self._method != "fit":
            setattr(trainer, f"limit_{SPLITS[self._method]}_batches", self._steps)
            options = {"return_predictions": False} if self._method == "predict" else {"verbose": False}
            getattr(trainer, self._method)(module, **options)
            return
        trainer.limit_val_batches = trainer.limit_val_batches and self._steps
        if trainer.global_batch_size:
            # Two batches in a step take the memory of any larger number.
            trainer.global_batch_size = min(trainer.global_batch_size, 2 * size)
            trainer.limit_train_batches = self._steps
        else:
            trainer.limit_train_batches = self._steps * trainer.accumulate_grad_batches
        trainer.fit(module, val_dataloaders=self._val_dataloaders, datamodule=self._trials.datamodule)

    def _look_at_loaders(self, trainer: Trainer, size: int) -> None:
        given = trainer.run_state.data.loaders.get(SPLITS[self._method])
        loaders = [loader for loader in flatten(given) if isinstance(loader, DataLoader)]
        lengths = [length_of(loader.dataset) for loader in loaders]
        if lengths and all(lengths):
            self.samples = max(length or 0 for length in lengths)
        sizes = [loader.batch_size for loader in loaders]
        if sizes and all(sizes) and size not in sizes and sizes in self._loader_sizes.values():
            raise MisconfigurationException(
                f"The loader keeps its batch size {sizes[0]} when `{self._attribute.name}` changes. Build it from that "
                f"attribute, inside `{SPLITS[self._method]}_dataloader`."
            )
        self._loader_sizes[size] = sizes


def largest(
    allowed: Sequence[int], first: int, fits: Callable[[int], bool], bound: Callable[[], int], bisects: bool, most: int
) -> int:
    """Double until a size fails, and with `bisects` go on between the last two. Ends after `most` sizes that fit.

    `allowed` is sorted, and `bound` gives the largest size worth trying. Returns 0 if none fits.
    """
    good, bad, target = 0, None, first
    while most:
        start = bisect_right(allowed, good)
        end = bisect_right(allowed, min(bound(), bad - 1) if bad else bound())
        if start >= end:
            break
        size = allowed[min(max(bisect_right(allowed, target) - 1, start), end - 1)]
        if fits(size):
            good, most = size, most - 1
        else:
            bad = size
        if good and bad and not bisects:
            break
        target = (good + bad) // 2 if bad else 2 * good
    return good
