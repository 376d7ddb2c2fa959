"""New hardware with no edit to accel: the example package, and a vendor's torch plug-in with and without it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from tests.manual import printed_arguments

EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin"
CORES = psutil.Process().cpu_affinity() if hasattr(psutil.Process, "cpu_affinity") else []
SHORT = ("trainer.max_steps=3", "trainer.limit_val_batches=1")
needs_two_cores = pytest.mark.skipif(len(CORES) < 2, reason="needs two cores to pin processes to")


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    source = shutil.copytree(EXAMPLE, folder / "source")  # pip builds inside the source folder.
    options = ["--no-build-isolation", "--no-deps", "--no-index", "--target", folder / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
    return folder / "site"


@pytest.fixture(scope="module")
def vendor(tmp_path_factory):
    if torch.__version__ < (2, 10):
        pytest.skip("a device written in Python needs torch 2.10")
    folder = tmp_path_factory.mktemp("vendor")
    shutil.copy(Path(__file__).with_name("vendor_npu.py"), folder)
    (folder / "vendor_npu-1.dist-info").mkdir()
    (folder / "vendor_npu-1.dist-info" / "METADATA").write_text("Name: vendor_npu\nVersion: 1\n")
    (folder / "vendor_npu-1.dist-info" / "entry_points.txt").write_text("[torch.backends]\nnpu = vendor_npu:load\n")
    return folder


def accel(*arguments, installed):
    return python("-m", "accel", *arguments, installed=installed)


def python(*arguments, installed):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [*installed, EXAMPLE.parents[1]]))}
    process = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process


def trained_weights():
    (path,) = Path().rglob("*.ckpt")
    checkpoint = torch.load(path)
    path.unlink()
    assert checkpoint["global_step"] == 3
    return checkpoint["state_dict"]


@pytest.mark.slow
@needs_two_cores
def test_the_example_trains_from_yaml(example):
    process = accel(*printed_arguments("docs/new-hardware.md", "cores.yaml"), *SHORT, installed=[example])
    assert "2 x cores, strategy pinned over gloo" in process.stderr
    for rank in (0, 1):
        assert f"Rank {rank} runs on cores [{CORES[rank]}]" in process.stderr
    pinned = trained_weights()
    accel("fit", "text", "trainer.accelerator=cpu", "trainer.devices=2", *SHORT, installed=[])
    torch.testing.assert_close(pinned, trained_weights())


@pytest.mark.slow
def test_installing_the_example_does_not_change_auto(example):
    with_it, without = (accel("plan", "text", "--json", installed=paths).stdout for paths in ([example], []))
    assert json.loads(with_it) == json.loads(without)


@pytest.mark.slow
def test_a_backend_that_torch_knows_is_found_with_no_code(vendor):
    process = accel("fit", "text", "trainer.precision=auto", *SHORT, installed=[vendor])
    assert "2 x npu, strategy ddp over npuccl, precision 32-true" in process.stderr
    assert all(weight.is_cpu and weight.isfinite().all() for weight in trained_weights().values())


@pytest.mark.slow
def test_the_example_tunes_that_backend(example, vendor):
    process = accel("fit", "text", "trainer.precision=auto", "trainer.devices=1", *SHORT, installed=[example, vendor])
    assert "1 x npu, strategy single_device, precision bf16-mixed" in process.stderr


def test_tuning_takes_at_most_fifteen_lines():
    assert len((EXAMPLE / "accel_example" / "npu.py").read_text().splitlines()) <= 15


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "packages"),
    [pytest.param("cores", ["example"], marks=needs_two_cores), ("npu", ["vendor"]), ("npu", ["example", "vendor"])],
)
def test_it_passes_the_conformance_kit(name, packages, request):
    installed = [request.getfixturevalue(package) for package in packages]
    program = f"import accel.testing; accel.testing.check_accelerator({name!r})"
    assert "Skipped" not in python("-c", program, installed=installed).stderr


@pytest.mark.slow
def test_ties_and_missing_generator_state_on_a_plugins_device(vendor):
    run = python(Path(__file__).with_name("on_vendor_npu.py"), installed=[vendor])
    assert run.stderr.count("The npu backend has no generator state to save") == 3
    assert "Skipped the rng check: it has no generator state" in run.stderr
