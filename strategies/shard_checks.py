"""Checks that shards which should differ do, and that those which should be copies are."""

import torch
import torch.distributed as dist

from accel.distributed.communicator import Communicator
from accel.distributed.drift import checksum
from accel.distributed.lockstep import Lockstep
from accel.errors import RankMismatchError, on_all_ranks
from accel.strategies.shards import Weight, local

_SAMPLE = 8


def survey(weights: list[Weight], lockstep: Lockstep, refuses_repeats: bool) -> list[bool]:
    """For each weight, whether any replica has had a gradient for it.

    The same message carries the first values of two shards. On some devices torch draws a shard's random numbers
    as if it were the whole, so ranks that are seeded alike fill a re-initialised layer with copies of one part.
    """
    if not weights:
        return []
    replica = lockstep.group.topology.replica
    rows = [[weight.is_used, *[0] * (2 * _SAMPLE)] for weight in weights]
    message = torch.tensor(rows, dtype=torch.float32, device=lockstep.device)
    for row, weight in zip(message, weights if replica < 2 else (), strict=False):
        if weight.shard.device_mesh.size(weight.data_dimensions - 1) > 1:
            sample = local(weight.shard).flatten()[:_SAMPLE].real
            row[1 + replica * _SAMPLE :][: len(sample)] = sample
    dist.all_reduce(message, group=lockstep.device_group)
    sums = message.tolist()
    for weight, (_, *values) in zip(weights, sums, strict=True):
        repeats = values[:_SAMPLE] == values[_SAMPLE:] and len(set(values)) > _SAMPLE - 2
        if repeats and weight.repeats is False and refuses_repeats:
            raise on_all_ranks(
                RankMismatchError(
                    f"The shards of {weight.name} have become copies of each other. The usual cause is "
                    "re-initialising a sharded layer in a hook where the ranks draw the same random numbers. Draw "
                    "the whole tensor, and copy in distribute_tensor(whole, p.device_mesh, p.placements). If the "
                    "copies are intended, pass check_replicas=False to the strategy."
                )
            )
        weight.repeats = repeats
    return [row[0] > 0 for row in sums]


def compare_copies(weights: list[Weight], communicator: Communicator) -> None:
    """Under hybrid sharding and tensor parallelism, several ranks hold the same shard."""
    own = {}
    for weight in weights:
        mesh, placements = weight.shard.device_mesh, weight.shard.placements
        axes = [axis for axis, placement in enumerate(placements) if not placement.is_replicate()]
        if torch.Size(mesh.size(axis) for axis in axes).numel() < communicator.topology.world_size:
            part = tuple(mesh.get_coordinate()[axis] for axis in axes)
            own[weight.name, part] = checksum(local(weight.shard))
    if not own:
        return
    values = torch.stack([value.cpu() for value in own.values()]).tolist()
    ranks = communicator.gather_to_rank_zero("comparing the shards", dict(zip(own, values, strict=True)))
    first: dict[tuple[object, ...], tuple[int, int]] = {}
    differences = (
        f"{part[0]} differs between rank {first[part][0]} and rank {rank}"
        for rank, parts in enumerate(ranks)
        for part, value in parts.items()
        if first.setdefault(part, (rank, value))[1] != value
    )
    if difference := communicator.broadcast("comparing the shards", next(differences, None)):
        raise on_all_ranks(
            RankMismatchError(
                f"The ranks' copies of a shard have drifted apart: {difference}. Change it alike on all ranks. Under "
                "tensor parallelism, a layer that the plan leaves out must see the same input on all of a replica's "
                "ranks; put one that sees only a part in the plan, with SequenceParallel. If the difference is "
                "intended, pass check_replicas=False to the strategy."
            )
        )
