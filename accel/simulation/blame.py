"""Finds the line of source that is responsible for the call now running."""

import sys
import sysconfig
import traceback
from types import FrameType

_GO_BETWEENS = ("torch.", "accel.simulation.", "accel.migration.", "accel.operators.", "accel.estimate.")
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("purelib", "platlib")})


def blamed_line() -> str:
    """The nearest line of the user's; else the installed code that accel called; else accel's own line."""
    frame: FrameType | None = sys._getframe(1)
    installed = None
    while frame is not None:
        module, file = f"{frame.f_globals.get('__name__')}.", frame.f_code.co_filename
        line = f"{file}:{frame.f_lineno}"
        if module.startswith(_GO_BETWEENS) or _is_standard(module, file):
            pass
        elif module.startswith("accel.") and not module.startswith("accel.demos."):
            return installed or line
        elif file.startswith(_INSTALLED):
            installed = line
        else:
            return line
        frame = frame.f_back
    return installed or "an unknown line"


def is_called_by(module: str) -> bool:
    return any(frame.f_globals.get("__name__") == module for frame, _ in traceback.walk_stack(None))


def _is_standard(module: str, file: str) -> bool:
    # torch.compile generates code that has no file.
    return module.partition(".")[0] in sys.stdlib_module_names or file.startswith("<eval_with_key>")
