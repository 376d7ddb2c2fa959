import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from accel.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from accel.testing import processes, verify
from accel.utilities import MisconfigurationException
from tests.testing import programs as p

forks = pytest.mark.skipif(sys.platform != "linux", reason="only a fork starts class attributes and globals afresh")


def report_of(model, data=p.loader, **arguments):
    return verify(model, data, lambda: {"accelerator": "cpu", "max_epochs": 3, **arguments})


def statuses(report):
    return " ".join(check.status for check in report.checks)


def net_with(function):
    return lambda: p.Net(p.Lambda(function))


SOUND = {
    "a DataModule": (p.Net, p.Points, {"accumulate_grad_batches": 64, "gradient_clip_val": 0.1}),
    "the module's own hooks": (p.Validated, None, {"val_check_interval": 7, "check_val_every_n_epoch": 3}),
    "saved state": (p.CountsAndSaves, p.loader, {"devices": 8, "strategy": "fsdp"}),
    "weighted tokens": (p.Tokens, p.sentences, {"max_epochs": 1}),
    "an endless stream": (p.Net, p.Stream, {"max_epochs": None, "max_steps": 10**6}),
    "a stream until a time": (p.Net, p.Stream, {"max_epochs": None, "max_time": "00:01:00:00"}),
    "a huge dataset": (p.Net, lambda: DataLoader(p.Huge(), 1), {"max_epochs": 100}),
    "a list of batches": (p.Net, lambda: list(p.loader()), {"max_steps": 9}),
    "workers": (p.Net, partial(p.loader, num_workers=1), {"max_epochs": 2}),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_program_passes(name):
    model, data, arguments = SOUND[name]
    report = report_of(model, data, **arguments)
    assert statuses(report) == "pass pass pass skip", report
    assert report and "ranks cannot be started" in report["ranks"].detail


@pytest.mark.parametrize(
    ("model", "arguments", "said"),
    [
        (lambda: p.Net(nn.Dropout(0.5)), {}, "dropout off"),
        (net_with(lambda x: F.dropout(x, 0.3)), {}, "dropout off"),
        (lambda: p.Net(nn.BatchNorm1d(8)), {}, "running statistics"),
        (net_with(lambda x: x + torch.randn_like(x)), {}, "noise held constant"),
        (p.Net, {"precision": "bf16-mixed"}, "float32 in place of bf16-mixed"),
    ],
)
def test_a_comparison_is_adapted_and_says_so(model, arguments, said):
    report = report_of(model, **arguments)
    assert statuses(report) == "pass pass pass skip", report
    assert said in str(report["accumulate"])


@pytest.mark.parametrize(
    ("model", "said"),
    [
        (net_with(lambda x: x - x.mean(0)), "batch statistics"),
        (net_with(lambda x: x + x[torch.randperm(len(x))]), "random numbers"),
        (net_with(lambda x: x.view(6, 8)), "half a batch"),
        (p.Manual, "manual optimization"),
    ],
)
def test_a_meaningless_comparison_is_skipped_and_says_why(model, said):
    report = report_of(model, partial(p.loader, drop_last=True))
    assert statuses(report) == "pass pass skip skip", report
    assert said in report["accumulate"].detail


@pytest.mark.parametrize(
    ("model", "data", "lost", "way_out"),
    [
        (p.Counts, p.loader, "Counts.epochs_done (was 1, now 0)", "on_save_checkpoint"),
        (p.SetsAtEpochStart, p.loader, "SetsAtEpochStart.scale (was 0.5, now missing)", "on_train_epoch_start"),
        pytest.param(p.CountsInClass, p.loader, "CountsInClass.epochs_done", "class attributes", marks=forks),
        pytest.param(p.CountsInGlobal, p.loader, "programs.SEEN", "globals", marks=forks),
        (p.Net, lambda: DataLoader(p.Drifting(), 4), "(Drifting).reads", "state_dict"),
    ],
)
def test_the_attribute_that_a_resume_lost_is_named(model, data, lost, way_out):
    report = report_of(model, data)
    assert not report and report["repeatable"].status == "pass" and report["resume"].status == "fail"
    assert lost in report["resume"].cause and way_out in report["resume"].cause


def test_the_first_step_and_tensor_are_named():
    check = report_of(p.Counts)["resume"]
    assert "after step 9 " in check.detail
    assert (check.step, check.tensor) == (10, "net.0.weight")


def test_a_stream_that_ends_is_resumed_in_a_later_epoch():
    report = report_of(p.Counts, lambda: DataLoader(p.Ending(), 2), max_epochs=None, max_steps=1000)
    assert "Counts.epochs_done" in report["resume"].cause


def test_a_callback_that_only_changes_a_metric_is_named():
    check = verify(p.Validated, trainer=lambda: {"max_epochs": 3, "callbacks": p.Averaging()})["resume"]
    assert (check.status, check.tensor) == ("fail", "val_loss")
    assert "Averaging.average" in check.cause and "state_dict" in check.cause


def test_a_lost_attribute_that_changes_nothing_is_only_noted():
    report = report_of(p.CountsIdly)
    assert report and "CountsIdly.epochs_done" in report["resume"].notes[0]


@pytest.mark.parametrize(
    ("model", "data", "named"),
    [(p.Net, lambda: DataLoader(p.Unseeded(), 4), "(Unseeded).rng"), (p.UnseededStep, p.loader, "UnseededStep.noise")],
)
def test_unseeded_randomness_is_named(model, data, named):
    report = report_of(model, data)
    assert statuses(report).startswith("fail skip") and report["accumulate"].status != "fail", report
    assert report["repeatable"].step == 0
    assert "unseeded" in report["repeatable"].cause and named in report["repeatable"].cause


@pytest.mark.parametrize(
    ("model", "data", "cause"),
    [
        (p.Sum, p.loader, "is a sum"),
        (lambda: p.Sum(nn.Sequential(nn.BatchNorm1d(8), nn.Dropout())), lambda: list(p.loader()), "is a sum"),
        (partial(p.Tokens, None), p.sentences, 'has no "weight"'),
        (partial(p.Tokens, None), p.bucketed, 'has no "weight"'),
        (partial(p.Tokens, "padded"), p.sentences, '"weight" is not the count'),
        (p.Unmasked, p.sentences, "Mask the padding"),
        (p.Root, p.loader, "not one mean"),
    ],
)
def test_a_loss_that_depends_on_the_split_is_explained(model, data, cause):
    report = report_of(model, data, gradient_clip_val=0.01)
    assert statuses(report) == "pass pass fail skip", report
    assert cause in report["accumulate"].cause
    assert report["accumulate"].tensor == "net.0.weight"


@pytest.mark.parametrize("can_fork", [pytest.param(True, marks=forks), False])
def test_the_caller_and_its_files_are_left_as_they_were(can_fork, monkeypatch, tmp_path):
    monkeypatch.setattr(processes, "can_fork", lambda: can_fork)
    Path("results").mkdir()
    for name in ("input.txt", "weights.pt"):
        Path("results", name).write_text("mine")

    class Saves(p.Validated):
        def configure_callbacks(self):
            return ModelCheckpoint(tmp_path / "best", monitor="val_loss", save_last=True)

    def arguments():
        callbacks = [p.Writes(tmp_path / "done.txt"), EarlyStopping("val_loss", patience=9), LearningRateMonitor()]
        return {"max_epochs": 2, "callbacks": callbacks, "default_root_dir": tmp_path / "root"}

    state = torch.get_rng_state()
    report = verify(Saves, trainer=arguments)
    assert statuses(report) == "pass pass pass skip", report
    assert ("shared this process" in str(report)) != can_fork
    assert {path.name for path in tmp_path.rglob("*")} == {"results", "input.txt", "weights.pt"}
    assert Path("results/weights.pt").read_text() == "mine"
    assert torch.equal(state, torch.get_rng_state()) and Path.cwd() == tmp_path


def test_a_program_that_fails_is_reported_with_its_line():
    report = report_of(net_with(lambda x: 1 / 0))
    assert not report
    assert "ZeroDivisionError" in report["runs"].detail and "test_verify.py" in report["runs"].detail


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: verify(p.Net(), p.loader), "`model` is a function"),
        (lambda: verify(p.Net, p.loader()), "`data` is a function"),
        (lambda: verify(p.Net, p.loader, lambda: 3), "returns a dict"),
        (lambda: report_of(p.Net, None), "no train data"),
        (lambda: report_of(p.Net, accelerator="cdua"), "cdua"),
        (lambda: report_of(p.Manual, max_epochs=0), "nothing to verify"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(MisconfigurationException, match=message):
        call()
