"""Where a Trainer's files are, and what `ckpt_path="best"` and `ckpt_path="last"` stand for."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from accel.checkpoint import hyperparameters, storage, times
from accel.checkpoint.files import newest_checkpoint
from accel.distributed.cluster import array_task
from accel.errors import MisconfigurationException
from accel.notices import notice
from accel.trainer.job_folders import check_owner, newest_of_this_task, refuse_fresh_start

if TYPE_CHECKING:
    from accel.trainer.trainer import Trainer


def checkpoint_folders(trainer: "Trainer") -> list[str]:
    return [folder for saver in trainer.checkpoint_callbacks if (folder := getattr(saver, "dirpath", None))]


def apply_storage_options(trainer: "Trainer", *files: Any) -> None:
    """The Trainer's options serve each of its URLs, except in the folder of a logger or callback that has its own."""
    parts = (trainer, *trainer.checkpoint_callbacks, *trainer.loggers)
    if all(vars(part).get("storage_options") is None for part in parts):
        return
    owners: list[tuple[Any, Any]] = [(getattr(saver, "dirpath", None), saver) for saver in trainer.checkpoint_callbacks]
    owners += [(logger.save_dir, logger) for logger in trainer.loggers]
    folders = [(storage.real(url), vars(owner).get("storage_options")) for url, owner in owners if storage.is_url(url)]
    chosen = {url: options for url, options in folders if options is not None}
    others = (storage.real(url) for url in (trainer.default_root_dir, *dict(folders), *files) if storage.is_url(url))
    for url in sorted(others, key=len):
        if not any(storage.is_within(url, folder) for folder in chosen):
            chosen[url] = trainer.storage_options
    for url in sorted(chosen, key=len):
        storage.any_path(url, chosen[url])


def _searched_folders(trainer: "Trainer") -> list[str]:
    roots = [trainer.default_root_dir, *(logger.root_dir or logger.save_dir for logger in trainer.loggers)]
    return [folder for folder in checkpoint_folders(trainer) or roots if folder]


def last_checkpoint(trainer: "Trainer") -> storage.AnyPath | None:
    """The newest whole checkpoint in the callbacks' own folders, or without any, under the run's root."""
    folders = _searched_folders(trainer)
    if trainer.strategy.checkpoint_io is not None:
        from accel.compat.checkpoint_io import newest

        return newest_of_this_task(folders, partial(newest, folders))
    return newest_of_this_task(folders, lambda wanted: newest_checkpoint(*folders, wanted=wanted))


def locate(trainer: "Trainer", asked: Any) -> Any:
    """The path that `asked` stands for. Call it on rank 0, which writes the checkpoints that follow."""
    path = _path_for(trainer, asked)
    is_readable = asked == "last" or trainer.strategy.checkpoint_io is None  # Only a plug-in knows its own places.
    if trainer.state.fn == "fit" and isinstance(path, str | Path) and is_readable:
        times.go_on_from(path, _searched_folders(trainer))
    return path


def check_inherited(trainer: "Trainer", path: str, checkpoint: dict[str, Any]) -> None:
    """Stops a task of a job array whose "last" checkpoint may be another task's. All ranks call this together."""

    def check() -> None:
        owners = (trainer.lightning_module, trainer.datamodule)
        found = (hyperparameters.differences(owner, checkpoint) for owner in owners if owner is not None)
        saved_by = checkpoint.get("accel", {}).get("array_task")
        states = checkpoint.get("callbacks", {}).values()
        dirpaths = [str(state["dirpath"]) for state in states if isinstance(state, dict) and state.get("dirpath")]
        differences = ", ".join(filter(None, found))
        check_owner(storage.any_path(path), _searched_folders(trainer), saved_by, differences, dirpaths)

    if array_task() is not None:
        trainer.strategy.communicator.on_rank_zero("checking whose checkpoint it is", check)


def _path_for(trainer: "Trainer", asked: Any) -> Any:
    if asked == "best":
        if best := getattr(trainer.checkpoint_callback, "best_model_path", None):
            return best
        raise MisconfigurationException(
            "ckpt_path='best' needs a ModelCheckpoint that has saved in this Trainer's `fit`. Pass a path, or 'last'."
        )
    if asked != "last":
        if isinstance(asked, str | Path):
            storage.any_path(asked)  # It refuses a bad one.
        return asked
    if last := last_checkpoint(trainer):
        return str(last)
    problem = (
        f"ckpt_path='last' found no checkpoint under {(checkpoint_folders(trainer) or [trainer.default_root_dir])[0]}"
    )
    if trainer.state.fn != "fit":
        raise MisconfigurationException(f"{problem}. Train first.")
    refuse_fresh_start(_searched_folders(trainer))
    notice(f"{problem}, so training starts fresh.")
    return None
