import json
from pathlib import Path

import pytest

from accel.cli import main
from tests.cli.helpers import in_new_process, results

BROKEN_PLUGIN = """
from accel.accelerators import CPUAccelerator


class Broken(CPUAccelerator):
    def setup_device(self, device):
        raise RuntimeError("the card fell off the bus")
"""


def test_each_accelerator_has_a_row(capsys):
    rows = {row["name"]: row for row in results(capsys, "devices")}
    assert rows.keys() >= {"cpu", "cuda", "mps", "xla", "hpu", "xpu"}
    for row in rows.values():
        assert row["available"] == (row["count"] > 0) == (row["reason"] is None)
        assert row["simulated"] is False
    assert rows["cpu"]["devices"][0]["error"] is None


def test_the_listing_shows_memory_and_precisions(capsys):
    assert main(["devices", "CPU"]) == 0
    listing = capsys.readouterr().out
    assert "GiB; computes correctly" in listing and "bf16-mixed" in listing and "cuda" not in listing


def test_a_device_that_is_detected_but_cannot_compute():
    Path("broken_plugin.py").write_text(BROKEN_PLUGIN)
    Path("broken-1.dist-info").mkdir()
    Path("broken-1.dist-info/METADATA").write_text("Name: broken\nVersion: 1\n")
    Path("broken-1.dist-info/entry_points.txt").write_text("[accel.accelerators]\nbroken = broken_plugin:Broken\n")
    (row,) = json.loads(in_new_process("devices", "broken", "--json", status=1).stdout)
    assert not row["available"]
    assert "the card fell off the bus" in row["reason"]


@pytest.mark.slow
def test_check_runs_the_conformance_kit_on_a_simulated_device():
    (row,) = json.loads(in_new_process("devices", "hpu", "--simulate", "hpu:2", "--check", "--json").stdout)
    assert (row["simulated"], row["count"]) == (True, 2)
    assert sum(check["passed"] and not check["skipped"] for check in row["checks"]) > 5
