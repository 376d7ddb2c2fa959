"""A check of each rule's effect, written as CUDA code. `python -m tests.migration.effects TARGET` runs them all.

A simulated device lasts for its process, so test_effects.py starts this once for each target and reads the results.
"""

import io
import json
import os
import runpy
import sys
import tempfile
import time
import traceback
import warnings
import zipfile
from contextlib import contextmanager
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import accel
from accel.migration.state import Migration

# What each target must do. These are written out, so that they do not come from the code under test.
TARGETS = {
    "cpu": {"type": "cpu", "half": torch.float16, "double": torch.float64, "count": 1, "backend": "gloo"},
    "hpu": {"type": "hpu", "half": torch.bfloat16, "double": torch.float32, "count": 2, "backend": "hccl"},
    "xpu": {"type": "simxpu", "half": torch.float16, "double": torch.float64, "count": 2, "backend": "xccl"},
    "mps": {"type": "simmps", "half": torch.float16, "double": torch.float32, "count": 1, "backend": None},
    "xla": {"type": "xla", "half": torch.bfloat16, "double": torch.float64, "count": 1, "backend": None},
}
T = SimpleNamespace()
CHECKS = {}


def checks(*calls, on=tuple(TARGETS), fires=True):
    """Registers `check()` for these rules, or `check(name)` for each alone. On HPU the rule must also be reported."""

    def register(check):
        for call in calls:
            assert call not in CHECKS, call
            CHECKS[call] = SimpleNamespace(check=check, on=on, fires=fires)
        return check

    return register


def each(prefix, names):
    return [f"{prefix}.{name}" for name in (names.split() if isinstance(names, str) else names)]


def real(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.device


def placed(tensor, dtype=torch.float32):
    assert (real(tensor).type, tensor.device.type, tensor.dtype) == (T.type, "cuda", dtype), (
        real(tensor),
        tensor.dtype,
    )
    return tensor.detach().cpu()


def driver():
    return getattr(torch, T.type)


# Tensors

_FACTORY_ARGUMENTS = {
    **dict.fromkeys(("empty", "zeros", "ones", "rand", "randn", "eye", "arange", "randperm"), (3,)),
    **{f"{name}_like": (torch.ones(3),) for name in ("empty", "zeros", "ones", "rand", "randn")},
    **dict.fromkeys(("tensor", "as_tensor"), ([1.0, 2.0],)),
    **dict.fromkeys(("linspace", "logspace"), (0, 2, 3)),
    "empty_strided": ((2, 2), (1, 2)),
    "full": ((3,), 2),
    "full_like": (torch.ones(3), 2),
    "range": (0, 2),
    "randint": (5, (3,)),
    "randint_like": (torch.ones(3), 5),
    "normal": (0, 1, (3,)),
}


@checks(*each("torch", _FACTORY_ARGUMENTS))
def factory(name):
    make, arguments = getattr(torch, name), _FACTORY_ARGUMENTS[name]
    expected = make(*arguments, dtype=torch.float32)
    for device in ("cuda", "cuda:1", 0, T.cuda_device):
        made = placed(make(*arguments, device=device, dtype=torch.float32))
        assert made.shape == expected.shape
        if not name.startswith(("empty", "rand", "normal")):
            assert_close(made, expected)
    placed(make(*arguments, device="cuda", dtype=torch.float16), T.half)
    assert expected.is_cpu


@checks(*each("torch.Tensor", "new_empty new_full new_ones new_tensor new_zeros"))
def new(name):
    arguments = {"new_full": ((2,), 1), "new_tensor": ([1, 2],)}.get(name, (2,))
    assert placed(getattr(torch.ones(1), name)(*arguments, device="cuda", dtype=torch.half), T.half).shape == (2,)


@checks("torch.lstm", fires=False)
def lstm():
    layer, x = nn.LSTM(4, 4).cuda(), torch.randn(3, 2, 4).cuda()
    with torch.autocast("cuda"):
        mixed = layer(x)[0]
    assert_close(placed(mixed.float()), placed(layer(x)[0]), atol=0.02, rtol=0)


@checks("torch.histc")
def histc():
    experts = torch.tensor([0, 2, 2, 3, 4], dtype=torch.int32).cuda()
    assert placed(torch.histc(experts, bins=4, min=0, max=3), torch.int32).tolist() == [1, 0, 2, 1]


@checks(*each("torch", "mm bmm addmm baddbmm"), on=("cpu", "hpu", "xpu", "mps"))
def product(name):
    shape = (2, 3, 3) if "bmm" in name else (3, 3)
    operands = [torch.randn(shape).half().cuda() for _ in range(3 if "add" in name else 2)]
    multiply, factors = getattr(torch, name), {"beta": 2, "alpha": 3} if "add" in name else {}
    expected = multiply(*(each.cpu().float() for each in operands), **factors)
    with torch.autocast("cuda"):
        assert_close(placed(multiply(*operands, out_dtype=torch.float32, **factors)), expected)
    assert_close(placed(multiply(*operands, out_dtype=torch.float16, **factors), T.half), expected.to(T.half))
    multiply(*operands, out_dtype=torch.float32, out=(out := torch.empty(shape, device="cuda")), **factors)
    assert_close(placed(out), expected)
    with pytest.raises(RuntimeError, match="out_dtype"):
        multiply(*operands, out_dtype=torch.int32)


_WITHOUT_16_BITS = {
    "avg_pool3d": lambda x: F.avg_pool3d(F.local_response_norm(x, 2), 2),
    "interpolate": lambda x: sum(F.interpolate(x, 3, mode=mode, antialias=True) for mode in ("bilinear", "bicubic")),
    "multi_margin_loss": lambda x: F.multi_margin_loss(
        x[0, 0], torch.arange(4, device=real(x)), weight=x[0, 0, 0].data
    ),
    "multilabel_margin_loss": lambda x: F.multilabel_margin_loss(x[0, 0], torch.eye(4, device=real(x)).long()),
}


@checks(*each("torch.nn.functional", _WITHOUT_16_BITS), on=("cpu", "hpu", "xpu", "mps"))
def in_16_bits(name):
    half = torch.rand(2, 2, 4, 4, generator=torch.Generator().manual_seed(0)).half().cuda().requires_grad_()
    full = half.detach().cpu().float().requires_grad_()
    result, expected = map(_WITHOUT_16_BITS[name], (half, full))
    result.sum().backward()
    expected.sum().backward()
    assert_close((placed(result, T.half).float(), half.grad.cpu().float()), (expected, full.grad), atol=0.02, rtol=0.02)


@checks("torch.nn.functional.rrelu", on=("cpu", "hpu", "xpu", "mps"))
def rrelu():
    for in_place in (False, True):
        x = torch.full((64,), -2.0).half().cuda().requires_grad_()
        with torch.autocast("cuda"):
            result = nn.RReLU(0.25, 0.5, in_place)(given := x.clone())
        result.sum().backward()
        slopes = placed(result, T.half) / -2
        assert (result is given) == in_place and 0.25 <= slopes.min() < slopes.max() <= 0.5
        assert_close(x.grad.cpu(), slopes)


_FFTS = [f"{kind}fft{dims}" for kind in ("", "i", "r", "ir", "h", "ih") for dims in ("", "2", "n")]


@checks(*each("torch.fft", _FFTS), on=("cpu", "hpu", "xpu"))
def fft(name):
    transform, half = getattr(torch.fft, name), torch.linspace(0, 1, 9).view(3, 3).half().cuda().requires_grad_()
    if T.name == "hpu":
        with pytest.raises(RuntimeError, match="does not support complex"):
            transform(half)
        return
    full = half.detach().cpu().float().requires_grad_()
    result, expected = transform(half), transform(full)
    assert result.dtype == (torch.complex32 if expected.is_complex() else torch.float16)
    result = result.to(expected.dtype)
    result.real.square().sum().backward()
    expected.real.square().sum().backward()
    assert_close((result.cpu(), half.grad.cpu().float()), (expected, full.grad), atol=0.02, rtol=0.01)


@checks("torch.sparse_coo_tensor", "torch.Tensor.to_sparse")
def sparse_product():
    indices, values, x = torch.tensor([[0, 1, 1], [1, 0, 0]]), torch.tensor([2.0, 3.0, 1.0]), torch.ones(2, 1).cuda()
    on_host, learnt = torch.sparse_coo_tensor(indices, values, (2, 2)), values.clone().cuda().requires_grad_()
    for adjacency in (
        on_host.cuda(),
        on_host.to_sparse_csr().to("cuda"),
        torch.sparse_coo_tensor(indices, values, (2, 2), device="cuda"),
        on_host.to_dense().cuda().to_sparse().coalesce(),
        on_host.to_dense().cuda().to_sparse_csr(),
        torch.sparse_csr_tensor([0, 1, 2], [1, 0], [2.0, 4.0], (2, 2), device="cuda"),
        torch.sparse_coo_tensor(indices.cuda(), learnt, (2, 2)).coalesce(),
    ):
        summed = torch.sparse.mm(adjacency, x)
        assert placed(summed).tolist() == [[2], [4]]
    summed.square().sum().backward()
    assert on_host.is_sparse and learnt.grad.tolist() == [4, 8, 8]
    if T.name != "cpu":
        assert placed(nn.Parameter(on_host.cuda(), requires_grad=False)).tolist() == [[0, 2], [4, 0]]
        assert nn.Parameter(on_host.cuda().to_dense()).requires_grad
        assert nn.Parameter(on_host.cuda() @ torch.ones(2, 2, device="cuda")).requires_grad
        assert nn.Parameter(torch.mm(on_host.cuda(), mat2=torch.ones(2, 2, device="cuda"))).requires_grad
        assert nn.Parameter(torch.zeros_like(on_host.cuda(), layout=torch.strided)).requires_grad
        assert nn.Parameter(torch.ones(2, device="cuda") * on_host.cuda().sum() * on_host.cuda()[0, 1]).requires_grad
        assert nn.Parameter(on_host.cuda().sum(0).to_dense()).requires_grad
        frozen = nn.ParameterList([nn.Parameter(on_host.cuda(), requires_grad=False)]).cuda().float()
        for would_differ in (
            lambda: nn.Parameter(on_host.cuda()),
            frozen.requires_grad_,
            lambda: nn.Parameter(on_host.cuda()[0]),
            lambda: nn.Parameter(on_host.cuda().narrow_copy(0, 0, 1).sum(0)),
            lambda: nn.Parameter(torch.clone(input=on_host.cuda()).mT.multiply(2).divide(3).long().float()),
            lambda: nn.Parameter(on_host.cuda().clone().detach().half().data),
            lambda: nn.Parameter(2 * (on_host.cuda().t() + on_host.cuda()) / 3),
            lambda: on_host.cuda().requires_grad_(),
            lambda: setattr(on_host.cuda(), "requires_grad", True),
            lambda: learnt.to_sparse(),
            lambda: on_host.cuda().coalesce().indices(),
            lambda: torch.sparse.softmax(on_host.cuda(), 1),
            lambda: on_host.requires_grad_().cuda(),
        ):
            with pytest.raises(NotImplementedError, match="no sparse"):
                would_differ()


@checks("torch.Tensor.to")
def to():
    x = torch.tensor([1.0, 2.0])
    for moved in (x.to("cuda"), x.to(0), x.to(device="cuda:1", non_blocking=True), x.to(x.cuda())):
        assert placed(moved).tolist() == [1, 2]
    for moved in (x.to("cuda", torch.half), x.to("cuda", torch.half, True), x.cuda().to(dtype=torch.half)):
        placed(moved, T.half)
    on_device = x.cuda()
    assert on_device.to("cuda", copy=True) is not on_device
    assert x.to(torch.float64).dtype == torch.float64
    with pytest.raises(RuntimeError, match="cuda:x"):
        x.to("cuda:x")
    averaged = torch.optim.swa_utils.AveragedModel(nn.BatchNorm1d(1), device="cuda")
    torch.optim.swa_utils.update_bn([x[:, None]], averaged, device="cuda")
    assert placed(averaged.module.running_mean).item() == 1.5
    if T.name == "hpu":
        with pytest.raises(NotImplementedError, match="another process"):
            ForkingPickler.dumps(on_device)


@checks("torch.Tensor.cuda")
def cuda():
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    for moved in (x.cuda(), x.cuda(1), x.cuda(device="cuda:0", non_blocking=True), x.cuda(torch.device("cuda"))):
        assert placed(moved).tolist() == [1, 2]
    (3 * x.cuda()).sum().backward()
    assert x.grad.tolist() == [3, 3]
    placed(torch.from_numpy(np.ones(2)).cuda(), T.double)
    for data in (np.ones(2), [np.float64(1)], [[np.float64(1)]]):
        placed(torch.tensor(data, device="cuda"), T.double)
        placed(torch.as_tensor(data=data, device="cuda"), T.double)
    for made in (torch.ones(1, dtype=float, device="cuda"), x.cuda().to(float), x.to("cuda", float)):
        placed(made, T.double)
    assert placed(torch.from_numpy(np.full(2, 1.5, np.float16)).cuda(), T.half).tolist() == [1.5, 1.5]


@checks("torch.Tensor.half", "torch.Tensor.double")
def casts():
    x = torch.tensor([1.5])
    assert placed(x.cuda().half(), T.half).item() == placed(x.half().cuda(), T.half).item() == 1.5
    placed(x.cuda().double(), T.double)
    assert x.double().dtype == torch.float64
    # Bytes that are float16 stay float16.
    assert torch.frombuffer(bytearray(np.float16(1.5).tobytes()), dtype=torch.float16).item() == 1.5


@checks("torch.Tensor.bfloat16", fires=False)
def bfloat16():
    placed(torch.ones(1).cuda().bfloat16(), torch.bfloat16)


@checks("torch.Tensor.type")
def tensor_type():
    x = torch.tensor([1.0, 2.0])
    assert placed(x.type("torch.cuda.LongTensor"), torch.int64).tolist() == [1, 2]
    placed(x.type(torch.cuda.HalfTensor), T.half)
    placed(x.cuda().type(torch.float16), T.half)
    assert x.cuda().type() == "torch.cuda.FloatTensor"
    placed(x.type(x.cuda().int().type()), torch.int32)
    assert x.cuda().type(torch.LongTensor).is_cpu


@checks("torch.Tensor.is_cuda")
def is_cuda():
    assert torch.ones(1).cuda().is_cuda
    assert torch.ones(1).is_cuda == (T.name == "cpu")


@checks("torch.Tensor.numpy")
def numpy():
    x = torch.tensor([1.5]).cuda().half().cpu()
    for array in (x.numpy(), np.asarray(x)):
        assert (array.dtype, array.tolist()) == (np.float16, [1.5])
    with torch.autocast(torch.device("cuda").type):
        product = torch.ones(1, 2).cuda() @ torch.ones(2, 1).cuda()
    assert product.cpu().numpy().tolist() == [[2]]


@checks("torch.Tensor.pin_memory")
def pin_memory():
    for pinned in (torch.ones(2).pin_memory(), torch.ones(2, pin_memory=True)):
        assert placed(pinned.cuda(non_blocking=True)).tolist() == [1, 1]
        assert pinned.is_pinned() == (T.name in ("hpu", "xpu"))


@checks("torch.utils.data.DataLoader")
def loader():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        batches = list(torch.utils.data.DataLoader(torch.arange(4), 2, pin_memory=True, pin_memory_device="cuda"))
    assert [batch.tolist() for batch in batches] == [[0, 1], [2, 3]]
    assert batches[0].is_pinned() == (T.name in ("hpu", "xpu"))


_TYPES = {"BFloat16": "bfloat16", "Bool": "bool", "Byte": "uint8", "Char": "int8", "Double": "double"}
_TYPES |= {"Float": "float", "Half": "half", "Int": "int", "Long": "long", "Short": "short"}


@checks(*(f"torch.cuda.{name}Tensor" for name in _TYPES))
def typed_constructor(name):
    kind, dtype = getattr(torch.cuda, name), _TYPES[name.removesuffix("Tensor")]
    dtype = getattr(T, dtype, None) or getattr(torch, dtype)
    assert placed(kind([1, 0]), dtype).tolist() == [1, 0]
    assert placed(kind(2, 3), dtype).shape == (2, 3)
    assert isinstance(kind([1]), kind)
    assert not isinstance(torch.ones(1, dtype=torch.complex64), kind)


@checks("torch.device")
def device():
    for made in (torch.device("cuda"), torch.device("cuda:1"), torch.device("cuda", 7), torch.device(0)):
        assert made.type == "cuda"
        placed(torch.ones(1, device=made))
        placed(nn.utils.skip_init(nn.Linear, 1, 1, device=made).weight)
    assert (str(torch.device("cuda")), str(torch.device("cuda", 1))) == ("cuda", "cuda:1")
    assert torch.device("meta").type == "meta"
    with torch.device("cuda"):
        placed(nn.Linear(1, 1).weight)


@checks("torch.Tensor.device", "torch.Tensor.get_device", fires=False)
def tensors_device():
    x = torch.ones(1).cuda()
    assert (str(x.device), x.get_device()) == ("cuda:0", 0)
    assert x.device != torch.device("cuda:1") and x.device not in (torch.device("cpu"), "cuda:0", None)
    for spelling in ("cuda", "cuda:0", "cuda:1", 5):
        sent = torch.device(spelling)
        for made in (x.to(sent), torch.ones(1, device=spelling) * 2, nn.Linear(1, 1).to(sent).weight):
            assert (made.device == sent, made.device != sent, sent == made.device) == (True, False, True)
    placed(torch.zeros(1, device=x.device).to(x.device))
    assert x.cpu().device.type == ("cuda" if T.name == "cpu" else "cpu")
    assert x.to("meta").device.type == "meta"
    torch.cuda.set_device(T.count - 1)
    assert torch.ones(1).cuda().device.index == T.count - 1
    torch.cuda.set_device(0)
    os.environ.pop("HLS_MODULE_ID", None)


@checks("torch.get_default_device", "torch.get_device_module", fires=False)
def defaults():
    assert torch.get_default_device().type == "cpu"
    torch.set_default_device("cuda")
    assert torch.get_default_device().type == ("cpu" if T.name == "cpu" else "cuda")
    assert torch.get_device_module() is torch.get_device_module(torch.ones(1).device) is torch.cuda


@checks("torch.jit.load", on=("cpu", "hpu"))
def jit_load():
    torch.jit.save(torch.jit.trace(nn.Linear(1, 1), torch.ones(1)), file := io.BytesIO())
    placed(torch.jit.load(io.BytesIO(file.getvalue()), map_location=torch.device("cuda")).weight)


@checks("torch.set_default_device")
def default_device():
    torch.set_default_device("cuda")
    placed(torch.ones(1))
    placed(torch.ones(1, dtype=torch.half), T.half)


@checks("torch.set_default_dtype", "torch.set_default_tensor_type")
def default_type():
    torch.set_default_dtype(torch.float16)
    assert torch.ones(1).dtype == T.half
    torch.set_default_tensor_type(torch.cuda.FloatTensor)
    placed(torch.ones(1))
    torch.set_default_tensor_type("torch.FloatTensor")
    assert torch.ones(1).is_cpu


def saved_on_cuda(value):
    """The file that torch.save writes on a CUDA machine: the same bytes, with another location in the pickle."""
    plain, result = io.BytesIO(), io.BytesIO()
    torch.save(value, plain)
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(result, "w") as copy:
        for name in source.namelist():
            copy.writestr(name, source.read(name).replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:1"))
    return result.getvalue()


@checks("torch.load", "torch.UntypedStorage.cuda")
def load():
    file = saved_on_cuda({"x": torch.tensor([1.5]), "half": torch.from_numpy(np.full(1, 1.5, np.float16))})
    for where in ("cuda", "cuda:0", torch.device("cuda")):
        assert placed(torch.load(io.BytesIO(file), map_location=where)["x"]).item() == 1.5
    for where in (None, {"cuda:1": "cuda:0"}, lambda storage, _: storage.cuda(0), lambda storage, _: None):
        loaded = torch.load(io.BytesIO(file), where)
        assert real(loaded["x"]).type == ("cpu" if T.name == "xla" else T.type)
        assert loaded["half"].item() == 1.5
    for where in ("cpu", {"cuda:1": "cpu"}, lambda storage, _: storage):
        assert torch.load(io.BytesIO(file), map_location=where)["x"].is_cpu
    own = io.BytesIO()
    torch.save(torch.ones(1).cuda(), own)
    assert torch.load(io.BytesIO(own.getvalue()), map_location={"cuda:0": "cpu"}).is_cpu
    placed(torch.load(io.BytesIO(own.getvalue())))


# Devices


@checks(*each("torch.cuda", "is_available init is_initialized device_count is_bf16_supported is_tf32_supported"))
def presence():
    torch.cuda.init()
    assert torch.cuda.is_available() and torch.cuda.is_initialized() and torch.cuda.is_bf16_supported()
    assert torch.cuda.device_count() == T.count and torch.cuda.is_tf32_supported()
    assert not accel.accelerators.CUDAAccelerator.is_available()


@checks(*each("torch.cuda", "set_device current_device device device_of"))
def choosing():
    torch.cuda.set_device(T.count - 1)
    assert torch.cuda.current_device() == T.count - 1
    if T.name == "hpu":
        assert os.environ.pop("HLS_MODULE_ID") == "1"
    with torch.cuda.device(0):
        assert torch.cuda.current_device() == 0
    with torch.cuda.device_of(torch.ones(1).cuda()):
        placed(torch.ones(1).cuda())
    assert torch.cuda.current_device() == T.count - 1
    torch.cuda.set_device("cuda:0")
    assert torch.cuda.current_device() == 0
    torch.cuda.set_device(torch.device("cuda", 0))
    with pytest.raises(ValueError, match="meta"):
        torch.cuda.set_device("meta")


@checks("torch.cuda.synchronize", on=("hpu", "xpu", "mps"))
def synchronize():
    from accel.simulation.card import card

    before = sum(card.tally.syncs.values())
    torch.cuda.synchronize()
    torch.cuda.synchronize(torch.device("cuda:0"))
    assert sum(card.tally.syncs.values()) == before + 2


@checks(*each("torch.cuda", "get_device_name get_device_properties get_device_capability get_arch_list"))
def description():
    properties = torch.cuda.get_device_properties(0)
    assert properties.name == torch.cuda.get_device_name() != ""
    assert (properties.major, properties.minor) == torch.cuda.get_device_capability("cuda:0") >= (9, 0)
    assert f"sm_{properties.major}{properties.minor}" == torch.cuda.get_arch_list()[-1]
    assert properties.total_memory > 2**28 or T.name == "xla"
    if T.name in ("hpu", "xpu"):
        assert properties.name == driver().get_device_name()


_ANSWERS = {"cudart": None, "ipc_collect": None, "current_blas_handle": 0, "graph_pool_handle": None}


@checks(*each("torch.cuda", _ANSWERS))
def constant(name):
    assert getattr(torch.cuda, name)() is _ANSWERS[name]


@checks("torch.cuda.get_gencode_flags", "torch.cuda.can_device_access_peer", on=("hpu", "cpu", "mps"))
def peers():
    assert torch.cuda.get_gencode_flags() == ""
    assert torch.cuda.can_device_access_peer(0, 1) == (T.name == "hpu")


@checks("torch.cuda.set_sync_debug_mode", "torch.cuda.get_sync_debug_mode")
def sync_debug_mode():
    assert torch.cuda.get_sync_debug_mode() == 0
    torch.cuda.set_sync_debug_mode("warn")
    assert torch.cuda.get_sync_debug_mode() == 1
    assert T.name != "hpu" or torch.hpu.get_sync_debug_mode() == 1
    torch.cuda.set_sync_debug_mode(0)


@checks("torch.cuda.check_error")
def check_error():
    torch.cuda.check_error(0)
    with pytest.raises(torch.cuda.CudaError, match="2"):
        torch.cuda.check_error(2)


@checks("torch.cuda.CudaError", "torch.cuda.OutOfMemoryError", fires=False)
def errors():
    assert torch.cuda.CudaError is RuntimeError
    assert torch.cuda.OutOfMemoryError is torch.OutOfMemoryError


@checks("torch.cuda.utilization", "torch.cuda.memory_usage")
def usage(name):
    if T.name == "hpu":
        kept = torch.ones(64).cuda()
        assert getattr(torch.cuda, name)(kept.device) == getattr(torch.hpu, name)()
    else:
        with pytest.raises(NotImplementedError, match="monitoring tool"):
            getattr(torch.cuda, name)()


_INACTIVE = {
    **dict.fromkeys(each("torch.cuda.nvtx", "range_push range_start range_end mark"), ("name",)),
    **dict.fromkeys(("torch.cuda.nvtx.range_pop", "torch.cuda.profiler.start", "torch.cuda.profiler.stop"), ()),
    **dict.fromkeys(each("torch.cuda", "empty_cache reset_max_memory_cached reset_accumulated_memory_stats"), ()),
    **dict.fromkeys(each("torch.cuda", "caching_allocator_alloc caching_allocator_delete"), (1024,)),
    "torch.cuda.set_per_process_memory_fraction": (1.0,),
    "torch.cuda.memory_snapshot": (),
}


@checks(*_INACTIVE)
def inactive(name):
    call = next(call for call in _INACTIVE if call.endswith(f".{name}"))
    kept = torch.ones(8).cuda()
    assert eval(call)(*_INACTIVE[call]) in (None, [])
    assert kept.sum().item() == 8


@checks("torch.cuda.nvtx.range", "torch.cuda.profiler.profile")
def inactive_blocks():
    with torch.cuda.profiler.profile(), torch.cuda.nvtx.range("step {}", 1):
        assert torch.cuda.nvtx.range("decorator")(lambda: 7)() == 7


@checks("torch.backends.cudnn", "torch.backends.cuda.matmul")
def flags():
    torch.backends.cudnn.benchmark = True
    assert torch.backends.cudnn.benchmark
    torch.backends.cuda.matmul.allow_tf32 = True
    outcomes = [firing.outcome for firing, _ in Migration.active.report.rows()]
    assert ("allow_tf32=True turns on TF32" in outcomes) == (T.name == "xpu")
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = False


@checks(*each("torch.cuda", "_sleep _lazy_init _record_memory_history _dump_snapshot"))
def debugging_aids():
    torch.cuda._lazy_init()
    torch.cuda._sleep(1)
    torch.cuda.memory._record_memory_history(max_entries=10)
    torch.cuda.memory._dump_snapshot("snapshot.pickle")
    assert not os.path.exists("snapshot.pickle")


@checks("torch.autograd.profiler.emit_nvtx", "torch.profiler.profile", on=("cpu", "hpu"))
def profilers():
    with torch.autograd.profiler.emit_nvtx():
        x = torch.ones(2, 2).cuda()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        x @ x
    assert "aten::mm" in profile.key_averages().table(sort_by="cuda_time_total")


@checks("torch.backends.cuda.enable_math_sdp")
def math_attention_stays():
    torch.backends.cuda.enable_math_sdp(False)
    x = torch.ones(1, 1, 2, 2).cuda()
    assert placed(F.scaled_dot_product_attention(x, x, x, dropout_p=0.1)).shape == x.shape


@checks(*each("torch.backends", "cudnn.version cudnn.is_available cuda.is_built"))
def cudnn():
    from torch.backends.cudnn import version

    assert torch.backends.cuda.is_built()
    assert torch.backends.cudnn.is_available() and torch.backends.cudnn.version() == version() >= 8000
    assert not torch.backends.cudnn.is_acceptable(torch.ones(1).cuda())  # torch keeps its own answer.


@checks("torch.version.cuda", fires=False)
def cuda_version():
    for _ in range(3):  # Python specialises a line that runs again.
        assert int(torch.version.cuda.split(".")[0]) >= 12
    assert torch.compile(lambda x: x + bool(torch.version.cuda), backend="eager", fullgraph=True)(torch.ones(1)) == 2
    with tempfile.TemporaryDirectory() as folder:
        for home, is_told in (("project", True), ("site-packages", False), ("target", False)):
            Path(folder, home, "library-1.dist-info" if home == "target" else "data").mkdir(parents=True)
            (file := Path(folder, home, "library.py")).write_text("from torch.version import cuda")
            expected = torch.version.cuda if is_told else vars(torch.version)["cuda"]
            assert runpy.run_path(str(file), run_name="library")["cuda"] == expected


_ALIKE = "is_available device_count synchronize current_stream empty_cache reset_accumulated_memory_stats"
_ALIKE += " reset_peak_memory_stats memory_allocated max_memory_allocated memory_reserved max_memory_reserved"
_TWINS = {name: name for name in _ALIKE.split()} | {"get_memory_info": "mem_get_info", "memory_stats": "memory_stats"}


@checks(*each("torch.accelerator", _TWINS), on=("hpu", "xpu", "mps", "cpu"))
def accelerator_twin(name):
    if not hasattr(torch.accelerator, name):  # An older torch.
        return "skipped"
    ours, cudas = getattr(torch.accelerator, name)(), getattr(torch.cuda, _TWINS[name])()
    if name == "memory_stats":
        assert ours.keys() == cudas.keys()
    elif T.name == "cpu" and "memory" in name and ours is not None:  # The process's own memory moves meanwhile.
        assert ours == pytest.approx(cudas, rel=0.2)
    else:
        assert ours == cudas


_CHOOSING = "set_device_index set_device_idx current_device_index current_device_idx device_index set_stream"


@checks(*each("torch.accelerator", f"{_CHOOSING} current_accelerator get_device_capability empty_host_cache"))
def accelerator_choices():
    if not hasattr(torch.accelerator, "empty_host_cache"):
        return "skipped"
    placed(torch.ones(1, device=torch.accelerator.current_accelerator()))
    assert torch.accelerator.current_accelerator(check_available=True).type == "cuda"
    torch.accelerator.set_device_index(T.count - 1)
    with torch.accelerator.device_index(0):
        assert torch.cuda.current_device() == 0
    with torch.accelerator.device_index(None):
        assert torch.accelerator.current_device_index() == torch.accelerator.current_device_idx() == T.count - 1
    torch.accelerator.set_device_idx(0)
    os.environ.pop("HLS_MODULE_ID", None)
    default, side = torch.cuda.current_stream(), torch.cuda.Stream()
    torch.accelerator.set_stream(side)
    assert torch.cuda.current_stream() == side
    torch.accelerator.set_stream(default)
    assert (torch.half in torch.accelerator.get_device_capability()["supported_dtypes"]) == (T.half == torch.half)
    assert torch.accelerator.memory.empty_host_cache() is None


@checks("torch.Stream", "torch.Event", fires=False)
def any_devices_streams():
    stream, event = torch.Stream(torch.device("cuda")), torch.Event(enable_timing=True)
    event.record(stream)
    assert isinstance(stream, torch.cuda.Stream) and isinstance(event, torch.Event) and event.query()
    assert torch.Stream("cpu").device.type == "cpu"


# Memory

_MEMORY = "memory_allocated max_memory_allocated reset_peak_memory_stats reset_max_memory_allocated mem_get_info"


@checks(*each("torch.cuda", _MEMORY), on=("hpu", "xpu"))
def memory():
    for reset in (torch.cuda.reset_peak_memory_stats, torch.cuda.memory.reset_max_memory_allocated):
        before, (free, total) = torch.cuda.memory_allocated(), torch.cuda.mem_get_info()
        block = torch.ones(2**18, device="cuda")
        assert torch.cuda.memory_allocated(0) == before + 2**20
        assert torch.cuda.mem_get_info("cuda:0") == (free - 2**20, total)
        del block
        assert torch.cuda.max_memory_allocated() >= before + 2**20
        reset()
        assert torch.cuda.max_memory_allocated() == before


@checks(*each("torch.cuda", "memory_reserved memory_cached max_memory_reserved max_memory_cached"))
def reserved(name):
    kept = torch.ones(2**18, device="cuda")
    answer = getattr(torch.cuda, name)(kept.device)
    assert answer >= 2**20 or T.name == "xla"
    if T.name in ("hpu", "xpu"):
        assert answer == getattr(driver(), name.replace("cached", "reserved"))()


@checks(*each("torch.cuda", "memory_stats memory_summary list_gpu_processes"), on=("hpu", "xpu", "mps", "cpu"))
def memory_texts():
    kept = torch.ones(2**18, device="cuda")
    stats = torch.cuda.memory_stats(kept.device)
    assert stats["allocated_bytes.all.peak"] >= 2**20 <= stats["allocated_bytes.all.current"]
    assert torch.cuda.max_memory_allocated() >= 2**20 <= torch.cuda.memory_allocated() < torch.cuda.mem_get_info()[1]
    assert ("InUse" if T.name == "hpu" else "memory_used") in torch.cuda.memory_summary(abbreviated=True)
    assert stats["num_alloc_retries"] == 0
    assert f"process {os.getpid()} uses" in torch.cuda.list_gpu_processes()
    torch.cuda.reset_peak_memory_stats()


# Random numbers


def draw():
    return torch.rand(4, device="cuda").tolist()


@checks(*each("torch.cuda", "manual_seed manual_seed_all"))
def manual_seed(name):
    drawn = []
    for seed in (1, 2, 1):
        getattr(torch.cuda, name)(seed)
        assert torch.cuda.initial_seed() == seed
        drawn.append(draw())
    assert drawn[0] == drawn[2] != drawn[1]


@checks("torch.manual_seed", fires=False)
def seeds_the_device():
    assert (torch.manual_seed(3), draw())[1] == (torch.manual_seed(3), draw())[1] != draw()


@checks(*each("torch.cuda", "seed seed_all initial_seed"))
def fresh_seed():
    for reseed in (torch.cuda.seed, torch.cuda.random.seed_all):
        torch.cuda.manual_seed(1)
        reseed()
        seed, drawn = torch.cuda.initial_seed(), draw()
        torch.cuda.manual_seed(seed)
        assert seed != 1 and draw() == drawn


@checks(*each("torch.cuda", "get_rng_state set_rng_state get_rng_state_all set_rng_state_all"))
def rng_state():
    one, all_devices, drawn = torch.cuda.get_rng_state(), torch.cuda.get_rng_state_all(), draw()
    torch.cuda.set_rng_state(one)
    assert draw() == drawn != draw()
    torch.cuda.random.set_rng_state_all(all_devices)
    assert draw() == drawn and len(all_devices) == T.count
    with pytest.warns(UserWarning, match="not restored"):
        torch.cuda.set_rng_state(torch.zeros(3, dtype=torch.uint8))


@checks("torch.random.fork_rng")
def fork_rng():
    with torch.random.fork_rng(devices=[torch.cuda.current_device()]):
        drawn = draw(), torch.rand(2).tolist()
    assert drawn == (draw(), torch.rand(2).tolist())


@checks("torch.Generator")
def generator():
    made = [torch.Generator(device="cuda").manual_seed(5), torch.Generator(torch.device("cuda:0")).manual_seed(5)]
    first, second = (placed(torch.randn(3, device="cuda", generator=one)) for one in made)
    assert first.tolist() == second.tolist()
    assert isinstance(made[0], torch.Generator) and isinstance(torch.default_generator, torch.Generator)
    assert torch.Generator().device.type == "cpu"


@checks("torch.cuda.default_generators", fires=False)
def default_generators():
    assert len(torch.cuda.default_generators) == torch.cuda.device_count()
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    torch.cuda.manual_seed(3)
    expected = [torch.rand(2, device="cuda").tolist() for _ in range(3)]
    assert generator.manual_seed(3).initial_seed() == 3 and generator.device.type == "cuda"
    assert torch.rand(2, device="cuda").tolist() == expected[0]
    state = generator.get_state()
    with torch.cuda.device(0):  # It leaves the generator alone.
        assert torch.rand(2, device="cuda", generator=generator).tolist() == expected[1]
    assert torch.rand(2, device="cuda").tolist() == expected[2]
    generator.set_state(state)
    assert torch.rand(2, device="cuda").tolist() == expected[1]


# Streams and graphs


@checks(*each("torch.cuda", "Stream ExternalStream StreamContext stream current_stream default_stream set_stream"))
def streams():
    default = torch.cuda.default_stream()
    assert torch.cuda.current_stream() == default
    for side, enter in (
        (torch.cuda.Stream(), torch.cuda.stream),
        (torch.cuda.ExternalStream(1), torch.cuda.StreamContext),
    ):
        assert isinstance(side, torch.cuda.Stream) and side != default
        assert T.name not in ("hpu", "xpu") or isinstance(side, driver().Stream)
        side.wait_stream(default)
        with enter(side):
            assert torch.cuda.current_stream() == side
            x = torch.ones(2, device="cuda") * 2
        assert torch.cuda.current_stream(0) == default
        default.wait_event(side.record_event())
        side.synchronize()
        assert x.tolist() == [2, 2] and side.query()
    assert side.device == x.device or T.name != "cpu"
    assert default.cuda_stream == 0 != side.cuda_stream == side.cuda_stream != torch.cuda.Stream().cuda_stream
    assert torch.cuda.ExternalStream(side.cuda_stream) == side
    torch.cuda.set_stream(side)
    assert torch.cuda.current_stream() == side != torch.cuda.default_stream()
    torch.cuda.set_stream(default)


@checks("torch.Tensor.record_stream")
def record_stream():
    assert torch.ones(1).cuda().record_stream(torch.cuda.current_stream()) is None


@checks("torch.cuda.Event")
def event():
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    time.sleep(0.01)
    end.record(torch.cuda.current_stream())
    end.synchronize()
    assert start.elapsed_time(end) >= 9 and end.query()


@checks(*each("torch.cuda", "CUDAGraph graph is_current_stream_capturing"), on=("hpu", "xpu", "mps", "cpu"))
def graph():
    x, total, captured = torch.ones(2).cuda(), torch.zeros(2).cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured, pool=torch.cuda.graph_pool_handle()):
        assert torch.cuda.is_current_stream_capturing()
        y = (x * 2).view(1, 2) + 1
        total += y[0]
    assert not torch.cuda.is_current_stream_capturing()
    assert total.tolist() == [0, 0]
    x.copy_(torch.tensor([2.0, 3.0]))
    captured.replay()
    captured.replay()
    assert (y.tolist(), total.tolist()) == ([[5, 7]], [10, 14])
    assert T.name != "hpu" or (type(captured).__name__ == "HPUGraph") == (os.environ.get("PT_HPU_LAZY_MODE") == "1")
    for kind in (torch.optim.Adam, torch.optim.NAdam, torch.optim.RMSprop):
        replays_its_steps(kind)


def replays_its_steps(kind):
    weight, plain = (nn.Parameter(torch.ones(2, device=device)) for device in ("cuda", "cpu"))
    weight.grad, plain.grad = torch.ones_like(weight), torch.ones_like(plain)
    optimizer, reference = kind([weight], lr=0.1, capturable=True), kind([plain], lr=0.1)
    optimizer.step()
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        optimizer.step()
    for _ in range(5):
        captured.replay()
    for _ in range(6):
        reference.step()
    assert_close(placed(weight), plain.detach(), atol=1e-4, rtol=0)


@checks("torch.cuda.make_graphed_callables")
def graphed_callables():
    graphed = torch.cuda.make_graphed_callables(lambda x: x * 2, (torch.ones(2).cuda(),))
    assert graphed(torch.tensor([3.0, 4.0]).cuda()).tolist() == [6, 8]


# Precision


@checks("torch.autocast", "torch.cuda.amp.autocast")
def autocast():
    x = torch.ones(2, 2).cuda()
    blocks = [
        torch.autocast("cuda"),
        torch.amp.autocast(device_type="cuda", dtype=torch.half),
        torch.cuda.amp.autocast(),
    ]
    for block in (*blocks, torch.autocast(torch.device("cuda").type, torch.float16)):
        with block:
            placed(x @ x, T.half)
            with torch.autocast("cuda", enabled=False):
                placed(x @ x)
    with torch.autocast("cuda", torch.bfloat16):
        placed(x @ x, torch.bfloat16)
    placed(torch.autocast("cuda")(lambda: x @ x)(), T.half)
    placed(x @ x)
    if T.name != "xla":
        with torch.autocast("cuda"):
            large = (100 * x) @ (200 * x.requires_grad_())
            assert large.sum().item() == pytest.approx(160_000, rel=0.01) == large.square().sum().sqrt().item() * 2
            placed(large.scatter_add(0, x.long(), x))
            placed(large.index_put((x[0].long(),), large), T.half)
            for other in (torch.float16, torch.bfloat16):
                placed(torch.stack([torch.cat([x.to(other)] * 2)]), x.to(other).dtype)
            if T.name != "mps":
                assert placed(torch.addmv(x[0], x.half(), x[0]), T.half).tolist() == [3, 3]
                assert placed(torch.linalg.multi_dot([x.half(), x, x]), T.half).tolist() == [[4, 4]] * 2
    if T.name == "cpu":  # As the manual of torch.amp lists them for CUDA.
        with torch.autocast("cuda"):
            for result in (
                large.softmax(0),
                F.layer_norm(large, [2]),
                large.norm(),
                2**large,
                torch.dot(x[0], large[0]),
            ):
                placed(result)
            placed(torch.mv(large, x[0]), T.half)
            placed(x.long().sum(), torch.int64)
            placed(x.double().exp(), torch.float64)
            assert torch.compile(torch.sum, backend="aot_eager")(large).item() == 160_000


@checks(*each("torch", "is_autocast_enabled get_autocast_dtype get_autocast_gpu_dtype"))
def autocast_questions():
    assert not torch.is_autocast_enabled() and torch.get_autocast_gpu_dtype() == T.half
    with torch.autocast("cuda", torch.bfloat16):
        assert torch.is_autocast_enabled() and torch.is_autocast_enabled("cuda")
        assert torch.get_autocast_dtype("cuda") == torch.bfloat16


@checks(*each("torch", "set_autocast_enabled set_autocast_dtype"))
def autocast_switches():
    x = torch.ones(2, 2).cuda()
    with torch.autocast("cuda", torch.bfloat16):
        torch.set_autocast_dtype(x.device.type, torch.half)
        placed(x @ x, T.half)
        torch.set_autocast_enabled(x.device.type, False)
        placed(x @ x)


@checks(*each("torch.amp", "custom_fwd custom_bwd"), *each("torch.cuda.amp", "custom_fwd custom_bwd"))
def custom_function():
    for home, options in ((torch.amp, {"device_type": "cuda"}), (torch.cuda.amp, {})):

        class Square(torch.autograd.Function):
            @staticmethod
            @home.custom_fwd(**options)
            def forward(ctx, x):
                return x @ x

            @staticmethod
            @(home.custom_bwd(**options) if options else home.custom_bwd)
            def backward(ctx, gradient):
                return torch.full_like(gradient, torch.is_autocast_enabled("cuda"))

        x = torch.ones(2, 2, device="cuda", requires_grad=True)
        with torch.autocast("cuda"):
            y = Square.apply(x)
            placed(home.custom_fwd(cast_inputs=torch.float32, **options)(lambda _, x: x @ x)(Square(), y))
        y.sum().backward()
        assert x.grad.sum().item() == 4


@checks("torch.amp.GradScaler", "torch.cuda.amp.GradScaler", "torch.cuda.amp.GradScaler.state_dict")
def scaler():
    scales = T.half == torch.float16
    for made in (torch.amp.GradScaler(), torch.amp.GradScaler("cuda"), torch.cuda.amp.GradScaler(growth_interval=2000)):
        weight = nn.Parameter(torch.ones(1, device="cuda"))
        optimizer = torch.optim.SGD([weight], lr=0.5)
        made.scale(weight.sum()).backward()
        assert (made.is_enabled(), weight.grad.item()) == (scales, 65536 if scales else 1)
        made.step(optimizer)
        made.update()
        assert weight.item() == 0.5
        state = made.state_dict()
        assert (state["scale"], state["growth_interval"]) == (65536 if scales else 1, 2000)
        torch.amp.GradScaler("cpu").load_state_dict(state)
    assert torch.cuda.amp.GradScaler(enabled=False).state_dict() == {}


# Models


@checks(*each("torch.nn.Module", "cuda to half"))
def modules():
    for move in (nn.Module.cuda, lambda m: m.cuda(1), lambda m: m.to("cuda"), lambda m: m.to(0, non_blocking=True)):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.BatchNorm1d(2))
        model[1].weight = model[0].weight
        assert move(model) is model and model[0].weight is model[1].weight
        placed(model(torch.ones(2, 2).cuda()))
    placed(model.half()[0].weight, T.half)
    placed(model[2].num_batches_tracked, torch.int64)
    placed(nn.Linear(1, 1).to("cuda", torch.float16).weight, T.half)
    placed(nn.Linear(1, 1, device="cuda", dtype=torch.float16).weight, T.half)
    placed(nn.LSTM(2, 2).cuda()(torch.ones(1, 1, 2).cuda())[0])
    assert model.to("cpu")[0].weight.is_cpu


@checks("torch.compile", "torch.nn.Module.compile", on=("hpu", "xla"))
def compiled():
    if os.environ.get("PT_HPU_LAZY_MODE") == "1":  # The bridge compiles in eager mode only.
        return "skipped"
    model, x = nn.Linear(2, 2).cuda(), torch.ones(2).cuda()
    expected = model(x).cpu()
    assert_close(placed(torch.compile(model, mode="max-autotune")(x)), expected)  # Inductor would refuse the device.
    model.compile(backend="inductor")
    assert_close(placed(model(x)), expected)


@checks("torch.nn.Embedding", "torch.nn.EmbeddingBag")
def sparse(name):
    indices = torch.tensor([[1, 3]]).cuda()
    kind = getattr(nn, name)
    for layer in (nn.Sequential(kind(5, 2, sparse=True)).cuda()[0], kind(5, 2, sparse=True, device="cuda")):
        output = layer(indices)
        placed(output)
        output.sum().backward()
        assert layer.weight.is_cpu and layer.weight.grad.is_sparse
        assert layer.weight.grad.to_dense().any(1).tolist() == [False, True, False, True, False]
        assert layer.half().weight.dtype == T.half
        assert layer.cpu()(indices.cpu()).is_cpu
    placed(kind(5, 2).cuda().weight)


@checks("torch.nn.functional.scaled_dot_product_attention", on=("hpu",))
def attention():
    from habana_frameworks.torch.hpex.kernels import FusedSDPA

    q, fused, recomputes = torch.randn(1, 2, 4, 8), FusedSDPA.apply, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FusedSDPA, "apply", lambda *args: recomputes.append(args[8]) or fused(*args))
        output = F.scaled_dot_product_attention(q.cuda(), q.cuda(), q.cuda(), is_causal=True, scale=0.5)
        assert_close(placed(output), F.scaled_dot_product_attention(q, q, q, is_causal=True, scale=0.5))
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            F.scaled_dot_product_attention(q.cuda(), q.cuda(), q.cuda())
        assert recomputes == [False]
        with torch.autocast("cuda"):
            nn.TransformerEncoderLayer(8, 2, 8).cuda()(q[0].cuda())
            placed(F.scaled_dot_product_attention(q.cuda(), q.cuda(), q.cuda()), torch.bfloat16)
        assert recomputes == [False] * 3


@checks("torch.nn.attention.sdpa_kernel", "torch.backends.cuda.sdp_kernel")
def attention_kernels():
    q = torch.ones(1, 2, 4, 8, device="cuda")
    for only_cudas in (
        nn.attention.sdpa_kernel(nn.attention.SDPBackend.EFFICIENT_ATTENTION),
        torch.backends.cuda.sdp_kernel(enable_flash=False, enable_math=False),
    ):
        with only_cudas:
            assert_close(placed(F.scaled_dot_product_attention(q, q, q)), q.cpu())


@checks("torch.inference_mode")
def inference_mode():
    weight = torch.ones(2, device="cuda", requires_grad=True)
    with torch.inference_mode():
        doubled = weight * 2
    assert not doubled.requires_grad and doubled.is_inference() == (T.name not in ("hpu", "xla"))
    for decorate in (torch.inference_mode, torch.inference_mode()):
        tripled = decorate(lambda: weight * 3)()
        assert not tripled.requires_grad and tripled.is_inference() == doubled.is_inference()
    assert (weight * 2).requires_grad


@checks(*each("torch.optim", "Adam AdamW SGD Adagrad"))
def fused_optimizer(name):
    weight = nn.Parameter(torch.ones(32, device="cuda", dtype=torch.bfloat16))
    options = {"capturable": True} if "Adam" in name else {}
    optimizer = getattr(torch.optim, name)([weight], lr=0.5, weight_decay=0, fused=True, **options)
    weight.sum().backward()
    optimizer.step()
    assert weight.tolist() == pytest.approx([0.5] * 32, abs=0.01)


# Distributed, on one rank. test_programs.py has two.


@contextmanager
def process_group(backend="nccl", **options):
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, **options)
    try:
        yield
    finally:
        dist.destroy_process_group()


@checks(*each("torch.distributed", "init_process_group is_nccl_available"))
def init_process_group():
    assert dist.is_nccl_available() == bool(T.backend)
    if not T.backend:
        with pytest.raises(NotImplementedError, match="one process"), process_group():
            pass
        return
    for asked in ("nccl", dist.Backend.NCCL, "cpu:gloo,cuda:nccl", None):
        with process_group(asked, device_id=torch.device("cuda:0")):
            assert T.backend in dist.get_backend_config()
            dist.all_reduce(x := torch.ones(1).cuda())
            assert x.item() == 1


_COLLECTIVE = ("cpu", "hpu", "xpu")


@checks(*each("torch.distributed", "get_backend new_group barrier all_reduce"), on=_COLLECTIVE)
def groups():
    with process_group():
        assert dist.get_backend() == dist.get_backend(dist.new_group([0])) == "nccl"
        assert T.backend in dist.get_backend_config(dist.new_group(backend="nccl"))
        assert dist.get_backend(dist.new_group(backend="gloo")) == "gloo"
        dist.barrier(device_ids=[5])
        dist.all_reduce(x := torch.full((1,), 3.0).cuda(), op=dist.ReduceOp.AVG)
        assert x.item() == 3


@checks(*each("torch.distributed", "reduce reduce_scatter reduce_scatter_tensor reduce_scatter_single"), on=_COLLECTIVE)
def averages(name):
    if not hasattr(dist, name):
        return "This torch lacks it."
    result, source = torch.zeros(1).cuda(), torch.full((1,), 3.0).cuda()
    arguments = {"reduce": (result.add_(3 * (name == "reduce")), 0), "reduce_scatter": (result, [source])}
    with process_group():
        getattr(dist, name)(*arguments.get(name, (result, source)), dist.ReduceOp.AVG)
    assert result.item() == 3


@checks("torch.cuda.nccl.version")
def nccl_version():
    assert torch.cuda.nccl.version() >= (2, 10)


@checks("torch.distributed.init_device_mesh", "torch.distributed.DeviceMesh", on=_COLLECTIVE)
def mesh():
    with process_group():
        assert dist.device_mesh.init_device_mesh("cuda", (1,)).device_type == T.type
        assert dist.device_mesh.DeviceMesh("cuda", [0]).device_type == T.type
        from torch.distributed.fsdp import FullyShardedDataParallel

        for device in (0, torch.device("cuda")):
            placed(FullyShardedDataParallel(nn.Linear(2, 1), device_id=device)(torch.ones(2).cuda()))


@checks("torch.nn.parallel.DistributedDataParallel", on=_COLLECTIVE)
def ddp():
    with process_group():
        model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1).cuda(), device_ids=[0], output_device=0)
        assert model.device_ids is None and model.output_device is None
        model(torch.ones(2)).backward()
        assert placed(model.module.weight.grad).tolist() == [[1, 1]]


@checks("torch.nn.SyncBatchNorm.forward", on=_COLLECTIVE)
def sync_batch_norm():
    x = torch.randn(4, 2)
    with process_group():
        model = nn.parallel.DistributedDataParallel(nn.SyncBatchNorm(2).cuda(), device_ids=[0])
        assert_close(placed(model(x)), nn.BatchNorm1d(2)(x))


_COMM = {"broadcast": "broadcast", "broadcast_coalesced": "broadcast", "gather": "gather", "scatter": "scatter"}
_COMM |= {"reduce_add": "reduce", "reduce_add_coalesced": "reduce"}


@checks(*each("torch.cuda.comm", _COMM))
def comm(name):
    with pytest.raises(NotImplementedError, match=rf"comm\.{name} .* torch\.distributed\.{_COMM[name]} instead"):
        getattr(torch.cuda.comm, name)(torch.ones(1), [0])


class Scored(nn.BatchNorm1d):
    def forward(self, x, scale):
        y = super().forward(x) * scale
        return {"y": y, "more": (y.square().mean(), None)}


@checks("torch.nn.DataParallel", "torch.nn.DataParallel.forward", "torch.nn.parallel.data_parallel", fires=False)
def data_parallel():
    x, first, second = torch.randn(6, 2), Scored(2), Scored(2)
    one = nn.DataParallel(Scored(2), device_ids=[0])
    assert_close(placed(one(x, scale=2)["y"]), Scored(2)(x, 2)["y"])
    assert "module.weight" in one.state_dict()
    assert_close(placed(nn.parallel.data_parallel(one.module, (x, 2), [0])["y"]), Scored(2)(x, 2)["y"])
    two = nn.DataParallel(Scored(2), device_ids=[0, 1]).cuda()
    result, shares = two(x, scale=2), [first(x[:3], 2), second(x[3:], 2)]
    assert_close(placed(result["y"]), torch.cat([share["y"] for share in shares]))
    assert_close(placed(two.module.running_mean), first.running_mean)
    assert result["more"][0].shape == (2,) and result["more"][1] is None
    result["more"][0].sum().backward()
    sum(share["more"][0] for share in shares).backward()
    assert_close(placed(two.module.weight.grad), first.weight.grad + second.weight.grad)


@checks(*each("torch.nn.parallel", "scatter gather replicate parallel_apply"), fires=False)
def data_parallel_by_hand():
    x, layer, parallel = torch.randn(5, 2), nn.Linear(2, 1).cuda(), nn.parallel
    shares = parallel.scatter(x, [0, 1])
    assert [len(placed(share.mul_(1))) for share in shares] == [3, 2]
    result = parallel.gather(parallel.parallel_apply(parallel.replicate(layer, [0, 1]), shares), 0)
    assert_close(placed(result), placed(layer(x.cuda())))
    result.sum().backward()
    assert_close(placed(layer.weight.grad)[0], x.sum(0))

    class Ungathered(nn.DataParallel):
        def gather(self, outputs, output_device):
            return outputs

    assert [len(share) for share in Ungathered(layer, [0, 1])(x)] == [3, 2]
    table = nn.Embedding(2, 1, sparse=True).cuda()
    nn.DataParallel(table, [0, 1])(torch.tensor([0, 1, 1])).sum().backward()
    assert table.weight.grad.to_dense().tolist() == [[1], [2]]


@checks(*each("apex.parallel", "DistributedDataParallel convert_syncbn_model"), on=_COLLECTIVE)
def apex_ddp():
    from apex.parallel import DistributedDataParallel, convert_syncbn_model

    with process_group():
        summed = {"gradient_average": False, "gradient_predivide_factor": 4}
        for options, gradient in (({}, 1), ({"delay_allreduce": True}, 1), (summed, 0.25)):
            model = DistributedDataParallel(nn.Linear(2, 1).cuda(), **options)
            model(torch.ones(2).cuda()).backward()
            assert placed(model.module.weight.grad).tolist() == [[gradient] * 2]
        model = DistributedDataParallel(convert_syncbn_model(nn.BatchNorm1d(2)).cuda())
        assert isinstance(model.module, nn.SyncBatchNorm)


# apex. test_apex.py holds the maths to every option.


@checks(*each("apex.amp", "initialize scale_loss master_params state_dict load_state_dict"))
def amp():
    from apex import amp

    model, seen = nn.Sequential(nn.Linear(2, 1, bias=False)).cuda(), []
    model[0].register_forward_hook(lambda layer, inputs, output: seen.append(output.dtype))
    model, optimizer = amp.initialize(model, torch.optim.SGD(model.parameters(), lr=1), opt_level="O1")
    amp.load_state_dict({"loss_scaler0": {"loss_scale": 128.0, "unskipped": 0}})
    output = model(torch.ones(2).cuda())
    with amp.scale_loss(output.sum(), optimizer) as scaled:
        scaled.backward()
    scale = 128 if T.half == torch.float16 else 1
    assert seen == [T.half] and scaled.item() == scale * placed(output).item()
    assert [weight.grad.tolist() for weight in amp.master_params(optimizer)] == [[[1, 1]]]
    assert amp.state_dict()["loss_scaler0"]["loss_scale"] == scale


@checks(*each("apex.normalization", "FusedLayerNorm FusedRMSNorm MixedFusedLayerNorm MixedFusedRMSNorm"))
def norm(name):
    from apex.normalization import fused_layer_norm

    layer, x = getattr(fused_layer_norm, name)(4).cuda(), torch.randn(3, 4)
    expected = F.rms_norm(x, (4,), eps=1e-5) if "RMS" in name else F.layer_norm(x, (4,))
    assert_close(placed(layer(x.cuda())), expected)
    placed(layer(x.cuda().half()), torch.float32 if "Mixed" in name else T.half)


# After one step from a weight of 2 with a gradient of 4, at a rate of 0.1; and the class that Gaudi has for it.
_FUSED = {"FusedAdam": (1.9, "FusedAdamW"), "FusedSGD": (1.6, "FusedSGD"), "FusedLAMB": (1.8, "FusedLamb")}
_FUSED["FusedAdagrad"] = (1.9, None)


@checks(*each("apex.optimizers", _FUSED), *(f"apex.optimizers.{name}.zero_grad" for name in _FUSED))
def apex_optimizers():
    import apex

    for name, (expected, on_gaudi) in _FUSED.items():
        weight = nn.Parameter(torch.full((1,), 2.0).cuda())
        optimizer = getattr(apex.optimizers, name)([weight], lr=0.1)
        (4 * weight).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        assert weight.item() == pytest.approx(expected, abs=1e-4) and weight.grad is None
        if T.name == "hpu" and on_gaudi:
            from habana_frameworks.torch.hpex import optimizers

            assert isinstance(optimizer, getattr(optimizers, on_gaudi))


# pynvml. test_nvml.py has the numbers that differ between the two libraries.

_NVML = {
    **dict.fromkeys(("DeviceGetClockInfo", "DeviceGetMaxClockInfo", "DeviceGetTemperature"), (0,)),
    **dict.fromkeys(("DeviceGetTemperatureThreshold", "DeviceGetCpuAffinity", "DeviceGetViolationStatus"), (1,)),
    **dict.fromkeys(("DeviceClearCpuAffinity", "DeviceSetCpuAffinity", "DeviceGetMinorNumber", "DeviceGetSerial"), ()),
    **dict.fromkeys(("DeviceGetCurrentClocksThrottleReasons", "DeviceGetPerformanceState", "DeviceGetUUID"), ()),
    **dict.fromkeys(("DeviceGetPersistenceMode", "DeviceGetPowerManagementDefaultLimit", "DeviceGetPowerUsage"), ()),
    **dict.fromkeys(("DeviceGetTotalEnergyConsumption", "DeviceGetUtilizationRates"), ()),
    "DeviceGetMemoryErrorCounter": (0, 0, 2),
}


@contextmanager
def nvml_session():
    import pynvml

    pynvml.nvmlInit()
    try:
        yield pynvml, pynvml.nvmlDeviceGetHandleByIndex(T.count - 1)
    finally:
        pynvml.nvmlShutdown()


@checks(*(f"pynvml.nvml{name}" for name in _NVML))
def sensors(name):
    with nvml_session() as (pynvml, handle):
        arguments = (handle, *_NVML[name[4:]])
        if T.name != "hpu":
            with pytest.raises(pynvml.NVMLError_NotSupported) as caught:
                getattr(pynvml, name)(*arguments)
            assert caught.value.value == pynvml.NVML_ERROR_NOT_SUPPORTED
            return
        import pyhlml

        theirs, asked = getattr(pyhlml, f"hlml{name[4:]}"), []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(pyhlml, f"hlml{name[4:]}", lambda *args: asked.append(args[0]) or theirs(*args))
            answer = getattr(pynvml, name)(*arguments)
        assert asked == [handle] and not isinstance(answer, bytes)


@checks(*each("pynvml", "nvmlInit nvmlShutdown nvmlDeviceGetCount nvmlDeviceGetHandleByIndex nvmlDeviceGetName"))
def nvml_basics():
    with nvml_session() as (pynvml, handle):
        assert pynvml.nvmlDeviceGetCount() == T.count
        assert pynvml.nvml.nvmlDeviceGetName(handle) == torch.cuda.get_device_name()
        with pytest.raises(pynvml.NVMLError):
            pynvml.nvmlDeviceGetHandleByIndex(T.count)
    with pytest.raises(pynvml.NVMLError):
        pynvml.nvmlDeviceGetCount()


@checks("pynvml.nvmlDeviceGetMemoryInfo", on=("cpu", "hpu", "xpu", "mps"))
def nvml_memory():
    kept = torch.ones(2**18).cuda()
    with nvml_session() as (pynvml, _):
        memory = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0))
    assert memory.total == memory.used + memory.free and memory.used >= kept.nbytes


_EVENTS = "nvmlEventSetCreate nvmlDeviceRegisterEvents nvmlEventSetWait nvmlEventSetFree nvmlDeviceGetHandleByUUID"


@checks(*each("pynvml", _EVENTS), on=("hpu",))
def nvml_events():
    with nvml_session() as (pynvml, handle):
        assert pynvml.nvmlDeviceGetHandleByUUID(pynvml.nvmlDeviceGetUUID(handle)).value == handle.value
        events = pynvml.nvmlEventSetCreate()
        pynvml.nvmlDeviceRegisterEvents(handle, pynvml.nvmlEventTypeXidCriticalError, events)
        with pytest.raises(pynvml.NVMLError, match="hlmlEventSetWait"):
            pynvml.nvmlEventSetWait(events, 1)
        pynvml.nvmlEventSetFree(events)


def run_all(name):
    """For each rule, an empty string or what went wrong."""
    vars(T).update(TARGETS[name], name=name, cuda_device=torch.device("cuda:0"))
    if name not in ("cpu", "xla"):
        accel.simulate(name, devices=T.count)
    results, outcomes = {}, {}
    for call, entry in CHECKS.items():
        if name not in entry.on:
            continue
        arguments = (call.rpartition(".")[2],) * entry.check.__code__.co_argcount
        if (entry.check, arguments) not in outcomes:
            outcomes[entry.check, arguments] = run_one(entry.check, arguments)
        results[call], fired = outcomes[entry.check, arguments]
        # Habana's optimizers have their own zero_grad.
        expected = name == "hpu" and entry.fires and not (call.endswith("zero_grad") and "Adagrad" not in call)
        if expected and fired is not None and call not in fired:
            results[call] = f"The report lacks this rule, and has {fired}"
    return results


def run_one(check, arguments):
    with accel.migrate(T.name):
        try:
            skipped = check(*arguments)
        except (Exception, pytest.fail.Exception):
            return traceback.format_exc(), None
        return "", None if skipped else {firing.call for firing, _ in Migration.active.report.rows()}


if __name__ == "__main__":
    print(json.dumps(run_all(sys.argv[1])))
