"""Averaging, fine-tuning, prediction writers, combined loaders and `fit_loop`, against Lightning's."""

import inspect

import pytest
import torch

import accel
from tests.callbacks.everyday import CALLBACKS, Model, Tuned, train, writer
from tests.toys import QUIET, Rows, assert_same_weights, loader

lightning = pytest.importorskip("lightning.pytorch")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
MODES = ["min_size", "max_size_cycle", "max_size", "sequential"]


class Theirs(Tuned, lightning.LightningModule):
    pass


def on_both(run):
    return run(accel, Model, {"fused_optimizers": False}), run(lightning, Theirs, {})


@pytest.mark.parametrize("name", CALLBACKS)
def test_a_callback_gives_the_same_weights_and_scores(name):
    ours, theirs = on_both(
        lambda library, kind, own: train(CALLBACKS[name](library), model=kind(), library=library, **own)
    )
    assert_same_weights(ours, theirs, 1e-6)
    first = name == "mean of epochs"  # Before its first update, Lightning validates the untrained weights.
    assert ours.scores[first:] == pytest.approx(theirs.scores[first:], abs=1e-6)


@pytest.mark.parametrize("name", ["ema", "backbone", "thawing"])
def test_a_run_of_lightnings_goes_on(name):
    saver = lightning.callbacks.ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
    theirs = train(CALLBACKS[name](lightning), saver, model=Theirs(), library=lightning)
    ours = train(CALLBACKS[name](accel), ckpt_path="saved/epoch=1.ckpt", fused_optimizers=False)
    assert_same_weights(ours, theirs, 1e-6)


def test_an_averaged_checkpoint_has_the_same_entries():
    def run(library, kind, own):
        saver = library.callbacks.ModelCheckpoint(library.__name__, "{epoch}", save_top_k=-1)
        train(CALLBACKS["ema"](library), saver, model=kind(), library=library, **own)
        saved = torch.load(f"{library.__name__}/epoch=1.ckpt")
        return [dict(saved[key]) for key in ("state_dict", "current_model_state", "averaging_state")]

    torch.testing.assert_close(*on_both(run))


@pytest.mark.parametrize("loaders", [1, 2])
def test_a_prediction_writer_gets_the_same(loaders):
    def run(library, kind, own):
        trainer = library.Trainer(accelerator="cpu", callbacks=[made := writer(library)], **QUIET)
        data = [loader(9, 2, sampler=[5, 1, 8, 0, 2]), loader(3, 2)][:loaders]
        assert trainer.predict(kind(), data, return_predictions=False) is None
        return made

    ours, theirs = on_both(run)
    assert ours.batches == theirs.batches
    torch.testing.assert_close(ours.epoch, theirs.epoch)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("limits", [None, 3])
@pytest.mark.parametrize("parts", [{"a": range(2), "b": [range(5), range(3)]}, [[1, 2], [3, 4, 5, 6]], (range(1),)])
def test_a_combined_loader_in_a_loop_of_ones_own(parts, mode, limits):
    ours, theirs = (library.utilities.CombinedLoader(parts, mode) for library in (accel, lightning))
    ours.limits = theirs.limits = limits
    expected = list(iter(theirs))
    assert len(ours) == len(theirs)
    assert list(ours) == list(ours) == expected[: len(theirs)]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("streamed", [False, True])
def test_a_combined_loader_in_a_trainer(mode, streamed):
    def run(library, kind, own):
        seen = []

        class Seeing(kind):
            def validation_step(self, batch, batch_idx, dataloader_idx=0):
                seen.append((repr(batch), batch_idx, dataloader_idx))

            training_step = validation_step

        def combined():
            second = torch.utils.data.DataLoader(Rows(range(5)) if streamed else range(5), batch_size=1)
            return library.utilities.CombinedLoader({"a": loader(4, 2), "b": (second,)}, mode)

        trainer = library.Trainer(accelerator="cpu", max_epochs=2, **QUIET)
        if mode == "sequential":
            with pytest.raises(ValueError, match="sequential"):
                trainer.fit(Seeing(), combined())
            trainer.validate(Seeing(), combined())
        else:
            trainer.fit(Seeing(), combined(), combined())
        return seen

    ours, theirs = on_both(run)
    assert ours == theirs


@pytest.mark.parametrize("batches", [2, 0.75])
def test_overfit_batches(batches):
    def run(library, kind, own):
        model = kind()
        trainer = library.Trainer(accelerator="cpu", max_epochs=2, overfit_batches=batches, **QUIET, **own)
        trainer.fit(model, loader(32, shuffle=True), loader(24, 4, shuffle=True))
        return model.state_dict(), model.scores

    torch.testing.assert_close(*on_both(run))


@pytest.mark.parametrize("order", [1, 2.0, "inf"])
def test_grad_norm(order):
    model = Model()
    model.loss(next(iter(loader()))).backward()
    torch.testing.assert_close(*(library.utilities.grad_norm(model, order, "_") for library in (accel, lightning)))


@pytest.mark.parametrize("accumulation", [1, 3])
def test_the_counters_on_fit_loop(accumulation):
    def run(library, kind, own):
        seen = []

        def note(trainer, *_):
            loop = trainer.fit_loop
            batches, epochs = loop.epoch_loop.batch_progress, loop.epoch_progress.current
            counts = [
                getattr(each, name) for each in (batches.current, batches.total) for name in ("ready", "completed")
            ]
            counts.append(loop.epoch_loop._batches_that_stepped)
            seen.append([loop.batch_idx, loop.total_batch_idx, loop.max_batches, epochs.completed, *counts])

        def extend(trainer, module):
            trainer.fit_loop.max_epochs, trainer.fit_loop.epoch_loop.max_steps = 4, 11
            trainer.fit_loop.epoch_progress.current.processed = trainer.fit_loop.epoch_progress.current.completed = 1

        hooks = dict.fromkeys(["on_train_batch_start", "on_train_batch_end", "on_validation_end"], note)
        callback = library.callbacks.LambdaCallback(on_fit_start=extend, **hooks)
        trainer = train(callback, model=kind(), library=library, accumulate_grad_batches=accumulation).trainer
        return seen, trainer.max_epochs, trainer.global_step

    ours, theirs = on_both(run)
    assert ours == theirs


@pytest.mark.parametrize(
    "name", ["EMAWeightAveraging", "BackboneFinetuning", "BasePredictionWriter", "GradientAccumulationScheduler"]
)
def test_the_same_arguments(name):
    def arguments(library):
        named = inspect.signature(getattr(library.callbacks, name)).parameters.values()
        return [(each.name, each.name == "lambda_func" or each.default) for each in named if each.name != "kwargs"]

    assert arguments(accel) == arguments(lightning)
