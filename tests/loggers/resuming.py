"""A run that crashes some steps after its checkpoint, and is resumed with a new logger."""

import pytest

from accel import Callback
from accel.callbacks import ModelCheckpoint
from tests.callbacks.runs import fit

EXPECTED = {"loss": list(range(12)), "score": [3, 7, 11]}


class Crash(Callback):
    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if trainer.global_step == 5:
            raise KeyError("crash")


def crash_and_resume(make_logger, every):
    """With `every=4` the checkpoint falls between a step's training row and its validation row."""
    with pytest.raises(KeyError, match="crash"):
        fit(Crash(), ModelCheckpoint(every_n_train_steps=every), logger=make_logger(), max_epochs=3)
    return fit(ModelCheckpoint(every_n_train_steps=every), logger=make_logger(), max_epochs=3, ckpt_path="last").logger
