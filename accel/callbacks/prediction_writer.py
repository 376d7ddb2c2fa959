"""Writing predictions out as they are made."""

from collections.abc import Sequence
from enum import Enum
from typing import TYPE_CHECKING, Any, Literal

from accel.callbacks.base import Callback
from accel.errors import MisconfigurationException

if TYPE_CHECKING:
    from accel.trainer.module import Module
    from accel.trainer.trainer import Trainer


class WriteInterval(str, Enum):
    """When a prediction writer writes."""

    BATCH, EPOCH, BATCH_AND_EPOCH = "batch", "epoch", "batch_and_epoch"

    @property
    def on_batch(self) -> bool:
        return "batch" in self.value

    @property
    def on_epoch(self) -> bool:
        return "epoch" in self.value


class BasePredictionWriter(Callback):
    """Subclass it to write predictions out. Each rank is given its own share, and no sample is in two.

    The indices that it passes are empty, with a warning, for a list of batches, an iterable dataset, or a
    DataLoader with an `__iter__` of its own.

    Args:
        write_interval: "batch" calls `write_on_batch_end`, "epoch" calls `write_on_epoch_end`, and "batch_and_epoch"
            both.

    Attributes:
        interval: `write_interval`, as an enum with `on_batch` and `on_epoch`.
    """

    def __init__(self, write_interval: Literal["batch", "epoch", "batch_and_epoch"] = "batch") -> None:
        if write_interval not in list(WriteInterval):
            raise MisconfigurationException(
                f"write_interval is 'batch', 'epoch' or 'batch_and_epoch', not {write_interval!r}."
            )
        self.interval = WriteInterval(write_interval)

    def write_on_batch_end(
        self,
        trainer: "Trainer",
        pl_module: "Module",
        prediction: Any,
        batch_indices: Sequence[int] | None,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int,
    ) -> None:
        """Write one batch's prediction. `batch_indices` are the places of its samples in the dataset."""
        raise NotImplementedError(f"{type(self).__name__} does not define `write_on_batch_end`.")

    def write_on_epoch_end(
        self, trainer: "Trainer", pl_module: "Module", predictions: Sequence[Any], batch_indices: Sequence[Any]
    ) -> None:
        """Write all of this rank's predictions.

        `batch_indices` is by loader, batch and sample. `predictions` is by loader only if there are several.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define `write_on_epoch_end`.")

    def on_predict_batch_end(
        self, trainer: "Trainer", pl_module: "Module", outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self.interval.on_batch:
            indices = trainer.predict_loop.current_batch_indices
            self.write_on_batch_end(trainer, pl_module, outputs, indices, batch, batch_idx, dataloader_idx)

    def on_predict_epoch_end(self, trainer: "Trainer", pl_module: "Module") -> None:
        if self.interval.on_epoch:
            made = trainer.predict_loop
            self.write_on_epoch_end(trainer, pl_module, made.predictions, made.epoch_batch_indices)
