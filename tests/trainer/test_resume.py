"""A run that is stopped and resumed ends bit-equal to the run that never stopped."""

import itertools
import random
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

import accel
from accel.callbacks import ModelCheckpoint
from accel.utilities import CheckpointError, MisconfigurationException
from tests.toys import Regression, Validated, assert_same_weights, dataset, fitted, loader, plain_fit, trainer

ROWS = dataset(26)


def augmented(index):
    inputs, targets = ROWS[index]
    return inputs + 0.1 * (torch.rand(4) + random.random() + np.random.rand()), targets


class Augmented(Dataset):
    loaded = 0

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        self.loaded += 1
        return augmented(index)


class Streamed(IterableDataset):
    def __iter__(self):
        return map(augmented, random.sample(range(len(ROWS)), len(ROWS)))


class Remembering(IterableDataset):
    position = loaded = 0

    def __iter__(self):
        while self.position < len(ROWS):
            self.position, self.loaded = self.position + 1, self.loaded + 1
            yield augmented(self.position - 1)
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class DrawsAsItGoes:
    def __iter__(self):
        return (random.sample(range(len(ROWS)), random.randint(2, 5)) for _ in range(7))


def stateful_loader():
    library = pytest.importorskip("torchdata.stateful_dataloader")
    return library.StatefulDataLoader(Augmented(), batch_size=4, shuffle=True)


LOADERS = {
    "shuffled": lambda: DataLoader(Augmented(), batch_size=4, shuffle=True),
    "workers": lambda: DataLoader(Augmented(), batch_size=4, shuffle=True, num_workers=2, persistent_workers=True),
    "own generator": lambda: DataLoader(Augmented(), 4, shuffle=True, generator=torch.Generator().manual_seed(3)),
    "own sampler": lambda: DataLoader(Augmented(), batch_sampler=DrawsAsItGoes()),
    "iterable": lambda: DataLoader(Streamed(), batch_size=4),
    "stateful dataset": lambda: DataLoader(Remembering(), batch_size=4),
    "stateful loader": stateful_loader,
    "two loaders": lambda: {"main": DataLoader(Augmented(), 4, shuffle=True), "other": loader(9, 4, shuffle=True)},
}


class Tally(accel.Callback):
    def __init__(self):
        self.events = []

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        self.events.append(batch_idx)

    def on_validation_end(self, trainer, pl_module):
        self.events.append(trainer.callback_metrics["val_loss"].item())

    def on_train_epoch_start(self, trainer, pl_module):
        self.events.append("start")

    def on_train_epoch_end(self, trainer, pl_module):
        self.events.append(trainer.callback_metrics["loss_epoch"].item())

    def state_dict(self):
        return {"events": self.events}

    def load_state_dict(self, state_dict):
        self.events = state_dict["events"]


class Everything(Validated):
    def __init__(self):
        super().__init__(middle=lambda: nn.Sequential(nn.Dropout(), nn.LayerNorm(8)))

    def training_step(self, batch):
        loss = sum(map(self.loss, batch.values())) if isinstance(batch, dict) else self.loss(batch)
        self.log("loss", loss, on_epoch=True)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.02)
        return [optimizer], [
            {"scheduler": lr_scheduler.MultiStepLR(optimizer, [2, 5], 0.9), "interval": "step"},
            lr_scheduler.ExponentialLR(optimizer, 0.8),
            {"scheduler": lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5), "monitor": "val_loss"},
        ]


def train(make_loader, saver=None, ckpt_path=None, **arguments):
    model, tally = Everything(), Tally()
    accel.seed_everything(5 if ckpt_path is None else 99)
    callbacks = {"callbacks": [tally, saver], "enable_checkpointing": True} if saver else {"callbacks": tally}
    fitted(model, make_loader(), loader(8), ckpt_path, **{"max_epochs": 3, **callbacks, **arguments})
    return model, tally.events


def assert_resumes_from_every_checkpoint(make_loader, cadence, count, **arguments):
    expected, events = train(make_loader, ModelCheckpoint("saved", save_top_k=-1, **cadence), **arguments)
    paths = sorted(Path("saved").iterdir())
    assert len(paths) == count
    for path in paths:
        actual, resumed_events = train(make_loader, ckpt_path=path, **arguments)
        assert resumed_events == events, path
        assert_same_weights(actual, expected)


pytestmark = pytest.mark.filterwarnings("ignore:The checkpoint has state for callbacks")


@pytest.mark.parametrize("kind", LOADERS)
def test_from_every_step(kind):
    options = {"accumulate_grad_batches": 2, "val_check_interval": 4}
    assert_resumes_from_every_checkpoint(LOADERS[kind], {"every_n_train_steps": 1}, 12, **options)


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("limit", [1.0, 3])
def test_from_the_end_of_every_epoch(kind, limit):
    assert_resumes_from_every_checkpoint(LOADERS[kind], {}, 3, limit_train_batches=limit)


def test_from_a_validation_inside_an_accumulation_window():
    options = {"accumulate_grad_batches": 2, "val_check_interval": 3}
    assert_resumes_from_every_checkpoint(LOADERS["shuffled"], {"save_on_train_epoch_end": False}, 7, **options)


def test_with_a_loss_scaler():
    assert_resumes_from_every_checkpoint(LOADERS["shuffled"], {"every_n_train_steps": 4}, 5, precision="16-mixed")


@pytest.mark.parametrize("steps", [3, 7, 10])
def test_from_a_run_that_max_steps_ended(steps):
    expected, events = train(LOADERS["shuffled"])
    stopped, _ = train(LOADERS["shuffled"], ModelCheckpoint("saved"), max_steps=steps)
    stopped.trainer.save_checkpoint("afterwards.ckpt")
    for path in ("last", "afterwards.ckpt"):
        actual, resumed_events = train(LOADERS["shuffled"], ModelCheckpoint("saved", save_top_k=0), ckpt_path=path)
        assert resumed_events == events
        assert_same_weights(actual, expected)


class Thawing(Regression):
    """Changes by epoch what is trained, which layers are in train mode, and what the loader holds."""

    def __init__(self):
        super().__init__(middle=partial(nn.BatchNorm1d, 8))
        self.net[0].requires_grad_(False)

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.net[0].requires_grad_(True)
            self.net[1].eval()

    def train_dataloader(self):
        return DataLoader(Subset(dataset(), torch.randperm(37)[: 8 + 2 * self.current_epoch].tolist()), 4)


class OwnSchedule(Regression):
    automatic_optimization = False

    def training_step(self, batch):
        self.zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()

    def on_train_epoch_end(self):
        self.lr_schedulers().step()

    def train_dataloader(self):
        return loader(12, 4)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [lr_scheduler.ExponentialLR(optimizer, 0.5)]


@pytest.mark.parametrize(("kind", "reload"), [(Thawing, 0), (Thawing, 1), (Thawing, 2), (OwnSchedule, 0)])
def test_what_epoch_hooks_did_survives(kind, reload):
    run = partial(fitted, batches=None, max_epochs=4, reload_dataloaders_every_n_epochs=reload)
    expected = run(kind())
    for steps in range(1, expected.global_step):
        run(kind(), max_steps=steps).trainer.save_checkpoint("stopped.ckpt")
        assert_same_weights(run(kind(), ckpt_path="stopped.ckpt"), expected)


class Swapping(accel.Callback):
    """Validates other weights, as a moving average does, and is preempted meanwhile."""

    def __init__(self, preempted=False):
        self.preempted, self.shift = preempted, 0

    def on_train_batch_end(self, trainer, pl_module, *_):
        self.shift += 1

    def on_validation_start(self, trainer, pl_module):
        self.own = pl_module.net[0].bias.data
        pl_module.net[0].bias.data = self.own + self.shift

    def on_validation_batch_end(self, *_):
        if self.preempted and self.shift:
            signal.raise_signal(signal.SIGTERM)

    def on_validation_end(self, trainer, pl_module):
        pl_module.net[0].bias.data = self.own

    def state_dict(self):
        return {"shift": self.shift}

    def load_state_dict(self, state_dict):
        self.shift = state_dict["shift"]


def test_a_signal_does_not_save_weights_that_were_swapped_in_for_validation():
    run = partial(fitted, batches=loader(), val=loader(), max_epochs=2)
    expected = run(Validated(), callbacks=Swapping())
    with pytest.raises(SystemExit):
        run(Validated(), callbacks=Swapping(preempted=True))
    resumed = run(Validated(), callbacks=Swapping(), ckpt_path="last")
    assert_same_weights(resumed, expected)
    resumed.trainer.save_checkpoint("end.ckpt")
    (result,) = trainer(callbacks=Swapping()).validate(Validated(), loader(), ckpt_path="end.ckpt")
    assert result["val_loss"] == pytest.approx(expected.trainer.callback_metrics["val_loss"])


def test_a_run_that_stopped_early_stays_stopped():
    def steps(patience):
        stopper = accel.callbacks.EarlyStopping("val_loss", patience=patience, min_delta=9)
        options = {"callbacks": stopper, "max_epochs": 9, "enable_checkpointing": True}
        return fitted(Validated(), loader(), loader(), "last", **options).global_step

    assert [steps(1), steps(1), steps(2)] == [10, 10, 15]


def test_a_sampler_that_cannot_be_restored_is_reported():
    class Secretive:
        def __init__(self, indices):
            self.forever = itertools.cycle(indices)

        def __iter__(self):
            return itertools.islice(self.forever, 36)

    def batches():
        return DataLoader(dataset(), 8, sampler=Secretive(range(37)))

    fitted(Regression(), batches(), max_epochs=2, max_steps=7).trainer.save_checkpoint("seven.ckpt")
    with pytest.warns(UserWarning, match="may repeat or skip"):
        fitted(Regression(), batches(), max_epochs=2, ckpt_path="seven.ckpt")


def test_torchmetrics_state_survives():
    torchmetrics = pytest.importorskip("torchmetrics")

    class Summing(Regression):
        def __init__(self):
            super().__init__()
            self.total = torchmetrics.SumMetric()

        def training_step(self, batch):
            self.total.update(len(batch[0]))
            self.log("samples", self.total, on_step=False, on_epoch=True)
            return self.loss(batch)

    fitted(Summing(), loader(), max_steps=2).trainer.save_checkpoint("two.ckpt")
    assert fitted(Summing(), loader(), ckpt_path="two.ckpt").trainer.callback_metrics["samples"] == 37


@pytest.mark.parametrize(("kind", "replays"), [(Augmented, False), (Remembering, False), (Streamed, True)])
def test_what_can_skip_ahead_does(kind, replays, capsys):
    fitted(Regression(), DataLoader(kind(), 4), max_steps=5).trainer.save_checkpoint("five.ckpt")
    fitted(Regression(), DataLoader(rows := kind(), 4), ckpt_path="five.ckpt")
    assert ("Reading 5 batches again" in capsys.readouterr().err) == replays
    assert replays or rows.loaded == 6


def test_a_new_batch_size_goes_on_at_the_same_sample_or_is_refused():
    fitted(Regression(), loader(batch_size=4), max_steps=1, accumulate_grad_batches=2).trainer.save_checkpoint(
        "one.ckpt"
    )
    assert_same_weights(fitted(Regression(), loader(), ckpt_path="one.ckpt"), plain_fit(Regression(), loader()), 1e-6)
    with pytest.raises(MisconfigurationException, match="end of an epoch"):
        fitted(Regression(), loader(batch_size=5), ckpt_path="one.ckpt")


def test_last_starts_fresh_and_then_goes_on(capsys):
    run = partial(fitted, batches=loader(), ckpt_path="last", logger=True, enable_checkpointing=True)
    run(Regression(), max_steps=3, max_epochs=2)
    assert "starts fresh" in capsys.readouterr().err
    assert_same_weights(run(Regression(), max_epochs=2), plain_fit(Regression(), loader(), epochs=2))
    assert [folder.name for folder in Path("lightning_logs").iterdir()] == ["version_0"]


def test_best_is_the_monitored_checkpoint():
    saver = ModelCheckpoint(monitor="val_loss", mode="max")
    run = trainer(max_epochs=3, callbacks=saver, enable_checkpointing=True)
    run.fit(Validated(), loader(), loader())
    assert "epoch=2" not in saver.best_model_path
    assert run.test(dataloaders=loader(), ckpt_path="best") == [{"test_loss": pytest.approx(saver.best_model_score)}]


def test_a_weights_only_checkpoint_cannot_be_resumed():
    fitted(Regression(), loader()).trainer.save_checkpoint("weights.ckpt", weights_only=True)
    with pytest.raises(CheckpointError, match="load_from_checkpoint"):
        fitted(Regression(), loader(), ckpt_path="weights.ckpt")


def test_compiled_layers_are_saved_under_their_plain_names():
    def compiled():
        model = Regression()
        model.net = torch.compile(model.net, backend="eager")
        return model

    fitted(compiled(), loader(32)).trainer.save_checkpoint("compiled.ckpt")
    assert torch.load("compiled.ckpt", weights_only=True)["state_dict"].keys() == Regression().state_dict().keys()
    resumed = fitted(compiled(), loader(32), ckpt_path="compiled.ckpt", max_epochs=2)
    assert_same_weights(resumed.net._orig_mod, plain_fit(Regression(), loader(32), epochs=2).net)
