import copy
import inspect
import io
import multiprocessing
import pickle
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import accel
from accel.simulation.card import Tally, card
from tests.simulation.isolated import simulated
from tests.simulation.models import MODELS, cnn, tied, train

ALL = ("cuda:2", "xpu:2", "mps", "hpu:2")
GPUS = ("cuda:2", "xpu:2")


def syncs_of(function):
    card.tally = Tally()
    function()
    return card.tally.syncs


@simulated(*ALL)
def test_detection_leaves_the_device_alone(device):
    from accel.accelerators.registry import resolve

    accelerator = resolve("auto")
    assert (accelerator.name(), accelerator.simulated) == (device.removeprefix("sim"), True)
    assert type(accelerator) is getattr(accel.accelerators, f"{accelerator.name().upper()}Accelerator")
    assert not getattr(torch, device).is_initialized()
    torch.ones(1, device=device)
    assert getattr(torch, device).is_initialized()


@simulated(*ALL)
def test_training_in_float32_equals_the_cpu(device):
    for build in MODELS:
        assert_close(train(build, device), train(build, "cpu"))
    fused = partial(torch.optim.AdamW, fused=True)
    assert_close(train(cnn, device, fused), train(cnn, "cpu", fused), rtol=0, atol=0)


@simulated(*ALL)
def test_training_in_mixed_precision_follows_float32(device):
    for build in MODELS:
        expected = train(build, "cpu")[1]
        for dtype in (torch.bfloat16, torch.float16):
            assert_close(train(build, device, autocast=dtype)[1].float(), expected, rtol=0.03, atol=0.03)


@simulated(*ALL)
def test_the_loss_scaler_skips_an_overflow(device):
    weight = nn.Parameter(torch.ones(2, device=device))
    scaler = torch.amp.GradScaler(device, init_scale=4)
    scaler.scale((weight * torch.inf).sum()).backward()
    scaler.step(torch.optim.SGD([weight], lr=1))
    scaler.update()
    assert (weight.tolist(), scaler.get_scale()) == ([1, 1], 2)


@simulated("cuda")
def test_autocast_keeps_one_copy_of_a_weight_until_its_block_ends(device):
    weight, x = nn.Parameter(torch.ones(64, 64, device=device)), torch.ones(1, 64, device=device)
    used = getattr(torch, device).memory_allocated
    before = used()
    with torch.autocast(device, torch.bfloat16):
        for _ in range(2):
            F.linear(x, weight)
            assert used() - before == weight.nbytes // 2
    assert used() == before


@simulated(*ALL)
def test_autocast_follows_the_hardware(device):
    x = torch.rand(2, 2, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert (x @ x).softmax(0).dtype == (torch.bfloat16 if device == "hpu" else torch.float32)
        assert (x * 2).dtype == (torch.bfloat16 if device == "hpu" else torch.float32)
        if device in ("simcuda", "simxpu"):
            with pytest.raises(RuntimeError, match="unsafe to autocast"):
                F.binary_cross_entropy(x, x)


@simulated(*ALL)
def test_masked_attention_equals_the_cpu(device):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x, padding = nn.TransformerEncoder(layer, 1).eval(), torch.randn(2, 3, 8), torch.eye(2, 3).bool()
    with torch.inference_mode():
        expected = model(x, src_key_padding_mask=padding)
        assert_close(model.to(device)(x.to(device), src_key_padding_mask=padding.to(device)).cpu(), expected)
    inputs = *torch.randn(3, 1, 2, 3, 4), torch.ones(3, 3).tril().bool()
    actual = F.scaled_dot_product_attention(*(tensor.to(device) for tensor in inputs))
    assert_close(actual.cpu(), F.scaled_dot_product_attention(*inputs))


@simulated(*ALL)
def test_mixed_devices_fail_at_the_users_line(device):
    x = torch.ones(3, device=device)
    mixtures = (
        lambda: x + torch.ones(3),
        lambda: torch.cat([x, torch.ones(3)]),
        lambda: nn.Linear(3, 1)(x),
        lambda: torch.tensor(0.0).add_(x.sum()),
        lambda: torch.ones(3)[x.long()],
    )
    for mixture in mixtures:
        with pytest.raises(RuntimeError, match=rf"same device.*test_device.py:{mixture.__code__.co_firstlineno}\)"):
            mixture()
    assert (x * torch.tensor(2.0))[torch.tensor([0])].tolist() == [2]
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()


@simulated(*ALL)
def test_errors_keep_their_types(device):
    x = torch.ones(3, device=device, requires_grad=True)
    with pytest.raises(IndexError):
        x[torch.tensor([3])]
    # With a cold cache, looking up an attribute clears the pending exception.
    x.register_hook(lambda grad: getattr(sys, "_clear_internal_caches", sys._clear_type_cache)() or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        x.sum().backward()


@simulated(*ALL)
def test_dtypes_that_the_device_lacks(device):
    precise = torch.tensor([0.1], dtype=torch.float64)
    if device == "simmps":
        for attempt in (lambda: precise.to(device), torch.ones(1, device=device).double):
            with pytest.raises(TypeError, match="MPS does not support float64"):
                attempt()
        assert precise.to(device, torch.float32).item() == precise.float().item()
    elif device == "hpu":
        assert (precise.to(device).expand(2) * 1).tolist() == [precise.float().item()] * 2
        assert any("float64" in message for message, _ in card.tally.cautions)
        with pytest.raises(RuntimeError, match="HPU does not support complex64"):
            torch.ones(1, dtype=torch.complex64).to(device)
    else:
        assert precise.to(device).item() == 0.1


@simulated(*ALL)
def test_views_and_moves_keep_their_identity(device):
    x = torch.zeros(2, 2, device=device)
    x.t()[0].add_(1)
    assert repr(x.flatten()) == f"tensor([1., 0., 1., 0.], device='{device}:0')"
    assert torch.add(x, x, out=torch.empty(0, device=device)).tolist() == [[2, 0], [2, 0]]
    assert (x.flatten() % 2).sgn().tolist() == [1, 0, 1, 0]
    model = tied()
    weight = model[0].weight
    assert model.to(device)[2].weight is weight and weight.device.type == device
    assert model.cpu()[2].weight is weight and weight.is_cpu


@simulated(*ALL)
def test_saving_and_copying(device):
    x, file = torch.arange(3.0, device=device), io.BytesIO()
    torch.save(x, file)
    for twin in (torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(x), pickle.loads(pickle.dumps(x))):
        assert_close(twin, x)
        assert twin.data_ptr() != x.data_ptr()
    places = []
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location=lambda storage, at: places.append(at) or storage)
    assert (places, loaded.is_cpu) == ([f"{device.removeprefix('sim')}:0"], True)


@simulated(*ALL)
def test_the_device_has_random_numbers_of_its_own(device):
    module, ones = getattr(torch, device), torch.ones(64, device=device)
    host_state, state = torch.get_rng_state(), module.get_rng_state()
    first, second = F.dropout(ones), F.dropout(ones)
    assert not first.equal(second) and torch.get_rng_state().equal(host_state)
    torch.rand(5)
    module.set_rng_state(state)
    assert F.dropout(ones).equal(first)
    torch.manual_seed(0)
    assert F.dropout(ones).equal(first)


@simulated(*GPUS, "hpu:2")  # torch does not do this for the real MPS either.
def test_activation_checkpointing_replays_dropout(device):
    leaf = torch.ones(64, device=device, requires_grad=True)
    dropped = checkpoint(lambda x: F.dropout(x) ** 2, leaf, use_reentrant=False)
    dropped.sum().backward()
    assert_close(leaf.grad, 2 * dropped)


@simulated(*ALL)
def test_generators_belong_to_one_device(device):
    generator = torch.Generator(device).manual_seed(1)
    assert generator.device.type == device and isinstance(torch.default_generator, torch.Generator)
    twin = copy.deepcopy(generator)
    assert torch.rand(3, device=device, generator=generator).equal(torch.rand(3, device=device, generator=twin))
    with pytest.raises(RuntimeError, match="device type for generator but found 'cpu'"):
        torch.rand(3, device=device, generator=torch.Generator())


@simulated(*ALL)
def test_syncs_are_counted_by_line(device):
    x = torch.arange(4.0, device=device)
    readers = (
        lambda: x[0].item(),
        lambda: bool(x[1]),
        lambda: x.tolist(),
        lambda: f"{x}",
        lambda: x[x > 1],
        lambda: x.unique(),
        lambda: getattr(torch, device).synchronize(),
        lambda: torch.accelerator.synchronize(),
    )
    for reader in readers:
        [((_, line), count)] = syncs_of(reader).items()
        assert (line, count) == (f"{__file__}:{reader.__code__.co_firstlineno}", 1)
    assert not syncs_of(lambda: (x.to("cpu", non_blocking=True), x.__setitem__(x > 1, 0), torch.ones(1).item()))
    assert syncs_of(lambda: train(cnn, device, steps=1)) == syncs_of(lambda: train(cnn, device, steps=3))


@simulated("cuda:2", "xpu:2", "hpu:2")
def test_memory_is_measured(device):
    module = getattr(torch, device)
    module.reset_peak_memory_stats()
    before = module.memory_allocated()
    view = torch.empty(1000, device=device)[:10]
    assert module.memory_allocated() == before + 4000
    del view
    assert (module.memory_allocated(), module.max_memory_allocated()) == (before, before + 4000)


@simulated(*GPUS, "mps")
def test_running_out_of_memory(device):
    getattr(torch, device).set_per_process_memory_fraction(1e-4)
    with pytest.raises(torch.OutOfMemoryError, match="out of memory"):
        torch.empty(2**24, device=device)
    torch.empty(8, device=device)
    getattr(torch, device).set_per_process_memory_fraction(1.0)


@simulated(*GPUS)
def test_a_card_that_is_not_there(device):
    assert torch.ones(1, device=f"{device}:1").item() == 1
    for attempt in (lambda: torch.ones(1).to(f"{device}:2"), lambda: getattr(torch, device).set_device(2)):
        with pytest.raises(RuntimeError, match="Invalid device ordinal 2"):
            attempt()


@simulated("cuda:2", "xpu:2", "hpu:2")
def test_pinned_memory_and_streams(device):
    module = getattr(torch, device)
    pinned = next(iter(DataLoader(torch.ones(2), batch_size=2, pin_memory=True)))
    assert pinned.is_pinned() and torch.zeros(1, pin_memory=True).is_pinned() and not torch.zeros(1).is_pinned()
    side = module.Stream()
    with module.stream(side):
        assert module.current_stream() == side
        x = pinned.to(device, non_blocking=True)
    assert module.current_stream() != side
    module.current_stream().wait_stream(side)
    x.record_stream(module.current_stream())
    assert x.tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="enable_timing"):
        side.record_event().elapsed_time(side.record_event())


@simulated("cuda:2")
def test_a_graph_replays_kernels_and_not_python(device):
    x, total, graph = torch.ones(2, device=device), torch.zeros(2, device=device), torch.simcuda.CUDAGraph()
    with torch.simcuda.graph(graph):
        doubled = x * 2
        total += doubled
    assert total.tolist() == [0, 0]
    x.fill_(3)
    graph.replay()
    graph.replay()
    assert (doubled.tolist(), total.tolist()) == ([6, 6], [12, 12])
    with pytest.raises(RuntimeError, match="capturing"), torch.simcuda.graph(torch.simcuda.CUDAGraph()):
        x.sum().item()


@simulated("cuda:2")
def test_sync_debug_mode(device):
    torch.simcuda.set_sync_debug_mode("error")
    with pytest.raises(RuntimeError, match="synchronizing"):
        torch.ones(1, device=device).item()
    torch.simcuda.set_sync_debug_mode(0)


@simulated("cuda:2")
def test_a_forked_worker_cannot_use_the_device(device):
    if "fork" in multiprocessing.get_all_start_methods():
        with (
            multiprocessing.get_context("fork").Pool(1) as pool,
            pytest.raises(RuntimeError, match="forked subprocess"),
        ):
            pool.apply(torch.ones, (1,), {"device": device})


@simulated("cuda:2")
def test_another_librarys_operator_runs(device):
    library = torch.library.Library("elsewhere", "DEF")
    library.define("triple(Tensor x) -> Tensor")
    library.impl("triple", lambda x: torch.from_numpy(x.numpy() * 3), "CPU")
    assert_close(torch.ops.elsewhere.triple(torch.ones(1, device=device)), torch.full((1,), 3.0, device=device))


@simulated(*GPUS, "mps")
def test_the_module_has_the_real_ones_names_and_signatures(device):
    ours, real = getattr(torch, device), getattr(torch, device.removeprefix("sim"))
    names = {name for name in vars(ours) if not name.startswith("_")}
    # torch calls these on every plugged-in device.
    assert names - set(dir(real)) <= {"get_amp_supported_dtype", "current_device", "is_initialized", "manual_seed_all"}
    assert len(names) > 12
    for name in names & set(dir(real)) - {"OutOfMemoryError"}:
        pairs = [(getattr(ours, name), getattr(real, name))]
        if name in ("Stream", "Event", "CUDAGraph", "XPUGraph"):
            methods = {
                key for key in dir(pairs[0][0]) if key[0] != "_" and inspect.isfunction(getattr(pairs[0][0], key))
            }
            pairs += [(getattr(pairs[0][0], key), getattr(pairs[0][1], key)) for key in methods]
        for our_callable, real_callable in pairs:
            expected, actual = _parameters(real_callable), _parameters(our_callable)
            # Releases keep adding options to the end of the graph calls.
            assert actual == (expected[: len(actual)] if "graph" in name.lower() else expected), (name, our_callable)


def _parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [(p.name, None if p.default in ("cuda", "xpu", "mps") else p.default) for p in parameters]
