import copy

import pytest
import torch
from torch import nn

import accel
from accel.accelerators import CPUAccelerator
from accel.engine.precision import PRECISIONS, Precision

CPU = torch.device("cpu")


def precision(name, accelerator=None, announce=print):
    return Precision(name, accelerator or CPUAccelerator(), CPU, announce)


class Spectral(accel.Module):
    def __init__(self, dtype=torch.complex64):
        super().__init__()
        self.real = nn.Linear(2, 2)
        self.filter = nn.Parameter(torch.tensor([1 + 2j], dtype=dtype))
        self.register_buffer("phase", torch.tensor([3 - 1j], dtype=dtype))
        self.register_buffer("count", torch.tensor(7))


@pytest.mark.parametrize(
    ("name", "real", "complex_"),
    [
        ("64-true", torch.float64, torch.complex128),
        ("32-true", torch.float32, torch.complex64),
        ("bf16-true", torch.bfloat16, torch.complex64),
        ("16-true", torch.float16, torch.complex64),
        ("bf16-mixed", torch.float32, torch.complex64),
    ],
)
def test_complex_tensors_stay_complex(name, real, complex_):
    outer = accel.Module()
    model = outer.inner = Spectral()
    precision(name).convert_module(outer)
    batch = precision(name).convert_input({"wave": torch.tensor([2j]), "x": torch.ones(1)})
    assert [(t.item(), t.dtype) for t in (model.filter, model.phase, batch["wave"])] == [
        (value, complex_) for value in (1 + 2j, 3 - 1j, 2j)
    ]
    assert {outer.dtype, model.dtype, model.real.weight.dtype, batch["x"].dtype} == {real}
    assert (model.device, model.count.dtype) == (CPU, torch.int64)


def test_a_device_without_float64_gets_complex64_and_says_so():
    class Narrow(CPUAccelerator):
        def dtype_substitute(self, dtype, device):
            return (torch.float32, "it has none") if dtype == torch.float64 else None

    model, changes = Spectral(torch.complex128), []
    precision("32-true", Narrow(), changes.append).convert_module(model)
    assert (model.filter.item(), model.filter.dtype) == (1 + 2j, torch.complex64)
    assert {(change.requested, change.used) for change in changes} == {("complex128", "complex64")}


@pytest.mark.parametrize("without_gradients", [torch.no_grad, torch.inference_mode])
def test_a_layer_first_run_without_gradients_still_gets_them(without_gradients):
    layer, x = nn.Linear(4, 4), torch.randn(3, 4)
    reference = copy.deepcopy(layer)
    with torch.autocast("cpu", torch.bfloat16):
        reference(x).sum().backward()
    with precision("bf16-mixed").forward_context():
        with without_gradients():
            layer(x)
        layer(x).sum().backward()
    assert torch.equal(layer.weight.grad, reference.weight.grad)


@pytest.mark.parametrize("name", ["bf16-mixed", "bf16-true"])
def test_nested_contexts_leave_nothing_behind_after_an_error(name):
    numbers = precision(name)
    with pytest.raises(KeyError), numbers.forward_context():
        with numbers.forward_context():
            pass
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.bfloat16
        raise KeyError
    assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32
    assert torch.is_autocast_cache_enabled()


@pytest.mark.parametrize("name", PRECISIONS)
def test_inputs_and_outputs_are_converted_as_fabric_does(name):
    plugins = pytest.importorskip("lightning.fabric.plugins")
    plugin = {
        "32-true": plugins.Precision,
        "64-true": plugins.DoublePrecision,
        "16-true": lambda: plugins.HalfPrecision(name),
        "bf16-true": lambda: plugins.HalfPrecision(name),
    }.get(name, lambda: plugins.MixedPrecision(name, "cpu"))()
    dtypes = (torch.float64, torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex128)
    data = ((torch.randn(2),), {"more": [torch.ones(2, dtype=dtype) for dtype in dtypes], "scale": 2.0})
    torch.testing.assert_close(precision(name).convert_forward_input(data), plugin.convert_input(data))
    torch.testing.assert_close(precision(name).convert_output(data), plugin.convert_output(data))


def test_torchmetrics_sums_stay_in_float32_beside_16_bit_weights():
    torchmetrics = pytest.importorskip("torchmetrics")
    numbers, model = precision("bf16-true"), nn.Linear(2, 2)
    model.metrics = torchmetrics.MetricCollection({"mean": torchmetrics.MeanMetric()})
    mean = model.metrics["mean"]
    mean.network = nn.Linear(2, 2)
    mean.update(torch.full((1,), 1.001))
    numbers.convert_module(model)
    assert mean.compute().item() == pytest.approx(1.001)
    mean.reset()
    with numbers.forward_context():
        for index in range(600):
            mean.update(torch.tensor(float(index >= 300)))
    assert mean.compute() == 0.5
    assert model.weight.dtype == mean.network.weight.dtype == torch.bfloat16
