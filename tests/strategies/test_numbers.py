"""The same numbers on any number of ranks: scenarios.py, on real processes over gloo."""

import os

import pytest

from tests.strategies import runner
from tests.strategies.scenarios import SCENARIOS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=[2, 3])
def ranks(request, tmp_path_factory):
    before = os.getcwd()
    os.chdir(tmp_path_factory.mktemp("ranks"))
    try:
        result = runner.run_together([(["-m", "tests.strategies.scenarios", request.param], {})], limit=500)
        records = runner.records()
    finally:
        os.chdir(before)
    assert len(records) == request.param, result.output
    return records, result.output


@pytest.mark.parametrize("name", SCENARIOS)
def test_on_every_rank(ranks, name):
    records, output = ranks
    for record in records:
        assert record.get(name) == "passed", record.get(name, output[-3000:])


def test_an_unshuffled_loader_is_mentioned(ranks):
    assert "Lightning would shuffle it" in ranks[1]
