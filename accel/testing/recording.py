"""Recording a program's own run, to compare it bit for bit with another."""

from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from accel import Callback, Module, Trainer
from accel.callbacks import Checkpoint
from accel.testing.attributes import attributes_of, checksum, checksums, describe
from accel.testing.records import Event, Job, Record

EPOCHS, STEPS = 5, 25


class Recorder(Callback):
    """It stands first among the callbacks, and ends the run after `EPOCHS` epochs, or `STEPS` steps of uncut ones."""

    def __init__(self, job: Job, record: Record) -> None:
        self._job, self._record = job, record
        self._place = (0, 0, 0)

    def _add(self, kind: str, values: dict[str, Any]) -> None:
        self._record.events.append(Event(*self._place, kind, values))

    def on_train_batch_start(self, trainer: Trainer, pl_module: Module, batch: Any, batch_idx: int) -> None:
        self._place = trainer.global_step, trainer.current_epoch, batch_idx
        values = checksums(batch, "batch")
        if trainer.world_size > 1 and not self._record.attributes:
            marks = pl_module.all_gather(torch.tensor(int(describe(values)[-6:], 16)))
            self._record.ranks_read_alike = (
                bool(values) and not trainer.is_last_batch and len(marks.cpu().unique()) == 1
            )
        self._record.attributes[trainer.current_epoch, batch_idx] = attributes_of(trainer)
        if not self._record.events and not self._job.resumes:
            self.add_weights(pl_module, "initial value")
        self._add("batch", values)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Module, optimizer: Optimizer) -> None:
        own = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        named = [(name, each.grad) for name, each in pl_module.named_parameters() if id(each) in own]
        self._add("gradient", {name: checksum(gradient) for name, gradient in named if gradient is not None})
        groups = enumerate(optimizer.param_groups)
        self._add("option", {f"param_groups[{index}]['lr']": describe(group.get("lr")) for index, group in groups})

    def after_batch(self, trainer: Trainer, module: Module) -> None:
        if trainer.global_step != self._place[0]:
            self._record.steps.append((*self._place[1:], trainer.is_last_batch))
            self.add_weights(module)
        # A stream that has turned out to end gets more steps, to show what its later epochs do.
        epochs = min(3, 1 + trainer.current_epoch + trainer.is_last_batch)
        if not self._job.cuts_epochs and trainer.global_step >= STEPS * epochs:
            trainer.should_stop = True

    def after_epoch(self, trainer: Trainer) -> None:
        self._add("metric", {name: describe(value) for name, value in trainer.callback_metrics.items()})
        if trainer.current_epoch + 1 >= EPOCHS:
            trainer.should_stop = True

    def add_weights(self, module: Module, kind: str = "value") -> None:
        state = module.state_dict()
        self._add(
            kind, {name: checksum(each) if torch.is_tensor(each) else describe(each) for name, each in state.items()}
        )


class Saver(Checkpoint):
    """As a `Checkpoint` it runs after all other hooks, where a signal would stop the run."""

    def __init__(self, job: Job, record: Record, recorder: Recorder, path: Path) -> None:
        self._job, self._record, self._recorder, self._path = job, record, recorder, path

    def on_train_batch_end(self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._recorder.after_batch(trainer, pl_module)
        if (trainer.current_epoch, batch_idx) == self._job.save_after:
            self._record.saved_at = len(self._record.events)
            trainer.save_checkpoint(self._path)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        self._recorder.after_epoch(trainer)
