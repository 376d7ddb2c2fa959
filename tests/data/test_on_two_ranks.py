from tests.data.scenarios import SCENARIOS
from tests.strategies import runner


def test_every_scenario_on_every_rank():
    result = runner.run(["-m", "tests.data.scenarios", 2])
    assert runner.records() == [dict.fromkeys(SCENARIOS, "passed")] * 2, result.output
