"""Modules whose tensors are on the meta device: building them, noting what each tensor is to hold, giving storage.

The notes stand on the layers, because sharding replaces the parameters and peft renames the layers.
"""

import inspect
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from accel import internals
from accel.checkpoint.context import context
from accel.checkpoint.recording import EmptyParameter, Recorder, Value, is_plain, recorded_value
from accel.notices import warn

_NOTES = "accel_empty_tensors"
_FROM_PRETRAINED = ("from_pretrained", "transformers.modeling_utils")


@dataclass
class Note:
    value: Value | str
    """What the tensor is to hold, or why that is not known."""
    version: int = 0
    """The tensor's count of writes when the note was made."""
    has_storage: bool = False
    """Whether it has been given zeros, for a checkpoint to replace."""


@dataclass
class Slot:
    """One parameter or buffer, with every place that holds it. A tied one has several."""

    tensor: Tensor
    names: list[str]
    places: list[tuple[nn.Module, str]]

    @property
    def note(self) -> Note | None:
        return next(filter(None, (vars(layer).get(_NOTES, {}).get(name) for layer, name in self.places)), None)

    @property
    def value(self) -> Value | str:
        return note.value if (note := self.note) else ""

    @property
    def is_empty(self) -> bool:
        return self.tensor.is_meta or (self.note is not None and self.note.has_storage)

    def set_note(self, value: Value | str, has_storage: bool = False) -> None:
        note = Note(value, internals.version(self.tensor) or 0, has_storage)
        if type(self.tensor) is nn.Parameter and self.tensor.is_meta:
            self.tensor.__class__ = EmptyParameter
        for layer, name in self.places:
            if _NOTES not in vars(layer):
                layer.register_load_state_dict_pre_hook(_before_loading)
            vars(layer).setdefault(_NOTES, {})[name] = note

    def drop_note(self) -> None:
        for layer, name in self.places:
            vars(layer).get(_NOTES, {}).pop(name, None)

    def reserve(self, device: torch.device) -> None:
        """Give it storage, and leave its value for later."""
        value = self.value
        self.give_storage(device)
        self.set_note(value, has_storage=True)

    def give_storage(self, device: torch.device) -> None:
        """Zeros in place of a meta tensor. The object stays, because optimizers, FSDP and tied layers refer to it."""
        old = self.tensor
        if not old.is_meta:
            return
        if type(old) is EmptyParameter:
            old.__class__ = nn.Parameter  # type: ignore[assignment]
        with torch.inference_mode(False), torch.no_grad():
            new = torch.empty_like(old, device=device).zero_()
            if isinstance(old, nn.Parameter):
                new = nn.Parameter(new, old.requires_grad)
        internals.replace_contents(old, new)


def slots(module: nn.Module, recurse: bool = True) -> list[Slot]:
    found: dict[int, Slot] = {}
    for prefix, layer in module.named_modules(remove_duplicate=False) if recurse else [("", module)]:
        for named in (layer.named_parameters, layer.named_buffers):
            for name, tensor in named(recurse=False, remove_duplicate=False):
                slot = found.setdefault(id(tensor), Slot(tensor, [], []))
                slot.names.append(f"{prefix}.{name}" if prefix else name)
                slot.places.append((layer, name))
    return list(found.values())


def make_room(module: nn.Module, state: Mapping[str, Any], prefix: str = "", recurse: bool = True) -> None:
    """Give storage to the empty tensors that loading `state` is about to fill. A copy into a meta tensor is lost."""
    for slot in slots(module, recurse):
        values = [state.get(prefix + name) for name in slot.names] if slot.is_empty else []
        for value in values:
            if isinstance(value, Tensor) and not value.is_meta and value.shape == slot.tensor.shape:
                slot.give_storage(value.device)
                slot.drop_note()


def _before_loading(layer: nn.Module, state: Mapping[str, Any], prefix: str, *rest: Any) -> None:
    if not vars(layer).get(_NOTES):
        return
    errors = rest[-1]
    for slot in slots(layer, recurse=False):
        value = state.get(key := prefix + slot.names[0])
        if slot.tensor.is_meta and hasattr(slot.tensor, "device_mesh") and is_plain(value):
            errors.append(f"{key} is sharded, and the state dict has it whole. Use accel.weights.load.")
    make_room(layer, state, prefix, recurse=False)


def _is_in_from_pretrained() -> bool:
    frame = inspect.currentframe()
    while frame and (frame.f_code.co_name, frame.f_globals.get("__name__")) != _FROM_PRETRAINED:
        frame = frame.f_back
    return frame is not None


@contextmanager
def empty_parameters() -> Iterator[None]:
    """Parameters made in this block are on the meta device, and what would have been written to them is noted."""
    layers: dict[int, nn.Module] = {}
    recorder = Recorder()
    construct, thread = vars(nn.Parameter)["__new__"], threading.get_ident()  # Only this thread is recorded.

    def construct_empty(cls: Any, data: Any = None, requires_grad: bool = True) -> Any:
        if cls is nn.Parameter and is_plain(data) and not data.is_meta and threading.get_ident() == thread:
            if _is_in_from_pretrained():
                warn(
                    "`from_pretrained` reads the whole model, even with empty_init. To take no memory, build the "
                    "model with `from_config` and fill it with `accel.weights.load`."
                )
            else:
                data = recorder.emptied(data)
        return construct(cls, data, requires_grad)

    def collect(layer: nn.Module, name: str, member: Any) -> None:
        layers[id(layer)] = layer

    with ExitStack() as stack:
        stack.enter_context(torch_module.register_module_parameter_registration_hook(collect))
        stack.enter_context(torch_module.register_module_module_registration_hook(collect))
        stack.callback(setattr, nn.Parameter, "__new__", construct)
        nn.Parameter.__new__ = staticmethod(construct_empty)  # type: ignore[method-assign]
        with recorder, context.keeping_empty():
            yield
    for slot in slots(nn.ModuleList(layers.values())):
        if value := recorded_value(slot.tensor):
            slot.set_note(value)
