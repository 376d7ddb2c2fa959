"""Small programs for `verify`: sound ones, and ones with a single fault each."""

import os
import random
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import accel
from accel.loggers import CSVLogger

SEEN = {"batches": 0}


def points(size=40):
    inputs = torch.randn(size, 4, generator=torch.Generator().manual_seed(1))
    return TensorDataset(inputs, inputs.sum(1, keepdim=True).sin())


def loader(batch_size=6, **options):
    return DataLoader(points(), batch_size, shuffle=True, **options)


class Net(accel.Module):
    def __init__(self, middle=None):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), middle or nn.Identity(), nn.Tanh(), nn.Linear(8, 1))

    def loss(self, batch, **options):
        return F.mse_loss(self.net(batch[0]), batch[1], **options)

    def training_step(self, batch):
        return self.loss(batch)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        steps = min(self.trainer.estimated_stepping_batches, 10**6)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class Validated(Net):
    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch))
        self.logger.experiment.add_histogram("weights", self.net[0].weight)

    def train_dataloader(self):
        return loader()

    def val_dataloader(self):
        return DataLoader(points(), 8)


class Points(accel.DataModule):
    def train_dataloader(self):
        return loader()


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Manual(Net):
    automatic_optimization = False

    def training_step(self, batch):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch))
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(self.net[index].parameters(), 0.05) for index in (0, 3)]


class ManualSum(Manual):
    def loss(self, batch):
        return super().loss(batch, reduction="sum")


class Tokens(Net):
    def __init__(self, weight="tokens"):
        super().__init__()
        self.net, self.weight = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 9)), weight

    def training_step(self, batch):
        loss = F.cross_entropy(self.net(batch["tokens"]).flatten(0, 1), batch["tokens"].flatten(), ignore_index=0)
        counts = {"tokens": batch["tokens"].count_nonzero(), "padded": batch["tokens"].numel(), None: None}
        return {"loss": loss, "weight": counts[self.weight]}


def padded(rows):
    return {"tokens": pad_sequence(rows, batch_first=True)}


def sentences():
    data = [torch.randint(1, 9, (1 + index * 7 % 11,)) for index in range(40)]
    batches = [
        list(range(start, min(40, start + size))) for start, size in zip(range(0, 40, 7), [7, 4] * 3, strict=True)
    ]
    return DataLoader(data, batch_sampler=batches, collate_fn=padded)


def bucketed():
    """All sentences of a batch have one length."""
    return DataLoader([torch.randint(1, 9, (2 + index // 4,)) for index in range(24)], 4, collate_fn=padded)


class Endless(IterableDataset):
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __iter__(self):
        while True:
            inputs = torch.randn(4, generator=self.generator)
            yield inputs, inputs[:1]


class Ending(IterableDataset):
    def __iter__(self):
        return iter(points(50))


class Stream(accel.DataModule):
    def train_dataloader(self):
        return DataLoader(Endless(), 4)


class Huge(Dataset):
    def __len__(self):
        return 10**12

    def __getitem__(self, index):
        return torch.randn(4), torch.tensor([index % 3.0])


class Counts(Net):
    def __init__(self):
        super().__init__()
        self.epochs_done = 0

    def on_train_epoch_end(self):
        self.epochs_done += 1

    def training_step(self, batch):
        return self.loss(batch) / (1 + self.epochs_done)


class CountsAndSaves(Counts):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["epochs_done"] = self.epochs_done

    def on_load_checkpoint(self, checkpoint):
        self.epochs_done = checkpoint["epochs_done"]


class CountsIdly(Counts):
    training_step = Net.training_step


class CountsInClass(Net):
    epochs_done = 0

    def on_train_epoch_end(self):
        CountsInClass.epochs_done += 1

    training_step = Counts.training_step


class CountsInGlobal(Net):
    def training_step(self, batch):
        SEEN["batches"] += 1
        return self.loss(batch) / SEEN["batches"]


class SetsAtEpochStart(Net):
    def on_train_epoch_start(self):
        self.scale = 1 / (1 + self.current_epoch)

    def training_step(self, batch):
        return self.loss(batch) * self.scale


class Averaging(accel.Callback):
    """Validates with averaged weights, and does not save them."""

    average = None

    def on_train_batch_end(self, trainer, module, *_):
        weight = module.net[0].weight.detach()
        self.average = weight.clone() if self.average is None else self.average.lerp(weight, 0.1)

    def on_validation_start(self, trainer, module):
        if self.average is not None:
            module.net[0].weight.data, self.average = self.average, module.net[0].weight.data

    on_validation_end = on_validation_start


class Drifting(Dataset):
    def __init__(self):
        self.points, self.reads = points(), 0

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.reads += 1
        return self.points[index][0] + self.reads / 100, self.points[index][1]


class Unseeded(Dataset):
    def __init__(self):
        self.rng = np.random.default_rng()

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return torch.tensor(self.rng.random(4), dtype=torch.float32), torch.ones(1)


class UnseededStep(Net):
    def __init__(self):
        super().__init__()
        self.noise = random.Random()

    def training_step(self, batch):
        return self.loss(batch) * self.noise.random()


class Sum(Net):
    def training_step(self, batch):
        return self.loss(batch, reduction="sum")


class Root(Net):
    def training_step(self, batch):
        return self.loss(batch).sqrt() + self.net(batch[0]).square().sum()


class Unmasked(Tokens):
    """It averages over the padding too."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(9, 1)

    def training_step(self, batch):
        return self.head(self.net(batch["tokens"]).mean(1)).square().mean()


class Writes(accel.Callback):
    def __init__(self, output_file):
        self.output_file = output_file

    def on_train_epoch_end(self, trainer, module):
        self.output_file.write_text("done")
        torch.save(module.state_dict(), "results/weights.pt")
        Path("notes.txt").write_text(Path("results/input.txt").read_text())


class Service(CSVLogger):
    def __init__(self, save_dir: str):
        os.makedirs(save_dir)
        super().__init__(save_dir)


class DividesByRanks(Net):
    def training_step(self, batch):
        return self.loss(batch) / self.trainer.world_size
