import time

import psutil
import pytest
import torch

from accel.callbacks import DeviceStatsMonitor, LearningRateMonitor, ThroughputMonitor
from accel.errors import MisconfigurationException
from tests.callbacks.runs import Clock, Scripted, batches, column, fit, rows


class Halving(Scripted):
    interval = "step"

    def configure_optimizers(self):
        groups = [{"params": [self.layer.weight], "name": "weight"}, {"params": [self.layer.bias], "lr": 0.25}]
        optimizer = torch.optim.AdamW(groups, lr=0.5, weight_decay=0.125)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return [optimizer], [{"scheduler": scheduler, "interval": self.interval}]


def test_rates_are_logged_at_the_step_that_uses_them():
    fit(LearningRateMonitor(log_momentum=True, log_weight_decay=True), model=Halving(), log_every_n_steps=3)
    assert column("lr-AdamW/weight") == [(2, 0.5**3), (5, 0.5**6)]
    assert column("lr-AdamW/pg2") == [(2, 0.5**4), (5, 0.5**7)]
    assert column("lr-AdamW/pg2-momentum")[0] == (2, pytest.approx(0.9))
    assert column("lr-AdamW/pg2-weight_decay")[0] == (2, 0.125)


def test_an_epoch_scheduler_is_logged_by_epochs():
    model = Halving()
    model.interval = "epoch"
    fit(LearningRateMonitor(), model=model, log_every_n_steps=50)
    assert column("lr-AdamW/weight") == [(0, 0.5), (4, 0.25)]


@pytest.mark.parametrize("arguments", [{}, {"accumulate_grad_batches": 2}])
def test_an_optimizer_without_a_scheduler_has_each_step_once(arguments):
    trainer = fit(LearningRateMonitor(), **arguments)
    assert [step for step, _ in column("lr-SGD")] == list(range(trainer.global_step))


@pytest.mark.parametrize("monitor", [LearningRateMonitor, DeviceStatsMonitor])
def test_a_monitor_needs_a_logger(monitor):
    with pytest.raises(MisconfigurationException, match="needs a logger"):
        fit(monitor(), logger=False)


def test_device_stats():
    fit(DeviceStatsMonitor(), log_every_n_steps=4).test(dataloaders=batches(), ckpt_path="best")
    totals = column("DeviceStatsMonitor.on_train_batch_end/memory_total")
    assert [step for step, _ in totals] == [3, 7]
    assert 0 < totals[0][1] <= psutil.virtual_memory().total
    assert len(column("DeviceStatsMonitor.on_validation_epoch_end/memory_used")) == 2
    assert len(column("DeviceStatsMonitor.on_test_epoch_end/memory_used")) == 1


def test_cpu_stats_can_be_turned_off():
    fit(DeviceStatsMonitor(cpu_stats=False))
    assert list(rows()[0]) == ["epoch", "loss", "score", "step"]


def test_throughput_leaves_validation_out_and_counts_on_after_a_resume(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)
    for arguments in ({"max_epochs": 2}, {"max_epochs": 3, "ckpt_path": "last"}):
        model = Scripted()
        model.flops_per_batch = 100
        monitor = ThroughputMonitor(len, torch.numel, window_size=5, available_flops=800)
        trainer = fit(clock, monitor, model=model, log_every_n_steps=3, **arguments)
    assert column("train/samples") == [(2, 6), (5, 12), (8, 18), (11, 24)]
    rates = {"batches_per_sec": 2, "samples_per_sec": 4, "items_per_sec": 8, "flops_per_sec": 200, "mfu": 0.25}
    for name, rate in rates.items():
        assert {value for _, value in column(f"train/device/{name}")} == {rate}
    assert [value for _, value in column("validate/device/batches_per_sec")] == pytest.approx([0.1] * 3)
    trainer.predict(model, batches())
    assert [value for _, value in column("predict/samples")] == [8]


def test_a_callback_that_accel_lacks_names_the_alternative():
    with pytest.raises(ImportError, match="Use WeightAveraging"):
        from accel.callbacks import StochasticWeightAveraging  # noqa: F401
