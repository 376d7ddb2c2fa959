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
def test_a_task_takes_the_run_of_no_array_only_when_it_is_given_the_folder(monkeypatch, layout):
    with pytest.raises(SystemExit):
        fit(Preempted, 0, **LAYOUTS[layout]())
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "3")
    with pytest.raises(CheckpointError, match="it records no task") as caught:
        fit(Model, 0, **LAYOUTS[layout]())
    Path(re.search(r"write 3 into (\S+)\. ", str(caught.value))[1]).write_text("3\n")
    assert fit(Model, 0, **LAYOUTS[layout]()).first_step == 2
    assert not list(Path().rglob("task_3"))


def test_tasks_that_shared_a_folder_without_marks_resume_their_own_run_or_stop(monkeypatch):
    """The first release knew nothing of arrays."""

    def go_on(kind, task, ckpt_path="last"):
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", str(task))
        return fit(kind, task, ckpt_path, **LAYOUTS["one dirpath"]())

    class Crashes(Model):
        def on_train_start(self):
            raise RuntimeError("before any save")

    for task in range(2):
        with pytest.raises(SystemExit):
            fit(Preempted, task, None, **LAYOUTS["one dirpath"]())
        Path("saved/interrupted.ckpt").rename(f"saved/{task}.ckpt")
    with pytest.raises(RuntimeError, match="before any save"):
        go_on(Crashes, 0, "saved/0.ckpt")
    for task, refusal in enumerate(["it records no task", "task 0 has taken over"]):
        with pytest.raises(CheckpointError, match=refusal):
            go_on(Model, task)
    weights = weights_of(go_on(Model, 0, "saved/0.ckpt"))
    assert weights_of(go_on(Model, 0)) == weights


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
