"""What a Trainer is doing. Each state is an enum member that equals, and prints as, its text."""

from dataclasses import dataclass
from enum import Enum
from typing import Any

__all__ = ["RunningStage", "TrainerFn", "TrainerState", "TrainerStatus"]


class _Text(str, Enum):
    __str__ = str.__str__
    __format__ = str.__format__  # type: ignore[assignment]


class TrainerFn(_Text):
    """The method of the Trainer that was called."""

    FITTING = "fit"
    VALIDATING = "validate"
    TESTING = "test"
    PREDICTING = "predict"


class RunningStage(_Text):
    """The loop that is running."""

    TRAINING = "train"
    SANITY_CHECKING = "sanity_check"
    VALIDATING = "validate"
    TESTING = "test"
    PREDICTING = "predict"

    @property
    def evaluating(self) -> bool:
        return self not in ("train", "predict")

    @property
    def dataloader_prefix(self) -> str:
        return "val" if self in ("sanity_check", "validate") else self.value


class TrainerStatus(_Text):
    """How far the latest run has come."""

    INITIALIZING = "initializing"
    RUNNING = "running"
    FINISHED = "finished"
    INTERRUPTED = "interrupted"

    @property
    def stopped(self) -> bool:
        return self in ("finished", "interrupted")


_KINDS = {"fn": TrainerFn, "stage": RunningStage, "status": TrainerStatus}


@dataclass
class TrainerState:
    """`trainer.state`. A field that is given a text, or a member of Lightning's enum, holds the member of accel's."""

    fn: str | None = None
    stage: str | None = None
    status: str = "initializing"

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)[name] = _KINDS[name](value) if name in _KINDS and value is not None else value

    @property
    def finished(self) -> bool:
        return self.status == "finished"

    @property
    def stopped(self) -> bool:
        return TrainerStatus(self.status).stopped
