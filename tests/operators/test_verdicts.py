"""Each expected verdict was read from the vendor's table."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from accel.operators import check, table


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def ones(dtype, shape=(2, 2)):
    return torch.ones(shape, dtype=dtype)


FP32, BF16, FP64 = ones(torch.float32), ones(torch.bfloat16), ones(torch.float64)
INT64, INT32, INT8, BOOL = ones(torch.int64), ones(torch.int32), ones(torch.int8), ones(torch.bool)
IMAGE = torch.ones(1, 2, 4, 4)


def judged(function, *args, target="hpu", **options):
    report = check(Apply(function), args, target, **options)
    return [(finding.op, finding.dtype, finding.verdict) for finding in report.findings]


def in_place_modulo(x):
    x %= 2


def in_place_add(x):
    x += 1


def in_place_and(x):
    x &= x


def assign(x, index, value):
    x[index] = value


HPU_CASES = [
    # Functions, methods, in-place forms and properties without a row.
    (torch.lgamma, [FP32], "lgamma fp32 unlisted"),
    (lambda x: x.lgamma(), [FP32], "lgamma fp32 unlisted"),
    (lambda x: x.lgamma_(), [FP32], "lgamma_ fp32 unlisted"),
    (lambda x: torch.lgamma(input=x, out=x), [FP32], "lgamma fp32 unlisted"),
    (torch.ops.aten.lgamma.default, [FP32], "lgamma fp32 unlisted"),
    (lambda x: torch._foreach_lgamma_([x]), [FP32], "_foreach_lgamma_ fp32 unlisted"),
    (nn.Hardswish(inplace=True), [FP32], "hardswish fp32 unlisted"),
    (torch.fft.rfft, [FP32], "fft.rfft complex64 unlisted"),
    (torch.linalg.norm, [FP32], "linalg.norm fp32 unlisted"),
    (lambda x: x.cummax(0), [FP32], "cummax fp32 unlisted"),
    (lambda x: torch.allclose(x, x), [FP32], "allclose fp32 unlisted"),
    (lambda x: x.mH, [FP32], "mH fp32 unlisted"),
    (nn.LSTM(2, 2), [FP32], "lstm fp32 unlisted"),
    # The same forms in a dtype that is not listed.
    (torch.erfinv, [BF16], "erfinv bf16 dtype"),
    (lambda x: x.expm1_(), [BF16], "expm1_ bf16 dtype"),
    (torch.special.entr, [BF16], "entr bf16 dtype"),
    (nn.LogSigmoid(), [BF16], "logsigmoid bf16 dtype"),
    (nn.ReLU6(), [BF16], "hardtanh bf16 dtype"),
    (lambda x: x.view(-1), [BF16], "view bf16 dtype"),
    (lambda x: x.item(), [ones(torch.bfloat16, ())], "item bf16 dtype"),
    (float, [ones(torch.bfloat16, ())], "item bf16 dtype"),
    (torch.abs, [ones(torch.complex64)], "abs complex64 dtype"),
    (lambda x: x.double(), [FP32], "double fp64 dtype"),
    (lambda x: x + 1, [FP64], "add fp64 dtype"),
    # Python's operators.
    (lambda x: x * 2, [INT32], "mul int32 dtype"),
    (lambda x: 2 * x, [INT64], "mul int64 dtype"),
    (lambda x: -x, [INT32], "neg int32 dtype"),
    (lambda x: x - 1, [INT32], "sub int32 dtype"),
    (lambda x: 1 - x, [INT32], "rsub int32 dtype"),
    (lambda x: x**2, [INT32], "pow int32 dtype"),
    (lambda x: 2**x, [INT32], "pow int32 dtype"),
    (lambda x: x @ x, [INT32], "matmul int32 dtype"),
    (abs, [INT32], "abs int32 dtype"),
    (lambda x: x % 2, [ones(torch.float16)], "remainder fp16 dtype"),
    (lambda x: x // 2, [ones(torch.float16)], "floor_divide fp16 dtype"),
    (lambda x: x >= 1, [INT8], "ge int8 dtype"),
    (in_place_modulo, [ones(torch.float16)], "remainder_ fp16 dtype"),
    (in_place_add, [INT8], "add_ int8 dtype"),
    (in_place_and, [BOOL], "__iand__ bool supported"),
    (lambda x: 1 / x, [FP32], "div fp32 supported"),
    (lambda x: ~x, [INT32], "bitwise_not int32 supported"),
    (lambda x: 1 << x, [INT32], "__lshift__ int32 supported"),
    (lambda x: x.T, [BOOL], "T bool supported"),
    # Where the rows of torch and Tensor disagree, the written form decides.
    (torch.sum, [BOOL], "sum bool supported"),
    (lambda x: x.sum(), [BOOL], "sum bool dtype"),
    (lambda x: torch.gt(x, 0), [INT32], "gt int32 dtype"),
    (lambda x: x > 0, [INT32], "gt int32 supported"),
    (lambda x: x & x, [INT32], "__and__ int32 supported"),
    (lambda x: x.bitwise_and(x), [INT32], "bitwise_and int32 dtype"),
    (lambda x: torch.mm(x, x), [FP32], "mm fp32 supported"),
    # A form without a row takes the row of another form.
    (lambda x: x.softmax(0), [BF16], "softmax bf16 supported"),
    (lambda x: x.neg_(), [BF16], "neg_ bf16 supported"),
    (lambda x: x.logical_xor(x), [BOOL], "logical_xor bool supported"),
    (lambda x: F.cross_entropy(x, torch.zeros(2, dtype=torch.int64)), [BF16], "cross_entropy bf16 supported"),
    (lambda x: F.interpolate(x, scale_factor=2), [IMAGE], "interpolate fp32 supported"),
    (nn.GroupNorm(1, 2), [IMAGE], "group_norm fp32 supported"),
    (nn.ConvTranspose3d(1, 1, 1), [IMAGE], "conv_transpose3d fp32 supported"),
    (nn.ReflectionPad2d(1), [IMAGE.bfloat16()], "ReflectionPad2d bf16 dtype"),
    (nn.ZeroPad2d(1), [IMAGE.bfloat16()], "pad bf16 supported"),
    # Masks and indices do not decide the dtype, and int64 is computed as int32.
    (torch.where, [BOOL, FP32, FP32], "where fp32 supported"),
    (torch.where, [BOOL, INT64, INT64], "where int64 supported"),
    (lambda x, mask: x.masked_fill(mask, 0), [BF16, BOOL], "masked_fill bf16 supported"),
    (lambda x, index: x.gather(0, index), [BOOL, INT64], "gather bool supported"),
    (nn.Embedding(2, 2), [INT64], "embedding fp32 supported"),
    (lambda x: x.copy_(x), [INT64], "copy_ int64 supported"),
    (torch.argmax, [BF16], "argmax bf16 supported"),
    (torch.isinf, [FP32], "isinf fp32 supported"),
    (lambda x: x * 0.5, [INT64], "mul fp32 supported"),
    (lambda x, y: x * y, [BOOL, BF16], "mul bf16 supported"),
    (lambda x: x >= 0.5, [INT8], "ge fp32 supported"),
    (lambda x: x.float(), [ones(torch.uint8)], "float fp32 supported"),
    # Indexing.
    (lambda x: x[0, None, :1], [BF16], "__getitem__ bf16 supported"),
    (lambda x, index: x[index], [FP32, INT64], "__getitem__ fp32 unlisted"),
    (assign, [ones(torch.float16), BOOL, 0], "__setitem__ fp16 dtype"),
    (assign, [ones(torch.float16), 0, 0], "__setitem__ fp16 supported"),
    (lambda x: x.new(2, 2), [FP32], "new fp32 supported"),
]


@pytest.mark.parametrize(("function", "args", "expected"), HPU_CASES, ids=[case[2] for case in HPU_CASES])
def test_hpu(function, args, expected):
    expected = tuple(expected.split())
    findings = judged(function, *args)
    assert expected in findings
    assert all(verdict == "supported" for *_, verdict in set(findings) - {expected})


def test_calls_that_compute_nothing_are_not_findings():
    def function(x):
        print(x, x.shape, x.dtype, x.size(0), x.dim(), len(x), x.is_floating_point(), x.tolist())
        return F.dropout(x.detach().contiguous().to(x.dtype), training=False, inplace=True).data

    assert judged(function, FP64) == []


def test_a_function_keeps_its_name_under_a_wrapper(monkeypatch):
    attention = F.scaled_dot_product_attention
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *args: attention(*args))
    report = check(Apply(F.scaled_dot_product_attention), (IMAGE,) * 3)
    assert "F.scaled_dot_product_attention" in str(report)


def test_autocast_decides_the_dtype():
    layers = nn.Sequential(nn.Linear(2, 2), nn.GLU())
    assert judged(layers, FP32) == [("linear", "fp32", "supported"), ("glu", "fp32", "supported")]
    assert judged(layers, FP32, precision="bf16-mixed") == [("glu", "bf16", "dtype"), ("linear", "bf16", "supported")]
    # Autocast leaves this one in float32, and true bf16 does not.
    assert judged(nn.GLU(), FP32, precision="bf16-mixed") == [("glu", "fp32", "supported")]
    assert judged(nn.GLU(), FP32, precision="bf16-true") == [("glu", "bf16", "dtype")]
    # Autocast widens the input of this one.
    assert judged(torch.median, BF16) == [("median", "bf16", "dtype")]
    assert judged(nn.ReflectionPad1d(1), BF16, precision="bf16-mixed") == [("ReflectionPad1d", "fp32", "supported")]


@pytest.mark.filterwarnings("ignore:torch.meshgrid")
def test_every_one_argument_row_gets_its_own_verdict():
    """Calls each Gaudi function and method that takes one tensor, in each dtype, as the table spells it."""
    judged_rows = set()
    for row in table("hpu"):
        namespace = row.api.rpartition(".")[0]
        home = {"torch": torch, "torch.Tensor": torch.Tensor, "torch.special": torch.special}.get(namespace)
        if home is None or row.op.startswith("_") or row.op in ("pin_memory", "norm", "unique"):
            continue
        for dtype, name in ((torch.float32, "fp32"), (torch.bfloat16, "bf16"), (torch.float16, "fp16")):
            try:
                findings = check(Apply(getattr(home, row.op)), ones(dtype)).findings
            except (TypeError, RuntimeError):  # It takes more arguments, or the CPU lacks the dtype.
                continue
            for finding in findings:
                assert (finding.row, finding.dtype) == (row.api, name)
                assert finding.verdict == ("supported" if name in row.dtypes else "dtype")
                judged_rows.add(row.api)
    assert len(judged_rows) > 200


VGF_CASES = [
    (torch.exp, None, "exp fp32 dtype"),
    (torch.exp, "8x8", "exp int8 supported"),
    (torch.sqrt, "8x8", "sqrt int8 dtype"),
    (torch.log10, None, "log10 fp32 dtype"),
    (torch.sort, None, "sort fp32 unlisted"),
    (in_place_add, "16x8", "add_ int16 supported"),
    (lambda x: x / 2, None, "div fp32 supported"),
    (lambda x: x[:, :1], None, "__getitem__ fp32 supported"),
    (nn.ReLU(), "16x8", "relu int16 dtype"),
    (nn.ReLU(), "8x4", "relu int8 supported"),
    (nn.Conv2d(2, 2, 1), "8x4", "conv2d int4 supported"),
    (nn.Linear(4, 2), "8x4", "linear int4 supported"),
    (nn.Linear(4, 2), "16x8", "linear int16 dtype"),
    (nn.BatchNorm2d(2), "8x8", "batch_norm int8 supported"),
    (nn.MaxPool2d(2), "8x8", "max_pool2d int8 dtype"),
    (lambda x: torch.max_pool2d(x, 2), "8x8", "max_pool2d int8 supported"),
    (lambda x: torch.arange(2), "8x8", "arange int64 dtype"),
]


@pytest.mark.parametrize(("function", "quantize", "expected"), VGF_CASES, ids=[case[2] for case in VGF_CASES])
def test_vgf(function, quantize, expected):
    assert judged(function, IMAGE, target="vgf", quantize=quantize) == [tuple(expected.split())]


def test_vgf_checks_inference():
    assert judged(nn.Dropout(), FP32, target="vgf") == []
    assert judged(nn.Dropout(), FP32, target="hpu") == [("dropout", "fp32", "supported")]


@pytest.mark.parametrize(
    ("function", "example", "options", "remedy"),
    [
        (torch.erf, ones(torch.float16), {}, "runs in fp32, bf16"),
        (lambda x: x.sum(), BOOL, {}, "runs in fp32, bf16, fp16; torch.sum is listed for bool"),
        (lambda x: x.view(-1), BF16, {}, "runs in fp32; reshape is listed for bf16"),
        (lambda x: x.view(-1), FP64, {}, "runs in fp32"),
        (torch.lgamma, FP32, {}, None),
        (torch.exp, FP32, {"target": "vgf"}, "runs in fp16, bf16, 8x8"),
        (torch.relu, FP32, {"target": "vgf", "quantize": "16x8"}, "runs in 8x8"),
    ],
)
def test_remedies_come_from_the_table(function, example, options, remedy):
    (finding,) = check(Apply(function), example, **options).findings
    assert finding.remedy == remedy


def test_a_custom_operator_does_not_borrow_the_row_of_its_namesake():
    @torch.library.custom_op("accel_tests::relu", mutates_args=())
    def relu(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    assert judged(relu, FP32) == [("relu", "fp32", "unlisted")]
    assert judged(torch.ops.accel_tests.relu, FP32) == [("relu", "fp32", "unlisted")]
