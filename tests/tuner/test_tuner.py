import copy
import math
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import accel
from accel.callbacks import ModelCheckpoint
from accel.data.global_batch import divisors
from accel.errors import MisconfigurationException
from accel.tuner import Tuner
from accel.tuner.batch_size import largest
from tests import toys
from tests.tuner import programs
from tests.tuner.programs import Tunable


def lr_find(model, *loaders, **options):
    return Tuner(toys.trainer()).lr_find(model, *loaders, **{"num_training": 15, **options})


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"mode": "linear", "max_lr": 3}, {"min_lr": 1e-3, "max_lr": 100}])
def test_the_curve_and_the_suggestion_are_lightnings(options):
    lightning = pytest.importorskip("lightning")

    class Theirs(lightning.LightningModule):
        training_step, loss, forward = Tunable.training_step, Tunable.loss, Tunable.forward
        configure_optimizers = Tunable.configure_optimizers

        def __init__(self):
            super().__init__()
            self.net, self.lr = Tunable().net, 0.01

    tuner = lightning.pytorch.tuner.Tuner(lightning.Trainer(accelerator="cpu", max_epochs=99, **toys.QUIET))
    expected = tuner.lr_find(Theirs(), toys.loader(), **options)
    found = lr_find(model := Tunable(), toys.loader(), num_training=100, **options)
    torch.testing.assert_close(found.results, expected.results, rtol=1e-4, atol=0)
    assert model.lr == found.suggestion() == pytest.approx(expected.suggestion())


def test_each_step_trains_at_its_rate_despite_schedules():
    class WarmingUp(Tunable):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1), "interval": "step"}]

        def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
            optimizer.param_groups[0]["lr"] = 0.0
            optimizer.step(optimizer_closure)

    found = lr_find(WarmingUp(), toys.loader(120), min_lr=1e-3, max_lr=0.1).results
    assert found["lr"][0] == 1e-3 and found["lr"][-1] == pytest.approx(0.1)
    model, average = Tunable(), 0.0
    optimizer = model.configure_optimizers()
    for step, (batch, rate, smoothed) in enumerate(zip(toys.loader(120), found["lr"], found["loss"], strict=True)):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        (loss := model.loss(batch)).backward()
        optimizer.step()
        average = 0.98 * average + 0.02 * loss.item()
        assert smoothed == pytest.approx(average / (1 - 0.98 ** (step + 2)))


def test_the_curve_does_not_depend_on_the_split():
    torch.testing.assert_close(programs.curve(6), programs.curve(24), rtol=1e-5, atol=1e-6)


def test_it_stops_when_the_loss_diverges_but_not_because_it_is_negative():
    class Negative(Tunable):
        def loss(self, batch):
            return super().loss(batch) - 10

    assert len(lr_find(Negative()).results["loss"]) == 15
    with pytest.warns(UserWarning, match="no learning rate to suggest"):
        found = lr_find(model := Tunable(), min_lr=10, max_lr=1e9)
    assert len(found.results["loss"]) < 5 and model.lr == 0.01
    found = lr_find(model, max_lr=1e30, early_stop_threshold=None, update_attr=False)
    assert not math.isfinite(found.results["loss"][14])


def test_the_plot_marks_the_suggestion():
    pytest.importorskip("matplotlib").use("agg")
    found = lr_find(Tunable())
    (axes,) = found.plot(suggest=True).axes
    assert list(axes.lines[0].get_ydata()) == found.results["loss"] and axes.get_xscale() == "log"
    assert list(axes.lines[1].get_xdata()) == [found.suggestion()]


class Restless(Tunable):
    """It changes all that it can."""

    def __init__(self):
        super().__init__(lambda: nn.Sequential(nn.LazyLinear(8), nn.BatchNorm1d(8), nn.Dropout()))
        self.register_buffer("unsaved", torch.zeros(()), persistent=False)
        self.seen, self.noise, self.head = [], np.random.default_rng(0), None
        self.order = torch.Generator().manual_seed(3)

    def setup(self, stage):
        self.head = self.head or nn.Linear(2, 2)

    def configure_callbacks(self):
        return ModelCheckpoint(save_last=True)

    def train_dataloader(self):
        return toys.loader(40, self.batch_size, shuffle=True, generator=self.order)

    def training_step(self, batch):
        self.seen.append(random.random() + np.random.rand() + self.noise.random())
        self.unsaved += 1
        self.net[0].requires_grad_(len(self.seen) < 2)
        self.log("loss", loss := self.loss(batch) + self.head(batch[1]).mean() * sum(self.seen) / self.unsaved)
        self.logger.log_metrics({"own": 1.0})
        return loss


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_a_tuned_run_is_the_untuned_run(precision):
    def run(folder, tunes):
        accel.seed_everything(1)
        model = Restless()
        trainer = accel.Trainer(accelerator="cpu", max_epochs=2, default_root_dir=folder, precision=precision)
        if tunes:
            Tuner(trainer).lr_find(model, num_training=7, update_attr=False)
            assert Tuner(trainer).scale_batch_size(model, init_val=4, max_val=8) == 8
            assert not Path(folder).exists() and not trainer.callback_metrics and trainer.global_step == 0
            assert model.net[0].weight.dtype == torch.float32 and model.net[0].weight.grad is None
        trainer.fit(model)
        return model, {path.relative_to(folder): path.read_text() for path in Path(folder).rglob("*.csv")}

    (tuned, tuned_logs), (untuned, logs) = run("tuned", True), run("untuned", False)
    toys.assert_same_weights(tuned, untuned)
    assert tuned.seen == untuned.seen and tuned_logs == logs != {}


def test_given_loaders_start_where_they_were():
    class Rotating(torch.utils.data.Sampler):
        def __init__(self):
            self.turn = 0

        def __iter__(self):
            self.turn += 1
            return iter([(index + self.turn) % 37 for index in range(37)])

    for make in (
        lambda: toys.loader(sampler=Rotating()),
        lambda: toys.loader(shuffle=True, generator=torch.Generator().manual_seed(0)),
    ):
        lr_find(Tunable(), loader := make())
        assert torch.equal(next(iter(loader))[0], next(iter(make()))[0])


def test_an_empty_model_stays_empty_and_is_filled_alike():
    def built():
        with (trainer := toys.trainer()).init_module(empty_init=True):
            return trainer, Tunable()

    trainer, model = built()
    Tuner(trainer).lr_find(model, num_training=3, update_attr=False)
    assert model.net[0].weight.is_meta
    trainer.fit(model, toys.loader())
    toys.assert_same_weights(model, toys.fitted(built()[1], toys.loader()))


def test_a_failure_and_an_earlier_fit_are_left_as_found():
    class Failing(Tunable):
        def on_train_batch_end(self, *_):
            if self.batch_size == 4:
                raise RuntimeError("not memory")

    (trainer := toys.trainer()).fit(model := Failing())
    weights, optimizers = copy.deepcopy(model.state_dict()), trainer.optimizers
    with pytest.raises(RuntimeError, match="not memory"):
        Tuner(trainer).scale_batch_size(model)
    toys.assert_same_weights(model, weights)
    assert model.batch_size == 8 and model.trainer is trainer and trainer.optimizers is optimizers
    assert trainer.global_step == 13 and trainer.state.finished
    trainer.save_checkpoint("after.ckpt")


class Limited(Tunable):
    def forward(self, inputs):
        if len(inputs) > 21:
            raise torch.OutOfMemoryError("out of memory")
        return super().forward(inputs)


@pytest.mark.parametrize(
    ("arguments", "options", "expected"),
    [
        ({}, {"init_val": 8}, 16),
        ({}, {"init_val": 64, "method": "validate"}, 16),
        ({}, {"init_val": 20, "mode": "binsearch", "method": "predict", "margin": 0.1}, 18),
        ({}, {"max_trials": 2, "method": "test"}, 4),
        ({"global_batch_size": 60}, {"init_val": 16}, 20),
    ],
)
def test_the_size_that_is_found(arguments, options, expected):
    model = Limited()
    assert Tuner(toys.trainer(**arguments)).scale_batch_size(model, **options) == model.batch_size == expected


@pytest.mark.filterwarnings("error")
def test_a_datamodule_and_its_hparams_get_a_size_no_larger_than_the_dataset():
    class Data(accel.DataModule):
        def __init__(self, size=2):
            super().__init__()
            self.save_hyperparameters()

        def train_dataloader(self):
            return toys.loader(11, self.hparams.size, drop_last=True)

    found = Tuner(toys.trainer()).scale_batch_size(toys.Regression(), data := Data(), batch_arg_name="size", init_val=8)
    assert found == data.hparams.size == 11 and data.trainer is None


def test_bisection_finds_the_largest_that_fits():
    draw = random.Random(0)
    for _ in range(300):
        allowed = draw.choice([range(1, 200), divisors(draw.randint(1, 400))])
        edge, bound = draw.randint(0, 250), draw.randint(1, 300)
        found = largest(allowed, draw.randint(1, 99), lambda size, edge=edge: size <= edge, lambda b=bound: b, True, 25)
        assert found == max((size for size in allowed if size <= min(edge, bound)), default=0)


class Fixed(Tunable):
    def train_dataloader(self):
        return DataLoader(toys.dataset(), 5)


class Huge(Tunable):
    def forward(self, inputs):
        raise MemoryError


class TwoOptimizers(Tunable):
    def configure_optimizers(self):
        self.automatic_optimization = False
        return [toys.sgd(self.parameters()), toys.sgd(self.parameters())]


@pytest.mark.parametrize(
    ("search", "model", "options", "message"),
    [
        ("lr_find", Tunable, {"min_lr": 0}, "0 < min_lr < max_lr"),
        ("lr_find", Tunable, {"mode": "log"}, "'exponential' or 'linear'"),
        ("lr_find", Tunable, {"attr_name": "rate"}, "'rate' to set"),
        ("lr_find", Tunable, {"dataloaders": toys.loader()}, "as train_dataloaders"),
        ("lr_find", Tunable, {"train_dataloaders": iter(toys.loader())}, "use up"),
        ("lr_find", TwoOptimizers, {}, "one optimizer"),
        ("scale_batch_size", Tunable, {"train_dataloaders": toys.loader()}, "built already"),
        ("scale_batch_size", Tunable, {"margin": 1}, "margin is a share"),
        ("scale_batch_size", toys.Regression, {}, "batch_arg_name"),
        ("scale_batch_size", Fixed, {}, "keeps its batch size 5"),
        ("scale_batch_size", Huge, {}, "Not even a batch of 1"),
    ],
)
def test_refusals(search, model, options, message):
    with pytest.raises(MisconfigurationException, match=message):
        getattr(Tuner(toys.trainer()), search)(model(), **options)


@pytest.mark.slow
@pytest.mark.parametrize("check", ["on_ranks", "on_a_card"])
def test_in_a_process_of_its_own(check):
    environment = {**os.environ, "PYTHONPATH": str(Path(toys.__file__).parents[1])}
    command = [sys.executable, "-m", programs.__name__, check]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr[-4000:]
