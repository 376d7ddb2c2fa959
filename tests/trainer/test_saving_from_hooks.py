"""Files that the user's hooks save, and files that are ranked while hooks or steps swap weights."""

import copy
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import accel
from accel.callbacks import ModelCheckpoint
from accel.utilities import CheckpointError
from tests.toys import Regression, Validated, assert_same_weights, fitted, loader, trainer
from tests.trainer.test_hook_effects import KINDS

pytestmark = pytest.mark.filterwarnings("ignore:The checkpoint has state for callbacks")


class Saver:
    def save(self, trainer):
        trainer.save_checkpoint(f"{trainer.global_step}.ckpt")


class Shrinking(accel.Callback):
    def __init__(self, hook):
        setattr(self, hook, self.shrink)

    def shrink(self, trainer, module, *_):
        module.net[0].weight.data.mul_(0.9 + torch.rand(()) / 10)
        trainer.optimizers[0].param_groups[0]["lr"] *= 0.9


class Saving(accel.Callback):
    def __init__(self, hook):
        self.helper = Saver()
        setattr(self, hook, self.write)

    def write(self, trainer, *_):
        self.helper.save(trainer)


@pytest.mark.parametrize(
    "hook", ["on_train_epoch_start", "on_train_batch_end", "on_validation_end", "on_train_epoch_end"]
)
def test_a_file_that_a_hook_saves_resumes_exactly(hook):
    def run(path=None):
        callbacks = [Shrinking(hook), Saving(hook), Shrinking(hook)]
        options = {"max_epochs": 3, "num_sanity_val_steps": 0, "callbacks": callbacks}
        return fitted(Validated(), loader(8, 4, shuffle=True), loader(4), path, **options)

    expected = run()
    for step in (2, 4):
        assert_same_weights(run(f"{step}.ckpt"), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_the_objects_that_went_on_resume_from_an_earlier_point(kind):
    saver = ModelCheckpoint("steps", "{step}", save_top_k=-1, every_n_train_steps=1)
    model, own = kind(), trainer(max_epochs=3, callbacks=saver, enable_checkpointing=True)
    own.fit(model, loader(12, 4))
    expected = copy.deepcopy(model.state_dict())
    own.fit(model, loader(12, 4), ckpt_path="steps/step=1.ckpt")
    assert_same_weights(model, expected)


class Merging(nn.Linear):
    """As LoRA's layers do, it keeps its update in the weight while it is in eval mode."""

    def __init__(self):
        super().__init__(8, 8)
        self.update, self.merged = nn.Parameter(torch.zeros(8, 8)), False

    def train(self, mode=True):
        if mode == self.merged:
            self.weight.data.add_(self.update.data, alpha=-1 if mode else 1)
            self.merged = not mode
        return super().train(mode)

    def forward(self, inputs):
        return super().forward(inputs) + (0 if self.merged else inputs @ self.update.T)


def test_a_layer_with_its_own_train_method_trains_after_validation():
    expected = fitted(Regression(middle=Merging), loader(), max_epochs=2)
    assert_same_weights(fitted(Validated(middle=Merging), loader(), loader(8), max_epochs=2), expected, 1e-6)


def test_a_layer_with_its_own_train_method_trains_after_the_summary():
    (model := Regression(middle=Merging)).example_input_array = torch.ones(1, 4)
    fitted(model, loader(), enable_model_summary=True)
    assert_same_weights(model, fitted(Regression(middle=Merging), loader()))


class HoldingItsAverage(Validated):
    def __init__(self):
        super().__init__(middle=partial(nn.BatchNorm1d, 8))
        self.average = copy.deepcopy(self.net).requires_grad_(False)

    def pairs(self):
        return zip(self.average.state_dict().values(), self.net.state_dict().values(), strict=True)

    def on_train_batch_end(self, *_):
        for average, own in self.pairs():
            average.copy_(0.8 * average + 0.2 * own)

    def swap(self):
        for average, own in self.pairs():
            kept = own.clone()
            own.copy_(average)
            average.copy_(kept)


class SwappingInHooks(HoldingItsAverage):
    on_validation_start = on_validation_end = HoldingItsAverage.swap


class SwappingInTheStep(HoldingItsAverage):
    def validation_step(self, batch):
        self.swap()
        self.log("val_loss", self.loss(batch))
        self.swap()


@pytest.mark.parametrize("kind", [SwappingInHooks, SwappingInTheStep])
def test_a_module_that_holds_its_average_gets_its_score_with_or_without_the_swap(kind):
    saver = ModelCheckpoint("c", "best", monitor="val_loss", mode="max")
    run = partial(fitted, batches=loader(), val=loader(8), max_epochs=3)
    expected = run(kind(), callbacks=saver, enable_checkpointing=True)
    for loading in (kind, HoldingItsAverage):
        (result,) = trainer().validate(loading.load_from_checkpoint("c/best.ckpt"), loader(8), verbose=False)
        assert result["val_loss"] == pytest.approx(saver.best_model_score.item())
    assert_same_weights(run(kind(), ckpt_path="c/best.ckpt"), expected)


def test_a_step_that_scores_two_sets_of_weights_is_told():
    class Both(SwappingInTheStep):
        def validation_step(self, batch):
            self.log("raw_loss", self.loss(batch))
            super().validation_step(batch)

    with pytest.warns(UserWarning, match="two sets of weights"):
        fitted(Both(), loader(), loader(8), callbacks=ModelCheckpoint(monitor="val_loss"), enable_checkpointing=True)


def test_a_schedule_free_optimizer_does_not_move_the_best_weights_again():
    library = pytest.importorskip("schedulefree")

    class Free(Validated):
        def on_train_start(self):
            self.trainer.optimizers[0].train()

        def on_validation_start(self):
            self.trainer.optimizers[0].eval()

        on_validation_end = on_train_start

    saver = ModelCheckpoint("c", monitor="val_loss", mode="max")
    model = Free(partial(library.AdamWScheduleFree, lr=0.05))
    fitted(model, loader(), loader(8), max_epochs=3, callbacks=saver, enable_checkpointing=True)
    (result,) = model.trainer.validate(model, loader(8), ckpt_path="best", verbose=False)
    assert result["val_loss"] == pytest.approx(saver.best_model_score.item())


@pytest.mark.parametrize("name", ["last.ckpt", "mine.ckpt"])
def test_a_file_that_is_damaged_at_both_ends_is_not_taken_for_a_foreign_one(name):
    fitted(Regression(), loader()).trainer.save_checkpoint(path := Path(name))
    path.write_bytes(b"\xff" * 100 + path.read_bytes()[100:-100])
    with pytest.raises(CheckpointError, match="damaged"):
        fitted(Regression(), loader(), ckpt_path="last")
