"""What migration adds to a training step of the `text` model, on the CPU: `python -m benchmarks.migration`.

A step written for CUDA runs under `accel.migrate`, against the same step written for the CPU with no migration.
"""

import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext

import torch

import accel
from accel.demos.text import CharTransformer

TARGET = 1.15


def _seconds_per_step(migrated: bool, steps: int, clock: Callable[[], float]) -> tuple[float, float]:
    """The median time of a step, and the last loss."""
    device = "cuda" if migrated else "cpu"
    with accel.migrate("cpu") if migrated else nullcontext():
        torch.manual_seed(0)
        model = CharTransformer().to(device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
        times = []
        for codes in torch.randint(128, (steps, 16, model.context + 1)):
            start = clock()
            inputs, targets = codes[:, :-1].to(device), codes[:, 1:].to(device)
            loss = torch.nn.functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            times.append(clock() - start)
    return statistics.median(times), loss.item()


def main(rounds: int = 7, steps: int = 30, clock: Callable[[], float] = time.perf_counter) -> dict[str, float]:
    times: dict[bool, list[float]] = {False: [], True: []}
    losses = set()
    for index in range(rounds):
        for migrated in (False, True) if index % 2 else (True, False):
            seconds, loss = _seconds_per_step(migrated, steps, clock)
            times[migrated].append(seconds)
            losses.add(loss)
    if len(losses) != 1:
        raise AssertionError(f"The runs did not do the same work: their last losses are {sorted(losses)}.")
    ratios = [migrated / plain for plain, migrated in zip(times[False], times[True], strict=True)]
    result = {
        "plain_ms": 1000 * statistics.median(times[False]),
        "migrated_ms": 1000 * statistics.median(times[True]),
        "ratio": statistics.median(ratios),
    }
    print(
        f"Migration: {result['plain_ms']:.2f} ms a step without, {result['migrated_ms']:.2f} ms with:"
        f" {result['ratio']:.3f}x (rounds {min(ratios):.3f} to {max(ratios):.3f}; the target is {TARGET}x)"
    )
    return result


if __name__ == "__main__":
    main()
