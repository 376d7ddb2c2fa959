"""Batches reach a device with streams from pinned memory, without making the compute stream or the host wait for it."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from tests.simulation.isolated import simulated
from tests.toys import Regression, assert_same_weights, fitted, loader, plain_fit


def check_copies(device_type):
    runtime, copies = getattr(torch, device_type), []

    class Watching(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if function is torch.Tensor.to and args[0].is_cpu and args[0].shape == (5, 4) and not result.is_cpu:
                copies.append((args[0].is_pinned(), kwargs, runtime.current_stream() != compute))
            return result

    compute = runtime.current_stream()
    with Watching():
        model = fitted(Regression(), loader(15, 5), accelerator="auto", devices=1)
    assert copies == [(True, {"non_blocking": True}, True)] * 3
    assert_same_weights(model, plain_fit(Regression(), loader(15, 5)), 1e-5)


@pytest.mark.slow
@simulated("cuda", "xpu")
def test_on_a_simulated_card(device_type):
    check_copies(device_type)


@pytest.mark.cuda
def test_on_a_real_card():
    check_copies("cuda")
