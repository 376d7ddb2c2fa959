"""The abstract Accelerator: six methods to write, and a working default for every other hardware fact."""

import inspect
import os
import shutil
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sized
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.optim import Optimizer

from accel.accelerators.ties import keeping_ties


class Accelerator(ABC):
    """One kind of hardware. The rest of accel asks it and never looks at a device's name."""

    priority = 50
    """`accelerator="auto"` takes the available accelerator with the highest priority."""
    simulated = False
    """Whether the device is one of `accel.simulate`'s."""
    distributed_strategy: str | None = "ddp"
    """The registry name of the strategy for several devices; None where the device has no collectives."""
    supports_fsdp = True
    """Whether a model can be sharded on this device."""
    supports_inference_mode = True
    """With False, evaluation runs under `torch.no_grad` and not `torch.inference_mode`."""
    compile_backend = "inductor"
    """The backend for `torch.compile`."""
    pins_memory = False
    """Whether batches are worth copying from pinned memory, on a stream of their own."""
    registered_name = ""
    """Set by `register`. Read it through `name()`."""

    @abstractmethod
    def setup_device(self, device: torch.device) -> None:
        """Make `device` this process's device."""

    @abstractmethod
    def get_device_stats(self, device: torch.device) -> dict[str, Any]:
        """`memory_used`, `memory_peak` and `memory_total` in bytes where known, beside the vendor's own keys."""

    @staticmethod
    @abstractmethod
    def parse_devices(devices: Any) -> Any:
        """Turn the Trainer's `devices` argument into what `get_parallel_devices` takes."""

    @staticmethod
    @abstractmethod
    def get_parallel_devices(devices: Any) -> list[torch.device]:
        """One device for each process on this machine."""

    @staticmethod
    @abstractmethod
    def auto_device_count() -> int:
        """How many devices there are."""

    @staticmethod
    @abstractmethod
    def is_available() -> bool:
        """Whether there is a device to use. This must not initialise it."""

    @classmethod
    def name(cls) -> str:
        """The name that this class, or the nearest class it extends, was registered under."""
        return cls.registered_name or cls.__name__.removesuffix("Accelerator").lower() or "accelerator"

    @classmethod
    def unavailable_reason(cls) -> str:
        """Why `is_available` is false, and what to install."""
        return f"{cls.__name__}.is_available() returned False."

    @classmethod
    def driver_fault(cls) -> str | None:
        """What is broken, where the device's software is installed and fails. `accelerator="auto"` warns of it."""
        return None

    def select_device(self, devices: Any, local_rank: int) -> None:
        """Called before `setup_device` with what `parse_devices` gave, for cards that a torch.device cannot name."""

    def process_settings(self) -> list[str]:
        """For the Plan: what `setup_device` will change for the whole process, and how to turn that off."""
        return []

    def default_device_count(self) -> int:
        """What `devices="auto"` means."""
        return self.auto_device_count()

    def device_name(self, device: torch.device) -> str:
        """The card's name, for people to read."""
        describe = getattr(_module(device), "get_device_name", None)
        return describe(device) if describe else str(device)

    def dtype_substitute(self, dtype: torch.dtype, device: torch.device) -> tuple[torch.dtype, str] | None:
        """The dtype to use in place of `dtype` and the reason, or None where `dtype` is fine."""
        return None

    def fastest_precision(self, device: torch.device) -> str:
        """What `precision="auto"` means."""
        return "32-true"

    def enable_tf32(self, device: torch.device) -> bool:
        """Let float32 maths use TF32 where the card has it, and say whether it does. Only `precision="auto"` asks."""
        return False

    def autocast(self, device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
        """The context in which a forward pass runs in mixed precision."""
        return torch.autocast(device.type, dtype)

    def loss_scaling_obstacle(self, device: torch.device) -> str | None:
        """Why float16 losses cannot be scaled on this device, or None where they can."""
        return None

    def grad_scaler(self, device: torch.device) -> torch.amp.GradScaler:
        """A new loss scaler, for "16-mixed"."""
        return torch.amp.GradScaler(device.type)

    def fuses_adam(self, device: torch.device) -> bool:
        """Whether torch's own `fused=True` Adam and AdamW work here."""
        return False

    def substitute_optimizer(self, optimizer: Optimizer) -> Optimizer | None:
        """The vendor's optimizer over the same parameters and hyperparameters, or None to keep this one."""
        return None

    def compile_obstacle(self, device: torch.device) -> str | None:
        """Why `compile_backend` cannot work on this machine, or None where it can."""
        if self.compile_backend != "inductor" or device.type != "cpu":
            return None
        compiler = os.environ.get("CXX", {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++"))
        return None if shutil.which(compiler) else f"the C++ compiler {compiler!r} is missing; install it, or set CXX"

    def step_options(self, device: torch.device, replayed: bool) -> dict[str, Any]:
        """The options that `compile_backend` gets for a program of `compile="step"`, which may be `replayed`."""
        # Inductor otherwise calls its kernels from Python, which takes longer than a small model's kernels.
        return {"cpp_wrapper": True} if self.compile_backend == "inductor" and device.type == "cpu" else {}

    def replays_graphs(self, device: torch.device) -> bool:
        """Whether a compiled step should be recorded, so that one call launches all of its kernels."""
        return False

    def replaying(self, program: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
        """`program`, made to replay its recording. It takes tensors on `device`, and must return results that last."""
        return program

    def move_module(self, module: torch.nn.Module, device: torch.device) -> None:
        """Move the module, keeping tied weights tied."""
        with keeping_ties(module):
            torch.nn.Module.to(module, device)

    def mark_step(self) -> None:
        """Called after backward, the optimizer step and each evaluation step. Lazy devices run their graph here."""

    def synchronize(self, device: torch.device) -> None:
        """Wait until the device has done all its work."""
        if wait := getattr(_module(device), "synchronize", None):
            wait()

    def manual_seed(self, seed: int, device: torch.device) -> None:
        """Seed the device's own generator, if it has one."""
        if set_seed := getattr(_module(device), "manual_seed", None):
            set_seed(seed)

    def get_rng_state(self, device: torch.device) -> Any:
        """The state of the device's own generator, as tensors and plain values; None if it has none."""
        get_state = getattr(_module(device), "get_rng_state", None)
        try:
            state = _call_for(device, get_state) if get_state else None
        except NotImplementedError:
            return None
        return None if isinstance(state, Sized) and not len(state) else state  # A stub that only satisfies torch.

    def set_rng_state(self, state: Any, device: torch.device) -> None:
        """Restore what `get_rng_state` gave."""
        if state is not None:
            _call_for(device, _module(device).set_rng_state, state)

    def profiler_activity(self, device: torch.device) -> torch.profiler.ProfilerActivity | None:
        """The device's own activity in a `torch.profiler` trace."""
        return getattr(torch.profiler.ProfilerActivity, device.type.upper(), None)

    def distributed_backend(self, device: torch.device) -> str:
        """The `torch.distributed` backend for this device's tensors."""
        return torch.distributed.Backend.default_device_backend_map.get(device.type, "gloo")

    def teardown(self) -> None:
        """Called when `fit`, `validate`, `test` or `predict` ends."""


def _module(device: torch.device) -> Any:
    return getattr(torch, device.type, None)


def _call_for(device: torch.device, function: Callable[..., Any], *args: Any) -> Any:
    """Some backends' functions take no device."""
    try:
        inspect.signature(function).bind(*args, device)
    except TypeError:
        return function(*args)
    except ValueError:  # A function written in C may have no signature.
        pass
    return function(*args, device)
