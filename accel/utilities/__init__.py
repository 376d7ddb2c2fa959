"""Small helpers under the names that Lightning code imports."""

from lightning_utilities.core.rank_zero import rank_zero_only, rank_zero_warn

from accel.data.batches import move_batch as move_data_to_device
from accel.data.combined import CombinedLoader
from accel.errors import CheckpointError, MisconfigurationException, RankMismatchError
from accel.hyperparameters import AttributeDict
from accel.notices import notice as rank_zero_info
from accel.utilities.grads import grad_norm

__all__ = [
    "AttributeDict",
    "CheckpointError",
    "CombinedLoader",
    "MisconfigurationException",
    "RankMismatchError",
    "grad_norm",
    "move_data_to_device",
    "rank_zero_info",
    "rank_zero_only",
    "rank_zero_warn",
]
