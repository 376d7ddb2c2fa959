"""The command that started this process, for starting it again as the other ranks."""

import builtins
import multiprocessing
import os
import sys
import threading
import traceback

import accel
from accel.errors import MisconfigurationException

_TEST_RUNNERS = {"_pytest": "pytest", "unittest": "unittest"}
_SHELLS = {"IPython", "ipykernel", "marimo", "code", "_pyrepl", "idlelib"}
_IMPORT_FOLDER = accel.START_FOLDER or os.curdir


def own_command(devices: int) -> tuple[list[str], str]:
    """The arguments and the working folder. Refuses where running them again would not reach the same call."""
    if place := _unrepeatable_place():
        raise MisconfigurationException(
            f"devices={devices} starts the other ranks by running this program again, which cannot work from {place}. "
            "Put the model, the data and the Trainer call in a file and run `python train.py` (in a notebook: "
            "`%%writefile train.py`, then `!python train.py`; in a test: `subprocess.run`), or use devices=1 here."
        )
    return [sys.executable, *sys.orig_argv[1:]], _start_folder()


def _unrepeatable_place() -> str | None:
    frames = sys._current_frames()
    callers = {
        str(frame.f_globals.get("__name__")).partition(".")[0]
        for thread in (threading.main_thread(), threading.current_thread())
        for frame, _ in traceback.walk_stack(frames.get(thread.ident or 0))
    }
    if hasattr(builtins, "__IPYTHON__") or hasattr(sys, "ps1") or sys.flags.interactive or callers & _SHELLS:
        return "an interactive session (in a notebook, only a Trainer can start ranks)"
    for package, name in _TEST_RUNNERS.items():
        if package in callers:
            return name
    if multiprocessing.parent_process() or "multiprocessing" in callers:
        return "a process that multiprocessing started"
    main = sys.modules["__main__"]
    file = getattr(main, "__file__", None)
    if file is None:
        repeatable = "-c" in (*sys.argv[:1], *sys.orig_argv)
    else:
        repeatable = main.__spec__ is not None or (os.path.isfile(file) and not file.startswith("/dev/"))
    return None if repeatable else "a program that was not read from a file"


def _start_folder() -> str:
    # Python joins a script's relative path to the folder it started in, which survives an early `os.chdir`.
    file = getattr(sys.modules["__main__"], "__file__", None) or ""
    script = next((word for word in sys.orig_argv[1:] if not word.startswith("-")), "")
    if os.path.isabs(file) and file.endswith(os.sep + script):
        return file.removesuffix(script)
    return _IMPORT_FOLDER
