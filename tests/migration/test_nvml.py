"""Where NVML and HLML give one thing different numbers or names. The values are those of habana-pyhlml 1.24."""

from types import SimpleNamespace

import pytest

from accel.migration import nvml


class HLMLError(Exception):
    value = 10


def ask(name, *args, answer=None):
    received = []

    def function(*args):
        received.extend(args)
        if answer is HLMLError:
            raise HLMLError
        return answer

    return nvml._ask_hlml(SimpleNamespace(HLMLError=HLMLError, **{f"hlml{name}": function}), name, args), received


def test_arguments_get_gaudis_numbers():
    names = nvml.MEMBERS
    assert ask("DeviceGetClockInfo", "card", names["NVML_CLOCK_SM"])[1] == ["card", 3]
    assert ask("DeviceGetMemoryErrorCounter", "card", 0, 1, names["NVML_MEMORY_LOCATION_DRAM"])[1] == ["card", 0, 1, 1]
    events = names["nvmlEventTypeXidCriticalError"] | names["nvmlEventTypeDoubleBitEccError"]
    assert ask("DeviceRegisterEvents", "card", events, "set")[1] == ["card", 3, "set"]
    with pytest.raises(names["NVMLError_NotSupported"]):
        ask("DeviceGetClockInfo", "card", names["NVML_CLOCK_VIDEO"])


def test_answers_get_nvmls_names():
    names = nvml.MEMBERS
    assert ask("DeviceGetName", "card", answer=b"HL-225")[0] == "HL-225"
    for answer in (SimpleNamespace(aip=40, memory=7), 40):
        assert ask("DeviceGetUtilizationRates", "card", answer=answer)[0].gpu == 40
    times = SimpleNamespace(reference_time=5, violation_time=2)
    assert vars(ask("DeviceGetViolationStatus", "card", 0, answer=times)[0]) == {"referenceTime": 5, "violationTime": 2}
    reasons = ask("DeviceGetCurrentClocksThrottleReasons", "card", answer=1)[0]
    assert reasons == names["nvmlClocksThrottleReasonSwPowerCap"]
    event = ask("EventSetWait", "set", 1, answer=SimpleNamespace(device="card", event_type=4))[0]
    assert event.eventType == names["nvmlEventTypeClock"]
    with pytest.raises(names["NVMLError_Timeout"]):
        ask("EventSetWait", "set", 1, answer=HLMLError)
