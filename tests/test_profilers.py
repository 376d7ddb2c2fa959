import json
import time
from pathlib import Path

import pytest

from accel.errors import MisconfigurationException
from accel.profilers import SimpleProfiler
from tests.callbacks.runs import Scripted, batches, fit, trainer_with

ACTIONS = {"data", "forward", "backward", "optimizer"}


def table(text):
    rows = (line.split() for line in text.splitlines())
    return {row[0]: row[1:] for row in rows if len(row) == 5}


def test_time_goes_to_the_action_that_spent_it(monkeypatch):
    class Timed(Scripted):
        now = 0.0

        def training_step(self, batch, batch_idx):
            self.now += 1
            with self.trainer.profiler.profile("mine"):
                self.now += 0.5
            loss = super().training_step(batch, batch_idx)
            loss.register_hook(lambda _: setattr(self, "now", self.now + 2))
            return loss

        def validation_step(self, batch, batch_idx):
            self.now += 6

    model = Timed()
    monkeypatch.setattr(time, "perf_counter", lambda: model.now)
    fit(model=model, profiler=SimpleProfiler("reports", "times"))
    report = Path("reports/fit-times.txt").read_text()
    assert table(report)["forward"] == ["1000.000", "8.000", "8", "20.0%"]
    assert table(report)["mine"] == ["500.000", "4.000", "8", "10.0%"]
    assert table(report)["backward"] == ["2000.000", "16.000", "8", "40.0%"]
    assert "forward (validation)" in report


def test_the_simple_report_goes_to_stderr(capsys):
    fit(profiler="simple")
    assert table(capsys.readouterr().err).keys() >= ACTIONS


@pytest.mark.parametrize(("steps", "recorded"), [(1, 1), (4, 4), (8, 3)])
def test_the_trace_holds_the_actions_and_their_operators(steps, recorded):
    fit(profiler="pytorch", max_steps=steps, validate=False)
    (trace,) = Path("lightning_logs/version_0").glob("fit-*.pt.trace.json")
    events = [event.get("name") for event in json.loads(trace.read_text())["traceEvents"]]
    assert {*ACTIONS, "aten::addmm"} <= set(events)
    assert events.count("backward") == recorded


def test_each_stage_has_its_trace():
    trainer = trainer_with(profiler="pytorch")
    for run in (trainer.validate, trainer.test, trainer.predict):
        run(Scripted(), batches(6))
    assert sorted(p.name.split("-")[0] for p in Path().rglob("*.trace.json")) == ["predict", "test", "validate"]


def test_a_profiler_that_accel_lacks_names_the_alternative():
    with pytest.raises(MisconfigurationException, match="cProfile"):
        trainer_with(profiler="advanced")
