"""Several devices from a notebook: the kernel sends the run to new processes, and takes over what they made.

The kernel is no rank itself, so it outlives a run that fails. It is not forked either, so it may have used its GPU.
"""

import json
import linecache
import marshal
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType
from typing import IO, Any

import cloudpickle

from accel.callbacks.notebook import MARK, NotebookBars
from accel.checkpoint.files import write_checkpoint
from accel.checkpoint.frozen import leave_out_frozen
from accel.distributed.diagnosis import describe_exit
from accel.errors import MisconfigurationException
from accel.notices import warn
from accel.trainer.notebook_rank import ERROR, OUTCOME, REQUEST, has_state, process_settings, take_outcome
from accel.trainer.run_state import RunState
from accel.trainer.saving import main_entries

_PROGRAM = "import sys; sys.path[:] = sys.argv[2:]; from accel.trainer.notebook_rank import main; main(sys.argv[1])"


def run_in_ranks(state: RunState, *arguments: Any) -> Any:
    """What `run` returns on rank 0."""
    with tempfile.TemporaryDirectory(prefix="accel-") as name:
        folder = Path(name)
        stateful = _write_request(folder / REQUEST, state, arguments)
        state.trainer.state.status = "interrupted"
        # In a session of its own, so that an interrupt reaches the ranks once, from here.
        with subprocess.Popen(
            [sys.executable, "-u", "-c", _PROGRAM, name, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**os.environ, "PYTHONIOENCODING": "utf-8:backslashreplace"},
            start_new_session=True,
        ) as process:
            interrupted = _relay(process)
        result = take_outcome(state, stateful, folder / OUTCOME) if (folder / OUTCOME).exists() else None
        if process.returncode:
            raise KeyboardInterrupt if interrupted else _failure(folder / ERROR, process.returncode)
        return result


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.definitions: dict[str, Any] = {}
        """The notebook's classes and functions that it has met. Ranks need them by name, to send their instances."""
        self.stateful: list[Any] = []
        """The optimizers, schedulers and random generators that it has met. Their state comes back."""

    def reducer_override(self, value: Any) -> Any:
        name = value.__name__ if isinstance(value, (type, FunctionType)) else None
        if name and vars(sys.modules["__main__"]).get(name) is value:
            self.definitions[name] = value
        if has_state(value):
            self.stateful.append(value)
        if isinstance(value, CodeType):  # cloudpickle drops the name of the cell, which tracebacks go by.
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _write_request(path: Path, state: RunState, arguments: tuple[Any, ...]) -> list[Any]:
    """Returns the objects whose state is to come back."""
    # Tracebacks need the cells' text, which is in no file.
    cells = {name: entry for name, entry in linecache.cache.items() if len(entry) == 4 and entry[1] is None}
    with path.open("wb") as file:
        pickle.dump((process_settings(), cells), file)
        try:
            pickler = _Pickler(file)
            pickler.dump((state, state.data, state.hooks, arguments))
            pickler.dump((dict(pickler.definitions), list(pickler.stateful)))
        except (pickle.PickleError, TypeError, AttributeError, RuntimeError, NotImplementedError) as error:
            raise MisconfigurationException(
                f"From a notebook, the module, the data, the callbacks and the variables that their code names are "
                f"copied to each device's process, and one cannot be: {error}. Create that object in `setup` or in "
                "`train_dataloader`, run a script, or use devices=1."
            ) from error
    return pickler.stateful


def _relay(process: "subprocess.Popen[bytes]") -> bool:
    """Show the ranks' output until they have ended. Returns whether the user interrupted them."""
    lines: queue.SimpleQueue[tuple[IO[str], str]] = queue.SimpleQueue()

    def read(pipe: Any, target: IO[str]) -> None:
        with open(pipe.fileno(), encoding="utf-8", errors="replace", newline="", closefd=False) as text:
            for line in text:
                lines.put((target, line))

    pairs = ((process.stdout, sys.stdout), (process.stderr, sys.stderr))
    readers = [threading.Thread(target=read, args=pair, daemon=True) for pair in pairs]
    for reader in readers:
        reader.start()
    bars, interrupted = NotebookBars(), False
    while True:
        try:
            # A program that a rank has left running may keep the pipes open.
            ended = process.poll() is not None
            target, line = lines.get(timeout=0.2)
            text, mark, message = line.partition(MARK)
            target.write(text)
            if mark:
                with suppress(ValueError):  # Another rank's output may have cut into the line.
                    bars.show(*json.loads(message))
        except queue.Empty:
            if ended:
                return interrupted
        except KeyboardInterrupt:
            interrupted = True
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGINT) if hasattr(os, "killpg") else process.terminate()


def _failure(path: Path, status: int) -> BaseException:
    with suppress(Exception):  # Rank 0 may have had no error of its own, or one that cannot be rebuilt here.
        return pickle.loads(path.read_bytes())
    return RuntimeError(f"The run failed: rank 0 {describe_exit(status)}. The ranks' output above has the cause.")


def save_weights(
    state: RunState, path: str | os.PathLike[str], weights_only: bool, trainable_only: bool, storage_options: Any
) -> None:
    """`save_checkpoint` in the kernel."""
    if not weights_only:
        warn(
            "The optimizers ended with the devices' processes, so this file has only the weights. To resume, use a "
            "file that ModelCheckpoint saved."
        )
    checkpoint = main_entries(state, weights_only=True)
    if trainable_only:
        leave_out_frozen(checkpoint, state.module)
    state.module.on_save_checkpoint(checkpoint)
    if (plugin := state.strategy.checkpoint_io) is not None:
        from accel.compat import checkpoint_io

        checkpoint_io.save(plugin, checkpoint, path, storage_options)
    else:
        write_checkpoint(checkpoint, path)
