from collections import Counter

import pytest
import torch

from accel.errors import MisconfigurationException
from accel.operators import table


def test_gaudi_has_every_row():
    rows = table("hpu")
    assert len(rows) == 645
    assert [api for api, count in Counter(row.api for row in rows).items() if count > 1] == [
        "torch.Tensor.logical_xor_"
    ]
    by_api = {row.api: row for row in rows}
    assert by_api["torch.sum"].dtypes == ("fp32", "bf16", "fp16", "int32", "bool")
    assert by_api["torch.Tensor.sum"].dtypes == ("fp32", "bf16", "fp16")
    assert by_api["torch.Tensor.view"].dtypes == ("fp32",)
    assert (rows[0].op, rows[-1].api) == ("adaptive_avg_pool1d", "torchvision.ops.roi_align")


def test_vgf_has_every_row():
    rows = table("vgf")
    assert len(rows) == 157
    linear = next(row for row in rows if row.op == "Linear")
    assert linear.names == ("torch.nn.Linear", "torch.nn.functional.linear")
    assert (linear.profiles, linear.dtypes) == (("FP", "INT"), ("fp32", "int8", "int4"))
    assert linear.quantization == ("8x8", "8x4")
    assert all(bool(row.quantization) == ("INT" in row.profiles) for row in rows)


@pytest.mark.parametrize("target", ["hpu", "vgf"])
def test_rows_name_real_functions(target):
    def exists(name):
        value = torch
        for part in name.split(".")[1:]:
            value = getattr(value, part, None)
        return value is not None

    names = {name for row in table(target) for name in row.names if name.startswith("torch.")}
    assert {name for name in names if not exists(name)} <= {"torch._resize_output_"}


@pytest.mark.parametrize("target", ["gaudi", "../hpu", None, ["hpu"]])
def test_unknown_target(target):
    with pytest.raises(MisconfigurationException, match="use 'hpu' or 'vgf'"):
        table(target)
