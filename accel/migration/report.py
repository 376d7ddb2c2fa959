"""Who made a call, and the count of the rules that fired."""

import os
import sys
import threading
from collections import Counter
from functools import cache
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from accel.notices import printable

# These see torch as it is. Told that CUDA is there, they would call into it.
_INSIDE = {"accel", "torch", "functorch", "torch_xla", "habana_frameworks", "intel_extension_for_pytorch"}
_INSIDE |= {"torch_npu", "torch_mlu", "torch_musa", "torchax", "tinygrad"}
# These only pass the script's device on.
_PASSING_ON = ("torch.optim.swa_utils", "torch.hub")


def module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def is_script(frame: FrameType | None) -> bool:
    """Whether the frame runs code that is being migrated: the user's, or that of a library written for CUDA."""
    return frame is not None and is_script_module(module_of(frame))


def is_script_module(name: str) -> bool:
    return name.partition(".")[0] not in _INSIDE or name in _PASSING_ON


def is_installed(frame: FrameType) -> bool:
    """Whether the frame runs a package that an installer put in place, wherever that is."""
    name = module_of(frame).partition(".")[0]
    file = getattr(sys.modules.get(name), "__file__", None) or frame.f_code.co_filename
    return name != "__main__" and _is_installed(file)


@cache
def _is_installed(file: str) -> bool:
    path = Path(file)
    folder = path.parent.parent if path.stem == "__init__" else path.parent
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts) or any(folder.glob("*.dist-info"))


def user_line() -> tuple[str, int]:
    """The nearest line of the user's own, or failing that, of an installed library."""
    frame: FrameType | None = sys._getframe(1)
    fallback = None
    while frame is not None:
        name = module_of(frame).partition(".")[0]
        if name not in _INSIDE and name not in sys.stdlib_module_names:
            place = frame.f_code.co_filename, frame.f_lineno
            if "site-packages" not in place[0] and "dist-packages" not in place[0]:
                # The `accel` command is itself a script outside site-packages.
                return fallback if fallback and _is_launcher(frame) else place
            fallback = fallback or place
        frame = frame.f_back
    return fallback or ("<torch>", 0)


def _is_launcher(frame: FrameType) -> bool:
    return os.path.dirname(frame.f_code.co_filename) == os.path.dirname(sys.executable)


class Firing(NamedTuple):
    file: str
    line: int
    call: str
    verdict: str
    outcome: str


class Report:
    def __init__(self, target: str) -> None:
        self._target = target
        self._counts: Counter[Firing] = Counter()
        self._lock = threading.Lock()

    def add(self, firing: Firing, count: int = 1) -> None:
        with self._lock:
            self._counts[firing] += count

    def rows(self) -> list[tuple[Firing, int]]:
        with self._lock:
            return sorted(self._counts.items())

    def __str__(self) -> str:
        rows = self.rows()
        if not rows:
            return f"Migration to {self._target}: no rule fired."
        lines = [f"Migration to {self._target}: these rules fired."]
        for (file, line, call, verdict, outcome), count in rows:
            lines.append(f"  {shown(file)}:{line}: {call} x{count}, {verdict}: {outcome}")
        return "\n".join(lines)


def shown(path: str) -> str:
    """A path from the working folder, with nothing in it that a terminal would act on."""
    path = path.removeprefix(os.path.join(os.getcwd(), ""))
    return printable(path)
