"""Where a run stands: plain counters and flags."""

from dataclasses import asdict, dataclass
from typing import Any

from accel.notices import notice


@dataclass
class Progress:
    """Checkpoints hold these fields under these names."""

    epoch: int = 0
    global_step: int = 0
    """Optimizer steps. Under manual optimization each optimizer's steps count."""
    rounds_stepped: int = 0
    """Closed accumulation windows: the step under which the loggers file a row."""
    total_batches: int = 0
    batch_idx: int = 0
    """The batches that this rank has finished in this epoch."""
    position: int = 0
    """The batches taken from the loader in this epoch: by all ranks together where they are dealt."""
    epoch_started: bool = False
    is_last_batch: bool = False
    validation_due: bool = False
    epoch_finished: bool = False

    def next_epoch(self) -> None:
        self.epoch += 1
        self.restart_epoch()

    def restart_epoch(self) -> None:
        self.batch_idx = self.position = 0
        self.epoch_started = self.is_last_batch = self.validation_due = self.epoch_finished = False

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(asdict(Progress(**state)))
        if self.epoch_finished:
            self.next_epoch()


def progress_in_lightning(checkpoint: dict[str, Any]) -> Progress:
    loop, step = checkpoint.get("loops", {}).get("fit_loop", {}), checkpoint.get("global_step", 0)
    epochs = loop.get("epoch_progress", {}).get("current", {})
    batches = loop.get("epoch_loop.batch_progress", {})
    epoch = epochs.get("processed", checkpoint.get("epoch", 0))
    if epochs.get("started", epoch) > epoch:
        if batches.get("is_last_batch"):
            epoch += 1
        else:
            notice(f"Lightning saved this in epoch {epoch} without its place in the data: that epoch restarts.")
    return Progress(epoch, step, step, batches.get("total", {}).get("processed", step))
