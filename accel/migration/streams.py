"""Streams, events and graphs: the driver's own, or versions that need nothing of the device."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from accel.migration.patches import assign, provides, replaces, stand_in_class
from accel.migration.state import Migration, current


class HostEvent:
    def __init__(self, enable_timing: bool = False) -> None:
        self._timed = enable_timing
        self._time: float | None = None

    def record(self, stream: Any = None) -> None:
        if self._timed:
            self.synchronize()
            self._time = time.perf_counter()

    def elapsed_time(self, end_event: "HostEvent") -> float:
        if self._time is None or end_event._time is None:
            raise RuntimeError("Both events must be made with enable_timing=True and recorded.")
        return (end_event._time - self._time) * 1000

    def synchronize(self) -> None:
        _wait()

    def query(self) -> bool:
        _wait()
        return True

    def wait(self, stream: Any = None) -> None:
        """Work runs in the order given, so there is nothing to wait for."""


class HostStream:
    def __init__(self, device: Any = None, priority: int = 0) -> None:
        self.device, self.priority = current().as_cuda(current().device(device)), priority

    def record_event(self, event: HostEvent | None = None) -> HostEvent:
        event = event or HostEvent()
        event.record(self)
        return event

    def __enter__(self) -> "HostStream":
        self._previous = _current_stream(current())
        _set_stream(current(), self)
        return self

    def __exit__(self, *error: Any) -> None:
        _set_stream(current(), self._previous)

    synchronize, query = HostEvent.synchronize, HostEvent.query
    wait_event = wait_stream = HostEvent.wait


def _wait() -> None:
    m = current()
    m.accelerator.synchronize(m.device())


def _native(m: Migration) -> Any:
    return m.target.driver if m.target.has("Stream") else None


def _class(call: str, base: type, build: Callable[..., Any]) -> type:
    def noted(*args: Any, **kwargs: Any) -> Any:
        current().note(call)
        return build(*args, **kwargs)

    return stand_in_class(call, noted, lambda value: isinstance(value, base), base)


@provides("torch.cuda.Stream", "torch.cuda.ExternalStream")
def _stream_class(call: str, m: Migration) -> type:
    kind = m.target.driver.Stream if _native(m) else HostStream

    def build(device: Any = None, priority: int = 0) -> Any:
        return kind(m.device(device), priority)

    def external(stream_ptr: int, device: Any = None) -> Any:
        # Work on another stream than the handle's would race with that one's.
        known = _streams_by_handle(m)
        return known[stream_ptr] if 0 <= stream_ptr < len(known) else build(device)

    return _class(call, kind, build if call == "torch.cuda.Stream" else external)


def _streams_by_handle(m: Migration) -> list[Any]:
    return m.memory.setdefault("streams by handle", [_default_stream(m)])  # On CUDA too, the default stream's is 0.


def give_handles(m: Migration, undo: ExitStack) -> None:
    """`cuda_stream` tells streams apart and leads back to one through `ExternalStream`. It is no pointer."""

    def cuda_stream(stream: Any) -> int:
        known = _streams_by_handle(m)
        if stream not in known:
            known.append(stream)
        return known.index(stream)

    assign(undo, m.target.driver.Stream if _native(m) else HostStream, "cuda_stream", property(cuda_stream))


@provides("torch.cuda.Event")
def _event_class(call: str, m: Migration) -> type:
    kind = m.target.driver.Event if _native(m) else HostEvent
    return _class(call, kind, lambda enable_timing=False, *options, **others: kind(enable_timing=enable_timing))


@replaces("torch.cuda.default_stream")
def _default_stream(m: Migration, device: Any = None) -> Any:
    if driver := _native(m):  # torch.xpu has no default_stream, so there it is the first one seen.
        if hasattr(driver, "default_stream"):
            return driver.default_stream(m.device(device))
        return m.memory.setdefault(f"default stream {m.device(device)}", driver.current_stream(m.device(device)))
    return m.memory.setdefault("default stream", HostStream())


@replaces("torch.cuda.current_stream")
def _current_stream(m: Migration, device: Any = None) -> Any:
    if driver := _native(m):
        return driver.current_stream(m.device(device))
    return m.memory.get("stream") or _default_stream(m)


@replaces("torch.cuda.set_stream")
def _set_stream(m: Migration, stream: Any) -> None:
    if stream is None:
        return
    _default_stream(m)
    if driver := _native(m):
        driver.set_stream(stream)
    else:
        m.memory["stream"] = stream


@replaces("torch.cuda.stream", "torch.cuda.StreamContext")
def _stream_context(m: Migration, stream: Any) -> Any:
    if stream is None:
        return nullcontext()
    _default_stream(m)
    return m.target.driver.stream(stream) if _native(m) else stream


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, tuple, dict[str, Any], list[Any]]] = []
        self.overwritten: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.aten._local_scalar_dense.default and not (args[0].is_cpu and args[0].dim() == 0):
            raise RuntimeError("A value cannot be read from the device while a graph is being captured.")
        if op.is_view or torch.Tag.inplace_view in op.tags:  # A view goes on showing its base.
            return op(*args, **kwargs)
        given = dict(zip((slot.name for slot in op._schema.arguments), args, strict=False)) | kwargs
        for slot in op._schema.arguments:
            # Batch norm's schema does not admit that it writes its running statistics.
            if (slot.alias_info and slot.alias_info.is_write) or slot.name.startswith("running_"):
                for tensor in tree_leaves(given.get(slot.name)):
                    if isinstance(tensor, Tensor) and id(tensor) not in self.overwritten:
                        self.overwritten[id(tensor)] = tensor, tensor.detach().clone()
        result = op(*args, **kwargs)
        # An alias, not the tensor: autograd copies a gradient that anyone else holds, and replay would miss the copy.
        outputs = [leaf.detach() if isinstance(leaf, Tensor) else leaf for leaf in tree_leaves(result)]
        self.calls.append((op, args, kwargs, outputs))
        return result


class ReplayedGraph:
    """Has the meaning of a CUDA graph: capture changes nothing, and replay writes to the tensors of the capture."""

    def __init__(self, keep_graph: bool = False) -> None:
        self._recorder: _Recorder | None = None

    def capture_begin(self, *options: Any, **others: Any) -> None:
        self._recorder = _Recorder()
        self._recorder.__enter__()
        current().memory["capturing"] = True

    def capture_end(self) -> None:
        recorder = self._captured()
        recorder.__exit__(None, None, None)
        current().memory["capturing"] = False
        for tensor, before in reversed(recorder.overwritten.values()):
            tensor.data.copy_(before)
        recorder.overwritten.clear()

    @torch.no_grad()
    def replay(self) -> None:
        with torch._C._DisableAutocast(), torch._C.DisableTorchFunction():  # The capture holds their results already.
            for op, args, kwargs, outputs in self._captured().calls:
                for old, new in zip(outputs, tree_leaves(op(*args, **kwargs)), strict=True):
                    if isinstance(old, Tensor):
                        old.copy_(new)

    def reset(self) -> None:
        self._recorder = None

    def pool(self) -> None:
        return None

    def _captured(self) -> _Recorder:
        if self._recorder is None:
            raise RuntimeError("This graph has captured nothing.")
        return self._recorder


def _native_graph(m: Migration) -> type | None:
    return getattr(m.target.driver, "HPUGraph", None) or getattr(m.target.driver, "XPUGraph", None)


@provides("torch.cuda.CUDAGraph")
def _graph_class(call: str, m: Migration) -> type:
    kind = _native_graph(m) or ReplayedGraph
    return _class(call, kind, lambda keep_graph=False: kind())


@replaces("torch.cuda.graph")
@contextmanager
def _graph(m: Migration, cuda_graph: Any, pool: Any = None, stream: Any = None, **options: Any) -> Iterator[None]:
    if _native_graph(m):
        # A capture on CUDA runs nothing, and one on Gaudi does unless it is told not to.
        with m.target.driver.graph(cuda_graph, stream=stream, **({"dry_run": True} if m.target.is_hpu else {})):
            yield
        return
    cuda_graph.capture_begin()
    try:
        yield
    finally:
        cuda_graph.capture_end()


@replaces("torch.cuda.is_current_stream_capturing")
def _is_current_stream_capturing(m: Migration) -> bool:
    return bool(m.target.driver.is_current_stream_capturing() if _native_graph(m) else m.memory.get("capturing"))


@replaces("torch.cuda.make_graphed_callables")
def _make_graphed_callables(
    m: Migration,
    callables: Any,
    sample_args: Any,
    num_warmup_iters: int = 3,
    allow_unused_input: bool = False,
    **_: Any,
) -> Any:
    if not _native_graph(m):
        return callables
    return m.target.driver.make_graphed_callables(
        callables, sample_args, num_warmup_iters, allow_unused_input=allow_unused_input
    )
