"""FSDPStrategy's arguments, in each form that Lightning, torch and YAML give them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffload, CPUOffloadPolicy, MixedPrecision, MixedPrecisionPolicy

from accel.errors import MisconfigurationException
from accel.notices import warn

_HYBRID = ("HYBRID_SHARD", "_HYBRID_SHARD_ZERO2")
_SHARDINGS = ("FULL_SHARD", "SHARD_GRAD_OP", *_HYBRID, "NO_SHARD")
_DTYPES = {name: getattr(torch, name) for name in ("bfloat16", "float16", "float32")}


class Layout:
    """Over which ranks the weights are sharded, and over which those shards are copied."""

    def __init__(self, sharding_strategy: Any, device_mesh: Any) -> None:
        self._name = name = str(getattr(sharding_strategy, "name", sharding_strategy)).strip().upper()
        if name not in _SHARDINGS:
            choices = ", ".join(map(repr, _SHARDINGS))
            raise MisconfigurationException(f"sharding_strategy is one of {choices}, not {sharding_strategy!r}.")
        self.reshards = name in ("FULL_SHARD", "HYBRID_SHARD")
        self.mesh = device_mesh if isinstance(device_mesh, DeviceMesh) else None
        self._sizes = device_mesh if self.mesh is None else self.mesh.shape
        if device_mesh is None:
            return
        is_sizes = isinstance(self._sizes, Sequence) and all(map(is_count, self._sizes))
        if not is_sizes or len(self._sizes) != 1 + (name in _HYBRID) or name == "NO_SHARD":
            raise MisconfigurationException(
                f"device_mesh={device_mesh!r} does not go with sharding_strategy={name!r}. For hybrid sharding, pass "
                "sharding_strategy='HYBRID_SHARD' and device_mesh=(copies of the model, ranks in each copy)."
            )

    def shape(self, ranks: int, nodes: int) -> tuple[int, int] | None:
        """The copies of the model and the ranks in each, or None for one copy over all ranks."""
        if self._sizes is not None and math.prod(self._sizes) != ranks:
            raise MisconfigurationException(
                f"device_mesh={tuple(self._sizes)} has {math.prod(self._sizes)} ranks, and the run has {ranks}. "
                "Make the two agree, through device_mesh or `devices`."
            )
        if self._name in _HYBRID:
            return (self._sizes[0], self._sizes[1]) if self._sizes else (nodes, ranks // nodes)
        return (ranks, 1) if self._name == "NO_SHARD" else None


def is_count(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0


def offloads(cpu_offload: Any) -> bool:
    if isinstance(cpu_offload, CPUOffload):
        return cpu_offload.offload_params
    if cpu_offload is None or isinstance(cpu_offload, (bool, CPUOffloadPolicy)):
        return bool(cpu_offload)
    raise MisconfigurationException(f"cpu_offload is True, False or torch's CPUOffload, not {cpu_offload!r}.")


def precision_policy(given: Any) -> MixedPrecisionPolicy | None:
    """None leaves the choice to the run's precision."""
    if given is None or given is True or isinstance(given, MixedPrecisionPolicy):
        return None if given is True else given
    if given is False:
        return MixedPrecisionPolicy()
    if isinstance(given, MixedPrecision):
        if given.buffer_dtype not in (None, torch.float32):
            warn("mixed_precision has a buffer_dtype, but buffers are not gathered, so they keep their own dtype.")
        return MixedPrecisionPolicy(given.param_dtype, given.reduce_dtype, None, given.cast_forward_inputs)
    if isinstance(given, Mapping) and set(given) <= {"param_dtype", "reduce_dtype"}:
        names = {key: str(value).removeprefix("torch.") for key, value in given.items()}
        if set(names.values()) <= set(_DTYPES):
            dtypes = {"reduce_dtype": torch.float32} | {key: _DTYPES[name] for key, name in names.items()}
            return MixedPrecisionPolicy(dtypes.get("param_dtype"), dtypes["reduce_dtype"], None, False)
    raise MisconfigurationException(
        "mixed_precision is False, torch's MixedPrecisionPolicy or MixedPrecision, or a dict that gives param_dtype "
        f"and reduce_dtype as {', '.join(_DTYPES)}. It is not {given!r}."
    )
