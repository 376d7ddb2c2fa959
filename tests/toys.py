"""Small models, data and plain loops that the Trainer's tests compare against."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import accel

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def trainer(**arguments):
    return accel.Trainer(**{"accelerator": "cpu", "max_epochs": 1, **QUIET, **arguments})


def dataset(size=37):
    generator = torch.Generator().manual_seed(1)
    return TensorDataset(torch.randn(size, 4, generator=generator), torch.randn(size, 2, generator=generator))


def loader(size=37, batch_size=8, **options):
    return DataLoader(dataset(size), batch_size=batch_size, **options)


class Rows(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01)


class Regression(accel.Module):
    def __init__(self, optimizer=sgd, middle=nn.Identity):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 8), middle(), nn.Tanh(), nn.Linear(8, 2))
        self.make_optimizer = optimizer

    def forward(self, inputs):
        return self.net(inputs)

    def loss(self, batch):
        return F.mse_loss(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


class Validated(Regression):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def test_step(self, batch):
        self.log("test_loss", self.loss(batch))

    def predict_step(self, batch):
        return self(batch[0])


def plain_fit(model, batches, epochs=1, clip=None):
    optimizer = model.make_optimizer(model.parameters())
    for _ in range(epochs):
        for batch in batches:
            optimizer.zero_grad()
            model.loss(batch).backward()
            if clip:
                clip(model.parameters())
            optimizer.step()
    return model


def fitted(model, batches, val=None, ckpt_path=None, **arguments):
    trainer(**arguments).fit(model, batches, val, ckpt_path=ckpt_path)
    return model


def weights(model):
    state = model if isinstance(model, dict) else model.state_dict()
    return {name: value.full_tensor() if hasattr(value, "full_tensor") else value for name, value in state.items()}


def assert_same_weights(actual, expected, tolerance=0.0):
    torch.testing.assert_close(weights(actual), weights(expected), rtol=0, atol=tolerance)
