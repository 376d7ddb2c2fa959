"""Pinned host memory: ordinary memory with a mark, since a device written in Python cannot allocate the real thing."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.library import Library

from accel.simulation.card import card, fail

# `pin_memory=True` goes straight to the allocator, also from DDP's C++. A key that torch keeps spare gets there first.
_SPARE_KEY = "TESTING_ONLY_GenericMode"
_SPARE = torch._C._parse_dispatch_key(_SPARE_KEY)
_SPARE_SET = torch._C.DispatchKeySet(_SPARE)  # type: ignore[arg-type]
unwatched_allocations = partial(torch._C._ExcludeDispatchKeyGuard, _SPARE_SET)


def register_pinning(library: Library, fallbacks: Library) -> None:
    library.impl("_pin_memory", lambda tensor, device=None: _mark(tensor.clone()), "CPU")
    library.impl("is_pinned", lambda tensor, device=None: hasattr(tensor.untyped_storage(), "_pinned"), "CPU")
    fallbacks.fallback(torch.library.fallthrough_kernel, _SPARE_KEY)
    for op in (torch.ops.aten.empty.memory_format, torch.ops.aten.empty_strided.default):
        library.impl(op, partial(_allocate, op), _SPARE_KEY)
    torch._C._dispatch_tls_set_dispatch_key_included(_SPARE, True)  # type: ignore[arg-type]


def _allocate(op: OpOverload, /, *args: Any, pin_memory: bool | None = None, **options: Any) -> Tensor:
    with unwatched_allocations(), torch._C.DisableTorchFunction():
        tensor = op(*args, **options)
        return _mark(tensor) if pin_memory else tensor


def _mark(tensor: Tensor) -> Tensor:
    if not tensor.is_cpu:
        fail(RuntimeError, "Only dense CPU tensors can be pinned")
    card.acquire()
    tensor.untyped_storage()._pinned = True  # type: ignore[attr-defined]
    return tensor
