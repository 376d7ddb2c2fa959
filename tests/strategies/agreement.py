"""Scenarios: the replicas stay alike or stop, and gradients are right however they cross the ranks."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed.nn.functional as differentiable
from torch import nn
from torch.utils.checkpoint import checkpoint

from accel.strategies import DDPStrategy
from accel.utilities import RankMismatchError
from tests.strategies.harness import RANKS, STRATEGIES, fitted, rank, scenario, trainer
from tests.strategies.traffic import Traffic
from tests.toys import Regression, assert_same_weights, dataset, loader, plain_fit

SGD = partial(torch.optim.SGD, lr=0.1)


def started(strategy, *modules):
    """A strategy as a loop of one's own uses it."""
    strategy = trainer(strategy).strategy
    strategy.setup_environment()
    for module in modules:
        strategy.setup_module(module)
    return strategy


def assert_same_gradients(actual, expected, tolerance=1e-5):
    for (name, ours), theirs in zip(actual.named_parameters(), expected.parameters(), strict=True):
        gradient = ours.grad.full_tensor() if hasattr(ours.grad, "full_tensor") else ours.grad
        torch.testing.assert_close({name: gradient}, {name: theirs.grad}, atol=tolerance, rtol=tolerance)


@scenario("ddp", "fsdp")
def optimizers_that_differ_are_refused(strategy):
    def frozen(parameters):
        (parameters := list(parameters))[1].requires_grad_(rank() == 0)
        return SGD(parameters)

    for optimizer, named in (
        (
            partial(torch.optim.SGD, lr=0.1 + rank()),
            "'lr' in group 0 of optimizer 0 is 0.1 on rank 0 and 1.1 on rank 1",
        ),
        (torch.optim.Adam if rank() else torch.optim.AdamW, "the class of optimizer 0"),
        (lambda parameters: SGD(list(parameters)[:: -1 if rank() else 1]), "parameter 0 in group 0"),
        (frozen, "requires_grad of net.0.bias"),
    ):
        with pytest.raises(RankMismatchError, match=named):
            fitted(strategy, Regression(optimizer), loader())


@scenario()
def weights_that_drift_are_noticed(strategy):
    class Changing(Regression):
        def on_train_batch_end(self, *_):
            with torch.no_grad():
                change(self.net[0])

    def negate(layer):
        layer.weight.mul_(-1 if rank() else 1)

    def permute(layer):
        layer.weight.copy_(layer.weight.roll(rank(), 0))

    for change in (nn.Linear.reset_parameters, negate, permute):  # noqa: B007
        with pytest.raises(RankMismatchError, match=r"net\.0\.weight differs.*re-initialising"):
            fitted(strategy, Changing(), loader(8 * RANKS))
    model = fitted(DDPStrategy(check_replicas=False), Changing(), loader(8 * RANKS))
    assert len(model.all_gather(model.net[0].weight).unique(dim=0)) == RANKS

    layer = nn.BatchNorm1d(3)
    strategy = started(strategy, layer)
    layer.weight.data[0] = -torch.nan if rank() else torch.nan
    layer.running_mean += rank()
    strategy.check_weights(layer)


@scenario("ddp", "buckets")
def a_kept_gradient_is_never_overwritten(strategy):
    strategy, kept = started(strategy, model := Regression()), []
    for batch in loader(32):
        model.zero_grad()
        with strategy.reducing_gradients(list(model.parameters()), 1 / RANKS):
            strategy.backward(model.loss(batch), None)
        first, second, third, _ = (parameter.grad for parameter in model.parameters())
        kept += [(each, each.clone()) for each in (first, second.detach(), third[0])]
    assert all(torch.equal(*pair) for pair in kept)


@scenario("ddp", "buckets")
def reentrant_checkpointing_on_some_ranks_and_steps(strategy):
    class Repeating(Regression):
        def __init__(self):
            super().__init__(middle=partial(nn.Linear, 8, 8))

        def training_step(self, batch, batch_idx):
            hidden = self.net[0](batch[0])
            for _ in range(3):
                again = batch_idx >= start and (batch_idx + rank()) % 3 == 0
                hidden = checkpoint(self.net[1], hidden, use_reentrant=True) if again else self.net[1](hidden)
            return nn.functional.mse_loss(self.net[2:](hidden), batch[1])

        def loss(self, batch):
            return self.training_step(batch, 1 - rank())

    for start in (0, 1):  # noqa: B007  # Whether the pass that lays the buckets out has seen it.
        expected = plain_fit(Repeating(), loader(32 * RANKS, 8 * RANKS))
        assert_same_weights(fitted(strategy, Repeating(), loader(32 * RANKS)), expected, 1e-5)


@scenario("ddp", "buckets")
def gradients_travel_in_16_bits(strategy):
    batches, expected = list(loader(8 * RANKS)), Regression()
    sum(map(expected.loss, batches)).backward()
    strategy = started(STRATEGIES[strategy](reduce_dtype="bfloat16"), model := Regression())
    for _ in range(2):
        model.zero_grad()
        with strategy.reducing_gradients(list(model.parameters()), 1):
            strategy.backward(model.loss(batches[rank()]), None)
        assert_same_gradients(model, expected, 2e-2)
        assert all(torch.equal(each.grad, each.grad.bfloat16().float()) for each in model.parameters())


@scenario("ddp", "buckets", "fsdp")
def several_models_under_one_strategy(strategy):
    def passes(first, second):
        return (
            lambda rows: first(rows).square().mean(),
            lambda rows: (first(rows) * second(first(rows.flip(1)).repeat(1, 2))).mean(),
            lambda rows: second(rows).sin().mean(),
            lambda rows: first(rows).cos().mean(),
        )

    rows = dataset(4 * RANKS).tensors[0]
    models = nn.ModuleList([Regression(), Regression(middle=partial(nn.Linear, 8, 8))])
    expected, strategy = copy.deepcopy(models), started(strategy, *models)
    parameters, own = list(models.parameters()), rows.chunk(RANKS)[rank()]
    for reducing in ((0, 1, 2, 3), (3,), ()):
        models.zero_grad()
        expected.zero_grad()
        for index, (ours, theirs) in enumerate(zip(passes(*models), passes(*expected), strict=True)):
            theirs(rows).backward()
            if index in reducing:
                with strategy.reducing_gradients(parameters, 1 / RANKS):
                    strategy.backward(ours(own), None)
                assert_same_gradients(models, expected)
            else:
                strategy.backward(ours(own), None)
        with strategy.reducing_gradients(parameters, 1 / RANKS):
            pass
        assert_same_gradients(models, expected)
    strategy.sum_over_replicas([total := torch.full((2, 3), rank() + 1.0).T])
    assert total.eq(RANKS * (RANKS + 1) / 2).all()


@scenario()
def every_model_has_its_buffers_broadcast_until_its_teardown(strategy):
    layers = [nn.BatchNorm1d(2) for _ in range(3)]
    strategy = started(strategy, *layers)
    strategy.teardown(layers[1])
    for layer in layers:
        layer.running_mean += 1 + rank()
    strategy.sync_buffers()
    assert [layer.running_mean[0] for layer in layers] == [1, 1 + rank(), 1]


class Masked(Regression):
    """Rank 1's first batch has no scored row, so its loss is 0 / 0. The other batches differ in weight."""

    def __init__(self, join=lambda self, tensor: tensor, **arguments):
        super().__init__(SGD, **arguments)
        self.join = join

    def training_step(self, batch):
        inputs, mask = batch
        outputs = self(inputs)
        each = (outputs @ self.join(self, outputs).T).logsumexp(1)
        return {"loss": (each * mask).sum() / mask.sum(), "weight": mask.sum()}

    def loss(self, batch):
        return self.training_step(batch)["loss"]


def masked_batches(size):
    mask = (torch.arange(12 * RANKS) % 5 > 0).float()
    mask[4:8] = 0
    return list(zip(dataset(12 * RANKS).tensors[0].split(size), mask.split(size), strict=True))


@scenario("ddp", "buckets", "fsdp")
def crossing_gradients_at_any_weight(strategy):
    normalised = {"middle": partial(nn.BatchNorm1d, 8)}
    for join, layers in (
        (lambda self, tensor: self.all_cat(tensor, sync_grads=True), {}),
        (lambda self, tensor: self.all_gather(tensor, sync_grads=True).flatten(0, 1), normalised),
        (lambda self, tensor: torch.cat(differentiable.all_gather(tensor)), {}),
    ):
        expected = plain_fit(Masked(**layers), masked_batches(4 * RANKS))
        own = masked_batches(4)[rank() :: RANKS]
        actual = fitted(strategy, Masked(join, **layers), own, sync_batchnorm=True, use_distributed_sampler=False)
        assert_same_weights(actual, expected, 1e-5)


@scenario()
def a_gather_or_a_norm_that_one_rank_leaves_out_stops_all(strategy):
    class Ignoring(Regression):
        def training_step(self, batch):
            joined = self.all_cat(outputs := self(batch[0]), sync_grads=True)
            return (outputs if rank() else joined).sum()

    class Skipping(Regression):
        def training_step(self, batch):
            return self.net[0](batch[0]).sum() if rank() else self.loss(batch)

    with pytest.raises(RankMismatchError, match="rank 0 has all_cat with sync_grads"):
        fitted(strategy, model := Ignoring(), loader())
    assert model.trainer.strategy.communicates_in_backward
    assert not fitted(model.trainer.strategy, Regression(), loader()).trainer.strategy.communicates_in_backward
    with pytest.raises(RankMismatchError, match=r"rank 0: the synchronised batch norm net\.1"):
        fitted(strategy, Skipping(middle=partial(nn.BatchNorm1d, 8)), loader(), sync_batchnorm=True)


@scenario()
def sparse_gradients_that_some_ranks_lack_or_have_dense(strategy):
    def loss(table, index, dense):
        return table(torch.arange(index + 2) % 2).square().sum() + (table.weight.sum() if dense and index else 0)

    strategy = started(strategy, table := nn.Embedding(5, 2, sparse=True))
    for users, dense in (([], False), ([1], False), (range(RANKS), False), (range(RANKS), True)):
        table.zero_grad()
        expected = copy.deepcopy(table)
        for index in users:
            (loss(expected, index, dense) / 2).backward()
        with strategy.reducing_gradients([table.weight], 0.5):
            if rank() in users:
                strategy.backward(loss(table, rank(), dense), None)
        if users:
            assert table.weight.grad.is_sparse != dense
            torch.testing.assert_close(table.weight.grad.to_dense(), expected.weight.grad.to_dense())
        else:
            assert table.weight.grad is None


@scenario("buckets", "fsdp")
def all_ranks_issue_one_order_across_all_groups(strategy):
    class Uneven(Regression):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(2))

        def training_step(self, batch, batch_idx):
            joined = torch.cat(differentiable.all_gather(self(batch[0][:1])))
            return (joined if rank() == batch_idx else joined * self.scale).square().mean()

        def on_train_batch_start(self, batch, batch_idx):
            starts.append(len(traffic.events))

        def on_train_batch_end(self, *_):
            steps.append(traffic.events[starts[-1] :])

    starts, steps = [], []
    with Traffic() as traffic:
        fitted(strategy, Uneven(), loader(8 * (3 * RANKS + 1)))
    torch.distributed.all_gather_object(everyone := [None] * RANKS, steps)
    assert len(steps) == 4 and len({event.group for event in steps[-1]}) == 3
    assert all(other == steps for other in everyone)
