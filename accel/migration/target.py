"""What migration needs to know of an accelerator, which may be on another machine."""

import os
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

import torch

from accel.accelerators import Accelerator, registry

_T = TypeVar("_T")


class Target:
    def __init__(self, accelerator: Accelerator, present: bool = True) -> None:
        self.accelerator, self.present, self.name = accelerator, present, accelerator.name()
        if present:
            self.devices = accelerator.get_parallel_devices(
                accelerator.parse_devices(accelerator.default_device_count())
            )
        else:
            self.devices = [torch.device(getattr(accelerator, "device_type", "meta"))]
        if accelerator.distributed_strategy == "xla":  # Its other devices are reached by SPMD, not by index.
            self.devices = self.devices[:1]
        self.type = self.devices[0].type
        self.is_cuda, self.is_cpu, self.is_hpu = self.type == "cuda", self.type == "cpu", self.type == "hpu"
        # A tensor's real index then says nothing of the one that the script named.
        self.has_one_card = len(set(self.devices)) == 1 or accelerator.simulated

    @classmethod
    def described_by(cls, name: str | None) -> "Target":
        """The named accelerator, present or not; without a name, the best one present."""
        if name is None or name.strip().lower() == "auto":
            return cls(registry.resolve("auto"))
        kind = registry.lookup(name)
        return cls(kind(), present=kind.is_available())

    def device(self, index: int | None) -> torch.device:
        """What `cuda:<index>` becomes. Indices past the last device wrap around."""
        if index is None or index < 0:
            return torch.device(self.type)
        return self.devices[index % len(self.devices)]

    @property
    def count(self) -> int:
        if self.is_cpu:  # Each process that a launcher started counts as one device.
            return int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
        return len(self.devices)

    @cached_property
    def driver(self) -> Any:
        """`torch.xpu` or its like. `torch.cpu` and `torch.xla` only hold placeholders."""
        if self.type in ("cpu", "xla"):
            return None
        return getattr(torch, self.type, None)

    def has(self, name: str) -> bool:
        return hasattr(self.driver, name)

    @cached_property
    def dtypes(self) -> dict[torch.dtype, torch.dtype]:
        """The dtypes that the device lacks, and what stands in for each."""
        answers = {
            dtype: self._ask(lambda device, dtype=dtype: self.accelerator.dtype_substitute(dtype, device), None)  # type: ignore[misc]
            for dtype in (torch.float16, torch.bfloat16, torch.float64)
        }
        return {dtype: answer[0] for dtype, answer in answers.items() if answer}

    @property
    def gives_bfloat16(self) -> bool:
        """Whether a script gets bfloat16 where CUDA gives float16."""
        return self.dtypes.get(torch.float16) == torch.bfloat16

    @cached_property
    def scaling_obstacle(self) -> str | None:
        if torch.float16 in self.dtypes:
            return f"{short(self.dtypes[torch.float16])} replaces float16 and needs no scaling"
        return self._ask(self.accelerator.loss_scaling_obstacle, None)

    @cached_property
    def fuses_adam(self) -> bool:
        return self._ask(self.accelerator.fuses_adam, True)

    @cached_property
    def backend(self) -> str | None:
        """The name of what replaces nccl; None where processes cannot each drive one device."""
        if self.accelerator.distributed_strategy in (None, "xla"):
            return None
        try:
            return self.accelerator.distributed_backend(self.devices[0])
        except Exception:  # Only a script that starts a process group is told what is missing.
            return torch.distributed.Backend.default_device_backend_map.get(self.type, "gloo")

    @property
    def pins_memory(self) -> bool:
        return self.accelerator.pins_memory or self.is_hpu

    @property
    def has_sparse(self) -> bool:
        return self.type in ("cpu", "cuda", "xpu")

    def _ask(self, question: Callable[[torch.device], _T], of_a_current_card: _T) -> _T:
        try:
            return question(self.devices[0])
        except Exception:
            if self.present:
                raise
            return of_a_current_card


def short(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
