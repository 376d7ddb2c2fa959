"""Programs drawn at random give a plain loop's result, however they are stopped and split."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.trainer.differential import compare
from tests.trainer.drawn import STREAMS, Draw

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.skipif(os.name == "nt", reason="it sends SIGTERM")]
QUICK, ALL = 20, 160


@pytest.mark.parametrize(
    "seed", [*range(QUICK), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(QUICK, ALL))]
)
def test_one_process(seed, tmp_path):
    draw = Draw.from_seed(seed)
    print(draw)
    if draw.loader in STREAMS:
        pytest.importorskip(draw.loader.split(",")[0])
    compare(draw, tmp_path)


@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 20), marks=pytest.mark.slow)], ids=str)
def test_two_ranks(seeds, tmp_path):
    command = [sys.executable, "-m", "tests.trainer.differential", str(tmp_path), *map(str, seeds)]
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stderr[-4000:]
    for rank in range(2):
        results = json.loads((tmp_path / f"rank{rank}.json").read_text())
        assert list(results) == list(map(str, seeds))
        assert not any(results.values()), "\n\n".join(filter(None, results.values()))
