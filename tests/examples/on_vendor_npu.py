"""A program for a process that has the vendor's plug-in."""

import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import accel
from accel.accelerators import TorchAccelerator
from accel.testing import check_accelerator

TOKENS = torch.arange(12).view(4, 3) % 5


class Tied(accel.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.lstm, self.head = nn.Embedding(5, 4), nn.LSTM(4, 4), nn.Linear(4, 5)
        self.head.weight, self.lstm.weight_hh_l0 = self.embed.weight, self.lstm.weight_ih_l0
        self.embed.register_buffer("shared", torch.zeros(1))
        self.head.register_buffer("shared", self.embed.shared)
        self.trained = list(self.parameters())

    def training_step(self, tokens):
        assert self.head.weight is self.embed.weight and self.head.shared is self.embed.shared
        return nn.functional.cross_entropy(self.head(self.lstm(self.embed(tokens))[0]).mT, tokens)

    def configure_optimizers(self):
        return torch.optim.SGD(self.trained, lr=0.5)


def fit(accelerator, epochs=2, ckpt_path=None):
    model, trainer = Tied(), accel.Trainer(accelerator=accelerator, devices=1, max_epochs=epochs, logger=False)
    trainer.fit(model, DataLoader(TOKENS, 2), ckpt_path=ckpt_path)
    trainer.save_checkpoint("last.ckpt")
    return model.state_dict()


moved = Tied().to("npu")
assert moved.head.weight is not moved.embed.weight, "torch unties them, and the simulation must not hide that"
expected = fit("cpu")
assert_close(fit("npu"), expected)

get_state, set_state = torch.npu.get_rng_state, torch.npu.set_rng_state
torch.npu.get_rng_state, torch.npu.set_rng_state = lambda: get_state(), lambda state: set_state(state)
fit("npu", epochs=1)
assert_close(fit("npu", ckpt_path="last.ckpt"), expected)


def not_implemented(device):
    raise NotImplementedError


torch.npu.get_rng_state = not_implemented
fit("npu", epochs=1)
del torch.npu.get_rng_state, torch.npu.set_rng_state
fit("npu", epochs=1)
assert_close(fit("npu", ckpt_path="last.ckpt"), expected)
check_accelerator(type("Alone", (TorchAccelerator,), {"device_type": "npu", "distributed_strategy": None}))
