"""Whole CUDA programs run unedited, and learn as their hand-ported twins do."""

import json
from functools import cache
from pathlib import Path

import pytest

from tests.migration.helpers import accel_run, python

PROGRAMS = Path(__file__).parent / "programs"
# The apex twin has torch's LayerNorm and AdamW, which round 16-bit values at other places.
TOLERANCES = {"amp": 1e-6, "ddp": 1e-4, "apex_nvml": 0.03}
EVERYWHERE = [pytest.param(target, marks=pytest.mark.slow) for target in ("cpu", "hpu", "xpu")]


@cache
def twins(target):
    return json.loads(python(PROGRAMS / "twins.py", target).stdout)


def options(target, count=1):
    return ["--to", target, *(["--simulate", f"{target}:{count}"] if target in ("hpu", "xpu") else [])]


def torchrun(target, *words):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
    return python(*launch, "--rdzv-endpoint=127.0.0.1:0", "-m", "--", "accel", "run", *options(target, 2), *words)


def check(done, program, target, tolerance=None):
    result = json.loads(next(line for line in done.stdout.splitlines() if line.startswith("{")))
    assert result["device"] == "cuda" and f"Migration to {target}" in done.stderr
    assert result["losses"] == pytest.approx(twins(target)[program], rel=tolerance or TOLERANCES[program])
    assert result["losses"][-1] < 0.6 * result["losses"][0]
    return result


@pytest.mark.parametrize("target", [*EVERYWHERE, pytest.param("xla", marks=pytest.mark.xla)])
def test_amp_with_a_scaler(target):
    done = accel_run(*options(target), PROGRAMS / "amp.py", "--epochs", 3)
    # XLA fuses a whole graph, so where the twin ends its graphs changes the rounding.
    result = check(done, "amp", target, 0.02 if target == "xla" else None)
    assert result["dtype"] == ("torch.bfloat16" if target in ("hpu", "xla") else "torch.float16")
    assert "torch.Tensor.cuda x12" in done.stderr


@pytest.mark.slow
def test_a_lazy_gaudi_gets_its_steps_marked():
    done = accel_run(*options("hpu"), PROGRAMS / "amp.py", env={"PT_HPU_LAZY_MODE": "1"})
    check(done, "amp", "hpu")
    assert "mark_step" not in done.stderr


@pytest.mark.parametrize("target", EVERYWHERE)
def test_ddp_over_nccl_under_torchrun(target):
    done = torchrun(target, "--log", "rules.log", PROGRAMS / "ddp.py")
    check(done, "ddp", target)
    assert done.stderr.count("Migration to") == 1
    for log in ("rules.log", "rules.rank1.log"):
        assert "torch.distributed.init_process_group x1" in Path(log).read_text()


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "hpu"])
def test_ddp_over_nccl_in_spawned_children(target):
    done = accel_run(*options(target, 2), PROGRAMS / "ddp.py")
    check(done, "ddp", target)
    assert "torch.distributed.init_process_group x2" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "hpu"])
def test_sync_batchnorm_gives_the_numbers_of_one_process(target):
    done = accel_run(*options(target, 2), PROGRAMS / "sync_batchnorm.py")
    assert "torch.nn.SyncBatchNorm.forward x2" in done.stderr


@pytest.mark.parametrize("target", EVERYWHERE)
def test_apex_with_pynvml(target):
    done = accel_run(*options(target), PROGRAMS / "apex_nvml.py")
    check(done, "apex_nvml", target)
    assert ("% busy" if target == "hpu" else "Not Supported") in done.stdout
    assert ("uses FusedAdamW" in done.stderr) == (target == "hpu")


@pytest.mark.slow
def test_apexs_ddp_shares_weights_and_gradients():
    assert "apex.parallel.DistributedDataParallel x3" in torchrun("hpu", PROGRAMS / "apex_ddp.py").stderr


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "hpu"])
def test_fully_shard_draws_its_shards_apart_and_needs_no_avg(target):
    assert "torch.distributed.reduce_scatter x1" in torchrun(target, PROGRAMS / "sharded.py").stderr


@pytest.mark.slow
@pytest.mark.parametrize(("target", "dtype"), [("cpu", "torch.float16"), ("hpu", "torch.bfloat16")])
def test_libraries_keep_their_mixed_precision_and_scaler(target, dtype):
    done = accel_run(*options(target), PROGRAMS / "libraries.py", env={"HF_HUB_OFFLINE": "1"})
    expected = {name: ["cuda:0", dtype] for name in ("transformers", "accelerate", "lightning")}
    assert json.loads(done.stdout.splitlines()[-1]) == {**expected, "scaled": [target == "cpu"] * 2}
    assert ("Hub kernels do not support hpu" in done.stderr) == (target == "hpu")
