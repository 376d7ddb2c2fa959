"""The reference is made of docstrings, so nothing public may lack one."""

import importlib.util
import sys

import pytest

import accel
from scripts.public_api import PACKAGES, exports, gaps, is_ours, members

CARELESS = '''
from accel import Callback

class Careless(Callback):
    """Counts.

    Args:
        start: The first number.
        stride: It has been renamed.
    """

    limit = 1
    described = 2
    """A number."""

    def __init__(self, start, step):
        self.start, self.count, self._own = start, 0, 0

    @property
    def total(self): ...

    def reset(self): ...

    def add(self, amount, twice=False, loudly=False):
        """Add, perhaps `loudly`."""

    def on_train_end(self, trainer, pl_module): ...

class Bare(Callback): ...
'''


@pytest.mark.parametrize("package", PACKAGES)
def test_everything_public_is_documented(package):
    assert not [gap for value in exports(package).values() if is_ours(value) for gap in gaps(value)]


def test_each_kind_of_gap_is_noticed(tmp_path, monkeypatch):
    (path := tmp_path / "careless.py").write_text(CARELESS, "utf-8")
    spec = importlib.util.spec_from_file_location("accel.careless", path)
    monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    expected = ["(step)", " takes no stride", ".limit", ".count", ".total", ".reset", ".add(twice)"]
    assert list(gaps(module.Careless)) == [f"Careless{gap}" for gap in expected]
    assert list(gaps(module.Bare)) == ["Bare"]


def test_the_reference_leaves_out_what_is_private_or_torchs():
    trainer, module, strategy = map(members, (accel.Trainer, accel.Module, accel.strategies.Strategy))
    assert {"fit", "global_step"} <= trainer.keys() and "run_state" not in trainer
    assert {"log", "on_train_end", "hparams"} <= module.keys() and "parameters" not in module
    assert "barrier" in strategy and "sync_buffers" not in strategy
