import pytest

from tests.data.scenarios import SCENARIOS
from tests.strategies import runner

SLOW = ["resume_is_exact"]
QUICK = [name for name in SCENARIOS if name not in SLOW]


@pytest.mark.parametrize("names", [QUICK, pytest.param(SLOW, marks=pytest.mark.slow)], ids=["streams", "resume"])
def test_on_every_rank(names):
    result = runner.run_together([(["-m", "tests.data.scenarios", 2, *names], {})], limit=400)
    assert runner.records() == [dict.fromkeys(names, "passed")] * 2, result.output
