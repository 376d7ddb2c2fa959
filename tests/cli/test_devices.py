import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from accel.cli import main
from tests.cli.helpers import in_new_process, results
from tests.manual import printed_arguments
from tests.simulation.isolated import needs_simulation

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


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--check", "--report", "absent/report.json"], "Cannot write the report"),
        (["--check", "--report", "."], "Cannot write the report"),
        (["--check", "--time-limit", "0"], "whole number of seconds"),
        (["--report", "report.json"], "belong to --check"),
    ],
)
def test_bad_flags_are_refused_before_any_check(arguments, message, capsys):
    assert main(["devices", *arguments]) == 2
    assert message in capsys.readouterr().err and not list(Path().iterdir())


def test_a_check_that_hangs_is_ended_and_reported(capsys, monkeypatch):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("import time; time.sleep(60)")
    monkeypatch.syspath_prepend("site")
    assert main(["devices", "cpu", "--check", "--time-limit", "1", "--report", "report.json"]) == 1
    listing, report = capsys.readouterr().out, json.loads(Path("report.json").read_text())
    assert "FAIL  collectives: no result in" in listing and "FAIL  speed: not run" in listing
    assert "pass  agreement" in listing and "Measured on this machine's cpu" in listing
    assert not report["passed"] and not any("accel.testing" in str(p.cmdline()) for p in psutil.Process().children())


def checked(*arguments):
    command = ["-m", "accel", *arguments, "--json", "--time-limit", "1500"]
    run = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    report = json.loads(Path("accel-check.json").read_text())
    assert report["accelerators"] == json.loads(run.stdout) and report["passed"] == (run.returncode == 0)
    assert report["versions"]["torch"] == torch.__version__
    (row,) = (row for row in report["accelerators"] if any(check["name"] == "speed" for check in row["checks"]))
    checks = {check["name"]: check for check in row["checks"]}
    assert checks.keys() >= {"collectives", "fsdp", "copy stream", "memory", "speed", "compiled step", "agreement"}
    assert not [check for name, check in checks.items() if not check["passed"] and name != "speed"]
    return row, checks


@pytest.mark.slow
@needs_simulation
def test_check_on_a_simulated_device():
    row, checks = checked(*printed_arguments("docs/first-day.md", "--simulate"))
    assert (row["simulated"], row["count"]) == (True, 2) and "nothing about a card" in row["meaning"]
    assert [name for name, check in checks.items() if check["skipped"]] == ["copy stream", "speed"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["auto", *(pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("cuda", "xpu", "hpu", "mps"))]
)
def test_check_on_real_hardware(name):
    command, flag = printed_arguments("docs/first-day.md", "devices --check")
    row, checks = checked(command, *([] if name == "auto" else [name]), flag)
    assert not row["simulated"] and "ms of a plain loop" in checks["speed"]["detail"]
