"""`pynvml`: on Gaudi through pyhlml, and elsewhere from what the accelerator knows."""

from collections.abc import Callable
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from accel.migration.rules import NVML_ANSWERED, NVML_CALLS
from accel.migration.state import Migration, current

# NVML and HLML agree on these numbers, but for Unknown.
_ERRORS = {
    "UNINITIALIZED": 1,
    "INVALID_ARGUMENT": 2,
    "NOT_SUPPORTED": 3,
    "NO_PERMISSION": 4,
    "ALREADY_INITIALIZED": 5,
    "NOT_FOUND": 6,
    "INSUFFICIENT_SIZE": 7,
    "DRIVER_NOT_LOADED": 9,
    "TIMEOUT": 10,
    "LIBRARY_NOT_FOUND": 12,
    "FUNCTION_NOT_FOUND": 13,
    "GPU_IS_LOST": 15,
    "MEMORY": 20,
    "NO_DATA": 21,
    "UNKNOWN": 999,
}
_CONSTANTS = {
    "NVML_": {"SUCCESS": 0, "VOLATILE_ECC": 0, "AGGREGATE_ECC": 1, "FEATURE_DISABLED": 0, "FEATURE_ENABLED": 1},
    "NVML_ERROR_": _ERRORS,
    "NVML_CLOCK_": {"GRAPHICS": 0, "SM": 1, "MEM": 2, "VIDEO": 3},
    "NVML_TEMPERATURE_": {"GPU": 0},
    "NVML_TEMPERATURE_THRESHOLD_": {"SHUTDOWN": 0, "SLOWDOWN": 1, "MEM_MAX": 2, "GPU_MAX": 3},
    "NVML_MEMORY_ERROR_TYPE_": {"CORRECTED": 0, "UNCORRECTED": 1},
    "NVML_MEMORY_LOCATION_": {"DEVICE_MEMORY": 2, "DRAM": 2, "SRAM": 7},
    "NVML_PERF_POLICY_": {"POWER": 0, "THERMAL": 1},
    "nvmlEventType": {"SingleBitEccError": 1, "DoubleBitEccError": 2, "XidCriticalError": 8, "Clock": 16},
    "nvmlClocksThrottleReason": {"None": 0, "GpuIdle": 1, "SwPowerCap": 4, "HwSlowdown": 8, "SwThermalSlowdown": 32},
}
# The same things under other numbers, from NVML's to HLML's.
_EVENT_BITS = {1: 16, 2: 1, 8: 2, 16: 4}
_THROTTLE_BITS = {4: 1, 32: 2}
_CLOCKS = {0: 0, 1: 3}  # The chip's clock, and that of its compute cores.
_MEMORY_LOCATIONS = {2: 1, 7: 0}


class NVMLError(Exception):
    def __init__(self, value: int, message: str = "") -> None:
        super().__init__(value, message)
        self.value = value

    def __str__(self) -> str:
        return self.args[1] or f"NVML error {self.value}"


_ERROR_CLASSES = {
    code: type(f"NVMLError_{name.title().replace('_', '')}", (NVMLError,), {"__module__": "pynvml"})
    for name, code in _ERRORS.items()
}


def _error(name: str, message: str) -> NVMLError:
    return _ERROR_CLASSES[_ERRORS[name]](_ERRORS[name], message)


def _function(name: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        m = current()
        kwargs.pop("version", None)
        args = (*args, *kwargs.values())  # The two libraries order their arguments alike, and name them differently.
        hlml = _hlml() if m.target.is_hpu else None
        m.note(f"pynvml.nvml{name}", "pyhlml is not installed, so the accelerator was asked" if hlml is False else "")
        return _ask_hlml(hlml, name, args) if hlml else _ask_accelerator(m, name, args)

    call.__name__ = call.__qualname__ = f"nvml{name}"
    return call


def _hlml() -> Any:
    try:
        return import_module("pyhlml")
    except ModuleNotFoundError:
        return False


def _ask_accelerator(m: Migration, name: str, args: tuple) -> Any:
    users = m.memory.get("nvml users", 0)
    if name != "Init" and not users:
        raise _error("UNINITIALIZED", "Call nvmlInit first.")
    if name not in NVML_ANSWERED:
        advice = " Install habana-pyhlml." if m.target.is_hpu else ""
        raise _error("NOT_SUPPORTED", f"Not Supported: {m.target.name} cannot answer nvml{name}.{advice}")
    if name in ("Init", "Shutdown"):
        m.memory["nvml users"] = users + (1 if name == "Init" else -1)
        return None
    if name == "DeviceGetCount":
        return m.target.count
    if name == "DeviceGetHandleByIndex":
        if not 0 <= args[0] < m.target.count:
            raise _error("INVALID_ARGUMENT", f"There is no device {args[0]}: {m.target.name} has {m.target.count}.")
        return m.target.device(args[0])
    if name == "DeviceGetName":
        return m.accelerator.device_name(args[0])
    stats = m.accelerator.get_device_stats(args[0])
    if "memory_used" not in stats or "memory_total" not in stats:
        raise _error("NOT_SUPPORTED", f"Not Supported: {m.target.name} does not tell its memory.")
    used, total = stats["memory_used"], stats["memory_total"]
    return SimpleNamespace(total=total, used=used, free=total - used)


def _ask_hlml(hlml: Any, name: str, args: tuple) -> Any:
    if name.endswith("ClockInfo"):
        args = (args[0], _renumber(_CLOCKS, args[1], "clock"))
    elif name == "DeviceGetMemoryErrorCounter":
        args = (*args[:3], _renumber(_MEMORY_LOCATIONS, args[3], "memory location"))
    elif name == "DeviceRegisterEvents":
        args = (args[0], sum(theirs for ours, theirs in _EVENT_BITS.items() if args[1] & ours), args[2])
    elif name == "DeviceGetHandleByUUID" and isinstance(args[0], bytes):
        args = (args[0].decode(),)
    elif name == "DeviceGetMemoryInfo":
        args = args[:1]
    try:
        answer = getattr(hlml, f"hlml{name}")(*args)
    except hlml.HLMLError as error:
        code = getattr(error, "value", 0)
        code = code if code in _ERROR_CLASSES else _ERRORS["UNKNOWN"]
        raise _ERROR_CLASSES[code](code, f"pyhlml.hlml{name}: {error}") from error

    if isinstance(answer, bytes):
        return answer.decode()
    if name == "DeviceGetUtilizationRates":  # Older releases of pyhlml return one number.
        return SimpleNamespace(gpu=getattr(answer, "aip", answer), memory=getattr(answer, "memory", 0))
    if name == "DeviceGetViolationStatus":
        return SimpleNamespace(referenceTime=answer.reference_time, violationTime=answer.violation_time)
    if name == "DeviceGetCurrentClocksThrottleReasons":
        return _nvml_bits(_THROTTLE_BITS, answer)
    if name == "EventSetWait":
        return SimpleNamespace(device=answer.device, eventType=_nvml_bits(_EVENT_BITS, answer.event_type), eventData=0)
    return answer


def _renumber(numbers: dict[int, int], ours: int, what: str) -> int:
    if ours not in numbers:
        raise _error("NOT_SUPPORTED", f"Not Supported: Gaudi has nothing like NVML's {what} {ours}.")
    return numbers[ours]


def _nvml_bits(bits: dict[int, int], mask: int) -> int:
    return sum(ours for ours, theirs in bits.items() if mask & theirs)


def _missing(name: str) -> Any:
    """NVML's other functions exist, so that importing them works, and say that they are not supported."""
    if not name.startswith("nvml"):
        raise AttributeError(f"accel's stand-in for pynvml has no {name}")

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise _error("NOT_SUPPORTED", f"Not Supported: accel has no rule for pynvml.{name}.")

    return refuse


MEMBERS: dict[str, Any] = {
    "__getattr__": _missing,
    "NVMLError": NVMLError,
    **{kind.__name__: kind for kind in _ERROR_CLASSES.values()},
    **{prefix + name: value for prefix, values in _CONSTANTS.items() for name, value in values.items()},
    **{f"nvml{name}": _function(name) for name in NVML_CALLS},
}
MEMBERS["__all__"] = [name for name in MEMBERS if not name.startswith("_")]
