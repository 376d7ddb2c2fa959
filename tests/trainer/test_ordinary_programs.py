"""Things that people's programs do on one process: each is right, or is stopped with the way out."""

import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import accel
from accel.utilities import MisconfigurationException
from tests.toys import Regression, Validated, assert_same_weights, fitted, loader, plain_fit, trainer


def test_log_works_whoever_compiled():
    class Logging(Validated):
        def training_step(self, batch):
            loss = self.loss(batch)
            self.log("loss", loss, on_epoch=True)
            return loss

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.log("size", batch[0].sum())

    class Decorated(Logging):
        training_step = torch.compile(Logging.training_step, backend="eager")
        validation_step = torch.compile(Logging.validation_step, backend="eager")
        on_train_batch_end = torch.compile(Logging.on_train_batch_end, backend="eager")

    expected = fitted(Logging(), loader(32), loader(8)).trainer.callback_metrics
    assert len(expected) == 5
    for model in (Decorated(), torch.compile(Logging(), backend="eager")):
        assert fitted(model, loader(32), loader(8)).trainer.callback_metrics == expected


def test_one_name_for_several_loaders_combines_them():
    torchmetrics = pytest.importorskip("torchmetrics")

    class Sharing(Regression):
        def __init__(self, objects):
            super().__init__()
            self.means = nn.ModuleList(torchmetrics.MeanMetric() for _ in range(objects))

        def validation_step(self, batch, batch_idx, dataloader_idx):
            (metric := self.means[dataloader_idx % len(self.means)]).update(batch)
            self.log_dict({"plain": batch.mean(), "object": metric}, add_dataloader_idx=False)

    loaders = [DataLoader(torch.ones(6), 4), DataLoader(torch.full((2,), 5.0), 4)]
    assert trainer().validate(Sharing(1), loaders, verbose=False) == [{"plain": 2, "object": 2}] * 2
    with pytest.raises(MisconfigurationException, match="two torchmetrics objects"):
        trainer().validate(Sharing(2), loaders)


def test_a_metric_that_computes_a_dict_logs_each_entry():
    torchmetrics = pytest.importorskip("torchmetrics")

    class Ranges(Regression):
        def __init__(self):
            super().__init__()
            self.classes = torchmetrics.ClasswiseWrapper(torchmetrics.Recall("multiclass", num_classes=2, average=None))

        def test_step(self, batch):
            self.classes(torch.zeros_like(batch), batch)
            self.log("recall", self.classes)

    (result,) = trainer().test(Ranges(), DataLoader(torch.tensor([0, 1, 1, 0]), 2), verbose=False)
    assert result == {"recall/multiclassrecall_0": 1, "recall/multiclassrecall_1": 0}


def test_kept_metrics_outlive_the_next_run():
    run = fitted(model := Validated(), loader(), loader()).trainer
    kept = run.callback_metrics
    run.test(model, loader(), verbose=False)
    assert (list(kept), list(run.callback_metrics)) == (["val_loss"], ["test_loss"])


class Plateau(Validated):
    def __init__(self, **entry):
        super().__init__()
        self.entry = {"monitor": "val_loss", **entry}

    def configure_optimizers(self):
        self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer := super().configure_optimizers())
        return [optimizer], [{"scheduler": self.plateau, **self.entry}]


@pytest.mark.parametrize(
    ("entry", "cadence", "steps"),
    [({}, {"check_val_every_n_epoch": 3}, 2), ({"interval": "step"}, {"val_check_interval": 2}, 12), ({}, {}, 6)],
)
def test_a_plateau_scheduler_sees_each_value_once(entry, cadence, steps):
    def run(**arguments):
        return fitted(Plateau(**entry), loader(), loader(8), max_epochs=6, **cadence, **arguments)

    assert run().plateau.last_epoch == steps
    run(max_steps=17).trainer.save_checkpoint("a.ckpt")
    assert run(ckpt_path="a.ckpt").plateau.last_epoch == steps


def test_a_plateau_metric_that_validation_does_not_log_is_an_error():
    with pytest.raises(MisconfigurationException, match="'val_los'"):
        fitted(Plateau(monitor="val_los"), loader(), loader(8), max_epochs=4, check_val_every_n_epoch=2)


def test_a_scheduler_of_another_library_needs_its_hook():
    class ByEpoch:
        state_dict = dict

        def step(self, epoch):
            seen.append(epoch)

    class Scheduled(Regression):
        def configure_optimizers(self):
            return [super().configure_optimizers()], [ByEpoch()]

    class Hooked(Scheduled):
        def lr_scheduler_step(self, scheduler, metric):
            scheduler.step(self.current_epoch)

    seen, model = [], Scheduled()
    with pytest.raises(MisconfigurationException, match="lr_scheduler_step"):
        fitted(model, loader())
    fitted(Hooked(), loader(), max_epochs=2)
    assert (model.global_step, seen) == (0, [0, 1])


def test_a_run_inside_a_run_needs_a_second_trainer():
    class Peeking(accel.Callback):
        def on_train_batch_end(self, outer, module, *_):
            with pytest.raises(MisconfigurationException, match="second Trainer"):
                outer.predict(module, loader())
            assert len(trainer().predict(module, [torch.ones(1, 4)])) == 1

    class Predicting(Regression):
        def training_step(self, batch):
            self.log("step", self.global_step)
            return self.loss(batch)

    actual = fitted(Predicting(), loader(37, 4), callbacks=Peeking(), accumulate_grad_batches=2)
    assert_same_weights(actual, plain_fit(Regression(), loader()), 1e-6)


@pytest.mark.parametrize("weight", [torch.ones(8), [1, 2], "3"])
def test_a_weight_must_be_one_number(weight):
    class Weighted(Regression):
        def training_step(self, batch):
            return {"loss": self.loss(batch), "weight": weight}

    with pytest.raises(MisconfigurationException, match="one number"):
        fitted(Weighted(), loader())


@pytest.mark.parametrize("limit", [{"max_epochs": 1}, {"max_steps": 3}])
def test_a_fit_with_nothing_left_says_so(limit, capsys):
    model = fitted(Regression(), loader(), **limit)
    model.trainer.save_checkpoint("a.ckpt")
    assert "Nothing is left" not in capsys.readouterr().err
    assert_same_weights(fitted(Regression(), loader(), ckpt_path="a.ckpt", **limit), model)
    assert f"reached {next(iter(limit))}=" in capsys.readouterr().err


def test_training_wholly_in_eval_mode_warns():
    model = Regression()
    model.net[0].eval()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fitted(model, loader())
    model.net.eval()
    with pytest.warns(UserWarning, match="eval mode"):
        fitted(model, loader())


def test_ckpt_path_can_be_set():
    fitted(Regression(), loader()).trainer.save_checkpoint("a.ckpt")
    run = trainer(max_epochs=2)
    run.ckpt_path = "a.ckpt"
    run.fit(model := Regression(), loader())
    assert_same_weights(model, plain_fit(Regression(), loader(), epochs=2))
    assert run.ckpt_path == "a.ckpt" and model.global_step == 10
