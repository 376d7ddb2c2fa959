"""Small helpers under the names that Lightning code imports."""

from typing import NoReturn

from lightning_utilities.core.rank_zero import rank_zero_only, rank_zero_warn

from accel.data.batches import move_batch as move_data_to_device
from accel.errors import CheckpointError, MisconfigurationException, RankMismatchError
from accel.hyperparameters import AttributeDict
from accel.notices import notice as rank_zero_info

__all__ = [
    "AttributeDict",
    "CheckpointError",
    "MisconfigurationException",
    "RankMismatchError",
    "move_data_to_device",
    "rank_zero_info",
    "rank_zero_only",
    "rank_zero_warn",
]

_LACKING = {
    "CombinedLoader": "Pass a dict or list of loaders.",
    "grad_norm": "Call torch.nn.utils.get_total_norm on the gradients.",
}


def __getattr__(name: str) -> NoReturn:
    if name in _LACKING:  # `from ... import` would replace an AttributeError's message with its own.
        raise ImportError(f"accel has no {name}. {_LACKING[name]}")
    raise AttributeError(f"module 'accel.utilities' has no attribute {name!r}")
