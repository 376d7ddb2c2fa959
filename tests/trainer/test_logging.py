import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import accel
from accel.loggers import Logger
from accel.utilities import MisconfigurationException
from tests.toys import Regression, loader, trainer

NUMBERS = DataLoader(torch.arange(11.0) ** 2, batch_size=4)


class Rows(Logger):
    name = version = "rows"

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, dict(metrics)))

    def log_hyperparams(self, params):
        pass


def validating(step):
    return type("Validating", (accel.Module,), {"validation_step": step})()


@pytest.mark.parametrize(
    ("batch_value", "options", "expected"),
    [
        (torch.mean, {}, 35),
        (lambda batch: batch.mean().item(), {}, 35),
        (lambda batch: np.float32(batch.mean()), {}, 35),
        (lambda batch: len(batch), {"batch_size": 1}, 11 / 3),
        (torch.sum, {"reduce_fx": "sum"}, 385),
        (torch.max, {"reduce_fx": torch.max}, 100),
        (lambda batch: -batch.max(), {"reduce_fx": "min"}, -100),
    ],
)
def test_an_epoch_value_counts_each_sample_once(batch_value, options, expected):
    model = validating(lambda self, batch: self.log("value", batch_value(batch), **options))
    assert trainer().validate(model, NUMBERS) == [{"value": pytest.approx(expected)}]


@pytest.mark.parametrize("reduce", [torch.max, torch.min])
@pytest.mark.parametrize("place", range(3))
def test_a_nan_in_any_batch_reaches_the_extremes(reduce, place):
    values = [1.0, 2.0]
    values.insert(place, np.nan)
    model = validating(lambda self, batch, index: self.log("value", values[index], reduce_fx=reduce))
    assert np.isnan(trainer().validate(model, NUMBERS)[0]["value"])


def test_rows_follow_the_logging_cadence():
    class Counting(Regression):
        def training_step(self, batch, batch_idx):
            self.log("index", batch_idx, on_epoch=True, prog_bar=True)
            self.log("hidden", 1, logger=False)
            return self.loss(batch)

    run = trainer(logger=(logger := Rows()), log_every_n_steps=2)
    run.fit(Counting(), loader())
    mean = pytest.approx((8 * (0 + 1 + 2 + 3) + 5 * 4) / 37)
    assert logger.rows == [
        (1, {"index_step": 1, "epoch": 0}),
        (3, {"index_step": 3, "epoch": 0}),
        (4, {"index_epoch": mean, "epoch": 0}),
    ]
    assert run.progress_bar_metrics == {"index_step": 4, "index_epoch": mean}
    assert set(run.callback_metrics) == {"index", "index_step", "index_epoch", "hidden"}


@pytest.mark.parametrize("collect", [list, lambda loaders: dict(zip("ab", loaders, strict=True))])
def test_each_loader_has_its_own_values(collect):
    model = validating(lambda self, batch, batch_idx, dataloader_idx=0: self.log("mean", batch.mean()))
    results = trainer().validate(model, collect([NUMBERS, DataLoader(torch.ones(3))]))
    assert results == [{"mean/dataloader_idx_0": pytest.approx(35)}, {"mean/dataloader_idx_1": 1}]
    with pytest.raises(MisconfigurationException, match="dataloader_idx"):
        trainer().validate(validating(lambda self, batch: None), [NUMBERS, NUMBERS])


def test_torchmetrics_objects_are_computed_and_reset():
    torchmetrics = pytest.importorskip("torchmetrics")

    class Measuring(accel.Module):
        def __init__(self):
            super().__init__()
            self.spread = torchmetrics.MetricCollection(
                {"top": torchmetrics.MaxMetric(), "sum": torchmetrics.SumMetric()}
            )
            self.mean = torchmetrics.MeanMetric()

        def validation_step(self, batch):
            self.spread.update(batch)
            self.mean(batch)
            self.log_dict(self.spread)
            self.log("mean", self.mean, on_step=True)

        def on_validation_epoch_end(self):
            self.log("by hand", self.mean.compute())

    run, model = trainer(), Measuring()
    for _ in range(2):
        assert run.validate(model, NUMBERS) == [{"top": 100, "sum": 385, "mean_epoch": 35, "by hand": 35}]
    assert run.callback_metrics["mean_step"] == pytest.approx(245 / 3)


@pytest.mark.parametrize(
    ("value", "options", "message"),
    [
        (torch.ones(3), {}, "shape"),
        ({"a": 1}, {}, "log_dict"),
        ("text", {}, "str"),
        (1, {"reduce_fx": "median"}, "reduce_fx"),
        (1, {"enable_graph": True}, "detached"),
    ],
)
def test_what_cannot_be_logged_is_named(value, options, message):
    with pytest.raises(MisconfigurationException, match=message):
        trainer().validate(validating(lambda self, batch: self.log("value", value, **options)), NUMBERS)


def test_logging_outside_an_epoch_names_the_way_out():
    class Early(Regression):
        def on_fit_start(self):
            self.log("early", 1)

    with pytest.raises(MisconfigurationException, match="log_metrics"):
        trainer().fit(Early(), loader())
