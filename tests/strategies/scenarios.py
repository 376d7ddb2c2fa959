"""Runs on every rank: `python -m tests.strategies.scenarios RANKS`. Each scenario asserts on each rank.

One program runs them all, because starting the ranks takes longer than any scenario.
"""

import copy
import json
import pickle
import random
import sys
import traceback
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler

from accel.callbacks import ModelCheckpoint
from accel.utilities import CheckpointError, MisconfigurationException, RankMismatchError
from tests import toys
from tests.strategies import agreement, branching  # noqa: F401
from tests.strategies.harness import RANKS, SCENARIOS, STRATEGIES, fitted, rank, scenario, trainer
from tests.toys import Regression, Rows, Validated, assert_same_weights, dataset, loader, plain_fit
from tests.trainer.test_numbers import ADAMW, GAN, ByTokens, Echoing, plain_gan
from tests.trainer.test_resume import LOADERS, train


@scenario("ddp", "buckets", "fsdp")
def any_split_gives_the_same_weights(strategy):
    for size, accumulate in ((37, 1), (43, 1), (37, 2), (3, 1)):
        whole = loader(size, 8 * RANKS * accumulate, shuffle=True)
        expected = plain_fit(Regression(ADAMW), whole, 2, partial(nn.utils.clip_grad_norm_, max_norm=0.2))
        options = {"max_epochs": 2, "accumulate_grad_batches": accumulate, "gradient_clip_val": 0.2}
        assert_same_weights(fitted(strategy, Regression(ADAMW), loader(size, shuffle=True), **options), expected, 1e-5)


@scenario("ddp", "fsdp")
def returned_weights_count_and_zero_leaves_no_nan(strategy):
    actual = fitted(strategy, ByTokens(), loader(41, 2), accumulate_grad_batches=3)
    assert_same_weights(actual, plain_fit(ByTokens(), loader(41, 6 * RANKS)), 1e-5)


@scenario("ddp", "fsdp")
def the_scaler_skips_on_all_ranks(strategy):
    class Overflowing(Regression):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * (1e9 if (batch_idx, rank()) == (0, 1) else 1)

    actual = fitted(strategy, Overflowing(), loader(24 * RANKS), precision=16)
    assert_same_weights(actual, plain_fit(Regression(), list(loader(24 * RANKS, 8 * RANKS))[1:]), 2e-3)


@scenario("ddp", "fsdp")
def each_sample_counts_once_in_a_metric(strategy):
    from torchmetrics.classification import BinaryAccuracy, BinaryAUROC

    class Measuring(Regression):
        def __init__(self):
            super().__init__()
            self.accuracy, self.auroc = BinaryAccuracy(), BinaryAUROC()

        def scores(self, batch):
            return self(batch[0])[:, 0].sigmoid(), (batch[1][:, 0] > 0).long()

        def validation_step(self, batch):
            self.log("mean", batch[0].mean())
            self.log("synced", batch[0].mean(), sync_dist=True)
            for name in ("accuracy", "auroc"):
                getattr(self, name).update(*self.scores(batch))
                self.log(name, getattr(self, name))

    for size in (11, 1):
        one, rows = Measuring(), dataset(size).tensors
        mean = rows[0].mean().item()
        expected = {name: getattr(one, name)(*one.scores(rows)).item() for name in ("accuracy", "auroc")}
        run, model = trainer(strategy), Measuring()
        for _ in range(2):
            (results,) = run.validate(model, loader(size, 4), verbose=False)
            assert results == pytest.approx({"mean": mean, "synced": mean, **expected}, abs=1e-6)


@scenario("ddp", "fsdp")
def padding_leaves_no_trace(strategy):
    from torchmetrics import SumMetric

    class Counting(Regression):
        def __init__(self):
            super().__init__(middle=partial(nn.BatchNorm1d, 8))
            self.samples, self.padded = SumMetric(), 0

        def training_step(self, batch):
            self.padded += self.trainer.is_padding_batch
            self.samples.update(len(batch[0]))
            self.log("samples", self.samples, on_step=False, on_epoch=True)
            self.log("batches", 1, on_epoch=True, reduce_fx="sum")
            return self.loss(batch) * (torch.nan if self.trainer.is_padding_batch else 1)

    model = fitted(STRATEGIES[strategy](broadcast_buffers=False), Counting(), loader(8 * RANKS + 3))
    assert model.padded == (rank() > 0) and model.net[1].num_batches_tracked == 2 - model.padded
    assert (model.trainer.callback_metrics["samples"], model.trainer.callback_metrics["batches"]) == (
        8 * RANKS + 3,
        RANKS + 1,
    )
    assert all(weight.isfinite().all() for weight in toys.weights(model).values())


@scenario("ddp", "buckets")
def a_gan_with_a_ragged_last_round(strategy):
    assert_same_weights(fitted(strategy, GAN(), loader(51)), plain_gan(loader(51, 8 * RANKS)), 1e-5)


@scenario()
def lbfgs(strategy):
    class Manual(Regression):
        automatic_optimization = False

        def training_step(self, batch):
            def closure():
                self.optimizers().zero_grad()
                self.manual_backward(loss := self.loss(batch))
                return loss

            self.optimizers().step(closure)

    optimizer = partial(torch.optim.LBFGS, max_iter=4, line_search_fn="strong_wolfe")
    expected = toys.fitted(Regression(optimizer), loader(51, 8 * RANKS), precision=64)
    for kind in (Regression, Manual):
        assert_same_weights(fitted(strategy, kind(optimizer), loader(51), precision=64), expected, 1e-8)


@scenario("ddp", "fsdp")
def predictions_come_once_and_in_order(strategy):
    for size in (19, 1):
        predictions = trainer(strategy).predict(Validated(), loader(size, 4))
        torch.testing.assert_close(torch.cat(predictions), Validated()(dataset(size).tensors[0]))


@scenario()
def any_sampler_is_dealt(strategy):
    class Uneven:
        epochs = ()

        def set_epoch(self, epoch):
            self.epochs += (epoch,)

        def __iter__(self):
            return (random.sample(range(37), random.randint(1, 9)) for _ in range(7))

    def weighted():
        return DataLoader(dataset(), 4, sampler=WeightedRandomSampler(torch.arange(1.0, 38), 26), num_workers=1)

    def uneven():
        return DataLoader(dataset(), batch_sampler=Uneven())

    for make in (weighted, uneven):
        expected = toys.fitted(Regression(), make(), max_epochs=2, accumulate_grad_batches=RANKS)
        assert_same_weights(fitted(strategy, Regression(), batches := make(), max_epochs=2), expected, 1e-5)
    assert batches.batch_sampler.epochs == (0, 1)


@scenario()
def dealing_gives_each_batch_to_one_rank(strategy):
    class Noting(Regression):
        def training_step(self, batch, batch_idx):
            seen.extend([] if self.trainer.is_padding_batch else [(batch_idx, rank(), batch.tolist())])

    draw = random.Random(0)
    for _ in range(25):
        size, batch_size, drop_last = draw.randint(16, 40), draw.randint(1, 5), draw.random() < 0.3
        limit, seen = draw.choice([1.0, 1, 3, 50]), []
        batches = DataLoader(range(size), batch_size, shuffle=draw.random() < 0.5, drop_last=drop_last)
        Noting()
        expected = [batch.tolist() for batch in batches]
        expected = expected[: len(expected) - len(expected) % RANKS * drop_last]
        model = fitted(strategy, Noting(), batches, limit_train_batches=limit)
        dist.all_gather_object(everyone := [None] * RANKS, seen)
        dealt = [batch for _, _, batch in sorted(entry for own in everyone for entry in own)]
        assert dealt == expected[: limit * RANKS if isinstance(limit, int) else None]
        assert model.global_step == model.trainer.num_training_batches == -(-len(dealt) // RANKS)


@scenario("ddp", "fsdp")
def iterables_of_unequal_length(strategy):
    rows = list(dataset(40))
    for lengths in ((22, 7, 9), (0, 11, 3)):
        shares = [rows[sum(lengths[:place]) :][:length] for place, length in enumerate(lengths[:RANKS])]
        rounds = [[row for share in shares for row in share[start : start + 4]] for start in range(0, max(lengths), 4)]
        expected = plain_fit(Regression(), list(map(torch.utils.data.default_collate, rounds)), epochs=2)
        assert_same_weights(
            fitted(strategy, Regression(), DataLoader(Rows(shares[rank()]), 4), max_epochs=2), expected, 1e-5
        )


@scenario()
def a_loader_subclass_is_dealt_too(strategy):
    expected = toys.fitted(Regression(), Echoing(dataset(29), 8, True), max_epochs=2, accumulate_grad_batches=RANKS)
    assert_same_weights(fitted(strategy, Regression(), Echoing(dataset(29), 8, True), max_epochs=2), expected, 1e-5)


@scenario()
def a_reloaded_random_subset_is_the_same_on_all_ranks(strategy):
    class Choosing(Regression):
        def train_dataloader(self):
            return DataLoader(torch.utils.data.Subset(dataset(), torch.randperm(37)[:20].tolist()), 4)

    options = {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1}
    expected = toys.fitted(Choosing(), None, accumulate_grad_batches=RANKS, **options)
    assert_same_weights(fitted(strategy, Choosing(), None, **options), expected, 1e-5)


@scenario()
def a_dataset_reshuffled_in_a_hook_is_the_same_on_all_ranks(strategy):
    class Reshuffling(Regression):
        def on_train_epoch_start(self):
            rows[:] = [rows[index] for index in torch.randperm(len(rows))]

    rows = list(dataset())
    expected = toys.fitted(Reshuffling(), DataLoader(rows, 4 * RANKS), max_epochs=2)
    rows = list(dataset())
    assert_same_weights(fitted(strategy, Reshuffling(), DataLoader(rows, 4), max_epochs=2), expected, 1e-5)


@scenario()
def a_plain_backward_is_averaged_at_the_step(strategy):
    class Careless(Regression):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.zero_grad()
            (torch.Tensor.backward if batch_idx else self.manual_backward)(self.loss(batch))
            self.optimizers().step()

    assert_same_weights(fitted(strategy, Careless(), loader(51)), plain_fit(Regression(), loader(51, 8 * RANKS)), 1e-5)


@scenario()
def one_rank_cannot_skip_a_synchronised_backward(strategy):
    class Skipping(Regression):
        def training_step(self, batch):
            loss = self.loss(batch)
            return None if rank() else loss

    with pytest.raises(MisconfigurationException, match="'weight': 0"):
        fitted(strategy, Skipping(middle=partial(nn.BatchNorm1d, 8)), loader(), sync_batchnorm=True)


@scenario("ddp", "fsdp")
def hooks_count_on_a_padding_rank(strategy):
    from torchmetrics import ExplainedVariance

    class Counting(Regression):
        def __init__(self):
            super().__init__()
            self.register_buffer("steps", torch.zeros(()), persistent=False)
            self.explained = ExplainedVariance()

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.steps += 1
            self.explained.update(batch[0][:, :2], batch[1])
            self.log("explained", self.explained, on_step=False, on_epoch=True)
            self.log("norm", self.net[0].weight.detach().square().sum())

    model, (inputs, targets) = fitted(strategy, Counting(), loader(5), log_every_n_steps=1), dataset(5).tensors
    metrics = model.trainer.callback_metrics
    assert model.steps == 1
    assert metrics["explained"] == pytest.approx(ExplainedVariance()(inputs[:, :2], targets))
    assert metrics["norm"] == pytest.approx(toys.weights(model)["net.0.weight"].square().sum())


@scenario()
def a_module_can_be_copied_during_a_run(strategy):
    from torchmetrics.retrieval import RetrievalMRR

    class Ranking(Regression):
        def __init__(self):
            super().__init__(middle=partial(nn.BatchNorm1d, 8))
            self.rank = RetrievalMRR()

        def on_validation_start(self):
            self.twins = [copy.deepcopy(self.net), copy.deepcopy(self.rank), pickle.loads(pickle.dumps(self.net))]

        def validation_step(self, batch):
            for metric in (self.rank, self.twins[1]):
                metric.update(*ranked(batch))
            self.log("rank", self.rank)

    def ranked(batch):
        return batch[0][:, 0], batch[1][:, 0] > 0, (batch[0][:, 1] > 0).long()

    (result,) = trainer(strategy, sync_batchnorm=True).validate(model := Ranking(), loader(11, 4), verbose=False)
    expected = RetrievalMRR(sync_on_compute=False)(*ranked(dataset(11).tensors))
    assert result["rank"] == pytest.approx(expected) == model.twins[1].compute()


@scenario()
def a_distributed_sampler_is_left_alone(strategy):
    batches = DataLoader(dataset(36), 3, sampler=DistributedSampler(dataset(36), RANKS, rank(), shuffle=False))
    assert_same_weights(fitted(strategy, Regression(), batches), plain_fit(Regression(), loader(36, 3 * RANKS)), 1e-5)


@scenario()
def samplers_that_differ_are_refused(strategy):
    with pytest.raises(RankMismatchError, match="use_distributed_sampler=False"):
        fitted(strategy, Regression(), DataLoader(dataset(), 4, sampler=range(rank(), 36, RANKS)))


@scenario()
def the_same_iterable_everywhere_warns(strategy):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fitted(strategy, Regression(), DataLoader(Rows(list(dataset())), 4))
    assert sum("shard itself" in str(warning.message) for warning in caught) == (rank() == 0)


@scenario("ddp", "buckets")
def none_on_one_rank_or_on_all(strategy):
    class Skipping(Regression):
        def training_step(self, batch, batch_idx):
            return None if batch_idx == 1 or (batch_idx, rank()) == (2, 0) else self.loss(batch)

    size = 8 * RANKS
    first, _, third = loader(3 * size, size)
    expected = plain_fit(Regression(), [first, [tensor[8:] for tensor in third]])
    assert_same_weights(fitted(strategy, Skipping(), loader(3 * size)), expected, 1e-5)


@scenario()
def one_rank_logs_a_key(strategy):
    class Lonely(Regression):
        def training_step(self, batch, batch_idx):
            if rank() == 1:
                self.log("lonely", batch_idx + 7, on_epoch=True)
            self.log("rank", rank(), sync_dist=True)
            return self.loss(batch)

    metrics = fitted(strategy, Lonely(), loader(24 * RANKS), log_every_n_steps=2).trainer.callback_metrics
    assert (metrics["lonely_epoch"], metrics["lonely_step"], metrics["rank"]) == (8, 9, (RANKS - 1) / 2)


@scenario("ddp", "buckets", "fsdp")
def parameters_without_a_gradient(strategy):
    class Branching(Regression):
        def __init__(self):
            super().__init__()
            self.rare, self.never = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))

        def loss(self, batch):
            outputs, chosen = self(batch[0]), batch[0][:, :1] > 1.2
            return nn.functional.mse_loss(outputs + chosen * self.rare if chosen.any() else outputs, batch[1])

    expected = plain_fit(Branching(), loader(37, 2 * RANKS))
    assert_same_weights(fitted(strategy, Branching(), loader(37, 2)), expected, 1e-5)
    assert expected.never.eq(1).all() and expected.rare.ne(1).all()


@scenario()
def sparse_gradients(strategy):
    class Looking(Regression):
        def __init__(self):
            super().__init__(partial(torch.optim.SGD, lr=0.1))
            self.net = nn.Embedding(5, 2, sparse=True)

        def forward(self, inputs):
            return self.net(inputs.argmax(1))

    assert_same_weights(fitted(strategy, Looking(), loader()), plain_fit(Looking(), loader(37, 8 * RANKS)), 1e-5)


@scenario("ddp", "fsdp")
def one_rank_stops_all(strategy):
    class InHook(Regression):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.trainer.should_stop = (batch_idx, rank()) == (2, 1)

    class InStep(Regression):
        def training_step(self, batch, batch_idx):
            self.trainer.should_stop = (batch_idx, rank()) == (2, 1)
            return self.loss(batch)

    assert [fitted(strategy, kind(), loader(90, 2), max_epochs=3).global_step for kind in (InHook, InStep)] == [3, 3]


@scenario()
def no_gradient_traffic_inside_a_window(strategy):
    def reductions(accumulate):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
            fitted(strategy, Regression(), loader(32 * RANKS), accumulate_grad_batches=accumulate)
        return sum(event.name == "gloo:all_reduce" and event.input_dtypes == ["float"] for event in profile.events())

    assert reductions(1) == 4 * reductions(4) > 0


@scenario("ddp", "fsdp")
def sync_batchnorm_matches_one_big_batch(strategy):
    make = partial(Regression, middle=partial(nn.BatchNorm1d, 8))
    for size in (16 * RANKS + 5, 16 * RANKS - 3):
        actual = fitted(strategy, make(), loader(size), sync_batchnorm=True)
        assert_same_weights(actual, plain_fit(make(), loader(size, 8 * RANKS)), 1e-5)


@scenario()
def gradients_flow_through_all_cat(strategy):
    class Contrastive(Regression):
        def loss(self, batch, join=lambda tensor: tensor):
            outputs = self(batch[0])
            return (outputs @ join(outputs).T).logsumexp(1).mean()

        def training_step(self, batch):
            return self.loss(batch, partial(self.all_cat, sync_grads=True))

    for size in (16 * RANKS + 5, 16 * RANKS - 3):
        assert_same_weights(
            fitted(strategy, Contrastive(), loader(size)), plain_fit(Contrastive(), loader(size, 8 * RANKS)), 1e-5
        )


@scenario("ddp", "fsdp")
def collectives_in_a_ragged_evaluation(strategy):
    class Joining(Regression):
        def validation_step(self, batch):
            joined.append(self.all_cat(batch))
            self.trainer.strategy.barrier()
            assert self.trainer.strategy.reduce(len(batch), reduce_op="sum") == len(joined[-1])
            assert self.trainer.strategy.broadcast(rank()) == 0

        def on_validation_epoch_end(self):
            assert self.all_gather({"rank": rank()})["rank"].tolist() == list(range(RANKS))

    joined = []
    trainer(strategy).validate(Joining(), DataLoader(range(4 * RANKS + 3), 4))
    assert rank() or torch.cat(joined).tolist() == list(range(4 * RANKS + 3))


@scenario()
def all_gather_refuses_a_ragged_round_on_all_ranks(strategy):
    model = type("Stacking", (Regression,), {"validation_step": lambda self, batch: self.all_gather(batch)})()
    for size in (4 * RANKS - 1, 4 * RANKS + 4):
        with pytest.raises(RankMismatchError, match="all_cat"):
            trainer(strategy).validate(model, DataLoader(range(size), 4))


@scenario("ddp", "fsdp")
def same_start_and_different_dropout(strategy):
    class Dropping(Regression):
        def on_train_start(self):
            assert_same_weights(self, start)

        def training_step(self, batch):
            masks = self.all_gather(nn.functional.dropout(torch.ones(64)))
            assert len(masks.unique(dim=0)) == RANKS
            return self.loss(batch)

    start, model = Regression(), Dropping()
    nn.init.constant_(model.net[0].bias, 5) if rank() else None
    fitted(strategy, model, loader())
    assert len(model.all_gather(torch.rand(1)).unique()) == 1


@scenario("fsdp")
def each_rank_holds_its_share(strategy):
    class Block(nn.Linear):
        calls = 0

        def forward(self, inputs):
            Block.calls += 1
            return super().forward(inputs).tanh()

    class Deep(Regression):
        def configure_model(self):
            torch.manual_seed(0)
            self.net = nn.Sequential(Block(4, 60), Block(60, 60), Block(60, 60), nn.Linear(60, 2))
            self.net[2].weight = self.net[1].weight

    (expected := Deep(ADAMW)).configure_model()
    plain_fit(expected, loader(16 * RANKS, 8 * RANKS))
    policies = {"auto_wrap_policy": {"Block"}, "activation_checkpointing_policy": {Block}}
    Block.calls, model = 0, Deep(ADAMW)
    fitted(STRATEGIES[strategy](**policies), model, loader(16 * RANKS))
    assert_same_weights(model, expected, 1e-5)
    assert Block.calls == 2 * 3 * 2
    with torch.no_grad():
        torch.testing.assert_close(model(dataset().tensors[0]), expected(dataset().tensors[0]))
    moments = [state["exp_avg"] for state in model.trainer.optimizers[0].state.values()]
    for tensors in (list(model.parameters()), moments):
        share = sum(tensor.to_local().numel() for tensor in tensors) / sum(map(torch.numel, expected.parameters()))
        assert share == pytest.approx(1 / RANKS, abs=0.02)


@scenario("ddp", "fsdp")
def resume_is_exact(strategy):
    for kind in ("shuffled", "own sampler", "iterable", "two loaders"):
        run = partial(train, LOADERS[kind], devices=RANKS, accumulate_grad_batches=2, val_check_interval=3)
        saver = ModelCheckpoint(f"{strategy} {kind}", save_top_k=-1, every_n_train_steps=1)
        mid_window = ModelCheckpoint(f"{strategy} {kind} window", save_top_k=-1, save_on_train_epoch_end=False)
        for callback in (saver, mid_window)[: 1 + (kind == "iterable")]:
            expected, events = run(callback, strategy=STRATEGIES[strategy]())
            for path in sorted(Path(callback.dirpath).iterdir())[:3]:
                actual, resumed = run(ckpt_path=path, strategy=STRATEGIES[strategy]())
                assert resumed == events, path
                assert_same_weights(actual, expected)


@scenario()
def resume_on_other_ranks_and_strategies(_):
    class Counting(Regression):
        def training_step(self, batch):
            self.log("samples", len(batch[0]), on_step=False, on_epoch=True, reduce_fx="sum")
            return self.loss(batch)

    makers = {
        "one": partial(toys.trainer, accumulate_grad_batches=RANKS),
        "ddp": partial(trainer, "ddp"),
        "fsdp": partial(trainer, "fsdp"),
        "sharded": lambda **arguments: trainer(STRATEGIES["fsdp"](state_dict_type="sharded"), **arguments),
    }
    expected = plain_fit(Counting(ADAMW), loader(37, 4 * RANKS, shuffle=True))
    for name, make in makers.items():
        (stopped := make(max_steps=2)).fit(Counting(ADAMW), loader(37, 4, shuffle=True))
        for _ in range(2):  # The second replaces the first.
            stopped.save_checkpoint(f"{name}.ckpt")
        dist.barrier()
        assert_same_weights(Counting.load_from_checkpoint(f"{name}.ckpt"), stopped.lightning_module)
        for other in makers.values():
            (resumed := other()).fit(model := Counting(ADAMW), loader(37, 4, shuffle=True), ckpt_path=f"{name}.ckpt")
            assert_same_weights(model, expected, 1e-5)
            assert resumed.callback_metrics["samples"] == 37
    assert Path("sharded.ckpt").is_dir() and "net.0.weight" in torch.load("fsdp.ckpt", weights_only=True)["state_dict"]


@scenario()
def undealt_batches_need_the_same_ranks_in_mid_epoch(strategy):
    batches = DataLoader(Rows(list(dataset())[rank() :: RANKS]), 4)
    fitted(strategy, Regression(), batches, max_steps=2).trainer.save_checkpoint("middle.ckpt")
    fitted(strategy, Regression(), batches).trainer.save_checkpoint("end.ckpt")
    with pytest.raises(MisconfigurationException, match="end of an epoch"):
        toys.fitted(Regression(), batches, ckpt_path="middle.ckpt")
    assert toys.fitted(Regression(), batches, ckpt_path="end.ckpt", max_epochs=2).current_epoch == 2


@scenario()
def a_failed_save_raises_on_all_ranks(_):
    Path("a file").touch()
    for strategy in ("ddp", STRATEGIES["fsdp"](state_dict_type="sharded")):
        with pytest.raises(CheckpointError):
            fitted(strategy, Regression(), loader()).trainer.save_checkpoint("a file/model.ckpt")


def main():
    trainer("ddp").fit(Regression(), loader())  # Starts the other ranks.
    warnings.simplefilter("ignore")
    results = {}
    for name, function in SCENARIOS.items():
        if sys.argv[2:] and not name.startswith(tuple(sys.argv[2:])):
            continue
        try:
            function()
            results[name] = "passed"
        except Exception:
            results[name] = traceback.format_exc()
        Path(f"rank{rank()}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
