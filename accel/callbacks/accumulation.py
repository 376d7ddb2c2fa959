"""Changing the accumulation from epoch to epoch."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from accel.callbacks.base import Callback
from accel.errors import MisconfigurationException

if TYPE_CHECKING:
    from accel.trainer.module import Module
    from accel.trainer.trainer import Trainer


class GradientAccumulationScheduler(Callback):
    """Changes the accumulation from epoch to epoch, in place of `accumulate_grad_batches` and `global_batch_size`.

    Args:
        scheduling: `{0: 8, 4: 2}` takes 8 batches for a step from epoch 0, and 2 from epoch 4. Before the first entry
            it takes 1.

    Attributes:
        epochs: The epochs that have an entry, in order from 0.
    """

    def __init__(self, scheduling: Mapping[int, int]) -> None:
        if not isinstance(scheduling, Mapping) or not scheduling:
            raise TypeError(f"scheduling maps epochs to numbers of batches, as in {{0: 4, 2: 1}}, not {scheduling!r}.")
        for epoch, batches in scheduling.items():
            if not isinstance(epoch, int) or not isinstance(batches, int) or epoch < 0 or batches < 1:
                raise MisconfigurationException(
                    f"scheduling has {epoch!r}: {batches!r}. Use whole numbers: epochs from 0, and batches from 1."
                )
        self.scheduling = {0: 1, **scheduling}
        self.epochs = sorted(self.scheduling)
        self._latest = 1

    def going_to_accumulate_grad_batches(self) -> bool:
        """Whether any step takes more than one batch."""
        return max(self.scheduling.values()) > 1

    def get_accumulate_grad_batches(self, epoch: int) -> int:
        """The batches in a step of this epoch."""
        return self.scheduling[max(start for start in self.epochs if start <= epoch)]

    def on_train_start(self, trainer: "Trainer", pl_module: "Module") -> None:
        if not pl_module.automatic_optimization:
            raise RuntimeError(
                "GradientAccumulationScheduler needs automatic optimization. Call optimizer.step() when it is due."
            )
        if trainer.global_batch_size or trainer.accumulate_grad_batches not in (1, self._latest):
            given = "global_batch_size" if trainer.global_batch_size else "accumulate_grad_batches"
            raise MisconfigurationException(f"GradientAccumulationScheduler cannot go with `{given}`. Drop one.")
        self.on_train_epoch_start(trainer, pl_module)  # An epoch that is resumed has no start.

    def on_train_epoch_start(self, trainer: "Trainer", pl_module: "Module") -> None:
        trainer.accumulate_grad_batches = self._latest = self.get_accumulate_grad_batches(trainer.current_epoch)
