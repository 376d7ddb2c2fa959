import gc
import itertools
import multiprocessing
import os
import sys
from collections import Counter
from contextlib import suppress

import pytest
import torch

# A long file that starts last leaves the other workers idle. `--durations` shows which these are.
LONGEST = (
    "tests/test_docs.py",
    "tests/strategies/test_sharding.py",
    "tests/strategies/test_numbers.py",
    "tests/examples/test_finetune.py",
    "tests/distributed/test_failures.py",
    "tests/cli/test_devices.py",
    "tests/cli/test_verify.py",
    "tests/estimate/test_peaks.py",
    "tests/migration/test_programs.py",
    "tests/simulation/test_matrix.py",
    "tests/trainer/test_compiled_step.py",
    "tests/estimate/test_simulated.py",
    "tests/distributed/test_launch.py",
    "tests/testing/test_conformance.py",
    "tests/weights/test_many_ranks.py",
    "tests/cli/test_stages.py",
    "tests/testing/test_verify.py",
    "tests/simulation/test_device.py",
    "tests/engine/test_two_ranks.py",
    "tests/trainer/test_differential.py",
    "tests/test_wheel.py",
)
# These test how a process ends, so theirs end as a user's do. See scripts/spare_gc.py.
ABOUT_ENDING = (
    *("tests/distributed/", "tests/cluster/", "tests/checkpoint/", "tests/loggers/"),
    *("tests/simulation/test_simulate.py", "tests/migration/test_run.py", "tests/cli/test_stages.py"),
)


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would start the files with the most tests first.
    # The models are tiny, and tests run side by side: more threads only fight over the cores.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)
    # Some libraries report home, or look for a cloud's credentials, as soon as they are used.
    os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", WANDB_ERROR_REPORTING="false", AWS_EC2_METADATA_DISABLED="true")
    # Without bytecode on disk, each of hundreds of processes compiles what it imports.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    os.environ["ACCEL_TEST_SPARE_GC"] = "imports exit"
    if "forkserver" in multiprocessing.get_all_start_methods():  # From Python 3.14, a loader's workers start this way.
        multiprocessing.set_forkserver_preload(["__main__", "pytest", "torch"])
    # With more ranks than cores, gloo's socket thread wakes, displaces the thread that holds its lock, and spins.
    # Under this policy, which children inherit, a thread that wakes displaces no other.
    if hasattr(os, "SCHED_BATCH"):
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        tests = Counter(item.path for item in items)
        places = {config.rootpath / name: place for place, name in enumerate(LONGEST)}
        items.sort(key=lambda item: (places.get(item.path, len(places)), -tests[item.path], item.path))


def pytest_collection_finish():
    gc.freeze()  # All libraries are imported by now, and each full collection would walk them.


def pytest_runtest_setup(item):
    os.environ["ACCEL_TEST_SPARE_GC"] = "imports" if item.nodeid.startswith(ABOUT_ENDING) else "imports exit"
    for name in ("cuda", "xpu", "hpu", "mps"):
        if item.get_closest_marker(name):
            from accel import accelerators

            if not getattr(accelerators, f"{name.upper()}Accelerator").is_available():
                pytest.skip(f"no {name} device")


@pytest.fixture(scope="module")
def _folders(request, tmp_path_factory):
    parent = tmp_path_factory.mktemp(request.path.stem)
    return (parent / f"{request.path.stem}_{number}" for number in itertools.count())


@pytest.fixture
def tmp_path(_folders):
    """pytest's has thousands of siblings, each of which `verify` and `estimate` would link to on every call."""
    (folder := next(_folders)).mkdir()
    return folder


@pytest.fixture(autouse=True)
def _work_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
