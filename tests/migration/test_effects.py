import json
from functools import cache

import pytest

from accel.migration.rules import table
from accel.migration.target import Target
from tests.migration.effects import CHECKS
from tests.migration.helpers import python
from tests.simulation.isolated import needs_simulation

RULES = list(table(Target.described_by("hpu")))


@cache
def results(target, lazy=False):
    done = python("-m", "tests.migration.effects", target, env={"PT_HPU_LAZY_MODE": str(int(lazy))})
    return json.loads(done.stdout.splitlines()[-1])


@needs_simulation
@pytest.mark.parametrize("call", RULES)
def test_each_rule_has_its_effect_on_the_simulated_hpu(call):
    assert call in CHECKS, "This rule has no check in effects.py."
    assert not results("hpu")[call], results("hpu")[call]


def test_each_check_belongs_to_a_rule():
    assert set(CHECKS) <= set(RULES)


@pytest.mark.parametrize(
    ("target", "lazy"),
    [
        ("cpu", False),
        pytest.param("xpu", False, marks=pytest.mark.slow),
        pytest.param("mps", False, marks=pytest.mark.slow),
        pytest.param("hpu", True, marks=pytest.mark.slow),
        pytest.param("xla", False, marks=pytest.mark.xla),
    ],
)
def test_the_rules_carry_to_the_other_targets(target, lazy):
    assert len(results(target, lazy)) > 190
    failures = {call: failure for call, failure in results(target, lazy).items() if failure}
    assert not failures, "\n".join(f"{call}: {failure}" for call, failure in failures.items())
