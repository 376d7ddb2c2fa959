"""Checkpoint folders on a cluster: one for each task of a job array, and a word where hosts cannot reach them."""

import os
import re
import socket
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from accel.checkpoint.remote import Remote
from accel.checkpoint.storage import AnyPath, Location, absolute, any_path, find, is_url
from accel.distributed.cluster import array_task
from accel.errors import CheckpointError, MisconfigurationException, on_all_ranks
from accel.notices import notice, warn

if TYPE_CHECKING:
    from accel.strategies.base import Strategy
    from accel.trainer.trainer import Trainer

_OWNER_FILE = ".array_task"
_INHERITED = "inherited"
"""Follows the task's index in that file if the folder had checkpoints before, which may be any task's."""
_SAVED_ONCE = re.compile(r"(last|.*step=\d+.*?)(-v\d+)?\.ckpt")
"""A callback uses such a name for one file only. If the name is taken, it adds a version."""
_CACHE_SECONDS = 5
"""How long a network file system may take to show a new file."""


def prepare_folders(trainer: "Trainer") -> None:
    """All ranks call this together, once the callbacks have chosen their folders."""
    strategy = trainer.strategy
    if trainer.fast_dev_run or (array_task() is None and strategy.num_nodes == 1):
        return
    checked = set()
    for saver in trainer.checkpoint_callbacks:
        if folder := getattr(saver, "dirpath", None):
            saver.dirpath = folder = own_folder(strategy, folder)
            if strategy.num_nodes > 1 and not is_url(folder) and folder not in checked:
                checked.add(folder)
                _check_shared(strategy, Path(folder))


def check_buckets(trainer: "Trainer") -> None:
    """Names a misspelt bucket before training is spent on it. All ranks call this together."""
    savers = [x for x in trainer.checkpoint_callbacks if getattr(x, "save_top_k", 0) or getattr(x, "save_last", False)]
    urls = [url for saver in savers if is_url(url := getattr(saver, "dirpath", ""))]

    def check() -> None:
        for folder in dict.fromkeys(map(any_path, urls)):
            if isinstance(folder, Remote) and (bucket := folder.missing_bucket()):
                raise MisconfigurationException(
                    f"Cannot save checkpoints to {folder}: the bucket {bucket} does not exist. Check its spelling, or "
                    "create it."
                )

    # Only a plug-in knows its own places.
    if urls and not trainer.fast_dev_run and trainer.strategy.checkpoint_io is None:
        trainer.strategy.communicator.on_rank_zero("looking for the bucket", check)


def own_folder(strategy: "Strategy", folder: str) -> str:
    """`folder`, or one inside it if it is that of another task of this job array. All ranks call this together."""
    if (task := array_task()) is None:
        return folder
    return strategy.communicator.on_rank_zero("choosing the task's folder", partial(_claim, folder, task))


def _claim(folder: str, task: int) -> str:
    if _mark(any_path(folder), task):
        return folder
    own = _claim(absolute(any_path(folder) / f"task_{task}"), task)
    notice(f"Another task of the job array saves to {folder}, so this one saves to {own}.")
    return own


def _mark(folder: AnyPath, task: int) -> bool:
    """Makes the folder this task's, unless it is another's."""
    file = folder / _OWNER_FILE
    try:
        if not file.exists():
            text = f"{task} {_INHERITED}" if any(find(folder, ".ckpt")) else str(task)
            if isinstance(file, Path):
                folder.mkdir(parents=True, exist_ok=True)
                with suppress(FileExistsError), file.open("x", encoding="utf-8") as new:
                    new.write(text)
            else:
                file.create(text.encode())
        return file.read_text("utf-8", "replace").split()[:1] == [str(task)]
    except OSError as error:
        raise CheckpointError(f"Cannot write checkpoints to {folder}: {error}. Choose another folder.") from error


def _marks(roots: list[str]) -> Callable[[AnyPath], list[str]]:
    """Returns a function that gives the words of the mark nearest to a checkpoint, or none if no task has marked it."""
    tops = {absolute(root) for root in roots}

    @cache
    def nearest(folder: str) -> list[str]:
        place = any_path(folder)
        if (place / _OWNER_FILE).exists():  # It is empty for a moment, while its task writes it.
            return (place / _OWNER_FILE).read_text("utf-8", "replace").split() or ["?"]
        return [] if folder in tops or absolute(place.parent) == folder else nearest(absolute(place.parent))

    return lambda path: nearest(absolute(path.parent))


def check_owner(
    checkpoint: AnyPath, roots: list[str], saved_by: int | None, differences: str, dirpaths: list[str]
) -> None:
    """The file records `saved_by`, a task, and `dirpaths`, one for each callback that saved checkpoints in its run.

    `differences` names the hyperparameters that are not this run's.
    """
    if saved_by not in (None, task := array_task()):  # `save_checkpoint` writes where it is told, whatever the mark.
        raise CheckpointError(
            f"ckpt_path='last' found {checkpoint}, but task {saved_by} saved it, and this is task {task} of the job "
            "array. Pass this task's own file as ckpt_path, and let each task save to a folder of its own. If the "
            "tasks continue one run in turn, unset SLURM_ARRAY_TASK_ID."
        )
    if saved_by is None and _marks(roots)(checkpoint) != [str(task)]:
        _inherit(checkpoint, roots, differences, dirpaths)


def _inherit(checkpoint: AnyPath, roots: list[str], differences: str, dirpaths: list[str]) -> None:
    """A run from outside an array, or from format 1, becomes this task's, unless something speaks against it."""
    mark_of, task = _marks(roots), array_task() or 0
    if differences:
        _refuse(checkpoint, f"it has other hyperparameters: {differences}")
    for root in roots:
        folders = {absolute(path.parent) for path in find(any_path(root), ".ckpt") if not mark_of(path)}
        if len(folders) > 1 and folders - {absolute(checkpoint.parent), *dirpaths}:
            _refuse(checkpoint, f"{len(folders)} folders hold checkpoints without a task's mark")
    names = (_SAVED_ONCE.fullmatch(path.name) for path in checkpoint.parent.iterdir())
    for name, versions in Counter(match[1] for match in names if match).items():
        if versions > max(len(dirpaths), 1):
            _refuse(checkpoint, f"its folder holds {versions} versions of {name}.ckpt, so several runs saved there")
    if mark_of(checkpoint)[:1] not in ([], [str(task)]) or not _mark(checkpoint.parent, task):
        _refuse(checkpoint, "another task has just taken its folder")
    warn(
        f"{checkpoint} records no task of a job array, so task {task} takes it over. If "
        "it is not this task's run, start afresh in another folder."
    )


def refuse_fresh_start(roots: list[str]) -> None:
    """For a task that finds no checkpoint of its own: its progress may lie in a folder that another has inherited."""
    mark_of, task = _marks(roots), array_task()
    for path in (path for root in roots for path in find(any_path(root), ".ckpt")) if task is not None else ():
        if _INHERITED in (mark := mark_of(path)) and mark[0] != str(task):
            _refuse(path, f"task {mark[0]} has taken over its folder, which held checkpoints without a task's mark")


def _refuse(checkpoint: AnyPath, reason: str) -> NoReturn:
    raise CheckpointError(
        f"ckpt_path='last' cannot tell whether {checkpoint} belongs to task {array_task()} of this job array: "
        f"{reason}. If that folder holds only this task's run, write {array_task()} into "
        f"{checkpoint.parent / _OWNER_FILE}. Otherwise pass this task's own file as ckpt_path once, or start afresh in "
        "another folder. If the tasks continue one run in turn, unset SLURM_ARRAY_TASK_ID."
    )


def newest_of_this_task(
    roots: list[str], newest: Callable[[Callable[[AnyPath], bool]], AnyPath | None]
) -> AnyPath | None:
    """What `newest` finds in this task's folders under `roots`, or else in those that no task has marked."""
    if (task := array_task()) is None:
        return newest(lambda path: True)
    mark_of, told = _marks(roots), False

    def is_own(path: AnyPath) -> bool:
        nonlocal told
        owner = mark_of(path)[:1]
        if owner not in ([], [str(task)]) and not told:
            told = True
            notice(
                f"This is task {task} of a job array, so ckpt_path='last' passes over other tasks' checkpoints, such "
                f"as {path}. To go on from those, unset SLURM_ARRAY_TASK_ID."
            )
        return owner == [str(task)]

    return newest(is_own) or newest(lambda path: not mark_of(path))


def check_visible(strategy: "Strategy", checkpoint: Location) -> None:
    """Stops all ranks if only some hosts have the file."""
    if strategy.num_nodes == 1 or not isinstance(checkpoint, str | Path) or is_url(checkpoint):
        return
    path = Path(checkpoint).expanduser()
    if strategy.communicator.broadcast("looking for the checkpoint", path.exists()) and (
        hosts := _hosts_without(strategy, path)
    ):
        message = (
            f"{hosts} cannot see the checkpoint {path}, so its folder is not shared. Every rank reads it: copy it "
            "to each host, or keep checkpoints on a shared file system or at a URL."
        )
        raise on_all_ranks(CheckpointError(message))


def _check_shared(strategy: "Strategy", folder: Path) -> None:
    with ExitStack() as stack:
        probe = None
        if strategy.is_global_zero:
            with suppress(OSError):  # Saving reports a folder that cannot be written.
                nearest = next(each for each in (folder, *folder.absolute().parents) if each.is_dir())
                (file := nearest / f".accel-probe-{os.urandom(8).hex()}").touch()
                stack.callback(file.unlink, missing_ok=True)
                probe = file
        probe = strategy.communicator.broadcast("checking that the folder is shared", probe)
        if probe and (hosts := _hosts_without(strategy, probe)):
            warn(
                f"The checkpoint folder {folder} is not shared with {hosts}. Every rank reads a checkpoint, and writes "
                "its part of a sharded one, so this run could not resume. Use a shared file system or a URL."
            )


def _hosts_without(strategy: "Strategy", path: Path) -> str:
    deadline = time.monotonic() + _CACHE_SECONDS
    while (is_missing := strategy.local_rank == 0 and not path.exists()) and time.monotonic() < deadline:
        with suppress(OSError):
            os.listdir(path.parent)  # NFS then forgets that the file was missing.
        time.sleep(0.2)
    names = strategy.communicator.gather("looking for a file", socket.gethostname() if is_missing else None)
    hosts = sorted(set(filter(None, names)))
    return ", ".join(hosts[:8]) + f" and {len(hosts) - 8} more" * (len(hosts) > 8)
