"""The short way to step a stock optimizer gives torch's own result, and steps aside for whoever watches."""

from functools import partial

import pytest
import torch
from torch import optim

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
