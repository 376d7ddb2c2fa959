"""The time of an import, in a fresh interpreter."""

import compileall
import subprocess
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import accel
from benchmarks.timing import race


def main(accelerator: str, rounds: int) -> None:
    compileall.compile_dir(Path(accel.__file__).parent, quiet=1)  # As pip has done for torch; editable installs wait.
    compileall.compile_dir(Path(accel.strategies.__file__).parent, quiet=1)
    imports = "import torch", "from accel import Trainer", "import torch; from accel import Trainer"
    commands = {code: ["-c", code] for code in imports}
    if find_spec("lightning"):
        commands["from lightning import Trainer"] = ["-c", "from lightning import Trainer"]
    commands["accel --help"] = ["-m", "accel", "--help"]
    runs = {
        name: partial(subprocess.check_call, [sys.executable, *arguments], stdout=subprocess.DEVNULL)
        for name, arguments in commands.items()
    }
    print("\nStart-up\n\n| | seconds | time over the first row |\n|---|---|---|")
    for name, (seconds, ratio, _) in race(runs, rounds).items():  # type: ignore[arg-type]
        print(f"| `{name}` | {seconds:.2f} | {ratio:.2f} |", flush=True)
