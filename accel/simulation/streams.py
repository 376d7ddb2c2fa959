"""Streams, events and graphs. Work is done when it is issued, so what is left of them is their rules."""

import itertools
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from accel.simulation.card import card, fail

_stream_ids = itertools.count(1)
_thread = threading.local()


class Event:
    def __init__(self, enable_timing: bool = False) -> None:
        self._is_timed = enable_timing
        self._recorded_at: float | None = None

    def record(self, stream: Any = None) -> None:
        self._recorded_at = time.perf_counter()

    def wait(self, stream: Any = None) -> None:
        pass

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        card.wait("Event.synchronize()")

    def elapsed_time(self, end_event: "Event") -> float:
        """Milliseconds of the simulation, which say nothing about the hardware."""
        if not (self._is_timed and end_event._is_timed):
            fail(RuntimeError, "Both events must be created with argument 'enable_timing=True'")
        if self._recorded_at is None or end_event._recorded_at is None:
            fail(RuntimeError, "Both events must be recorded before calculating elapsed time")
        return (end_event._recorded_at - self._recorded_at) * 1000


class Stream(torch.Stream):
    def __new__(cls, device: Any = None, priority: int = 0, **kwargs: Any) -> "Stream":
        card.acquire()
        fields = {"stream_id": next(_stream_ids), "device_index": 0, **kwargs}
        fields["device_type"] = torch._C._autograd.DeviceType.PrivateUse1.value
        return super().__new__(cls, **fields)

    def wait_event(self, event: Any) -> None:
        pass

    def wait_stream(self, stream: Any) -> None:
        pass

    def record_event(self, event: Any = None) -> Any:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        card.wait("Stream.synchronize()")


def default_stream(device: Any = None) -> Stream:
    return Stream(stream_id=0)


def current_stream(device: Any = None) -> Stream:
    return getattr(_thread, "stream", None) or default_stream()


def set_stream(stream: Stream | None) -> None:
    if stream is not None:
        _thread.stream = stream


class StreamContext:
    def __init__(self, stream: Stream | None) -> None:
        self.stream = stream

    def __enter__(self) -> None:
        self._previous = current_stream()
        set_stream(self.stream)

    def __exit__(self, *error: Any) -> None:
        set_stream(self._previous)


def stream(stream: Stream | None) -> StreamContext:
    return StreamContext(stream)


def is_current_stream_capturing() -> bool:
    return card.capture is not None


class Graph:
    """Replays the captured kernels on the captured memory, and none of the Python around them."""

    _runs_while_capturing = False

    def __init__(self) -> None:
        self._kernels: list[Callable[[], None]] | None = None

    def capture_begin(self) -> None:
        if card.capture is not None:
            fail(RuntimeError, "Another graph is being captured")
        card.capture = []

    def capture_end(self) -> None:
        self._kernels, card.capture = card.capture, None
        if not self._runs_while_capturing:
            for storage, before in card.before_capture.items():
                if storage.nbytes() == before.nbytes():
                    storage.copy_(before)
        card.before_capture.clear()

    def replay(self) -> None:
        if self._kernels is None:
            fail(RuntimeError, "Called replay without a preceding successful capture")
        with torch._C.DisableTorchFunction(), torch.inference_mode():
            for kernel in self._kernels:
                kernel()

    def reset(self) -> None:
        self._kernels = None


class Capture:
    def __init__(self, graph: Graph, stream: Stream | None, **options: Any) -> None:
        self._graph, self._stream, self._options = graph, StreamContext(stream or Stream()), options

    def __enter__(self) -> None:
        self._stream.__enter__()
        self._graph.capture_begin(**self._options)

    def __exit__(self, *error: Any) -> None:
        self._stream.__exit__()
        self._graph.capture_end()
