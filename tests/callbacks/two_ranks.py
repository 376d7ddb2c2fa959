"""Callbacks on two ranks whose scores and clocks disagree. Each rank writes down what it decided."""

import json
import os
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

from accel import Callback
from accel.callbacks import EarlyStopping, ModelCheckpoint, RichProgressBar, cadence, timer
from accel.errors import CheckpointError
from tests.callbacks.runs import Scripted, batches, trainer_with


class OwnScore(Callback):
    def on_validation_end(self, trainer, pl_module):
        epoch = trainer.current_epoch
        trainer.callback_metrics["own"] = -epoch if trainer.global_rank else [3, 1, 2, 2, 2, 2][epoch]


class OwnClock(Callback):
    """A batch takes a second on rank 0 and three on rank 1."""

    now = 0.0

    def on_train_batch_start(self, trainer, *_):
        self.now += 1 + 2 * trainer.global_rank


def run(*callbacks, length=4, **arguments):
    trainer = trainer_with(*callbacks, devices=2, **arguments)
    trainer.fit(Scripted(), batches(length), batches(2))
    return trainer


def main():
    seen = {}
    best = ModelCheckpoint(filename="{own:.0f}", monitor="own", save_last="link")
    trainer = run(OwnScore(), EarlyStopping("own", patience=2), best, RichProgressBar(), max_epochs=6)
    seen["scores"] = [trainer.current_epoch, os.path.relpath(best.best_model_path), trainer.logger.version]

    clock = OwnClock()
    cadence.time = timer.time = SimpleNamespace(monotonic=lambda: clock.now)
    by_time = ModelCheckpoint("timed", "{step}", "step", save_top_k=-1, train_time_interval=timedelta(seconds=40))
    looks = set()

    class Looks(Callback):
        def on_train_batch_start(self, *_):
            looks.add(by_time._alarm._next_look)

    trainer = run(clock, by_time, Looks(), length=1000, max_time={"seconds": 100}, log_every_n_steps=1000)
    seen["clocks"] = [sorted(map(os.path.basename, by_time.best_k_models)), trainer.global_step, len(looks)]

    Path("file").touch()
    blocked = ModelCheckpoint("file/folder")
    try:
        run(blocked)
    except CheckpointError:
        seen["failure"] = blocked.best_model_path
    Path(f"rank{trainer.global_rank}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main()
