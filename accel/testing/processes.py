"""Giving each run of `verify` a process and a working folder of its own."""

import faulthandler
import logging
import multiprocessing
import os
import pickle
import random
import shutil
import signal
import sys
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout, suppress
from io import StringIO
from pathlib import Path

import numpy as np
import torch

from accel.testing.records import Job, Record
from accel.utilities import rank_zero_warn

_OFFLINE = {"WANDB_MODE": "disabled", "COMET_MODE": "disabled", "NEPTUNE_MODE": "debug"}
"""For programs that call a logging service themselves."""
_LAUNCHERS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "SLURM_", "OMPI_", "PMI_", "MV2_")
_MOST_ENTRIES, _MOST_BYTES, _LARGEST_COPY = 2000, 200 * 2**20, 20 * 2**20


def trial_variables(folder: Path) -> dict[str, str]:
    """The environment for a run that is no rank of the job that started this process, and logs only to `folder`."""
    own = {name: value for name, value in os.environ.items() if not name.startswith(_LAUNCHERS)}
    return own | _OFFLINE | {"MLFLOW_TRACKING_URI": (folder / "mlruns").as_uri()}


def mirror(folder: Path) -> Path:
    """A stand-in for the working folder: relative paths find their files, and what is written to them stays there.

    Large files and folders are links. So are the folders above, for paths that start with `..`.
    """
    real = Path.cwd()
    top = folder / "working"
    try:
        for above in reversed(real.parents):
            twin = top / above.relative_to(real.anchor)
            twin.mkdir()
            for entry in _entries(above):
                if entry != real and entry not in real.parents:
                    (twin / entry.name).symlink_to(entry)
        _copy_small_files(real, top / real.relative_to(real.anchor), folder.resolve())
    except OSError as error:  # Windows lets few users make links.
        rank_zero_warn(f"The working folder cannot be copied ({error}), so the program runs in it and may write to it.")
        return real
    return top / real.relative_to(real.anchor)


def _entries(folder: Path) -> list[Path]:
    with suppress(OSError):
        return list(folder.iterdir())
    return []


def _copy_small_files(source: Path, target: Path, leave_out: Path) -> None:
    queue, entries, size = deque([(source, target)]), 0, 0
    while queue:
        real, twin = queue.popleft()
        children = [child for child in _entries(real) if child != leave_out]
        if real != source and entries + len(children) > _MOST_ENTRIES:
            twin.symlink_to(real)
            continue
        twin.mkdir()
        entries += len(children)
        for child in children:
            is_plain = not child.is_symlink() and not child.name.startswith(".") and os.access(child, os.R_OK)
            if is_plain and child.is_dir() and not os.path.ismount(child):
                queue.append((child, twin / child.name))
            elif is_plain and child.is_file() and child.stat().st_size <= min(_LARGEST_COPY, _MOST_BYTES - size):
                size += child.stat().st_size
                shutil.copy2(child, twin / child.name)
            else:
                (twin / child.name).symlink_to(child)


def collect(folder: Path, status: int) -> Record:
    """The record that a run left, or one that tells how it died. Clears the folder for the next run."""
    path = folder / "record"
    record = pickle.loads(path.read_bytes()) if path.exists() else Record()
    if not record.error and (status or not path.exists()):
        lines = (folder / "log").read_text(errors="replace").strip().splitlines()
        record.error = "\n".join([f"exit code {status}:", *lines[-8:]])
    path.unlink(missing_ok=True)
    shutil.rmtree(folder / "output", ignore_errors=True)
    return record


def _fork(work: Callable[[], object]) -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # About threads, of which the child uses none.
        pid = os.fork()
    if pid == 0:
        status = 1
        try:
            torch.set_num_threads(1)  # The parent's OpenMP threads do not exist here.
            faulthandler.disable()
            if multiprocessing.get_start_method() == "forkserver":  # The parent's server cannot be used from here.
                multiprocessing.set_start_method("fork", force=True)
            work()
            status = 0
        finally:
            os._exit(status)
    try:
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    except BaseException:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        raise


def can_fork() -> bool:
    """A forked child cannot use a device, or autograd's device threads, once its parent has."""

    def train() -> None:
        device = torch.accelerator.current_accelerator(check_available=True)
        torch.ones((), device=device, requires_grad=True).square().backward()

    torch.optim.SGD([torch.zeros(())])  # The first optimizer imports torch's compiler, which each child would repeat.
    return sys.platform == "linux" and _fork(train) == 0


def in_fork(run: Callable[[Job], Record], folder: Path, working: Path, job: Job) -> Record:
    """Each run starts from the caller's state, and leaves it as it was."""

    def work() -> None:
        os.chdir(working)
        os.environ.update(_OFFLINE)
        with (folder / "log").open("w") as sys.stdout:
            sys.stderr = sys.stdout
            logging.disable(logging.INFO)
            (folder / "record").write_bytes(pickle.dumps(run(job)))

    (folder / "log").write_bytes(b"")
    return collect(folder, _fork(work))


def in_place(run: Callable[[Job], Record], working: Path, job: Job) -> Record:
    folder, variables = Path.cwd(), dict(os.environ)
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()
    os.chdir(working)
    os.environ.update(_OFFLINE)
    try:
        with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
            return run(job)
    finally:
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(variables)
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        np.random.set_state(states[2])
