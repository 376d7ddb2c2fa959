"""What `ckpt_path="best"` and `ckpt_path="last"` stand for."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from accel.checkpoint.files import newest_checkpoint
from accel.errors import MisconfigurationException, check_path
from accel.notices import notice

if TYPE_CHECKING:
    from accel.trainer.trainer import Trainer


def checkpoint_folders(trainer: "Trainer") -> list[str]:
    return [folder for saver in trainer.checkpoint_callbacks if (folder := getattr(saver, "dirpath", None))]


def last_checkpoint(trainer: "Trainer") -> Path | None:
    """The newest whole checkpoint in the callbacks' own folders, or without any, under the run's root."""
    roots = [trainer.default_root_dir, *(logger.root_dir or logger.save_dir for logger in trainer.loggers)]
    folders = [folder for folder in checkpoint_folders(trainer) or roots if folder]
    if trainer.strategy.checkpoint_io is not None:
        from accel.compat.checkpoint_io import newest

        return newest(folders)
    return newest_checkpoint(*folders)


def locate(trainer: "Trainer", asked: Any) -> Any:
    if asked == "best":
        if best := getattr(trainer.checkpoint_callback, "best_model_path", None):
            return best
        raise MisconfigurationException(
            "ckpt_path='best' needs a ModelCheckpoint that has saved in this Trainer's `fit`. Pass a path, or 'last'."
        )
    if asked != "last":
        if isinstance(asked, str | Path):
            check_path(asked)
        return asked
    if last := last_checkpoint(trainer):
        return last
    problem = (
        f"ckpt_path='last' found no checkpoint under {(checkpoint_folders(trainer) or [trainer.default_root_dir])[0]}"
    )
    if trainer.state.fn != "fit":
        raise MisconfigurationException(f"{problem}. Train first.")
    notice(f"{problem}, so training starts fresh.")
    return None
