"""Summing gradients over the replicas, bucket by bucket while backward still runs.

torch's DistributedDataParallel must know before the forward pass that a backward pass will follow and which
parameters it reaches, and it weights all ranks alike. This one needs none of that: what has not arrived when
backward ends counts as zero.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from accel.distributed.graph import any_collective, python_functions
from accel.errors import MisconfigurationException

_KEPT_LAYOUTS = 4


class _Bucket:
    """Gradients that are summed in one message, followed by `flags` numbers that are summed with them."""

    def __init__(self, parameters: list[Tensor], reduce_dtype: torch.dtype | None, flags: int) -> None:
        self.parameters = parameters
        self._places: dict[int, tuple[torch.Size, tuple[int, ...], int]] = {}
        self._length = 0
        for parameter in parameters:
            # A gradient has its parameter's strides, as autograd's own do.
            strides = torch.empty_like(parameter, device="meta").stride()
            self._places[id(parameter)] = parameter.shape, strides, self._length
            self._length += parameter.numel()
        self._flags, self._dtype = flags, parameters[0].dtype
        self._sent_dtype = reduce_dtype if reduce_dtype and self._dtype.is_floating_point else self._dtype
        self._flat: Any = None
        self._work: Any = None
        self.taken: dict[int, Tensor] = {}
        """This rank's gradients that are in the message so far, by their parameter's id."""

    @property
    def is_full(self) -> bool:
        return len(self.taken) == len(self.parameters)

    def take(self, parameter: Tensor, factor: float) -> None:
        """Move the parameter's gradient into the message, so that it is never in memory twice."""
        if (gradient := parameter.grad) is None:
            return
        parameter.grad = None
        if gradient.layout != torch.strided:
            gradient = gradient.to_dense()
        if id(parameter) in self.taken:
            self.taken[id(parameter)].add_(gradient * factor)
        else:
            self.taken[id(parameter)] = torch.mul(gradient, factor, out=self._view(parameter))

    def send(self, factor: float, group: "dist.ProcessGroup", flags: list[bool] | None = None) -> None:
        for parameter in self.parameters:
            self.take(parameter, factor)
            if id(parameter) not in self.taken:
                self._view(parameter).zero_()
        if flags is not None:
            self._flat[self._length :].copy_(torch.tensor(flags, device="cpu"), non_blocking=True)
        self._work = dist.all_reduce(self._flat, group=group, async_op=True)

    def receive(self) -> tuple[list[Tensor], Tensor]:
        """The summed gradients and flags."""
        self._work.wait()
        self._flat = self._flat.to(self._dtype)
        own = self.taken if self._sent_dtype == self._dtype else {}
        gradients = [own[id(each)] if id(each) in own else self._view(each) for each in self.parameters]
        flags = self._flat[self._length :]
        self.clear()
        return gradients, flags

    def clear(self) -> None:
        """Each pass gets new memory, because the user may have kept the gradients of the last one."""
        self._flat = self._work = None
        self.taken = {}

    def _view(self, parameter: Tensor) -> Tensor:
        if self._flat is None:
            self._flat = torch.empty(self._length + self._flags, dtype=self._sent_dtype, device=parameter.device)
        return self._flat.as_strided(*self._places[id(parameter)])


class _Layout(NamedTuple):
    buckets: list[_Bucket]
    expects_late: bool
    """Whether a parameter may get more gradient after its bucket has left, as under reentrant checkpointing.

    Every rank must then read the flags, and so wait for the device. Otherwise a rank that is in doubt sends at the end.
    """


class Reducer:
    """All ranks send the same buckets in the same order, which is all that pairs one rank's with another's.

    The last bucket waits until backward has ended, and carries two flags for every parameter: whether the rank had a
    gradient for it, and whether more arrived after its bucket had left.
    """

    def __init__(
        self,
        group: "dist.ProcessGroup",
        bucket_bytes: int,
        reduce_dtype: torch.dtype | None,
        waiting: Callable[[str], AbstractContextManager[None]],
    ) -> None:
        self._group, self._bucket_bytes, self._reduce_dtype, self._waiting = group, bucket_bytes, reduce_dtype, waiting
        self._layouts: dict[tuple[int, ...], _Layout] = {}
        self._layout: _Layout | None = None
        self._sent = 0
        self._may_overlap = self._sends_early = self._may_reenter = False

    def forget_layouts(self) -> None:
        self._layouts.clear()

    def plan_backward(self, loss: Tensor) -> None:
        """Let full buckets leave during the backward pass from `loss`, if that is safe.

        Each rank decides on its own. Not if the pass has collectives in it, such as those of torch.distributed.nn:
        the moment when a bucket is full differs between ranks, and NCCL needs one order across all process groups.
        """
        if not self._may_overlap:
            return
        functions = python_functions(loss)
        self._may_reenter = bool(functions)
        if self._layout and not any_collective(functions):
            self._sends_early = self._layout.expects_late or not functions

    @contextmanager
    def reducing(self, parameters: list[Tensor], factor: float, overlap: bool) -> Iterator[None]:
        """Afterwards each gradient is the sum of `factor` times the ranks' own, or None if no rank had one."""
        key = tuple(map(id, parameters))
        self._layout = layout = self._layouts.get(key)
        arrivals: list[Tensor] = []
        self._sent, self._may_reenter = 0, False
        self._may_overlap = overlap and (layout is None or len(layout.buckets) > 1)
        try:
            with ExitStack() as hooks:
                # Registered anew for each pass, so that the user's own hooks come first and still find the gradient.
                for parameter in () if layout else parameters:
                    hooks.callback(parameter.register_post_accumulate_grad_hook(arrivals.append).remove)
                for index, bucket in enumerate(layout.buckets if layout and self._may_overlap else ()):
                    hook = partial(self._arrived, index, factor)
                    for parameter in bucket.parameters:
                        hooks.callback(parameter.register_post_accumulate_grad_hook(hook).remove)
                yield
            if parameters:
                with torch.no_grad(), self._waiting("the sum of the gradients"):
                    may_be_late = layout is not None and layout.expects_late and self._may_overlap
                    layout = layout or self._lay_out(key, parameters, arrivals)
                    self._finish(layout.buckets, factor, may_be_late)
        finally:
            self._layout, self._may_overlap, self._sends_early = None, False, False
            for bucket in layout.buckets if layout else ():
                bucket.clear()

    def _arrived(self, index: int, factor: float, parameter: Tensor) -> None:
        assert self._layout is not None
        buckets, expects_late = self._layout
        if index < self._sent:
            if expects_late:  # The gradient stays where it is, for `_finish` to send.
                return
            raise MisconfigurationException(
                "A second backward pass, started from a hook or an overridden `backward`, reached a parameter whose "
                "gradient had already been sent to the other ranks. Pass DDPStrategy(overlap=False)."
            )
        with torch.no_grad():
            buckets[index].take(parameter, factor)
            while self._sends_early and self._sent < len(buckets) - 1 and buckets[self._sent].is_full:
                buckets[self._sent].send(factor, self._group)
                self._sent += 1

    def _finish(self, buckets: list[_Bucket], factor: float, may_be_late: bool) -> None:
        for bucket in buckets[self._sent : -1]:
            bucket.send(factor, self._group)
        for parameter in buckets[-1].parameters:
            buckets[-1].take(parameter, factor)
        parameters = [parameter for bucket in buckets for parameter in bucket.parameters]
        used = [id(parameter) in bucket.taken for bucket in buckets for parameter in bucket.parameters]
        late = [parameter.grad is not None for parameter in parameters]
        buckets[-1].send(factor, self._group, used + late)
        sums: list[Tensor] = []
        for bucket in buckets:
            gradients, flags = bucket.receive()
            sums += gradients
        if may_be_late or not all(used):  # Reading the flags waits for the device.
            counts = flags.tolist()
            used, late = counts[: len(used)], counts[len(used) :]
        for parameter, total, is_used, is_late in zip(parameters, sums, used, late, strict=True):
            if is_late:
                rest = total.new_zeros(total.shape)
                if parameter.grad is not None:
                    rest.add_(parameter.grad, alpha=factor)
                dist.all_reduce(rest, group=self._group)
                total.add_(rest)
            parameter.grad = total if is_used else None

    def _lay_out(self, key: tuple[int, ...], parameters: list[Tensor], arrivals: list[Tensor]) -> _Layout:
        """Buckets in the order in which rank 0's gradients arrived. Parameters that got none there come last."""
        arrived = {id(parameter): place for place, parameter in enumerate(arrivals)}
        unused = len(arrivals) + len(parameters)
        own = [bool(arrivals), *(arrived.get(id(each), unused - index) for index, each in enumerate(parameters))]
        repeats = self._may_reenter or len(arrived) < len(arrivals)
        numbers = [repeats, *([0] * len(own) if self._group.rank() else own)]
        message = torch.tensor(numbers, dtype=torch.int32, device=parameters[0].device)
        dist.all_reduce(message, group=self._group)
        expects_late, is_observed, *places = message.tolist()

        filling: dict[Any, tuple[list[int], int]] = {}
        groups: list[list[int]] = []
        for index in sorted(range(len(parameters)), key=places.__getitem__):
            parameter = parameters[index]
            kind = parameter.dtype, parameter.device.type
            members, size = filling.get(kind, ([], self._bucket_bytes))
            if size >= self._bucket_bytes:
                members, size = [], 0
                groups.append(members)
            members.append(index)
            filling[kind] = members, size + parameter.numel() * parameter.element_size()
        groups.sort(key=lambda members: places[members[-1]])
        flags = [0] * (len(groups) - 1) + [2 * len(parameters)]
        buckets = [
            _Bucket([parameters[index] for index in members], self._reduce_dtype, count)
            for members, count in zip(groups, flags, strict=True)
        ]
        layout = _Layout(buckets, bool(expects_late))
        if is_observed or len(buckets) == 1:  # Else rank 0 ran no backward pass, and a later one shows the order.
            if len(self._layouts) == _KEPT_LAYOUTS:  # Gradual unfreezing never returns to an old one.
                del self._layouts[next(iter(self._layouts))]
            self._layouts[key] = layout
        return layout
