"""The same numbers on any number of ranks: scenarios.py, on real processes over gloo."""

import pytest

from tests.strategies import runner
from tests.strategies.scenarios import SCENARIOS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """With three, a ragged round can leave one rank or two without a batch. The scenarios take any number."""
    return runner.Scenarios(tmp_path_factory.mktemp("ranks"), ["-m", "tests.strategies.scenarios", 3], 3)


@pytest.mark.parametrize("name", SCENARIOS)
def test_on_every_rank(ranks, name):
    ranks.check(name)


def test_an_unshuffled_loader_is_mentioned(ranks):
    assert "Lightning would shuffle it" in ranks.output
