"""Keeps the garbage collector from walking torch's objects as a test's process starts and ends.

That is about a third of a short program's time. Between the imports and the end, the collector runs as for a user.
Run as a script, this file installs itself in the environment, so that it reaches every process, whatever its
PYTHONPATH. It does nothing there unless tests/conftest.py has set ACCEL_TEST_SPARE_GC.
"""

import atexit
import gc
import os
import sys
from importlib.machinery import PathFinder

LARGE = {"torch", "torch._dynamo", "torchmetrics", "transformers.modeling_utils", "lightning", "sklearn"}


class PauseForLargeImports:
    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = PathFinder.find_spec(name, path, target) if name in LARGE else None
        if spec and spec.origin:
            spec.loader.exec_module = _paused(spec.loader.exec_module)
        return spec


def _paused(execute):
    def exec_module(module):
        if not gc.isenabled():
            return execute(module)
        gc.disable()
        try:
            return execute(module)
        finally:
            gc.freeze()
            gc.unfreeze()  # The pair moves everything to the oldest generation, without a walk.
            gc.enable()

    return exec_module


def _install():
    import sysconfig
    from pathlib import Path

    packages = Path(sysconfig.get_path("purelib"))
    (packages / "accel_spare_gc.py").write_bytes(Path(__file__).read_bytes())
    (packages / "accel_spare_gc.pth").write_text("import accel_spare_gc\n")


if __name__ == "__main__":
    _install()
elif _spared := os.environ.get("ACCEL_TEST_SPARE_GC"):
    sys.meta_path.insert(sys.meta_path.index(PathFinder), PauseForLargeImports)
    if "exit" in _spared:
        atexit.register(gc.freeze)
