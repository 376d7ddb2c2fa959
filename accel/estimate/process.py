"""Gives each trial a process of its own, in which nothing that it writes or logs gets out."""

import multiprocessing
import os
import sys
import tempfile
import textwrap
import traceback
from collections.abc import Callable, Sequence
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path

import torch

import accel
from accel.config.loading import Config
from accel.errors import MisconfigurationException
from accel.estimate.target import Target
from accel.estimate.trial import Outcome, run_trial
from accel.estimate.values import DependsOnValues
from accel.testing.processes import can_fork, trial_variables

Load = Callable[[Sequence[str]], Config]
"""Reads the config with further overrides."""


def try_out(load: Load, working: Path, overrides: Sequence[str], target: Target) -> Outcome:
    """Raises MisconfigurationException if the config cannot be run in this way."""
    context = multiprocessing.get_context("fork") if _forks() else multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory(prefix="accel-estimate-") as folder, receiver:
        process = context.Process(target=_work, args=(load, working, overrides, target, Path(folder), sender))
        process.start()
        sender.close()
        try:
            result = receiver.recv()
        except EOFError:
            process.join()
            last_lines = Path(folder, "log").read_text(errors="replace").splitlines()[-8:]
            result = "\n".join([f"The trial's process ended with code {process.exitcode}.", *last_lines])
        except BaseException:
            process.kill()
            raise
        finally:
            process.join()
    if isinstance(result, str):
        raise MisconfigurationException(result.replace(str(working), os.getcwd()))
    result.notes = [note.replace(str(working), os.getcwd()) for note in result.notes]
    return result


@cache
def _forks() -> bool:
    """Forked trials share the imports, which take seconds. A real card's driver does not survive a fork."""
    return not (torch.cuda.is_available() or torch.xpu.is_available()) and can_fork()


def _work(load: Load, working: Path, overrides: Sequence[str], target: Target, folder: Path, to: Connection) -> None:
    sys.stdout = sys.stderr = log = (folder / "log").open("w", buffering=1, errors="replace")
    for descriptor in (1, 2):
        os.dup2(log.fileno(), descriptor)
    variables = trial_variables(folder)
    os.environ.clear()
    os.environ.update(variables)
    torch.set_num_threads(1)  # The parent's OpenMP threads do not exist here.
    sys.dont_write_bytecode = True
    try:
        target.join()
        config = load(overrides)
        os.chdir(working)
        with config.migration():
            to.send(run_trial(config, target, folder / "output"))
    except DependsOnValues as error:
        to.send(
            f"The step depends on values, which an estimate does not compute: {error}. Write it with torch.where or "
            "a fixed size, or give the model an argument that makes it take the path that needs most memory."
        )
    except MisconfigurationException as error:
        to.send(str(error))
    except Exception as error:
        to.send(_failure(error))


def _failure(error: Exception) -> str:
    """The traceback without accel's and torch's own lines, unless it has no others."""
    frames = traceback.extract_tb(error.__traceback__)
    libraries = tuple(os.path.dirname(str(module.__file__)) + os.sep for module in (accel, torch))
    shown = [frame for frame in frames if not frame.filename.startswith(libraries)] or frames
    reason = textwrap.shorten(f"{type(error).__name__}: {error}", 500)
    return f"The config failed on fake tensors.\n{''.join(traceback.format_list(shown[-12:]))}{reason}"
