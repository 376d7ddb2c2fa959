"""Turns the switch on as a child process starts, and then runs the `sitecustomize` that this one hides."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec


def _start() -> None:
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
    if os.environ.get("ACCEL_REPLACE_LIGHTNING") == sys.prefix:  # Another environment's Python is left alone.
        if find_spec("accel") is None:  # The parent found it beside its script.
            sys.path.append(os.path.normpath(os.path.join(folder, "..", "..", "..")))
        import_module("accel.compat.switch").watch_imports()
    own = sys.modules.pop("sitecustomize")
    if find_spec("sitecustomize"):
        import_module("sitecustomize")
    else:
        sys.modules["sitecustomize"] = own


if __name__ == "sitecustomize":
    _start()
