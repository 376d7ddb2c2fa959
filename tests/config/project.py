"""The classes that the configs of these tests name."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from omegaconf import DictConfig

import accel

POINTS = torch.linspace(-1, 1, 16).reshape(8, 2)


def layer():
    linear = torch.nn.Linear(2, 1, bias=False)
    torch.nn.init.ones_(linear.weight)
    return linear


class Bare(accel.Module):
    def __init__(self):
        super().__init__()
        self.layer = layer()

    def training_step(self, batch):
        return (self.layer(batch) - 1).square().mean()

    def validation_step(self, batch):
        self.log("val/loss", self.training_step(batch))
        self.log("flat", 1.0)

    def predict_step(self, batch):
        return self.layer(batch)


class Model(Bare):
    def __init__(
        self,
        optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.SGD,
        net: torch.nn.Module | None = None,
        spec: dict[str, Any] | None = None,
        cfg: DictConfig | None = None,
        sizes: list[int] = (1,),
        name: str = "",
        extra=None,
    ):
        super().__init__()
        self.make, self.net, self.spec, self.cfg = optimizer, net, spec, cfg
        self.sizes, self.name, self.extra = sizes, name, extra

    def configure_optimizers(self):
        return self.make(self.parameters())


@dataclass
class Split:
    batch_size: int
    columns: list[str] = field(default_factory=list)


class Data(accel.DataModule):
    def __init__(self, train: Split | None = None, root: str = "."):
        super().__init__()
        self.train, self.root = train or Split(8), root

    def train_dataloader(self):
        return torch.utils.data.DataLoader(POINTS, self.train.batch_size)

    val_dataloader = predict_dataloader = train_dataloader
