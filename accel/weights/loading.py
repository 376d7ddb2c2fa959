"""`accel.weights.load`: matching a source's tensors with a module's, and filling those."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from accel.checkpoint.context import context
from accel.checkpoint.empty import slots
from accel.checkpoint.materialize import fill_from, materialize
from accel.checkpoint.storage import Options, any_path
from accel.checkpoint.weights import is_sharded, plain_name
from accel.engine.wrapped_module import unwrapped_module
from accel.errors import CheckpointError
from accel.notices import notice
from accel.weights import libraries
from accel.weights.files import Entry, Source, open_source

_MOST_NAMED = 8


class IncompatibleKeys(NamedTuple):
    """What `load` could not match.

    Attributes:
        missing_keys: The module's tensors that the source lacks.
        unexpected_keys: The source's tensors that the module lacks.
    """

    missing_keys: list[str]
    unexpected_keys: list[str]


@dataclass
class _Match:
    entries: dict[int, tuple[str, Entry]] = field(default_factory=dict)
    """By the `id` of the tensor that each is for."""
    missing: list[str] = field(default_factory=list)
    extra: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)

    def add(self, name: str, tensor: Any, entry: Entry) -> None:
        if not isinstance(tensor, Tensor) or isinstance(tensor, nn.UninitializedParameter):
            self.faults.append(f"{name} has no shape yet (run a lazy layer once before loading)")
        elif tuple(tensor.shape) != entry.shape:
            self.faults.append(f"{name} is {list(entry.shape)} there and {list(tensor.shape)} here")
        elif isinstance(tensor, nn.Parameter) and _kind(tensor.dtype) != _kind(entry.dtype):
            self.faults.append(f"{name} is {entry.dtype} there and {tensor.dtype} here")
        else:
            other, first = self.entries.setdefault(id(tensor), (name, entry))
            if first is not entry and first.checksum() != entry.checksum():
                self.faults.append(f"{name} and {other} differ there and are tied here")


def load(
    module: nn.Module,
    source: str | os.PathLike[str],
    *,
    strict: bool = True,
    revision: str | None = None,
    storage_options: Options = None,
) -> IncompatibleKeys:
    """Fill a module from safetensors. All ranks call it.

    A rank keeps only its shard of a sharded tensor. Under a sharding strategy, a tensor on the meta device is read when
    the module is placed.

    It may come before or after your own sharding. Tensors are converted to the module's dtype, and tied weights need
    only one of their names. Missing, extra and misshapen keys raise a `CheckpointError` before any weight is loaded.

    A transformers model's keys are matched as by `from_pretrained` of transformers 5, also in a module around one such
    model. A peft model takes its base model's files and its adapter's. Quantized weights and `pytorch_model.bin` are
    not read.

    Args:
        module: The module to fill.
        source: A file or a folder of them, also at a URL, or a model on the Hugging Face Hub. A local path comes before
            a Hub name.
        strict: False allows missing and extra keys.
        revision: A commit or tag on the Hub.
        storage_options: fsspec's options for the URL.
    """
    any_path(source, storage_options)
    module = unwrapped_module(module)
    match = _match(module, open_source(source, revision)) if context.needs_values else _match_with_zeros(module)
    by_tensor = {id(slot.tensor): slot for slot in slots(module)}
    match.faults += [
        f"{name} is computed by a hook" for key, (name, _) in match.entries.items() if key not in by_tensor
    ]
    keys = _listed("Missing", match.missing) + _listed("Extra", match.extra)
    if match.faults or (strict and keys):
        advice = "" if match.faults else ", or pass strict=False to leave those keys out"
        raise CheckpointError(
            f"The weights in {source} do not fit {type(module).__name__}.{_listed('Mismatched', match.faults)}{keys} "
            f"Nothing was loaded. Build the model as it was saved{advice}."
        )
    if not match.entries:
        raise CheckpointError(f"No key in {source} is one of {type(module).__name__}'s.{keys}")
    if keys:
        notice(f"Loading a part of {source}.{keys}")
    for key, (_, entry) in match.entries.items():
        fill_from(by_tensor[key], entry.read)
    if not context.keeps_empty and not match.missing:  # Adapters, and buffers that no file holds.
        materialize(module, next(filter(lambda each: not each.tensor.is_meta, by_tensor.values())).tensor.device)
    return IncompatibleKeys(match.missing, match.extra)


def _match(module: nn.Module, source: Source) -> _Match:
    match, models = _Match(), list(libraries.models_in(module).values())
    if source.model:
        own = {name for name, _, _ in libraries.base_tensors(module)}
        inner = models[0] if len(models) == 1 and own.isdisjoint(source.model) else module
        _match_model(match, inner, source)
        if inner is not module:
            inside = {id(slot.tensor) for slot in slots(inner)}
            match.missing += [name for name, each, _ in libraries.base_tensors(module) if id(each) not in inside]
    if source.adapter and len(models) == 1 and libraries.is_peft(models[0]):
        _match_adapter(match, models[0], source.adapter)
    elif source.adapter:
        match.faults.append("it has a peft adapter, and this is not one peft model (call `get_peft_model` first)")
    return match


def _match_with_zeros(module: nn.Module) -> _Match:
    """As if a source had each weight of the module. Buffers that have values keep them."""
    match = _Match()
    for slot in slots(module):
        if slot.is_empty or isinstance(slot.tensor, nn.Parameter):
            shape, dtype = tuple(slot.tensor.shape), slot.tensor.dtype
            entry = Entry(shape, dtype, partial(torch.zeros, shape, dtype=dtype, device="cpu"))
            match.entries[id(slot.tensor)] = slot.names[0], entry
    return match


def _match_model(match: _Match, module: nn.Module, source: Source) -> None:
    base, entries = libraries.base_model(module), source.model
    names = {name: tensor for name, tensor, copied in libraries.base_tensors(module) if not copied}
    if libraries.is_transformers(base) and not entries.keys() <= names.keys():
        entries = libraries.converted(base, entries, names)
    ties = {name: other for name, other in libraries.declared_ties(base).items() if name not in entries}
    _tie_again(module, names, ties, match)
    tensors = libraries.base_tensors(module)
    for name, entry in entries.items():
        if name in names:
            match.add(name, names[name], entry)
        elif not libraries.may_be_extra(base, name):
            match.extra.append(name)
    for name, tensor, copied in tensors:
        if id(names[name]) in match.entries:
            if copied and not source.adapter and (tensor.requires_grad or source.kind != "trainable weights"):
                match.entries.setdefault(id(tensor), match.entries[id(names[name])])
        elif not copied and not (source.kind == "trainable weights" and _is_frozen(tensor)):
            match.missing.append(name)
    if not source.adapter:  # A file of a module that holds a peft model has the adapter under its live names.
        live = {plain_name(name): tensor for name, tensor in module.state_dict(keep_vars=True).items()}
        for name in [name for name in match.extra if name in live]:
            match.extra.remove(name)
            match.entries.pop(id(live[name]), None)
            match.add(name, live[name], entries[name])


def _match_adapter(match: _Match, model: Any, entries: Mapping[str, Entry]) -> None:
    wanted = libraries.adapter_tensors(model, model.active_adapter)
    live = {plain_name(name): tensor for name, tensor in model.state_dict(keep_vars=True).items()} | wanted
    for name in entries.keys() & live.keys():
        match.entries.pop(id(live[name]), None)
    for name, entry in entries.items():
        if name in live:
            match.add(name, live[name], entry)
        else:
            match.extra.append(name)
    match.missing += [name for name in wanted if name not in entries]


def _tie_again(module: nn.Module, names: dict[str, Tensor], ties: Mapping[str, str], match: _Match) -> None:
    """`to_empty` and `parallelize_module` give each layer a new tensor, which undoes a transformers model's ties."""
    by_tensor = {id(slot.tensor): slot for slot in slots(module)}
    for name, other in ties.items():
        if name not in names or other not in names or names[name] is names[other]:
            continue
        if is_sharded(names[name]) or is_sharded(names[other]):
            match.faults.append(f"{name} is no longer tied to {other} (call `tie_weights` before `fully_shard`)")
        elif names[name].shape == names[other].shape:
            for layer, attribute in by_tensor[id(names[name])].places:
                setattr(layer, attribute, names[other])
            names[name] = names[other]


def _is_frozen(tensor: Any) -> bool:
    return isinstance(tensor, nn.Parameter) and not tensor.requires_grad


def _kind(dtype: torch.dtype) -> tuple[bool, bool]:
    return dtype.is_floating_point, dtype.is_complex


def _listed(label: str, names: Collection[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return f" {label}: {', '.join(list(names)[:_MOST_NAMED])}{more}." if names else ""
