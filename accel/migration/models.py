"""Modules, optimizers, loaders, `torch.load` and `torch.compile`."""

import functools
import sys
from contextlib import ExitStack
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.nn.attention import SDPBackend

from accel.migration.patches import assign, provides, stand_in_class, wraps
from accel.migration.state import Migration, arrow
from accel.migration.tensors import noted_placement, placement, split_to_arguments

_ATTENTION = F.scaled_dot_product_attention
_moving: set[int] = set()


def _move(m: Migration, module: nn.Module, device: torch.device) -> nn.Module:
    _moving.add(id(module))  # A plug-in's accelerator calls Module.to in its turn.
    try:
        m.accelerator.move_module(module, device)
    finally:
        _moving.discard(id(module))
    return module


@wraps("torch.nn.Module.cuda")
def _cuda(m: Migration, call: str, original: Any, self: nn.Module, device: Any = None) -> nn.Module:
    device, _, changes = placement(m, "cuda" if device is None else device, None)
    m.note(call, changes)
    return _move(m, self, torch.device(device))


@wraps("torch.nn.Module.to")
def _to(m: Migration, call: str, original: Any, self: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
    if id(self) in _moving:
        return original(self, *args, **kwargs)
    device, dtype, flags = split_to_arguments(args, kwargs)
    device, dtype = noted_placement(m, call, device, dtype)
    if not m.is_target(device):
        return original(self, device, dtype, *flags, **kwargs)
    original(self, None, m.substitute(dtype) or dtype, *flags, **kwargs)
    return _move(m, self, torch.device(device))


@wraps("torch.nn.Module.half")
def _half(m: Migration, call: str, original: Any, self: nn.Module) -> nn.Module:
    if not (used := m.substitute(torch.float16)):
        return original(self)
    m.note(call, arrow(torch.float16, used))
    return self._apply(lambda tensor: tensor.to(used) if tensor.is_floating_point() else tensor)


@wraps("torch.compile", "torch.nn.Module.compile")
def _compile(m: Migration, call: str, original: Any, *args: Any, **kwargs: Any) -> Any:
    asked, used = kwargs.get("backend") or "inductor", m.accelerator.compile_backend
    if asked in ("inductor", "cudagraphs") and asked != used:
        # `mode` and `options` configure Inductor, and other backends refuse them.
        dropped = [f", {name} dropped" for name in ("mode", "options") if kwargs.pop(name, None)]
        m.note(call, arrow(asked, used) + "".join(dropped))
        kwargs["backend"] = used
    return original(*args, **kwargs)


@provides("torch.inference_mode")
def _inference_mode(call: str, m: Migration) -> type:
    def build(mode: Any = True) -> Any:
        m.note(call)
        if callable(mode):  # A decorator without brackets.
            return torch.no_grad()(mode)
        return torch.no_grad() if mode else torch.inference_mode(False)

    if m.accelerator.supports_inference_mode:
        return torch.inference_mode
    return stand_in_class(call, build, lambda value: isinstance(value, torch.no_grad))


@wraps(*(f"torch.optim.{name}" for name in ("Adam", "AdamW", "SGD", "Adagrad")))
def _optimizer(m: Migration, call: str, original: Any, *args: Any, **kwargs: Any) -> None:
    # torch's fused SGD is silently wrong on the CPU for 16-bit weights, and after a skipped first step.
    if kwargs.get("fused"):
        if not ("Adam" in call and m.target.fuses_adam):
            del kwargs["fused"]
        m.note(call)
    original(*args, **kwargs)


def allow_capturable(m: Migration, undo: ExitStack) -> None:
    """Dropping the option would not do: a replayed graph would repeat the bias correction of the captured step."""
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.optim.") and "_get_capturable_supported_devices" in vars(module):
            assign(undo, module, "_get_capturable_supported_devices", lambda **_: [m.target.type, "cpu"])


def explain_unshared_memory(m: Migration, undo: ExitStack) -> None:
    """torch shares the memory of CUDA and the CPU alone, and says of any other that it is not on the CPU."""

    def explained(share: Any) -> Any:
        @functools.wraps(share)
        def run(storage: Any, *args: Any, **kwargs: Any) -> Any:
            if m.is_target(storage.device):
                raise NotImplementedError(
                    f"A tensor on {m.target.name} cannot be passed to another process, as one on CUDA can. Pass a CPU"
                    " copy. If the processes must share it, as in Hogwild training, migrate to the CPU."
                )
            return share(storage, *args, **kwargs)

        return run

    for name in () if m.target.is_cpu else ("_share_fd_cpu_", "_share_filename_cpu_"):
        assign(undo, torch.UntypedStorage, name, explained(getattr(torch.UntypedStorage, name)))


@wraps("torch.utils.data.DataLoader")
def _loader(m: Migration, call: str, original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    if self.pin_memory:
        # torch pins for the current accelerator, and warns of any pin_memory_device.
        self.pin_memory, self.pin_memory_device = m.target.pins_memory, ""
        m.note(call, "" if self.pin_memory else "pin_memory is turned off.")


class _Locations(dict):
    """A `map_location` that also knows the CUDA devices which the script did not list."""

    def __init__(self, m: Migration, given: dict[str, Any]) -> None:
        # What this run saved from "cuda:0" is tagged with the target's name, and some devices leave out the 0.
        renamed = {
            str(m.translate(key)).replace(m.target.type, name): value
            for key, value in given.items()
            if m.translate(key) and not m.target.is_cpu
            for name in (m.target.type, m.target.name)
        }
        super().__init__({str(key).removesuffix(":0"): value for key, value in (renamed | given).items()})
        self.migration, self.changes = m, set[str]()

    def get(self, location: str, default: Any = None) -> Any:
        asked = super().get(location.removesuffix(":0"), location)
        used = self.migration.translate(asked)
        if used is None:
            return str(asked)
        if self.migration.target.type == "xla":  # It has no storages. load_state_dict takes CPU tensors as well.
            used = torch.device("cpu")
        self.changes.add(arrow(asked, used))
        return str(used)


@wraps("torch.load")
def _load(m: Migration, call: str, original: Any, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    if map_location is None or isinstance(map_location, dict):
        locations = _Locations(m, map_location or {})
        loaded = original(f, locations, *args, **kwargs)
        for change in locations.changes:
            m.note(call, change)
        return loaded
    if callable(map_location):
        return original(f, lambda storage, tag: _restore(m, map_location, storage, tag), *args, **kwargs)
    device, _ = noted_placement(m, call, map_location, None)
    if m.is_target(device) and m.target.type == "xla":
        loaded = original(f, "cpu", *args, **kwargs)
        return apply_to_collection(loaded, (Tensor, nn.Module), lambda value: value.to(device))
    return original(f, device, *args, **kwargs)


def _restore(m: Migration, choose: Any, storage: Any, tag: str) -> Any:
    chosen = choose(storage, tag)
    return (
        torch.serialization.default_restore_location(storage, _Locations(m, {}).get(tag)) if chosen is None else chosen
    )


@wraps("torch.UntypedStorage.cuda")
def _storage_cuda(
    m: Migration, call: str, original: Any, self: Any, device: Any = None, non_blocking: bool = False
) -> Any:
    m.note(call)
    return torch.serialization.default_restore_location(
        self, _Locations(m, {}).get(f"cuda:{m.device(device).index or 0}")
    )


def keep_sparse_layers_on_cpu(m: Migration, undo: ExitStack) -> None:
    def patch(kind: Any) -> None:
        call, build, run = f"torch.nn.{kind.__name__}", kind.__init__, kind.forward

        @functools.wraps(build)
        def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
            build(self, *args, **kwargs)
            if self.sparse and m.is_target(self.weight.device):
                self._migration_device = self.weight.device
                nn.Module._apply(self, Tensor.cpu)

        def _apply(self: Any, convert: Any, *args: Any, **kwargs: Any) -> nn.Module:
            if self.sparse:
                # An empty tensor shows where `convert` leads, without copying the table.
                was_on = getattr(self, "_migration_device", self.weight.device)
                probe = convert(torch.empty(0, dtype=self.weight.dtype, device=was_on))
                self._migration_device = probe.device
                if m.is_target(probe.device):
                    return nn.Module._apply(self, lambda tensor: tensor.to(probe.dtype), *args, **kwargs)
            return nn.Module._apply(self, convert, *args, **kwargs)

        @functools.wraps(run)
        def forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
            if not self.sparse or not m.is_target(getattr(self, "_migration_device", None)):
                return run(self, *args, **kwargs)
            m.note(call)
            args, kwargs = apply_to_collection((args, kwargs), Tensor, Tensor.cpu)
            return run(self, *args, **kwargs).to(self._migration_device)

        for method in (__init__, _apply, forward):
            assign(undo, kind, method.__name__, method)

    if not m.target.has_sparse:
        patch(nn.Embedding)
        patch(nn.EmbeddingBag)


@wraps("torch.nn.attention.sdpa_kernel")
def _sdpa_kernel(m: Migration, call: str, original: Any, backends: Any, *args: Any, **kwargs: Any) -> Any:
    backends = backends if isinstance(backends, list) else [backends]
    if SDPBackend.MATH not in backends:
        m.note(call)
        backends = [*backends, SDPBackend.MATH]
    return original(backends, *args, **kwargs)


@wraps("torch.backends.cuda.sdp_kernel")
def _sdp_kernel(
    m: Migration, call: str, original: Any, enable_flash: bool = True, enable_math: bool = True, *args: Any, **kw: Any
) -> Any:
    if not enable_math:
        m.note(call)
    return original(enable_flash, True, *args, **kw)


@wraps("torch.backends.cuda.enable_math_sdp")
def _enable_math_sdp(m: Migration, call: str, original: Any, enabled: bool) -> None:
    if not enabled:
        m.note(call)
    original(True)


def fuse_attention(m: Migration, undo: ExitStack) -> None:
    if m.target.is_hpu:  # For every caller, so that nn.MultiheadAttention is covered.
        torch.jit._builtins._register_builtin(_attention, "aten::scaled_dot_product_attention")
        assign(undo, F, "scaled_dot_product_attention", _attention)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    m, flags = Migration.active, torch.backends.cuda
    if (
        m is None
        or torch.compiler.is_compiling()
        or query.device.type != "hpu"
        or enable_gqa
        or not (flags.math_sdp_enabled() and flags.mem_efficient_sdp_enabled() and flags.flash_sdp_enabled())
    ):
        return _ATTENTION(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    m.note("torch.nn.functional.scaled_dot_product_attention", "FusedSDPA")
    if torch.is_autocast_enabled("hpu"):  # Autocast does not reach into an autograd function.
        dtype = torch.get_autocast_dtype("hpu")
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
        if attn_mask is not None and attn_mask.is_floating_point():
            attn_mask = attn_mask.to(dtype)
    fused = import_module("habana_frameworks.torch.hpex.kernels").FusedSDPA
    return fused.apply(query, key, value, attn_mask, dropout_p, is_causal, scale, "None", False)
