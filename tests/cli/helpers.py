import json
import os
import subprocess
import sys
from pathlib import Path

from accel.cli import main

TINY = [
    "model.width=16",
    "model.layers=1",
    "data.context=8",
    "data.batch_size=4",
    "data.windows_per_epoch=32",
    "trainer.accelerator=cpu",
]
"""Overrides that make the text config cheap, in one process. `write_text` gives it a short file."""

PROJECT = """
import torch
from torch.utils.data import DataLoader, TensorDataset

import accel


class Line(accel.Module):
    def __init__(self, lr: float = 0.1):
        super().__init__()
        print("a line of the user's own")
        self.lr = lr
        self.layer = torch.nn.Linear(2, 1)

    def forward(self, x):
        return self.layer(x)

    def training_step(self, batch):
        return (self(batch[0]) - 1).square().mean()

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def test_step(self, batch):
        self.log("test_loss", self.training_step(batch))

    def predict_step(self, batch):
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


class Points(accel.DataModule):
    def __init__(self):
        super().__init__()
        self.points = TensorDataset(torch.randn(10, 2))  # So every result depends on the seed.

    def train_dataloader(self):
        return DataLoader(self.points, 4, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.points, 4)

    test_dataloader = predict_dataloader = val_dataloader
"""


def write_project(source=PROJECT):
    """A config without a seed, beside its classes."""
    sys.modules.pop("line_project", None)
    Path("project").mkdir()
    Path("project/line_project.py").write_text(source)
    Path("project/line.yaml").write_text(
        "trainer: {accelerator: cpu, max_epochs: 2}\nmodel: line_project.Line\ndata: line_project.Points\n"
    )
    return str(Path("project/line.yaml").resolve())


def write_text(name="book.txt", line="the quick brown fox jumps over the lazy dog\n"):
    Path(name).write_text(line * 40, encoding="utf-8")
    return f"data.path={name}"


def results(capsys, *words):
    """Runs a command in this process and returns its JSON."""
    capsys.readouterr()
    status = main([*map(str, words), "--json"])
    output = capsys.readouterr()
    assert status == 0, output.err
    return json.loads(output.out)


def refusal(capsys, *words, status=2):
    """Runs a command that must fail without writing anything, and returns its message."""
    before = set(Path().iterdir())
    capsys.readouterr()
    assert main([*map(str, words)]) == status
    output = capsys.readouterr()
    assert "Traceback" not in output.err
    assert set(Path().iterdir()) - {Path("__pycache__")} <= before
    return output.err


def in_new_process(*words, launcher=(), status=0, **variables):
    command = [sys.executable, *launcher, "-m", "accel", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, timeout=550)
    assert done.returncode == status, done.stderr
    return done
