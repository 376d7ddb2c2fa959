"""Against the real toolchain and a software Vulkan driver."""

import json
import logging
import os
from pathlib import Path

import pytest
import torch
from torch import nn

from accel.errors import MisconfigurationException
from accel.export import ExportError, to_vgf
from accel.export.runner import run_file

pytestmark = pytest.mark.vgf


class Head(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def linear_then(function):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), Head(function))


X = torch.linspace(-1, 1, 8).reshape(2, 4)


def test_the_report_says_what_stays_on_the_cpu_and_why(capfd):
    handlers, converter = list(logging.root.handlers), os.getenv("MODEL_CONVERTER_PATH")
    report = to_vgf(linear_then(lambda x: x.relu().argmax(-1)), X, "model.pte")
    assert [placement.op for placement in report.delegated] == ["linear", "relu"]
    (argmax,) = report.on_cpu
    assert (argmax.op, argmax.module) == ("argmax", "1")
    assert argmax.location.startswith(__file__) and "int64" in argmax.reason
    assert (report.ran, report.max_difference, report.inputs) == (True, 0, ["float32[2, 4]"])
    assert argmax.reason in str(report)
    assert json.loads(json.dumps(report.as_dict()))["on_cpu"][0]["op"] == "argmax"
    assert os.listdir() == ["model.pte"]
    assert capfd.readouterr() == ("", "")
    assert (logging.root.handlers, logging.root.manager.disable) == (handlers, 0)
    assert os.getenv("MODEL_CONVERTER_PATH") == converter


def test_keyword_inputs_and_several_outputs_and_the_model_is_left_alone():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(4, 4), nn.Dropout())

        def forward(self, x, y):
            return {"difference": self.layers(x) - y, "masked": (x * 2).masked_fill(y > 0, -torch.inf)}

    model = Model()
    state = torch.get_rng_state()
    report = to_vgf(model, {"y": X.T.contiguous().T, "x": X * 3}, Path("model.pte"))
    assert report.max_difference < 1e-5 < report.max_output < 100
    assert model.training
    assert torch.equal(torch.get_rng_state(), state)


def test_bfloat16_is_delegated():
    report = to_vgf(linear_then(torch.relu).bfloat16(), X.bfloat16(), "model.pte")
    assert (len(report.delegated), report.on_cpu) == (2, [])
    assert report.max_difference < 0.02


def test_calibration_sets_the_ranges():
    model = linear_then(torch.relu)
    report = to_vgf(model, X, "model.pte", quantize="8x8", calibration=iter([X, X * 50, X[:1]]))
    assert report.calibration_batches == 2
    ((actual,),) = run_file(Path("model.pte"), [[X * 50]])
    torch.testing.assert_close(actual, model(X * 50), atol=1.0, rtol=0)  # The example's own range ends near 1.
    assert report.max_difference > 0
    with pytest.raises(MisconfigurationException, match="None of the 1 calibration batches"):
        to_vgf(model, X, "model.pte", quantize="8x8", calibration=[X[:1]])


@torch.library.custom_op("accel_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


@torch.library.custom_op("accel_tests::thrice", mutates_args=())
def thrice(x: torch.Tensor) -> torch.Tensor:
    return x * 3


thrice.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    ("model", "example", "message"),
    [
        (linear_then(torch.relu).double(), X.double(), r"No operator was delegated.*\n.*float64"),
        (nn.Identity(), X, "No operator was delegated"),
        (linear_then(lambda x: x.sort().values), X, r"sort in 1 at .*test_vgf.py:\d+ .*no CPU kernel"),
        (linear_then(lambda x: x if x.sum() > 0 else -x), X, r"on __bool__ at .*test_vgf.py:\d+"),
        (linear_then(twice), X, "twice"),
        (linear_then(thrice), X, "thrice"),
        (nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), X, "on convolution, which .*batch_norm"),
    ],
    ids=["float64", "empty", "sort", "branch", "untraceable", "custom", "backend"],
)
def test_a_failure_names_the_operator_and_keeps_the_old_file(model, example, message):
    Path("model.pte").write_bytes(b"old")
    with pytest.raises(ExportError, match=message):
        to_vgf(model, example, "model.pte", run=False)
    assert os.listdir() == ["model.pte"]
    assert Path("model.pte").read_bytes() == b"old"


@pytest.mark.parametrize("missing", ["VK_DRIVER_FILES", "LD_LIBRARY_PATH"])
def test_without_a_driver_the_file_is_written_and_not_run(missing, monkeypatch):
    monkeypatch.setenv("VK_DRIVER_FILES", os.path.abspath("none.json"))
    monkeypatch.setenv(missing, os.path.abspath("none"))
    report = to_vgf(linear_then(torch.relu), X, "model.pte")
    assert (report.ran, report.max_difference) == (False, None)
    assert "The file was not run: " in str(report) and "Vulkan driver" in str(report)
    assert Path("model.pte").read_bytes()[4:6] == b"ET"


def test_a_file_that_fails_on_the_driver_is_an_error():
    Path("model.pte").write_bytes(b"not a program" * 10)
    with pytest.raises(ExportError, match="failed on the Vulkan driver"):
        run_file(Path("model.pte"), [[X]])
