"""`migrate`: starts a migration, and ends it with its report."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path

import torch
from torch.overrides import _get_current_function_mode_stack, _pop_mode, _push_mode

from accel.accelerators import Accelerator, registry
from accel.accelerators.hub_kernels import guard_hub_kernels
from accel.errors import MisconfigurationException

# Importing these registers the code of their rules.
from accel.migration import (  # noqa: F401
    any_accelerator,
    cuda,
    data_parallel,
    devices,
    distributed,
    kernels,
    libraries,
    models,
    patches,
    precision,
    randomness,
    reach,
    sparse,
    streams,
)
from accel.migration.state import Migration
from accel.migration.target import Target
from accel.migration.tensors import MigrationMode, set_default_device
from accel.notices import current_rank, notice

_for_life = ExitStack()  # Holds a child process's migration, which never ends.


@contextmanager
def migrate(to: str | Accelerator | None = None, *, log: str | os.PathLike[str] | None = None) -> Iterator[None]:
    """Run the CUDA code in this block on `to`, by default the best accelerator present.

    On leaving, everything is restored and the rules that fired are reported on stderr, and in the file `log`.

    `to` is a name or an `Accelerator`. The block holds for the whole process, and blocks with one target nest.
    """
    outer = Migration.active
    target = outer.target if outer and to is None else Target(registry.resolve("auto" if to is None else to))
    if outer and outer.target.type != target.type:
        raise MisconfigurationException(
            f"This process is migrating to {outer.target.name}, and cannot migrate to {target.name} as well."
            " Name one accelerator in both places."
        )
    log_path = _open_log(log) if log is not None else None
    migration = outer or Migration(target)
    try:
        with ExitStack() as undo:
            if not outer and (unused := registry.unused_simulation(target.accelerator)):
                notice(f"The simulated {unused} is not used: the program is migrated to {target.name}.")
            if not outer and not target.is_cuda:
                _start(migration, undo)
            yield
    finally:
        if migration.pid == os.getpid():
            if not outer and migration.report.rows():
                notice(str(migration.report))
            if log_path:
                log_path.write_text(f"{migration.report}\n", encoding="utf-8")


def _open_log(log: str | os.PathLike[str]) -> Path:
    """Fail before the run and not after it. Each rank of a launcher has a file of its own."""
    path = Path(log).absolute()
    if rank := current_rank():
        path = path.with_name(f"{path.stem}.rank{rank}{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("a").close()
    except OSError as error:
        raise MisconfigurationException(f"Cannot write the log {path}: {error.strerror}. Name another file.") from None
    return path


def _start(migration: Migration, undo: ExitStack, parents_folder: str | None = None) -> None:
    if migration.target.type == "xla":
        import_module("torch_xla")  # This adds the device to torch. Finding the other devices has done that for them.
    reach.follow_children(migration, undo, _start_in_child, parents_folder)
    _restore_defaults_later(undo)
    patches.assign(undo, Migration, "active", migration)
    patches.assign(undo, registry, "in_place_of_cuda", migration.accelerator)
    patches.install(migration, undo)
    devices.install(migration, undo)
    guard_hub_kernels()
    cuda.watch_backend_flags(migration, undo)
    cuda.tell_version(undo)
    precision.share_scaler_state(undo)
    models.keep_sparse_layers_on_cpu(migration, undo)
    sparse.refuse_parameters(migration, undo)
    models.fuse_attention(migration, undo)
    models.allow_capturable(migration, undo)
    models.explain_unshared_memory(migration, undo)
    kernels.install(migration, undo)
    streams.give_handles(migration, undo)
    randomness.draw_shards_apart(migration, undo)
    data_parallel.keep_replicas_on_one_device(migration, undo)
    libraries.install(undo)
    reach.follow_threads(undo)
    reach.follow_backward(migration, undo)
    reach.spare_optimizers(undo)
    mode = MigrationMode()
    _push_mode(mode)
    undo.callback(_remove, mode)


def _start_in_child(accelerator: Accelerator, parents_folder: str) -> None:
    _start(Migration(Target(accelerator)), _for_life, parents_folder)


def _remove(mode: MigrationMode) -> None:
    """Not a plain pop: a mode that was entered later, such as a simulation's, may be meant to stay."""
    for other in reversed([_pop_mode() for _ in _get_current_function_mode_stack()]):
        if other is not mode:
            _push_mode(other)


def _restore_defaults_later(undo: ExitStack) -> None:
    def default_device() -> torch.device | None:
        return getattr(getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None), "device", None)

    def restore(device: torch.device | None) -> None:
        if device is None or default_device() != device:
            set_default_device(device)

    undo.callback(restore, default_device())
    undo.callback(torch.set_default_dtype, torch.get_default_dtype())
