import copy
import inspect
import json
import random
import threading
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn

import accel
from accel.errors import MisconfigurationException
from accel.operators import check
from accel.operators.watch import Watcher

X, LABELS = torch.ones(4, 4), torch.tensor([0, 1, 2, 3])


class Gamma(nn.Module):
    def forward(self, x):
        for _ in range(3):
            x = x.lgamma()
        return x


class Classifier(accel.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())

    def forward(self, x, mask=None):
        assert mask is None
        return self.layers(x)

    def training_step(self, batch, batch_idx):
        assert (batch_idx, self.trainer.world_size, self.current_epoch) == (0, 1, 0)
        loss = F.multi_margin_loss(self(batch[0]), batch[1])
        self.log_dict({"loss": loss})
        return loss


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(index for index, line in enumerate(lines) if text in line)}"


def test_a_finding_says_where_and_how_often():
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.ReLU(), Gamma()))
    report = check(model, X)
    first = report.findings[0]
    assert (first.op, first.verdict, first.module, first.count) == ("lgamma", "unlisted", "1.1", 3)
    assert first.location == line_of(Gamma.forward, "lgamma")
    assert [(finding.op, finding.module) for finding in report.findings[1:]] == [("linear", "0"), ("relu", "1.0")]
    assert report.problems == [first]
    assert json.loads(json.dumps(report.as_dict()))["ok"] is False


def test_paths_of_direct_calls_and_of_layers_made_on_the_spot():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.gamma = Gamma()

        def forward(self, x):
            return nn.Hardswish()(self.gamma.forward(x))

    assert [(f.op, f.module) for f in check(nn.Sequential(Model()), X).findings] == [
        ("lgamma", "0.gamma"),
        ("hardswish", "0"),
    ]


def test_hpu_checks_the_training_step_and_vgf_the_forward_pass():
    model = Classifier()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        (loss,) = check(model, (X, LABELS), "hpu").problems
    assert (loss.op, loss.module) == ("multi_margin_loss", "")
    assert loss.location == line_of(Classifier.training_step, "multi_margin_loss")
    assert [finding.op for finding in check(model, (X, LABELS), "vgf").findings] == ["linear", "batch_norm"]
    assert model._trainer is None
    assert "log" not in vars(model)


@pytest.mark.parametrize(
    ("asked", "used", "dtype"),
    [
        (None, "32-true", "fp32"),
        ("16-mixed", "bf16-mixed", "bf16"),
        (16, "bf16-mixed", "bf16"),
        ("16-true", "bf16-true", "bf16"),
        ("64-true", "32-true", "fp32"),
        ("auto", "bf16-mixed", "bf16"),
    ],
)
def test_precision_is_what_the_card_would_get(asked, used, dtype):
    model = nn.Linear(4, 4)
    report = check(model, X, precision=asked)
    assert (report.precision, report.findings[0].dtype) == (used, dtype)
    assert (f"-> {used}" in str(report)) == (asked is not None)
    assert (model.weight.dtype, torch.get_default_dtype()) == (torch.float32, torch.float32)


def test_a_float64_batch_is_narrowed_only_where_a_trainer_would():
    assert "fp64" not in {finding.dtype for finding in check(Classifier(), (X.double(), LABELS)).findings}
    assert check(nn.ReLU(), X.double()).problems[0].dtype == "fp64"


class Restless(accel.Module):
    """Changes all that a step can change."""

    automatic_optimization = False

    def __init__(self, fails):
        super().__init__()
        self.first, self.second, self.norm = nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.second.weight = self.first.weight
        self.lazy, self.frozen = nn.LazyLinear(4), nn.Dropout().eval()
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=4)
        self.generator, self.lock = torch.Generator(), threading.Lock()
        self.history, self.steps, self.fails = [], 0, fails

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

    def forward(self, x):
        assert self.second.weight is self.first.weight
        x += torch.randn(4, generator=self.generator) + torch.randn(4) + random.random() + np.random.rand()
        self.steps += 1
        self.history.append(self.norm(self.lazy(self.second(self.first(x)))))
        return self.history[-1]

    def training_step(self, batch):
        logits = self(batch[0])
        self.accuracy(logits, batch[1])
        with self.toggled_optimizer(self.optimizers()):
            self.manual_backward(F.cross_entropy(logits, batch[1]))
            self.optimizers().step()
        if self.fails:
            raise KeyError("the user's own")


@pytest.mark.parametrize("options", [{}, {"precision": "bf16-true"}, {"target": "vgf"}, {"fails": True}], ids=str)
def test_everything_is_left_as_found(options):
    options = dict(options)
    model, x = Restless(options.pop("fails", False)), X.clone()
    weight = model.first.weight
    weight.grad = torch.full_like(weight, 7)
    before = copy.deepcopy({key: value for key, value in model.state_dict().items() if "lazy" not in key})
    states = torch.get_rng_state(), model.generator.get_state(), random.getstate(), np.random.get_state()

    if model.fails:
        with pytest.raises(KeyError, match="the user's own"):
            check(model, (x, LABELS), **options)
    else:
        operators = {finding.op for finding in check(model, (x, LABELS), **options).findings}
        assert "linear" in operators
        assert "addcdiv_" not in operators  # Adam's own work.

    torch.testing.assert_close({key: model.state_dict()[key] for key in before}, before, rtol=0, atol=0)
    assert model.first.weight is model.second.weight is weight
    assert (weight.grad == 7).all() and model.first.bias.grad is None
    assert (model.training, model.frozen.training, model.dtype) == (True, False, torch.float32)
    assert (model.history, model.steps, model.accuracy.update_count, int(model.accuracy.tp.sum())) == ([], 0, 0, 0)
    assert torch.equal(x, X)
    assert torch.equal(torch.get_rng_state(), states[0]) and torch.equal(model.generator.get_state(), states[1])
    assert random.getstate() == states[2]
    np.testing.assert_equal(np.random.get_state(), states[3])
    assert model.lazy(torch.ones(1, 9)).shape == (1, 4)  # It is still free to take any width.


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_weight_norm(wrap):
    report = check(wrap(nn.Linear(4, 4)), X)
    assert [(finding.op, finding.verdict) for finding in report.findings] == [
        ("weight_norm", "supported"),
        ("linear", "supported"),
    ]


def test_forms_of_the_example():
    model = nn.Bilinear(4, 4, 1)
    for example in ((X, X), [X, X], {"input2": X, "input1": X}):
        assert [finding.op for finding in check(model, example).findings] == ["bilinear"]
    assert check(Classifier(), {"x": X, "labels": LABELS}, "vgf").ok
    with torch.inference_mode():
        assert check(nn.Linear(4, 4), torch.ones(1, 4)).ok


@pytest.mark.slow
def test_a_compiled_model_is_checked_eagerly():
    (finding,) = check(torch.compile(Gamma()), X).findings
    assert (finding.op, finding.count) == ("lgamma", 3)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("make_model", "example", "options", "message"),
    [
        (nn.ReLU, X, {"target": "HPU"}, "Did you mean 'hpu'"),
        (nn.ReLU, X, {"quantize": "8x8"}, "Only the vgf target"),
        (nn.ReLU, X, {"target": "vgf", "quantize": "4x4"}, "8x8, 16x8, 8x4"),
        (nn.ReLU, X, {"target": "vgf", "precision": "bf16"}, "cast the model"),
        (nn.ReLU, X, {"precision": "fp8"}, "precision='fp8'"),
        (nn.ReLU, (X, X), {}, r"does not fit ReLU.forward\(input\)"),
        (accel.Module, X, {"target": "vgf"}, "has no `forward`"),
        (lambda: torch.relu, X, {}, "must be a torch.nn.Module"),
        (lambda: nn.Sequential(torch.jit.script(nn.ReLU())), X, {}, "TorchScript hides"),
    ],
)
def test_bad_arguments(make_model, example, options, message):
    with pytest.raises(MisconfigurationException, match=message):
        check(make_model(), example, **options)


def test_the_report_fits_a_screen_with_problems_first():
    names = ["lgamma", "digamma", "i0", "deg2rad", "rad2deg", "angle", "isreal", "msort", "nanmean", "argwhere"]

    class Bad(nn.Module):
        def forward(self, x):
            return [getattr(torch, name)(x.relu()) for name in names]

    report = check(nn.Sequential(Gamma(), Gamma(), Bad()), X)
    lines = str(report).splitlines()
    assert len(lines) <= 24
    assert lines[0] == "Gaudi operator table at 32-true: 11 problems"
    assert lines[1] == "unlisted  Tensor.lgamma (fp32) has no row"
    assert lines[2].strip().startswith("6 calls in 0 at ") and lines[2].endswith("and 1 other place")
    assert "and 3 more" in lines[-3]
    assert len(report.problems) == 12


def test_a_watcher_sees_only_its_device_and_only_the_model():
    model = nn.Sequential(nn.Linear(4, 4), Gamma())
    optimizer = torch.optim.AdamW(model.parameters())
    here, elsewhere = Watcher("hpu", "cpu"), Watcher("hpu", "hpu")
    for _ in range(2):
        with here, elsewhere:
            model(X).mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    assert elsewhere.report().findings == []
    assert [(finding.op, finding.module, finding.count) for finding in here.report().findings] == [
        ("lgamma", "1", 6),
        ("linear", "0", 2),
        ("mean", "", 2),
    ]
