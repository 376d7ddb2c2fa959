"""The wrappers that came before DistributedDataParallel: `nn.DataParallel`, and apex's own."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from accel.migration.distributed import allow_sync_batchnorm
from accel.migration.patches import replaces, wraps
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
    device, count = m.device(self.device_ids[0]), len(self.device_ids)
    args, kwargs = apply_to_collection((args, kwargs), Tensor, lambda tensor: tensor.to(self.src_device_obj))
    if count == 1:
        return self.module(*args, **kwargs)
    lengths: list[int] = []
    apply_to_collection((args, kwargs), Tensor, lambda tensor: lengths.append(len(tensor.chunk(count, self.dim))))
    shares = [
        apply_to_collection((args, kwargs), Tensor, lambda tensor, at=at: tensor.chunk(count, self.dim)[at])
        for at in range(min(lengths, default=1))
    ]
    # Each replica starts from the same buffers, and only the first one's updates last.
    copies = [{name: buffer.clone() for name, buffer in self.module.named_buffers()} for _ in shares[1:]]
    results = [self.module(*shares[0][0], **shares[0][1])]
    for buffers, share in zip(copies, shares[1:], strict=True):
        results.append(torch.func.functional_call(self.module, buffers, *share))
    return _gather(results, device, self.dim)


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


def _gather(results: list[Any], device: torch.device, dim: int) -> Any:
    first = results[0]
    if first is None:
        return None
    if isinstance(first, Tensor):
        return (torch.cat(results, dim) if first.dim() else torch.stack(results)).to(device)
    kind: Any = type(first)
    if isinstance(first, Mapping):
        return kind((key, _gather([result[key] for result in results], device, dim)) for key in first)
    parts = [_gather(list(column), device, dim) for column in zip(*results, strict=True)]
    return kind(*parts) if hasattr(first, "_fields") else kind(parts)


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
