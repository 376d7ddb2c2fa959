"""The production CUDA, XPU, HPU and MPS classes, and their optimizers, on simulated devices."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
from torch.utils import backend_registration

from tests.accelerators import simulated_cases

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
        reason="this torch cannot simulate",
    ),
]


@cache
def failures(name):
    root = str(Path(__file__).parents[2])
    path = os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))
    subprocess.run(
        [sys.executable, "-m", simulated_cases.__name__, name], env=os.environ | {"PYTHONPATH": path}, check=True
    )
    return json.loads(Path("failures.json").read_text())


@pytest.mark.parametrize(
    ("name", "case"), [(name, case) for name in simulated_cases.FACTS for case in simulated_cases.cases(name)]
)
def test_on_a_simulated_device(name, case):
    failure = failures(name)[case]
    assert failure is None, failure
