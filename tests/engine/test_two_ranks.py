"""two_ranks.py and the example, on real processes."""

import re

import pytest

from tests.engine.two_ranks import SCENARIOS
from tests.strategies import runner


def test_on_every_rank():
    result = runner.run_together([(["-m", "tests.engine.two_ranks"], {})], limit=400)
    assert runner.records() == [dict.fromkeys(SCENARIOS, "passed")] * 2, result.output


@pytest.mark.slow
def test_the_example_learns_and_goes_on_after_a_signal():
    example = str(runner.ROOT / "examples" / "actor_critic.py")
    preempted = f"""
import runpy, signal, sys, torch
from torch.optim.optimizer import register_optimizer_step_post_hook as after_step
steps = []
after_step(lambda *_: steps.append(0) or len(steps) != 61 or torch.distributed.get_rank() or signal.raise_signal(15))
sys.argv = ["", "2"]
runpy.run_path({example!r}, run_name="__main__")
"""
    runs = [runner.run(arguments) for arguments in ([example, 2], ["-c", preempted], [example, 2])]
    whole, first, second = (re.findall(r"best arm in ([\d.]+)%", run.output) for run in runs)
    assert [run.status for run in runs] == [0, 143, 0]
    assert len(first) == 1 and first + second == whole and float(whole[-1]) > 90
