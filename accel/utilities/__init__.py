"""Small helpers under the names that Lightning code imports."""

from lightning_utilities.core.rank_zero import rank_zero_only, rank_zero_warn

from accel.data.batches import move_batch as move_data_to_device
from accel.data.combined import CombinedLoader
from accel.errors import CheckpointError, MisconfigurationException, RankMismatchError
from accel.hyperparameters import AttributeDict
from accel.notices import current_rank, set_rank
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

_ALTERNATIVES = {
    "GradClipAlgorithmType": "Use the words 'norm' and 'value'.",
    "LightningEnum": "Subclass str and enum.Enum.",
    "disable_possible_user_warnings": "Use warnings.filterwarnings.",
    "find_shared_parameters": "Use named_parameters(remove_duplicate=False).",
    "is_picklable": "Call pickle.dumps.",
    "is_shared_filesystem": "Use `strategy.broadcast` to compare what each rank finds.",
    "measure_flops": "Use torch.utils.flop_counter.FlopCounterMode.",
    "rank_zero_deprecation": "Use rank_zero_warn with category=DeprecationWarning.",
    "set_shared_parameters": "Set the layers' attributes to one parameter.",
    "suggested_max_num_workers": "Use os.cpu_count(), divided by the ranks on a node.",
}


def __getattr__(name: str) -> object:
    if name in _ALTERNATIVES:  # `from ... import` would swallow the message of an AttributeError.
        raise ImportError(f"accel has no {name}. {_ALTERNATIVES[name]}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


set_rank(current_rank())  # `rank_zero_only` refuses to work until it has been told one.
