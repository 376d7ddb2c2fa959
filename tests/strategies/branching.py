"""Scenarios: under FSDP, steps that branch or write to the weights give one process's result, or stop."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.tensor import distribute_tensor
from torch.utils.checkpoint import checkpoint

from accel.utilities import MisconfigurationException, RankMismatchError
from tests.strategies.harness import RANKS, STRATEGIES, fitted, rank, scenario, trainer
from tests.toys import Regression, assert_same_weights, dataset, loader, plain_fit

ADAMW = partial(torch.optim.AdamW, lr=0.01, weight_decay=0.5)
SHARDINGS = ("FULL_SHARD", "SHARD_GRAD_OP")


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down, self.rare = nn.Linear(4, width), nn.Linear(width, 4), nn.Linear(4, 4)

    def forward(self, inputs, chosen=None):
        outputs = inputs + self.down(self.up(inputs).tanh())
        return outputs if chosen is None or not chosen.any() else torch.where(chosen, self.rare(outputs), outputs)


class Stack(Regression):
    def __init__(self):
        super().__init__(ADAMW)
        self.net = nn.ModuleList([Block(4), Block(7), Block(4)])
        self.adapter, self.head, self.steps = nn.Linear(4, 4), nn.Linear(4, 2), 0

    def forward(self, inputs):
        for block in self.net:
            inputs = block(inputs)
        return self.head(inputs)


def check(kind, strategy="fsdp"):
    expected = plain_fit(kind(), loader(12 * RANKS, 2 * RANKS))
    for sharding in SHARDINGS:
        assert_same_weights(
            fitted(STRATEGIES[strategy](sharding_strategy=sharding), kind(), loader(12 * RANKS, 2)), expected, 2e-5
        )


@scenario("fsdp")
def layers_that_only_some_ranks_use(strategy):
    class Branching(Stack):
        def forward(self, inputs):
            chosen = inputs[:, :1] > 0.5
            hidden = torch.where(chosen, self.adapter(inputs), inputs) if chosen.any() else inputs
            for block in self.net:
                hidden = block(hidden, inputs[:, 1:2] > 0.5)
            return self.head(hidden)

    check(Branching)


@scenario("fsdp")
def blocks_that_all_ranks_skip_repeat_or_ignore(strategy):
    class Wandering(Stack):
        def forward(self, inputs):
            self.steps += 1
            for index in ([0, 1], [1], [1, 0, 0], [], [0, 1], [1, 0])[self.steps - 1]:
                inputs = self.net[index](inputs)
            self.net[2](self.adapter(inputs))
            return self.head(inputs)

    class Recomputing(Stack):
        def forward(self, inputs):
            hidden = checkpoint(self.net[0], inputs, use_reentrant=False)
            return self.head(self.net[2](checkpoint(self.net[1], hidden, use_reentrant=True)))

    check(Wandering)
    check(Recomputing)


@scenario("fsdp")
def a_block_that_only_some_ranks_train_stops_all(strategy):
    class Skipping(Stack):
        def forward(self, inputs):
            self.steps += 1
            for index, block in enumerate(self.net):
                if index != odd or self.steps < start or rank() == user:
                    inputs = block(inputs)
                elif runs:
                    block(inputs)
                elif start > 1:
                    inputs = self.net[0](inputs)
            return self.head(inputs)

    for odd, start, user, runs in ((0, 1, 0, False), (2, 1, 1, False), (1, 3, 0, False), (1, 2, 1, True)):  # noqa: B007
        with pytest.raises(RankMismatchError, match=rf"net\.{odd}.*auto_wrap_policy"):
            fitted(strategy, Skipping(), loader(8 * RANKS, 2))


@scenario("fsdp")
def evaluation_may_take_any_blocks(strategy):
    class Routing(Stack):
        def predict_step(self, batch):
            hidden = batch[0]
            for turn, value in enumerate(batch[0][0]):
                if value > -0.3:
                    hidden = self.net[int(value.abs() * 10) % 3](hidden)
                if turn == 1 and self.steps:
                    self.trainer.strategy.barrier()
            return self.head(hidden)

    expected = [Routing().predict_step(batch) for batch in loader(9, 1)]
    for sharding in SHARDINGS:
        (model := Routing()).steps = 1
        actual = trainer(STRATEGIES[strategy](sharding_strategy=sharding)).predict(model, loader(9, 1))
        torch.testing.assert_close(actual, expected)


@scenario("fsdp")
def updates_in_a_step_are_kept(strategy):
    class Updating(Stack):
        def __init__(self):
            super().__init__()
            self.key = nn.Linear(4, 4).requires_grad_(False)
            self.net[1].register_forward_pre_hook(lambda block, _: block.up.weight.data.mul_(0.9).is_cpu and None)

        def forward(self, inputs):
            with torch.no_grad():
                self.key.weight.lerp_(self.adapter.weight, 0.3)
                self.net[2].up.bias.mul_(0.5)
            self.key.bias.data = 0.5 * self.key.bias.data + 0.5 * self.adapter.bias.data
            self.head.weight.data.clamp_(-0.3, 0.3)
            return super().forward(self.key(inputs) + self.adapter(inputs))

        def validation_step(self, batch):
            self(batch[0])

    check(Updating)
    expected = Updating()
    for _ in range(2):
        expected(dataset().tensors[0])
    for sharding in SHARDINGS:
        trainer(STRATEGIES[strategy](sharding_strategy=sharding)).validate(model := Updating(), loader(16 * RANKS))
        assert_same_weights(model, expected, 1e-6)


@scenario("fsdp")
def updates_that_sharding_cannot_keep_stop_all(strategy):
    class Updating(Stack):
        def training_step(self, batch):
            with torch.no_grad():
                update(self, batch)
            return self.loss(batch)

    def assign(model, batch):
        model.net[0].up.bias.data = model.net[0].up.bias.data * 2

    for update, error, message in (  # noqa: B007
        (lambda model, batch: model.adapter.bias.add_(batch[0][0]), RankMismatchError, r"adapter\.bias.*own batch"),
        (assign, MisconfigurationException, r"net\.0\.up\.bias\.data"),
        (lambda model, _: model.net[0].up.bias.add_(model.adapter.bias), MisconfigurationException, "only inside"),
        (
            lambda model, _: model.optimizers().param_groups[0]["params"][-1].mul_(2),
            MisconfigurationException,
            "head.bias",
        ),
    ):
        with pytest.raises(error, match=message):
            fitted(strategy, Updating(), loader())


@scenario("fsdp")
def a_layer_drawn_again_never_has_copies_for_shards(strategy):
    class Redrawing(Regression):
        def on_train_epoch_start(self):
            weight = self.net[0].weight
            torch.manual_seed(1)
            if whole:
                weight.data.copy_(distribute_tensor(torch.rand(weight.shape), weight.device_mesh, weight.placements))
            else:
                weight.data.uniform_()

    whole = False
    with pytest.raises(RankMismatchError, match=r"net\.0\.weight.*re-initialising"):
        fitted(strategy, Redrawing(), loader())
    whole = True
    assert len(fitted(strategy, Redrawing(), loader()).net[0].weight.full_tensor().unique(dim=0)) == 8

    tiled = Regression()  # Copies that a model starts with are intended.
    tiled.net[0].weight.data.copy_(torch.rand(-(-8 // RANKS), 4).repeat(RANKS, 1)[:8])
    assert fitted(strategy, tiled, loader(), max_steps=1).global_step == 1
