"""Registers the device with torch, and fills the gaps that torch leaves in a backend written in Python."""

import ctypes
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

import torch
from torch._prims_common import is_contiguous_or_false
from torch.library import Library
from torch.utils import backend_registration

from accel.accelerators.hub_kernels import guard_hub_kernels
from accel.accelerators.replay import Recording
from accel.simulation import streams
from accel.simulation.autocast import register_autocast
from accel.simulation.card import card, fail
from accel.simulation.composites import register_composites, unobserved
from accel.simulation.kernels import register_kernels
from accel.simulation.lazy import expect_mark
from accel.simulation.memory import serve_storages
from accel.simulation.pinning import register_pinning
from accel.simulation.randomness import Generator

_libraries: list[Library] = []  # A Library that is collected takes its kernels with it.
_held_errors: list[BaseException] = []
# ctypes raises whatever is pending. Looking this attribute up at that moment could clear the exception.
_raise_pending = ctypes.pythonapi.PyErr_Occurred


def add_device(module: ModuleType) -> None:
    backend_registration._setup_privateuseone_for_python_backend(card.kind.device_type, module, device_guard=_Guard())
    card.device = torch.device(card.kind.device_type, 0)
    library, fallbacks = Library("aten", "IMPL"), Library("_", "IMPL")
    _libraries.extend([library, fallbacks])
    register_kernels(library, fallbacks)
    register_composites(library)
    register_autocast(library, fallbacks)
    register_pinning(library, fallbacks)
    serve_storages()
    _serve_torch_accelerator(module)
    guard_hub_kernels()
    torch.Generator = Generator  # type: ignore[misc]
    # It makes nested tensors, which the device cannot hold. The ordinary path gives the same result.
    torch.backends.mha.set_fastpath_enabled(False)
    _wrap(torch.autograd, "_engine_run_backward", _backward)
    _wrap(torch._tensor_str, "_tensor_str", _print)
    _wrap(torch._TorchCompileInductorWrapper, "__call__", _compile)


def _serve_torch_accelerator(module: ModuleType) -> None:
    """`torch.accelerator` asks C++, which knows nothing of the driver."""
    amounts = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")
    shared = (*amounts, "memory_stats", "reset_peak_memory_stats")
    renamed = {"set_device_index": "set_device", "current_device_index": "current_device"}
    renamed |= {"get_memory_info": "mem_get_info"}
    for name, in_driver in ({name: name for name in shared} | renamed).items():
        if hasattr(module, in_driver):
            setattr(torch.accelerator, name, getattr(module, in_driver))
    torch.accelerator.synchronize = lambda device=None, /: card.wait("synchronize()")
    for name in ("empty_cache", "empty_host_cache", "reset_accumulated_memory_stats"):  # Nothing is cached or summed.
        for home in (torch.accelerator, torch.accelerator.memory):
            setattr(home, name, lambda device=None, /: None)


def _wrap(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, wraps(original)(lambda *args, **kwargs: replacement(original, *args, **kwargs)))


class _Guard(torch._C._acc.DeviceGuard):
    def type_(self) -> Any:
        # Autograd calls this from a destructor while a hook's exception is pending, and aborts if the call fails.
        try:
            _raise_pending()
        except BaseException as error:
            _held_errors.append(error)
        return torch._C._autograd.DeviceType.PrivateUse1


def _backward(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # On the caller's thread: the stack then leads to the user's line, and autograd needs no queue for the device,
    # which it would lack had any backward pass run before the device came.
    expect_mark("the optimizer step")
    try:
        with torch.autograd.set_multithreading_enabled(False):
            return run(*args, **kwargs)
    except SystemError:  # The engine failed and found no exception, because the guard took it.
        if _held_errors:
            raise _held_errors.pop() from None
        raise
    finally:
        card.unmarked = "backward"


def _print(to_text: Callable[..., str], tensor: torch.Tensor, indent: int) -> str:
    # On the device, formatting would convert to float64 and count as a sync for each number.
    return to_text(tensor.cpu() if tensor.device == card.device else tensor, indent)


def _compile(inductor: Callable[..., Any], wrapper: Any, graph: Any, inputs: list[Any], **kwargs: Any) -> Any:
    values = [node.meta.get("example_value") for node in graph.graph.nodes]
    if not any(isinstance(value, torch.Tensor) and value.device.type == card.device.type for value in values):
        return inductor(wrapper, graph, inputs, **kwargs)
    if card.kind.name == "hpu":
        fail(RuntimeError, 'Inductor has no code generator for Gaudi. Pass backend="hpu_backend"')
    program = trace_only(graph, inputs)
    if card.kind.name == "cuda" and wrapper.config.get("triton.cudagraphs") and _is_replayable(values, graph):
        return Recording(program, streams.Graph, lambda recorded: streams.Capture(recorded, None))
    return program


def _is_replayable(values: list[Any], graph: Any) -> bool:
    """Inductor also records graphs that take numbers or that autograd differentiates. Those only run here."""
    results = [node.meta.get("example_value") for node in graph.graph.output_node().all_input_nodes]
    inputs = values[: len(graph.graph.find_nodes(op="placeholder"))]
    on_card = all(isinstance(value, torch.Tensor) and value.device.type == card.device.type for value in inputs)
    return on_card and not any(getattr(value, "requires_grad", False) for value in results)


def trace_only(graph: Any, inputs: list[Any]) -> Any:
    """Everything that a compiler backend does before it generates code, so graph breaks and trace errors show."""
    options = {"fw_compiler": _AsTraced.compile, "bw_compiler": _AsTraced.compile} if card.kind.name == "hpu" else {}
    return unobserved(torch._dynamo.lookup_backend("aot_eager")(graph, inputs, **options))


class _AsTraced(torch.fx.Interpreter):
    """torch traces many of Gaudi's results as contiguous and takes views of them, where a CPU kernel keeps strides."""

    def __init__(self, graph: Any) -> None:
        super().__init__(graph)
        self.extra_traceback = False
        traced = {node: node.meta.get("val") for node in graph.graph.nodes if node.op == "call_function"}
        tensors = {node: value for node, value in traced.items() if isinstance(value, torch.Tensor)}
        self._contiguous = {node for node, value in tensors.items() if is_contiguous_or_false(value)}

    @classmethod
    def compile(cls, graph: Any, inputs: list[Any]) -> Callable[..., Any]:
        from functorch.compile import make_boxed_func  # Slow to import.

        return make_boxed_func(cls(graph).run)

    def run_node(self, node: torch.fx.Node) -> Any:
        result = super().run_node(node)
        return result.contiguous() if node in self._contiguous else result
