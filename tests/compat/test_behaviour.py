"""Small behaviours that programs written for Lightning rely on."""

import copy
import pickle
import warnings
from argparse import Namespace
from pathlib import Path

import pytest
import torch
import yaml
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler

import accel
from accel.callbacks import EarlyStopping, ModelCheckpoint, RichProgressBar, TQDMProgressBar
from accel.profilers import Profiler, SimpleProfiler
from accel.utilities import CheckpointError, MisconfigurationException

POINTS = torch.linspace(-1, 1, 16).reshape(8, 2)


class Model(accel.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(2, 1), []
        torch.nn.init.ones_(self.layer.weight)
        torch.nn.init.ones_(self.layer.bias)

    def training_step(self, batch):
        self.log("loss", loss := self.layer(batch).square().mean(), prog_bar=True)
        return loss

    def validation_step(self, batch):
        self.log("score", self.layer(batch).square().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def model_with(**members):
    return type("Changed", (Model,), members)()


def trainer(**options):
    quiet = {"logger": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    return accel.Trainer(**{"accelerator": "cpu", "max_epochs": 2, **quiet, **options})


def fit(model=None, **options):
    fitted = trainer(**options)
    fitted.fit(model or Model(), DataLoader(POINTS, 2), DataLoader(POINTS, 2))
    return fitted


def test_a_step_that_is_none_is_not_run():
    model = Model()
    model.validation_step = model.predict_step = None
    with pytest.warns(UserWarning, match="no `validation_step`"):
        assert list(fit(model).callback_metrics) == ["loss"]
    with pytest.raises(MisconfigurationException, match="predict_step, which is None"):
        trainer().predict(model, DataLoader(POINTS))


def test_fast_dev_run_has_a_logger_that_takes_anything_and_writes_nothing():
    model = model_with(on_train_start=lambda self: (self.logger.experiment.add_image(1), self.logger.log_image(2)))
    assert fit(model, fast_dev_run=True, logger=accel.loggers.CSVLogger("logs")).global_step == 1
    assert fit(fast_dev_run=True).logger is None
    assert not list(Path().iterdir())


def test_a_missing_checkpoint_is_both_errors():
    for load in (Model.load_from_checkpoint, lambda path: trainer().validate(Model(), [POINTS], ckpt_path=path)):
        with pytest.raises(FileNotFoundError, match=r"absent\.ckpt does not exist") as raised:
            load("absent.ckpt")
        assert isinstance(pickle.loads(pickle.dumps(raised.value)), CheckpointError)


def test_strict_loading_none_is_strict():
    fit().save_checkpoint("a.ckpt")
    model = model_with(strict_loading=None)
    model.more = torch.nn.Linear(1, 1)
    with pytest.raises(CheckpointError, match="more"):
        trainer().validate(model, [POINTS], ckpt_path="a.ckpt")


class Rolled(SequentialSampler):
    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(torch.arange(8).roll(self.epoch).tolist())


def test_a_hook_sees_the_samplers_epoch_and_may_change_it_also_in_a_resumed_run():
    class Shifting(Model):
        def on_train_epoch_start(self):
            sampler = self.trainer.train_dataloader.sampler
            assert sampler.epoch == self.current_epoch
            sampler.set_epoch(self.current_epoch + 3)

        def on_train_batch_start(self, batch, batch_idx):
            self.seen.append(batch)

    def run(**options):
        model, resumed = Shifting(), options.pop("ckpt_path", None)
        trainer(**options).fit(model, DataLoader(POINTS, 2, sampler=Rolled(POINTS)), ckpt_path=resumed)
        return torch.cat(model.seen)

    wanted = torch.cat([POINTS.roll(3, 0), POINTS.roll(4, 0)])
    assert torch.equal(torch.cat([run(max_steps=6), run(ckpt_path="last")]), wanted)


def test_from_datasets_tells_a_constructor_that_asks():
    class Data(accel.DataModule):
        def __init__(self, name, batch_size=9):
            super().__init__()
            self.given = name, batch_size

    data = Data.from_datasets(POINTS, (POINTS, POINTS), batch_size=2, name="a")
    assert (data.given, [len(loader) for loader in data.val_dataloader()]) == (("a", 2), [4, 4])


def test_hparams_initial_keeps_nested_values_and_shares_models():
    class Configured(accel.Module):
        def __init__(self, sizes, options, backbone):
            super().__init__()
            self.save_hyperparameters()

    model = Configured({"a": [[1]]}, Namespace(rates=[1]), torch.nn.ReLU())
    for changed in (model.hparams, model.hparams_initial):
        changed.sizes["a"][0].append(2)
        changed.options.rates.clear()
    assert (model.hparams_initial.sizes, model.hparams_initial.options.rates) == ({"a": [[1]]}, [1])
    assert model.hparams_initial.backbone is model.hparams.backbone


def test_the_bars_refresh_rate_and_theme(capsys, monkeypatch):
    monkeypatch.setattr("accel.callbacks.progress._SECONDS_BETWEEN_LINES", 0)
    bar = TQDMProgressBar(refresh_rate=2)
    trainer(callbacks=bar, max_epochs=1).fit(Model(), DataLoader(POINTS, 2))
    shown = capsys.readouterr().err
    assert (bar.refresh_rate, [f"{done}/4" in shown for done in (1, 2, 3, 4)]) == (2, [False, True, False, True])
    fit(callbacks=RichProgressBar(theme={"metrics_format": ".0%"}), max_epochs=1)
    assert capsys.readouterr().err.rstrip().endswith("%")


def test_overrides_of_saving_and_stopping_are_called():
    class Sidecar(ModelCheckpoint):
        def _save_checkpoint(self, trainer, filepath):
            super()._save_checkpoint(trainer, filepath)
            Path(f"{filepath}.txt").touch()

        def _remove_checkpoint(self, trainer, filepath):
            super()._remove_checkpoint(trainer, filepath)
            Path(f"{filepath}.txt").unlink()

    class Late(EarlyStopping):
        def _run_early_stopping_check(self, trainer):
            if trainer.current_epoch >= 2:
                super()._run_early_stopping_check(trainer)

    saver, stopper = Sidecar("kept", "{epoch}", "score"), Late("score", stopping_threshold=99)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "accel never calls")
        fitted = fit(callbacks=[saver, stopper], max_epochs=9)
    assert sorted(path.name for path in Path("kept").iterdir()) == ["epoch=2.ckpt", "epoch=2.ckpt.txt"]
    assert (stopper.stopping_reason.name, fitted.early_stopping_callbacks) == ("STOPPING_THRESHOLD", [stopper])
    saver.to_yaml()
    assert yaml.safe_load(Path("kept/best_k_models.yaml").read_text()) == {
        saver.best_model_path: saver.best_model_score
    }
    assert [saver.check_monitor_top_k(fitted, saver.kth_value + more) for more in (-1, 1)] == [True, False]


@pytest.mark.parametrize(
    ("base", "name"),
    [
        (TQDMProgressBar, "init_train_tqdm"),
        (RichProgressBar, "configure_columns"),
        (ModelCheckpoint, "_monitor_candidates"),
    ],
)
def test_an_override_that_is_never_called_is_reported(base, name):
    with pytest.warns(UserWarning, match=f"accel never calls Mine.{name}, so it has no effect. Use "):
        fit(callbacks=type("Mine", (base,), {name: lambda self: None})(), max_epochs=1)


def test_a_profiler_with_start_and_stop():
    class Listing(Profiler):
        def start(self, action_name):
            calls.append(f"+{action_name}")

        def stop(self, action_name):
            calls.append(f"-{action_name}")

    calls = []
    fit(profiler=Listing(), fast_dev_run=True)
    assert calls[calls.index("+backward") + 1] == "-backward"
    simple = SimpleProfiler()
    simple.start("mine")
    simple.stop("mine")
    assert "mine" in simple.summary()


def test_lacking_attributes_leave_other_lookups_alone():
    class Both(accel.Callback, torch.nn.Module):
        @property
        def broken(self):
            return self.absent

    both = Both()
    both.layer = torch.nn.ReLU()
    assert isinstance(copy.deepcopy(both).layer, torch.nn.ReLU)
    with pytest.raises(AttributeError, match="'absent'"):
        _ = type("Plain", (accel.Callback,), {"broken": Both.broken})().broken
    with pytest.raises(AttributeError, match=r"'train_progress_bar'\. Use `get_metrics`"):
        _ = TQDMProgressBar().train_progress_bar


def test_hooks_that_are_none_are_not_called():
    names = ("prepare_data", "setup", "configure_model", "on_train_epoch_end", "on_save_checkpoint")
    assert fit(model_with(**dict.fromkeys(names))).global_step == 8


@pytest.mark.parametrize(
    "setup",
    [
        lambda self, *, stage: self.seen.append(stage),
        lambda self, other=None, stage=None: self.seen.append(stage),
        lambda self, **kwargs: self.seen.append(kwargs["stage"]),
        lambda self, phase: self.seen.append(phase),
        lambda self, *args: self.seen.extend(args),
    ],
)
def test_the_stage_reaches_any_signature(setup):
    assert fit(model_with(setup=setup, teardown=setup), fast_dev_run=True).lightning_module.seen == ["fit", "fit"]


def test_a_validation_sampler_has_its_epoch_before_the_hooks():
    model = model_with(on_validation_start=lambda self: self.seen.append(self.trainer.val_dataloaders.sampler.epoch))
    trainer().fit(model, DataLoader(POINTS, 8), DataLoader(POINTS, 8, sampler=Rolled(POINTS)))
    assert model.seen == [0, 1]


def test_a_module_logs_and_steps_through_an_engine():
    model = model_with(on_my_event=lambda self, value: self.seen.append(value))
    logger = accel.loggers.CSVLogger("logs")
    engine = accel.Fabric(accelerator="cpu", loggers=logger)
    prepared, optimizer = engine.setup(model, model.configure_optimizers())
    assert (model.fabric, model.optimizers(), model.logger, model.on_gpu) == (engine, optimizer, logger, False)
    model.manual_backward(prepared.training_step(POINTS))
    optimizer.step()
    engine.call("on_my_event", value=3)
    logger.save()

    plain = Model()
    (loss := plain.layer(POINTS).square().mean()).backward()
    plain.configure_optimizers().step()
    assert (model.seen, torch.equal(model.layer.weight, plain.layer.weight)) == ([3], True)
    assert f"{loss.item():.6f}"[:-1] in Path(logger.log_dir, "metrics.csv").read_text()
    assert copy.deepcopy(model).fabric is None


class Understated(IterableDataset):
    def __len__(self):
        return 3

    def __iter__(self):
        return iter(POINTS)


def test_a_loader_that_passes_its_length_is_read_on_and_told_how_to_end():
    with pytest.warns(UserWarning, match="past its length of 3.*limit_train_batches=3"):
        (whole := trainer(max_epochs=1)).fit(Model(), DataLoader(Understated()))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*past its length")
        (cut := trainer(max_epochs=1, limit_train_batches=3)).fit(Model(), DataLoader(Understated()))
    assert (whole.global_step, cut.global_step) == (8, 3)


def test_a_dict_of_loaders_with_an_iterable_dataset_has_a_length():
    model = model_with(training_step=lambda self, batch: Model.training_step(self, batch["long"]))
    fitted = trainer()
    fitted.fit(model, {"short": DataLoader(Understated()), "long": DataLoader(POINTS)})
    assert fitted.estimated_stepping_batches == fitted.global_step == 16


@pytest.mark.parametrize("scheduling", [{1: 3}, {0: 4, 2: 2, 9: 1}])
def test_the_estimate_of_the_steps_follows_an_accumulation_schedule(scheduling):
    model = model_with(on_train_batch_end=lambda self, *_: self.seen.append(self.trainer.estimated_stepping_batches))
    fitted = fit(model, max_epochs=3, callbacks=accel.callbacks.GradientAccumulationScheduler(scheduling))
    assert set(model.seen) == {fitted.global_step}


def test_resetting_the_epochs_lets_a_trainer_fit_again():
    fitted = fit()
    fitted.fit_loop.epoch_progress.reset()
    fitted.fit(fitted.lightning_module, DataLoader(POINTS, 2))
    assert (fitted.current_epoch, fitted.global_step) == (2, 16)


def test_logged_metrics_has_step_values_that_were_not_due_for_the_log():
    fitted = fit(log_every_n_steps=50)
    torch.testing.assert_close(fitted.logged_metrics, fitted.callback_metrics)
