import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from accel.errors import MisconfigurationException
from tests import toys

pytestmark = pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or "LD_PRELOAD" in os.environ, reason="needs glibc's own allocator"
)

PROGRAM = """
import os, psutil, torch
from tests import toys

def resident():
    return psutil.Process().memory_info().rss / 2**20

class Freeing(toys.Regression):
    def on_train_end(self):
        self.before = resident()
        torch.ones(30 * 2**18)
        self.kept = resident() - self.before
        if not os.fork():
            os._exit(0)
        os.wait()
        assert resident() - self.before < 10
        torch.ones(30 * 2**18)

model = toys.fitted(Freeing(), toys.loader())
print(model.kept, resident() - model.before)
"""


@pytest.mark.parametrize(("name", "value"), [("ACCEL_KEEP_MEMORY", " Off"), ("MALLOC_TRIM_THRESHOLD_", "4096")])
def test_it_stands_in_the_plan_unless_the_user_decides(name, value, monkeypatch):
    assert "ACCEL_KEEP_MEMORY=0" in str(toys.trainer().plan)
    monkeypatch.setenv(name, value)
    assert toys.trainer().plan.settings == ()


def test_an_unknown_value_is_refused(monkeypatch):
    monkeypatch.setenv("ACCEL_KEEP_MEMORY", "maybe")
    with pytest.raises(MisconfigurationException, match="0 or 1"):
        toys.trainer()


@pytest.mark.slow
@pytest.mark.parametrize("keeps", [0, 1])
def test_a_freed_tensor_stays_until_a_fork_or_the_end_of_the_run(keeps):
    environment = {**os.environ, "PYTHONPATH": str(Path(toys.__file__).parents[1]), "ACCEL_KEEP_MEMORY": str(keeps)}
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment, text=True)
    kept, left = map(float, output.split())
    assert (kept > 20) == keeps and (left < 10 or not keeps)
