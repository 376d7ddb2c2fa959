"""The short way to step a stock optimizer gives torch's own result, and steps aside for whoever watches."""

from contextlib import nullcontext
from functools import partial, wraps

import pytest
import torch
from torch import optim
from torch.overrides import TorchFunctionMode

from tests import toys

NAMES = ["Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"]
SGD_OPTIONS = [{}, {"momentum": 0.9, "nesterov": True}, {"weight_decay": 0.1}, {"maximize": True}, {"foreach": True}]
OPTIMIZERS = [getattr(optim, name) for name in NAMES] + [partial(optim.SGD, **options) for options in SGD_OPTIONS]


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_the_weights_and_the_options_are_torchs(kind):
    def model():
        built = toys.Regression(partial(kind, lr=0.01))
        built.net[0].bias.requires_grad_(False)
        return built

    fitted = toys.fitted(model(), toys.loader(), fused_optimizers=False)
    toys.assert_same_weights(fitted, toys.plain_fit(model(), toys.loader()))
    groups = fitted.trainer.optimizers[0].state_dict()["param_groups"]
    assert groups == model().configure_optimizers().state_dict()["param_groups"] and torch.is_grad_enabled()


@pytest.mark.parametrize("kind", [optim.Adagrad, optim.SparseAdam, partial(optim.SGD, momentum=0.9)])
def test_sparse_gradients_give_torchs_weights(kind):
    def model():
        built = toys.Regression(partial(kind, lr=0.01))
        built.net = torch.nn.Embedding(9, 1, sparse=True)
        return built

    batches = [(torch.tensor(rows), torch.ones(3, 1)) for rows in ([0, 1, 1], [2, 1, 8], [8, 8, 3])]
    toys.assert_same_weights(toys.fitted(model(), batches), toys.plain_fit(model(), batches))


@pytest.mark.parametrize("way", ["hook", "instance", "class"])
def test_hooks_and_patches_see_every_step(way, monkeypatch):
    calls, stock = [], optim.SGD.step

    def patched(self):
        calls.append(1)
        return stock(self)

    class Watching(toys.Regression):
        def on_train_batch_start(self, batch, batch_idx):
            (optimizer,) = self.trainer.optimizers
            if batch_idx == 2 and way == "hook":
                optimizer.register_step_post_hook(lambda *_: calls.append(1))
            elif batch_idx == 2 and way == "instance":
                optimizer.step = partial(patched, optimizer)
            elif batch_idx == 2:
                monkeypatch.setattr(optim.SGD, "step", patched)

    toys.fitted(Watching(optim.SGD), toys.loader())
    assert len(calls) == 3


@pytest.mark.parametrize("way", ["method", "function", "instance", "mode"])
def test_patches_and_modes_see_every_backward_pass(way, monkeypatch):
    calls = []

    def counted(stock):
        return wraps(stock)(lambda *args, **kwargs: calls.append(1) or stock(*args, **kwargs))

    class Watching(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return (counted(func) if func is torch.Tensor.backward else func)(*args, **kwargs or {})

    class Patching(toys.Regression):
        def on_before_backward(self, loss):
            if way == "instance":
                loss.backward = counted(loss.backward)

    if owner := {"method": torch.Tensor, "function": torch.autograd}.get(way):
        monkeypatch.setattr(owner, "backward", counted(owner.backward))
    with Watching() if way == "mode" else nullcontext():
        toys.fitted(Patching(optim.SGD), toys.loader())
    assert len(calls) == len(toys.loader())


@pytest.mark.parametrize("spoil", [torch.Tensor.detach, lambda loss: loss.expand(2), lambda loss: loss * 1j])
def test_a_loss_that_torch_refuses_gets_its_error(spoil):
    class Spoiled(toys.Regression):
        def training_step(self, batch):
            return spoil(self.net(batch[0]).sum())

    with pytest.raises(RuntimeError, match=r"does not require grad|grad can be implicitly created only"):
        toys.fitted(Spoiled(optim.SGD), toys.loader())
