import os

import psutil
import pytest
import torch

from accel.accelerators import CPUAccelerator
from accel.accelerators.cpu import usable_cores
from accel.errors import MisconfigurationException

CPU = torch.device("cpu")


@pytest.mark.parametrize(("spec", "processes"), [(1, 1), ("3", 3), (16, 16), ("auto", 1), ([0], 1), ("0,", 1)])
def test_devices_are_processes(spec, processes):
    assert CPUAccelerator.parse_devices(spec) == processes
    assert CPUAccelerator.get_parallel_devices(processes) == [CPU] * processes


def test_all_devices_are_the_cores_and_auto_is_one():
    assert CPUAccelerator.parse_devices(-1) == CPUAccelerator.auto_device_count() == usable_cores()
    assert CPUAccelerator().default_device_count() == 1


@pytest.mark.parametrize("spec", [0, [], True, 100_000, [100_000]], ids=repr)
def test_refused(spec):
    with pytest.raises(MisconfigurationException, match=rf"has {usable_cores()} cpu device"):
        CPUAccelerator.parse_devices(spec)


def test_another_kind_of_device_is_refused():
    with pytest.raises(MisconfigurationException, match="cuda:0"):
        CPUAccelerator().setup_device(torch.device("cuda:0"))


def test_stats_follow_memory_in_bytes():
    before = CPUAccelerator().get_device_stats(CPU)
    block = torch.ones(2**27, dtype=torch.uint8)
    during = CPUAccelerator().get_device_stats(CPU)
    assert during["memory_used"] - before["memory_used"] == pytest.approx(block.numel(), rel=0.5)
    assert during["memory_used"] <= during["memory_peak"] < during["memory_total"] <= psutil.virtual_memory().total
    assert 0 < during["cpu_vm_percent"] <= 100


def test_the_cpu_has_no_generator_beside_torchs():
    assert CPUAccelerator().get_rng_state(CPU) is None


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="no affinity on this system")
def test_affinity_limits_the_cores():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert CPUAccelerator.auto_device_count() == 1
    finally:
        os.sched_setaffinity(0, allowed)


V1 = "4:cpuset:/\n3:cpu,cpuacct:/docker/abc\n"


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("", {}, 64),
        ("0::/\n", {"cpu.max": "max 100000"}, 64),
        ("0::/\n", {"cpu.max": "250000 100000"}, 3),
        ("0::/\n", {"cpu.max": "10000 100000"}, 1),
        ("0::/\n", {"cpu.max": "12800000 100000"}, 64),
        ("0::/job/step\n", {"job/cpu.max": "400000 100000", "job/step/cpu.max": "800000 100000"}, 4),
        ("0::/mine\n", {"other/cpu.max": "100000 100000"}, 64),
        (V1, {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        (V1, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_cgroup_quotas_limit_the_cores(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)), raising=False)
    contents = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": f"{v}\n" for name, v in files.items()}
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores
