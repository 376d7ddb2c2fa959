import json
import os
import sys
from pathlib import Path

import pytest

from accel.cli import main

PROJECT = """
import torch, accel
from torch.utils.data import DataLoader

class Model(accel.Module):
    def configure_model(self):
        self.layer = torch.nn.Linear(self.trainer.datamodule.width, 4)

    def training_step(self, batch, batch_idx):
        print("chatter")
        assert self.trainer.estimated_stepping_batches == 6
        return self.layer(batch["x"]).expm1().mean()

    def on_train_end(self):
        open("weights.pt", "w")

class Data(accel.DataModule):
    def __init__(self, samples: int = 4):
        self.samples = samples

    def setup(self, stage):
        assert stage == "fit"
        self.width = 3

    def train_dataloader(self):
        return DataLoader(torch.ones(self.samples, self.width), batch_size=2)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return {"x": batch}
"""
CONFIG = """
trainer: {accelerator: hpu, devices: 8, num_nodes: 2, strategy: hccl, max_epochs: 3}
model: {class_path: checked_project.Model}
data: {class_path: checked_project.Data}
"""


@pytest.fixture
def project(monkeypatch):
    Path("checked_project.py").write_text(PROJECT)
    Path("run.yaml").write_text(CONFIG)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("checked_project", None)


def test_a_gaudi_config_is_checked_without_a_card(project, capsys):
    assert main(["check", "run.yaml", "--target", "hpu"]) == 0
    assert capsys.readouterr().out.startswith("Gaudi operator table at 32-true: no problems")

    assert main(["check", "run.yaml", "--target", "hpu", "trainer.precision=16-mixed", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert (report["ok"], report["precision"], report["changes"][0]["requested"]) == (False, "bf16-mixed", "16-mixed")
    assert report["findings"][0] == {
        "op": "expm1",
        "dtype": "bf16",
        "verdict": "dtype",
        "module": "",
        "location": f"{Path('checked_project.py').resolve()}:12",
        "count": 1,
        "remedy": "runs in fp32",
        "call": "torch.Tensor.expm1",
        "row": "torch.Tensor.expm1",
        "library": None,
    }
    assert set(os.listdir()) - {"__pycache__"} == {"checked_project.py", "run.yaml"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "--target"),
        ("--target tpu", "invalid choice"),
        ("--target hpu --quantize 8x8", "Only the vgf target"),
        ("--target vgf", "Model has no `forward`"),
        ("--target hpu data=null", "no data"),
        ("--target hpu data.samples=0", "gives no batch"),
    ],
)
def test_bad_usage(project, capsys, words, message):
    assert main(["check", "run.yaml", *words.split()]) == 2
    out, err = capsys.readouterr()
    assert out == ""
    assert message in err


ATTENTION = "scaled_dot_product_attention"


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("digits --target hpu", set()),
        ("digits --target hpu trainer.precision=bf16-mixed", set()),
        ("digits --target vgf", {"flatten"}),
        ("digits --target vgf --quantize 8x4", {"flatten", "max_pool2d"}),
        ("text --target hpu", {ATTENTION}),
        ("text --target hpu trainer.precision=bf16-mixed", {ATTENTION}),
        ("text --target vgf", {ATTENTION, "arange", "reshape", "chunk"}),
    ],
)
def test_the_demos_show_what_the_docs_list(capsys, words, expected):
    assert main(["check", *words.split(), "--json"]) == (1 if expected else 0)
    findings = json.loads(capsys.readouterr().out)["findings"]
    assert {finding["op"] for finding in findings if finding["verdict"] != "supported"} == expected
    assert ("cross_entropy" in {finding["op"] for finding in findings}) == ("hpu" in words)
