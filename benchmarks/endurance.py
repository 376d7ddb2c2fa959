"""Memory and time per step over a long run, with logging and checkpoints on."""

import tempfile
import time
from typing import Any

import psutil
import torch

import accel
from benchmarks.workload import SMALL, loader_of, module_for

STEPS, STRETCH = 100_000, 10_000


class Milestones(accel.Callback):
    def on_train_start(self, trainer: accel.Trainer, pl_module: accel.Module) -> None:
        self.since = time.perf_counter()

    def on_train_batch_end(self, trainer: accel.Trainer, pl_module: accel.Module, *_: Any) -> None:
        if trainer.global_step % STRETCH == 0:
            seconds, self.since = time.perf_counter() - self.since, time.perf_counter()
            memory = psutil.Process().memory_info().rss / 2**20
            print(f"| {trainer.global_step:,} | {1000 * seconds / STRETCH:.3f} | {memory:.1f} |", flush=True)


def main(accelerator: str, rounds: int) -> None:
    torch.set_num_threads(1)
    print(f"\nEndurance\n\n| step | ms a step over the last {STRETCH:,} | resident MiB |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        options = {"max_steps": STEPS, "default_root_dir": folder, "callbacks": Milestones()}
        trainer = accel.Trainer(accelerator=accelerator, devices=1, **options)
        trainer.fit(module_for(accel, SMALL.network()), loader_of(SMALL.batches()))
