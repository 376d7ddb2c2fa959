"""Data parallel on XLA: one process drives every device, and the compiler splits the step between them (SPMD)."""

from collections.abc import Callable, Mapping, MutableMapping
from copy import copy
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accel.accelerators import Accelerator, XLAAccelerator
from accel.accelerators.xla import xla_module
from accel.accelerators.xla_scatter import narrow_scatter_indices
from accel.distributed.cluster import Cluster
from accel.errors import MisconfigurationException
from accel.strategies.base import Strategy


class XLAStrategy(Strategy):
    """Joins one batch for each device, and shards the result by its first dimension. A step sees the joined batch."""

    _mesh: Any = None

    def __init__(self, **lacking: Any) -> None:
        if lacking:
            raise MisconfigurationException(
                f"XLAStrategy has no argument {next(iter(lacking))!r}. The Trainer's arguments choose the devices and "
                "the precision, and there are no processes to configure."
            )

    @property
    def root_device(self) -> torch.device:
        # Under SPMD, xla:0 stands for all devices together.
        return torch.device("xla", 0) if self.batches_per_step > 1 else super().root_device

    def obstacle(self, accelerator: Accelerator, devices: int) -> str | None:
        if not isinstance(accelerator, XLAAccelerator):
            return "it drives XLA devices only. Pass accelerator='xla', or strategy='auto'."
        if devices not in (1, total := accelerator.auto_device_count()):
            return (
                f"it uses one device, or all that one machine has. Pass devices=1 or devices={total}, and num_nodes=1."
            )
        return None

    def assign_devices(
        self, accelerator: Accelerator, parsed: Any, devices: list[torch.device], nodes: int, cluster: Cluster | None
    ) -> None:
        if nodes > 1:
            raise MisconfigurationException("The xla strategy runs on one machine. Pass num_nodes=1.")
        super().assign_devices(accelerator, parsed, devices, nodes, cluster)
        self.batches_per_step = len(devices)

    def setup_environment(self) -> None:
        if self.batches_per_step > 1:
            self._mesh = _start_spmd(self.batches_per_step)
            narrow_scatter_indices()
        super().setup_environment()

    def merge_batches(self, batches: list[Any]) -> Any:
        return _join(batches, "batch")

    @property
    def tensor_mover(self) -> Callable[[Tensor], Tensor] | None:
        return self._shard if self._mesh else None

    def _shard(self, tensor: Tensor) -> Tensor:
        moved = tensor.to(self.root_device)
        # XLA pads the shards of a length that does not divide, and leaves the padding out of every result.
        if tensor.is_cpu and tensor.dim() and tensor.numel():
            xla_module("distributed.spmd").mark_sharding(moved, self._mesh, ("data", *[None] * (tensor.dim() - 1)))
        return moved


def _start_spmd(devices: int) -> Any:
    runtime = xla_module("runtime")
    if not runtime.is_spmd():
        # torch_xla offers to switch late, and then crashes on the tensors that it already had.
        if xla_module()._XLAC._xla_get_spmd_config_is_locked():
            raise MisconfigurationException(
                "This process has already computed on a single XLA device, so it cannot start to use several. Start a "
                "new process, or call torch_xla.runtime.use_spmd() before anything else."
            )
        runtime.use_spmd()
    if (found := runtime.global_runtime_device_count()) != devices:
        raise MisconfigurationException(
            f"The XLA runtime has {found} devices on {runtime.process_count()} machines, and the run is planned for "
            f"{devices} on one. Pass devices=1, or set the variables that choose devices before XLA starts."
        )
    return xla_module("distributed.spmd").Mesh(np.arange(devices), (devices,), ("data",))


def _join(parts: list[Any], path: str) -> Any:
    """What the loader would have given for all these samples at once."""
    first = parts[0]
    if any(type(part) is not type(first) for part in parts):
        raise _unjoinable(path, "its type differs between batches")
    if isinstance(first, (Tensor, np.ndarray)) and first.ndim:
        if len({part.shape[1:] for part in parts}) > 1:
            raise _unjoinable(path, f"its shapes are {' and '.join(str(tuple(part.shape)) for part in parts)}")
        return torch.cat(parts) if isinstance(first, Tensor) else np.concatenate(parts)
    if isinstance(first, Mapping):
        if any(part.keys() != first.keys() for part in parts):
            raise _unjoinable(path, "its keys differ between batches")
        joined = copy(first) if isinstance(first, MutableMapping) else {}
        joined.update({key: _join([part[key] for part in parts], f"{path}[{key!r}]") for key in first})
        return joined
    if is_dataclass(first):
        record = copy(first)
        for name in (field.name for field in fields(first)):
            object.__setattr__(record, name, _join([getattr(part, name) for part in parts], f"{path}.{name}"))
        return record
    if isinstance(first, (list, tuple)):
        return _join_sequences(parts, path)
    if any(part is not first and part != first for part in parts):
        raise _unjoinable(path, "it differs between batches, and has no dimension for the samples")
    return first


def _join_sequences(parts: list[Any], path: str) -> Any:
    kind, named = type(parts[0]), hasattr(parts[0], "_fields")
    if isinstance(parts[0], torch.nn.utils.rnn.PackedSequence):
        raise _unjoinable(path, "it is a PackedSequence")
    if not named and all(isinstance(item, (str, bytes, int, float)) for part in parts for item in part):
        return kind(item for part in parts for item in part)  # One value for each sample, such as its file name.
    if len(set(map(len, parts))) > 1:
        raise _unjoinable(path, "its length differs between batches")
    items = [_join(list(column), f"{path}[{index}]") for index, column in enumerate(zip(*parts, strict=True))]
    return kind(*items) if named else kind(items)


def _unjoinable(path: str, reason: str) -> MisconfigurationException:
    return MisconfigurationException(
        f"The xla strategy joins one batch for each device, and cannot join {path}: {reason}. Give each tensor the "
        "samples as its first dimension and pad the others to a fixed size, or pass devices=1."
    )
