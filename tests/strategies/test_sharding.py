"""Sharding and tensor parallelism: four_ranks.py, on real processes over gloo."""

import pytest

from tests.strategies import runner

pytest.importorskip("torchmetrics")
from tests.strategies.four_ranks import SCENARIOS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return runner.Scenarios(tmp_path_factory.mktemp("ranks"), ["-m", "tests.strategies.four_ranks"], 4)


@pytest.mark.parametrize("name", SCENARIOS)
def test_on_every_rank(ranks, name):
    ranks.check(name)
