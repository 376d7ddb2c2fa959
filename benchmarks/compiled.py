"""What `compile=True` gains on the `text` model, once it has compiled."""

import statistics
import time
from itertools import pairwise
from typing import Any

import torch
from torch._dynamo.utils import counters

import accel
from accel.demos.text import CharTransformer, TextData

STEPS, WARM_UP = 60, 10


class Clock(accel.Callback):
    def __init__(self) -> None:
        self.ticks: list[float] = []

    def on_train_batch_start(self, trainer: accel.Trainer, pl_module: accel.Module, *_: Any) -> None:
        trainer.accelerator.synchronize(trainer.strategy.root_device)
        self.ticks.append(time.perf_counter())


def step_seconds(accelerator: str, compile: bool) -> list[float]:
    accel.seed_everything(0, verbose=False)
    clock = Clock()
    quiet: dict[str, Any] = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}
    options = {"max_steps": STEPS, "limit_val_batches": 0, "callbacks": clock, "enable_progress_bar": False, **quiet}
    accel.Trainer(accelerator=accelerator, devices=1, compile=compile, **options).fit(CharTransformer(), TextData())
    return [later - earlier for earlier, later in pairwise(clock.ticks)]


def main(accelerator: str, rounds: int) -> None:
    torch.set_num_threads(1)
    first_step = step_seconds(accelerator, compile=True)[0]
    graphs, breaks = counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())
    pairs = [
        [statistics.median(step_seconds(accelerator, compile)[WARM_UP:]) for compile in (False, True)]
        for _ in range(rounds)
    ]
    eager, compiled = (1000 * statistics.median(column) for column in zip(*pairs, strict=True))
    print(
        f"\nCompiling the text model: {eager:.1f} ms a step without, {compiled:.1f} ms with: "
        f"{statistics.median(after / before for before, after in pairs):.2f}x. The first step took {first_step:.0f} s; "
        f"{STEPS} steps made {graphs} graph(s) and {breaks} graph break(s)."
    )
