"""The table, `accel rules` and the docs page. `python -m tests.migration.test_rules` writes that page."""

import json

import pytest
import torch

import accel
from accel.accelerators import CUDAAccelerator, registry
from accel.cli import main
from accel.migration.rules import table
from accel.migration.target import Target
from tests.migration.gaudi_table import STATUS
from tests.migration.helpers import ROOT

PAGE = ROOT / "docs" / "migration-rules.md"
HEAD = """\
# Migration rules

What happens to each CUDA call under [migration](migration.md). The effects are those on HPU, and the other columns
give each target's verdict. `accel rules --to NAME` prints another target's effects. A star marks a rule that Intel's
GPU migration table lacks.

`python -m tests.migration.test_rules` writes this page from the table in `accel/migration/rules.py`.

| call | effect on HPU | HPU | XPU | MPS | XLA | CPU |
|---|---|---|---|---|---|---|
"""


def page():
    tables = [table(Target(registry.lookup(name)(), name == "cpu")) for name in ("hpu", "xpu", "mps", "xla", "cpu")]
    rows = []
    for name, rule in sorted(tables[0].items()):
        verdicts = " | ".join(other[name].verdict for other in tables)
        rows.append(f"| `{name}`{'' if rule.call in STATUS else ' *'} | {rule.effect} | {verdicts} |\n")
    return HEAD + "".join(rows)


def listed(capsys, *words):
    assert main(["rules", *words, "--json"]) == 0
    return {row["call"]: row for row in json.loads(capsys.readouterr().out)}


@pytest.mark.skipif(torch.__version__ < "2.13", reason="XPU's verdicts follow what torch.xpu has")
def test_the_docs_page_is_current():
    assert PAGE.read_text(encoding="utf-8") == page(), "Run python -m tests.migration.test_rules"


def test_hpu_has_all_162_rules_under_intels_names_and_statuses(capsys):
    rules = listed(capsys, "--to", "hpu")
    assert len(STATUS) == 162
    carried = dict.fromkeys(("torch.nn.DataParallel", "apex.parallel.DistributedDataParallel"), "hpu_modified")
    assert {call: rules[call]["status"] for call in STATUS} == STATUS | carried
    assert all(row["effect"].endswith(".") for row in rules.values())


@pytest.mark.parametrize(
    ("target", "half", "scaler", "backend"),
    [
        ("HPU", "bfloat16", "hpu_modified", "hccl"),
        ("xpu", "float16", "xpu_match", "xccl"),
        ("cpu", "float16", "cpu_match", "gloo"),
        ("mps", "float16", "mps_match", "NotImplementedError"),
        ("tpu", "bfloat16", "xla_modified", "NotImplementedError"),
    ],
)
def test_targets_that_are_not_here_substitute_only_what_they_lack(capsys, target, half, scaler, backend):
    rules = listed(capsys, "--to", target)
    assert f" {half} " in rules["torch.Tensor.half"]["effect"]
    assert rules["torch.cuda.amp.GradScaler"]["status"] == scaler
    assert backend in rules["torch.distributed.init_process_group"]["effect"]


def test_on_cuda_nothing_is_patched(capsys):
    class Present(CUDAAccelerator):
        auto_device_count = classmethod(lambda cls: 1)
        is_available = classmethod(lambda cls: True)

        def dtype_substitute(self, dtype, device):
            return None

        def loss_scaling_obstacle(self, device):
            return None

    assert {row["effect"] for row in listed(capsys, "--to", "cuda").values()} == {"Unchanged."}
    before = torch.cuda.is_available, torch.nn.Module.cuda
    with accel.migrate(Present()):
        assert (torch.cuda.is_available, torch.nn.Module.cuda) == before
        assert not torch.overrides._get_current_function_mode_stack()


def test_the_plain_listing_has_a_line_for_each_rule(capsys):
    assert main(["rules", "--to", "hpu"]) == 0
    lines = [line.split(None, 2) for line in capsys.readouterr().out.splitlines()]
    assert ["torch.cuda.memory.empty_cache", "hpu_mismatch", "Does nothing."] in lines
    assert main(["rules", "--to", "gaudy"]) == 2


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
