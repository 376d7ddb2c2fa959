"""The wrappers that came before DistributedDataParallel: `nn.DataParallel`, and apex's own."""

import inspect
import sys
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import comm
from torch.nn.parallel._functions import Broadcast, Gather, Scatter

from accel.migration.distributed import allow_sync_batchnorm
from accel.migration.patches import assign, replaces, wraps
from accel.migration.state import Migration, current
from accel.notices import notice


@wraps("torch.nn.DataParallel")
def _data_parallel(
    m: Migration,
    call: str,
    original: Any,
    self: Any,
    module: nn.Module,
    device_ids: Any = None,
    output_device: Any = None,
    dim: int = 0,
) -> None:
    m.note(call)
    if not m.memory.get(call):
        m.memory[call] = True
        notice(f"nn.DataParallel runs on one {m.target.name} device. To use several, take DistributedDataParallel.")
    nn.Module.__init__(self)
    asked = range(m.target.count) if device_ids is None else device_ids
    self.device_ids = [one if isinstance(one, int) else torch.device(one).index or 0 for one in asked]
    self.module, self.dim, self.src_device_obj = module, dim, torch.device("cuda", self.device_ids[0])
    self.output_device = self.device_ids[0] if output_device is None else output_device
    if len(self.device_ids) == 1:
        m.accelerator.move_module(module, m.device(m.send_to(self.src_device_obj)))


@wraps("torch.nn.DataParallel.forward", inside_torch=True)
def _forward(m: Migration, call: str, original: Any, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The shares run in turn: scripts count on a result for each device, and batch norm on a share's statistics."""
    if not self.device_ids:
        return original(self, *args, **kwargs)
    shares, keywords = self.scatter(args, kwargs, self.device_ids)  # Subclasses override each of these four.
    shares, keywords = shares or ((),), keywords or ({},)
    if len(self.device_ids) == 1:
        return self.module(*shares[0], **keywords[0])
    replicas = self.replicate(self.module, self.device_ids[: len(shares)])
    return self.gather(self.parallel_apply(replicas, shares, keywords), self.output_device)


@replaces("torch.nn.parallel.parallel_apply")
def _apply_in_turn(m: Migration, modules: Any, inputs: Any, kwargs_tup: Any = None, devices: Any = None) -> list[Any]:
    calls = zip(modules, inputs, kwargs_tup or [{}] * len(modules), strict=True)
    return [module(*(args if isinstance(args, (list, tuple)) else (args,)), **kw) for module, args, kw in calls]


def keep_replicas_on_one_device(m: Migration, undo: ExitStack) -> None:
    """torch's `scatter`, `gather` and `replicate` walk the containers, and leave the tensors to these."""

    def scatter(devices: Any, sizes: Any, dim: int, tensor: Tensor) -> tuple[Tensor, ...]:
        moved = tensor.to(_named(devices[0]))
        if len(devices) == 1:
            return (moved,)
        # Copies, since views from one call cannot be changed in place.
        return tuple(map(Tensor.clone, moved.split(sizes, dim) if sizes else moved.chunk(len(devices), dim)))

    def gather(device: Any, dim: int, *tensors: Tensor) -> Tensor:
        joined = torch.cat(tensors, dim) if tensors[0].dim() else torch.stack(tensors)
        return joined.to(_named(device))

    def share(devices: Any, *parameters: Tensor) -> tuple[Tensor, ...]:
        return parameters * len(devices)

    def copy(tensors: Any, devices: Any, buffer_size: int = 0) -> list[list[Tensor]]:
        """Each replica starts from the same buffers, and only the first one's updates last."""
        first = [tensor.detach() for tensor in tensors]
        return [first, *([tensor.clone() for tensor in first] for _ in devices[1:])]

    assign(undo, Scatter, "apply", staticmethod(scatter))
    assign(undo, Gather, "apply", staticmethod(gather))
    assign(undo, Broadcast, "apply", staticmethod(share))
    assign(undo, comm, "broadcast_coalesced", copy)
    assign(undo, sys.modules[nn.DataParallel.__module__], "parallel_apply", partial(_apply_in_turn, m))


def _named(device: Any) -> Any:
    return device if not isinstance(device, int) else "cpu" if device < 0 else f"cuda:{device}"


@replaces("torch.nn.parallel.data_parallel")
def _run_once(
    m: Migration,
    module: nn.Module,
    inputs: Any,
    device_ids: Any = None,
    output_device: Any = None,
    dim: int = 0,
    module_kwargs: dict[str, Any] | None = None,
) -> Any:
    wrapper = nn.DataParallel.__new__(nn.DataParallel)
    _data_parallel(m, "torch.nn.DataParallel", None, wrapper, module, device_ids, output_device, dim)
    args = inputs if isinstance(inputs, tuple) else () if inputs is None else (inputs,)
    return wrapper(*args, **(module_kwargs or {}))


class DistributedDataParallel(nn.parallel.DistributedDataParallel):
    """apex's wrapper on torch's. The options that only tune the exchange are taken and not used."""

    def __init__(
        self,
        module: nn.Module,
        message_size: int = 10_000_000,
        delay_allreduce: bool = False,
        shared_param: Any = None,
        allreduce_trigger_params: Any = None,
        retain_allreduce_buffers: bool = False,
        allreduce_always_fp32: bool = False,
        num_allreduce_streams: int = 1,
        allreduce_communicators: Any = None,
        gradient_average: bool = True,
        gradient_predivide_factor: float = 1.0,
        gradient_average_split_factor: Any = None,
        prof: bool = False,
    ) -> None:
        current().note("apex.parallel.DistributedDataParallel")
        allow_sync_batchnorm(self)
        # apex leaves each rank its own buffers, and when it delays, sums whichever gradients there are.
        renamed = "forward_sync_buffers" in inspect.signature(super().__init__).parameters
        options: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
        super().__init__(module, find_unused_parameters=delay_allreduce, **options)
        if allreduce_always_fp32 or not gradient_average:
            divisor = dist.get_world_size() if gradient_average else gradient_predivide_factor
            self.register_comm_hook((divisor, allreduce_always_fp32), _divided_sum)

    def enable_allreduce(self) -> None:
        self.require_backward_grad_sync = True

    def disable_allreduce(self) -> None:
        self.require_backward_grad_sync = False


def _divided_sum(state: tuple[float, bool], bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    (divisor, widens), gradients = state, bucket.buffer()
    total = (gradients.float() if widens else gradients) / divisor
    dist.all_reduce(total)
    done: torch.futures.Future[Tensor] = torch.futures.Future()
    done.set_result(gradients.copy_(total))
    return done


def convert_syncbn_model(module: nn.Module, process_group: Any = None, channel_last: bool = False) -> nn.Module:
    current().note("apex.parallel.convert_syncbn_model")
    if channel_last:
        raise NotImplementedError("torch's SyncBatchNorm takes channels first. Use memory_format=torch.channels_last.")
    return nn.SyncBatchNorm.convert_sync_batchnorm(module, process_group)
