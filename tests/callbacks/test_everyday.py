"""Averaging, fine-tuning, prediction writers, combined loaders, `overfit_batches` and `barebones`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils import data

import accel
from accel.callbacks import (
    BackboneFinetuning,
    BaseFinetuning,
    EMAWeightAveraging,
    GradientAccumulationScheduler,
    LambdaCallback,
    ModelCheckpoint,
    WeightAveraging,
)
from accel.utilities import CombinedLoader, MisconfigurationException
from tests.callbacks.everyday import CALLBACKS, Model, by_epoch, train, writer
from tests.toys import Rows, Validated, assert_same_weights, dataset, loader, trainer


def every_step():
    return ModelCheckpoint("steps", "{step}", every_n_train_steps=1, save_top_k=-1)


@pytest.mark.parametrize("name", CALLBACKS)
def test_a_run_resumes_exactly(name):
    def run(*callbacks, **arguments):
        shuffled = loader(32, shuffle=True)
        return train(CALLBACKS[name](accel), *callbacks, model=Model(dropout=0.2), data=shuffled, **arguments)

    whole = run(every_step())
    for step in (2, 4, 5):
        assert_same_weights(run(ckpt_path=f"steps/step={step}.ckpt"), whole)
    for limit in ({"max_steps": 5}, {"max_epochs": 2}):  # These end with the average in the module.
        run(**limit).trainer.save_checkpoint("ended.ckpt")
        assert_same_weights(run(ckpt_path="ended.ckpt"), whole)


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("name", ["ema", "mean of epochs"])
def test_a_ranked_file_holds_the_average_that_got_its_score(name, weights_only):
    best = ModelCheckpoint("best", monitor="val_loss", save_top_k=-1, save_weights_only=weights_only)
    model = train(CALLBACKS[name](accel), best)
    assert len(best.best_k_models) == 3
    for path, score in best.best_k_models.items():
        assert Model.load_from_checkpoint(path).eval().loss(next(iter(loader(8)))) == score
        assert model.trainer.validate(model, loader(8), path, verbose=False) == [{"val_loss": score}]


def test_averaging_changes_no_training_step_and_matches_torchs():
    reference = torch.optim.swa_utils.AveragedModel(Model(), use_buffers=False)
    train(LambdaCallback(on_train_batch_end=lambda _, module, *__: reference.update_parameters(module)))
    averaging = WeightAveraging(use_buffers=False, multi_avg_fn=torch.optim.swa_utils.get_swa_multi_avg_fn())
    assert_same_weights(train(averaging, val_check_interval=1), reference.module, 1e-6)


def test_an_average_that_never_started_leaves_the_trained_weights():
    assert_same_weights(train(EMAWeightAveraging(update_starting_at_step=100)), train())


def test_constants_survive_averaging():
    model = Model()
    model.backbone[0].requires_grad_(False)
    model.register_buffer("places", torch.arange(1000))
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    before = {name: model.state_dict()[name].clone() for name in ("places", "mask", "backbone.0.weight")}
    train(EMAWeightAveraging(decay=0.9), ModelCheckpoint("small", "last", trainable_only=True), model=model)
    assert_same_weights({name: model.state_dict()[name] for name in before}, before)
    assert "backbone.0.weight" not in torch.load("small/last.ckpt")["callbacks"]["EMAWeightAveraging"]["average"]


def test_an_average_of_16_bit_weights_moves():
    seen = []
    watch = LambdaCallback(on_train_batch_end=lambda _, module, *__: seen.append(module.head[0].weight.double()))
    averaging = EMAWeightAveraging(decay=0.999)
    train(averaging, watch, precision="bf16-true")
    expected = seen[0]
    for weight in seen[1:]:
        expected = expected.lerp(weight, 0.001)
    torch.testing.assert_close(averaging.state_dict()["average"]["head.0.weight"], expected.float())


def test_an_error_in_validation_leaves_the_trained_weights():
    def fail(*_):
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        train(EMAWeightAveraging(), LambdaCallback(on_validation_batch_end=fail), model=(model := Model()))
    assert_same_weights(model, train(max_epochs=1))


def test_a_file_saved_inside_a_validation_resumes_from_the_trained_weights():
    save = LambdaCallback(on_validation_batch_end=lambda own, *_: own.save_checkpoint(f"{own.current_epoch}.ckpt"))
    whole = train(by_epoch(accel), save)
    assert_same_weights(train(by_epoch(accel), ckpt_path="1.ckpt"), whole)


def test_a_parameter_that_only_looks_like_one_in_the_optimizer_is_added():
    first, second = torch.nn.LayerNorm(3), torch.nn.LayerNorm(3)
    optimizer = torch.optim.SGD(first.parameters(), lr=1.0)
    with pytest.warns(UserWarning, match="has 2 of the unfrozen"):
        BaseFinetuning.unfreeze_and_add_param_group((each for each in (first, second)), optimizer)
    assert list(map(id, optimizer.param_groups[1]["params"])) == list(map(id, second.parameters()))
    assert optimizer.param_groups[1]["lr"] == 0.1


@pytest.mark.parametrize(
    "options", [{"shuffle": True}, {"batch_size": None}, {"shuffle": True, "num_workers": 1}], ids=str
)
def test_a_writers_indices_name_its_samples(options):
    trainer(callbacks=[made := writer(accel)]).predict(Model(), loader(11, **{"batch_size": 3, **options}))
    indices = [index for batch in made.epoch[1][0] for index in batch]
    assert sorted(indices) == list(range(11))
    assert torch.equal(torch.vstack(made.epoch[0]), dataset(11).tensors[0][indices])


def test_a_writers_indices_are_by_loader():
    class Any(Model):
        def predict_step(self, batch, batch_idx, dataloader_idx):
            return batch[0]

    trainer(callbacks=[made := writer(accel)]).predict(Any(), [loader(3, 2), loader(4, 3)])
    assert made.epoch[1] == [[[0, 1], [2]], [[0, 1, 2], [3]]]
    assert [batch[1:] for batch in made.batches] == [([0, 1], 0, 0), ([2], 1, 0), ([0, 1, 2], 0, 1), ([3], 1, 1)]


def test_a_writer_is_told_where_there_are_no_indices():
    with pytest.warns(UserWarning, match="batch indices are empty"):
        trainer(callbacks=[made := writer(accel)]).predict(Model(), data.DataLoader(Rows(dataset(3)), batch_size=2))
    assert [batch[1] for batch in made.batches] == [[], []]


class Pairs(Model):
    def training_step(self, batch, batch_idx):
        return sum(self.loss(part) for part in batch.values() if part is not None)


@pytest.mark.parametrize("mode", ["min_size", "max_size_cycle", "max_size"])
@pytest.mark.parametrize("streamed", [False, True])
def test_a_combined_loader_resumes_exactly(mode, streamed):
    def run(*callbacks, **arguments):
        second = data.DataLoader(Rows(dataset(20)), batch_size=4) if streamed else loader(20, 4, shuffle=True)
        combined = CombinedLoader({"a": loader(9, 3, shuffle=True), "b": second}, mode)
        return train(*callbacks, model=Pairs(), data=combined, max_epochs=2, **arguments)

    whole = run(every_step())
    for step in (2, 3, 4):
        assert_same_weights(run(ckpt_path=f"steps/step={step}.ckpt"), whole)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"batch_size": 2, "shuffle": True, "num_workers": 1}, [[0, 1], [2, 3]]),
        ({"batch_size": 2, "sampler": data.SubsetRandomSampler([7, 5, 6, 4, 3])}, [[7, 5], [6, 4]]),
        ({"batch_sampler": data.BatchSampler(data.RandomSampler(range(8)), 3, False)}, [[0, 1, 2], [3, 4, 5]]),
        ({"batch_size": 2, "sampler": data.DistributedSampler(range(8), 2, 1)}, [[1, 3], [5, 7]]),
    ],
)
def test_overfit_batches_repeats_the_same_batches(options, expected):
    class Noting(Model):
        def training_step(self, batch, batch_idx):
            self.scores.append(batch.tolist())

    given = data.DataLoader(range(8), **options)
    sampler = given.batch_sampler.sampler
    trainer(overfit_batches=2, max_epochs=2).fit(model := Noting(), given)
    assert model.scores == expected * 2
    assert given.batch_sampler.sampler is sampler


def test_barebones_trains_alike_and_leaves_nothing(capsys):
    bare = accel.Trainer(accelerator="cpu", barebones=True, max_epochs=3)
    with pytest.warns(UserWarning, match="self.log does nothing"):
        bare.fit(model := Model(), loader(32), loader(8))
    assert (bare.callbacks, bare.callback_metrics, list(Path().iterdir()), len(model.scores)) == ([], {}, [], 3)
    assert_same_weights(model, train())


def test_a_shrinking_accumulation_gives_no_warning(recwarn):
    assert train(GradientAccumulationScheduler({0: 4, 1: 1}), max_epochs=2).global_step == 1 + 4
    assert not [each for each in recwarn if "gradients" in str(each.message)]


def test_fit_loop_lets_a_run_go_on_and_refuses_what_would_do_nothing():
    model = train(GradientAccumulationScheduler({1: 2}), max_epochs=2)
    model.trainer.fit_loop.max_epochs += 1
    model.trainer.fit(model, loader(32))
    assert model.trainer.global_step == 4 + 2 + 2
    with pytest.raises(AttributeError):
        model.trainer.fit_loop.max_epoch = 5


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: accel.Trainer(barebones=True, logger=True), "logger=True"),
        (lambda: accel.Trainer(overfit_batches=-1), "overfit_batches"),
        (lambda: EMAWeightAveraging(decay=1.5), "from 0 to 1"),
        (lambda: train(EMAWeightAveraging(), WeightAveraging()), "only one average"),
        (lambda: GradientAccumulationScheduler({0: 0}), "batches from 1"),
        (lambda: train(GradientAccumulationScheduler({0: 2}), accumulate_grad_batches=3), "Drop one"),
        (lambda: train(GradientAccumulationScheduler({0: 2}), global_batch_size=8), "global_batch_size"),
        (lambda: train(BackboneFinetuning(), model=Validated()), "`backbone`"),
        (lambda: writer(accel, "step"), "batch_and_epoch"),
        (lambda: CombinedLoader([], "minsize"), "Did you mean 'min_size'"),
        (lambda: trainer().predict(Model(), CombinedLoader([loader()])), "sequential"),
        (lambda: train(data=[CombinedLoader([loader()]), loader()]), "all in one"),
    ],
)
def test_bad_input_names_the_way_out(attempt, message):
    with pytest.raises(MisconfigurationException, match=message):
        attempt()


def test_a_misspelt_hook_is_refused():
    with pytest.raises(TypeError, match="Did you mean 'on_train_start'"):
        LambdaCallback(on_train_strat=print)


@pytest.mark.slow
def test_on_two_ranks():
    here = Path(__file__)
    command = [sys.executable, str(here.with_name("everyday_on_ranks.py"))]
    environment = {**os.environ, "PYTHONPATH": str(here.parents[2])}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=500)
    assert (done.returncode, done.stdout.count("all checked")) == (0, 2), done.stderr[-4000:]


def test_an_initial_denom_lr_that_lightning_ignores_gets_a_warning():
    with pytest.warns(UserWarning, match="backbone_initial_ratio_lr=1/100"):
        BackboneFinetuning(initial_denom_lr=100)
