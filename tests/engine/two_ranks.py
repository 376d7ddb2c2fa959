"""Runs on two ranks: `python -m tests.engine.two_ranks`. The Engine, and the step that it shares with the Trainer."""

import json
import random
import sys
import traceback
import warnings
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from accel.callbacks import ModelCheckpoint
from accel.engine import held_gradients
from accel.strategies import DDPStrategy, FSDPStrategy
from accel.utilities import MisconfigurationException, RankMismatchError
from tests import toys
from tests.engine import loops
from tests.engine.loops import loss_of, network, plain, resumable, sgd, train
from tests.toys import Regression, Rows, Validated, assert_same_weights, dataset, loader, plain_fit
from tests.trainer.test_closures import ByHand, Sharpness, plain_sharpness
from tests.trainer.test_hook_effects import Averaging, ChangingWeights

SCENARIOS = {}
STRATEGIES = {
    "ddp": partial(DDPStrategy, timeout=60),
    "fsdp": partial(FSDPStrategy, timeout=60),
    "sharded": partial(FSDPStrategy, timeout=60, state_dict_type="sharded"),
}


def scenario(*strategies):
    def add(function):
        SCENARIOS.update({f"{function.__name__}[{name}]": partial(function, name) for name in strategies or ["ddp"]})

    return add


def engine(strategy, **arguments):
    started = loops.engine(devices=2, strategy=STRATEGIES[strategy](), **arguments)
    started.launch()
    return started


def fitted(strategy, model, batches, val=None, ckpt_path=None, **arguments):
    return toys.fitted(model, batches, val, ckpt_path, devices=2, strategy=STRATEGIES[strategy](), **arguments)


@scenario("ddp", "fsdp")
def ragged_data_equals_one_big_batch(strategy):
    for size, accumulate in ((37, 1), (43, 1), (53, 2), (3, 1)):
        options = {"epochs": 2, "accumulate": accumulate, "clip": 0.3}
        actual = train(engine(strategy), network(), loader(size, shuffle=True), **options)
        assert_same_weights(actual, plain(network(), loader(size, 16, shuffle=True), **options), 1e-5)


@scenario("ddp", "fsdp")
def two_models_and_given_weights_without_a_loader(strategy):
    def loss(models, rows):
        return (models[0](rows[0]) * models[1](rows[0]) - rows[1]).square().mean()

    fabric, rows, expected = engine(strategy), dataset(10).tensors, [network(), network(seed=1)]
    models, optimizers = zip(*(fabric.setup(each, sgd(each)) for each in (network(), network(seed=1))), strict=True)
    own = [part[:3] if fabric.global_rank else part[3:] for part in rows]
    for _ in range(2):
        fabric.backward(loss(models, own), weight=len(own[0]))
        loss(expected, rows).backward()
    for model, optimizer, reference in zip(models, optimizers, expected, strict=True):
        optimizer.step()
        sgd(reference).step()
        assert_same_weights(model, reference, 1e-6)


@scenario()
def a_plain_backward_pass_is_shared_before_the_users_clipping(strategy):
    fabric = engine(strategy)
    model, optimizer = fabric.setup(inner := network(), sgd(inner))
    for batch in fabric.setup_dataloaders(loader(51)):
        loss_of(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        optimizer.zero_grad()
    assert_same_weights(model, plain(network(), loader(51, 16), clip=0.3), 1e-5)


@scenario()
def an_evaluation_counts_each_sample_once(strategy):
    fabric = engine(strategy)
    model = fabric.setup(network())
    for size, mode in ((19, True), (19, False), (3, False)):
        model.train(mode)
        total, joined = torch.zeros(()), []
        for batch in fabric.setup_dataloaders(DataLoader(torch.arange(size), 4)):
            total += batch.sum()
            joined += fabric.all_cat(batch).tolist()
        fabric.all_reduce(total, reduce_op="sum")
        assert total == sum(range(size)) and (fabric.global_rank or joined == list(range(size)))


@scenario("ddp", "fsdp", "sharded")
def a_save_in_mid_epoch_resumes_bit_equal(strategy):
    rank = torch.distributed.get_rank()
    makers = [lambda: loader(19, 4, shuffle=True), lambda: DataLoader(Rows(list(dataset(8 + 6 * rank))), 4)]
    for make, accumulate, seen in ((makers[0], 1, 2), (makers[0], 2, 3), (makers[1], 3, 5)):
        run = partial(resumable, accumulate=accumulate)
        expected = run(engine(strategy), make(), seed=rank)
        run(engine(strategy), make(), seed=rank, save_at=seen)
        assert_same_weights(run(engine(strategy), make(), load="at.ckpt", seed=7), expected)
        engine(strategy).strategy.remove_checkpoint("at.ckpt")


@scenario()
def every_backward_pass_counts_in_a_trainer(strategy):
    def second(model, batch):
        return model(2 * batch[0]).abs().mean()

    def add_by_hand(model, loss):
        for parameter, gradient in zip(model.parameters(), torch.autograd.grad(loss, model.parameters()), strict=True):
            parameter.grad += gradient

    class Twice(Regression):
        automatic_optimization = False

        def training_step(self, batch):
            self.zero_grad()
            for backward, loss in zip(ways, (self.loss(batch), second(self, batch)), strict=True):
                backward(self, loss)
            self.optimizers().step()

    class InHook(Regression):
        def training_step(self, batch):
            self.batch = batch
            return self.loss(batch)

        def on_after_backward(self):
            second(self, self.batch).backward()

    class Before(InHook):
        on_after_backward = Regression.on_after_backward

        def on_before_backward(self, loss):
            second(self, self.batch).backward()

    class AtTheStep(InHook):
        on_after_backward = Regression.on_after_backward

        def on_before_optimizer_step(self, optimizer):
            second(self, self.batch).backward()

    class Both(Regression):
        def loss(self, batch):
            return super().loss(batch) + second(self, batch)

    def stray(model, loss):
        torch.autograd.backward([loss])

    expected, manual = plain_fit(Both(), loader(51, 16)), Twice.manual_backward
    for ways in ((manual, stray), (stray, manual), (stray, stray), (manual, add_by_hand)):  # noqa: B007
        assert_same_weights(fitted(strategy, Twice(), loader(51)), expected, 1e-5)
    for kind in (InHook, Before, AtTheStep):
        assert_same_weights(fitted(strategy, kind(), loader(51)), expected, 1e-5)


@scenario()
def manual_backward_reaches_what_no_optimizer_holds(strategy):
    class ByItself(Regression):
        automatic_optimization = False

        def configure_optimizers(self):
            return torch.optim.SGD(self.net[0].parameters(), 0.1)

        def training_step(self, batch):
            self.zero_grad()
            self.manual_backward(self.loss(batch))
            self.optimizers().step()
            for parameter in self.net[3].parameters():
                parameter.data -= 0.1 * parameter.grad

    expected = plain_fit(Regression(partial(torch.optim.SGD, lr=0.1)), loader(51, 16))
    assert_same_weights(fitted(strategy, ByItself(), loader(51)), expected, 1e-5)


@scenario()
def a_stop_that_a_helper_object_asks_for_comes_in_that_step(strategy):
    class Limit:
        def check(self, trainer):
            trainer.should_stop = trainer.global_step == 2 and trainer.global_rank == 1

    class Stopping(Regression):
        limit = Limit()

        def on_train_batch_end(self, *_):
            self.limit.check(self.trainer)

    assert fitted(strategy, Stopping(), loader(64)).global_step == 2


@scenario()
def other_loaders_leave_a_batch_its_weight(strategy):
    def run(between):
        fabric = engine(strategy)
        model, optimizer = fabric.setup(inner := network(), sgd(inner))
        batches, other = fabric.setup_dataloaders(loader(35), loader(24))
        next(iter(batches))
        for batch in batches:
            with torch.no_grad():
                between(other)
            fabric.backward(loss_of(model, batch))
            optimizer.step()
            optimizer.zero_grad()
        assert batches.epoch == 1 and not fabric.is_padding_batch
        return model

    for between in (list, lambda other: next(iter(other)), lambda other: list(islice(other, 2))):
        assert_same_weights(run(between), plain(network(), loader(35, 16)), 1e-5)


@scenario()
def a_loop_that_takes_several_batches_is_told_where_their_weights_differ(strategy):
    def run(take):
        fabric = engine(strategy)
        model, optimizer = fabric.setup(inner := network(), sgd(inner))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for batch, _ in take(fabric.setup_dataloaders):
                fabric.backward(loss_of(model, batch))
                optimizer.step()
        return fabric.broadcast(any("several batches" in str(each.message) for each in caught))

    assert run(lambda prepare: zip(*prepare(loader(27), loader(32)), strict=False))
    assert run(lambda prepare: pairwise(prepare(loader(43))))
    assert not run(lambda prepare: zip(*prepare(loader(32), loader(16, 4)), strict=False))


@scenario()
def an_evaluation_may_break_off_or_zip(strategy):
    fabric = engine(strategy)
    fabric.setup(network()).eval()
    first, second = fabric.setup_dataloaders(*(DataLoader(torch.arange(19), 4) for _ in range(2)))
    for take, last in ((lambda: islice(first, 3), 19), (lambda: islice(first, 2), 16)):
        assert fabric.all_reduce(sum(map(sum, take())), reduce_op="sum") == sum(range(last))
    total = sum((one + other).sum() for one, other in zip(first, second, strict=False))
    assert fabric.all_reduce(total, reduce_op="sum") == 2 * sum(range(19))


@scenario()
def a_tensor_outside_the_modules_is_shared_and_compared(strategy):
    fabric = engine(strategy)
    scale = torch.tensor(1.0 + fabric.global_rank, requires_grad=True)
    fabric.setup_optimizers(torch.optim.SGD([scale]))
    assert scale == 1
    scale.data += fabric.global_rank
    with pytest.raises(RankMismatchError, match="outside the modules"):
        fabric.save("outside.ckpt", {"scale": scale})


@scenario()
def a_layer_that_is_frozen_inside_a_window_has_its_gradient_sent(strategy):
    fabric, expected, rows = engine(strategy), network(), dataset(8).tensors
    model, own = fabric.setup(network()), [part.chunk(2)[fabric.global_rank] for part in rows]
    for holds in (True, False):
        with fabric.no_backward_sync(model, holds):
            fabric.backward(loss_of(model, own))
        loss_of(expected, rows).backward()
        model[0].requires_grad_(False)
        expected[0].requires_grad_(False)
    torch.testing.assert_close(model[0].weight.grad, expected[0].weight.grad)


@scenario()
def stepping_different_optimizers_is_refused(strategy):
    fabric, model = engine(strategy), network()
    _, *optimizers = fabric.setup(model, sgd(model[0]), sgd(model[3]))
    for optimizer in optimizers:
        optimizer.step()
    with pytest.raises(RankMismatchError, match="different optimizers"):
        optimizers[fabric.global_rank].step()


@scenario()
def freezing_a_layer_on_one_rank_is_refused(strategy):
    class Freezing(Regression):
        def on_train_batch_end(self, *_):
            self.net[0].requires_grad_(self.global_rank == 0)

    with pytest.raises(RankMismatchError, match="frozen different"):
        fitted(strategy, Freezing(), loader())


@scenario("fsdp")
def a_plain_backward_pass_is_refused(strategy):
    model = engine(strategy).setup(network())
    with pytest.raises(MisconfigurationException, match="FSDP"):
        loss_of(model, dataset(4).tensors).backward()


@scenario()
def sharpness_aware_steps(strategy):
    expected = plain_sharpness(Regression(), Regression.loss, loader(51, 16))
    for kind in (Regression, ByHand):
        assert_same_weights(fitted(strategy, kind(Sharpness), loader(51)), expected, 1e-5)


@scenario()
def torchs_seed_alone_makes_a_run_repeatable(strategy):
    first, second = (fitted(strategy, Regression(middle=nn.Dropout), loader()) for _ in range(2))
    random.random()
    assert_same_weights(fitted(strategy, Regression(middle=nn.Dropout), loader()), first)
    assert_same_weights(first, second)


@scenario("ddp", "fsdp")
def large_gradients_inside_a_window_are_saved_once(strategy):
    def run(**arguments):
        options = {"accumulate_grad_batches": 3, "val_check_interval": 2}
        return fitted(strategy, Validated(adamw_of), loader(45, 4), loader(8), **options, **arguments)

    adamw_of = partial(torch.optim.AdamW, lr=0.02)
    saver = ModelCheckpoint(f"window {strategy}", save_top_k=-1, save_on_train_epoch_end=False)
    with mock.patch.object(held_gradients, "_MOST_BYTES_KEPT_APART", 0):
        expected = run()
        run(callbacks=saver, enable_checkpointing=True)
        path = Path(saver.dirpath, "epoch=0-step=1.ckpt")
        assert_same_weights(run(ckpt_path=path), expected)
    saved = torch.load(path)["accel"]
    shares = [saved["sharded_gradients"] or [None], *(rank["window"]["gradients"] for rank in saved["ranks"])]
    assert None not in shares.pop(0 if strategy == "fsdp" else 1)
    assert all(set(share) == {None} for share in shares)


@scenario("ddp", "fsdp", "sharded")
def scored_weights_and_end_hooks(strategy):
    saver = ModelCheckpoint(f"scored {strategy}", monitor="val_loss")
    run = partial(fitted, strategy, batches=loader(), val=loader(8))
    expected = run(Validated(), callbacks=Averaging(), max_epochs=2)
    run(Validated(), callbacks=[Averaging(), saver], enable_checkpointing=True)
    (result,) = toys.trainer().validate(Validated(), loader(8), saver.best_model_path, verbose=False)
    assert result["val_loss"] == pytest.approx(saver.best_model_score.item())
    assert_same_weights(
        run(Validated(), callbacks=Averaging(), ckpt_path=saver.best_model_path, max_epochs=2), expected
    )

    run = partial(fitted, strategy, batches=loader(), max_epochs=2)
    run(ChangingWeights(), max_steps=2).trainer.save_checkpoint(f"{strategy}.ckpt")
    assert_same_weights(run(ChangingWeights(), ckpt_path=f"{strategy}.ckpt"), run(ChangingWeights()))


def main():
    rank, results = engine("ddp").global_rank, {}
    warnings.simplefilter("ignore")
    for name, function in SCENARIOS.items():
        if name.startswith(tuple(sys.argv[1:] or [""])):
            try:
                function()
                results[name] = "passed"
            except Exception:
                results[name] = traceback.format_exc()
            Path(f"rank{rank}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
