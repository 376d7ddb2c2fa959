"""How long a checkpoint of 200 MB holds the training loop, with and without `background=True`."""

import statistics
import tempfile
import threading
import time
from typing import Any

import torch
from torch import nn

import accel
from accel.callbacks import ModelCheckpoint

_SAVES = 4


class _Model(accel.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Linear(8, 8)
        self.weights = nn.ParameterList(nn.Parameter(torch.randn(10**6), requires_grad=False) for _ in range(50))

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.layer(batch).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.layer.parameters(), 0.01)


class _Timed(ModelCheckpoint):
    held: list[float]

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        for thread in threading.enumerate():  # A real run trains for longer before a save than these take.
            if thread.name.startswith("accel-checkpoint"):
                thread.join()
        start = time.perf_counter()
        super().on_train_batch_end(*args, **kwargs)
        self.held.append(time.perf_counter() - start)


def _held(model: _Model, accelerator: str, background: bool) -> list[float]:
    # In the working folder, because the temporary one may be in memory.
    with tempfile.TemporaryDirectory(prefix="accel-bench-", dir=".") as folder:
        saver = _Timed(folder, every_n_train_steps=2, background=background)
        saver.held = []
        quiet: dict[str, Any] = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = accel.Trainer(accelerator=accelerator, devices=1, max_epochs=1, callbacks=saver, **quiet)
        trainer.fit(model, list(torch.randn(2 * _SAVES, 4, 8)))
        if not torch.equal(torch.load(saver.best_model_path, mmap=True)["state_dict"]["layer.bias"], model.layer.bias):
            raise SystemExit("The last checkpoint does not hold the last weights.")
    return saver.held[1::2]


def main(accelerator: str, rounds: int) -> None:
    model = _Model()
    times: dict[bool, list[list[float]]] = {False: [], True: []}
    for turn in range(rounds):
        for background in (False, True) if turn % 2 else (True, False):
            times[background].append(_held(model, accelerator, background))
    print("\nSaving 200 MB\n\n| | ms held, plain | ms held, background | background over plain |\n|---|---|---|---|")
    for name, part in (("a run's first save", slice(1)), ("later saves", slice(1, None))):
        plain, later = ([statistics.median(run[part]) for run in times[background]] for background in (False, True))
        ratio = statistics.median(own / base for own, base in zip(later, plain, strict=True))
        milliseconds = " | ".join(f"{1000 * statistics.median(each):.0f}" for each in (plain, later))
        print(f"| {name} | {milliseconds} | {ratio:.2f} |", flush=True)
