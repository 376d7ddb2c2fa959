"""What the Tuner's tests run. As a script, it runs the checks that need ranks or a simulated card."""

import copy
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import accel
from accel.errors import MisconfigurationException
from accel.tuner import Tuner
from tests import toys


class Tunable(toys.Validated):
    def __init__(self, middle=nn.Identity, batch_size=8):
        super().__init__(middle=middle)
        self.lr, self.batch_size = 0.01, batch_size

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr, momentum=0.9)

    def train_dataloader(self):
        return toys.loader(100, self.batch_size, shuffle=True)

    val_dataloader = test_dataloader = predict_dataloader = lambda self: toys.loader(100, self.batch_size)


def curve(batch_size, **arguments):
    model, tuner = Tunable(batch_size=batch_size), Tuner(trainer := toys.trainer(global_batch_size=24, **arguments))
    found = tuner.lr_find(model, min_lr=1e-3, num_training=14, update_attr=False)
    trainer.fit(model)
    return found.results["loss"], copy.deepcopy(toys.weights(model))


def on_ranks():
    expected = curve(24)
    for strategy in ("ddp", "fsdp"):
        torch.testing.assert_close(curve(8, devices=2, strategy=strategy), expected, rtol=1e-5, atol=1e-6)
    with pytest.raises(MisconfigurationException, match="devices=1"):
        Tuner(toys.trainer(devices=2)).scale_batch_size(Tunable())


class Wide(accel.Module):
    def __init__(self, batch_size=2):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.batch_size = nn.Sequential(nn.Linear(1, 8192), nn.Tanh(), nn.Linear(8192, 1)), batch_size

    def training_step(self, batch):
        return self.net(batch[0]).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

    def train_dataloader(self):
        return DataLoader(TensorDataset(torch.linspace(0, 1, 512)[:, None]), self.batch_size)


def on_a_card():
    accel.simulate("mps")
    card = getattr(torch, toys.trainer(accelerator="mps").strategy.root_device.type)
    card.set_per_process_memory_fraction(6 * 2**20 / card.recommended_max_memory())

    def scaled(mode, **arguments):
        model = Wide()
        size = Tuner(toys.trainer(accelerator="mps", **arguments)).scale_batch_size(model, mode=mode, margin=0)
        assert model.batch_size == size and card.current_allocated_memory() == 0
        toys.assert_same_weights(model, Wide())
        return size

    edge = scaled("binsearch")
    assert 48 < edge < 64, edge
    assert scaled("power") == 32 and scaled("power", global_batch_size=96) == 48
    toys.trainer(accelerator="mps", max_steps=3).fit(Wide(edge))
    with pytest.raises(torch.OutOfMemoryError):
        toys.trainer(accelerator="mps", max_steps=3).fit(Wide(edge + 1))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    globals()[sys.argv[1]]()
