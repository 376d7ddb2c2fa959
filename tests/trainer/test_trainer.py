import copy
import pickle
from argparse import Namespace
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch.utils.data import DataLoader

import accel
from accel.utilities import CheckpointError, MisconfigurationException
from tests.toys import Regression, Rows, Validated, assert_same_weights, dataset, fitted, loader, trainer


class Diary(accel.Callback):
    def __init__(self):
        self.validated_at, self.validation_batches = [], 0

    def on_validation_start(self, trainer, pl_module):
        self.validated_at.append(trainer.global_step)

    def on_validation_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.validation_batches += 1


@pytest.mark.parametrize(
    ("arguments", "steps", "validated_at", "validation_batches"),
    [
        ({}, 10, [0, 5, 10], 8),
        ({"num_sanity_val_steps": -1, "limit_train_batches": 0.4}, 4, [0, 2, 4], 9),
        ({"num_sanity_val_steps": 0, "val_check_interval": 0.5, "limit_val_batches": 1}, 10, [2, 4, 7, 9], 4),
        ({"val_check_interval": 4, "check_val_every_n_epoch": None}, 10, [0, 4, 8], 8),
        ({"val_check_interval": {"seconds": 0}, "max_steps": 2}, 2, [0, 1, 2], 8),
        ({"val_check_interval": "00:00:00:00", "max_steps": 2}, 2, [0, 1, 2], 8),
        ({"check_val_every_n_epoch": 2}, 10, [0, 10], 5),
        ({"limit_val_batches": 0, "accumulate_grad_batches": 2}, 6, [], 0),
        ({"max_steps": 7}, 7, [0, 5], 5),
        ({"max_time": {"seconds": 0}, "min_steps": 3, "limit_val_batches": 0}, 3, [], 0),
        ({"max_time": {"seconds": 0}, "min_epochs": 1, "limit_val_batches": 0}, 5, [], 0),
        ({"fast_dev_run": 2}, 2, [2], 2),
        ({"max_epochs": 0}, 0, [0], 2),
    ],
    ids=str,
)
def test_limits_and_cadence(arguments, steps, validated_at, validation_batches):
    diary = Diary()
    model = fitted(Validated(), loader(), loader(20), **{"max_epochs": 2, "callbacks": diary, **arguments})
    assert (model.global_step, diary.validated_at, diary.validation_batches) == (
        steps,
        validated_at,
        validation_batches,
    )


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"max_epoch": 1}, TypeError, "Did you mean 'max_epochs'"),
        ({"max_epochs": 1.5}, MisconfigurationException, "whole number"),
        ({"accumulate_grad_batches": 0}, MisconfigurationException, "from 1 up"),
        ({"limit_val_batches": 1.5}, MisconfigurationException, "fraction"),
        ({"gradient_clip_algorithm": "nrom"}, MisconfigurationException, "'norm' or 'value'"),
        ({"model_registry": "name"}, MisconfigurationException, "best_model_path"),
        ({"callbacks": [object()]}, MisconfigurationException, "accel's Callback"),
        ({"callbacks": accel.callbacks.ModelCheckpoint()}, MisconfigurationException, "enable_checkpointing=False"),
        ({"val_check_interval": 6}, MisconfigurationException, "more than the 5 batches"),
        ({"val_check_interval": "0.5"}, MisconfigurationException, "a fraction from 0.0 to 1.0"),
        ({"val_check_interval": "1:30"}, MisconfigurationException, "DD:HH:MM:SS"),
        ({"val_check_interval": {"hour": 1}}, MisconfigurationException, "DD:HH:MM:SS"),
        ({"limit_train_batches": 0.1}, MisconfigurationException, "at least 0.2"),
    ],
)
def test_bad_arguments_name_the_way_out(arguments, error, message):
    with pytest.raises(error, match=message):
        fitted(Validated(), loader(), loader(), **arguments)


def test_a_hook_that_accel_lacks_is_refused():
    class Old(Validated):
        def validation_epoch_end(self, outputs):
            pass

    with pytest.raises(MisconfigurationException, match="on_validation_epoch_end"):
        fitted(Old(), loader())


def test_defaults_leave_a_log_and_a_checkpoint_and_fast_dev_run_leaves_nothing(tmp_path):
    accel.Trainer(accelerator="cpu", fast_dev_run=True).fit(Validated(), loader(), loader())
    assert not list(tmp_path.iterdir())
    run, model = accel.Trainer(accelerator="cpu", max_steps=7, default_root_dir="runs"), Validated()
    run.fit(model, loader(), loader())
    folder = tmp_path / "runs/lightning_logs/version_0"
    assert "val_loss" in (folder / "metrics.csv").read_text()
    assert_same_weights(Validated.load_from_checkpoint(folder / "checkpoints/epoch=1-step=7.ckpt"), model)


def test_deterministic_sets_torchs_switch():
    try:
        trainer(deterministic="warn")
        assert torch.is_deterministic_algorithms_warn_only_enabled()
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_datamodule_serves_every_stage_and_later_calls():
    data = accel.DataModule.from_datasets(dataset(), dataset(9), dataset(11), dataset(13), batch_size=4)
    run, model = trainer(), Validated()
    run.fit(model, data)
    assert run.test() == [{"test_loss": pytest.approx(model.loss(dataset(11).tensors).item())}]
    torch.testing.assert_close(torch.cat(run.predict(model, data)), model(dataset(13).tensors[0]))
    assert run.predict(model, data, return_predictions=False) is None


@pytest.mark.parametrize("short", [DataLoader(range(2)), DataLoader(Rows(range(2)))], ids=["map", "iterable"])
def test_shorter_training_loaders_start_over(short):
    seen = []

    class Combining(Regression):
        def training_step(self, batch):
            seen.append((batch["long"].item(), batch["pair"][0].item()))

    fitted(Combining(), {"long": DataLoader(range(5)), "pair": [short, loader(8)]})
    assert seen == [(0, 0), (1, 1), (2, 0), (3, 1), (4, 0)]


def test_nested_batches_keep_their_shape():
    Pair = namedtuple("Pair", "left right")

    @dataclass(frozen=True)
    class Box:
        content: torch.Tensor

    batch = {"pair": Pair(torch.ones(2), [Box(torch.ones(2)), "text"]), "labels": torch.arange(2)}
    echo = type("Echo", (accel.Module,), {"forward": lambda self, batch: batch})()
    (result,) = trainer(precision=64).predict(echo, [batch])
    assert result["pair"].left.dtype == result["pair"].right[0].content.dtype == torch.float64
    assert (result["pair"].right[1], result["labels"].dtype) == ("text", torch.int64)


def test_loaders_are_asked_for_again_when_due():
    class Growing(Regression):
        def train_dataloader(self):
            return loader(8 * (self.current_epoch + 1))

    assert fitted(Growing(), None, max_epochs=4, reload_dataloaders_every_n_epochs=2).global_step == 1 + 1 + 3 + 3


def test_a_generator_that_is_used_up_ends_the_run():
    with pytest.warns(UserWarning, match="no batch in epoch 1"):
        assert fitted(Regression(), iter(loader()), max_epochs=-1).global_step == 5


def test_minus_one_skips_the_rest_of_the_epoch():
    class Impatient(Regression):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 2 else None

    assert fitted(Impatient(), loader(), max_epochs=2).global_step == 4


def test_running_out_of_memory_comes_with_figures_and_advice():
    class Greedy(Regression):
        def training_step(self, batch):
            torch.empty(2**60, dtype=torch.uint8)

    with pytest.raises(RuntimeError, match=r"(?s)used \d.*total \d.*accumulate_grad_batches.*accel estimate"):
        fitted(Greedy(), loader())


def test_a_trained_module_copies_and_pickles_without_its_trainer():
    model = fitted(Regression(), loader())
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same_weights(twin, model)
        assert twin.global_step == 0


class Sized(Regression):
    def __init__(self, width, rate=0.1, secret=None, **extra):
        super().__init__()
        self.save_hyperparameters(ignore="secret")


class Wider(Sized):
    def __init__(self, depth, **others):
        super().__init__(**others)


class Configured(Regression):
    def __init__(self, settings):
        super().__init__()
        self.save_hyperparameters(settings)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (Sized(3, secret=1, tag="a"), {"width": 3, "rate": 0.1, "tag": "a"}),
        (Wider(2, width=5), {"width": 5, "rate": 0.1, "depth": 2}),
        (Configured(Namespace(width=4)), {"width": 4}),
    ],
)
def test_hyperparameters_come_back_from_a_checkpoint(model, expected):
    fitted(model, loader()).trainer.save_checkpoint("model.ckpt")
    assert model.hparams == type(model).load_from_checkpoint("model.ckpt").hparams == expected


def test_load_from_checkpoint_takes_overrides_and_names_what_is_missing():
    fitted(Regression(), loader()).trainer.save_checkpoint("model.ckpt")
    assert Sized.load_from_checkpoint("model.ckpt", width=9).hparams.width == 9
    with pytest.raises(TypeError, match="no value for width"):
        Sized.load_from_checkpoint("model.ckpt")


@pytest.mark.parametrize("seed", [-1, 2**32, 1.5, "x", True])
def test_a_bad_seed_is_refused(seed):
    with pytest.raises(MisconfigurationException, match="whole number"):
        accel.seed_everything(seed)


def test_weights_that_do_not_fit_are_named():
    fitted(Regression(), loader()).trainer.save_checkpoint("model.ckpt")
    with pytest.raises(CheckpointError, match=r"model.ckpt do not fit Regression.*net.1.weight"):
        Regression.load_from_checkpoint("model.ckpt", middle=lambda: torch.nn.Linear(8, 8))


def test_what_lightning_has_and_accel_lacks_names_the_alternative():
    with pytest.raises(AttributeError, match="on_before_optimizer_step"):
        _ = trainer().scaler


def test_a_fit_after_a_failed_one_starts_its_epoch_over():
    class Flaky(Regression):
        failed = False

        def training_step(self, batch, batch_idx):
            if batch_idx == 2 and not self.failed:
                self.failed = True
                raise OSError
            return self.loss(batch)

    run, model = trainer(), Flaky()
    with pytest.raises(OSError):
        run.fit(model, loader())
    run.fit(model, loader())
    assert run.global_step == 2 + 5


def test_another_model_brings_its_own_loader():
    class Own(Validated):
        def val_dataloader(self):
            assert self.optimizers() is not None
            return loader(5)

    expected = trainer().validate(Own())
    assert fitted(Validated(), loader(), loader()).trainer.validate(Own()) == expected
