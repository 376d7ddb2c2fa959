"""`accel export` on the digits CNN, trained here and run on the software Vulkan driver."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from accel.cli import main
from accel.demos.digits import DigitsCNN, DigitsData
from accel.export.runner import run_file
from tests.manual import printed_arguments

pytestmark = pytest.mark.vgf


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    root = tmp_path_factory.mktemp("digits")
    assert main([*printed_arguments("docs/export.md", "accel fit"), f"trainer.default_root_dir={root}"]) == 0
    (path,) = root.rglob("*.ckpt")
    return path


@pytest.mark.parametrize(("quantize", "points"), [(None, 0), ("8x8", 1), ("16x8", 1), ("8x4", 3)])
def test_digits(checkpoint, quantize, points, capsys):
    words = " ".join(printed_arguments("docs/export.md", "accel export"))
    words = words.replace("--quantize 8x8", f"--quantize {quantize}" if quantize else "").split()
    assert main([*words, f"trainer.default_root_dir={checkpoint.parents[3]}", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["ran"], report["not_run_reason"]
    assert report["on_cpu"] == []
    assert report["calibration_batches"] == (32 if quantize else 0)
    assert os.listdir() == ["digits.pte"]

    images, labels = DigitsData().test_set.tensors
    with torch.no_grad():
        expected = DigitsCNN.load_from_checkpoint(checkpoint).eval()(images)
    actual = torch.cat([logits for (logits,) in run_file(Path("digits.pte"), [[part] for part in images.split(32)])])
    difference = (actual - expected).abs().max().item()
    before, after = (100 * (logits.argmax(-1) == labels).double().mean().item() for logits in (expected, actual))
    with capsys.disabled():  # The figures in docs/export.md.
        size = Path("digits.pte").stat().st_size
        print(f"\n{quantize or 'FP'}: {after:.2f}% (PyTorch {before:.2f}%), difference {difference:.2g}, {size} bytes")
    assert before > 95
    assert abs(before - after) <= points
    if quantize:
        assert 1e-4 < report["max_difference"] < report["max_output"] / 4
    else:
        assert max(difference, report["max_difference"]) < 1e-4


def test_from_an_unactivated_environment_stdout_holds_only_the_report(checkpoint):
    root = f"trainer.default_root_dir={checkpoint.parents[3]}"
    words = ["export", "digits", root, "data.batch_size=1", "--target", "vgf", "--ckpt", "last", "--no-run"]
    done = subprocess.run(
        [sys.executable, "-m", "accel", *words], env={**os.environ, "PATH": os.defpath}, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, f"Loading {checkpoint}\n")
    assert done.stdout.splitlines() == [
        "wrote model.pte (floating point) for inputs float32[1, 1, 8, 8]",
        "delegated 7 operators: convolution x2, relu x2, max_pool2d_with_indices, view_copy, linear",
        "on the CPU: none",
        "The file was not run: the run was turned off.",
    ]


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("--ckpt missing.ckpt", 2, "missing.ckpt does not exist"),
        ("--ckpt last", 2, "found no checkpoint"),
        ("--ckpt {} model.channels=4", 1, "does not fit the config's model"),
        ("--calibration-batches 4", 2, "goes with --quantize"),
    ],
)
def test_refusals(checkpoint, words, status, message, capsys):
    assert main(["export", "digits", "--target", "vgf", *(word.format(checkpoint) for word in words.split())]) == status
    assert message in capsys.readouterr().err
    assert os.listdir() == []


def test_a_failed_export_exits_1(monkeypatch, capsys):
    monkeypatch.setattr(DigitsCNN, "forward", lambda self, images: self.layers(images).sort().values)
    assert main(["export", "digits", "--target", "vgf"]) == 1
    out, err = capsys.readouterr()
    assert out == ""
    assert "initial weights" in err and "accel: error: sort " in err
    assert os.listdir() == []
