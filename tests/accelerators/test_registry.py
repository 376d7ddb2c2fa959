import json
import subprocess
import sys
import textwrap
import warnings

import pytest
import torch

from accel import accelerators
from accel.accelerators import Accelerator, CPUAccelerator, find_usable_cuda_devices, register, registry
from accel.callbacks import DeviceStatsMonitor
from accel.errors import MisconfigurationException
from tests.accelerators.substitution import Awkward, fit, weights

BUILT_IN = ["cpu", "cuda", "mps", "xla", "hpu", "xpu"]
cpu_only = pytest.mark.skipif(
    any(registry.lookup(name).is_available() for name in BUILT_IN[1:]), reason="needs a machine with only a CPU"
)


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {name: registry._registered[name] for name in BUILT_IN})
    monkeypatch.setattr(registry, "_broken_plugins", {})
    monkeypatch.setattr(registry, "_started", set())


def six_methods(**attributes):
    class Minimal(Accelerator):
        def setup_device(self, device):
            pass

        def get_device_stats(self, device):
            return "anything"

        @staticmethod
        def parse_devices(devices):
            return devices

        @staticmethod
        def get_parallel_devices(devices):
            return [torch.device("cpu")] * devices

        @staticmethod
        def auto_device_count():
            return 2

        @staticmethod
        def is_available():
            return True

    return type("Minimal", (Minimal,), attributes)


def fail(*_):
    raise OSError("libdriver.so is too old")


def row(name):
    return next(row for row in registry.describe() if row["name"] == name)


@pytest.mark.parametrize("name", BUILT_IN)
def test_each_class_answers_without_its_hardware(name):
    cls = registry.lookup(name.upper())
    assert cls is getattr(accelerators, f"{name.upper()}Accelerator")
    assert cls.name() == name
    assert cls.is_available() is (cls.auto_device_count() > 0)
    device = cls.get_parallel_devices(1 if name in ("cpu", "mps") else [0])[0]
    assert device.type == name
    assert cls().dtype_substitute(torch.float32, device) is None


@cpu_only
@pytest.mark.parametrize(
    ("name", "precision", "backend"),
    [("cuda", "bf16-mixed", "nccl"), ("xpu", "bf16-mixed", "xccl"), ("hpu", "bf16-mixed", "hccl")],
)
def test_an_absent_card_is_described_as_a_recent_one(name, precision, backend):
    accelerator, device = registry.lookup(name)(), torch.device(name)
    assert (accelerator.fastest_precision(device), accelerator.distributed_backend(device)) == (precision, backend)
    assert accelerator.dtype_substitute(torch.bfloat16, device) is None


@cpu_only
def test_auto_takes_the_cpu_without_a_word():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert type(registry.resolve("Auto")) is CPUAccelerator


@cpu_only
@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("cuda", "CUDA|NVIDIA"),
        ("xpu", "XPU build|driver"),
        ("hpu", "Gaudi"),
        ("mps", "Apple silicon|arm64"),
        ("tpu", "torch_xla|no TPU"),
        ("gpu", "cuda: .*xpu: .*mps: "),
    ],
)
def test_a_name_never_falls_back(name, advice):
    with pytest.raises(MisconfigurationException, match=rf"'{name}' is not available.*({advice})"):
        registry.resolve(name)


@pytest.mark.parametrize(
    ("request_", "advice"),
    [
        ("cdua", "Did you mean 'cuda'"),
        ("cuda:1", r"devices=\[1\]"),
        (None, "Pass a name"),
        (CPUAccelerator, "instance"),
    ],
)
def test_bad_requests(request_, advice):
    with pytest.raises(MisconfigurationException, match=advice):
        registry.resolve(request_)


def test_an_instance_is_used_as_it_is_if_available():
    instance = six_methods()()
    assert registry.resolve(instance) is instance
    with pytest.raises(MisconfigurationException, match=r"is_available\(\) returned False"):
        registry.resolve(six_methods(is_available=staticmethod(lambda: False))())


@cpu_only
def test_registering_gives_a_name_and_a_place_in_auto():
    cls = register("Mine")(six_methods())
    assert type(registry.resolve("mine")) is type(registry.resolve("auto")) is cls
    assert cls.name() == "mine"
    assert (row("mine")["count"], row("mine")["devices"][0]["memory_total"]) == (2, None)


def test_six_methods_are_enough_to_train():
    register("mine", six_methods())
    expected = Awkward("AdamW")
    fit(expected, accelerator="cpu", fused_optimizers=False)
    for accelerator in ("mine", six_methods()()):
        model = Awkward("AdamW")
        fit(model, accelerator=accelerator, precision="auto", callbacks=[DeviceStatsMonitor()], logger=True)
        assert torch.equal(weights(model), weights(expected))


def test_auto_goes_by_priority_and_a_simulation_goes_first():
    register("low", six_methods(priority=100))
    register("high", six_methods(priority=200))
    register("absent", six_methods(priority=300, is_available=staticmethod(lambda: False)))
    assert registry.resolve("auto").name() == "high"
    register("rehearsal", six_methods(priority=1, simulated=True))
    assert registry.resolve("auto").name() == "rehearsal"


@cpu_only
def test_gpu_means_whichever_gpu_there_is():
    assert type(registry.resolve("cpu")) is CPUAccelerator
    cls = register("mps", six_methods(), override=True)
    assert type(registry.resolve("gpu")) is cls


def test_a_name_is_replaced_only_on_purpose():
    first = register("mine", six_methods())
    register("mine", first)
    with pytest.raises(MisconfigurationException, match="override=True"):
        register("mine", six_methods())
    assert registry.lookup("mine") is first
    assert register("mine", six_methods(), override=True) is registry.lookup("mine") is not first


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("auto", CPUAccelerator), "reserved"),
        (("GPU", CPUAccelerator), "reserved"),
        (("a:b", CPUAccelerator), "not a name"),
        ((CPUAccelerator,), "not a name"),
        (("mine", CPUAccelerator()), "not a subclass"),
        (("mine", Accelerator), "does not define auto_device_count"),
        (("mine", accelerators.TorchAccelerator), "device_type"),
    ],
)
def test_bad_registrations(arguments, message):
    with pytest.raises(MisconfigurationException, match=message):
        register(*arguments)
    assert "mine" not in registry.names()


def test_a_broken_driver_is_reported_everywhere():
    register("mine", six_methods(priority=999, is_available=staticmethod(fail)))
    with pytest.warns(UserWarning, match="'mine'.*OSError: libdriver.so is too old"):
        assert registry.resolve("auto").name() != "mine"
    with pytest.raises(MisconfigurationException, match="too old"):
        registry.resolve("mine")
    assert "too old" in row("mine")["reason"]


def test_a_device_that_does_not_answer_spoils_only_its_own_row():
    register("mine", six_methods(get_device_stats=fail))
    assert not row("mine")["available"] and "too old" in row("mine")["reason"]
    cpu = json.loads(json.dumps(row("cpu")))
    assert cpu["available"] and cpu["devices"][0]["memory_total"] > 2**28 and "64-true" in cpu["precisions"]


@cpu_only
@pytest.mark.parametrize("failure", ["raise OSError('libSynapse.so')", "import libSynapse"])
def test_a_gaudi_bridge_that_does_not_import(tmp_path, monkeypatch, failure):
    (tmp_path / "habana_frameworks.py").write_text(failure)
    monkeypatch.syspath_prepend(tmp_path)
    assert accelerators.HPUAccelerator.is_available() is False
    with pytest.warns(UserWarning, match="'hpu'.*libSynapse"):
        assert registry.resolve("auto").name() == "cpu"


def test_entry_points_work_beside_a_broken_one(tmp_path, monkeypatch):
    (tmp_path / "good_plugin.py").write_text(
        "from accel.accelerators import CPUAccelerator\nclass Good(CPUAccelerator):\n    priority = 999\n"
    )
    info = tmp_path / "plugins-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: plugins\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[accel.accelerators]\nbad = missing_plugin:Bad\ngood = good_plugin:Good\ncpu = good_plugin:Good\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.warns(UserWarning, match="missing_plugin:Bad|belongs to CPUAccelerator") as caught:
        assert registry.resolve("auto").name() == "good"
    assert len(caught) == 2
    assert registry.lookup("cpu") is CPUAccelerator
    with pytest.raises(MisconfigurationException, match="No module named 'missing_plugin'"):
        registry.resolve("bad")
    assert "missing_plugin" in row("bad")["reason"]
    assert [row["name"] for row in registry.describe()].count("cpu") == 1


@cpu_only
def test_no_usable_cuda_devices():
    assert find_usable_cuda_devices() == find_usable_cuda_devices(0) == []
    with pytest.raises(MisconfigurationException, match=r"Asked for 1 .*(CUDA|NVIDIA)"):
        find_usable_cuda_devices(num_gpus=1)
    for count in (-2, True, "2"):
        with pytest.raises(MisconfigurationException, match="not valid"):
            find_usable_cuda_devices(count)


def test_a_backend_that_torch_knows_needs_no_code():
    script = """
        import sys, types, torch
        from accel.accelerators import TorchAccelerator, register, registry

        registry.resolve("auto")
        assert not torch.cuda.is_initialized() and not {"psutil", "torch_xla", "torch._dynamo"} & set(sys.modules)

        npu = types.ModuleType("npu")
        npu.device_count, npu.get_amp_supported_dtype = lambda: 3, lambda: [torch.float16]
        torch.utils.rename_privateuse1_backend("npu")
        torch._register_device_module("npu", npu)
        found = registry.resolve("auto")
        assert found.name() == "npu" and type(found) is registry.lookup("NPU")
        device, = found.get_parallel_devices(found.parse_devices("2,"))
        assert device == torch.device("npu:2")
        assert found.dtype_substitute(torch.bfloat16, device)[0] == torch.float32

        @register("ascend")
        class Tuned(TorchAccelerator):
            device_type = "npu"

        assert type(registry.resolve("auto")) is Tuned and "npu" not in registry.names()
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True)
