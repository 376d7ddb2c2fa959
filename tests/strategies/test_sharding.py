"""Sharding and tensor parallelism: four_ranks.py, on real processes over gloo."""

import os

import pytest

from tests.strategies import runner

pytest.importorskip("torchmetrics")
from tests.strategies.four_ranks import SCENARIOS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    before = os.getcwd()
    os.chdir(tmp_path_factory.mktemp("ranks"))
    try:
        result = runner.run_together([(["-m", "tests.strategies.four_ranks"], {})], limit=500)
        records = runner.records()
    finally:
        os.chdir(before)
    assert len(records) == 4, result.output
    return records, result.output


@pytest.mark.parametrize("name", SCENARIOS)
def test_on_every_rank(ranks, name):
    records, output = ranks
    for record in records:
        assert record.get(name) == "passed", record.get(name, output[-3000:])
