"""Scenarios: each form of sharding and tensor parallelism gives one process's numbers, on four ranks."""

import json
import sys
import traceback
import warnings
from functools import partial
from itertools import pairwise
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.data import DataLoader

import accel
from accel.callbacks import ModelCheckpoint
from accel.strategies import ModelParallelStrategy
from accel.utilities import MisconfigurationException, RankMismatchError
from tests import toys
from tests.strategies.forms import FORMS, Model, batches, clip, split, strategy, trainer
from tests.toys import assert_same_weights, loader, plain_fit

SCENARIOS = {}
ADAMW = partial(torch.optim.AdamW, lr=0.01, weight_decay=0.5, eps=1e-4)
same = partial(assert_same_weights, tolerance=1e-5)


def scenario(*forms):
    def add(function):
        SCENARIOS.update({f"{function.__name__}[{form}]": partial(function, form) for form in forms})
        return function

    return add


@scenario(*list(FORMS)[1:])
def weights_metrics_and_predictions(form):
    class Scored(Model):
        def validation_step(self, batch):
            self.log("val_loss", self.loss(batch))
            self.count(torch.ones(len(batch[0])))
            self.log("count", self.count)

    expected = plain_fit(Model(), loader(53, 24), clip=clip(0.3))
    (model := Scored(form)).count = torchmetrics.SumMetric()
    run = trainer(form, accumulate_grad_batches=2, gradient_clip_val=0.3)
    run.fit(model, batches(form, 53), batches(form, 17))
    same(model, expected)
    inputs = toys.dataset(17).tensors
    assert (run.callback_metrics["samples"], run.callback_metrics["count"]) == (53, 17)
    assert_close(run.callback_metrics["val_loss"], expected.loss(inputs).detach())
    assert_close(torch.cat(run.predict(model, batches(form, 17))), expected(inputs[0]).detach())


@scenario("full")
def resume_from_another_form(_):
    """Each form goes on from the middle of an accumulation window of the one before it."""
    forms = ["ddp", "hybrid", "own_2x2", "offload", "tensor_2x2", "own", "tensor", "ddp"]
    expected = plain_fit(Model(optimizer=ADAMW), loader(77, 24))

    def fit(form, **arguments):
        # The batches have one size, so a window is 2 rounds of 4 replicas, 4 of 2, or 8 of 1.
        path, rounds = arguments.pop("path", None), 8 // FORMS[form][2]
        run = trainer(form, accumulate_grad_batches=rounds, num_sanity_val_steps=0, **arguments)
        run.fit(model := Model(form, ADAMW), loader(77, 3), loader(4, 1), ckpt_path=path)
        same(model, expected)
        assert run.callback_metrics["samples"] == 77

    for first, second in pairwise(forms):
        saver = ModelCheckpoint(f"from {first}", "{step}", save_top_k=-1, save_on_train_epoch_end=False)
        fit(first, callbacks=[saver], val_check_interval=12 // FORMS[first][2])
        fit(second, path=f"from {first}/step=1.ckpt")


@scenario("full", "own_2x2")
def resume_inside_a_window_is_exact(form):
    class Dropping(Model):
        def forward(self, inputs):
            return super().forward(F.dropout(inputs, 0.3, self.training))

    def fit(path=None, **arguments):
        run = trainer(form, accumulate_grad_batches=2, val_check_interval=3, num_sanity_val_steps=0, **arguments)
        run.fit(model := Dropping(form, ADAMW), batches(form, 59, shuffle=True), loader(4, 1), ckpt_path=path)
        return model

    expected = fit(callbacks=[ModelCheckpoint(f"exact {form}", "{step}", save_top_k=-1, save_on_train_epoch_end=False)])
    assert_same_weights(fit(f"exact {form}/step=1.ckpt"), expected)


class Gentle(Model):
    """Its gradients do not overflow float16 at the loss scaler's first scale."""

    def loss(self, batch):
        return super().loss(batch) / 10


@scenario("full", "hybrid", "tensor_2x2")
def gathers_have_16_bits_and_gradients_stay_sharded(form):
    seen, wholes = set(), []

    class Watching(Gentle):
        def on_after_backward(self):
            assert all(whole.grad is None for whole in wholes)
            gradient = self.net.blocks[0].up.weight.grad
            seen.add((gradient.dtype, gradient.to_local().numel() < gradient.numel()))

    def look(layer, args):
        wholes.append(layer.weight)
        seen.add(layer.weight.dtype)

    expected = plain_fit(Gentle(), loader(45, 24))
    for precision, dtype in (("bf16-mixed", torch.bfloat16), ("16-mixed", torch.float16)):
        seen.clear()
        (model := Watching(form)).net.blocks[0].up.register_forward_pre_hook(look)
        trainer(form, precision=precision, accumulate_grad_batches=2).fit(model, batches(form))
        assert seen == {dtype, (torch.float32, True)}
        assert_same_weights(model, expected, 1e-3)


@scenario("full", "offload", "tensor_2x2")
def each_run_has_its_own_precision(form):
    model, alone, inputs, seen = Gentle(form), Gentle(), toys.dataset(4).tensors[0], set()
    model.net.blocks[0].up.register_forward_pre_hook(lambda layer, _: seen.add(layer.weight.dtype))
    for precision, dtype in (("32-true", torch.float32), ("bf16-mixed", torch.bfloat16), ("32-true", torch.float32)):
        alone.load_state_dict(toys.weights(model))
        seen.clear()
        trainer(form, precision=precision).fit(model, batches(form, 12))
        assert seen == {dtype}
        assert_same_weights(model, plain_fit(alone, loader(12, 12)), 1e-5 if dtype == torch.float32 else 1e-3)
        alone.load_state_dict(toys.weights(model))
        with torch.no_grad():
            assert_close(model(inputs), alone(inputs))


@scenario("full")
def a_torch_with_other_insides_works_or_is_refused(form):
    with mock.patch("accel.internals.gather_targets", return_value=None):
        trainer(form).fit(model := Model(), batches(form, 12))
    same(model, plain_fit(Model(), loader(12, 12)))
    unknown = mock.patch("accel.internals._parameter_groups", side_effect=AttributeError("moved"))
    with unknown, pytest.raises(MisconfigurationException, match=r"fully_shard.*moved.*strategy='ddp'"):
        trainer(form).fit(Model(), batches(form, 12))


@scenario("full")
def norm_layers_take_16_bit_gathers(form):
    def make():
        model = toys.Regression(middle=partial(nn.BatchNorm1d, 8))
        model.net.insert(0, nn.LayerNorm(4))
        return model

    trainer(form, precision="bf16-mixed", sync_batchnorm=True).fit(model := make(), batches(form, 48))
    assert_same_weights(model, plain_fit(make(), loader(48, 12)), 2e-2)


@scenario("full")
def layers_that_compute_in_float32_take_16_bit_gathers(form):
    class Wide(toys.Regression):
        def __init__(self):
            super().__init__()
            self.old = nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 4)))
            self.new = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
            self.bag, self.pair, self.head = nn.EmbeddingBag(3, 4, mode="sum"), nn.Bilinear(4, 4, 4), nn.Linear(4, 4)

        def forward(self, inputs):
            hidden = self.pair(inputs, self.bag((inputs > 0).long(), per_sample_weights=inputs))
            hidden = self.new(self.old(hidden))
            with torch.autocast("cpu", enabled=False):
                hidden = self.head(hidden.float())
            assert hidden.dtype == torch.float32
            return self.net(hidden)

    trainer(form, precision="bf16-mixed").fit(model := Wide(), batches(form, 12))
    assert_same_weights(model, plain_fit(Wide(), loader(12, 12)), 1e-2)
    with pytest.raises(MisconfigurationException, match="another '-true' precision"):
        trainer(form, precision="64-true").fit(model, batches(form, 12))


@scenario("tensor_2x2")
def an_overflow_in_one_shard_skips_the_step_on_all_ranks(form):
    class Overflowing(Gentle):
        def on_after_backward(self):
            if self.global_rank == 3:
                self.net.blocks[0].up.weight.grad.to_local()[0, 0] = torch.inf

    trainer(form, precision="16-mixed").fit(model := Overflowing(form), batches(form, 12))
    assert_same_weights(model, Model())


@scenario("full", "grad_op", "hybrid", "grouped", "own_2x2")
def steps_that_return_none(form):
    """Before the forward pass or after it, on the first replica, the last or all, inside a window or at its end."""
    replicas = FORMS[form][2]
    skipped = {0: [0], 1: [replicas - 1], 3: range(replicas), 4: range(1, replicas), 6: range(replicas)}
    skipped[7] = skipped[6]

    class Skipping(Model):
        def training_step(self, batch, batch_idx):
            skips = self.global_rank * replicas // 4 in skipped.get(batch_idx, ())
            loss = None if skips and batch_idx % 2 == 0 else self.loss(batch)
            return None if skips else loss

    data, windows = list(batches(form, 108)), {}
    for index, batch in enumerate(data):
        if index % replicas not in skipped.get(index // replicas, ()):
            windows.setdefault(index // replicas // 2, []).append(batch)
    expected = plain_fit(Model(), [list(map(torch.cat, zip(*each, strict=True))) for each in windows.values()])
    recomputing = strategy(form, activation_checkpointing_policy={"Block"})
    trainer(form, strategy=recomputing, accumulate_grad_batches=2).fit(model := Skipping(form), batches(form, 108))
    same(model, expected)


class Adversaries(Model):
    """Each of the ways in which programs clear, freeze and clip, with two backward passes before one of the steps."""

    def __init__(self, form="ddp"):
        super().__init__(form)
        self.judge, self.verdict = nn.Sequential(nn.Linear(2, 6), nn.Tanh()), nn.Linear(6, 1)
        self.automatic_optimization = False

    def training_step(self, batch):
        making, judging = self.optimizers()
        made = self(batch[0])
        self.verdict.zero_grad()
        self.judge.zero_grad(set_to_none=False)
        self.manual_backward(F.softplus(self.verdict(self.judge(made.detach()))).mean())
        self.manual_backward(F.softplus(-self.verdict(self.judge(batch[1]))).mean())
        self.clip_gradients(judging, 0.1)
        judging.step()
        with self.toggled_optimizer(making):
            self.net.zero_grad()
            self.manual_backward(F.softplus(-self.verdict(self.judge(made))).mean())
            making.step()
        self.verdict.requires_grad_(False)
        making.step(lambda: self.manual_backward(self.verdict(self.judge(self(batch[0]))).square().mean()))
        self.verdict.requires_grad_(True)

    def configure_optimizers(self):
        return toys.sgd(self.net.parameters()), toys.sgd([*self.judge.parameters(), *self.verdict.parameters()])


@scenario("full", "grad_op", "hybrid", "own", "tensor_2x2")
def manual_optimization(form):
    trainer(form).fit(model := Adversaries(form), batches(form, 41))
    same(model, toys.fitted(Adversaries(), loader(41, 12)))


@scenario("full")
def a_module_that_shards_all_of_itself(form):
    class Sharding(Model):
        def configure_model(self):
            fully_shard(self.net.blocks[1])
            fully_shard(self)

        def training_step(self, batch):
            return (self.loss(batch) + F.mse_loss(self.net(batch[0]), batch[1])) / 2

    model = Sharding()
    torch.manual_seed(dist.get_rank())
    model.net.blocks[1].up.weight.data.add_(dist.get_rank())  # All start from the weights of rank 0.
    trainer(form).fit(model, batches(form))
    same(model, plain_fit(Model(), loader(45, 12)))


@scenario("full")
def gradients_of_the_inputs_inside_a_step(form):
    class Attacked(Model):
        def loss(self, batch):
            inputs = batch[0].clone().requires_grad_()
            (slope,) = torch.autograd.grad(self(inputs).sum(), inputs)
            return super().loss((batch[0] + 0.1 * slope, batch[1]))

    trainer(form).fit(model := Attacked(), batches(form))
    same(model, plain_fit(Attacked(), loader(45, 12)))


@scenario("hybrid", "offload", "own", "tensor_2x2", "own_2x2")
def a_loop_of_ones_own(form):
    kind, _, _, prepare = FORMS[form]

    def train(load):
        options = {"parallelize_fn": prepare} if kind is ModelParallelStrategy else {}
        engine = accel.Engine(accelerator="cpu", devices=4, strategy=strategy(form, **options))
        engine.launch()
        network = Model().net
        if prepare and not options:
            prepare(network, engine.strategy.device_mesh)
        network, optimizer = engine.setup(network, ADAMW(network.parameters()))
        state = {"network": network, "optimizer": optimizer, "data": engine.setup_dataloaders(batches(form, 41))}
        if load:
            engine.load(f"loop {form}.ckpt", state)
        for index, (inputs, targets) in enumerate(state["data"], 3 if load else 0):
            with engine.no_backward_sync(network, index % 2 == 0):
                engine.backward(F.mse_loss(network(inputs), targets) / 2)
            if index == 2:
                engine.save(f"loop {form}.ckpt", state)
            if index % 2:
                engine.clip_gradients(network, optimizer, max_norm=0.05, norm_type="inf")
                optimizer.step()
                optimizer.zero_grad()
        return network

    optimizer = ADAMW((expected := Model()).parameters())
    for index, batch in enumerate(loader(41, 12)):
        (expected.loss(batch) / 2).backward()
        if index % 2:
            clip(0.05, "inf")(expected.parameters())
            optimizer.step()
            optimizer.zero_grad()
    same(train(load=False), expected.net)
    same(train(load=True), expected.net)


@scenario("full", "hybrid", "offload", "own", "tensor_2x2", "own_2x2")
def a_model_without_memory_is_filled_after_sharding(form):
    with (run := trainer(form)).init_module(empty_init=True):
        model = Model(form)
    with toys.trainer().init_module(empty_init=True):
        alone = Model()
    assert model.net.head.weight.is_meta
    run.fit(model, batches(form, 24))
    same(model, toys.fitted(alone, loader(24, 12)))
    run.save_checkpoint(f"filled {form}.ckpt")
    with torch.device("meta"):
        loaded = Model(form)
    trainer(form).validate(loaded, batches(form, 12), ckpt_path=f"filled {form}.ckpt", verbose=False)
    assert_same_weights(loaded, model)


@scenario("tensor_2x2")
def sequence_and_loss_parallelism(form):
    class Language(toys.Regression):
        def __init__(self):
            super().__init__(ADAMW)
            self.net = nn.Sequential(nn.Embedding(11, 6), nn.LayerNorm(6), nn.Linear(6, 10))

        def configure_model(self):
            plan = {
                "0": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
                "1": SequenceParallel(),
                "2": ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
            }
            if self.device_mesh is not None:
                parallelize_module(self.net, self.device_mesh["tensor_parallel"], plan)

        def training_step(self, batch):
            tokens = (batch[0].abs() * 7).long() % 10
            logits = self(tokens)
            self.log("mean", logits.mean(), on_step=False, on_epoch=True)  # Each rank has a part of this number.
            with loss_parallel():
                return F.cross_entropy(logits.flatten(0, 1), tokens.flip(1).flatten())

        def backward(self, loss):
            with loss_parallel():
                loss.backward()

    expected = toys.fitted(Language(), loader(29, 12), gradient_clip_val=0.1)
    (run := trainer(form, gradient_clip_val=0.1)).fit(model := Language(), batches(form, 29))
    same(model, expected)
    assert_close(run.callback_metrics["mean"], expected.trainer.callback_metrics["mean"])
    run.save_checkpoint("language.ckpt")
    trainer(form, max_epochs=2).fit(model := Language(), batches(form, 29), ckpt_path="language.ckpt")
    same(model, toys.fitted(Language(), loader(29, 12), ckpt_path="language.ckpt", max_epochs=2))


@scenario("tensor_2x2")
def a_replicas_ranks_draw_alike_however_they_were_seeded(form):
    class Drawing(Model):
        def on_train_epoch_end(self):
            draws.append(torch.rand(()).item())

        def training_step(self, batch):
            draws.append(torch.rand(()).item())
            assert len(self.all_gather(torch.zeros(1))) == 2 and len(self.all_cat(batch[0])) == 12
            return self.loss((F.dropout(batch[0]), batch[1]))

    for seed in (0, dist.get_rank()):
        model, draws = Drawing(form), []
        torch.manual_seed(seed)
        trainer(form, max_epochs=2).fit(model, batches(form, 12, shuffle=True))
        dist.all_gather_object(ranks := [None] * 4, draws)
        assert ranks[0] == ranks[1] and ranks[2] == ranks[3] and ranks[0][0] != ranks[2][0]


@scenario("tensor_2x2")
def a_stream_is_split_by_the_replica(form):
    rows = list(toys.dataset(15))
    own = DataLoader(toys.Rows(rows[:12] if dist.get_rank() >= 2 else rows[12:]), 6)
    trainer(form).fit(model := Model(form), own)
    same(model, plain_fit(Model(), DataLoader([*rows[12:], *rows[:12]], batch_sampler=[range(9), range(9, 15)])))
    with pytest.raises(RankMismatchError, match=r"different inputs.*data_parallel"):
        trainer(form).fit(Model(form), DataLoader(toys.Rows(rows[dist.get_rank() :: 4]), 2))


@scenario("hybrid", "tensor_2x2")
def copies_of_a_shard_that_drift_apart_stop_all(form):
    class Drifting(Model):
        def on_train_batch_end(self, *_):
            self.net.unused.weight.data.add_(self.global_rank == 3)

    with pytest.raises(RankMismatchError, match=r"net\.unused\.weight differs between rank \d and rank 3"):
        trainer(form).fit(Drifting(form), batches(form, 12))


@scenario("full")
def what_cannot_work_is_explained(form):
    class Penalised(Model):
        def training_step(self, batch):
            inputs = batch[0].requires_grad_()
            return torch.autograd.grad(self(inputs).sum(), inputs, create_graph=True)[0].square().mean()

    class Averaging(Model):
        def training_step(self, batch):
            self.net.unused.weight.data.mul_(0.9)
            return self.loss(batch)

    class Ignoring(Model):
        def configure_model(self):
            fully_shard(self.net, ignored_params={self.net.head.bias})

    def holding(layer, form=form):
        (model := Model(form)).net.extra = layer
        return model

    def channels_last():
        return nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)

    (over_all_ranks := Model()).prepare = lambda network, mesh: fully_shard(split(network, mesh).head)
    for model, run, message in (
        (Penalised(), trainer(form), r"gradient penalty.*net\.blocks\.1"),
        (holding(channels_last()), trainer(form), r"net\.extra\.weight.*channels_last"),
        (holding(channels_last(), "own"), trainer(form), "channels_last"),
        (holding(nn.ParameterList([torch.ones(())])), trainer(form), r"net\.extra\.0.*shape \[1\]"),
        (holding(nn.Embedding(4, 4, sparse=True)), trainer(form), "sparse=False"),
        (Averaging(), trainer(form, precision="bf16-mixed"), r"net\.unused\.weight.*mixed_precision=False"),
        (Ignoring(), trainer(form), r"net\.head\.bias.*ignored_params"),
        (Model(), trainer("tensor"), "parallelize_module"),
        (over_all_ranks, trainer("tensor_2x2"), "over 4 ranks.*2 replicas"),
    ):
        with pytest.raises(MisconfigurationException, match=message):
            run.fit(model, batches(form, 12))
    wide = trainer(form, strategy=strategy(form, mixed_precision=False), precision="bf16-mixed")
    wide.fit(model := Averaging(), batches(form, 12))
    assert_close(model.net.unused.weight.full_tensor(), 0.9 * Model().net.unused.weight)


@scenario("full", "tensor_2x2")
def a_write_that_16_bits_round_away_stops_all(form):
    def fit(touch):
        def before(layer, args):
            if dist.get_rank() >= 2:
                with torch.no_grad():
                    touch(layer.weight)

        (model := Model(form)).net.blocks[0].up.register_forward_pre_hook(before)
        trainer(form, precision="bf16-mixed").fit(model, batches(form, 12))
        return model

    def assign(weight):
        weight.data = weight.data * 0.99999

    writes = [lambda weight: weight.mul_(0.99999), lambda weight: weight.data.mul_(0.99999)]
    for write in writes + [assign, lambda weight: weight[0].data.mul_(0.99999)] * (form == "full"):
        with pytest.raises(MisconfigurationException, match=r"wrote to net\.blocks\.0\.up\.weight"):
            fit(write)
    assert_same_weights(fit(lambda weight: weight.data.abs().mul_(2)), fit(lambda weight: None))
    if form == "full":  # cuDNN moves an RNN's weights to memory of its own in this way.
        assert_same_weights(fit(lambda weight: weight.set_(weight.clone())), fit(lambda weight: None))
    assert "data" not in vars(torch.Tensor)


@scenario("full", "own", "tensor_2x2")
def an_optimizer_from_before_the_sharding_trains(form):
    def started():
        """Its optimizer has state."""
        model = Model(form)
        optimizer = toys.sgd(model.parameters())
        model.make_optimizer = lambda parameters: optimizer
        return plain_fit(model, loader(4))

    trainer(form).fit(model := started(), batches(form))
    same(model, plain_fit(started(), loader(45, 12)))


@scenario("tensor_2x2", "own_2x2")
def a_callbacks_tensors_come_back_sharded_as_they_were(form):
    class Square(Model):
        def __init__(self):
            super().__init__(form)
            # Two weights of one shape, which are split along different dimensions.
            self.net.blocks[0].up, self.net.blocks[0].down = nn.Linear(8, 8), nn.Linear(8, 8)

        def training_step(self, batch):
            return None

    class Copying(accel.Callback):
        def on_train_end(self, trainer, module):
            self.state = {"plain": torch.ones(8, 8), "copies": [each.detach().clone() for each in module.parameters()]}

        def state_dict(self):
            return getattr(self, "state", {})

        def load_state_dict(self, state):
            self.state = state

    run = trainer(form, callbacks=[saved := Copying()], enable_checkpointing=False)
    run.fit(Square(), batches(form, 12))
    run.save_checkpoint(path := f"copies {form}.ckpt")
    run = trainer(form, callbacks=[loaded := Copying()], enable_checkpointing=False)
    run.validate(Square(), [], ckpt_path=path)
    assert type(loaded.state["plain"]) is torch.Tensor
    for old, new in zip(saved.state["copies"], loaded.state["copies"], strict=True):
        assert new.placements == old.placements
        assert torch.equal(new.to_local(), old.to_local())


def main():
    trainer("ddp").fit(Model(), loader())  # Starts the other ranks.
    warnings.simplefilter("ignore")
    results = {}
    for name, function in SCENARIOS.items():
        if sys.argv[1:] and not name.startswith(tuple(sys.argv[1:])):
            continue
        try:
            function()
            results[name] = "passed"
        except (Exception, pytest.fail.Exception):
            results[name] = traceback.format_exc()
        Path(f"rank{dist.get_rank()}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
