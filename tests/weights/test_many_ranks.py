"""Loading, initialising and saving under each strategy on four real ranks, and exporting their checkpoints."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import accel
from tests.cli.helpers import in_new_process
from tests.weights.models import Net, assert_same

pytest.importorskip("safetensors")
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    # Without the threshold glibc keeps freed blocks of up to 32 MiB, which a real model's tensors exceed.
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2]), "MALLOC_MMAP_THRESHOLD_": "65536"}
    command = [sys.executable, Path(__file__).with_name("many_ranks.py")]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=550)
    shutil.rmtree(folder / "large", ignore_errors=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return folder


@pytest.mark.parametrize(
    ("form", "kind", "strategy"),
    [
        ("fully_shard", "Sharded", "fsdp"),
        ("split and sharded", "Split", "{class_path: ModelParallelStrategy, init_args: {tensor_parallel_size: 2}}"),
    ],
    ids=["fsdp", "model parallel"],
)
def test_one_process_exports_the_shards_of_a_module_that_cuts_itself_up(saved, form, kind, strategy):
    Path("run.yaml").write_text(
        f"model: {{class_path: tests.weights.many_ranks.{kind}}}\ntrainer: {{devices: 4, strategy: {strategy}}}"
    )
    words = "export", "run.yaml", "--target=safetensors", "--module=net", "--ckpt", saved / f"{form}.ckpt"
    in_new_process(*words, PYTHONPATH=str(Path(__file__).parents[2]))
    accel.weights.load(exported := Net(), "model")
    accel.weights.load(expected := Net(), saved / form)
    assert_same(exported, expected)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
@pytest.mark.parametrize("rank", range(4))
def test_a_rank_holds_its_share_and_the_largest_tensor(saved, rank):
    found, slack = json.loads((saved / f"memory-{rank}.json").read_text()), 4 * 2**20
    assert found["load"] < found["largest"]
    assert found["save"] < 2 * found["largest"] + slack  # gloo gathers through a buffer of its own.
    for work in ("place", "initialise"):
        assert found["share"] - slack < found[work] < found["share"] + found["largest"] + slack
