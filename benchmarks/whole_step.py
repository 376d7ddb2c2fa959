"""`compile="step"` beside the plain loop, the eager Trainer and JAX: a step's time, and what compiling costs.

The cache starts empty, and a first process pays for what Inductor builds once on a machine. Then each model gets two
processes. One compiles it cold. The other compiles it from the cache and trains in epochs, between which the other
contenders take their turns, so that a machine that drifts treats all alike.
"""

import contextlib
import gc
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

import accel
from accel.demos.text import CharTransformer, TextData
from benchmarks.workload import Batch, Workload, loader_of, module_for, optimizer_for

FIRST = "MLP 16 x 0"
MODELS = {
    FIRST: Workload(width=16, hidden_layers=0, steps=2),
    "MLP 32 x 1": Workload(width=32, hidden_layers=1, steps=600),
    "MLP 64 x 8": Workload(width=64, hidden_layers=8, steps=200),
    "MLP 512 x 4": Workload(width=512, hidden_layers=4, steps=30),
    "text": None,
}
TEXT_STEPS = 8
PLAIN, EAGER, COMPILED, JAX = "plain loop", "accel", 'compile="step"', "JAX"
now: Callable[[], float] = time.perf_counter


class Turn(NamedTuple):
    first_step: float
    """Seconds, as is `step`."""
    step: float
    """The mean over the other steps."""
    loss: float


def module_and_batches(model: str) -> tuple[Any, list[Batch]]:
    if workload := MODELS[model]:
        return module_for(accel, workload.network()), workload.batches()
    torch.manual_seed(0)
    data = TextData()
    data.setup("fit")
    network = CharTransformer()
    network.register_forward_hook(lambda _, inputs, logits: logits.flatten(0, 1))
    batches = [(inputs, targets.flatten()) for inputs, targets in islice(data.train_dataloader(), TEXT_STEPS)]
    return module_for(accel, network), batches


def timed_turn(train: Callable[[int, int], float], steps: int) -> Turn:
    start = now()
    train(0, 1)
    middle = now()
    loss = train(1, steps)
    return Turn(middle - start, (now() - middle) / (steps - 1), loss)


def plain_turn(model: str, device: torch.device) -> Turn:
    module, batches = module_and_batches(model)
    network = module.network.to(device)
    optimizer = optimizer_for(network)

    def train(start: int, stop: int) -> float:
        for inputs, labels in batches[start:stop]:
            optimizer.zero_grad()
            loss = cross_entropy(network(inputs.to(device)), labels.to(device))
            loss.backward()
            optimizer.step()
        return loss.item()

    return timed_turn(train, len(batches))


class Clock(accel.Callback):
    """Makes a turn of each epoch."""

    def __init__(self, steps: int, between: Callable[[], None]) -> None:
        self.turns: list[Turn] = []
        self._last, self._between = steps - 1, between
        self._start = self._middle = 0.0

    def on_train_epoch_start(self, *_: Any) -> None:
        gc.collect()
        self._start = now()

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: dict[str, Tensor], batch: Any, index: int) -> None:
        if index in (0, self._last):
            loss = outputs["loss"].item()  # Reading it waits for the device.
            if not index:
                self._middle = now()
            else:
                self.turns.append(Turn(self._middle - self._start, (now() - self._middle) / index, loss))

    def on_train_epoch_end(self, *_: Any) -> None:
        self._between()


def trainer_turns(model: str, between: Callable[[], None] = lambda: None, **options: Any) -> list[Turn]:
    module, batches = module_and_batches(model)
    clock = Clock(len(batches), between)
    with tempfile.TemporaryDirectory() as folder:
        trainer = accel.Trainer(
            devices=1, callbacks=clock, enable_checkpointing=False, default_root_dir=folder, **options
        )
        trainer.fit(module, loader_of(batches))
    if changes := [str(each) for each in trainer.plan.changes if each.requested == "step"]:
        raise SystemExit(f"The step of {model} was not compiled whole: {changes[0]}")
    return clock.turns


def measure(model: str, accelerator: str, rounds: int) -> dict[str, list[Turn]]:
    """One turn of each contender, and `rounds` more."""
    torch.set_num_threads(1)
    device = accel.Trainer(accelerator=accelerator, devices=1).strategy.root_device
    others = {
        PLAIN: lambda: plain_turn(model, device),
        EAGER: lambda: trainer_turns(model, accelerator=accelerator, max_epochs=1)[0],
    }
    if MODELS[model] and accelerator == "cpu" and find_spec("optax"):
        module, batches = module_and_batches(model)
        with_jax = import_module("benchmarks.with_jax")
        with_jax.use_one_thread_and_cache(os.path.join(tempfile.gettempdir(), "jax"))
        loop = with_jax.JaxLoop(module.network, batches)
        others[JAX] = lambda: timed_turn(loop.train, len(batches))
    turns: dict[str, list[Turn]] = {name: [] for name in others}

    def between() -> None:
        for name, turn in others.items():
            gc.collect()
            turns[name].append(turn())

    turns[COMPILED] = trainer_turns(model, between, accelerator=accelerator, max_epochs=1 + rounds, compile="step")
    losses = [each[0].loss for each in turns.values()]
    if not max(losses) - min(losses) <= 0.01 * losses[0]:
        raise SystemExit(f"The losses of {model} differ by over 1%, so the contenders did not do the same work.")
    return turns


def in_new_process(model: str, accelerator: str, rounds: int, cache: str) -> dict[str, list[Turn]]:
    # Inductor keeps its precompiled headers in the temporary folder, wherever the rest of its cache is.
    environment = {**os.environ, "TMPDIR": cache, "TORCHINDUCTOR_CACHE_DIR": os.path.join(cache, "inductor")}
    command = [sys.executable, "-m", __name__, model, accelerator, str(rounds)]
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    return {name: [Turn(*turn) for turn in turns] for name, turns in json.loads(printed).items()}


def ratio(turns: list[Turn], to: list[Turn]) -> float:
    return statistics.median(own.step / other.step for own, other in zip(turns[1:], to[1:], strict=True))


def rows(model: str, cold: dict[str, list[Turn]], cached: dict[str, list[Turn]]) -> list[str]:
    step = {name: statistics.median(turn.step for turn in turns[1:]) for name, turns in cached.items()}
    lines = []
    for name in filter(cached.__contains__, (PLAIN, EAGER, COMPILED, JAX)):
        cells = [model, name, f"{1000 * step[name]:.3f}", f"{ratio(cached[name], cached[PLAIN]):.2f}", "", ""]
        if name in (COMPILED, JAX):
            waits = [run[name][0].first_step - step[name] for run in (cold, cached)]
            gain = step[EAGER] * (1 - ratio(cached[name], cached[EAGER]))
            cells[4] = " / ".join(f"{wait:.1f}" for wait in waits)
            cells[5] = " / ".join(f"{wait / gain:,.0f}" for wait in waits) if gain > 0 else "never"
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def main(accelerator: str, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as cache:
        first = in_new_process(FIRST, accelerator, 0, cache)[COMPILED][0].first_step
        print(
            f"\nThe whole step, compiled. A machine's very first program, of one layer, took {first:.0f} s. "
            "A run breaks even where it has caught up with the eager Trainer.\n\n"
            "| model | | ms a step | over the plain loop | seconds to compile, cold / cached | breaks even at step |\n"
            "|---|---|---|---|---|---|"
        )
        for model in list(MODELS)[1:]:
            runs = [in_new_process(model, accelerator, count, cache) for count in (0, rounds)]
            print(*rows(model, *runs), sep="\n", flush=True)


if __name__ == "__main__":
    if hasattr(os, "sched_setaffinity"):  # JAX starts a thread for each core that it may use.
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        results = measure(sys.argv[1], sys.argv[2], int(sys.argv[3]))
    print(json.dumps(results))
