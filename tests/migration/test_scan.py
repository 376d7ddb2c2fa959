import json
import random
from pathlib import Path

import pytest

from accel.cli import main
from tests.migration.helpers import ROOT

# A comment gives the verdict and the call that the scan must find on its line, and no other line may have any.
SOURCE = """\
import torch as th, torch.distributed as dist  # café
import torch.nn.functional as F
from torch import cuda as gpu, nn
from torch.cuda.memory import empty_cache as free
from torch.cuda.amp import *
from pynvml import *
from apex.optimizers.fused_adam import FusedAdam
from apex.contrib import xentropy  # blocking apex.contrib.xentropy
from . import cupy
import cupy as cp  # blocking cupy
import triton  # blocking triton
from torch.utils.cpp_extension import CUDAExtension, load
raise SystemExit("never run: torch.cuda.synchronize()")
wait = gpu.synchronize
wait()  # matched torch.cuda.synchronize
free()  # ignored torch.cuda.empty_cache
device = th.device("cuda:1")  # matched torch.device
th.zeros(1, device=device)  # matched torch.zeros
th.zeros(1, device="cpu").to("cpu").float().numpy()
th.ones(1, dtype=th.half)  # matched torch.ones
th.tensor([1], device=0)  # matched torch.tensor
nn.Linear(1, 1, device=f"cuda:{rank}")  # matched torch.nn.Linear
x.to(device)  # matched torch.Tensor.to
(x
 .cuda())  # matched torch.Tensor.cuda
x.half()  # matched torch.Tensor.half
if x.is_cuda: pass  # matched torch.Tensor.is_cuda
if device.type == "cuda": pass  # matched torch.device.type
Tensor = gpu.FloatTensor  # modified torch.cuda.FloatTensor
GradScaler()  # modified torch.cuda.amp.GradScaler
th.autocast("cpu")
th.amp.autocast(device_type="cuda")  # matched torch.autocast
th.backends.cudnn.benchmark = True  # modified torch.backends.cudnn.benchmark
dist.init_process_group("gloo")
dist.init_process_group(backend="nccl")  # matched torch.distributed.init_process_group
nn.Embedding(2, 2)
nn.Embedding(2, 2, sparse=True)  # modified torch.nn.Embedding
F.scaled_dot_product_attention(q, k, v)  # modified torch.nn.functional.scaled_dot_product_attention
isinstance(model, nn.DataParallel)
nn.DataParallel(model)  # modified torch.nn.DataParallel
gpu.comm.scatter(x)  # blocking torch.cuda.comm.scatter
gpu.power_draw()  # blocking torch.cuda.power_draw
FusedAdam(parameters)  # modified apex.optimizers.FusedAdam
nvmlDeviceGetPowerUsage(handle)  # matched pynvml.nvmlDeviceGetPowerUsage
nvmlSystemGetDriverVersion()  # blocking pynvml.nvmlSystemGetDriverVersion
cp.zeros(3)  # blocking cupy.zeros
cupy.zeros(3)
CUDAExtension("fast", ["fast.cu"])  # blocking torch.utils.cpp_extension.CUDAExtension
load("fast", ["fast.cpp"])
load("fast", ["fast.cu"])  # blocking torch.utils.cpp_extension.load
first, count = "cuda:0", 2
x.to(first)  # matched torch.Tensor.to
x.to(count)
if device.type in ("cuda", "xpu"): pass  # matched torch.device.type
th.autocast(device_type=device.type)  # matched torch.autocast
th.GradScaler()  # modified torch.amp.GradScaler
class Pool(gpu.MemPool): pass  # blocking torch.cuda.MemPool
nn.parallel.data_parallel.DataParallel(model)  # modified torch.nn.DataParallel
th.utils.data.dataloader.DataLoader(x, pin_memory=True)  # matched torch.utils.data.DataLoader
gpu.Stream.synchronize(stream)  # matched torch.cuda.Stream
kind: gpu.Stream  # matched torch.cuda.Stream
th.backends.cuda.sdp_kernel(enable_math=False)  # modified torch.backends.cuda.sdp_kernel
@triton.jit  # blocking triton.jit
def kernel(): pass
"""
EXPECTED = [
    (number, *line.rpartition("  # ")[2].split())
    for number, line in enumerate(SOURCE.splitlines(), 1)
    if "  # " in line and number > 1
]


@pytest.fixture
def scan(capsys):
    def run(*paths, to="hpu"):
        status = main(["scan", *map(str, paths), "--to", to, "--json"])
        return status, json.loads(capsys.readouterr().out)

    return run


def found(result, *keys):
    return [tuple(finding[key] for key in keys or ("line", "verdict", "call")) for finding in result["findings"]]


def notebook(*cells):
    cells = [{"cell_type": "code", "source": cell.splitlines(keepends=True)} for cell in cells]
    Path("book.ipynb").write_text(json.dumps({"cells": [{"cell_type": "markdown", "source": "x.cuda()"}, *cells]}))
    return "book.ipynb"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_every_call_is_found_however_the_file_was_saved(scan, encoding, newline):
    Path("train.py").write_text(SOURCE, encoding=encoding, newline=newline)
    status, result = scan("train.py")
    assert (status, found(result), result["skipped"]) == (1, EXPECTED, [])
    assert all(finding["fix"] for finding in result["findings"] if finding["verdict"] == "blocking")


def test_a_declared_encoding_is_used(scan):
    Path("train.py").write_bytes('# coding: shift_jis\nname = "表"\nx.cuda()\n'.encode("shift_jis"))  # It ends in 0x5c.
    assert found(scan("train.py")[1]) == [(3, "matched", "torch.Tensor.cuda")]


def test_the_verdict_depends_on_the_target(scan):
    Path("a.py").write_text("import torch, pynvml\ntorch.cuda.empty_cache()\npynvml.nvmlDeviceGetPowerUsage(0)\n")
    outcomes = {to: scan("a.py", to=to) for to in ("hpu", "xpu", "cuda")}
    assert {to: (status, found(result, "verdict")) for to, (status, result) in outcomes.items()} == {
        "hpu": (0, [("ignored",), ("matched",)]),
        "xpu": (1, [("matched",), ("blocking",)]),
        "cuda": (0, [("matched",), ("matched",)]),
    }


def test_notebooks_with_magics(scan):
    path = notebook(
        "!pip install it's \\\n  more\n%matplotlib inline\nimport torch.cuda as gpu\nfiles = !ls\ngpu.init?",
        "%%time\nif True:\n    !nvidia-smi\n    y = (7\n% 2)\n    gpu.init()",
        "%%bash\nx.cuda()",
        "%timeit -n 10 x.half()\nawait work()\nz = %time x.cuda()",
        "def broken(:\n  x.cuda()",
        "  gpu.empty_cache()\n",
    )
    status, result = scan(path)
    assert found(result, "cell", "line", "call") == [
        (3, 6, "torch.cuda.init"),
        (5, 1, "torch.Tensor.half"),
        (5, 3, "torch.Tensor.cuda"),
        (7, 1, "torch.cuda.empty_cache"),
    ]
    assert status == 0 and [item["reason"][:14] for item in result["skipped"]] == ["cell 6, line 1"]


def test_a_folder_is_walked_and_bad_files_are_named_and_skipped(capsys):
    files = {"ok.py": "x.cuda()", "old.py": "print 'x'", "zero.py": "a\0b = 1", "deep.py": "x = " + "-" * 10**5 + "1"}
    files |= {"big.py": "#" * (5 * 2**20 + 1), "cut.ipynb": '{"cells": [', "list.ipynb": "[1]", "kernel.cu": ""}
    files |= {"env/pyvenv.cfg": "", "env/lib.py": "import cupy", ".git/hook.py": "import cupy", "notes.txt": "x.cuda()"}
    for name, text in files.items():
        Path("src", name).parent.mkdir(parents=True, exist_ok=True)
        Path("src", name).write_text(text)
    assert main(["scan", "src", "--to", "hpu"]) == 1
    out, err = (text.replace("\\", "/").splitlines() for text in capsys.readouterr())
    assert [line.split(": ")[:2] for line in out[:-1]] == [["src/kernel.cu:1", "blocking"], ["src/ok.py:1", "matched"]]
    assert " Fix: " in out[0] and out[-1].endswith("Files read: 2. Skipped: 6.")
    skipped = ["big.py", "cut.ipynb", "deep.py", "list.ipynb", "old.py", "zero.py"]
    assert [line.split(":")[0] for line in err] == [f"Skipped src/{name}" for name in skipped]


def test_a_missing_path_is_bad_usage(capsys):
    assert main(["scan", "nowhere", "--to", "hpu"]) == 2
    assert "nowhere" in capsys.readouterr().err


def test_the_programs_that_run_have_nothing_blocking(scan):
    status, result = scan(ROOT / "tests/migration/programs")
    assert status == 0 and len(result["findings"]) > 30


def test_damaged_sources_never_crash_the_scan(scan):
    chance = random.Random(0)
    samples = {".py": SOURCE.encode(), ".ipynb": Path(notebook("%time x.cuda()\n!ls", SOURCE)).read_bytes()}
    Path("src").mkdir()
    for index in range(200):
        suffix = chance.choice(list(samples))
        data = bytearray(samples[suffix])
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(data))
            data[at : at + chance.randint(0, 9)] = chance.choice([b"", b"%", b"\n!", b"\\", b"\xff", b"\0", b"(", b"."])
        Path(f"src/{index}{suffix}").write_bytes(data)
    result = scan("src")[1]
    assert result["files"] + sum(not item["reason"].startswith("cell") for item in result["skipped"]) == 200
    assert 0 < result["files"] < 200


GUARDED = """\
import contextlib, importlib.util, sys, torch
try:
    import triton  # note
    from flash_attn import flash_attn_func  # note
except (ImportError, OSError):
    triton = None
with contextlib.suppress(ImportError):
    from apex.contrib import xentropy  # note
if importlib.util.find_spec("cupy") is not None:
    import cupy  # note
if is_xformers_available():
    import xformers.ops  # note
def attend(q):
    return flash_attn_func(q) if triton else q  # note
try:
    torch.cuda.power_draw()  # note
except RuntimeError:
    pass
absent = not torch.cuda.is_available()
if absent or torch.cuda.device_count() == 0:
    torch.cuda.comm.scatter(x)  # note
if device.type == "cuda":
    pass
else:
    torch.cuda.clock_rate()  # note
if torch.version.cuda is None or (torch.version.hip is not None and args.fast):
    torch.cuda.nccl.unique_id()  # note
def fused(x):
    if not is_tensorrt_available():
        return x
    import tensorrt  # note
if importlib.util.find_spec("cudf") is None:
    cudf = None
else:
    import cudf  # note
"""
UNGUARDED = """\
import sys, torch
try:
    import triton  # blocking
except ImportError:
    raise SystemExit("pip install triton")
try:
    import cupy  # blocking
except KeyError:
    pass
try:
    import cudf  # note
    torch.cuda.power_draw()  # blocking
except ImportError:
    import pycuda  # blocking
cudf.read_csv(path)  # blocking
if torch.cuda.is_available() and torch.version.cuda is not None:
    import tensorrt  # blocking
if not torch.cuda.is_available() or args.fast:
    torch.cuda.power_draw()  # blocking
fast = not torch.cuda.is_available()
fast = args.fast
if fast:
    torch.cuda.power_draw()  # blocking
def needs_it():
    if not is_cupy_available():
        raise ImportError("pip install cupy")
    import cupy  # blocking
"""


@pytest.mark.parametrize(("source", "expected_status"), [(GUARDED, 0), (UNGUARDED, 1)], ids=["guarded", "unguarded"])
def test_what_the_program_guards_is_a_note(scan, source, expected_status):
    Path("train.py").write_text(source)
    status, result = scan("train.py")
    marked = [(number, line.split("# ")[1]) for number, line in enumerate(source.splitlines(), 1) if "# " in line]
    assert [row for row in found(result, "line", "verdict") if row[1] in ("note", "blocking")] == marked
    assert status == expected_status
