"""Giving a module a checkpoint's weights so that at most one of them is read into memory at a time."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from accel.checkpoint.empty import slots
from accel.checkpoint.frozen import FROZEN_KEY
from accel.checkpoint.materialize import fill_from
from accel.checkpoint.storage import any_path
from accel.checkpoint.weights import plain_name


def load_piecewise(module: nn.Module, checkpoint: dict[str, Any], path: str) -> bool:
    """False, with nothing loaded, unless the entries are just the module's tensors. Shards are not to be read yet."""
    saved = {plain_name(name): value for name, value in checkpoint.get("state_dict", {}).items()}
    reads: dict[str, Callable[[], Tensor]] = {}
    if any_path(path).is_dir():
        from accel.checkpoint.sharded import shard_readers

        reads = shard_readers({**checkpoint, "state_dict": saved}, any_path(path))
    shapes = {name: tuple(saved[name]["shape"]) for name in reads}
    for name, value in saved.items():
        if isinstance(value, Tensor):
            reads[name], shapes[name] = value.detach, tuple(value.shape)
    live = {plain_name(name): value for name, value in module.state_dict(keep_vars=True).items()}
    by_tensor = {id(slot.tensor): slot for slot in slots(module)}
    if saved.keys() | checkpoint.get(FROZEN_KEY, {}).keys() != live.keys() or any(
        id(live[name]) not in by_tensor or nn.parameter.is_lazy(live[name]) or shapes.get(name) != live[name].shape
        for name in saved
    ):
        return False
    for key, name in {id(live[name]): name for name in saved}.items():
        fill_from(by_tensor[key], reads[name])
    return True
