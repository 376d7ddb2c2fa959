"""Well-known models show the findings that docs/operators.md lists, and no others."""

import json

import pytest
import torch
from torch import nn

from accel.cli import main
from accel.operators import check


def problems(model, example, target, **options):
    report = check(model, example, target, **options)
    assert len(report.findings) > len(report.problems)
    return {f"{finding.op} {finding.dtype} {finding.verdict}" for finding in report.problems}


def test_mlp():
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 2))
    for precision in ("32-true", "bf16-mixed", "bf16-true"):
        assert problems(model, torch.ones(2, 4), "hpu", precision=precision) == set()
    for quantize in (None, "8x8", "8x4"):
        assert problems(model, torch.ones(2, 4), "vgf", quantize=quantize) == set()


def test_the_shipped_configs(capsys):
    pytest.importorskip("sklearn")

    def found(*words):
        status, findings = main(["check", *words, "--json"]), json.loads(capsys.readouterr().out)["findings"]
        ops = {finding["op"] for finding in findings if finding["verdict"] != "supported"}
        assert status == bool(ops)
        return ops

    assert found("digits", "--target=hpu") == set()
    assert found("digits", "--target=vgf") == {"flatten"}
    for quantize in ("8x8", "8x4"):
        assert found("digits", "--target=vgf", "--quantize", quantize) == {"flatten", "max_pool2d"}
    assert found("text", "--target=hpu") == {"scaled_dot_product_attention"}
    assert found("text", "--target=vgf") == {"scaled_dot_product_attention", "reshape", "chunk", "arange"}


@pytest.mark.slow
def test_resnet_50():
    from transformers import ResNetConfig, ResNetForImageClassification

    model, images = ResNetForImageClassification(ResNetConfig()), torch.ones(2, 3, 32, 32)
    assert problems(model, images, "hpu") == set()
    assert problems(model, images, "hpu", precision="bf16-mixed") == set()
    assert problems(model, images, "vgf") == {"flatten fp32 unlisted"}
    labelled = {"pixel_values": images, "labels": torch.tensor([0, 1])}
    assert {problem.split()[0] for problem in problems(model, labelled, "hpu")} == {"view"}


@pytest.mark.slow
def test_distilgpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    model, tokens = GPT2LMHeadModel(GPT2Config(n_layer=6)), torch.arange(8)[None]
    batch = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}
    always = {"view int64 dtype", "pad int64 dtype", "sum bool dtype", "is_nonzero bool dtype"}
    assert problems(model, batch, "hpu") == {*always, "scaled_dot_product_attention fp32 unlisted"}
    assert problems(model, batch, "hpu", precision="bf16-mixed") == {
        *always,
        "scaled_dot_product_attention bf16 unlisted",
        "view bf16 dtype",
    }
    assert problems(model, batch, "vgf") == {
        *(f"{op} fp32 unlisted" for op in ("scaled_dot_product_attention", "cross_entropy", "reshape")),
        *(f"{op} int64 dtype" for op in ("__getitem__", "add", "arange", "eq", "pad", "unsqueeze", "view")),
        *("to bool unlisted", "is_nonzero bool unlisted", "tanh fp32 dtype", "view fp32 dtype", "sum bool dtype"),
    }


@pytest.mark.slow
def test_a_librarys_problems_are_one_line_after_the_users_own():
    transformers = pytest.importorskip("transformers")

    class Gated(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.body = transformers.GPT2Model(transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=2))

        def forward(self, tokens):
            hidden = self.body(tokens, attention_mask=tokens > 0).last_hidden_state.bfloat16()
            return torch.nn.functional.glu(hidden.view(-1, 8))

    report = check(Gated(), torch.tensor([[0, 1, 2]]), precision="bf16-mixed")
    assert [(one.op, one.library) for one in report.problems[:2]] == [("glu", None), ("view", None)]
    assert {one["library"] for one in report.as_dict()["findings"][2 : len(report.problems)]} == {"transformers"}
    lines = str(report).splitlines()
    assert "2 problems in your code" in lines[0] and "F.glu" in lines[1] and len(lines) == 8
    assert lines[5].startswith("library   transformers: ") and "F.scaled_dot_product_attention (bf16)" in lines[5]
