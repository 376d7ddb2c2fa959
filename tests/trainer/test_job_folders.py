import re
import shutil
import signal
from pathlib import Path

import pytest
import torch

import accel
from accel.callbacks import ModelCheckpoint
from accel.errors import CheckpointError
from tests.cluster.job import Model, weights_of

ARGUMENTS = {"accelerator": "cpu", "precision": "64-true", "enable_progress_bar": False, "enable_model_summary": False}
LAYOUTS = {
    "a folder for each log": lambda: {},
    "no logger": lambda: {"logger": False},
    "one dirpath": lambda: {"callbacks": [ModelCheckpoint("saved", save_last=True)]},
    "no ModelCheckpoint": lambda: {"enable_checkpointing": False},
}


class Preempted(Model):
    def on_train_batch_start(self, batch, batch_idx):
        super().on_train_batch_start(batch, batch_idx)
        if self.global_step == 1:
            signal.raise_signal(signal.SIGTERM)


def fit(kind, task, ckpt_path="last", **arguments):
    torch.manual_seed(task)
    model = kind(rate=0.01 * (task + 1))
    accel.Trainer(max_steps=4, **ARGUMENTS, **arguments).fit(model, ckpt_path=ckpt_path)
    return model


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tasks_of_an_array_resume_their_own_runs(monkeypatch, layout):
    unbroken = [weights_of(fit(Model, task, default_root_dir=f"alone/{task}")) for task in range(2)]
    for task in range(2):
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", str(task))
        with pytest.raises(SystemExit):
            fit(Preempted, task, default_root_dir="shared", **LAYOUTS[layout]())
    for task in range(2):
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", str(task))
        model = fit(Model, task, default_root_dir="shared", **LAYOUTS[layout]())
        assert (model.first_step, weights_of(model)) == (2, unbroken[task])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_task_goes_on_from_the_only_run_that_was_in_no_array(monkeypatch, layout):
    with pytest.raises(SystemExit):
        fit(Preempted, 0, **LAYOUTS[layout]())
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "3")
    with pytest.warns(UserWarning, match="records no task"):
        assert fit(Model, 0, **LAYOUTS[layout]()).first_step == 2
    assert not list(Path().rglob("task_3"))


def test_a_task_can_be_given_one_of_several_runs(monkeypatch):
    for task in range(2):
        with pytest.raises(SystemExit):
            fit(Preempted, task, None)
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "1")
    with pytest.raises(CheckpointError, match="2 folders") as caught:
        fit(Model, 1)
    Path(re.search(r"write 1 into (\S+)\. ", str(caught.value))[1]).write_text("1\n")
    assert fit(Model, 1).first_step == 2


class Swept(Preempted):
    def __init__(self, rate):
        super().__init__(rate)
        self.save_hyperparameters("rate")


@pytest.mark.parametrize(
    ("kind", "layout", "outcomes"),
    [
        (Preempted, "a folder for each log", [(0, "2 folders"), (1, "2 folders")]),
        (Swept, "one dirpath", [(0, "other hyperparameters"), (1, None), (0, "task 1 has taken over")]),
    ],
)
def test_tasks_that_shared_a_folder_without_marks_resume_their_own_run_or_stop(monkeypatch, kind, layout, outcomes):
    """The first release knew nothing of arrays."""
    for task in range(2):
        with pytest.raises(SystemExit):
            fit(kind, task, None, **LAYOUTS[layout]())
    for task, refusal in outcomes:
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", str(task))
        if refusal:
            with pytest.raises(CheckpointError, match=refusal):
                fit(kind, task, **LAYOUTS[layout]())
        else:
            assert fit(kind, task, **LAYOUTS[layout]()).first_step == 2


@pytest.mark.parametrize("layout", ["no logger", "one dirpath"])
def test_a_task_stops_at_a_folder_that_several_runs_saved_in(monkeypatch, layout):
    for task in range(2):
        fit(Model, task, None, **LAYOUTS[layout]())
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "0")
    with pytest.raises(CheckpointError, match="several runs saved there"):
        fit(Model, 0, **LAYOUTS[layout]())


@pytest.mark.parametrize("second", ["saved", "saved/steps"])
def test_a_task_goes_on_from_one_run_with_two_callbacks(monkeypatch, second):
    def savers():
        return [ModelCheckpoint("saved", save_last=True), ModelCheckpoint(second, every_n_train_steps=2)]

    weights = weights_of(fit(Model, 0, callbacks=savers()))
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "1")
    with pytest.warns(UserWarning, match="records no task"):
        assert weights_of(fit(Model, 1, callbacks=savers())) == weights


def test_a_task_goes_on_from_one_run_that_also_saved_by_hand(monkeypatch):
    model = fit(Model, 0)
    model.trainer.save_checkpoint("final.ckpt")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "1")
    with pytest.warns(UserWarning, match="final.ckpt records no task"):
        assert weights_of(fit(Model, 1)) == weights_of(model)


def test_a_task_knows_its_checkpoints_beside_a_later_run_and_in_a_copy_without_marks(monkeypatch):
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "0")
    with pytest.raises(SystemExit):
        fit(Preempted, 0)
    shutil.copytree("lightning_logs", "copy", ignore=shutil.ignore_patterns(".*"))
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "1")
    with pytest.raises(CheckpointError, match="task 0 saved it"):
        fit(Model, 1, default_root_dir="copy")
    monkeypatch.delenv("SLURM_ARRAY_TASK_ID")
    fit(Model, 1, None)
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "0")
    assert [fit(Model, 0, default_root_dir=root).first_step for root in ("copy", "lightning_logs")] == [2, 2]


def test_a_task_does_not_resume_what_another_saved_by_hand_in_its_folder(monkeypatch):
    for task in range(2):
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", str(task))
        fit(Model, task, **LAYOUTS["one dirpath"]()).trainer.save_checkpoint(f"saved/seed_{task}.ckpt")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "0")
    with pytest.raises(CheckpointError, match=r"seed_1\.ckpt, but task 1 saved it"):
        fit(Model, 0, **LAYOUTS["one dirpath"]())
