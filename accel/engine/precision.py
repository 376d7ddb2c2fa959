"""Precision names, and what a precision does to the module, the batch and the forward pass."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from accel import internals
from accel.accelerators import Accelerator
from accel.data.batches import map_tensors
from accel.errors import MisconfigurationException, did_you_mean
from accel.notices import Change

DTYPES = {"64": torch.float64, "32": torch.float32, "16": torch.float16, "bf16": torch.bfloat16}
PRECISIONS = ("32-true", "64-true", "16-mixed", "bf16-mixed", "16-true", "bf16-true")
_SHORT_FORMS = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}


def parse_precision(precision: str | int | None) -> str:
    """One of `PRECISIONS`, or "auto"."""
    name = "32" if precision is None else str(precision).strip().lower()
    name = _SHORT_FORMS.get(name, name)
    if name not in (*PRECISIONS, "auto"):
        raise MisconfigurationException(
            f"precision={precision!r} is not one of {', '.join(PRECISIONS)}, 16, 32, 64, bf16 or auto."
            + did_you_mean(name, PRECISIONS)
        )
    return name


def dtype_of(precision: str) -> torch.dtype:
    return DTYPES[precision.partition("-")[0]]


def with_dtype(precision: str, dtype: torch.dtype) -> str:
    """The same kind of precision, mixed or true, in another dtype."""
    width = next(name for name, candidate in DTYPES.items() if candidate == dtype)
    name = f"{width}-{precision.partition('-')[2]}"
    return name if name in PRECISIONS else f"{width}-true"


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


def init_context(precision: str) -> AbstractContextManager[Any]:
    """Makes new floating-point tensors in the dtype that the weights have."""
    return (
        nullcontext() if precision.endswith("-mixed") or precision == "32-true" else _default_dtype(dtype_of(precision))
    )


def _cast_floats(data: Any, dtype: torch.dtype) -> Any:
    return map_tensors(data, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)


@contextmanager
def _keeping_metric_states(module: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Takes torchmetrics' sums back to float32 after a conversion to 16 bits, in which a count stops at 256 or 2048."""
    library = sys.modules.get("torchmetrics")
    metrics = [layer for layer in module.modules() if library and isinstance(layer, library.Metric)]
    states: list[Any] = [metric.metric_state for metric in metrics]
    yield
    for metric, state in zip(metrics, states, strict=True):
        for key, value in state.items():
            setattr(metric, key, value)
        metric.to(torch.float32)  # This also reaches the values that `reset` starts from.
        for network in metric.children():  # It gets the model's outputs. A metric inside it comes later in the list.
            network.to(dtype)


def _cached_casts_pass_gradients() -> bool:
    """Autocast keeps the first cast of each weight. On torch 2.9, one made under `no_grad` then passes no gradient."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", torch.bfloat16, cache_enabled=True):
        weight = torch.ones(1, 1, dtype=torch.float32, device="cpu", requires_grad=True)
        with torch.no_grad():
            torch.mm(weight, weight)
        return torch.mm(weight, weight).requires_grad


class Precision:
    """Carries out a Plan's precision on one device."""

    def __init__(
        self, name: str, accelerator: Accelerator, device: torch.device, announce: Callable[[Change], None]
    ) -> None:
        self._accelerator, self._device, self._announce = accelerator, device, announce
        self._name, self._dtype = name, dtype_of(name)
        self._mixed = name.endswith("-mixed")
        self._may_cache = self._mixed and _cached_casts_pass_gradients()
        self._casts = not self._mixed and self._dtype != torch.float32
        self._double_substitute = accelerator.dtype_substitute(torch.float64, device)
        self.converts_input = self._casts or self._double_substitute is not None
        self.changes_forward = self._mixed or self._casts

    def convert_module(self, module: nn.Module) -> None:
        narrows = self._casts and self._dtype != torch.float64
        with _keeping_metric_states(module, self._dtype) if narrows else nullcontext():
            if self._casts and not any(tensor.is_complex() for tensor in chain(module.parameters(), module.buffers())):
                module.to(self._dtype)  # A module may override `to`, but `to` makes complex tensors real.
            elif self.converts_input:
                internals.convert_tensors(module, self._convert)

    def convert_input(self, batch: Any) -> Any:
        """A batch in the dtype of the weights. Mixed precisions leave it alone, since it holds targets too."""
        return map_tensors(batch, self._convert)

    def convert_forward_input(self, args: Any) -> Any:
        """A module's arguments in the dtype that it computes in, also for mixed precisions."""
        if self._mixed:
            args = _cast_floats(args, self._dtype)
        return self.convert_input(args) if self.converts_input else args

    def convert_output(self, output: Any) -> Any:
        """A module's results in torch's default dtype. Call it after leaving `forward_context`, which may set that."""
        return _cast_floats(output, torch.get_default_dtype()) if self.changes_forward else output

    def _convert(self, tensor: Tensor) -> Tensor:
        if self._casts and tensor.is_floating_point():
            return tensor.to(self._dtype)
        # Complex tensors widen with the real ones. They never narrow to 16 bits, for which torch has few kernels.
        if self._dtype == torch.float64 and tensor.is_complex():
            return tensor.to(torch.complex128)
        if self._double_substitute and tensor.dtype in (torch.float64, torch.complex128):
            dtype, reason = self._double_substitute
            dtype = torch.complex64 if tensor.is_complex() else dtype
            old, new = (str(each).removeprefix("torch.") for each in (tensor.dtype, dtype))
            self._announce(Change("tensors", old, new, reason))
            return tensor.to(dtype)
        return tensor

    def forward_context(self) -> AbstractContextManager[Any]:
        """A new context for each forward call. They may be nested."""
        if not self._mixed:
            return self.init_context()
        return self._accelerator.autocast(self._device, self._dtype) if self._may_cache else self._uncached_autocast()

    @contextmanager
    def _uncached_autocast(self) -> Iterator[None]:
        was_enabled = torch.is_autocast_cache_enabled()
        with self._accelerator.autocast(self._device, self._dtype):
            torch.set_autocast_cache_enabled(False)
            try:
                yield
            finally:
                torch.set_autocast_cache_enabled(was_enabled)

    def init_context(self) -> AbstractContextManager[Any]:
        return init_context(self._name)

    @contextmanager
    def outside_forward(self) -> Iterator[None]:
        """For a backward pass or an optimizer step that the user's step calls."""
        with torch.autocast(self._device.type, enabled=False) if self._mixed else nullcontext():
            yield
        torch.clear_autocast_cache()  # An autocast block of the user's may hold casts of the weights before the step.
