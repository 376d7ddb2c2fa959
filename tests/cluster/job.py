"""A user's job, which a test can hold at a step: `python -m tests.cluster.job [LEARNING_RATE]`.

It computes in float64 with one global batch size, so any number of ranks ends within 1e-12 of one process.
"""

import json
import os
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import accel
from accel.callbacks import ModelCheckpoint

COMMAND = ("python", "-m", "tests.cluster.job")
STEPS, RATE = 16, 0.05
ARGUMENTS = {"max_steps": STEPS, "global_batch_size": 12, "precision": "64-true", "enable_progress_bar": False}


class Model(accel.Module):
    def __init__(self, rate: float = RATE, folder: str = "."):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
        self.rate, self.folder = rate, Path(folder).absolute()
        self.life, self.first_step, self.is_released = os.urandom(8).hex(), None, False

    def train_dataloader(self):
        return DataLoader(torch.arange(384.0).double().sin().view(96, 4), batch_size=2, shuffle=True)

    def training_step(self, batch, batch_idx):
        return (self.net(batch) - batch.prod(1, keepdim=True)).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.rate, momentum=0.9)

    def on_train_batch_start(self, batch, batch_idx):
        if self.first_step is None:
            self.first_step = self.global_step
        if self.must_wait():
            self.wait()

    def must_wait(self):
        gate = self.folder / "gate"
        return not self.is_released and gate.exists() and self.global_step >= int(gate.read_text())

    def wait(self):
        """Stands in for a long step, which ends when the test moves the gate or a signal comes."""

        def release(number, frame):
            self.is_released = True
            handlers[number](number, frame)

        handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1)}
        for number in handlers:
            signal.signal(number, release)
        self.record("held")
        while self.must_wait():
            time.sleep(0.2)
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def on_train_end(self):
        self.record("done")

    def record(self, event):
        trainer = self.trainer
        facts = {name: getattr(trainer, name) for name in ("global_rank", "world_size", "num_nodes", "global_step")}
        facts |= {"host": socket.gethostname(), "pid": os.getpid(), "life": self.life, "rate": self.rate}
        facts |= {"first_step": self.first_step, "weights": weights_of(self), "device": str(self.device)}
        facts |= {"cards": os.environ.get("CUDA_VISIBLE_DEVICES")}
        write(self.folder / f"{event}-{self.life}.json", json.dumps(facts))


def weights_of(model):
    return [value for parameter in model.parameters() for value in parameter.detach().cpu().flatten().tolist()]


def write(path, text):
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").replace(path)


def hold_at(step):
    write(Path("gate"), str(step))


def records(event, **facts):
    found = [json.loads(path.read_text()) for path in Path().glob(f"{event}-*.json")]
    return sorted((each for each in found if facts.items() <= each.items()), key=lambda each: each["global_rank"])


def fit(rate=RATE, folder=".", callbacks=(), **arguments):
    accel.seed_everything(0)
    model = Model(rate, folder)
    arguments = {"accelerator": "auto" if "ACCEL_SIMULATE" in os.environ else "cpu", **ARGUMENTS, **arguments}
    callbacks = [ModelCheckpoint(every_n_train_steps=2), *callbacks]
    accel.Trainer(num_nodes="auto", callbacks=callbacks, **arguments).fit(model, ckpt_path="last")
    return model


def check_finished(ranks, rate=RATE):
    """That many ranks came to the end, each with the weights of one process that never stopped."""
    with tempfile.TemporaryDirectory() as folder:
        unbroken = weights_of(fit(rate, folder, default_root_dir=folder))
    done = records("done", rate=rate)
    assert [(each["global_rank"], each["world_size"]) for each in done] == [(rank, ranks) for rank in range(ranks)]
    for each in done:
        torch.testing.assert_close(each["weights"], unbroken, rtol=0, atol=1e-12)
    return done


if __name__ == "__main__":
    fit(*map(float, sys.argv[1:]), default_root_dir=os.environ.get("JOB_ROOT"))
