"""The same modules under Lightning's Trainer and accel's. docs/lightning.md lists where the two differ on purpose."""

import inspect
import os
import re
from argparse import Namespace
from dataclasses import dataclass, field
from pathlib import Path

import lightning.pytorch as lightning
import pytest
import torch
from torch.nn.functional import mse_loss
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import accel

pytestmark = pytest.mark.filterwarnings("ignore")

CALLBACK_HOOKS = [name for name in vars(lightning.Callback) if name.startswith("on_") or name in ("setup", "teardown")]
MODULE_HOOKS = [
    *(name for name in CALLBACK_HOOKS if hasattr(lightning.LightningModule, name)),
    *("prepare_data", "configure_model", "configure_callbacks", "configure_optimizers"),
    *("training_step", "validation_step", "test_step", "predict_step"),
    *("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"),
    *("backward", "optimizer_zero_grad", "optimizer_step", "configure_gradient_clipping", "lr_scheduler_step"),
    *("on_validation_model_eval", "on_test_model_eval", "on_predict_model_eval"),
]
DATA_HOOKS = ["prepare_data", "setup", "teardown", *(f"{x}_dataloader" for x in ("train", "val", "test", "predict"))]


def loader(samples=16, seed=0):
    inputs = torch.randn(samples, 3, generator=torch.Generator().manual_seed(seed))
    return DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True).sin()), batch_size=4)


class Regression:
    """Mixed into either library's module."""

    def __init__(self, width=5):
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(torch.nn.Linear(3, width), torch.nn.Tanh(), torch.nn.Linear(width, 1))

    def loss(self, batch):
        return mse_loss(self.net(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, on_epoch=True, prog_bar=True)
        self.log("index", float(batch_idx), on_step=False, on_epoch=True, reduce_fx="max")
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.loss(batch))

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.log_dict({"test_loss": self.loss(batch), "rows": float(len(batch[0]))})

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return self.net(batch[0])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.05)


def scheduled(make, **settings):
    class Scheduled(Regression):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": make(optimizer, self.trainer), **settings}}

    return Scheduled


def halving(optimizer, trainer):
    return lr_scheduler.ExponentialLR(optimizer, 0.5)


def one_cycle(optimizer, trainer):
    return lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=trainer.estimated_stepping_batches)


def plateau(optimizer, trainer):
    return lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)


class TwoOptimizers(Regression):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for index, optimizer in enumerate(self.optimizers()):
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(loss := self.loss(batch))
            optimizer.step()
            self.untoggle_optimizer(optimizer)
            self.log(f"loss{index}", loss)
        self.lr_schedulers().step()

    def configure_optimizers(self):
        optimizers = [torch.optim.SGD(self.net[0].parameters(), 0.1), torch.optim.Adam(self.net[2].parameters(), 0.1)]
        return optimizers, [lr_scheduler.ExponentialLR(optimizers[0], 0.9)]


class Closure(Regression):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), lr=0.1, max_iter=3)


class Skipping(Regression):
    def training_step(self, batch, batch_idx):
        return None if batch_idx == 1 else {"loss": super().training_step(batch, batch_idx), "other": 1}


class LogsInHooks(Regression):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("at_batch_end", float(batch_idx))

    def on_train_epoch_end(self):
        self.log("seen_at_epoch_end", self.trainer.callback_metrics["loss_epoch"])

    def on_validation_epoch_end(self):
        self.log("twice", 2 * self.trainer.callback_metrics["val_loss"])


def monitors(library):
    return [
        library.callbacks.LearningRateMonitor(log_momentum=True),
        library.callbacks.EarlyStopping("val_loss", mode="max", patience=2),
        library.callbacks.ModelCheckpoint(filename="{epoch}-{val_loss:.2f}", monitor="val_loss", save_top_k=2),
    ]


@dataclass
class Case:
    module: type = Regression
    arguments: dict = field(default_factory=dict)
    stage: str = "fit"
    loaders: int = 1
    callbacks: object = lambda library: []
    hooks_that_differ: str = "^$"
    """A pattern for the calls that differ on purpose."""
    values_that_differ: tuple = ()


SAVING = "on_save_checkpoint"
CASES = {
    "fit": Case(),
    "validate": Case(stage="validate"),
    "test": Case(stage="test"),
    "predict": Case(stage="predict"),
    "fit with two validation loaders": Case(loaders=2),
    "test with two loaders": Case(stage="test", loaders=2),
    "predict with two loaders": Case(stage="predict", loaders=2),
    "no validation": Case(arguments={"limit_val_batches": 0}),
    "accumulation": Case(arguments={"accumulate_grad_batches": 2}),
    "clipping": Case(arguments={"gradient_clip_val": 0.1}),
    "sparse logging": Case(arguments={"log_every_n_steps": 3}),
    # A checkpoint is saved after the module's hooks and the schedulers, and at the end of every epoch.
    "validation in mid-epoch": Case(arguments={"val_check_interval": 0.5}, hooks_that_differ=SAVING),
    "validation every other epoch": Case(
        arguments={"check_val_every_n_epoch": 2, "max_epochs": 4}, hooks_that_differ=SAVING
    ),
    "plateau scheduler": Case(scheduled(plateau, monitor="val_loss"), {"max_epochs": 4}, hooks_that_differ=SAVING),
    "limits": Case(arguments={"limit_train_batches": 0.5, "limit_val_batches": 1}),
    "max_steps": Case(arguments={"max_steps": 6}),
    "fast_dev_run": Case(arguments={"fast_dev_run": 2}),
    "epoch scheduler": Case(scheduled(halving)),
    "step scheduler": Case(scheduled(one_cycle, interval="step"), {"accumulate_grad_batches": 2}),
    "scheduler frequency": Case(scheduled(halving, interval="step", frequency=2)),
    "manual optimization": Case(TwoOptimizers),
    # Only a closure's first evaluation is logged.
    "closure": Case(Closure, values_that_differ=("loss", "loss_step", "loss_epoch")),
    # Without a gradient there is no step, and the batch before is not logged again.
    "skipped batch": Case(
        Skipping,
        hooks_that_differ="(on_before_optimizer_step|configure_gradient_clipping) .* step [15]$",
        values_that_differ=("loss_step", "epoch"),
    ),
    "logging in hooks": Case(LogsInHooks),
    "callbacks": Case(scheduled(halving), {"max_epochs": 9}, callbacks=monitors),
}


def recording(base, hooks, record):
    def wrap(name):
        original = getattr(base, name)

        def hook(self, *args, **kwargs):
            record(name, inspect.signature(original).bind(self, *args, **kwargs).arguments)
            return original(self, *args, **kwargs)

        hook.__signature__ = inspect.signature(original)
        return hook

    return type(base.__name__, (base,), {name: wrap(name) for name in hooks})


def run(library, case):
    calls, logged = [], []

    def recorder(owner):
        def record(name, given):
            place = {key: given[key] for key in ("batch_idx", "dataloader_idx") if given.get(key)}
            calls.append(f"{owner}.{name} {place} epoch {trainer.current_epoch} step {trainer.global_step}")

        return record

    class Rows(library.loggers.Logger):
        name, version = "rows", 0

        def log_metrics(self, metrics, step=None):
            logged.extend((name, step, float(value)) for name, value in metrics.items())

        def log_hyperparams(self, params):
            pass

    class Data(library.LightningDataModule):
        def train_dataloader(self):
            return loader()

        def val_dataloader(self):
            return [loader(10, seed=1), loader(7, seed=2)] if case.loaders > 1 else loader(10, seed=1)

        test_dataloader = predict_dataloader = val_dataloader

    model = recording(type("Model", (case.module, library.LightningModule), {}), MODULE_HOOKS, recorder("module"))()
    root = Path(library.__name__)
    trainer = library.Trainer(
        **{"accelerator": "cpu", "max_epochs": 2, "log_every_n_steps": 1, **case.arguments},
        **({"fused_optimizers": False} if library is accel else {}),
        callbacks=[recording(library.Callback, CALLBACK_HOOKS, recorder("callback"))(), *case.callbacks(library)],
        logger=Rows(),
        default_root_dir=root,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    returned = getattr(trainer, case.stage)(model, datamodule=recording(Data, DATA_HOOKS, recorder("data"))())
    return Namespace(
        calls=[call for call in calls if not re.search(case.hooks_that_differ, call)],
        logged=[entry for entry in logged if entry[0] not in case.values_that_differ],
        returned=returned,
        weights=model.state_dict(),
        metrics={
            name: float(value)
            for name, value in trainer.callback_metrics.items()
            if name not in case.values_that_differ
        },
        counters=(trainer.current_epoch, trainer.global_step),
        files=sorted(os.path.relpath(path, root) for path in root.rglob("*.ckpt")),
    )


@pytest.fixture(scope="module", params=CASES)
def runs(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("parity"))
        return run(accel, CASES[request.param]), run(lightning, CASES[request.param])


def test_hooks_come_in_the_same_order_at_the_same_counts(runs):
    ours, theirs = runs
    assert ours.calls == theirs.calls
    assert ours.counters == theirs.counters


def test_the_same_values_are_logged_at_the_same_steps(runs):
    ours, theirs = (sorted(entry for entry in run.logged if entry[0] != "epoch") for run in runs)
    assert [entry[:2] for entry in ours] == [entry[:2] for entry in theirs]
    assert [entry[2] for entry in ours] == pytest.approx([entry[2] for entry in theirs], rel=1e-5)
    our_epochs, their_epochs = ({entry for entry in run.logged if entry[0] == "epoch"} for run in runs)
    assert our_epochs >= their_epochs  # Lightning's monitors write rows without an epoch.
    assert runs[0].metrics == pytest.approx(runs[1].metrics, rel=1e-5)


def test_weights_results_and_files_are_the_same(runs):
    ours, theirs = runs
    torch.testing.assert_close(ours.weights, theirs.weights, rtol=0, atol=0)
    torch.testing.assert_close(ours.returned, theirs.returned, rtol=1e-5, atol=0)
    assert ours.files == theirs.files


def test_training_goes_on_from_a_checkpoint_that_lightning_wrote():
    def fit(library, epochs, ckpt_path=None, **arguments):
        class Model(scheduled(halving), library.LightningModule):
            def __init__(self, folder=Path("data"), options=Namespace(a=1)):  # noqa: B008
                super().__init__()
                self.save_hyperparameters()

        best = library.callbacks.ModelCheckpoint(f"c{epochs}", "best", monitor="val_loss")
        trainer = library.Trainer(accelerator="cpu", max_epochs=epochs, callbacks=[best], logger=False, **arguments)
        trainer.fit(Model(), loader(), loader(8), ckpt_path=ckpt_path)
        return trainer

    fit(lightning, 2)
    ours, theirs = fit(accel, 3, "c2/best.ckpt", fused_optimizers=False), fit(lightning, 3)
    assert (ours.current_epoch, ours.global_step) == (3, 12)
    torch.testing.assert_close(ours.lightning_module.state_dict(), theirs.lightning_module.state_dict(), rtol=0, atol=0)
    loaded = type(ours.lightning_module).load_from_checkpoint("c2/best.ckpt")
    assert dict(loaded.hparams) == {"folder": Path("data"), "options": Namespace(a=1)}


def test_lightning_loads_the_weights_of_our_checkpoint():
    def model(library):
        return type("Model", (scheduled(halving), library.LightningModule), {})

    trainer = accel.Trainer(accelerator="cpu", max_epochs=1)
    trainer.fit(model(accel)(), loader())
    loaded = model(lightning).load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    torch.testing.assert_close(loaded.state_dict(), trainer.lightning_module.state_dict(), rtol=0, atol=0)
