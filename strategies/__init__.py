"""How the work is split over devices."""

from typing import TYPE_CHECKING, Any

from accel.strategies import registry
from accel.strategies.base import SingleDeviceStrategy, Strategy
from accel.strategies.registry import register

if TYPE_CHECKING:
    from accel.strategies.ccl import CCLStrategy
    from accel.strategies.ddp import DDPStrategy
    from accel.strategies.fsdp import FSDPStrategy
    from accel.strategies.hccl import HCCLStrategy
    from accel.strategies.model_parallel import ModelParallelStrategy
    from accel.strategies.xla import XLAStrategy

__all__ = [
    "CCLStrategy",
    "DDPStrategy",
    "FSDPStrategy",
    "HCCLStrategy",
    "ModelParallelStrategy",
    "SingleDeviceStrategy",
    "Strategy",
    "XLAStrategy",
    "register",
]


def __getattr__(name: str) -> Any:
    if name in __all__:  # One process should not wait for the code that runs many.
        return registry.lookup(name.removesuffix("Strategy").replace("Parallel", "_parallel").lower())
    if name in ("DeepSpeedStrategy", "ParallelStrategy"):  # `from ... import` would hide an AttributeError's message.
        raise ImportError(f"accel has no {name}. Use FSDPStrategy to shard a model, and DDPStrategy otherwise.")
    raise AttributeError(f"module 'accel.strategies' has no attribute {name!r}")
