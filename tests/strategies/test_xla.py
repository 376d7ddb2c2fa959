import json
import os
import subprocess
import sys
from collections import UserDict, namedtuple
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from accel import Trainer
from accel.accelerators import XLAAccelerator
from accel.errors import MisconfigurationException
from accel.strategies import XLAStrategy
from tests.manual import printed_arguments
from tests.strategies.xla_scenarios import SCENARIOS

ROOT = Path(__file__).parents[2]
Pair = namedtuple("Pair", "inputs label")


@dataclass(frozen=True)
class Record:
    values: object
    task: str


def run_on_xla(*arguments, folder=None):
    if find_spec("torch_xla") is None:
        pytest.skip("needs torch_xla: run `make test-xla`")
    variables = {"PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1", "CPU_NUM_DEVICES": "2", "PYTHONPATH": str(ROOT)}
    variables["TF_CPP_MIN_LOG_LEVEL"] = "2"
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)


@pytest.fixture(scope="module", params=[1, 2], ids=["one device", "two devices"])
def outcomes(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("xla")
    process = run_on_xla("-m", "tests.strategies.xla_scenarios", str(request.param), folder=folder)
    report = folder / "failures.json"
    crashed = dict.fromkeys(SCENARIOS, f"Exit code {process.returncode}:\n{process.stderr[-3000:]}")
    return crashed | (json.loads(report.read_text()) if report.exists() else {})


@pytest.mark.xla
@pytest.mark.parametrize("name", SCENARIOS)
def test_on_the_real_runtime(outcomes, name):
    assert outcomes[name] is None, outcomes[name]


@pytest.mark.xla
def test_it_passes_the_conformance_kit():
    process = run_on_xla("-m", "accel", "devices", "xla", "--check", "--json", "--time-limit", "1500")
    (row,) = json.loads(process.stdout)
    assert row["count"] == 2
    assert not [check for check in row["checks"] if not check["passed"] and "times the" not in check["detail"]]
    assert [check["name"] for check in row["checks"] if check["skipped"]] == ["fsdp", "copy stream", "memory"]


@pytest.mark.xla
def test_the_text_config_trains_on_two_devices():
    words = printed_arguments("docs/xla.md", "PJRT_DEVICE=CPU CPU_NUM_DEVICES=2 accel")
    process = run_on_xla("-m", "accel", *words, "trainer.max_steps=3", "trainer.limit_val_batches=2")
    assert process.returncode == 0, process.stderr
    assert "2 x xla, strategy xla" in process.stderr
    (checkpoint,) = Path().rglob("*.ckpt")
    assert torch.load(checkpoint)["global_step"] == 3


@pytest.mark.xla
def test_detection_agrees_with_torch_xla_and_does_not_import_it():
    program = """
import sys
from accel.accelerators import registry, xla
count = registry.resolve("xla").auto_device_count()
assert registry.resolve("auto").name() != "xla" and "torch_xla" not in sys.modules
import torch_xla
from torch_xla._internal import tpu
assert count == torch_xla.device_count() == 2
assert (xla._GOOGLE, set(xla._DEVICES_PER_CHIP)) == (tpu._GOOGLE_PCI_VENDOR_ID, set(tpu._TPU_PCI_DEVICE_IDS))
"""
    process = run_on_xla("-c", program)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(
    "sample",
    [
        lambda i: torch.full((2, 3), i),
        lambda i: (torch.full((3,), i), i),
        lambda i: Pair(torch.full((3,), i), i / 2),
        lambda i: {"image": {"pixels": torch.full((3,), i)}, "boxes": [i, i + 1]},
        lambda i: UserDict(ids=torch.full((3,), i)),
    ],
)
def test_merged_batches_are_the_big_batch(sample):
    samples = [sample(index) for index in range(7)]
    merged = XLAStrategy().merge_batches([default_collate(samples[:4]), default_collate(samples[4:])])
    assert type(merged) is type(default_collate(samples))
    torch.testing.assert_close(merged, default_collate(samples))


def test_text_arrays_and_records_merge_too():
    batches = [
        {"names": ["a", "b"], "record": Record(np.array([1, 2]), "sum"), "mask": None, "scale": torch.tensor(2)},
        {"names": ["c"], "record": Record(np.array([3]), "sum"), "mask": None, "scale": torch.tensor(2)},
    ]
    merged = XLAStrategy().merge_batches(batches)
    assert (merged["names"], merged["mask"], merged["scale"]) == (["a", "b", "c"], None, 2)
    assert (merged["record"].values.tolist(), merged["record"].task) == ([1, 2, 3], "sum")
    assert (batches[0]["names"], batches[0]["record"].values.tolist()) == (["a", "b"], [1, 2])


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"ids": torch.ones(2, 5)}, {"ids": torch.ones(2, 7)}, r"batch\['ids'\]: its shapes are \(2, 5\) and \(2, 7\)"),
        ({"a": torch.ones(2)}, {"b": torch.ones(2)}, "its keys differ"),
        ([torch.ones(2)], [torch.ones(2)] * 2, "its length differs"),
        ([torch.ones(2), 5], [torch.ones(2), 6], r"batch\[1\]: it differs"),
        (torch.ones(2), None, "its type differs"),
        (*[torch.nn.utils.rnn.pack_sequence([torch.ones(2)])] * 2, "PackedSequence"),
    ],
)
def test_batches_that_cannot_merge_are_refused(first, second, message):
    with pytest.raises(MisconfigurationException, match=message):
        XLAStrategy().merge_batches([first, second])


@pytest.fixture
def four_devices(monkeypatch):
    """Planning asks for the count alone, so it needs no torch_xla."""
    monkeypatch.setenv("PJRT_DEVICE", "CPU")
    monkeypatch.setenv("CPU_NUM_DEVICES", "4")
    monkeypatch.setattr(XLAAccelerator, "is_available", staticmethod(lambda: True))


@pytest.mark.parametrize("strategy", ["auto", "xla", "ddp"])
def test_all_devices_share_one_process(four_devices, strategy):
    trainer = Trainer(accelerator="xla", devices=[3, 2, 1, 0], strategy=strategy)
    assert (trainer.plan.strategy, trainer.world_size, trainer.strategy.batches_per_step) == ("xla", 1, 4)
    assert trainer.strategy.root_device == torch.device("xla", 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"devices": 2}, "devices=1 or devices=4"),
        ({"devices": 2, "num_nodes": 2}, "num_nodes=1"),
        ({"devices": 4, "num_nodes": 2}, "num_nodes=1"),
        ({"accelerator": "cpu", "strategy": "xla"}, "XLA devices only"),
    ],
)
def test_what_spmd_cannot_do_is_refused(four_devices, arguments, message):
    with pytest.raises(MisconfigurationException, match=message):
        Trainer(**{"accelerator": "xla", **arguments})


def test_lightnings_process_arguments_are_refused():
    with pytest.raises(MisconfigurationException, match="no argument 'sync_module_states'"):
        XLAStrategy(sync_module_states=False)
