"""Every operator of the device: the hardware's checks, then the CPU's kernel on the same memory."""

import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.library import Library

from accel.simulation.blame import is_called_by
from accel.simulation.card import card, fail
from accel.simulation.memory import CPU, CPU_KERNEL, device_view, follow, host_view
from accel.simulation.pinning import unwatched_allocations
from accel.simulation.randomness import draws_on_device

aten = torch.ops.aten

# These only edit metadata, so their CPU kernels take device tensors as they are, and views stay views.
_METADATA = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to"}
# No CPU kernel of their own, but on any other device their generic one calls the vendor.
_GENERIC = {"convolution", "_convolution", "convolution_backward", "copy_"}
_INDEXING = {"index", "_index_put_impl_"}
# The host needs a value, or the size of a result that depends on values.
_SYNCS = {
    "_local_scalar_dense": "item(), float() or bool()",
    "equal": "equal()",
    "nonzero": "nonzero()",
    "masked_select": "masked_select()",
    "bincount": "bincount()",
    "_unique2": "unique()",
    "unique_dim": "unique()",
    "unique_consecutive": "unique_consecutive()",
}


def aten_operators() -> Iterator[tuple[OpOverload, str, Callable[[str], bool]]]:
    """Each operator, its name without the overload, and a test for a kernel under a dispatch key."""
    for qualified in torch._C._dispatch_get_all_op_names():
        if qualified.startswith("aten::"):
            name, _, overload = qualified.removeprefix("aten::").partition(".")
            has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, qualified)
            yield getattr(getattr(aten, name), overload or "default"), name, has_kernel


def register_kernels(library: Library, fallbacks: Library) -> None:
    for op, name, has_kernel in aten_operators():
        if has_kernel("CPU") and (name in _METADATA or (name == "set_" and op is not aten.set_.default)):
            library.impl(op, partial(op.redispatch, CPU_KERNEL), "PrivateUse1")
        elif name == "_efficientzerotensor" and has_kernel("CPU"):  # The CPU's has no memory to share.
            library.impl(op, aten.zeros.default, "PrivateUse1")
        elif has_kernel("CPU") or name in _GENERIC:
            library.impl(op, partial(run, op), "PrivateUse1")
    fallbacks.fallback(run, "PrivateUse1")  # Operators of other libraries, such as torchvision's.
    library.impl("record_stream", lambda tensor, stream: None, "PrivateUse1")
    for key in () if card.kind.is_plugin else ("PrivateUse1", "AutogradPrivateUse1"):
        # As on the real CUDA, XPU, MPS and HPU, Module.to() then keeps the Parameters, and with them their ties.
        library.impl("_has_compatible_shallow_copy_type", lambda old, new: not (old.is_meta or new.is_meta), key)


def run(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    card.acquire()
    with torch._C.DisableTorchFunction(), unwatched_allocations():
        return _run(op, op.overloadpacket.__name__, args, kwargs)


def _run(op: OpOverload, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    originals: dict[int, tuple[Tensor, Tensor]] = {}  # By the id of the view, which the pair keeps alive.

    def to_host(value: Any, any_device: bool = name == "copy_") -> Any:
        if isinstance(value, torch.device):
            _check_device(value)
            return CPU
        if not isinstance(value, Tensor):
            return value
        if value.is_cpu and value.dim() > 0 and not any_device:
            _refuse_mixture(name)
        host = value if value.is_cpu else host_view(value)
        originals[id(host)] = value, host
        return host

    def to_device(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return originals[id(value)][0] if id(value) in originals else device_view(_check_dtype(value))

    written = [args[at] if at < len(args) else kwargs.get(key) for at, key in _written_slots(op)]
    if name != "copy_" and any(isinstance(tensor, Tensor) and tensor.is_cpu for tensor in written):
        _refuse_mixture(name)  # A kernel may read a CPU scalar, but not write one.
    host_args = [
        tree_map(partial(to_host, any_device=True) if position == 1 and name in _INDEXING else to_host, arg)
        for position, arg in enumerate(args)
    ]
    host_kwargs = tree_map(to_host, kwargs)
    if cause := _sync_cause(op, name, args, kwargs):
        card.wait(cause)
    # The 2 in `x % 2` arrives as a number where the schema has a tensor, which only another overload takes.
    takes_number = any(isinstance(args[at], (int, float, complex)) for at in _tensor_positions(op) if at < len(args))
    kernel = op.overloadpacket if takes_number else op
    if op is aten.histc.default and not args[0].is_floating_point() and card.kind.name != "mps":
        kernel = _count_integers
    if torch.Tag.nondeterministic_seeded in op.tags:
        kernel = partial(draws_on_device, kernel)
    if card.capture is not None:
        for _, host in originals.values():
            card.before_capture.setdefault(host.untyped_storage(), host.untyped_storage().clone())
    result = kernel(*host_args, **host_kwargs)
    if card.capture is not None:
        card.capture.append(partial(_replay, partial(kernel, *host_args, **host_kwargs), result))
    outputs = {id(item) for value in written for item in (value if isinstance(value, (list, tuple)) else [value])}
    for tensor, host in originals.values():
        if id(tensor) in outputs and tensor is not host:
            follow(tensor, _check_dtype(host))
    return tree_map(to_device, result)


def _count_integers(values: Tensor, *args: Any) -> Tensor:
    """The CPU's `histc` takes none."""
    return values.double().histc(*args).to(values.dtype)


def tree_map(function: Callable[[Any], Any], value: Any) -> Any:
    """torch's own is several times slower, and this runs for every argument of every operator."""
    if isinstance(value, (list, tuple)):
        return type(value)([tree_map(function, item) for item in value])
    if isinstance(value, dict):
        return {key: tree_map(function, item) for key, item in value.items()}
    return function(value)


@cache
def _tensor_positions(op: OpOverload) -> list[int]:
    return [at for at, slot in enumerate(op._schema.arguments) if isinstance(slot.type, torch.TensorType)]


@cache
def _written_slots(op: OpOverload) -> list[tuple[int, str]]:
    return [(at, slot.name) for at, slot in enumerate(op._schema.arguments) if slot.is_write]


def _refuse_mixture(name: str) -> None:
    fail(
        RuntimeError,
        f"Expected all tensors to be on the same device, but found at least two devices, {card.device} and cpu, in"
        f" {name}. Move the CPU tensor with .to(device), or make it a buffer of the module",
    )


def _check_device(device: torch.device) -> None:
    if device.index and card.kind.name == "hpu":
        warnings.warn('A Gaudi process has one card, and the bridge ignores the index. Write "hpu".', stacklevel=1)
    elif device.index:
        card.check_index(device.index)
        card.addressed = device.index


def _check_dtype(host: Tensor) -> Tensor:
    # The loss scaler avoids float64 on a device named "mps", which this one cannot be.
    if host.dtype in card.kind.lacks and not is_called_by("torch.amp.grad_scaler"):
        dtype = str(host.dtype).removeprefix("torch.")
        fail(card.kind.dtype_error, f"{card.kind.name.upper()} does not support {dtype}. Convert the tensor on the CPU")
    if host.dtype == torch.float64 and card.kind.narrows_float64:
        card.caution("float64 is held as float32")
        host.copy_(host.float())
    return host


def _sync_cause(op: OpOverload, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    if name == "copy_":
        if not args[0].numel() or any(args[2:]):
            return None
        is_upload = card.kind.waits_for_uploads and isinstance(args[1], Tensor) and args[1].is_cpu
        return "a copy to the CPU" if args[0].is_cpu else "a blocking copy to the device" if is_upload else None
    if name in _INDEXING:
        masks = [index for index in args[1] if index is not None and index.dtype == torch.bool and not index.is_cpu]
        fills = name != "index" and len(args[1]) == 1 and args[2].numel() == 1  # This becomes masked_fill_.
        return "indexing with a mask" if masks and not fills else None
    if op is aten.repeat_interleave.Tensor and kwargs.get("output_size") is None:
        return "repeat_interleave() without output_size"
    return _SYNCS.get(name)


def _replay(kernel: Callable[[], Any], captured: Any) -> None:
    fresh = kernel()
    pairs = zip(captured, fresh, strict=True) if isinstance(captured, (list, tuple)) else [(captured, fresh)]
    for old, new in pairs:
        if isinstance(old, Tensor) and old is not new:
            old.copy_(new)
