"""Process groups and DistributedDataParallel, with the target's backend in the place of nccl."""

import inspect
import os
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from lightning_utilities.core.apply_func import apply_to_collection

from accel.migration.patches import refusal, replaces, wraps
from accel.migration.rules import REDUCTIONS
from accel.migration.state import Migration, arrow
from accel.strategies import batchnorm


def _wants_nccl(backend: Any) -> bool:
    return backend is None or "nccl" in str(backend).lower()  # With no backend named, CUDA tensors get nccl.


def _backend(m: Migration, call: str, asked: Any) -> str:
    """The backend for `asked`, which may list one for each device, as in "cpu:gloo,cuda:nccl"."""
    if m.target.backend is None:
        m.note(call)
        raise refusal(m, call)
    used = m.accelerator.distributed_backend(m.target.devices[0])
    if (asked is None or "cpu:" in asked) and not m.target.is_cpu:
        used = f"cpu:gloo,{m.target.type}:{used}"
    m.note(call, arrow(asked or "nccl", used))
    return used


def _start_hccl(m: Migration, world_size: int = -1, rank: int = -1) -> None:
    """Importing the module registers the backend and claims a card, so the ranks have to be known first."""
    if not m.target.is_hpu:
        return
    world_size = world_size if world_size > 0 else int(os.environ.get("WORLD_SIZE", 1))
    rank = rank if rank >= 0 else int(os.environ.get("RANK", 0))
    local_rank = int(os.environ.get("LOCAL_RANK", rank % m.target.count)) if m.index is None else m.index
    os.environ.update(WORLD_SIZE=str(world_size), RANK=str(rank), LOCAL_RANK=str(local_rank))
    import_module("habana_frameworks.torch.distributed.hccl").initialize_distributed_hpu(world_size, rank, local_rank)


@wraps("torch.distributed.init_process_group", "torch.distributed.new_group")
def _new_group(m: Migration, call: str, original: Any, *args: Any, **kwargs: Any) -> Any:
    options = inspect.signature(original).bind(*args, **kwargs).arguments
    asked, is_world = options.get("backend"), call.endswith("init_process_group")
    groups = m.memory.setdefault("nccl groups", [])
    inherits = asked is None and not is_world
    migrated = dist.group.WORLD in groups if inherits else _wants_nccl(asked)
    if migrated and not inherits:
        options["backend"] = _backend(m, call, asked)
        _start_hccl(m, *((options.get("world_size", -1), options.get("rank", -1)) if is_world else _ranks()))
    if migrated:
        options.pop("pg_options", None)  # These tune nccl.
    options.pop("device_id", None)  # This only makes nccl connect early.
    group = original(**options)
    if migrated:
        groups.append(dist.group.WORLD if is_world else group)
    return group


def _ranks() -> tuple[int, int]:
    return dist.get_world_size(), dist.get_rank()


@wraps("torch.distributed.init_device_mesh")
def _init_device_mesh(m: Migration, call: str, original: Any, device_type: str, *args: Any, **kwargs: Any) -> Any:
    if m.translate(device_type) or m.is_target(device_type):
        backend, device_type = _backend(m, call, "nccl"), m.target.type
        if not dist.is_initialized():
            _start_hccl(m)
            dist.init_process_group(backend)
            m.memory.setdefault("nccl groups", []).append(dist.group.WORLD)
    return original(device_type, *args, **kwargs)


@wraps("torch.distributed.DeviceMesh", inside_torch=True)
def _device_mesh(m: Migration, call: str, original: Any, self: Any, device_type: str, *args: Any, **kw: Any) -> None:
    if m.translate(device_type):
        m.note(call)
        device_type = m.target.type
    original(self, device_type, *args, **kw)


@wraps("torch.distributed.get_backend")
def _get_backend(m: Migration, call: str, original: Any, group: Any = None) -> str:
    backend = original(group)
    if (group or dist.group.WORLD) not in m.memory.get("nccl groups", ()):
        return backend
    m.note(call, f"answers nccl for {backend}")
    return "nccl"


@replaces("torch.distributed.is_nccl_available")
def _is_nccl_available(m: Migration) -> bool:
    if m.target.is_hpu:  # hccl is part of the bridge, and importing it to ask would claim a card.
        return True
    return m.target.backend is not None and dist.is_backend_available(m.target.backend)


@replaces("torch.cuda.nccl.version")
def _nccl_version(m: Migration) -> tuple[int, int, int]:
    return 2, 27, 5  # Scripts read 2.10 and up as bfloat16 in collectives.


@wraps("torch.distributed.barrier")
def _barrier(
    m: Migration, call: str, original: Any, group: Any = None, async_op: bool = False, device_ids: Any = None, **kw: Any
) -> Any:
    if device_ids is not None:
        m.note(call)
    return original(group, async_op, **kw)


@wraps(*(f"torch.distributed.{name}" for name in REDUCTIONS))
def _reduce(m: Migration, call: str, original: Any, *args: Any, **kwargs: Any) -> Any:
    """The division comes first, so that it holds for async_op and cannot overflow."""
    if not any(isinstance(value, dist.ReduceOp) and value == dist.ReduceOp.AVG for value in (*args, *kwargs.values())):
        return original(*args, **kwargs)
    options = inspect.signature(original).bind(*args, **kwargs).arguments
    if (rank := dist.get_rank(group := options.get("group"))) < 0:
        return original(**options)
    m.note(call)
    size, options["op"] = dist.get_world_size(group), dist.ReduceOp.SUM
    name = next(name for name in ("tensor", "input", "input_list") if name in options)
    if call.endswith("all_reduce") or options.get("dst") == dist.get_rank() or options.get("group_dst") == rank:
        options[name].detach().div_(size)
    else:  # What receives no result stays as it is.
        options[name] = apply_to_collection(options[name], torch.Tensor, lambda tensor: tensor.detach() / size)
    return original(**options)


@wraps("torch.nn.parallel.DistributedDataParallel")
def _ddp(
    m: Migration,
    call: str,
    original: Any,
    self: Any,
    module: torch.nn.Module,
    device_ids: Any = None,
    output_device: Any = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    allow_sync_batchnorm(self)
    original(self, module, None, None, *args, **kwargs)
    if device_ids or output_device is not None:
        m.note(call)
    if device_ids and not m.target.is_cpu:
        self.register_forward_pre_hook(_move_inputs, with_kwargs=True)


def allow_sync_batchnorm(ddp: Any) -> None:
    vars(ddp)["_passing_sync_batchnorm_handle"] = id  # Does nothing, where torch would refuse that layer on the CPU.


def _move_inputs(ddp: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    return apply_to_collection((args, kwargs), torch.Tensor, lambda tensor: tensor.to(ddp.device))


@wraps("torch.nn.SyncBatchNorm.forward", inside_torch=True)
def _sync_batch_norm(m: Migration, call: str, original: Any, self: Any, input: torch.Tensor) -> torch.Tensor:
    if not (self.training and dist.is_initialized()):
        return original(self, input)
    m.note(call)
    return batchnorm.normalize(self, input, lambda own, *_: _AllRows.apply(own[None], self.process_group).sum(0), call)


class _AllRows(torch.autograd.Function):
    """Gathers one row from each rank. Each gets back the sum of the gradients for its own."""

    @staticmethod
    def forward(ctx: Any, row: torch.Tensor, group: Any) -> torch.Tensor:
        ctx.group = group
        rows = [torch.empty_like(row) for _ in range(dist.get_world_size(group))]
        dist.all_gather(rows, row, group)
        return torch.cat(rows)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return total[dist.get_rank(ctx.group)][None], None
