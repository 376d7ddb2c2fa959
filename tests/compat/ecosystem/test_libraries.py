"""Libraries that are built on Lightning, run unedited on accel and compared with their runs on Lightning."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

pytestmark = [
    pytest.mark.ecosystem,
    pytest.mark.skipif(not find_spec("pytorch_tabular"), reason="`make test-ecosystem` installs the libraries"),
]

LIBRARIES = ["forecasting", "neuralforecast", "tabular", "pruning", "cli"]
PROGRAMS = str(Path(__file__).with_name("programs.py"))
SWITCH = ["-m", "accel", "run", "--lightning"]
COMMANDS = {
    "lightning": [PROGRAMS, "cpu", *LIBRARIES],
    "accel": [*SWITCH, PROGRAMS, "cpu", *LIBRARIES],
    "hpu": [*SWITCH, "--simulate", "hpu", PROGRAMS, "gpu", "tabular"],
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each command's folder. One process runs all libraries, since their imports take longer than their fits."""
    folders, processes = {name: tmp_path_factory.mktemp(name) for name in COMMANDS}, []
    try:
        for name, folder in folders.items():
            with open(folder / "output", "w") as log:
                processes.append(
                    subprocess.Popen([sys.executable, *COMMANDS[name]], cwd=folder, stdout=log, stderr=log)
                )
        for process, folder in zip(processes, folders.values(), strict=True):
            assert process.wait() == 0, (folder / "output").read_text()
    finally:
        for process in processes:
            process.kill()
    return folders


def result(folder, library):
    found = torch.load(folder / f"{library}.pt")
    assert "error" not in found, found["error"]
    return found


def check(folder, reference, library):
    ours, theirs = result(folder, library), result(reference, library)
    assert "accel" in ours["bases"] and not {"lightning", "pytorch_lightning"} & set(ours["bases"])
    assert "accel" not in theirs["bases"]
    for key in ("predicted", "reloaded"):
        torch.testing.assert_close(ours[key], theirs[key], rtol=0, atol=1e-4)
    torch.testing.assert_close(ours["reloaded"], ours["predicted"])


@pytest.mark.parametrize("library", LIBRARIES)
def test_it_fits_saves_loads_and_predicts_as_on_lightning(runs, library):
    check(runs["accel"], runs["lightning"], library)


def test_a_request_for_a_gpu_trains_on_the_simulated_hpu(runs):
    check(runs["hpu"], runs["lightning"], "tabular")
    assert "Plan: 1 x hpu (simulated)" in (runs["hpu"] / "output").read_text()
