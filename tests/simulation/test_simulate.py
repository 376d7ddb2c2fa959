import json
import os
from pathlib import Path

import pytest

import accel
from accel.errors import MisconfigurationException
from tests.simulation.isolated import needs_simulation, python

SCRIPT = """\
import sys, torch, accel
torch.ones(1, requires_grad=True).backward()
torch.xpu.is_available, torch.xpu.device_count = lambda: True, lambda: 1
accel.simulate(" HPU:2 ")
accel.simulate("hpu", devices=2)
try:
    accel.simulate("xpu")
except ValueError as error:
    print(error)
weight = torch.nn.Parameter(torch.ones(2**18, device="hpu"))
optimizer = torch.optim.SGD([weight], lr=0.1)
for _ in range(3):
    loss = torch.special.i0e(weight).sum()
    loss.backward()
    optimizer.step()
    loss.item()
"""


@pytest.mark.parametrize(
    ("request_", "devices", "message"),
    [
        ("hpuu", 1, "Did you mean 'hpu'"),
        ("cpu", 1, "Choose from cuda, hpu, mps, xpu"),
        (None, 1, "Choose from"),
        ("hpu:", 1, "NAME:COUNT"),
        ("hpu:two", 1, "NAME:COUNT"),
        ("hpu:2", 3, "disagree"),
        ("hpu:0", 1, "1 to 8"),
        ("hpu", 9, "1 to 8"),
        ("cuda", True, "1 to 64"),
        ("cuda", "2", "1 to 64"),
        ("mps", 2, "must be 1"),
    ],
)
def test_a_bad_request_changes_nothing(request_, devices, message):
    with pytest.raises(MisconfigurationException, match=message):
        accel.simulate(request_, devices)
    assert "ACCEL_SIMULATE" not in os.environ


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("ACCEL_SIMULATE", "tpu")
    with pytest.raises(MisconfigurationException, match="ACCEL_SIMULATE=tpu: Cannot simulate"):
        accel.Trainer()


@needs_simulation
def test_a_script_is_told_what_is_simulated_and_ends_with_the_report():
    Path("train.py").write_text(SCRIPT)
    run = python("train.py")
    assert run.returncode == 0, run.stderr
    assert "already simulates hpu:2" in run.stdout
    assert run.stderr.count("Simulating hpu:2 on the CPU") == 1
    assert "takes the place of this machine's real xpu" in run.stderr
    report = run.stderr.partition("Simulated hpu report")[2]
    assert 2 <= float(report.partition("peak device memory: ")[2].split()[0]) < 16  # The weight is 1 MiB.
    assert "host syncs per step: 1 (median of 3 optimizer steps; 3 syncs in all)" in report
    assert "3  train.py:16  item()" in report
    assert "i0e (fp32) has no row" in report and "train.py:13" in report


@needs_simulation
@pytest.mark.slow
def test_the_variable_labels_the_device_list():
    run = python("-m", "accel", "devices", "--json", ACCEL_SIMULATE="xpu:3")
    rows = [(row["name"], row["available"], row["count"]) for row in json.loads(run.stdout) if row["simulated"]]
    assert rows == [("xpu", True, 3)]
    assert "report" not in run.stderr


@needs_simulation
@pytest.mark.slow
def test_another_plug_in_is_not_displaced():
    run = python("-c", "import torch, accel; torch.utils.rename_privateuse1_backend('npu'); accel.simulate('cuda')")
    assert "the npu plug-in is loaded" in run.stderr
