"""The collectives check. It is a program of its own, because a Trainer starts its ranks by rerunning the command."""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import torch

from accel.accelerators import Accelerator, registry
from accel.errors import MisconfigurationException
from accel.testing import probe

BATCH = 4
_TIMEOUT = 300


def train_apart(accelerator: Accelerator, devices: int) -> list[dict[str, torch.Tensor]] | None:
    """Each process's weights after a run on `devices`; None if a new process cannot rebuild `accelerator`."""
    try:
        request = pickle.dumps(accelerator)
    except (pickle.PicklingError, AttributeError, TypeError):  # A class made at run time may still have a name.
        request = pickle.dumps(accelerator.name())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "request").write_bytes(request)
        command = [sys.executable, "-m", __name__, name, str(devices), repr(type(accelerator))]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path)}
        with (folder / "output").open("wb") as output:
            code = _wait(subprocess.Popen(command, env=environment, stdout=output, stderr=output))
        if code != 0:
            lines = (folder / "output").read_text(errors="replace").strip().splitlines()
            raise RuntimeError("\n".join([f"training on {devices} devices ended with exit code {code}:", *lines[-8:]]))
        return [torch.load(path) for path in sorted(folder.glob("*.pt"))] or None


def _wait(process: subprocess.Popen) -> int:
    try:
        return process.wait(_TIMEOUT)
    finally:
        if process.poll() is None:
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
            process.kill()
            process.wait()


def _main(folder: Path, devices: int, class_name: str) -> None:
    registry.names()  # This starts a simulation that was asked for, and loads the plug-ins.
    try:
        accelerator = registry.resolve(pickle.loads((folder / "request").read_bytes()))
    except (ImportError, AttributeError, MisconfigurationException):
        return
    if repr(type(accelerator)) != class_name:
        return
    trainer = probe.trainer(accelerator, devices=devices, strategy=accelerator.distributed_strategy)
    model = probe.Probe()
    trainer.fit(model, probe.loader(BATCH))
    torch.save(model.weights(), folder / f"{trainer.global_rank}.pt")
    trainer.strategy.barrier()


if __name__ == "__main__":
    _main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
