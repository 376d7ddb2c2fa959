"""The device's random numbers, which come from generators apart from the CPU's."""

import hashlib
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from accel.simulation.blame import is_called_by
from accel.simulation.card import card, fail

_PHILOX_BYTES = 16  # A seed and an offset.
_CPUGenerator = torch.Generator
# By the address of the C++ generator: a kernel is handed a new Python object for it.
_device_generators: WeakValueDictionary[int, torch.Generator] = WeakValueDictionary()


def draws_on_device(kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    given = next((value for value in (*args, *kwargs.values()) if isinstance(value, _CPUGenerator)), None)
    if given is not None:
        if given._cdata not in _device_generators and given._cdata != card.generator._cdata:  # type: ignore[attr-defined]
            fail(RuntimeError, f"Expected a '{card.device.type}' device type for generator but found 'cpu'")
        return kernel(*args, **kwargs)
    # Dropout takes no generator, so the CPU's is lent the device's state.
    host_state = torch.default_generator.get_state()
    torch.default_generator.set_state(card.generator.get_state())
    try:
        return kernel(*args, **kwargs)
    finally:
        card.generator.set_state(torch.default_generator.get_state())
        torch.default_generator.set_state(host_state)


def get_state() -> Tensor:
    """DTensor moves each shard's offset in a Philox state, so it is given one, which stands for the generator's."""
    state = card.generator.get_state()
    if is_called_by("torch.distributed.tensor._random"):
        return torch.tensor([_digest(state), 0], device="cpu").view(torch.uint8)
    return state


def set_state(state: Tensor) -> None:
    if state.numel() == _PHILOX_BYTES:
        card.generator.manual_seed(_digest(state))
    else:
        card.generator.set_state(state)


def _digest(state: Tensor) -> int:
    return int.from_bytes(hashlib.blake2b(bytes(state.tolist()), digest_size=7).digest(), "little")


class _DeviceGenerator(torch.Generator):
    def __init__(self, *device: Any) -> None:
        _device_generators[self._cdata] = self  # type: ignore[attr-defined]

    def __reduce__(self) -> tuple[Any, ...]:
        return (_DeviceGenerator, *super().__reduce__()[1:])

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return card.device


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, _CPUGenerator) if cls is Generator else super().__instancecheck__(instance)


class Generator(torch.Generator, metaclass=_AnyGenerator):
    """Stands in for `torch.Generator`, which has no way to make one for a device written in Python."""

    def __new__(cls, device: Any = "cpu") -> Any:
        if torch.device(device).type != card.device.type:
            return _CPUGenerator(device) if cls is Generator else super().__new__(cls, device)  # type: ignore[call-arg]
        return _DeviceGenerator()
