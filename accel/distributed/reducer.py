"""Summing gradients over the ranks, bucket by bucket while backward still runs.

torch's DistributedDataParallel must know before the forward pass that a backward pass will follow and which
parameters it reaches, and it weights all ranks alike. This one needs none of that: what has not arrived when
backward ends counts as zero.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import groupby
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from accel.errors import MisconfigurationException

_KEPT_LAYOUTS = 4


class _Bucket:
    """One flat tensor for several gradients, then one flag each: whether any rank had that gradient."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        sizes = [parameter.numel() for parameter in parameters]
        self.flat = parameters[0].new_zeros(sum(sizes) + len(parameters), requires_grad=False)
        *parts, self.flags = self.flat.split([*sizes, len(parameters)])
        # Each view has its parameter's strides, as autograd's own gradients do.
        layouts = [torch.empty_like(parameter, device="meta") for parameter in parameters]
        self.views = [part.as_strided(like.shape, like.stride()) for part, like in zip(parts, layouts, strict=True)]
        self.awaited: set[int] = set()
        self.work: Any = None

    def send(self, factor: float, group: "dist.ProcessGroup") -> None:
        self.flags.fill_(1)
        for index, (parameter, view) in enumerate(zip(self.parameters, self.views, strict=True)):
            if parameter.grad is None:
                view.zero_()
                self.flags[index].zero_()
            else:
                torch.mul(parameter.grad.to_dense(), factor, out=view)
        self.work = dist.all_reduce(self.flat, group=group, async_op=True)

    def receive(self) -> None:
        self.work.wait()
        self.work = None
        # Reading the flags waits for the device, so only a rank that lacks a gradient does it.
        complete = all(parameter.grad is not None for parameter in self.parameters)
        used = [True] * len(self.views) if complete else self.flags.tolist()
        for parameter, view, is_used in zip(self.parameters, self.views, used, strict=True):
            parameter.grad = view if is_used else None


class Reducer:
    def __init__(
        self, group: "dist.ProcessGroup", bucket_bytes: int, waiting: Callable[[str], AbstractContextManager[None]]
    ) -> None:
        self._group, self._bucket_bytes, self._waiting = group, bucket_bytes, waiting
        self._layouts: dict[tuple[int, ...], list[_Bucket]] = {}
        self._hooks: dict[int, Any] = {}
        self._buckets: list[_Bucket] = []
        self._bucket_of: dict[int, _Bucket] = {}
        self._sent = 0
        self._factor: Callable[[], float] = float

    def begin(self, parameters: list[Tensor], factor: Callable[[], float], overlap: bool) -> None:
        key = tuple(map(id, parameters))
        if key not in self._layouts:
            if len(self._layouts) == _KEPT_LAYOUTS:  # Gradual unfreezing never returns to an old one.
                del self._layouts[next(iter(self._layouts))]
            self._layouts[key] = self._lay_out(parameters)
        self._buckets, self._sent, self._factor = self._layouts[key], 0, factor
        if overlap and len(self._buckets) > 1:
            for bucket in self._buckets:
                bucket.awaited = set(map(id, bucket.parameters))
                self._bucket_of.update(dict.fromkeys(bucket.awaited, bucket))
            for parameter in parameters:
                if id(parameter) not in self._hooks:
                    self._hooks[id(parameter)] = parameter.register_post_accumulate_grad_hook(self._arrived)

    def finish(self) -> None:
        self._bucket_of.clear()
        self._send(everything=True)
        with self._waiting("the sum of the gradients"):
            for bucket in self._buckets:
                bucket.receive()

    def close(self) -> None:
        for hook in self._hooks.values():
            hook.remove()
        self._hooks.clear()
        self._layouts.clear()
        self._buckets = []

    def _arrived(self, parameter: Tensor) -> None:
        if (bucket := self._bucket_of.get(id(parameter))) is None:
            return
        if bucket.work is not None:
            raise MisconfigurationException(
                "A parameter got a second gradient after its first was sent to the other ranks. Checkpoint activations "
                "with use_reentrant=False, or pass DDPStrategy(overlap=False)."
            )
        bucket.awaited.discard(id(parameter))
        self._send(everything=False)

    def _send(self, everything: bool) -> None:
        # Always in the same order, since that is all that pairs one rank's bucket with another's.
        with torch.no_grad():
            while self._sent < len(self._buckets) and (everything or not self._buckets[self._sent].awaited):
                self._buckets[self._sent].send(self._factor(), self._group)
                self._sent += 1

    def _lay_out(self, parameters: list[Tensor]) -> list[_Bucket]:
        def kind(parameter: Tensor) -> str:
            return f"{parameter.dtype} {parameter.device.type}"

        groups: list[list[Tensor]] = []
        # Backward reaches the last parameters first.
        for _, alike in groupby(sorted(parameters, key=kind)[::-1], key=kind):
            filled = self._bucket_bytes
            for parameter in alike:
                if filled >= self._bucket_bytes:
                    groups.append([])
                    filled = 0
                groups[-1].append(parameter)
                filled += parameter.numel() * parameter.element_size()
        return [_Bucket(group) for group in groups]
