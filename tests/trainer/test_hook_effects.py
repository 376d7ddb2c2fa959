"""What hooks did to a run comes back on resume, once."""

from functools import partial

import pytest
import torch
from torch import nn

import accel
from accel.callbacks import ModelCheckpoint
from accel.utilities import CheckpointError
from tests.toys import Regression, Validated, assert_same_weights, fitted, loader, sgd, trainer

pytestmark = pytest.mark.filterwarnings("ignore:The checkpoint has state for callbacks")
SAVING = {"enable_checkpointing": True}


class FrozenAtStart(Regression):
    def __init__(self):
        super().__init__(middle=nn.Dropout)

    def on_fit_start(self):
        self.net[0].requires_grad_(False)

    def on_train_start(self):
        self.net[1].eval()

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.net.requires_grad_(True).train()


class GrowingGroups(Regression):
    def configure_optimizers(self):
        return sgd(self.net[3].parameters())

    def on_train_start(self):
        self.optimizers().param_groups[0]["lr"] *= 0.5
        self.optimizers().add_param_group({"params": [self.net[0].bias]})

    def on_train_epoch_end(self):
        self.optimizers().param_groups[0]["weight_decay"] += 0.1
        self.optimizers().state.pop(self.net[3].bias, None)
        if self.current_epoch == 0:
            self.optimizers().add_param_group({"params": [self.net[0].weight], "lr": 0.01})


class ChangingWeights(Regression):
    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.ones(()))
        self.epochs_ended = 0

    def loss(self, batch):
        return super().loss(batch) * self.gain / (1 + self.epochs_ended)

    def on_train_start(self):
        self.net[3].weight.data.mul_(2)

    def on_train_epoch_end(self):
        self.gain *= 0.7
        self.epochs_ended += 1

    def on_train_end(self):
        self.net[0].weight.data.add_(1)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["epochs_ended"] = self.epochs_ended

    def on_load_checkpoint(self, checkpoint):
        self.epochs_ended = checkpoint["epochs_ended"]


class ChangingSettings(Regression):
    def on_train_start(self):
        self.trainer.max_epochs += 1

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.trainer.accumulate_grad_batches, self.trainer.gradient_clip_val = 2, 0.1
            self.trainer.limit_train_batches = 2


class ChangingHparams(Regression):
    def __init__(self, gain=1.0):
        super().__init__()
        self.save_hyperparameters()

    def loss(self, batch):
        return super().loss(batch) * self.hparams.gain

    def on_train_start(self):
        self.hparams.gain *= 2

    def on_train_epoch_end(self):
        self.hparams.gain *= 0.7


KINDS = [FrozenAtStart, GrowingGroups, ChangingWeights, ChangingSettings, ChangingHparams]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("reload", [0, 1])
def test_from_every_stop(kind, reload):
    def run(**arguments):
        return fitted(
            kind(), loader(12, 4, shuffle=True), max_epochs=3, reload_dataloaders_every_n_epochs=reload, **arguments
        )

    expected = run(
        callbacks=ModelCheckpoint("steps", "{step}", save_top_k=-1, every_n_train_steps=1), enable_checkpointing=True
    )
    for steps in range(1, expected.global_step + 1):
        stopped = run(max_steps=steps)
        stopped.trainer.save_checkpoint("after.ckpt")
        assert_same_weights(kind.load_from_checkpoint("after.ckpt") if kind is ChangingWeights else stopped, stopped)
        for path in (f"steps/step={steps}.ckpt", "after.ckpt"):
            assert_same_weights(run(ckpt_path=path), expected)


def test_the_new_runs_arguments_win_and_should_stop_is_forgotten():
    class Stopping(ChangingSettings):
        def on_train_batch_end(self, *_):
            self.trainer.should_stop = self.global_step == 4 and not self.trainer.ckpt_path

    fitted(Stopping(), loader(12, 4), max_epochs=3).trainer.save_checkpoint("a.ckpt")
    resumed = fitted(Stopping(), loader(12, 4), ckpt_path="a.ckpt", max_epochs=3, gradient_clip_val=5).trainer
    assert (resumed.gradient_clip_val, resumed.accumulate_grad_batches, resumed.current_epoch) == (5, 2, 4)


def test_what_a_start_hook_does_only_on_resume_stays():
    class Lowering(accel.Callback):
        def on_train_start(self, trainer, module):
            trainer.optimizers[0].param_groups[0]["lr"] = 0
            nn.init.zeros_(module.net[0].bias)

    fitted(Regression(), loader()).trainer.save_checkpoint("a.ckpt")
    resumed = fitted(Regression(), loader(), ckpt_path="a.ckpt", max_epochs=2, callbacks=Lowering())
    assert resumed.global_step == 10 and not resumed.net[0].bias.any()


def test_what_a_start_hook_works_out_from_the_new_runs_arguments_stays():
    class Counting(ChangingHparams):
        def on_train_start(self):
            self.hparams.steps = self.trainer.estimated_stepping_batches

    fitted(Counting(), loader()).trainer.save_checkpoint("a.ckpt")
    assert fitted(Counting(), loader(), ckpt_path="a.ckpt", max_epochs=3).hparams.steps == 15


def test_each_resume_may_set_another_learning_rate():
    class Setting(accel.Callback):
        def __init__(self, change):
            self.change = change

        def on_train_start(self, trainer, module):
            group = trainer.optimizers[0].param_groups[0]
            group["lr"] = self.change(group["lr"])

    changes = [lambda lr: lr, lambda lr: lr / 2, lambda lr: lr / 2, lambda _: 0.04, lambda _: 0.001]
    rates = []
    for epochs, change in enumerate(changes, 1):
        run = partial(fitted, ckpt_path="last", enable_checkpointing=True, max_epochs=epochs, callbacks=Setting(change))
        rates.append(run(Regression(), loader(8)).trainer.optimizers[0].param_groups[0]["lr"])
    assert rates == [0.1, 0.05, 0.05, 0.04, 0.001]


def test_a_callbacks_state_may_be_made_by_its_start_hook():
    class Late(accel.Callback):
        saved = 0

        def on_train_start(self, *_):
            self.count = self.saved

        def on_train_epoch_end(self, *_):
            self.count += 1

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.saved = state["count"]

    for epochs in (1, 2, 3):
        fitted(Regression(), loader(8), None, "last", max_epochs=epochs, callbacks=(late := Late()), **SAVING)
        assert late.count == epochs


def test_optimizer_state_follows_a_key_that_on_load_checkpoint_renames():
    class Renamed(Regression):
        def __init__(self):
            super().__init__()
            self.body = self._modules.pop("net")

        def forward(self, inputs):
            return self.body(inputs)

        def on_load_checkpoint(self, checkpoint):
            checkpoint["state_dict"] = {k.replace("net", "body"): v for k, v in checkpoint["state_dict"].items()}

    fitted(Regression(), loader()).trainer.save_checkpoint("a.ckpt")
    assert_same_weights(*(fitted(Renamed(), loader(), None, path, max_epochs=2) for path in ("a.ckpt", None)))


def test_a_scheduler_that_a_hook_replaced_is_not_loaded_into_another():
    class Replacing(Regression):
        def configure_optimizers(self):
            return [optimizer := sgd(self.parameters())], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

        def on_train_epoch_start(self):
            scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.trainer.optimizers[0], 5)
            self.trainer.lr_scheduler_configs[0].scheduler = scheduler

    fitted(Replacing(), loader()).trainer.save_checkpoint("a.ckpt")
    with pytest.raises(CheckpointError, match="CosineAnnealingLR, which a hook"):
        fitted(Replacing(), loader(), ckpt_path="a.ckpt", max_epochs=2)


def test_a_callback_counts_its_start_once():
    class Counting(accel.Callback):
        starts = 0

        def on_train_start(self, *_):
            self.starts += 1

        def state_dict(self):
            return {"starts": self.starts}

        def load_state_dict(self, state):
            self.starts = state["starts"]

    for epochs in (1, 2, 3):
        fitted(
            Regression(),
            loader(),
            ckpt_path="last",
            max_epochs=epochs,
            callbacks=(counting := Counting()),
            enable_checkpointing=True,
        )
        assert counting.starts == 1


def test_what_the_user_changes_after_a_run_is_saved_as_it_is():
    model = fitted(ChangingWeights(), loader(), max_steps=2)
    nn.init.zeros_(model.net[3].bias)
    model.trainer.save_checkpoint("a.ckpt")
    assert not fitted(ChangingWeights(), loader(), ckpt_path="a.ckpt", max_steps=2).net[3].bias.any()


class Averaging(accel.Callback):
    """Validates a moving average of the weights."""

    average = None

    def on_train_batch_end(self, trainer, module, *_):
        weights = [weight.detach() for weight in module.parameters()]
        self.average = [0.7 * old + 0.3 * new for old, new in zip(self.average or weights, weights, strict=True)]

    def swap(self, trainer, module):
        for weight, average in zip(module.parameters(), self.average, strict=True) if self.average else ():
            own = weight.detach().clone()
            weight.detach().copy_(average)
            average.copy_(own)

    on_validation_start = on_validation_end = swap

    def state_dict(self):
        return {"average": self.average}

    def load_state_dict(self, state):
        self.average = state["average"]


class Calibrated(Validated):
    def __init__(self):
        super().__init__()
        self.register_buffer("threshold", torch.zeros(()))

    def on_validation_epoch_end(self):
        self.threshold.fill_(self.global_step)

    def on_train_epoch_end(self):
        self.net[3].bias.data.mul_(0.5)


@pytest.mark.parametrize("options", [{}, {"val_check_interval": 2}])
@pytest.mark.parametrize("callbacks", [lambda: [Averaging()], list])
def test_a_ranked_file_holds_the_weights_that_got_its_score_and_resumes(options, callbacks):
    run = partial(fitted, batches=loader(16, 4), val=loader(8), max_epochs=2, **options)
    saver = ModelCheckpoint("c", monitor="val_loss", save_top_k=-1)
    expected = run(Calibrated(), callbacks=[*callbacks(), saver], enable_checkpointing=True)
    assert len(saver.best_k_models) >= 2
    for path, score in saver.best_k_models.items():
        model = Calibrated.load_from_checkpoint(path)
        assert model.threshold == torch.load(path)["global_step"]
        assert trainer().validate(model, loader(8), verbose=False)[0]["val_loss"] == pytest.approx(score.item())
        assert_same_weights(run(Calibrated(), ckpt_path=path, callbacks=callbacks()), expected)
