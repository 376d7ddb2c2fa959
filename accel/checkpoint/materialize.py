"""Giving the tensors of a module that was built on the meta device their storage and their values."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from accel import internals
from accel.checkpoint.empty import Slot, slots
from accel.checkpoint.initializers import note_initial_values
from accel.checkpoint.recording import Value, is_plain, recorded_value
from accel.checkpoint.weights import is_sharded, sharded_like
from accel.errors import MisconfigurationException

_POSTPONED = "accel_filling_is_postponed"


def materialize(module: nn.Module, device: torch.device) -> None:
    """Fill each meta tensor, from the source that `accel.weights.load` noted or with its initial values.

    Of a sharded tensor, a rank keeps only its shard. All ranks call this together, and get the same whole tensors.
    """
    empty = note_values(module)
    if _POSTPONED in vars(module):
        for slot in empty:
            value = slot.note.value if slot.note else ""
            slot.give_storage(device)
            slot.set_note(value, has_storage=True)
        return
    values = [_known_value(slot) for slot in empty]
    _agree_on_random_states(module, values)
    for slot, value in zip(empty, values, strict=True):
        whole = value.compute()
        if not value.is_from_source and whole.is_floating_point() and whole.numel() and whole.max().isnan():
            raise _unknown(slot, "its layer leaves some or all of it unwritten")
        slot.give_storage(device)
        fill(slot, whole)
        del whole  # Else two whole tensors would be alive at once.


def fill(slot: Slot, whole: Tensor) -> None:
    """Copy in a whole tensor, or this rank's shard of it."""
    target = slot.tensor.detach()
    if is_sharded(target):
        shard: Any = sharded_like(target, whole)
        target, whole = target.to_local(), shard.to_local()  # type: ignore[attr-defined]
    target.copy_(whole)
    slot.drop_note()


def note_values(module: nn.Module) -> list[Slot]:
    """The empty tensors, each with a note. Before sharding, this also sees writes that would be lost."""
    empty, unknown = [slot for slot in slots(module) if slot.is_empty], []
    for slot in empty:
        note, recorded = slot.note, recorded_value(slot.tensor)
        if note is not None and (note.has_storage or isinstance(note.value, str)):
            continue
        noted = note.value if note is not None and isinstance(note.value, Value) else None
        if recorded is not None and (noted is None or noted.history is not recorded.history):
            slot.set_note(recorded)
        elif note is None or noted is None or noted.shape != slot.tensor.shape:
            unknown.append(slot)
        elif is_plain(slot.tensor) and (internals.version(slot.tensor) or 0) > note.version:
            slot.set_note("it was written to outside `init_module`, while it had no storage")
    if unknown:
        note_initial_values(module, unknown)
    return empty


@contextmanager
def filled_afterwards(module: nn.Module, device: torch.device) -> Iterator[None]:
    """In this block `materialize` gives only storage. What no checkpoint has filled by its end is filled then."""
    note_values(module)
    vars(module)[_POSTPONED] = True
    try:
        yield
    finally:
        del vars(module)[_POSTPONED]
    materialize(module, device)


def _known_value(slot: Slot) -> Value:
    value = slot.note.value if slot.note else ""
    if isinstance(value, str):
        raise _unknown(slot, value)
    return value


def _unknown(slot: Slot, reason: str) -> MisconfigurationException:
    return MisconfigurationException(
        f"{slot.names[0]} is on the meta device, and accel cannot tell what it should hold: {reason}. Build and "
        "initialise the whole model inside `init_module(empty_init=True)`, which records the initialisation; or set "
        "it in a `reset_parameters` method; or load it with `accel.weights.load`."
    )


def _agree_on_random_states(module: nn.Module, values: list[Value]) -> None:
    """Ranks may be seeded differently, and must still cut their shards from the same tensor: the first rank's."""
    drawing = [each for value in values for each in value.operations() if each.random_state is not None]
    meshes: list[Any] = [each.device_mesh for each in module.parameters() if hasattr(each, "device_mesh")]
    if not drawing or not meshes:
        return
    from torch.distributed.tensor import distribute_tensor

    states = torch.stack([each.random_state for each in drawing if each.random_state is not None])
    for mesh in dict.fromkeys(meshes):
        states = distribute_tensor(states, mesh).to_local().cpu()
    for operation, state in zip(drawing, states, strict=True):
        operation.random_state = state.clone()
