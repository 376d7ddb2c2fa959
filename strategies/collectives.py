"""The collectives that users call, made safe for ranks that pad or have run out of batches."""

import copy
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from accel.distributed.graph import mark
from accel.distributed.group import IDLE, Group
from accel.distributed.lockstep import Lockstep
from accel.errors import MisconfigurationException, RankMismatchError, on_all_ranks
from accel.notices import warn
from accel.strategies.base import Strategy, reduction

T = TypeVar("T")


class _Offer(NamedTuple):
    """What a rank says about its tensor before any is sent. An idle rank says nothing."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    padding: bool
    requires_grad: bool


class Collectives(Strategy):
    _group: Group
    _lockstep: Lockstep
    _device_group: "dist.ProcessGroup"
    """The replicas."""
    _collectives = 0

    def __deepcopy__(self, memo: dict[int, Any]) -> "Collectives":
        """A copy of a module, such as its moving average, has layers and metrics that talk to the same ranks."""
        return self if hasattr(self, "_group") else copy.copy(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickled one will be loaded where those ranks are gone."""
        return (Strategy, ()) if hasattr(self, "_group") else super().__reduce_ex__(protocol)

    def _joined(self) -> Group:
        if not hasattr(self, "_group"):
            raise MisconfigurationException("The ranks meet when fit, validate, test or predict starts. Call it first.")
        return self._group

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        self._joined()
        return super().reduce_boolean_decision(decision, all)

    def barrier(self, name: str | None = None) -> None:
        if hasattr(self, "_group"):  # Scripts call it before `fit` too, when there is nobody to wait for yet.
            self._group.gather("barrier", None)

    def broadcast(self, obj: T, src: int = 0) -> T:
        is_tensor = isinstance(obj, Tensor) and not obj.is_cpu
        own = (obj.cpu() if is_tensor else obj, is_tensor) if self.global_rank == src else None  # type: ignore[attr-defined]
        sent: Any = self._joined().gather("broadcast", own)[src]
        if sent is None:
            raise RankMismatchError(
                f"Rank {src} has no batch in this round to broadcast from. Do it at the epoch's end."
            )
        return obj if self.global_rank == src else sent[0].to(self.root_device) if sent[1] else sent[0]

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        combine = reduction(reduce_op)
        if not isinstance(tensor, Tensor):
            return self.reduce(torch.tensor(tensor), group, reduce_op).tolist()
        offers, parts = self._collect("reduce", tensor.detach(), group)
        pads = any(offer and offer.padding for offer in offers)
        if pads and self.lightning_module is None and "sum" in str(reduce_op or "sum").lower():
            warn("all_reduce left out a rank that has a padding batch. Sum a running total after the loader's loop.")
        return combine(torch.stack([part for part, offer in zip(parts, offers, strict=True) if _is_real(offer)]))

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if self.world_size == 1:
            return tensor
        self.needs_every_rank = True
        offers, parts = self._collect("all_gather", tensor if sync_grads else tensor.detach(), group)
        if not all(map(_is_real, offers)):
            warn("In this last round all_gather has a row from a borrowed batch. all_cat would leave it out.")
        return torch.stack(parts)

    def all_cat(self, tensor: Tensor, sync_grads: bool = False) -> Tensor:
        offers, parts = self._collect("all_cat", torch.atleast_1d(tensor if sync_grads else tensor.detach()), None)
        real = [part for part, offer in zip(parts, offers, strict=True) if _is_real(offer)]
        return torch.cat([part for part in real if len(part)] or real)

    def sum_statistics(self, tensor: Tensor, what: str | None = None) -> Tensor:
        if (schedule := self._lockstep.schedule) is None:  # Some ranks may be idle, and they answer only on the host.
            return self.all_cat(tensor[None], sync_grads=True).sum(0)
        if what:
            schedule.meet(what)
        total = _Sum.apply(tensor, self._lockstep, self.is_padding)
        self._mark_backward(total, what or "the variance of a synchronised batch norm")
        return total

    def _mark_backward(self, tensor: Tensor, what: str) -> None:
        self.communicates_in_backward |= tensor.requires_grad
        self._collectives += 1
        mark([tensor], f"{what} (collective {self._collectives})")

    def wait_for_other_ranks(self) -> None:
        while True:
            what, offers = self._group.gather_named(IDLE, None)
            if what == IDLE:
                return
            if what not in ("barrier", "broadcast"):
                self._swap(what, None, self._group.topology.one_per_replica(offers))

    def _collect(self, what: str, tensor: Tensor, group: Any) -> tuple[list[_Offer | None], list[Tensor]]:
        if group is not None and group is not dist.group.WORLD:
            raise MisconfigurationException(f"{what} runs over all ranks. For a subgroup, call torch.distributed.")
        offer = _Offer(tuple(tensor.shape), tensor.dtype, self.is_padding, tensor.requires_grad)
        offers: list[_Offer | None] = self._joined().gather_replicas(what, offer)
        return offers, self._swap(what, tensor, offers)

    def _swap(self, what: str, tensor: Tensor | None, offers: list[_Offer | None]) -> list[Tensor]:
        dtype = _common_dtype(what, offers)
        shapes = [torch.Size(offer.shape if offer else (0,)) for offer in offers]
        own = torch.empty(0) if tensor is None else tensor
        flat = own.reshape(-1).to(self.root_device, torch.uint8 if dtype == torch.bool else dtype)
        flat = torch.cat([flat, flat.new_zeros(max(1, *(shape.numel() for shape in shapes)) - len(flat))])
        if flat.is_floating_point() and any(offer and offer.requires_grad for offer in offers):
            flat.requires_grad_()  # This rank's loss has gradients for the others' rows, even if its own needs none.
        rows = _Gather.apply(flat, self._lockstep, self.is_padding)
        self._mark_backward(rows, f"{what} with sync_grads")
        rows = rows.to(own.device, dtype)
        return [row[: shape.numel()].view(shape) for row, shape in zip(rows, shapes, strict=True)]


def _is_real(offer: _Offer | None) -> bool:
    return offer is not None and not offer.padding


def _common_dtype(what: str, offers: list[_Offer | None]) -> torch.dtype:
    """Check that the tensors fit together. Every rank has the same offers, so all raise or none."""
    given = [offer for offer in offers if offer]
    if what == "all_cat":  # An empty tensor has nothing to add, whatever its shape and dtype.
        given = [offer for offer in given if offer.shape[0]] or given[:1]
    forms = {(offer.shape[what == "all_cat" :], offer.dtype) for offer in given}
    if len(forms) == 1 and not (what == "all_gather" and None in offers):
        return given[0].dtype
    seen = ", ".join(
        f"rank {rank} has " + (f"{list(offer.shape)} {offer.dtype}" if offer else "no batch")
        for rank, offer in enumerate(offers)
    )
    advice = (
        "Only the first dimension may differ."
        if what == "all_cat"
        else "Where the data does not divide evenly, use all_cat, which joins unequal tensors, or drop_last=True."
    )
    raise on_all_ranks(RankMismatchError(f"{what} got tensors that do not fit together: {seen}. {advice}"))


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, flat: Tensor, lockstep: Lockstep, padding: bool) -> Tensor:
        context.lockstep, context.padding = lockstep, padding
        rows = [torch.empty_like(flat) for _ in range(lockstep.group.topology.replicas)]
        with lockstep.group.waiting("a gather of tensors"):
            dist.all_gather(rows, flat, lockstep.device_group)
        return torch.stack(rows)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        group = context.lockstep.group
        group.sum("the backward pass of a gather")
        return _summed(gradient, context.lockstep, context.padding)[group.topology.replica], None, None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, lockstep: Lockstep, padding: bool) -> Tensor:
        context.lockstep, context.padding = lockstep, padding
        return _summed(tensor, lockstep, padding)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        total = _summed(gradient, context.lockstep, context.padding)
        return total.zero_() if context.padding else total, None, None


def _summed(tensor: Tensor, lockstep: Lockstep, padding: bool) -> Tensor:
    """A padding rank adds zeros. Multiplying by its weight of zero would let a NaN through."""
    total = tensor.new_zeros(tensor.shape) if padding else tensor.clone(memory_format=torch.contiguous_format)
    with lockstep.group.waiting("a sum of tensors"):
        dist.all_reduce(total, group=lockstep.device_group)
    return total
