import math
import time
from datetime import timedelta

import pytest

from accel import Callback
from accel.callbacks import EarlyStopping, Timer
from accel.errors import MisconfigurationException
from tests.callbacks.runs import Scripted, fit


@pytest.mark.parametrize(
    ("scores", "options", "epochs"),
    [
        ([3, 2, 2, 2, 1, 0], {"patience": 2}, 4),
        ([3, 4, 2, 3, 1, 2], {"patience": 2}, 6),
        ([1, 2, 1, 0, 0, 0], {"patience": 1, "mode": "max"}, 3),
        ([3, 2.9, 2.8, 0, 0, 0], {"patience": 2, "min_delta": 0.5}, 3),
        ([3, math.nan, 1, 0, 0, 0], {}, 2),
        ([3, math.nan, 2, 1, 0, 0], {"check_finite": False}, 6),
        ([3, 2, 1, 0, 0, 0], {"stopping_threshold": 1.5}, 3),
        ([3, -9, 4, 5, 6, 7], {"divergence_threshold": 0, "mode": "max"}, 2),
    ],
)
def test_early_stopping(scores, options, epochs):
    trainer = fit(EarlyStopping("score", **options), model=Scripted(scores), max_epochs=6, enable_checkpointing=False)
    assert trainer.current_epoch == epochs


def test_patience_counts_validations():
    trainer = fit(EarlyStopping("score", patience=2), model=Scripted([1, 1]), val_check_interval=1)
    assert trainer.global_step == 3


@pytest.mark.parametrize("stop", [8, 10])
def test_patience_is_resumed(stop):
    fit(EarlyStopping("score"), model=Scripted([1] * 9), max_epochs=9, max_steps=stop)
    assert fit(EarlyStopping("score"), model=Scripted([1] * 9), max_epochs=9, ckpt_path="last").current_epoch == 4


def test_a_missing_metric_is_an_error_unless_not_strict():
    with pytest.raises(RuntimeError, match="Did you mean 'score'"):
        fit(EarlyStopping("scoer"))
    assert fit(EarlyStopping("scoer", strict=False, patience=0)).current_epoch == 2


class MinutePerBatch(Callback):
    """Replaces the clock, so that the test does not depend on the machine."""

    def __init__(self, monkeypatch):
        self.now = 0.0
        monkeypatch.setattr(time, "monotonic", lambda: self.now)

    def on_train_batch_start(self, *_):
        self.now += 60


@pytest.mark.parametrize("duration", ["00:00:06:00", {"minutes": 6}, timedelta(minutes=6)])
def test_the_time_limit_stops_the_run(monkeypatch, duration):
    assert fit(MinutePerBatch(monkeypatch), max_time=duration, max_epochs=9).global_step == 6


def test_a_timer_by_epochs_finishes_the_epoch(monkeypatch):
    timer = Timer({"minutes": 6}, interval="epoch")
    assert fit(MinutePerBatch(monkeypatch), timer, max_epochs=9).global_step == 8
    assert (timer.time_elapsed(), timer.time_remaining(), timer.time_elapsed("validate")) == (480, -120, 0)


def test_time_before_a_resume_counts(monkeypatch):
    clock = MinutePerBatch(monkeypatch)
    fit(clock, max_time={"minutes": 6}, max_epochs=1)
    assert fit(clock, max_time={"minutes": 6}, max_epochs=9, ckpt_path="last").global_step == 6
    assert fit(clock, max_time={"minutes": 6}, max_epochs=9, ckpt_path="last").global_step == 6


@pytest.mark.parametrize("duration", ["1:00", 3600, {"hourz": 1}, {"hours": -1}, "00:00:00:00:00"])
def test_a_bad_duration_shows_the_forms(duration):
    with pytest.raises(MisconfigurationException, match="DD:HH:MM:SS"):
        Timer(duration)
