"""Modules that take no memory until they are placed, and checkpoints without the frozen weights."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import accel
from accel.callbacks import ModelCheckpoint
from accel.errors import CheckpointError, MisconfigurationException
from tests.weights.models import DATA, Built, Net, assert_same, seeded, trainer


def empty(build):
    with trainer().init_module(empty_init=True):
        return build()


def placed(module):
    return accel.Engine(accelerator="cpu").setup(module)


def test_parameters_are_empty_and_then_get_what_the_constructor_wrote():
    net = empty(Net)
    assert all(parameter.is_meta for parameter in net.parameters())
    assert not net.offset.is_meta
    twin, optimizer = copy.deepcopy(net), torch.optim.SGD(net.parameters())
    placed(net)
    assert net.head.weight is net.embedding.weight
    assert all(type(each) is nn.Parameter and each.is_cpu for each in optimizer.param_groups[0]["params"])
    assert torch.equal(net.gain, torch.linspace(1, 2, 6))
    assert torch.all(net.blocks[0][2].bias == 0.25)
    assert 0.4 < net.embedding.weight.abs().max() <= 0.6
    assert not torch.equal(net.blocks[0][0].weight, net.blocks[1][0].weight)
    assert_same(placed(twin), net)


def test_a_hook_on_an_empty_parameter_is_called_once_it_is_placed():
    layer = empty(lambda: nn.Linear(2, 1))
    layer.weight.register_hook(lambda gradient: gradient * 3)
    placed(layer)(torch.ones(2)).backward()
    assert layer.weight.grad.tolist() == [[3, 3]]


def test_the_seed_decides_the_values():
    first, again, other = (placed(seeded(lambda: empty(Net), seed)) for seed in (0, 0, 1))
    assert_same(first, again)
    assert not torch.equal(first.embedding.weight, other.embedding.weight)


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.LSTM(8, 64),
        lambda: nn.TransformerEncoderLayer(32, 2, 64),
        lambda: nn.Sequential(nn.Conv2d(8, 32, 3), nn.BatchNorm2d(32), nn.Embedding(64, 8, padding_idx=0)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(32, 32)),
    ],
)
def test_torchs_layers_get_their_usual_distributions(build):
    expected = seeded(build).state_dict()
    for name, tensor in placed(empty(build)).state_dict().items():
        for statistic in (lambda x: x.abs().mean().item(), lambda x: (x == 0).float().mean().item()):
            assert statistic(tensor.float()) == pytest.approx(statistic(expected[name].float()), rel=0.4), name


WRITES = {
    "data": lambda weight: weight.data.fill_(0.5),
    "assigned": lambda weight: setattr(weight, "data", torch.full_like(weight, 0.5)),
    "init": lambda weight: nn.init.constant_(weight, 0.5),
    "skipped on meta": lambda weight: nn.init.trunc_normal_(weight, 0.5, 1e-9),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_counts_in_a_later_block_and_stops_the_run_outside_one(write):
    layer = empty(lambda: nn.Linear(2, 2))
    empty(lambda: write(layer.weight))
    torch.testing.assert_close(placed(layer).weight, torch.full((2, 2), 0.5))
    layer = empty(lambda: nn.Linear(2, 2))
    write(layer.weight)
    with pytest.raises(MisconfigurationException, match=r"weight .* outside `init_module`"):
        placed(layer)


@pytest.mark.parametrize("make", [torch.zeros, torch.Tensor], ids=["recorded", "unrecorded"])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[None], lambda x: x[1:3]], ids=["whole", "view", "part"])
def test_a_write_to_the_tensor_that_a_parameter_was_made_from_counts(make, view):
    def build():
        layer = nn.ParameterList([view(table := make(4, 4))])
        table.zero_()[:, ::2] = 1
        return layer

    assert_same(placed(empty(build)), build())


def test_values_are_those_of_the_moment_at_which_they_were_made():
    def build():
        layer = nn.ParameterList([torch.tensor(array := np.ones(3, "float32")), shared := torch.zeros(2)])
        array *= 2
        nn.init.ones_(layer[1])
        torch.set_default_dtype(torch.float64)
        layer.extend([shared * 2, torch.linspace(0, 1, 4) / 3])
        torch.set_default_dtype(torch.float32)
        return layer

    assert_same(placed(empty(build)), build())
    with pytest.raises(MisconfigurationException, match="into a real tensor"):
        empty(lambda: torch.zeros(2).add_(nn.Linear(2, 2).bias.data))


def test_a_table_that_a_constructor_sets_on_the_meta_device_is_not_drawn_anew():
    class Given(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding.from_pretrained(torch.eye(3))

    class Replaced(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(3, 3)
            self.table.weight = nn.Parameter(torch.eye(3))

    for kind in (Given, Replaced):
        with torch.device("meta"):
            layer = kind()
        with pytest.raises(MisconfigurationException, match=r"table\.weight .* sets weights as it is built"):
            placed(layer)
        assert_same(placed(empty(kind)), kind())


def test_converting_is_no_write():
    layer = empty(lambda: nn.Conv2d(2, 2, 3)).double().to(memory_format=torch.channels_last)
    assert placed(layer).weight.dtype == torch.float64


def test_the_meta_device_gives_the_layers_own_values_or_stops():
    with torch.device("meta"):
        plain, custom = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), Net()
    assert_same(placed(plain)[1], nn.BatchNorm1d(4))
    assert 0 < plain[0].weight.abs().max() <= 0.5
    with pytest.raises(MisconfigurationException, match="cannot tell what it should hold"):
        placed(custom)


def test_a_state_dict_or_a_checkpoint_fills_it():
    real, net = Net(), empty(Net)
    net.load_state_dict(real.state_dict())
    assert_same(net, real)
    first, second, run = Built(lambda _: Net()), Built(lambda _: empty(Net)), trainer()
    run.fit(first, DATA)
    run.save_checkpoint("a.ckpt")
    trainer().validate(second, DATA, ckpt_path="a.ckpt", verbose=False)
    assert_same(second, first)


def partly_frozen(seed=0, frozen=True):
    def build(module):
        net = seeded(lambda: empty(Net), seed)
        net.blocks.requires_grad_(not frozen)
        return net

    return Built(build)


def fit(module, steps, folder, ckpt_path=None):
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1, trainable_only=True)
    trainer(max_steps=steps, callbacks=[saver]).fit(module, DATA, ckpt_path=ckpt_path)
    return module


def test_a_checkpoint_of_the_trainable_weights_resumes_exactly():
    whole = fit(partly_frozen(), 4, "a")
    assert not [name for name in torch.load("a/step=2.ckpt")["state_dict"] if "blocks" in name]
    fit(partly_frozen(), 3, "b", "a/step=2.ckpt")
    assert_same(fit(partly_frozen(), 4, "c", "b/step=3.ckpt"), whole)
    with pytest.raises(CheckpointError, match=r"frozen ones .* net\.blocks\.0\.0\.weight"):
        fit(partly_frozen(seed=1), 4, "d", "a/step=2.ckpt")


def test_frozen_weights_that_the_program_cannot_build_again_are_kept():
    run = trainer(max_steps=1)
    run.fit(partly_frozen(seed=1), DATA)
    run.save_checkpoint("whole.ckpt")
    whole = fit(partly_frozen(), 3, "a", "whole.ckpt")
    assert_same(fit(partly_frozen(), 3, "b", "a/step=2.ckpt"), whole)


def test_a_frozen_moving_average_is_kept():
    module = partly_frozen()
    module.on_train_batch_end = lambda *_: module.net.blocks[0][0].weight.data.mul_(0.9)
    fit(module, 2, "a")
    module.trainer.save_checkpoint("b.ckpt", trainable_only=True)
    assert [name for name in torch.load("b.ckpt")["state_dict"] if "blocks" in name] == ["net.blocks.0.0.weight"]
