"""The production CUDA, XPU, HPU and MPS classes, and their optimizers, on simulated devices."""

import json
from functools import cache
from pathlib import Path

import pytest
from torch.utils import backend_registration

from tests.accelerators import simulated_cases
from tests.accelerators.substitution import run_python

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
        reason="this torch cannot simulate",
    ),
]


@cache
def failures(name):
    run_python("-m", simulated_cases.__name__, name)
    return json.loads(Path("failures.json").read_text())


@pytest.mark.parametrize(
    ("name", "case"), [(name, case) for name in simulated_cases.FACTS for case in simulated_cases.cases(name)]
)
def test_on_a_simulated_device(name, case):
    failure = failures(name)[case]
    assert failure is None, failure
