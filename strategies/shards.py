"""One sharded parameter: its shard, the whole that is gathered from the shards, and what passes between the two."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from accel.checkpoint.weights import laid_out_like
from accel.errors import MisconfigurationException
from accel.internals import version


class Weight:
    """The optimizer has the shard, and a forward pass sees the whole. Under tensor parallelism that is a part too."""

    def __init__(self, name: str, shard: Any, whole: Any) -> None:
        self.name, self.shard, self.whole = name, shard, whole
        self.is_exact = whole.dtype == shard.dtype and whole.device == shard.device
        """Whether the whole has the shard's dtype and device, so that a write to it can be copied back."""
        self.is_narrow = whole.itemsize < shard.itemsize
        self.aliases: list[Tensor] = []
        """What the step has got from the `data` of the whole or its views. Collected only if the whole is narrow."""
        self.is_written = False
        """Whether the step has written to a narrow whole. Rounding hides a small change to its values."""
        self.is_used = self.is_filled = False
        """Whether this rank has had a gradient for it in this step, and whether it has sent zeros instead."""
        self.repeats: bool | None = None
        """Whether two ranks' shards began with the same values when last compared."""
        self.change: Tensor | None = None
        """A checksum of what the current step has done to the whole."""
        self.data_dimensions = shard.device_mesh.ndim - (whole.device_mesh.ndim if isinstance(whole, DTensor) else 0)
        """How many of the mesh's dimensions, from the first on, are FSDP's."""
        self._gathered, self._storage = local(whole), shard.untyped_storage()
        self.gathered_storage = self._gathered.untyped_storage()
        self._is_trained, self._dtype = shard.requires_grad, shard.dtype
        self._before: tuple[Tensor | None, Tensor, int | None] | None = None
        self._whole_version: int | None = None
        self._placeholder: Tensor | None = None

    def own_part(self, whole: Tensor) -> Tensor:
        mesh, axis = self.shard.device_mesh, self.data_dimensions - 1
        dimension = self.shard.placements[axis].dim
        rows = -(-whole.shape[dimension] // mesh.size(axis))
        return whole[(*[slice(None)] * dimension, slice(start := mesh.get_coordinate()[axis] * rows, start + rows))]

    # What a step does to the whole.

    def note_values(self, watches_gradient: bool) -> None:
        own = self.own_part(self._gathered).clone() if self.is_exact else None
        self._before = own, bit_sum(self._gathered), version(self.shard)
        self._whole_version = version(self.whole)
        self.aliases.clear()
        if watches_gradient and self.shard.grad is not None:
            # `module.zero_grad()` reaches only the whole, so that gets a gradient of one number for it to clear.
            self._placeholder = self._gathered.new_full((), math.nan)
            self.whole.grad = laid_out_like(self.whole, self._placeholder.expand(self._gathered.shape))

    def keep_changes(self, in_step: bool) -> None:
        """Pass on to the shard what was done to the whole since `note_values`, which FSDP would throw away."""
        assert self._before is not None
        (before, checksum, shard_version), self._before = self._before, None
        thawed = self.shard.requires_grad and not self._is_trained and not self.whole.requires_grad
        if in_step and (version(self.shard) != shard_version or thawed):
            raise MisconfigurationException(
                f"The step changed a shard of {self.name} while FSDP had the whole gathered, so the step did not see "
                "the change. Reach the parameter through its module, not through an optimizer or a list made earlier."
            )
        self.share_freezing()
        self._share_zeroing()
        is_written = version(self.whole) != self._whole_version
        is_written_through_data = any(map(version, self.aliases))
        if not isinstance(self.whole, DTensor) and self.whole.untyped_storage() is not self.gathered_storage:
            # After `weight.data = ...`, which the aliases show, or cuDNN's packing of an RNN, which changes no value.
            self.whole.data, is_written = self._gathered.copy_(self.whole), False
        self.is_written |= self.is_narrow and (is_written or is_written_through_data)
        if before is not None and before.numel():
            after, own = self.own_part(self._gathered), local(self.shard)
            torch.where(after != before, after, own, out=own)
        change = bit_sum(self._gathered) - checksum
        self.change = change if self.change is None else self.change + change

    def share_freezing(self) -> None:
        """Whichever of the shard and the whole has had its `requires_grad` changed sets the other's."""
        if self.shard.requires_grad != self._is_trained or self.whole.requires_grad != self._is_trained:
            self.shard.requires_grad = self.whole.requires_grad = self._is_trained = not self._is_trained

    def _share_zeroing(self) -> None:
        if (placeholder := self._placeholder) is None:
            return
        if self.whole.grad is None:
            self.shard.grad = None
        elif self.shard.grad is not None:
            local(self.shard.grad).masked_fill_((placeholder == 0).to(self.shard.device), 0)
        self.whole.grad = self._placeholder = None

    def check_shard(self) -> None:
        if self.shard.dtype != self._dtype:
            raise MisconfigurationException(
                f"{self.name} was sharded as {self._dtype} and has been converted to {self.shard.dtype}, which FSDP "
                "cannot follow. For another '-true' precision, build the module again and load a checkpoint."
            )
        if self.shard.untyped_storage() is not self._storage:
            self._storage = self.shard.untyped_storage()
            raise MisconfigurationException(
                f"Something assigned to {self.name}.data, which torch ignores for a parameter that FSDP has sharded. "
                "Update it in place, with copy_, lerp_ or clamp_ under torch.no_grad()."
            )

    # Gradients. The shard's is the mean over the replicas, after every backward pass.

    def prepare_reduction(self) -> None:
        """FSDP sums only the gradients that exist, so each rank must bring one for every trained parameter."""
        whole = self.whole
        if self.shard.grad is None:
            self.is_used = self.is_filled = False
        self.is_used |= whole.grad is not None or (self.shard.grad is not None and not self.is_filled)
        if whole.grad is None and whole.requires_grad:
            whole.grad, self.is_filled = torch.zeros_like(whole), True

    def reduce_alone(self, replicas: "dist.ProcessGroup") -> None:
        """What FSDP does for a whole block, in a way that a rank without a backward pass can take part in."""
        self.prepare_reduction()
        gradient, self.whole.grad = self.whole.grad, None
        if gradient is None or not self.whole.requires_grad:
            return
        if isinstance(gradient, DTensor):
            gradient = gradient.redistribute(placements=self.whole.placements)
        total = local(gradient).to(self.shard.dtype).contiguous() / replicas.size()
        dist.all_reduce(total, group=replicas)
        if self.shard.grad is None:
            self.shard.grad = torch.zeros_like(self.shard)
        if (own := local(self.shard.grad)).numel():
            own.add_(self.own_part(total).to(own.device))


def local(tensor: Tensor) -> Tensor:
    """This rank's values of a tensor. Unlike with `local_part`, a write to them leaves the tensor's version alone."""
    return tensor.data.to_local() if isinstance(tensor, DTensor) else tensor.data  # type: ignore[attr-defined]


def bit_sum(tensor: Tensor) -> Tensor:
    bits = {1: torch.uint8, 2: torch.int16}.get(tensor.element_size(), torch.int32)
    return tensor.contiguous().view(-1).view(bits).sum(dtype=torch.int32)


def holder_of(gradient: Tensor) -> Tensor:
    """A plain tensor whose `grad` is this rank's part of `gradient`, for torch's functions over parameters."""
    holder = local(gradient).detach()
    holder.grad = local(gradient)
    return holder


def total_norm(gradients: list[Tensor], order: float, ranks: "dist.ProcessGroup", device: torch.device) -> Tensor:
    """The norm over all shards, which may lie on different meshes and on the host. Copies of a shard count once."""
    by_copies: dict[int, list[Tensor]] = {}
    for gradient in gradients:
        if local(gradient).numel():
            by_copies.setdefault(ranks.size() // _parts(gradient), []).append(local(gradient))
    dtype = torch.float64 if any(gradient.dtype == torch.float64 for gradient in gradients) else torch.float32
    norms = {copies: nn.utils.get_total_norm(own, order).to(device, dtype) for copies, own in by_copies.items()}
    zero = torch.zeros((), dtype=dtype, device=device)
    if order == math.inf:
        largest = torch.stack([zero, *norms.values()]).max().nan_to_num(math.inf, math.inf)  # MAX may drop a NaN.
        dist.all_reduce(largest, dist.ReduceOp.MAX, ranks)
        return largest
    total = torch.stack([zero, *(norm**order / copies for copies, norm in norms.items())]).sum()
    dist.all_reduce(total, group=ranks)
    return total ** (1 / order)


def _parts(tensor: Tensor) -> int:
    if not isinstance(tensor, DTensor):
        return 1
    sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in sizes if not placement.is_replicate())
