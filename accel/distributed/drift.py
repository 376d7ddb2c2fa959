"""Checks that the replicas are still copies of each other."""

import numbers
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from accel.distributed.communicator import Communicator
from accel.errors import RankMismatchError, on_all_ranks

_CHUNK = 2**20
_SWITCH = "If the difference is intended, pass check_replicas=False to the strategy."


def compare_optimizers(optimizers: Sequence[Optimizer], modules: list[nn.Module], communicator: Communicator) -> None:
    owner = modules[0] if len(modules) == 1 else nn.ModuleList(modules)
    names = {parameter: name for name, parameter in owner.named_parameters()}
    facts = {f"requires_grad of {name}": str(parameter.requires_grad) for parameter, name in names.items()}
    facts["the number of optimizers"] = str(len(optimizers))
    for index, optimizer in enumerate(optimizers):
        facts[f"the class of optimizer {index}"] = type(optimizer).__name__
        facts[f"the number of groups in optimizer {index}"] = str(len(optimizer.param_groups))
        for number, group in enumerate(optimizer.param_groups):
            place = f"group {number} of optimizer {index}"
            facts |= {f"{key!r} in {place}": _describe(value) for key, value in group.items() if key != "params"}
            for position, parameter in enumerate(group["params"]):
                unnamed = f"a tensor of shape {list(parameter.shape)} with requires_grad={parameter.requires_grad}"
                facts[f"parameter {position} in {place}"] = names.get(parameter, unnamed)
    if difference := _first_difference("comparing the optimizers", facts, communicator):
        name, first, rank, other = difference
        raise on_all_ranks(
            RankMismatchError(
                f"The ranks would train differently: {name} is {first} on rank 0 and {other} on rank {rank}. Every "
                "rank runs the whole program, so the usual causes are hyperparameters drawn without a seed, settings "
                "taken from the rank or the clock, and parameters listed from a set. Call seed_everything first, and "
                f"build the same optimizers on each rank. {_SWITCH}"
            )
        )


def compare_weights(weights: Mapping[str, Tensor], communicator: Communicator) -> None:
    sums = [checksum(weight) for weight in weights.values()]
    values = torch.stack([each.to(sums[0].device) for each in sums]).tolist() if sums else []
    facts = dict(zip(weights, map(str, values), strict=True))
    if difference := _first_difference("comparing the weights", facts, communicator):
        name, _, rank, _ = difference
        raise on_all_ranks(
            RankMismatchError(
                f"The ranks' weights have drifted apart: {name} differs between rank 0 and rank {rank}. The usual "
                "causes are re-initialising a layer or adding noise in a hook (each rank draws its own numbers), an "
                "update from the rank's own batch or on one rank only, and optimizer settings or gradients changed "
                "differently on each rank. Make the same change on all: draw from a generator with a fixed seed, or "
                f"copy in the result of trainer.strategy.broadcast(tensor). {_SWITCH}"
            )
        )


def checksum(weight: Tensor) -> Tensor:
    """A sum of the bits, weighted by position. Integers add up alike in any order, and all NaNs count as one value."""
    flat = (weight.detach() if weight.layout == torch.strided else weight.detach().to_dense()).reshape(-1)
    total = torch.zeros((), dtype=torch.int32, device=weight.device)
    for chunk in flat.split(_CHUNK) if len(flat) else ():
        if chunk.is_floating_point() and chunk.element_size() > 1:
            chunk = chunk.nan_to_num(nan=-1234.5)
        bits = chunk.contiguous().view(torch.int16 if chunk.element_size() > 1 else torch.uint8).to(torch.int32)
        positions = torch.arange(1, 2 * len(bits), 2, dtype=torch.int32, device=bits.device)
        total = total * 31 + bits.mul_(positions).sum(dtype=torch.int32)
    return total


def _describe(value: Any) -> str:
    """Other objects count by their class, since their repr may hold an address."""
    if isinstance(value, Tensor):
        return repr(value.item()) if value.numel() == 1 else f"a tensor of shape {list(value.shape)}"
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_describe, value))})"
    if isinstance(value, Mapping):
        return "{" + ", ".join(sorted(f"{_describe(key)}: {_describe(item)}" for key, item in value.items())) + "}"
    return repr(value) if isinstance(value, numbers.Number | str | None) else f"a {type(value).__name__}"


def _first_difference(what: str, facts: dict[str, str], communicator: Communicator) -> tuple[str, str, int, str] | None:
    """A fact's name, its value on rank 0, a rank that disagrees, and its value there. The same on all ranks."""
    if communicator.agree(what, zlib.crc32(repr(sorted(facts.items())).encode())):
        return None
    first = communicator.broadcast(what, facts)
    rows = ((name, first.get(name, "absent"), facts.get(name, "absent")) for name in first | facts)
    own = next((row for row in rows if row[1] != row[2]), None)
    return next((row[0], row[1], rank, row[2]) for rank, row in enumerate(communicator.gather(what, own)) if row)
