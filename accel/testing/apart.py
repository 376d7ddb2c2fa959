"""Running a check's work in a new process, which may start ranks, crash or hang without taking the others with it."""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import psutil

from accel.accelerators import Accelerator, registry
from accel.errors import MisconfigurationException
from accel.testing.results import Failed, Skipped

_USUAL_SECONDS = 600.0
_limit: ContextVar[tuple[float, float]] = ContextVar("limit")


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """For all processes of the block together. None gets more than half, so one that hangs leaves time for others."""
    token = _limit.set((time.monotonic() + seconds, seconds))
    try:
        yield
    finally:
        _limit.reset(token)


def run_python(arguments: list[str], folder: Path, variables: dict[str, str]) -> str:
    """What the program printed to stdout. It works in `folder`."""
    deadline, whole = _limit.get((time.monotonic() + _USUAL_SECONDS, _USUAL_SECONDS))
    if (seconds := min(deadline - time.monotonic(), whole / 2)) <= 0:
        raise Failed(f"not run: earlier checks took all of the {whole:g} s. Raise --time-limit")
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    environment = {**os.environ, "PYTHONPATH": path, **variables}
    with (folder / "stdout").open("wb") as out, (folder / "stderr").open("wb") as err:
        process = subprocess.Popen([sys.executable, *arguments], cwd=folder, env=environment, stdout=out, stderr=err)
        try:
            code = process.wait(seconds)
            ending = f"its process ended with exit code {code}:" if code else None
        except subprocess.TimeoutExpired:
            ending = f"no result in {seconds:.0f} s. It hangs, or this machine needs a higher --time-limit."
        finally:
            _end(process)
    if ending:
        lines = (folder / "stderr").read_text(errors="replace").strip().splitlines()
        raise Failed("\n".join([ending, *lines[-12:]]))
    return (folder / "stdout").read_text(errors="replace")


def call(function: Callable[..., Any], accelerator: Accelerator, *args: Any, **variables: str) -> list[Any]:
    """Each rank's `function(accelerator, *args)`. It is a program, since a Trainer starts ranks by rerunning one."""
    try:
        request = pickle.dumps(accelerator)
    except (pickle.PicklingError, AttributeError, TypeError):  # A class made at run time may still have a name.
        request = pickle.dumps(accelerator.name())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "request").write_bytes(pickle.dumps((request, repr(type(accelerator)), function, args)))
        run_python(["-m", __name__, name], folder, variables)
        if not (results := sorted(folder.glob("*.result"))):
            raise Skipped("a new process cannot load it; define its class at the top level of an importable module")
        return [pickle.loads(path.read_bytes()) for path in results]


def _end(process: subprocess.Popen) -> None:
    if process.poll() is None:
        for child in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()
        process.kill()
        process.wait()


def _main(folder: Path) -> None:
    registry.names()  # This starts a simulation that was asked for, and loads the plug-ins.
    request, class_name, function, args = pickle.loads((folder / "request").read_bytes())
    try:
        wanted = pickle.loads(request)
        wanted = registry.lookup(wanted)() if isinstance(wanted, str) else wanted
    except (ImportError, AttributeError, MisconfigurationException):
        return
    if repr(type(wanted)) == class_name:
        result = function(registry.resolve(wanted), *args)
        (folder / f"{os.getpid()}.result").write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
