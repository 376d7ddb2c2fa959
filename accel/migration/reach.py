"""Carries a migration to where a torch function mode does not go by itself: threads, backward and child processes."""

import functools
import json
import multiprocessing.process
import multiprocessing.spawn
import os
import pickle
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.overrides import _get_current_function_mode_stack, _pop_mode_temporarily

from accel.accelerators import Accelerator, registry
from accel.migration.patches import assign
from accel.migration.report import Firing, Report
from accel.migration.state import Migration
from accel.migration.tensors import MigrationMode


def _in_mode(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(mode, MigrationMode) for mode in _get_current_function_mode_stack()):
        return function(*args, **kwargs)
    with MigrationMode():
        return function(*args, **kwargs)


def follow_threads(undo: ExitStack) -> None:
    start = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]
    assign(undo, threading.Thread, "_bootstrap_inner", lambda thread: _in_mode(start, thread))


def follow_backward(m: Migration, undo: ExitStack) -> None:
    """`backward` is itself a torch function, so the mode is off inside it: in hooks, and in recomputed forwards."""
    run = torch.autograd._engine_run_backward

    def run_backward(*args: Any, **kwargs: Any) -> Any:
        outermost = torch._C._current_graph_task_id() == -1
        result = _in_mode(run, *args, **kwargs)
        if outermost:
            m.accelerator.mark_step()
        return result

    assign(undo, torch.autograd, "_engine_run_backward", run_backward)
    undo.callback(register_optimizer_step_post_hook(lambda *_: m.accelerator.mark_step()).remove)


def spare_optimizers(undo: ExitStack) -> None:
    """Most of a step's torch calls are the optimizer's, which has no use for the mode and would pay for it in each."""

    def spared(update: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(update)
        def run(*args: Any, **kwargs: Any) -> Any:
            modes = () if torch.compiler.is_compiling() else _get_current_function_mode_stack()
            if not modes or not isinstance(modes[-1], MigrationMode):
                return update(*args, **kwargs)
            with _pop_mode_temporarily():
                return update(*args, **kwargs)

        return run

    for name in ("adam", "sgd"):
        module = sys.modules[f"torch.optim.{name}"]
        assign(undo, module, name, spared(getattr(module, name)))


def follow_children(m: Migration, undo: ExitStack, start: Callable[..., None], inherited: str | None) -> None:
    """Children leave their counts in a folder, which the first process reads when the migration ends."""
    folder = inherited or tempfile.mkdtemp(prefix="accel-migration-")
    owner = None if inherited else os.getpid()
    prepare, bootstrap = multiprocessing.spawn.get_preparation_data, multiprocessing.process.BaseProcess._bootstrap  # type: ignore[attr-defined]

    def get_preparation_data(name: str) -> dict[str, Any]:
        # The child unpickles this before it imports the script again.
        return {
            **prepare(name),
            "accel_migration": _Call(_start_child, start, sys.path, _portable(m.accelerator), folder),
        }

    def run_child(process: Any, *args: Any, **kwargs: Any) -> Any:
        if m.pid != os.getpid():  # Forked, with a copy of the parent's counts.
            m.pid, m.report = os.getpid(), Report(m.target.name)
        try:
            return _in_mode(bootstrap, process, *args, **kwargs)
        finally:
            with suppress(OSError):  # The parent may have finished.
                handle, path = tempfile.mkstemp(dir=folder)
                with open(handle, "w", encoding="utf-8") as file:
                    json.dump(m.report.rows(), file)
                os.replace(path, f"{path}.json")

    def collect() -> None:
        if os.getpid() == owner:
            for path in Path(folder).glob("*.json"):
                for firing, count in json.loads(path.read_text(encoding="utf-8")):
                    m.report.add(Firing(*firing), count)
            shutil.rmtree(folder, ignore_errors=True)

    undo.callback(collect)
    assign(undo, multiprocessing.spawn, "get_preparation_data", get_preparation_data)
    assign(undo, multiprocessing.process.BaseProcess, "_bootstrap", run_child)


class _Call:
    """Calls a function when it is unpickled."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._call = function, args

    def __reduce__(self) -> Any:
        return self._call


def _portable(accelerator: Accelerator) -> str | bytes:
    # The built-in and simulated classes are found again by name, which also starts the simulation in the child.
    return accelerator.name() if type(accelerator).__module__.startswith("accel.") else pickle.dumps(accelerator)


def _start_child(start: Callable[..., None], path: list[str], accelerator: str | bytes, folder: str) -> None:
    sys.path[:] = path
    start(registry.resolve(accelerator if isinstance(accelerator, str) else pickle.loads(accelerator)), folder)
