"""Giving the tensors of a module that was built on the meta device their storage and their values."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from accel import internals
from accel.checkpoint.context import context
from accel.checkpoint.empty import Slot, slots
from accel.checkpoint.initializers import note_initial_values
from accel.checkpoint.recording import Value, is_plain, record_source, recorded_value
from accel.checkpoint.weights import is_sharded, sharded_like, whole
from accel.errors import MisconfigurationException

_POSTPONED = "accel_filling_is_postponed"


def materialize(module: nn.Module, device: torch.device) -> None:
    """Fill each meta tensor, from the source that `accel.weights.load` noted or with its initial values.

    Of a sharded tensor, a rank keeps only its shard. All ranks call this together, and get the same whole tensors.
    """
    empty = note_values(module)
    _agree_on_random_states(module, [slot.value for slot in empty])
    if _POSTPONED in vars(module):
        for slot in empty:
            slot.reserve(device)
        return
    values = [_known_value(slot) for slot in empty]
    for slot, value in zip(empty, values, strict=True):
        _fill(slot, _computed(slot, value), device)


def fill_from(slot: Slot, read: Callable[[], Tensor]) -> None:
    """Make `read()` a tensor's value: now, or if it is to stay on the meta device, when it is materialized."""
    if slot.tensor.is_meta and context.keeps_empty:
        if is_plain(slot.tensor) and slot.tensor.untyped_storage().nbytes() > slot.tensor.nbytes:
            slot.give_storage(slot.tensor.device)  # Values are recorded by storage, which it shared with other tensors.
        slot.set_note(record_source(slot.tensor, read))
    else:
        mesh = getattr(slot.tensor, "device_mesh", None)
        _fill(slot, read(), torch.device("cpu" if mesh is None else mesh.device_type))


def readers(module: nn.Module) -> dict[int, Callable[[], Tensor]]:
    """By the `id` of each tensor, a function that gives the whole of it. For a sharded one, all ranks call that."""

    def read(slot: Slot) -> Tensor:
        tensor: Any = slot.tensor.detach()
        if slot.is_empty:
            return _computed(slot, _known_value(slot)).to(tensor.dtype)
        return whole(tensor)

    note_values(module)
    return {id(slot.tensor): partial(read, slot) for slot in slots(module)}


def as_bytes(tensor: Tensor) -> memoryview:
    flat = tensor.detach().cpu().resolve_conj().contiguous().reshape(-1)
    return flat.view(torch.uint8).numpy().data if len(flat) else memoryview(b"")


def _computed(slot: Slot, value: Value) -> Tensor:
    if source := value.source:  # Converted as it is copied, unless the module has had another dtype in between.
        return source() if value.dtype == slot.tensor.dtype else source().to(value.dtype)
    tensor = value.compute()
    if tensor.is_floating_point() and tensor.numel() and tensor.max().isnan():
        raise _unknown(slot, "its layer leaves some or all of it unwritten")
    return tensor


def _fill(slot: Slot, tensor: Tensor, device: torch.device) -> None:
    """Copy in a whole tensor, or this rank's shard of it."""
    slot.give_storage(device)
    with torch.inference_mode(slot.tensor.is_inference()), torch.no_grad():
        target: Any = slot.tensor.detach()
        if is_sharded(target):
            target.to_local().copy_(_own_part(target, tensor))
        else:
            target.copy_(tensor)
    slot.drop_note()


def _own_part(like: Any, tensor: Tensor) -> Tensor:
    """A view where the placements allow it, so that nothing else of a mapped file is read."""
    from torch.distributed.tensor import Replicate, Shard

    if any(type(placement) not in (Replicate, Shard) for placement in like.placements):
        return sharded_like(like, tensor).to_local()
    for axis, placement in enumerate(like.placements):
        if isinstance(placement, Shard):
            length = -(-tensor.shape[placement.dim] // like.device_mesh.size(axis))
            start = min(like.device_mesh.get_local_rank(axis) * length, tensor.shape[placement.dim])
            tensor = tensor.narrow(placement.dim, start, min(length, tensor.shape[placement.dim] - start))
    return tensor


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
        elif is_plain(slot.tensor):
            in_later_blocks = recorded.length - noted.length if recorded is not None else 0
            if (internals.version(slot.tensor) or 0) > note.version + in_later_blocks:
                slot.set_note("it was written to outside `init_module`, while it had no storage")
            elif recorded is not None and in_later_blocks:
                slot.set_note(recorded)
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
    if isinstance(value := slot.value, str):
        raise _unknown(slot, value)
    return value


def _unknown(slot: Slot, reason: str) -> MisconfigurationException:
    return MisconfigurationException(
        f"{slot.names[0]} is on the meta device, and accel cannot tell what it should hold: {reason}. Build and "
        "initialise the whole model inside `init_module(empty_init=True)`, which records the initialisation; or set "
        "it in a `reset_parameters` method; or load it with `accel.weights.load`."
    )


def _agree_on_random_states(module: nn.Module, values: list[Value | str]) -> None:
    """Ranks may be seeded differently, and must still cut their shards from the same tensor: the first rank's."""
    operations = [each for value in values if isinstance(value, Value) for each in value.operations()]
    drawing = [each for each in operations if each.random_state is not None]
    meshes: list[Any] = [each.device_mesh for each in module.parameters() if hasattr(each, "device_mesh")]
    if not drawing or not meshes:
        return
    from torch.distributed.tensor import distribute_tensor

    states = torch.stack([each.random_state for each in drawing if each.random_state is not None])
    for mesh in dict.fromkeys(meshes):
        states = distribute_tensor(states, mesh).to_local().cpu()
    for operation, state in zip(drawing, states, strict=True):
        operation.random_state = state.clone()
