import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    folder, here = tmp_path_factory.mktemp("ranks"), Path(__file__)
    environment = {**os.environ, "PYTHONPATH": str(here.parents[2])}
    command = [sys.executable, str(here.with_name("two_ranks.py"))]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    first, second = (json.loads((folder / f"rank{rank}.json").read_text()) for rank in (0, 1))
    assert first == second
    return {**first, "said": done.stderr}


def test_all_ranks_go_by_the_first_ranks_score_and_folder(outcome):
    assert outcome["scores"] == [4, os.path.normpath("lightning_logs/version_0/checkpoints/own=1.ckpt"), 0]


def test_all_ranks_go_by_the_first_ranks_clock_and_seldom_ask_for_it(outcome):
    files, last_step, looks = outcome["clocks"]
    assert files == ["step=40.ckpt", "step=80.ckpt"]
    assert last_step in (100, 101)
    assert looks < 30


def test_a_failed_save_is_an_error_on_all_ranks(outcome):
    assert outcome["failure"] == ""


def test_one_rank_shows_progress(outcome):
    assert outcome["said"].count("Epoch 0/5") == 1
