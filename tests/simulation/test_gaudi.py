import os
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from accel.simulation.card import Tally, card
from tests.simulation.bridge_signatures import simulated_signatures
from tests.simulation.isolated import simulated
from tests.simulation.models import cnn, train

EAGER, LAZY = "hpu:2", "hpu:2+lazy"


@simulated(LAZY)
def test_hccl_needs_the_bridge_in_lazy_mode(device):
    with pytest.raises(ValueError, match="import habana_frameworks"):
        torch.distributed.init_process_group("hccl", store=torch.distributed.HashStore(), rank=0, world_size=1)


@simulated(EAGER)
def test_importing_the_bridge_picks_a_card_once(device):
    with mock.patch.dict(os.environ, RANK="1", LOCAL_RANK="1", WORLD_SIZE="2", HABANA_VISIBLE_MODULES="4,6"):
        from habana_frameworks.torch.distributed.hccl import initialize_distributed_hpu

        assert (os.environ["HLS_MODULE_ID"], os.environ["ID"]) == ("6", "1")
        assert initialize_distributed_hpu(2, 0, 0) == (2, 0, 0)
        assert os.environ["HLS_MODULE_ID"] == "6"
        del os.environ["HLS_MODULE_ID"]
        with pytest.raises(AssertionError, match="Local rank 2 has no card"):
            initialize_distributed_hpu(3, 2, 2)
        torch.ones(1, device=device)
        initialize_distributed_hpu(2, 0, 0)
        assert any("before the ranks" in message for message, _ in card.tally.cautions)


@simulated(EAGER)
def test_names_and_signatures_are_the_bridges(device):
    lines = Path(__file__).with_name("bridge_signatures.txt").read_text().splitlines()
    expected = {(module, name): signature for module, name, signature in (line.split(" ", 2) for line in lines)}
    actual = simulated_signatures()
    assert actual.keys() == expected.keys(), actual.keys() ^ expected.keys()
    different = {key: (actual[key], expected[key]) for key in actual if actual[key] != expected[key]}
    assert not different, different


@simulated(EAGER)
def test_a_process_has_one_card(device):
    with pytest.warns(UserWarning, match="ignores the index"):
        assert torch.ones(1).to("hpu:1").device.index == 0
    with pytest.raises(RuntimeError, match="device 0 only"):
        torch.hpu.get_rng_state(1)


@simulated(EAGER, LAZY)
def test_fused_optimizers_agree_with_torch(device):
    from habana_frameworks.torch.hpex import optimizers

    pairs = (
        (optimizers.FusedAdamW, torch.optim.AdamW, {"eps": 1e-12, "weight_decay": 0.1}),
        (optimizers.FusedSGD, torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1, "nesterov": True}),
        (optimizers.FusedAdagrad, torch.optim.Adagrad, {"lr_decay": 0.5, "initial_accumulator_value": 0.1}),
        (partial(optimizers.FusedLamb, max_grad_norm=None), torch.optim.Adam, {"eps": 1e-6, "weight_decay": 0}),
    )
    for fused, stock, options in pairs:
        assert_close(train(cnn, device, partial(fused, **options)), train(cnn, "cpu", partial(stock, **options)))
    with pytest.raises(RuntimeError, match="parameters on hpu"):
        train(cnn, "cpu", optimizers.FusedAdamW)


@simulated(EAGER)
def test_fused_optimizers_keep_their_quirks(device):
    from habana_frameworks.torch.hpex.optimizers import FusedAdamW, FusedLamb

    weight = nn.Parameter(torch.tensor([3.0, 4.0], device=device))
    weight.grad = torch.tensor([30.0, 40.0], device=device)
    lamb = FusedLamb([weight], lr=0.1)
    lamb.step()
    assert (weight.cpu() - torch.tensor([3, 4])).norm().item() == pytest.approx(0.5)  # lr times the weight's norm.
    assert lamb.state[weight]["exp_avg"].tolist() == pytest.approx([0.06, 0.08])  # Clipped to norm 1.
    with pytest.raises(TypeError):
        lamb.zero_grad(set_to_none=True)
    adam = FusedAdamW([weight])
    adam.step()
    assert (adam.param_groups[0]["step"], adam.state[weight]["step"]) == (1, 0)


@simulated(EAGER)
def test_fused_clipping_and_attention_agree_with_torch(device):
    from habana_frameworks.torch.hpex.kernels import FusedSDPA
    from habana_frameworks.torch.hpex.normalization import FusedClipNorm

    weight = nn.Parameter(torch.zeros(2, device=device))
    weight.grad = torch.tensor([3.0, 4.0], device=device)
    assert FusedClipNorm([weight], 1.0).clip_norm([weight]).item() == 5
    assert weight.grad.tolist() == pytest.approx([0.6, 0.8])
    inputs = torch.randn(3, 1, 2, 5, 4)
    actual = FusedSDPA.apply(*inputs.to(device), None, 0.0, True)
    assert_close(actual.cpu(), F.scaled_dot_product_attention(*inputs, is_causal=True))


@simulated(EAGER)
def test_pyhlml(device):
    import pyhlml

    with pytest.raises(pyhlml.HLMLError, match="hlmlInit"):
        pyhlml.hlmlDeviceGetCount()
    pyhlml.hlmlInit()
    handle = pyhlml.hlmlDeviceGetHandleByUUID(pyhlml.hlmlDeviceGetUUID(pyhlml.hlmlDeviceGetHandleByIndex(1)))
    held = torch.ones(100, device=device)
    assert pyhlml.hlmlDeviceGetMinorNumber(handle) == 1
    assert pyhlml.hlmlDeviceGetMemoryInfo(handle).used == torch.hpu.memory_allocated() >= held.nbytes
    with pytest.raises(pyhlml.HLMLError, match="no card 2"):
        pyhlml.hlmlDeviceGetHandleByIndex(2)


@simulated(LAZY)
def test_missing_marks_are_reported(device):
    import habana_frameworks.torch.core as htcore

    def cautions(*marks):
        htcore.mark_step()
        card.tally, weight = Tally(), nn.Parameter(torch.ones(1, device=device))
        optimizer = torch.optim.SGD([weight], lr=1)
        for _ in range(2):
            for name, action in (("backward", weight.sum().backward), ("step", optimizer.step)):
                action()
                if name in marks:
                    htcore.mark_step()
        return [message for message, _ in card.tally.cautions]

    assert cautions("backward", "step") == []
    assert cautions("step") == ["lazy mode needs mark_step() after backward"]
    assert cautions("backward") == ["lazy mode needs mark_step() after the optimizer step"]
    seen = []
    htcore.add_step_closure(seen.append, ("ran",))
    assert seen == []
    htcore.mark_step()
    assert seen == ["ran"]


@simulated(LAZY)
def test_lazy_mode_has_graphs_and_no_compiler(device):
    x, graph = torch.ones(2, device=device), torch.hpu.HPUGraph()
    with torch.hpu.graph(graph):
        doubled = x * 2
    x.fill_(2)
    assert doubled.tolist() == [2, 2]
    graph.replay()
    assert doubled.tolist() == [4, 4]
    with pytest.raises(Exception, match="PT_HPU_LAZY_MODE=0"):
        torch.compile(lambda x: x + 1, backend="hpu_backend")(x)


@simulated(EAGER)
def test_eager_mode_has_a_compiler_and_no_graphs(device):
    from habana_frameworks.torch.hpu.graphs import HPUGraph

    compiled = partial(torch.compile, backend="hpu_backend", fullgraph=True)
    assert_close(train(cnn, device, wrap=compiled), train(cnn, "cpu"))
    with pytest.raises(Exception, match="hpu_backend"):
        torch.compile(lambda x: x + 1)(torch.ones(1, device=device))
    assert not hasattr(torch.hpu, "HPUGraph")
    with pytest.raises(RuntimeError, match="PT_HPU_LAZY_MODE=1"):
        HPUGraph().capture_begin()
