"""What is refused before the toolchain is needed."""

import os
from importlib.util import find_spec

import pytest
import torch
from torch import nn

from accel.errors import MisconfigurationException
from accel.export import to_vgf


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("last.ckpt", {}, "ends in .pte"),
        ("folder.pte", {}, "must be a file"),
        ("missing/model.pte", {}, "missing does not exist"),
        ("s3://bucket/model.pte", {}, "only local paths"),
        ("model.pte", {"quantize": "int8"}, "8x8, 16x8, 8x4"),
        ("model.pte", {"calibration": []}, "Only a quantized export"),
    ],
)
def test_bad_arguments(path, options, message):
    os.mkdir("folder.pte")
    with pytest.raises(MisconfigurationException, match=message):
        to_vgf(nn.ReLU(), torch.ones(1), path, **options)
    assert os.listdir() == ["folder.pte"]


@pytest.mark.skipif(find_spec("executorch") is not None, reason="the extra is installed")
def test_without_the_extra_the_error_gives_the_install_command():
    with pytest.raises(MisconfigurationException, match=r'pip install "\.\[vgf\]"'):
        to_vgf(nn.ReLU(), torch.ones(1), "model.pte")
    assert os.listdir() == []
