"""A small module and Trainer for the tests of callbacks, loggers and profilers."""

import csv
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import accel


class Scripted(accel.Module):
    """Its validation score in each epoch is given."""

    def __init__(self, scores=(), metric="score"):
        super().__init__()
        self.save_hyperparameters("metric")
        self.scores = scores
        self.layer = torch.nn.Linear(2, 1)

    def forward(self, batch):
        return self.layer(batch)

    def training_step(self, batch, batch_idx):
        loss = self(batch).square().mean()
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        score = self.scores[self.current_epoch] if self.scores else -self.global_step
        self.log(self.hparams.metric, float(score), prog_bar=True)

    def test_step(self, batch, batch_idx):
        self.log("tested", 1.0)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.5)


def batches(count=4):
    return DataLoader(torch.linspace(-1, 1, 4 * count).reshape(-1, 2), batch_size=2)


def trainer_with(*callbacks, **arguments):
    defaults = {
        "accelerator": "cpu",
        "max_epochs": 2,
        "num_sanity_val_steps": 0,
        "log_every_n_steps": 1,
        "enable_progress_bar": any(isinstance(c, accel.callbacks.ProgressBar) for c in callbacks),
        "enable_model_summary": any(isinstance(c, accel.callbacks.ModelSummary) for c in callbacks),
    }
    return accel.Trainer(callbacks=list(callbacks), **{**defaults, **arguments})


def fit(*callbacks, model=None, validate=True, ckpt_path=None, **arguments):
    trainer = trainer_with(*callbacks, **arguments)
    trainer.fit(model or Scripted(), batches(), batches(1) if validate else None, ckpt_path=ckpt_path)
    return trainer


def names(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def rows(log_dir="lightning_logs/version_0"):
    with open(Path(log_dir, "metrics.csv"), newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def column(name, log_dir="lightning_logs/version_0"):
    return [(int(row["step"]), float(row[name])) for row in rows(log_dir) if row.get(name)]


class Clock(accel.Callback):
    """A training batch takes half a second, and a validation batch ten."""

    now = 0.0

    def on_train_batch_start(self, *_):
        self.now += 0.5

    def on_validation_batch_start(self, *_):
        self.now += 10
