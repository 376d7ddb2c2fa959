"""Layers and hooks that accel's own watching of the weights and modes must not disturb."""

import io

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import accel
from accel.callbacks import ModelCheckpoint
from tests.toys import assert_same_weights, trainer

DATA = torch.randn(7, 4, generator=torch.Generator().manual_seed(1))


class Plain(accel.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = self.build()

    def build(self):
        return nn.Linear(4, 1)

    def training_step(self, batch):
        return (self.net(batch) - 1).square().mean()

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(model, *callbacks, **options):
    callbacks = [*callbacks, ModelCheckpoint(monitor="loss")]
    own = trainer(max_epochs=2, num_sanity_val_steps=0, callbacks=callbacks, enable_checkpointing=True, **options)
    own.fit(model, DataLoader(DATA, 2), DataLoader(DATA, 2))
    return model


class Scripted(Plain):
    def build(self):
        return torch.jit.script(nn.Linear(4, 1))


class Compiled(Plain):
    def build(self):
        return torch.compile(nn.Sequential(nn.Linear(4, 1)), backend="eager", fullgraph=True)


class Pickling(Plain):
    def on_validation_start(self):
        torch.save(self.net, file := io.BytesIO())
        assert b"accel" not in file.getvalue()

    def validation_step(self, batch):
        torch.save(self.net, io.BytesIO())
        super().validation_step(batch)


class Freezing(Plain):
    def on_validation_start(self):
        self.requires_grad_(False)

    def on_validation_end(self):
        self.requires_grad_(True)


class Functional(Plain):
    def run(self, scale, batch):
        return torch.func.functional_call(self.net, {"weight": self.net.weight * scale}, batch)

    def validation_step(self, batch):
        self.log("loss", self.run(0.9, batch).mean())


class Mapped(Functional):
    def validation_step(self, batch):
        self.log("loss", torch.vmap(self.run, (0, None))(torch.ones(2), batch).mean())


class WithoutMode(Plain):
    def train(self):
        return super().train(True)

    def eval(self):
        return super().train(False)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    "kind",
    [Scripted, Pickling, Freezing, Functional, Mapped, WithoutMode, pytest.param(Compiled, marks=pytest.mark.slow)],
)
def test_a_monitored_run_trains_as_a_plain_one(kind):
    model = fit(kind())
    assert all(map(torch.equal, model.parameters(), fit(Plain()).parameters()))
    assert model.training and model.net.training


def test_a_shared_layer_keeps_its_mode():
    model, shared = Plain(), nn.Dropout()
    model.one, model.other = nn.Sequential(shared), nn.Sequential(shared).eval()
    shared.train()
    fit(model)
    assert shared.training and not model.other.training


class Merging(nn.Linear):
    def __init__(self):
        super().__init__(4, 1, bias=False)
        self.weight.requires_grad_(False)
        self.update = nn.Parameter(torch.zeros(1, 4))

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += -self.update.data if mode else self.update.data
        return super().train(mode)

    def forward(self, batch):
        return batch @ (self.weight + self.update if self.training else self.weight).T


def test_a_ranked_file_of_a_layer_that_merges_its_update_gets_its_score():
    class Adapted(Plain):
        def build(self):
            return Merging()

        def on_validation_epoch_end(self):
            pass

    saver = fit(Adapted()).trainer.checkpoint_callback
    loaded = Adapted.load_from_checkpoint(saver.best_model_path).eval()
    assert loaded.training_step(DATA).item() == pytest.approx(saver.best_model_score.item())


def test_later_hooks_do_not_see_an_average_that_is_swapped_in_for_a_file():
    class Averaging(Plain):
        average = torch.zeros(1, 4)

        def on_train_batch_end(self, *_):
            self.average = self.average.lerp(self.net.weight.data, 0.5)

    class Saving(accel.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            trained = module.net.weight.data.clone()
            module.net.weight.data.copy_(module.average)
            trainer.save_checkpoint("average.ckpt")
            module.net.weight.data.copy_(trained)

    with pytest.warns(UserWarning, match="after changing the weights"):
        model = fit(Averaging(), Saving())
    assert torch.equal(model.average, fit(Averaging()).average)


def test_a_hook_may_name_a_variable_that_is_assigned_after_the_run():
    class Comparing(Plain):
        def on_train_epoch_end(self):
            return self.current_epoch > 2 and model

    model = fit(Comparing())
    assert_same_weights(model, fit(Plain()))


def test_weighing_passes_over_a_weight_without_a_gradient():
    class Detaching(torch.autograd.Function):
        forward = staticmethod(lambda _, loss, weight: loss.clone())
        backward = staticmethod(lambda _, gradient: (gradient, None))

    class Hooked(Plain):
        def training_step(self, batch):
            return Detaching.apply(super().training_step(batch), self.idle)

        def on_before_backward(self, loss):
            pass

    model = Hooked()
    model.idle = nn.Parameter(torch.ones(1))
    assert_same_weights(fit(model, accumulate_grad_batches=2).net, fit(Plain(), accumulate_grad_batches=2).net, 1e-6)
