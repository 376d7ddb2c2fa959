"""Where a run stands: plain counters and flags."""

from dataclasses import dataclass


@dataclass
class TrainerState:
    fn: str | None = None
    """"fit", "validate", "test" or "predict"."""
    stage: str | None = None
    """"train", "sanity_check", "validate", "test" or "predict"."""
    status: str = "initializing"
    """Then "running", and "finished" or "interrupted"."""

    @property
    def finished(self) -> bool:
        return self.status == "finished"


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
