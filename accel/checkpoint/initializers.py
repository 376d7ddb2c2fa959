"""Initial values for tensors that were built on the meta device without a record: ask their layers."""

import dis
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from accel import internals
from accel.checkpoint.empty import Slot, slots
from accel.checkpoint.recording import Recorder, is_plain, record_source, recorded_value
from accel.data.generators import names_in

_BUILDERS = ("__init__", "setup", "configure_model")
_KNOWN_PACKAGES = ("torch", "transformers", "peft", "accel")
_WRITES = {name for name in (*dir(nn.init), *dir(Tensor)) if name.endswith("_") and not name.startswith("_")}
_WRITES -= {"requires_grad_", "share_memory_", "detach_"}


def note_initial_values(module: nn.Module, wanted: list[Slot]) -> None:
    """Record what `reset_parameters`, or transformers, writes to these tensors. No tensor of the module changes."""
    layers = {id(layer) for slot in wanted for layer, _ in slot.places}
    doubts: dict[int, str] = {}
    with _stand_ins(module) as stand_ins, torch.no_grad(), Recorder():
        _initialize(module, None, {}, layers, doubts)
    for slot in wanted:
        stand_in = stand_ins[id(slot.tensor)]
        value = recorded_value(stand_in) if stand_in.is_meta else record_source(slot.tensor, stand_in.detach().clone)
        doubt = next((doubts[id(layer)] for layer, _ in slot.places if id(layer) in doubts), None)
        if value is None:
            doubt = f"no `reset_parameters` of {type(slot.places[0][0]).__name__} or of a layer around it writes to it"
        elif is_plain(slot.tensor) and (internals.version(slot.tensor) or 0) > max(value.length, 1):
            doubt = doubt or "something besides `reset_parameters` wrote to it while it was on the meta device"
        slot.set_note(doubt or value or "")


def _initialize(layer: nn.Module, around: Any, adapters: Any, wanted: set[int], doubts: dict[int, str]) -> None:
    """Children first, as constructors do.

    `around` is the initializer of the nearest transformers model, and `adapters` has the nearest peft model's configs.
    """
    inside = [id(each) for each in layer.modules()]
    if wanted.isdisjoint(inside):
        return
    own, for_members = internals.initializers(layer)
    around, adapters = for_members or around, vars(layer).get("peft_config", adapters)
    for child in layer.children():
        _initialize(child, around, adapters, wanted, doubts)
    if own is not None:
        own()
    if around is not None:
        around(layer)
    if hasattr(type(layer), "adapter_layer_names"):
        _initialize_adapters(layer, adapters, doubts)
    writes = None if for_members else _write_in_constructor(type(layer))
    if writes:
        name = type(layer).__name__
        doubts.update(dict.fromkeys(inside, f"{name} sets weights as it is built (`{writes}`), which was lost"))


def _initialize_adapters(layer: Any, configs: Any, doubts: dict[int, str]) -> None:
    """peft initialises an adapter and then moves it to its base layer's device, where the values are lost."""
    methods = {name: getattr(config, "init_lora_weights", None) for name, config in configs.items()}
    if methods and all(each in (True, "gaussian") for each in methods.values()) and hasattr(layer, "lora_A"):
        for name, method in methods.items():
            layer.reset_lora_parameters(name, method)
    elif hasattr(layer, "get_base_layer"):
        own = set(map(id, layer.modules())) - set(map(id, layer.get_base_layer().modules()))
        doubts.update(dict.fromkeys(own, "peft set it as it was built, which was lost"))


def _write_in_constructor(kind: type) -> str | None:
    """A call such as `zeros_` in the code that builds a layer, outside `reset_parameters`.

    The meta device keeps no trace of a write through `.data`, so the code is the only evidence.
    """
    waiting = [vars(base).get(name) for base in kind.__mro__ for name in _BUILDERS]
    seen = set()
    while waiting:
        function = inspect.unwrap(waiting.pop() or object)
        if not inspect.isfunction(function) or function in seen:
            continue
        seen.add(function)
        if function.__module__.partition(".")[0] in _KNOWN_PACKAGES:
            continue
        names = set(names_in(function.__code__)) - {"reset_parameters"}
        found = names & _WRITES or names & {"data" if names & {"weight", "bias"} else None}
        found = found or names & {"from_pretrained" if names & {"Embedding", "EmbeddingBag"} else None}
        if found := found or names & {"Parameter" if _replaces_a_weight(function.__code__) else None}:
            return min(found)
        waiting += [getattr(kind, name, None) or function.__globals__.get(name) for name in sorted(names)]
    return None


def _replaces_a_weight(code: CodeType) -> bool:
    """Whether it assigns to the `weight` or `bias` of another object than its first argument."""
    for owner, store in pairwise(each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"):
        # From Python 3.13 on, one instruction may load two variables.
        name = owner.argval[-1] if isinstance(owner.argval, tuple) and owner.argval else owner.argval
        if store.opname == "STORE_ATTR" and store.argval in ("weight", "bias") and name not in code.co_varnames[:1]:
            return True
    return False


@contextmanager
def _stand_ins(module: nn.Module) -> Iterator[dict[int, Tensor]]:
    """Whole meta tensors in place of all the module's, which may be shards or hold values already."""
    everything, stand_ins = slots(module), {}
    for slot in everything:
        empty = torch.empty(slot.tensor.shape, dtype=slot.tensor.dtype, device="meta")
        stand_ins[id(slot.tensor)] = nn.Parameter(empty, False) if isinstance(slot.tensor, nn.Parameter) else empty
        for layer, name in slot.places:
            setattr(layer, name, stand_ins[id(slot.tensor)])
    try:
        yield stand_ins
    finally:
        for slot in everything:
            layer, name = slot.places[0]
            stand_ins[id(slot.tensor)] = getattr(layer, name)  # An initializer may assign a new tensor.
            for layer, name in slot.places:
                setattr(layer, name, slot.tensor)
