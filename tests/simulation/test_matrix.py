"""Each strategy, precision and kind of optimizer trains to plain PyTorch's weights, or is refused before a step."""

import json
from pathlib import Path

import pytest

from tests.simulation.isolated import needs_simulation, python

pytestmark = [pytest.mark.slow, needs_simulation]
SHARDING = ("fsdp", "fsdp_cpu_offload", "model_parallel")
RUNS = {
    "cuda": (*SHARDING, "ddp"),
    "xpu": (*SHARDING, "ddp", "ccl"),
    "hpu": (*SHARDING, "ddp", "hccl"),
    "mps": (),
}


def expected(name, devices, strategy, precision, optimizer):
    if strategy not in RUNS[name] and (strategy, devices) != ("single_device", 1):
        return "refused by the Plan"
    is_scaled = precision == "16-mixed" and name != "hpu"
    if optimizer == "LBFGS" and (is_scaled or strategy in SHARDING):
        return "refused by the Plan"
    if optimizer == "TwoPasses" and is_scaled:  # Only its first step shows that it calls the closure twice.
        return "refused before a step"
    return "trains"


@pytest.mark.parametrize(("name", "devices"), [(name, 1) for name in RUNS] + [("cuda", 2), ("xpu", 2), ("hpu", 2)])
def test_it_trains_or_is_refused(name, devices):
    run = python("-m", "tests.simulation.matrix", devices, ACCEL_SIMULATE=f"{name}:{devices}")
    assert run.returncode == 0, run.stderr[-4000:]
    for rank in range(devices):
        outcomes = json.loads(Path(f"outcomes{rank}.json").read_text())
        assert outcomes == {case: expected(name, devices, *case.split()) for case in outcomes}
