"""Runs a .pte file on the Vulkan driver, in a process of its own.

The dynamic linker reads its search path only at start-up, and a driver that crashes must not take the caller along.
"""

import os
import re
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from accel.export.report import ExportError

_LAYERS = ("VK_LAYER_ML_Graph_Emulation", "VK_LAYER_ML_Tensor_Emulation")
_SCRIPT = """
import sys, torch, executorch.kernels.quantized
from executorch.runtime import Runtime
program = Runtime.get().load_program(sys.argv[1])
forward = program.load_method("forward")
own = lambda value: value.clone() if isinstance(value, torch.Tensor) else value
torch.save([[own(value) for value in forward.execute(inputs)] for inputs in torch.load(sys.argv[2])], sys.argv[3])
"""


class NoDriver(Exception):
    """This machine cannot run any VGF file."""


def run_file(path: Path, batches: list[list[Any]]) -> list[list[Any]]:
    """The flat outputs for each flat list of inputs."""
    with tempfile.TemporaryDirectory() as folder:
        inputs, outputs = Path(folder, "inputs.pt"), Path(folder, "outputs.pt")
        torch.save(batches, inputs)
        command = [sys.executable, "-c", _SCRIPT, str(path.resolve()), str(inputs), str(outputs)]
        done = subprocess.run(command, cwd=folder, env=_environment(), capture_output=True, text=True, errors="replace")
        if done.returncode == 0:
            return torch.load(outputs)
    # The runtime gives one code for a missing loader, driver or layer, and the cause only on stderr.
    if "Volk failed to initialize" in done.stderr:
        raise NoDriver("there is no Vulkan loader (libvulkan) on the library path, and so no Vulkan driver.")
    complaints = [line for line in done.stderr.splitlines() if re.search("fail|error|missing|not ", line, re.I)]
    complaints = [line for line in complaints if "torchao" not in line]  # It always misses its CUDA libraries.
    if re.search("Backend VgfBackend is not (available|registered)", done.stderr):
        raise NoDriver(f"no Vulkan driver here can run VGF ({complaints[0]}).")
    raise ExportError(
        "\n  ".join(
            [f"The exported file failed on the Vulkan driver (exit status {done.returncode}):", *complaints[-6:]]
        )
        + "\nIf the driver is at fault, export without the run: --no-run, or run=False."
    )


def _environment() -> dict[str, str]:
    environment = dict(os.environ)

    def add(name: str, value: Path) -> None:
        environment[name] = os.pathsep.join(filter(None, [environment.get(name), str(value)]))

    # Arm's emulation layers give an ordinary driver the tensor and graph extensions.
    if (package := find_spec("emulation_layer")) and package.origin:
        deploy = Path(package.origin).with_name("deploy")
        add("LD_LIBRARY_PATH", deploy / "lib")
        add("VK_LAYER_PATH", deploy / "share" / "vulkan" / "explicit_layer.d")
        environment.setdefault("VK_INSTANCE_LAYERS", os.pathsep.join(_LAYERS))
    if Path(sys.prefix, "lib", "libvulkan.so.1").exists():  # A conda environment.
        add("LD_LIBRARY_PATH", Path(sys.prefix, "lib"))
    return environment
