"""Names for strategies."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from accel.errors import MisconfigurationException, did_you_mean
from accel.strategies.base import SingleDeviceStrategy, Strategy

DDP_NAMES = ("ddp", "ddp_find_unused_parameters_true", "ddp_find_unused_parameters_false", "ddp_notebook")
_BUILT_IN = {
    "ddp": "ddp.DDPStrategy",
    "ccl": "ccl.CCLStrategy",
    "hccl": "hccl.HCCLStrategy",
    "fsdp": "fsdp.FSDPStrategy",
    "fsdp_cpu_offload": "fsdp.OffloadingFSDPStrategy",
    "model_parallel": "model_parallel.ModelParallelStrategy",
    "xla": "xla.XLAStrategy",
}
_LACKING = {"ddp_": "ddp", "deepspeed": "fsdp", "fsdp_": "fsdp", "dp": "ddp", "single_": "auto"}
_registered: dict[str, type[Strategy]] = {"single_device": SingleDeviceStrategy}


def register(name: str, cls: type[Strategy] | None = None, *, override: bool = False) -> Any:
    """Give a Strategy subclass a name for Python and YAML. Without `cls`, this is a decorator.

    Taking a name that is in use needs `override=True`.
    """
    if not isinstance(name, str) or not name.strip():
        raise MisconfigurationException(f"{name!r} is not a name for a strategy. Call register('name', TheClass).")
    if cls is None:
        return lambda decorated: register(name, decorated, override=override)
    name = name.strip().lower()
    if not (isinstance(cls, type) and issubclass(cls, Strategy)):
        raise MisconfigurationException(f"Cannot register {cls!r} as {name!r}: it is not a subclass of Strategy.")
    taken = name in (*_BUILT_IN, *DDP_NAMES) or _registered.get(name, cls) is not cls
    if name == "auto" or (taken and not override):
        raise MisconfigurationException(f"The strategy name {name!r} is taken. Choose another, or pass override=True.")
    _registered[name] = cls
    return cls


def lookup(name: str) -> type[Strategy]:
    key = "ddp" if name in DDP_NAMES else name
    if key in _registered:
        return _registered[key]
    if key in _BUILT_IN:
        module, _, cls = _BUILT_IN[key].partition(".")
        return getattr(import_module(f"accel.strategies.{module}"), cls)
    plugins = _plugins()
    if key in plugins:
        try:
            return register(key, plugins[key]())
        except Exception as error:
            raise MisconfigurationException(f"The plug-in for the strategy {key!r} does not load: {error}") from error
    choices = ["auto", *_registered, *_BUILT_IN, *plugins]
    nearest = next((f" Use {own!r}." for start, own in _LACKING.items() if key.startswith(start)), "")
    hint = nearest or did_you_mean(key, choices)
    raise MisconfigurationException(f"There is no strategy {name!r}. Choose from {', '.join(choices)}.{hint}")


def name_of(strategy: Strategy) -> str:
    """The name of the nearest class that has one, so that a subclass of DDPStrategy is still "ddp"."""
    for cls in type(strategy).__mro__:
        if registered := next((name for name, known in _registered.items() if known is cls), None):
            return registered
        if (own := cls.__module__.removeprefix("accel.strategies.")) != cls.__module__ and own in _BUILT_IN:
            return own
    return type(strategy).__name__.removesuffix("Strategy").lower()


def _plugins() -> dict[str, Callable[[], Any]]:
    from importlib.metadata import entry_points

    return {entry.name.lower(): entry.load for entry in entry_points(group="accel.strategies")}
