"""The clock is a fake one, which the dataset, the step and the device move."""

from types import SimpleNamespace

import pytest
from torch.utils.data import DataLoader

from accel.accelerators import CPUAccelerator
from accel.trainer import data_wait
from tests import toys


@pytest.mark.parametrize(
    ("load", "step", "device", "size", "said"),
    [
        (lambda index: 0.4, 0.6, 0, 30, 1),
        (lambda index: 0.3, 0.7, 0, 30, 0),
        (lambda index: 0.004, 0.001, 0, 30, 0),
        (lambda index: 0.03, 0.001, 0, 30, 1),
        (lambda index: 4.0, 1.0, 0, 4, 0),
        (lambda index: 0.4, 0.1, 0.5, 30, 0),
    ],
    ids=["slow data", "under a third", "a short run", "three seconds", "few batches", "a busy device"],
)
def test_waiting_for_data_is_said_once(load, step, device, size, said, monkeypatch, capsys):
    assert run(load, step, device, size, monkeypatch, capsys).count("waiting for data. Try num_workers=2") == said


@pytest.mark.parametrize("slow", [range(4), [15]], ids=["start-up", "one stall"])
def test_passing_delays_are_no_alarm(slow, monkeypatch, capsys):
    assert "waiting" not in run(lambda call: 100.0 * (call in slow), 0.5, 0, 30, monkeypatch, capsys)


def run(load, step, device, size, monkeypatch, capsys):
    clock, rows = SimpleNamespace(now=0.0, calls=0), toys.dataset(size)
    monkeypatch.setattr(data_wait, "perf_counter", lambda: clock.now)

    class Slow(list):
        def __getitem__(self, index):
            clock.now += load(clock.calls)
            clock.calls += 1
            return rows[index]

    class Model(toys.Regression):
        def on_train_batch_end(self, *_):
            clock.now += step

    class Device(CPUAccelerator):
        def synchronize(self, _):
            clock.now += device

    toys.fitted(Model(), DataLoader(Slow(rows)), accelerator=Device(), max_epochs=3)
    return capsys.readouterr().err
