"""A simulated device is permanent, so its tests run in a subprocess: one for each test file and setting."""

import importlib
import json
import os
import subprocess
import sys
import tempfile
import traceback
from functools import cache
from pathlib import Path

import pytest
import torch
from torch.utils import backend_registration

import accel

ALL = ("cuda", "xpu", "mps", "hpu")
ROOT = Path(__file__).parents[2]

needs_simulation = pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"), reason="needs torch 2.10"
)


def simulated(*settings):
    """Runs `function(device_type)` under each "NAME[:COUNT][+lazy][+ranks]"; with +ranks, in COUNT processes."""

    def decorate(function):
        @needs_simulation
        @pytest.mark.parametrize("setting", settings)
        def test(setting):
            if failure := _failures(function.__module__, setting)[function.__name__]:
                pytest.fail(failure, pytrace=False)

        test.case = function, settings
        return test

    return decorate


def python(*arguments, cwd=None, **variables):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **variables}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True, timeout=550)


@cache
def _failures(module, setting):
    with tempfile.TemporaryDirectory() as folder:
        lazy = str(int("+lazy" in setting))
        run = python("-m", __name__, module, setting, cwd=folder, PT_HPU_LAZY_MODE=lazy)
        assert run.returncode == 0, run.stderr
        ranks = [json.loads(file.read_text()) for file in Path(folder).glob("failures*.json")]
    return {name: "".join(rank[name] for rank in ranks) for name in ranks[0]}


def _run_cases(rank, module, setting):
    home, failures = Path.cwd(), {}
    if "+ranks" in setting:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=os.environ["ACCEL_SIMULATE"][-1])
    for name, test in list(vars(importlib.import_module(module)).items()):
        function, settings = getattr(test, "case", (None, ())) if name.startswith("test_") else (None, ())
        if setting in settings:
            (home / name).mkdir(exist_ok=True)
            os.chdir(home / name)
            torch.manual_seed(0)
            try:
                function(torch._C._get_privateuse1_backend_name())
                failures[name] = ""
            except (Exception, pytest.fail.Exception):
                failures[name] = traceback.format_exc()
    (home / f"failures{rank}.json").write_text(json.dumps(failures))


if __name__ == "__main__":
    request = sys.argv[2].partition("+")[0]
    accel.simulate(request)
    if "+ranks" in sys.argv[2]:
        torch.multiprocessing.spawn(_run_cases, tuple(sys.argv[1:]), nprocs=int(request[-1]))
    else:
        _run_cases(0, *sys.argv[1:])
