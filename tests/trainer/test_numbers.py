"""The Trainer against the loop that one would write by hand."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import accel
from accel.utilities import MisconfigurationException
from tests.toys import (
    Regression,
    Rows,
    Validated,
    assert_same_weights,
    dataset,
    fitted,
    loader,
    plain_fit,
    sgd,
    trainer,
)

ADAMW = partial(torch.optim.AdamW, lr=0.01)


@pytest.mark.parametrize("optimizer", [sgd, ADAMW])
@pytest.mark.parametrize(
    "batches", [loader(), list(loader()), loader(shuffle=True)], ids=["loader", "list", "shuffled"]
)
def test_bit_equal_to_the_plain_loop_with_dropout_and_validation(optimizer, batches):
    expected = plain_fit(Validated(optimizer, nn.Dropout), batches, epochs=3)
    actual = fitted(Validated(optimizer, nn.Dropout), batches, loader(), max_epochs=3, fused_optimizers=False)
    assert_same_weights(actual, expected)


@pytest.mark.parametrize(
    "batches",
    [
        loader(batch_size=4),
        DataLoader(Rows(list(dataset())), batch_size=4),
        DataLoader(
            dataset(), batch_sampler=[list(part) for part in torch.arange(37).split([1, 8, 3, 9, 2, 1, 4, 4, 4, 1])]
        ),
    ],
    ids=["short last window", "iterable", "unequal"],
)
def test_accumulation_gives_the_gradient_of_the_big_batch(batches):
    actual = fitted(Regression(), batches, accumulate_grad_batches=3, max_epochs=2)
    assert_same_weights(actual, plain_fit(Regression(), loader(batch_size=12), epochs=2), 1e-6)


class ByTokens(Regression):
    """Only the samples with a positive first input count, so some batches have weight 0 and a NaN loss."""

    def loss(self, batch):
        counted = batch[0][:, 0] > 0
        return ((self(batch[0]) - batch[1]).square().mean(1) * counted).sum() / counted.sum()

    def training_step(self, batch):
        return {"loss": self.loss(batch), "weight": (batch[0][:, 0] > 0).sum()}


def test_a_returned_weight_counts_and_zero_leaves_no_nan():
    assert any((inputs[:, 0] <= 0).all() for inputs, _ in loader(36, 2))
    actual = fitted(ByTokens(), loader(36, 2), accumulate_grad_batches=6)
    assert_same_weights(actual, plain_fit(ByTokens(), loader(36, 12)), 1e-6)


@pytest.mark.parametrize("precision", ["16-true", "16-mixed"])
def test_weights_far_apart_do_not_overflow_float16(precision):
    class Lopsided(Regression):
        def training_step(self, batch, batch_idx):
            return {"loss": self.loss(batch), "weight": [1, 1e7][batch_idx]}

    actual = fitted(Lopsided(), loader(16), accumulate_grad_batches=2, precision=precision).float()
    assert_same_weights(actual, plain_fit(Regression(), list(loader(16))[1:]), 2e-3)


@pytest.mark.parametrize("returned", [lambda loss: None, lambda loss: {"loss": loss, "weight": 0}])
def test_a_skipped_batch_moves_neither_weights_nor_scheduler(returned):
    class Skipping(Regression):
        def training_step(self, batch, batch_idx):
            return returned(self.loss(batch)) if batch_idx == 1 else self.loss(batch)

        def configure_optimizers(self):
            optimizer = sgd(self.parameters())
            return [optimizer], [{"scheduler": lr_scheduler.StepLR(optimizer, 100), "interval": "step"}]

    model, batches = fitted(Skipping(), loader()), list(loader())
    assert_same_weights(model, plain_fit(Regression(), batches[:1] + batches[2:]))
    assert model.lr_schedulers().last_epoch == 4


@pytest.mark.parametrize(
    ("algorithm", "clip"),
    [
        ("norm", partial(nn.utils.clip_grad_norm_, max_norm=0.1)),
        ("value", partial(nn.utils.clip_grad_value_, clip_value=0.1)),
    ],
)
@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-6), ("16-mixed", 2e-3)])
def test_clipping_sees_the_normalised_unscaled_gradient(algorithm, clip, precision, tolerance):
    options = {"gradient_clip_val": 0.1, "gradient_clip_algorithm": algorithm, "precision": precision}
    actual = fitted(Regression(), loader(), accumulate_grad_batches=2, **options)
    assert_same_weights(actual, plain_fit(Regression(), loader(batch_size=16), clip=clip), tolerance)


def test_a_scheduler_waits_out_a_step_that_the_scaler_skipped():
    class Overflowing(Regression):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * (1e6 if batch_idx == 0 else 1)

        def configure_optimizers(self):
            optimizer = sgd(self.parameters())
            return [optimizer], [{"scheduler": lr_scheduler.StepLR(optimizer, 100), "interval": "step"}]

    model = fitted(Overflowing(), loader(), precision="16-mixed")
    assert model.lr_schedulers().last_epoch == 4
    assert_same_weights(model, plain_fit(Regression(), list(loader())[1:]), 2e-3)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_lbfgs_searches_over_the_whole_window(accumulate):
    lbfgs = partial(torch.optim.LBFGS, max_iter=4, line_search_fn="strong_wolfe")
    expected = Regression(lbfgs).double()
    optimizer = expected.configure_optimizers()
    for batch in loader(batch_size=16):

        def closure(batch=batch):
            optimizer.zero_grad()
            loss = expected.loss([tensor.double() for tensor in batch])
            loss.backward()
            return loss

        optimizer.step(closure)
    batches = loader(batch_size=16 // accumulate)
    assert_same_weights(
        fitted(Regression(lbfgs), batches, accumulate_grad_batches=accumulate, precision=64), expected, 1e-9
    )


class GAN(accel.Module):
    automatic_optimization = False

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.generator, self.critic = nn.Linear(4, 2), nn.Linear(2, 1)

    def losses(self, batch):
        yield F.softplus(-self.critic(self.generator(batch[0]))).mean()
        yield (F.softplus(self.critic(self.generator(batch[0]))) + F.softplus(-self.critic(batch[1]))).mean()

    def training_step(self, batch):
        losses = self.losses(batch)
        for optimizer in self.optimizers():
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(next(losses))
            self.clip_gradients(optimizer, 0.3)
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return sgd(self.generator.parameters()), sgd(self.critic.parameters())


def plain_gan(batches, dtype=None):
    model, scaler = GAN(), torch.amp.GradScaler("cpu", enabled=dtype == torch.float16)
    parts = list(zip(model.configure_optimizers(), (model.generator, model.critic), strict=True))
    for batch in batches:
        losses = model.losses(batch)
        for optimizer, part in parts:
            with torch.autocast("cpu", dtype, enabled=dtype is not None, cache_enabled=torch.__version__ >= "2.10"):
                loss = next(losses)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(part.parameters(), 0.3)
            scaler.step(optimizer)
        scaler.update()
    return model


@pytest.mark.parametrize(("precision", "dtype"), [(32, None), (16, torch.float16), ("bf16", torch.bfloat16)])
def test_manual_optimization_with_two_optimizers(precision, dtype):
    model = fitted(GAN(), loader(), precision=precision)
    assert_same_weights(model, plain_gan(loader(), dtype))
    assert model.global_step == 10
    assert all(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize(
    "arguments",
    [{}, {"accumulate_grad_batches": 2}, {"limit_train_batches": 0.5}, {"limit_train_batches": 3}, {"max_steps": 7}],
    ids=str,
)
def test_one_cycle_ends_exactly_with_the_run(arguments):
    class Cycled(Regression):
        def configure_optimizers(self):
            optimizer = sgd(self.parameters())
            scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=self.trainer.estimated_stepping_batches)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    model = fitted(Cycled(), loader(), max_epochs=3, **arguments)
    assert model.lr_schedulers().last_epoch == model.lr_schedulers().total_steps == model.global_step


FORMS = {
    "two lists": lambda optimizer, scheduler: ([optimizer], [scheduler]),
    "dict": lambda optimizer, scheduler: {"optimizer": optimizer, "lr_scheduler": scheduler},
    "list of dicts": lambda optimizer, scheduler: [{"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler}}],
}


def scheduled(form, make_scheduler, base=Regression):
    def configure(parameters):
        optimizer = sgd(parameters)
        return form(optimizer, make_scheduler(optimizer))

    return base(configure)


@pytest.mark.parametrize("form", FORMS)
def test_an_epoch_scheduler_steps_once_an_epoch(form):
    model = fitted(scheduled(FORMS[form], partial(lr_scheduler.ExponentialLR, gamma=0.5)), loader(), max_epochs=3)
    assert model.optimizers().param_groups[0]["lr"] == pytest.approx(0.1 / 8)


def test_a_plateau_scheduler_gets_its_metric():
    def form(optimizer, scheduler):
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val_loss"}

    plateau = partial(lr_scheduler.ReduceLROnPlateau, patience=0, threshold=0.9, factor=0.5)
    model = fitted(scheduled(form, plateau, Validated), loader(), loader(), max_epochs=3)
    assert model.optimizers().param_groups[0]["lr"] == pytest.approx(0.1 / 4)
    with pytest.raises(MisconfigurationException, match="watches 'val_loss'"):
        fitted(scheduled(form, plateau), loader())


@pytest.mark.parametrize(
    ("configure", "message"),
    [
        (lambda p: {"lr_scheduler": 1}, "needs the key 'optimizer'"),
        (lambda p: [sgd(p := list(p)), sgd(p)], "automatic_optimization = False"),
        (lambda p: (optimizer := sgd(p), lr_scheduler.StepLR(optimizer, 1)), "two lists"),
        (lambda p: ([optimizer := sgd(p)], [lr_scheduler.ReduceLROnPlateau(optimizer)]), "monitor"),
        (lambda p: ([sgd(p := list(p))], [lr_scheduler.StepLR(sgd(p), 1)]), "not one that"),
    ],
)
def test_a_wrong_form_is_explained(configure, message):
    with pytest.raises(MisconfigurationException, match=message):
        fitted(Regression(configure), loader())


def test_a_key_that_does_nothing_is_pointed_out():
    with pytest.warns(UserWarning, match="Did you mean 'lr_scheduler'"):
        fitted(Regression(lambda parameters: {"optimizer": sgd(parameters), "scheduler": 1}), loader())


def test_a_hook_can_replace_the_optimizer():
    class Switching(Regression):
        def on_train_epoch_end(self):
            self.trainer.optimizers = [torch.optim.SGD(self.parameters(), lr=0)]

    assert_same_weights(fitted(Switching(), loader(), max_epochs=2), plain_fit(Regression(), loader()))


def test_a_sampler_may_reuse_its_list():
    class Thrifty:
        def __iter__(self):
            indices = []
            for start in range(0, 32, 8):
                indices[:] = range(start, start + 8)
                yield indices

    batches = DataLoader(dataset(), batch_sampler=Thrifty())
    assert_same_weights(fitted(Regression(), batches), plain_fit(Regression(), batches))


class Echoing(DataLoader):
    """Gives the full batches twice."""

    def __iter__(self):
        for batch in super().__iter__():
            yield from [batch] * (1 + (len(batch[0]) == self.batch_size))


def test_a_loader_subclass_iterates_in_its_own_way():
    batches = list(Echoing(dataset(21), 8))
    joined = [[torch.cat(parts) for parts in zip(*batches[start : start + 3], strict=True)] for start in (0, 3)]
    actual = fitted(Regression(), Echoing(dataset(21), 8), accumulate_grad_batches=3)
    assert_same_weights(actual, plain_fit(Regression(), joined), 1e-6)


def test_no_optimizer_warns_and_still_runs_the_steps():
    with pytest.warns(UserWarning, match="no optimizer"):
        assert_same_weights(model := fitted(Regression(lambda _: None), loader()), Regression())
    assert model.global_step == 5


def test_an_own_optimizer_step_can_warm_up():
    class Warm(Regression):
        def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
            assert isinstance(optimizer, torch.optim.SGD)
            optimizer.param_groups[0]["lr"] = 0.05
            optimizer.step(closure=optimizer_closure)

    expected = Regression(lambda parameters: torch.optim.SGD(parameters, 0.05, 0.9, weight_decay=0.01))
    assert_same_weights(fitted(Warm(), loader()), plain_fit(expected, loader()))


def test_a_layer_in_eval_mode_stays_so():
    model = Validated(middle=partial(nn.BatchNorm1d, 8))
    model.net[1].eval()
    fitted(model, loader(), loader(), max_epochs=2)
    assert model.net[1].num_batches_tracked == 0
    assert [layer.training for layer in model.net] == [True, False, True, True]


def test_a_nan_loss_is_reported_once_with_its_step():
    class Diverging(Regression):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * (float("nan") if batch_idx == 3 else 1)

    with pytest.warns(RuntimeWarning, match="NaN at step 3") as caught:
        fitted(Diverging(), loader())
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("precision", "stored", "computed"),
    [
        (32, torch.float32, torch.float32),
        (64, torch.float64, torch.float64),
        (16, torch.float32, torch.float16),
        ("bf16", torch.float32, torch.bfloat16),
        ("16-true", torch.float16, torch.float16),
        ("bf16-true", torch.bfloat16, torch.bfloat16),
    ],
)
def test_each_precision_computes_in_its_dtype(precision, stored, computed):
    model, run = Validated(), trainer(precision=precision)
    run.fit(model, loader(32, 16))
    assert model.dtype == model.net[0].weight.dtype == stored
    assert run.predict(model, loader())[0].dtype == computed
    assert torch.get_default_dtype() == torch.float32
    assert_same_weights(model.float(), plain_fit(Regression(), loader(32, 16)), 5e-3)


def test_compiled_steps_log_without_a_break_or_a_recompile():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    class Logging(Validated):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            self.log("loss", loss, on_epoch=True, prog_bar=True)
            self.log_dict({"twice": 2 * loss})
            return loss

    compiled, eager, model = trainer(max_epochs=2), trainer(max_epochs=2), Logging()
    compiled.fit(torch.compile(model, backend=backend, fullgraph=True), loader(32), loader(32))
    eager.fit(Logging(), loader(32), loader(32))
    assert len(graphs) == 2  # One for training and one for validation.
    assert compiled.callback_metrics == eager.callback_metrics
    assert_same_weights(model, eager.lightning_module)
