"""`trainer.fit_loop`: the Trainer's limits and counters, where Lightning keeps them. Nothing is stored here."""

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from accel.errors import MisconfigurationException

if TYPE_CHECKING:
    from accel.trainer.trainer import Trainer


def _limit(name: str) -> Any:
    return property(lambda view: getattr(view.trainer, name), lambda view, value: setattr(view.trainer, name, value))


class _View:
    __slots__ = ("progress", "trainer")  # So an assignment that would change nothing is an error.

    def __init__(self, trainer: "Trainer") -> None:
        self.trainer, self.progress = trainer, trainer.run_state.progress

    def __getattr__(self, name: str) -> NoReturn:
        known = ", ".join(each for each in dir(type(self)) if each[0] != "_" and each not in _View.__slots__)
        raise AttributeError(f"This part of accel's `fit_loop` has no {name!r}, only {known}.")


class Counts(NamedTuple):
    ready: int
    started: int
    processed: int
    completed: int


class BatchProgress(NamedTuple):
    current: Counts
    total: Counts
    is_last_batch: bool


class EpochCounts(_View):
    __slots__ = ()

    @property
    def ready(self) -> int:
        return self.progress.epoch + self.progress.epoch_started

    started = ready

    @property
    def completed(self) -> int:
        return self.progress.epoch

    @completed.setter
    def completed(self, epoch: int) -> None:
        if self.trainer.state.status == "running" and self.progress.epoch_started:
            raise MisconfigurationException("The epoch cannot be set while one is running. Set it before `fit`.")
        self.progress.epoch = epoch

    processed = completed

    def reset(self) -> None:
        """Makes the next `fit` count its epochs from 0."""
        self.completed = 0


class EpochProgress(_View):
    __slots__ = ()

    @property
    def current(self) -> EpochCounts:
        return EpochCounts(self.trainer)

    total = current

    def reset(self) -> None:
        self.current.reset()

    reset_on_run = reset


class ValidationLoop(_View):
    __slots__ = ()

    @property
    def _data_source(self) -> SimpleNamespace:
        """GluonTS asks this whether there is validation data."""
        return SimpleNamespace(is_defined=lambda: self.trainer.run_state.data.has("val"))

    @property
    def _has_run(self) -> bool:
        """Lightning's ModelCheckpoint asks this before it calls a missing metric an error."""
        return any(origin.validation for origin in self.trainer.run_state.metrics.origins.values())


class EpochLoop(_View):
    __slots__ = ()
    max_steps, min_steps = _limit("max_steps"), _limit("min_steps")

    def _should_check_val_epoch(self) -> bool:
        """Lightning's progress bars ask this for their totals."""
        every = self.trainer.check_val_every_n_epoch
        return self.trainer.enable_validation and (every is None or (self.progress.epoch + 1) % every == 0)

    @property
    def val_loop(self) -> ValidationLoop:
        return ValidationLoop(self.trainer)

    @property
    def global_step(self) -> int:
        return self.progress.global_step

    @property
    def _batches_that_stepped(self) -> int:
        """Loggers' callbacks read the step of a row here. A batch counts once its hooks and validation are over."""
        progress, loop = self.progress, self.trainer.run_state.fit
        is_ending = loop is not None and (loop.running_batch == progress.batch_idx - 1 or progress.validation_due)
        return progress.rounds_stepped - bool(loop and is_ending and not loop.window.batches)

    @property
    def batch_idx(self) -> int:
        """The index of the running batch, or else of the last one."""
        return self.batch_progress.current.ready - 1

    @property
    def total_batch_idx(self) -> int:
        return self.batch_progress.total.ready - 1

    @property
    def batch_progress(self) -> BatchProgress:
        progress, loop = self.progress, self.trainer.run_state.fit
        # A batch is counted before its `on_train_batch_end`, and is complete after it.
        index = loop.running_batch if loop else None
        ahead, behind = index == progress.batch_idx, index == progress.batch_idx - 1

        def counts(done: int) -> Counts:
            return Counts(done + ahead, done + ahead, done, done - behind)

        return BatchProgress(counts(progress.batch_idx), counts(progress.total_batches), progress.is_last_batch)


class FitLoop(_View):
    __slots__ = ()
    max_epochs, min_epochs = _limit("max_epochs"), _limit("min_epochs")
    max_steps, min_steps = _limit("max_steps"), _limit("min_steps")

    @property
    def epoch_loop(self) -> EpochLoop:
        return EpochLoop(self.trainer)

    @property
    def epoch_progress(self) -> EpochProgress:
        return EpochProgress(self.trainer)

    @property
    def batch_idx(self) -> int:
        return self.epoch_loop.batch_idx

    @property
    def total_batch_idx(self) -> int:
        return self.epoch_loop.total_batch_idx

    @property
    def max_batches(self) -> float:
        return self.trainer.num_training_batches

    def setup_data(self) -> None:
        """Ask for the training loader now, so that `train_dataloader` and `num_training_batches` are known."""
        self.trainer.run_state.data.streams("train")
