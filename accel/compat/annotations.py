"""What `accel.utilities.types` offers."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypedDict

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from accel.trainer.optimizer_config import LRSchedulerConfig

__all__ = [
    "EVAL_DATALOADERS",
    "STEP_OUTPUT",
    "TRAIN_DATALOADERS",
    "LRScheduler",
    "LRSchedulerConfig",
    "LRSchedulerConfigType",
    "LRSchedulerPLType",
    "LRSchedulerType",
    "LRSchedulerTypeUnion",
    "OptimizerConfig",
    "OptimizerLRScheduler",
    "OptimizerLRSchedulerConfig",
    "ReduceLROnPlateau",
]

STEP_OUTPUT: TypeAlias = Tensor | Mapping[str, Any] | None
TRAIN_DATALOADERS: TypeAlias = Any
EVAL_DATALOADERS: TypeAlias = Any
LRSchedulerTypeUnion: TypeAlias = LRScheduler | ReduceLROnPlateau
LRSchedulerPLType: TypeAlias = LRSchedulerTypeUnion
LRSchedulerType: TypeAlias = type[LRScheduler]


class LRSchedulerConfigType(TypedDict, total=False):
    """A scheduler and when to step it, as `configure_optimizers` returns them."""

    scheduler: LRScheduler
    name: str | None
    interval: str
    frequency: int
    reduce_on_plateau: bool
    monitor: str | None
    strict: bool


class OptimizerConfig(TypedDict):
    """An optimizer without a scheduler."""

    optimizer: Optimizer


class OptimizerLRSchedulerConfig(OptimizerConfig, total=False):
    """An optimizer with its scheduler."""

    lr_scheduler: LRScheduler | LRSchedulerConfigType
    monitor: str


_One: TypeAlias = Optimizer | OptimizerConfig | OptimizerLRSchedulerConfig
OptimizerLRScheduler: TypeAlias = _One | Sequence[_One] | tuple[Sequence[Optimizer], Sequence[Any]] | None
