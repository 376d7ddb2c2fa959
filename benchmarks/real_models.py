"""DistilGPT-2 and ResNet-18 on all cores: the time of a step, and peak memory.

Each contender trains in a process of its own, since allocator settings and peak memory belong to a process. All stay
alive, which takes about 10 GB, and each waits at the start of a forward pass until it has its turn.
"""

import contextlib
import multiprocessing
import os
import sys
from importlib.util import find_spec
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from accel.accelerators import CPUAccelerator
from benchmarks import overhead
from benchmarks.timing import check_losses, race
from benchmarks.workload import Batch

CONTENDERS = ("plain loop", "accel", "Lightning", "Accelerate")
WARM_UP_TURNS = 2


class Model(NamedTuple):
    title: str
    steps_per_turn: int


MODELS = {
    "gpt": Model("DistilGPT-2, 2 x 128 tokens", 1),
    "resnet": Model("ResNet-18, 32 x 3 x 96 x 96", 3),
}


def build(model: str, steps: int) -> tuple[nn.Module, list[Batch]]:
    """Random weights take the time of trained ones, and need no download."""
    import transformers

    torch.manual_seed(0)
    if model == "gpt":
        config = transformers.GPT2Config(n_layer=6, use_cache=False)
        tokens = torch.randint(config.vocab_size, (steps, 2, 129))
        network, batches = transformers.GPT2LMHeadModel(config), [(x[:, :-1], x[:, 1:].flatten()) for x in tokens]
    else:
        shape = {"layer_type": "basic", "depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512]}
        network = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000, **shape))
        images = torch.randn(4, 32, 3, 96, 96)  # New labels each time keep the loss from falling to nothing.
        batches = [(images[step % len(images)], torch.randint(1000, (32,))) for step in range(steps)]
    return network.train(), batches


class TakingTurns(nn.Module):
    """From one forward pass to the next lies all that a contender does for a step, whatever its loop looks like."""

    def __init__(self, network: nn.Module, batches: list[Batch], steps_per_turn: int, pipe: Connection) -> None:
        super().__init__()
        self.network, self.batches, self.steps_per_turn, self.pipe = network, batches, steps_per_turn, pipe
        self.step, self.loss = 0, 0.0

    def forward(self, inputs: Tensor) -> Tensor:
        if self.step % self.steps_per_turn == 0:
            self.pipe.send((self.loss, CPUAccelerator().get_device_stats(torch.device("cpu"))["memory_peak"]))
            self.pipe.recv()
        torch.manual_seed(self.step)  # The same dropout for all.
        logits = self.network(inputs).logits.flatten(0, -2)
        with torch.no_grad():  # Of a few rows, so that it costs nothing. Reading it also waits for the device.
            self.loss = nn.functional.cross_entropy(logits[:8], self.batches[self.step][1][:8].to(logits.device)).item()
        self.step += 1
        return logits


def contend(name: str, model: str, accelerator: str, turns: int, pipe: Connection) -> None:
    torch.set_num_threads(CPUAccelerator.auto_device_count())
    steps_per_turn = MODELS[model].steps_per_turn
    network, batches = build(model, turns * steps_per_turn + 1)
    fit = overhead.contenders(accelerator)[name]
    with (
        open(os.devnull, "w") as nowhere,
        contextlib.redirect_stdout(nowhere),
        contextlib.redirect_stderr(nowhere),
        contextlib.suppress(EOFError),  # The race is over.
    ):
        fit(TakingTurns(network, batches, steps_per_turn, pipe), batches)


class Contender:
    def __init__(self, *arguments: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=contend, args=(*arguments, theirs))
        self.process.start()
        theirs.close()
        self.peak = 0

    def take_turn(self) -> float:
        self.pipe.send(None)
        loss, self.peak = self.pipe.recv()
        return loss

    def close(self) -> None:
        self.pipe.close()
        self.process.join()


def compare(model: str, accelerator: str, rounds: int) -> None:
    names = [name for name in overhead.contenders(accelerator) if name in CONTENDERS]
    with contextlib.ExitStack() as stack:
        started = {
            name: stack.enter_context(contextlib.closing(Contender(name, model, accelerator, WARM_UP_TURNS + rounds)))
            for name in names
        }
        for contender in started.values():
            contender.pipe.recv()
            for _ in range(WARM_UP_TURNS - 1):  # The race has one of its own.
                contender.take_turn()
        results = race({name: contender.take_turn for name, contender in started.items()}, rounds)
    title, steps = MODELS[model]
    print(f"\n{title}, AdamW, {CPUAccelerator.auto_device_count()} threads\n")
    print("| | ms a step | time over the first row | peak host memory, MiB | over the first row | last loss |")
    print("|---|---|---|---|---|---|")
    for name, (seconds, ratio, loss) in results.items():
        peak, first = started[name].peak, started[names[0]].peak
        memory = f"{peak / 2**20:.0f} | {peak / first:.2f}"
        print(f"| {name} | {1000 * seconds / steps:.0f} | {ratio:.2f} | {memory} | {loss:.4f} |", flush=True)
    check_losses(results)


def main(accelerator: str, rounds: int) -> None:
    if not find_spec("transformers"):
        print("\nThe real models need transformers, from the `bench` extra, so they were not run.", file=sys.stderr)
        return
    for model in MODELS:
        compare(model, accelerator, rounds)
