"""Interleaved rounds, so that a machine that drifts treats all contenders alike."""

import gc
import statistics
import time
from collections.abc import Callable


def race(contenders: dict[str, Callable[[], float]], rounds: int) -> dict[str, tuple[float, float, float]]:
    """For each contender: its median seconds, its median ratio to the first contender's round, and its last result."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    results = {name: run() for name, run in contenders.items()}  # Imports and caches are paid here.
    names = list(contenders)
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            gc.collect()
            start = time.perf_counter()
            results[name] = contenders[name]()
            seconds[name].append(time.perf_counter() - start)
    first = seconds[names[0]]
    ratios = {name: [own / base for own, base in zip(seconds[name], first, strict=True)] for name in names}
    return {name: (statistics.median(seconds[name]), statistics.median(ratios[name]), results[name]) for name in names}


def print_race(title: str, results: dict[str, tuple[float, float, float]], steps: int) -> None:
    print(f"\n{title}\n\n| | ms a step | time over the first row | final loss |\n|---|---|---|---|")
    for name, (seconds, ratio, loss) in results.items():
        print(f"| {name} | {1000 * seconds / steps:.3f} | {ratio:.2f} | {loss:.5f} |", flush=True)
    check_losses(results)


def check_losses(results: dict[str, tuple[float, float, float]]) -> None:
    losses = [loss for _, _, loss in results.values()]
    if not max(losses) - min(losses) <= 0.01 * abs(losses[0]):
        raise SystemExit("The final losses differ by more than 1%, so the contenders did not do the same work.")
