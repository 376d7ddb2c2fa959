"""A checkpoint of each format version, kept as it was written. Never rewrite one: add the next beside it."""

import enum
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch.utils.data import DataLoader

import accel
from accel.callbacks import ModelCheckpoint
from accel.checkpoint.files import FORMAT_VERSION

VERSIONS = range(1, FORMAT_VERSION + 1)
DATA = DataLoader(torch.arange(16.0).reshape(8, 2).sin(), batch_size=2)


class Activation(enum.Enum):
    TANH = "tanh"


HYPERPARAMETERS = {
    "folder": Path("data/train"),
    "activation": Activation.TANH,
    "lr": np.float32(0.125),
    "config": OmegaConf.create({"widths": [2, 1]}),
    "options": Namespace(bias=True),
}


class Model(accel.Module):
    def __init__(self, folder, activation, lr, config, options):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(*config.widths, bias=options.bias)
        for parameter in self.parameters():
            torch.nn.init.constant_(parameter, 0.5)

    def training_step(self, batch):
        loss = self.layer(batch).tanh().square().mean()
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), float(self.hparams.lr))
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2])]


def fit(max_steps, ckpt_path=None):
    trainer = accel.Trainer(accelerator="cpu", max_steps=max_steps, callbacks=[ModelCheckpoint(filename="saved")])
    trainer.fit(Model(**HYPERPARAMETERS), DATA, ckpt_path=ckpt_path)
    return trainer


def stored(version):
    """Written by `fit(max_steps=6)`, in the middle of its second epoch."""
    return Path(__file__).with_name(f"format_{version}.ckpt")


@pytest.mark.parametrize("version", VERSIONS)
def test_the_model_loads(version):
    assert torch.load(stored(version), weights_only=True)["accel_format_version"] == version
    model = Model.load_from_checkpoint(stored(version))
    assert {name: (type(v), v) for name, v in model.hparams.items()} == {
        name: (type(v), v) for name, v in HYPERPARAMETERS.items()
    }
    torch.testing.assert_close(model.state_dict(), fit(6).lightning_module.state_dict())


@pytest.mark.parametrize("version", VERSIONS)
def test_training_goes_on(version):
    resumed, straight = fit(10, stored(version)), fit(10)
    torch.testing.assert_close(resumed.lightning_module.state_dict(), straight.lightning_module.state_dict())
