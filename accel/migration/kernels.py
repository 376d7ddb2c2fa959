"""Kernels that torch has for CUDA and lacks elsewhere: 16-bit ones, `out_dtype`, and autocast's.

They stand in the dispatcher, so they also serve backward passes, torch's own composites such as local response norm,
and a device that falls back on the CPU.
"""

import warnings
from contextlib import ExitStack
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from accel.accelerators.autocast_lists import GPU_LOW, GPU_WIDEST
from accel.migration.rules import PRODUCTS, WIDENED
from accel.migration.state import Migration

_HALVES = (torch.float16, torch.bfloat16)
_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key


def install(m: Migration, undo: ExitStack) -> None:
    library = torch.library.Library("aten", "IMPL")
    undo.callback(library._destroy)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for call, operators in WIDENED.items():
            for name in operators:
                for each in (name, f"{name.removesuffix('_forward')}_backward"):
                    if torch._C._dispatch_has_kernel(f"aten::{each}") and _has_kernel(f"aten::{each}", "CPU"):
                        kernel = torch.library.get_kernel(f"aten::{each}", "CPU").call_boxed
                        slots = getattr(torch.ops.aten, each).default._schema.arguments
                        written = [at for at, slot in enumerate(slots) if slot.is_write]
                        library.impl(each, partial(_widening, m, call, kernel, written), "CPU", with_keyset=True)
        for name in ("cat", "stack", "index_copy") if m.target.is_cpu else ():
            # CUDA's autocast leaves these alone. The CPU's raises for the 16-bit dtype that it does not cast to.
            library.impl(name, torch.library.fallthrough_kernel, "AutocastCPU")
    for name in PRODUCTS:
        if not _has_kernel(f"aten::{name}.dtype", "CompositeExplicitAutograd"):
            # A device's own kernel comes before these.
            library.impl(f"{name}.dtype", partial(_product, m, name), "CompositeExplicitAutograd")
            library.impl(f"{name}.dtype_out", partial(_product, m, name), "CompositeExplicitAutograd")
    if m.target.is_cpu or m.target.is_hpu:
        _complete_autocast(m, library)
        # Code that was compiled with the device's own lists must not be taken from the cache, nor the reverse.
        config: Any = import_module("torch.compiler.config")
        undo.enter_context(config.patch(cache_key_tag=f"{config.cache_key_tag} migrated"))


@cache
def _cast_on_cuda() -> list[str]:
    return [name for name in torch._C._dispatch_get_all_op_names() if _has_kernel(name, "AutocastCUDA")]


def _complete_autocast(m: Migration, library: torch.library.Library) -> None:
    """The CPU's autocast leaves `sum`, `exp` and the norms in float16, where a program written for CUDA overflows.

    Gaudi's lists are made for bfloat16 and stay. They only gain the operators whose arguments CUDA brings to one dtype.
    """
    key = "AutocastPrivateUse1" if m.accelerator.simulated and m.target.is_hpu else f"Autocast{m.target.type.upper()}"
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))
    for qualified in _cast_on_cuda():
        home, _, overload = qualified.partition("::")
        name = overload.partition(".")[0]
        is_wanted = home == "aten" and (m.target.is_cpu or name in GPU_WIDEST or name in GPU_LOW)
        if is_wanted and not _has_kernel(qualified, key):
            library.impl(overload, partial(_cast_and_run, m.target.type, keys, name, overload), key)


@cache
def _operator(overload: str) -> tuple[Any, list[int]]:
    """The operator, and the positions of its tensors."""
    name, _, variant = overload.partition(".")
    op = getattr(getattr(torch.ops.aten, name), variant or "default")
    return op, [at for at, slot in enumerate(op._schema.arguments) if isinstance(slot.type, torch.TensorType)]


@torch._disable_dynamo
def _cast_and_run(device_type: str, autocast_keys: Any, name: str, overload: str, /, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(autocast_keys), torch._C.DisableTorchFunction():
        is_low = name in GPU_LOW or (
            name in GPU_WIDEST and not any(isinstance(arg, Tensor) and arg.dtype == torch.float32 for arg in args)
        )
        dtype = torch.get_autocast_dtype(device_type) if is_low else torch.float32

        def cast(value: Any) -> Any:  # torch's tree_map takes longer than a small operator does.
            if isinstance(value, (list, tuple)):
                return [cast(item) for item in value]
            is_eligible = isinstance(value, Tensor) and value.dtype in (*_HALVES, torch.float32)
            return value.to(dtype) if is_eligible and value.device.type == device_type else value

        op, tensors = _operator(overload)
        if any(isinstance(args[at], (int, float, complex)) for at in tensors if at < len(args)):
            op = op.overloadpacket  # Only another overload takes a number there. Choosing one is slow.
        return op(*cast(args), **kwargs)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in _HALVES else tensor


@torch._disable_dynamo
def _widening(m: Migration, call: str, kernel: Any, written: list[int], keys: Any, *args: Any, **kwargs: Any) -> Any:
    dtype = args[0].dtype
    if dtype not in _HALVES:
        return kernel(keys, *args, **kwargs)
    if torch._C._current_graph_task_id() == -1:  # A backward pass is no call of the script's.
        m.note(call)
    wide = tree_map_only(Tensor, _widened, args)
    result = kernel(keys, *wide, **tree_map_only(Tensor, _widened, kwargs))
    for at in written:
        args[at].copy_(wide[at])
    return args[0] if 0 in written else tree_map_only(Tensor, lambda tensor: tensor.to(dtype), result)


@torch._disable_dynamo
def _product(m: Migration, name: str, *args: Any, out: Tensor | None = None, **factors: Any) -> Tensor:
    *operands, asked = args
    given, dtype = operands[-1].dtype, m.substitute(asked) or asked
    if operands[-2].dtype != given or not (dtype == given or (dtype == torch.float32 and given in _HALVES)):
        raise RuntimeError("The matrices need one dtype, and out_dtype must be that, or float32 for a 16-bit one.")
    m.note(f"torch.{name}")
    with torch._C._DisableAutocast():
        result = getattr(torch, name)(*map(_widened, operands), **factors).to(dtype)
    return result if out is None else out.resize_(result.shape).copy_(result)
