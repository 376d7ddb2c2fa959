"""The simulated `pyhlml`, Gaudi's management library. Memory is measured; there are no sensors, so they read zero."""

import ctypes
from types import SimpleNamespace
from typing import Any

from accel.simulation.card import card

_session = SimpleNamespace(is_open=False)


class HLMLError(Exception):
    pass


def _require_session() -> None:
    if not _session.is_open:
        raise HLMLError("pyhlml is not initialised. Call hlmlInit() first.")


def _index(device: ctypes.c_void_p) -> int:
    _require_session()
    if not isinstance(device, ctypes.c_void_p) or not 0 < (device.value or 0) <= card.count:
        raise HLMLError(f"{device!r} is not the handle of a card.")
    return (device.value or 0) - 1


def _reading(device: Any) -> int:
    _index(device)
    return 0


def hlmlInit() -> None:
    _session.is_open = True


def hlmlShutdown() -> None:
    _require_session()
    _session.is_open = False


def hlmlDeviceGetCount() -> int:
    _require_session()
    return card.count


def hlmlDeviceGetHandleByIndex(index: int) -> ctypes.c_void_p:
    if not 0 <= index < hlmlDeviceGetCount():
        raise HLMLError(f"There is no card {index}.")
    return ctypes.c_void_p(index + 1)


def hlmlDeviceGetHandleByUUID(uuid: str | bytes) -> ctypes.c_void_p:
    for device in map(hlmlDeviceGetHandleByIndex, range(hlmlDeviceGetCount())):
        if hlmlDeviceGetUUID(device) == (uuid.encode() if isinstance(uuid, str) else uuid):
            return device
    raise HLMLError(f"There is no card {uuid!r}.")


def hlmlDeviceGetName(device: Any) -> bytes:
    _index(device)
    return card.kind.product.encode()


def hlmlDeviceGetUUID(device: Any) -> bytes:
    return f"simulated-{_index(device)}".encode()


def hlmlDeviceGetMinorNumber(device: Any) -> int:
    return _index(device)


def hlmlDeviceGetMemoryInfo(device: Any) -> SimpleNamespace:
    _index(device)
    return SimpleNamespace(free=card.kind.memory - card.memory.used, total=card.kind.memory, used=card.memory.used)


def hlmlDeviceGetUtilizationRates(device: Any) -> SimpleNamespace:
    return SimpleNamespace(aip=_reading(device), memory=0)


def hlmlDeviceGetClockInfo(device: Any, clock_type: int = 0) -> int:
    return _reading(device)


def hlmlDeviceGetTemperature(device: Any, sensor_type: int) -> int:
    return _reading(device)


def hlmlDeviceGetTemperatureThreshold(device: Any, threshold_type: int) -> int:
    return _reading(device)


def hlmlDeviceGetMemoryErrorCounter(device: Any, error_type: int, counter_type: int, location: int) -> int:
    return _reading(device)


def hlmlDeviceGetViolationStatus(device: Any, perf_policy: int) -> SimpleNamespace:
    return SimpleNamespace(reference_time=_reading(device), violation_time=0)


def hlmlDeviceGetCpuAffinity(device: Any, cpu_set_size: int) -> Any:
    _index(device)
    return (ctypes.c_ulong * cpu_set_size)(*[-1] * cpu_set_size)  # Every core is as near as any other.


def hlmlDeviceSetCpuAffinity(device: Any) -> None:
    _index(device)


def hlmlEventSetCreate() -> ctypes.c_void_p:
    _require_session()
    return ctypes.c_void_p()


def hlmlEventSetFree(st: Any) -> None:
    _require_session()


def hlmlDeviceRegisterEvents(device: Any, event_types: int, st: Any) -> None:
    _index(device)


def hlmlEventSetWait(st: Any, timeout: int) -> None:
    raise HLMLError("Timeout: a simulated card has no events.")


hlmlDeviceGetSerial = hlmlDeviceGetUUID
hlmlDeviceGetModuleID = hlmlDeviceGetMinorNumber
hlmlDeviceGetMaxClockInfo = hlmlDeviceGetClockInfo
hlmlDeviceClearCpuAffinity = hlmlDeviceSetCpuAffinity
hlmlDeviceGetPowerUsage = hlmlDeviceGetPowerManagementDefaultLimit = hlmlDeviceGetTotalEnergyConsumption = _reading
hlmlDeviceGetPerformanceState = hlmlDeviceGetPersistenceMode = hlmlDeviceGetCurrentClocksThrottleReasons = _reading
