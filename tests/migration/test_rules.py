"""The table of rules, and `accel rules`."""

import json

import pytest
import torch

import accel
from accel.accelerators import CUDAAccelerator
from accel.cli import main
from scripts.gaudi_table import STATUS


def listed(capsys, *words):
    assert main(["rules", *words, "--json"]) == 0
    return {row["call"]: row for row in json.loads(capsys.readouterr().out)}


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
