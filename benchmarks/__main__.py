"""`python -m benchmarks [PART...]`, or `make bench ARGS="..."`. Tables go to stdout, as Markdown."""

import argparse
import os
import platform
import subprocess
import sys
from importlib import import_module

import torch

import accel

PARTS = ("overhead", "real_models", "ranks", "startup", "endurance", "saving", "compiled", "whole_step", "migration")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; default: all")
    parser.add_argument("--accelerator", default="cpu")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    if not set(arguments.parts) <= set(PARTS) or arguments.rounds < 1:
        parser.error(f"the parts are {', '.join(PARTS)}, and --rounds is at least 1")
    try:
        trainer = accel.Trainer(accelerator=arguments.accelerator, devices=1)
    except accel.utilities.MisconfigurationException as error:
        parser.error(str(error))
    if trainer.plan.simulated:
        parser.error("a simulated device says nothing about speed")
    name, hardware = trainer.plan.accelerator, trainer.accelerator
    print(
        f"{hardware.device_name(trainer.strategy.root_device)}; {os.cpu_count()} host cores; {platform.system()}; "
        f"Python {platform.python_version()}; torch {torch.__version__}; {arguments.rounds} rounds",
        flush=True,
    )
    for part in arguments.parts or PARTS:
        if part == "ranks" and hardware.auto_device_count() < 2:
            print("\nThe two-rank benchmark needs two devices, so it was not run.")
        elif part == "ranks":  # Each rank runs its program from the start.
            subprocess.run([sys.executable, "-m", "benchmarks.ranks", name, str(arguments.rounds)], check=True)
        elif part == "migration":
            import_module("benchmarks.migration").main(arguments.rounds)
        else:
            import_module(f"benchmarks.{part}").main(name, arguments.rounds)


if __name__ == "__main__":
    main()
