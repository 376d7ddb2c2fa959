"""Detection, against a PCI tree made of files. Training on the real runtime is in tests/strategies/test_xla.py."""

import sys

import pytest
import torch

from accel.accelerators import CPUAccelerator, XLAAccelerator, registry, xla
from accel.errors import MisconfigurationException

V3, V4, NETWORK_CARD = "0x0027", "0x005e", "0x0042"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Sets up a machine with Google PCI devices, and a torch_xla that fails when imported."""

    def set_up(*chips, release=torch.__version__, **variables):
        for slot, (vendor, device) in enumerate([("0x8086", V4), *(("0x1ae0", chip) for chip in chips)]):
            folder = tmp_path / "pci" / str(slot)
            folder.mkdir(parents=True)
            (folder / "vendor").write_text(f"{vendor}\n")
            (folder / "device").write_text(f"{device}\n")
        monkeypatch.setattr(xla, "_PCI_DEVICES", tmp_path / "pci")
        (tmp_path / "torch_xla.py").write_text("raise ImportError('libtpu.so is missing')")
        (tmp_path / "torch_xla-0.dist-info").mkdir()
        (tmp_path / "torch_xla-0.dist-info" / "METADATA").write_text(f"Name: torch_xla\nVersion: {release}\n")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, "torch_xla", raising=False)
        for name in ("PJRT_DEVICE", "CPU_NUM_DEVICES", "TPU_VISIBLE_CHIPS"):
            monkeypatch.delenv(name, raising=False)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return set_up


@pytest.mark.parametrize(("chips", "count"), [([V4] * 4, 4), ([V3] * 4, 8), ([V4, NETWORK_CARD], 1)])
def test_tpus_are_found_and_chosen_without_importing_torch_xla(machine, chips, count):
    machine(*chips)
    accelerator = registry.resolve("auto")
    assert isinstance(accelerator, XLAAccelerator)
    assert XLAAccelerator.auto_device_count() == count
    devices = XLAAccelerator.get_parallel_devices(XLAAccelerator.parse_devices(-1))
    assert devices == [torch.device("xla", index) for index in range(count)]
    assert accelerator.device_name(devices[0]) == "XLA TPU"
    assert accelerator.fastest_precision(devices[0]) == "bf16-mixed"


def test_hidden_chips_are_not_counted(machine):
    machine(*[V3] * 4, TPU_VISIBLE_CHIPS="0,1")
    assert XLAAccelerator.auto_device_count() == 4


@pytest.mark.parametrize("variables", [{}, {"PJRT_DEVICE": "TPU"}, {"PJRT_DEVICE": ""}])
def test_a_missing_tpu_never_turns_into_the_cpu(machine, variables):
    machine(NETWORK_CARD, **variables)
    assert XLAAccelerator.auto_device_count() == 0
    with pytest.raises(MisconfigurationException, match=r"no TPU.*PJRT_DEVICE=CPU"):
        registry.resolve("tpu")


def test_the_cpu_runtime_is_used_only_by_name(machine):
    machine(PJRT_DEVICE="CPU", CPU_NUM_DEVICES="3")
    assert isinstance(registry.resolve("xla"), XLAAccelerator)
    assert XLAAccelerator.priority < CPUAccelerator.priority
    assert XLAAccelerator.parse_devices("0,2") == [0, 2]
    with pytest.raises(MisconfigurationException, match="has 3 xla devices"):
        XLAAccelerator.parse_devices(4)


@pytest.mark.parametrize("count", ["two", "0", "-1", "1.5"])
def test_a_bad_count_of_cpu_devices_is_named(machine, count):
    machine(PJRT_DEVICE="CPU", CPU_NUM_DEVICES=count)
    with pytest.raises(MisconfigurationException, match=f"CPU_NUM_DEVICES='{count}'"):
        XLAAccelerator.parse_devices(1)


def test_a_torch_xla_for_another_torch_is_reported(machine):
    machine(V4, release="2.1.0")
    with pytest.raises(MisconfigurationException, match=r"torch_xla 2\.1\.0 cannot run on torch"):
        registry.resolve("xla")
    with pytest.warns(UserWarning, match=r"torch_xla 2\.1\.0"):
        assert not isinstance(registry.resolve("auto"), XLAAccelerator)


def test_a_torch_xla_that_does_not_load_is_reported(machine):
    machine(V4)
    with pytest.raises(MisconfigurationException, match=r"does not load: libtpu\.so is missing"):
        XLAAccelerator().setup_device(torch.device("xla", 0))


def test_without_torch_xla_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_xla", None)
    with pytest.raises(MisconfigurationException, match=r"Install 'torch_xla\[tpu\]'"):
        registry.resolve("xla")
    assert XLAAccelerator().dtype_substitute(torch.float16, torch.device("xla"))[0] == torch.bfloat16
