"""The stand-ins against torch where it has the same maths, and otherwise against apex's kernels written in NumPy."""

import copy
import itertools
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import accel


@pytest.fixture
def apex():
    with accel.migrate("cpu"):
        import apex

        yield apex


def problem():
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randn(size, generator=generator, dtype=torch.float64) for size in (3, 4)]
    return weights, [[torch.randn(w.shape, generator=generator, dtype=w.dtype) for w in weights] for _ in range(4)]


def trained(kind, **options):
    weights, steps = problem()
    optimizer = kind(weights, **options)
    for gradients in steps:
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
        optimizer.step()
    return weights


@pytest.mark.parametrize(
    ("name", "own", "stock", "shared"),
    [
        ("FusedAdam", {}, torch.optim.AdamW, {"weight_decay": 0.1, "betas": (0.8, 0.9), "eps": 0.01}),
        ("FusedAdam", {"adam_w_mode": False}, torch.optim.Adam, {"weight_decay": 0.1}),
        ("FusedAdam", {}, torch.optim.Adam, {}),
        ("FusedSGD", {}, torch.optim.SGD, {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}),
        ("FusedSGD", {}, torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
        ("FusedAdagrad", {}, torch.optim.Adagrad, {"weight_decay": 0.1}),
    ],
)
def test_optimizers_match_torch_where_it_has_the_same_rule(apex, name, own, stock, shared):
    assert_close(trained(getattr(apex.optimizers, name), lr=0.1, **own, **shared), trained(stock, lr=0.1, **shared))


def arrays():
    weights, steps = problem()
    return [w.numpy() for w in weights], [[g.numpy() for g in gradients] for gradients in steps]


@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=5)))
def test_lamb(apex, flags):
    corrects, decoupled, averages, nvlamb, decays = flags
    weights, steps = arrays()
    decay, means, squares = 0.1 * decays, [0, 0], [0, 0]
    for t, gradients in enumerate(steps, 1):
        clip = max(1, np.linalg.norm(np.concatenate(gradients)) / 2.5)
        for i, (p, g) in enumerate(zip(weights, gradients, strict=True)):
            g = g / clip + (0 if decoupled else decay * p)
            means[i] = 0.9 * means[i] + (0.1 if averages else 1) * g
            squares[i] = 0.999 * squares[i] + 0.001 * g * g
            first, second = (1 - 0.9**t, 1 - 0.999**t) if corrects else (1, 1)
            update = means[i] / first / (np.sqrt(squares[i] / second) + 1e-6) + (decay * p if decoupled else 0)
            p -= 0.1 * update * (np.linalg.norm(p) / np.linalg.norm(update) if nvlamb or decay else 1)
    options = {"bias_correction": corrects, "adam_w_mode": decoupled, "grad_averaging": averages, "use_nvlamb": nvlamb}
    result = trained(apex.optimizers.FusedLAMB, lr=0.1, weight_decay=decay, max_grad_norm=2.5, **options)
    assert_close(result, [torch.from_numpy(w) for w in weights], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "options", "advance", "update"),
    [
        ("FusedSGD", {"momentum": 0.9, "wd_after_momentum": True}, lambda s, g: 0.9 * s + g, lambda s, g: s),
        ("FusedAdagrad", {"adagrad_w_mode": True}, lambda s, g: s + g * g, lambda s, g: g / np.sqrt(s)),
        (
            "FusedAdam",
            {"bias_correction": False, "betas": (0.0, 0.5)},
            lambda s, g: (s + g * g) / 2,
            lambda s, g: g / np.sqrt(s),
        ),
    ],
)
def test_options_that_torch_lacks(apex, name, options, advance, update):
    (weights, steps), states = arrays(), [0, 0]
    for gradients in steps:
        for i, (p, g) in enumerate(zip(weights, gradients, strict=True)):
            states[i] = advance(states[i], g)
            p -= 0.1 * (update(states[i], g) + 0.2 * p)
    result = trained(getattr(apex.optimizers, name), lr=0.1, weight_decay=0.2, **options)
    assert_close(result, [torch.from_numpy(w) for w in weights])


def test_master_weights_keep_small_steps_across_a_checkpoint(apex):
    weight, state = torch.ones(1, dtype=torch.bfloat16), None
    for _ in range(20):  # Each step is below half of bfloat16's spacing.
        optimizer = apex.optimizers.FusedAdam([weight], lr=1e-3, master_weights=True)
        if state:
            optimizer.load_state_dict(state)
        weight.grad = torch.ones_like(weight)
        optimizer.step()
        state = copy.deepcopy(optimizer).state_dict()
    assert weight.item() == pytest.approx(0.98, abs=2e-3)
    assert state["param_groups"][0]["step"] == 20 and state["state"][0]["exp_avg"].dtype == torch.float32


@pytest.mark.parametrize(
    ("name", "options"), [("FusedSGD", {"momentum": 0.9}), ("FusedAdagrad", {}), ("FusedAdam", {"capturable": True})]
)
def test_a_captured_step_carries_its_state_from_replay_to_replay(apex, name, options):
    kind, (weights, steps) = getattr(apex.optimizers, name), problem()
    optimizer, graph = kind(weights, lr=0.1, **options), torch.cuda.CUDAGraph()
    for weight, gradient in zip(weights, steps[0], strict=True):
        weight.grad = gradient
    optimizer.step()
    with torch.cuda.graph(graph):
        optimizer.step()
    for gradients in steps[1:]:
        torch._foreach_copy_([weight.grad for weight in weights], gradients)
        graph.replay()
    options.pop("capturable", None)
    assert_close(weights, trained(kind, lr=0.1, **options), atol=1e-5, rtol=0)


def test_dropped_options_warn_and_impossible_ones_raise(apex):
    weights = [torch.ones(1)]
    for word, make in {
        "materialize_master_grads": lambda: apex.optimizers.FusedSGD(weights, 1, materialize_master_grads=False),
        "memory_efficient": lambda: apex.normalization.FusedRMSNorm(2, memory_efficient=True),
        "O2's 16-bit weights": lambda: apex.amp.initialize(nn.Linear(1, 1), opt_level="O2"),
    }.items():
        with pytest.warns(UserWarning, match=word) as caught:
            make()
        assert caught[0].filename == __file__
    with pytest.raises(RuntimeError, match="amsgrad"):
        apex.optimizers.FusedAdam(weights, amsgrad=True)
    with pytest.raises(RuntimeError, match="letter O"):
        apex.amp.initialize(nn.Linear(1, 1), opt_level="01")


@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize(("name", "stock"), [("FusedLayerNorm", nn.LayerNorm), ("FusedRMSNorm", nn.RMSNorm)])
def test_norms_match_torch_with_their_gradients(apex, name, stock, affine):
    theirs, ours = stock((3, 4), 0.1, affine), getattr(apex.normalization, name)((3, 4), 0.1, affine)
    for parameter in theirs.parameters():
        nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 3, 4, requires_grad=True)
    ours = pickle.loads(pickle.dumps(ours))
    assert_close(ours(x), theirs(x))
    assert_close(*(torch.autograd.grad(layer(x).sin().sum(), [x, *layer.parameters()]) for layer in (ours, theirs)))
    assert ours(x.half() * 1000).isfinite().all()  # Its squares do not fit in float16.


def test_amp_accumulates_and_skips_a_step_that_overflows(apex):
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer, 1)
    model, optimizer = apex.amp.initialize(model, optimizer)
    history = []
    for _ in range(2):  # The first scale, 65536, is past float16.
        optimizer.zero_grad()
        for x in (0.25, 0.5):
            with apex.amp.scale_loss(model(torch.tensor([x])).sum(), optimizer, delay_unscale=x < 0.5) as loss:
                loss.backward()
        optimizer.step()
        scheduler.step()
        history.append((model.weight.item(), apex.amp.state_dict()["loss_scaler0"]["loss_scale"]))
    assert history == [(1, 32768), (0.25, 32768)]
    twin = copy.deepcopy(model)
    nn.init.zeros_(twin.weight)
    assert twin(torch.ones(1)).item() == 0
