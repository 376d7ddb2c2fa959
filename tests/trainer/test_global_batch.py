import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from accel.callbacks import ModelCheckpoint
from accel.errors import MisconfigurationException
from accel.loggers import CSVLogger
from accel.testing import verify
from tests import toys
from tests.trainer import global_batches as runs
from tests.trainer.global_batches import fitted, loader, plain


@pytest.mark.parametrize(
    "check", [runs.check_weights_and_counts, runs.check_limits_count_steps, runs.check_resume_inside_a_step]
)
def test_one_rank(check):
    check(1)


@pytest.mark.parametrize("ranks", [pytest.param(2, marks=pytest.mark.slow), pytest.param(3, marks=pytest.mark.slow)])
def test_several_ranks_and_resuming_between_them_and_one(ranks):
    fitted(loader(8), max_steps=2).trainer.save_checkpoint("one.ckpt")
    environment = {**os.environ, "PYTHONPATH": str(Path(toys.__file__).parents[1])}
    command = [sys.executable, "-m", runs.__name__, str(ranks)]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr[-4000:]
    toys.assert_same_weights(fitted(loader(16), ckpt_path="many.ckpt"), plain(), 1e-6)


@pytest.mark.parametrize(("before", "after", "step"), [(2, 8, 3), (16, 1, 7), (4, 16, 5)])
def test_resuming_at_another_batch_size(before, after, step):
    fitted(loader(before), max_steps=step).trainer.save_checkpoint("stopped.ckpt")
    toys.assert_same_weights(fitted(loader(after), ckpt_path="stopped.ckpt"), plain(), 1e-6)


def test_a_run_without_a_global_batch_size_inherits_no_accumulation():
    fitted(loader(2), max_epochs=1).trainer.save_checkpoint("stopped.ckpt")
    resumed = fitted(loader(16), ckpt_path="stopped.ckpt", global_batch_size=None)
    toys.assert_same_weights(resumed, plain(), 1e-6)


def test_gradients_of_another_window_are_refused():
    fitted(loader(8), global_batch_size=None, accumulate_grad_batches=3, callbacks=runs.SaveAt(2, "inside.ckpt"))
    with pytest.raises(MisconfigurationException, match="middle of an optimizer step"):
        fitted(loader(8), ckpt_path="inside.ckpt")


def test_logs_and_max_steps_count_steps():
    class Logging(toys.Regression):
        def training_step(self, batch):
            self.log("loss", loss := self.loss(batch))
            return loss

    logger = CSVLogger(".")
    toys.fitted(
        Logging(), loader(4), global_batch_size=16, logger=logger, log_every_n_steps=2, max_steps=7, max_epochs=2
    )
    assert len(Path(logger.log_dir, "metrics.csv").read_text().splitlines()) == 1 + 3


class Manual(toys.Regression):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


class Meddling(toys.Regression):
    def on_train_epoch_start(self):
        self.trainer.accumulate_grad_batches = 7


@pytest.mark.parametrize(
    ("model", "batches", "arguments", "message"),
    [
        (toys.Regression, loader(5), {}, r"\[1, 2, 3, 4, 6, 12\], or global_batch_size=10 or 15"),
        (toys.Regression, loader(4), {"accumulate_grad_batches": 2}, "accumulate_grad_batches=1"),
        (toys.Regression, loader(4), {"global_batch_size": 0}, "whole number from 1"),
        (toys.Regression, list(loader(4)), {}, "list has no `batch_size`"),
        (toys.Regression, DataLoader(toys.dataset(), batch_sampler=[[0], [1, 2]]), {}, "no `batch_size`"),
        (toys.Regression, [loader(4), loader(4)], {}, "there are several"),
        (Manual, loader(4), {}, r"a batch size out of \[12\]"),
        (Meddling, loader(4), {}, "A hook changed"),
    ],
)
def test_conflicts_are_refused_with_what_works(model, batches, arguments, message):
    with pytest.raises(MisconfigurationException, match=message):
        toys.fitted(model(), batches, **{"global_batch_size": 12, **arguments})


def test_manual_optimization_where_nothing_is_accumulated():
    model = toys.fitted(Manual(), toys.loader(), global_batch_size=8)
    toys.assert_same_weights(model, toys.plain_fit(toys.Regression(), toys.loader()), 1e-6)


def test_an_iterable_dataset():
    model = fitted(DataLoader(toys.Rows(list(toys.dataset())), 4))
    toys.assert_same_weights(model, plain(batches=toys.loader(batch_size=16)), 1e-6)


def test_a_short_batch_in_mid_epoch_is_reported():
    class Buckets(list):
        batch_size = 2

    with pytest.warns(UserWarning, match="gave 1 samples in place of 2"):
        fitted(DataLoader(toys.dataset(), batch_sampler=Buckets([[0, 1], [2], [3, 4]])))


@pytest.mark.parametrize("batch_size", [2, 16])
def test_drop_last_leaves_the_loaders_generator_where_a_plain_loop_does(batch_size):
    def own(size):
        return loader(size, drop_last=True, generator=torch.Generator().manual_seed(0))

    expected = plain(batches=own(16))
    toys.assert_same_weights(fitted(own(batch_size), callbacks=runs.SaveAt(3, "early.ckpt")), expected, 1e-6)
    toys.assert_same_weights(fitted(own(batch_size), ckpt_path="early.ckpt"), expected, 1e-6)


@pytest.mark.parametrize("step", [1, 2])
def test_a_plateau_schedule_keeps_its_frequency_when_a_resume_begins_with_validation(step):
    class Plateau(toys.Validated):
        def configure_optimizers(self):
            optimizer = toys.sgd(self.parameters())
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
            schedule = {"scheduler": scheduler, "interval": "step", "frequency": 2, "monitor": "val_loss"}
            return {"optimizer": optimizer, "lr_scheduler": schedule}

    def run(batch_size, path=None, **arguments):
        arguments.update(global_batch_size=16, val_check_interval=1)
        return toys.fitted(Plateau(), loader(batch_size), toys.loader(4), path, **arguments)

    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
    whole = run(16, callbacks=saver, enable_checkpointing=True)
    toys.assert_same_weights(run(8, f"step={step}.ckpt"), whole, 1e-6)


@pytest.mark.slow
def test_verify_judges_a_program_with_a_global_batch_size():
    report = verify(toys.Regression, partial(loader, 4), lambda: {"global_batch_size": 16, "max_epochs": 2})
    assert {check.status for check in report.checks if check.name != "ranks"} == {"pass"}
