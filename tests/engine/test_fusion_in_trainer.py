from functools import partial
from pathlib import Path

import pytest
import torch

from tests import toys
from tests.accelerators.substitution import PRECISIONS, Awkward, assert_matches_unfused, assert_resumes, fit, run_python


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("optimizer", ["Adam", "AdamW"])
def test_fused_matches_unfused(optimizer, precision):
    trainer = assert_matches_unfused("cpu", precision, optimizer, eps=1e-4)
    assert all(group["fused"] for group in trainer.optimizers[0].param_groups)


def test_the_substitution_is_said_once_and_stands_in_the_plan(capsys):
    trainer = fit(Awkward("AdamW"), accelerator="cpu")
    (change,) = trainer.plan.changes
    assert change.used == "AdamW(fused=True)"
    assert capsys.readouterr().err.count(str(change)) == 1


def test_sgd_is_not_fused():
    trainer = fit(Awkward("SGD", momentum=0.9), accelerator="cpu")
    assert not trainer.plan.changes and not trainer.optimizers[0].param_groups[0]["fused"]


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("second", [True, False])
def test_resume_between_fused_and_unfused(first, second):
    arguments = [{"accelerator": "cpu", "fused_optimizers": fused} for fused in (first, second)]
    assert_resumes(*arguments, "AdamW", atol=0 if first == second else 2e-6)


SHARDED = """
import torch
from tests.accelerators.substitution import Awkward, fit, weights

ends = []
for fused in (False, True):
    model = Awkward("AdamW")
    trainer = fit(model, accelerator="cpu", devices=2, strategy="fsdp", fused_optimizers=fused, max_epochs=2)
    for group in trainer.optimizers[0].param_groups:
        assert bool(group["fused"]) is fused and hasattr(group["params"][0], "device_mesh")
    ends.append(weights(model))
assert (ends[0] - weights(Awkward("AdamW"))).abs().min() > 1e-3
torch.testing.assert_close(*ends, atol=2e-6, rtol=0)
"""


@pytest.mark.slow
def test_fused_matches_unfused_on_shards():
    Path("train.py").write_text(SHARDED)  # The head has one row, so rank 1's shard of it is empty.
    run_python("train.py")


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("options", [{}, {"maximize": True}, {"amsgrad": True}, {"lr": torch.tensor(0.01)}], ids=str)
def test_the_trainers_step_is_bit_equal_to_torchs_fused_step(kind, options):
    def build(parameters, **more):
        first, *others = parameters
        return kind([{"params": first, "eps": 1e-3}, {"params": others}], weight_decay=0.1, **options, **more)

    expected = toys.plain_fit(toys.Regression(partial(build, fused=True)), toys.loader())
    toys.assert_same_weights(toys.fitted(toys.Regression(build), toys.loader()), expected)


@pytest.mark.parametrize("watch", ["hook", "patch"])
def test_what_watches_the_optimizer_sees_every_step(watch):
    seen = []

    def build(parameters):
        optimizer = torch.optim.AdamW(parameters)
        step = optimizer.step
        if watch == "hook":
            optimizer.register_step_post_hook(lambda *_: seen.append(watch))
        else:
            optimizer.step = lambda: seen.append(step())
        return optimizer

    toys.fitted(toys.Regression(build), toys.loader())
    assert len(seen) == 5
