"""The Engine on one process, against Lightning's Fabric and a plain loop."""

import copy
import pickle
import signal
from functools import partial
from itertools import islice
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_ as clip_norm
from torch.utils.data import DataLoader

import accel
from accel.loggers import CSVLogger
from accel.utilities import CheckpointError, MisconfigurationException
from tests.callbacks.runs import column
from tests.engine.loops import adamw, engine, loss_of, network, plain, resumable, sgd, train
from tests.toys import Regression, Rows, assert_same_weights, dataset, fitted, loader, plain_fit
from tests.trainer.test_closures import Sharpness, plain_sharpness


def real_fabric(**arguments):
    return pytest.importorskip("lightning.fabric").Fabric(accelerator="cpu", devices=1, **arguments)


@pytest.mark.parametrize("precision", ["32-true", "64-true", "bf16-mixed", "bf16-true"])
@pytest.mark.parametrize("options", [{}, {"accumulate": 2, "clip": 0.3}])
def test_it_is_bit_equal_to_fabric(precision, options):
    ours, theirs = (
        train(fabric, network(nn.Dropout), loader(shuffle=True), adamw, epochs=2, **options)
        for fabric in (engine(precision=precision, fused_optimizers=False), real_fabric(precision=precision))
    )
    assert_same_weights(ours, theirs)


def test_it_is_bit_equal_to_a_plain_loop_and_close_when_fused():
    expected = plain(network(nn.Dropout), loader(shuffle=True), adamw, epochs=2)
    for fused, tolerance in ((False, 0), (True, 1e-6)):
        fabric = accel.Fabric(accelerator="cpu", fused_optimizers=fused)
        actual = train(fabric, network(nn.Dropout), loader(shuffle=True), adamw, epochs=2)
        assert_same_weights(actual, expected, tolerance)
        assert any("fused" in change.used for change in fabric.plan.changes) == fused


def test_float16_is_scaled_and_two_optimizers_may_share_a_backward_pass():
    fabric, model = engine(precision="16-mixed"), network()
    model, *optimizers = fabric.setup(model, sgd(model[0]), sgd(model[3]))
    for index, batch in enumerate(loader(32)):
        model.zero_grad()
        fabric.backward(loss_of(model, batch) * (1e9 if index == 0 else 1))
        fabric.clip_gradients(model, optimizers[0], max_norm=1e3)
        for optimizer in optimizers:
            optimizer.step()
    assert_same_weights(model, plain(network(), list(loader(32))[1:]), 2e-3)
    with pytest.raises(MisconfigurationException, match="loss scaler"):
        loss_of(model, batch).backward()


def test_a_weight_of_zero_leaves_no_trace_and_others_cancel_on_one_process():
    fabric, (batch,) = engine(), loader(8)
    model, expected = fabric.setup(network()), network()
    fabric.backward(loss_of(model, batch) * torch.nan, weight=0)
    fabric.backward(loss_of(model, batch), weight=torch.tensor(7))
    loss_of(expected, batch).backward()
    assert torch.equal(model[0].weight.grad, expected[0].weight.grad)
    with pytest.raises(MisconfigurationException, match="one number"):
        fabric.backward(loss_of(model, batch), weight=torch.ones(8))


def test_a_closure_is_the_optimizers_to_call():
    fabric, model = engine(), network()
    model, optimizer = fabric.setup(model, Sharpness(model.parameters()))
    for batch in loader():
        optimizer.zero_grad()
        fabric.backward(loss_of(model, batch))
        optimizer.step(lambda batch=batch: fabric.backward(loss_of(model, batch)))
    assert_same_weights(model, plain_sharpness(network(), loss_of))


BATCHES = {
    "shuffled": lambda: loader(18, 4, shuffle=True),
    "iterable": lambda: DataLoader(Rows(list(dataset(18))), 4),
}


@pytest.mark.parametrize("kind", BATCHES)
@pytest.mark.parametrize(("accumulate", "precision"), [(1, 32), (3, 32), (2, 16)])
def test_a_save_after_any_batch_resumes_bit_equal(kind, accumulate, precision):
    def run(**options):
        return resumable(engine(precision=precision), BATCHES[kind](), accumulate=accumulate, **options)

    expected = run()
    for seen in (1, 4, 5, 6, 10, 15):
        run(save_at=seen)
        assert_same_weights(run(load="at.ckpt", seed=9), expected)


@pytest.mark.parametrize("save_in", [1, 2])
def test_a_limit_on_an_epochs_batches_and_a_look_at_one_resume_bit_equal(save_in):
    def run(save_in=None, load=False):
        fabric = engine()
        model, optimizer = fabric.setup(inner := network(), sgd(inner))
        batches = fabric.setup_dataloaders(loader(40, 4, shuffle=True))
        state = {"model": model, "optimizer": optimizer, "loader": batches, "epoch": 0}
        next(iter(batches))
        if load:
            fabric.load("at.ckpt", state)
        while state["epoch"] < 4:
            for batch in islice(batches, 3):
                fabric.backward(loss_of(model, batch))
                optimizer.step()
                optimizer.zero_grad()
            state["epoch"] += 1
            if state["epoch"] - 1 == save_in:
                return fabric.save("at.ckpt", state)
        return model

    expected = run()
    run(save_in)
    assert_same_weights(run(load=True), expected)


def test_a_look_at_a_batch_after_a_load_loses_none():
    fabric = engine()
    batches = fabric.setup_dataloaders(DataLoader(torch.arange(12), 2, shuffle=True))
    running = iter(batches)
    next(running)
    fabric.save("at.ckpt", {"loader": batches})
    rest = torch.cat(list(running))
    fabric.load("at.ckpt", {"loader": batches})
    next(iter(batches))
    assert torch.equal(torch.cat(list(batches)), rest)


@pytest.mark.parametrize("save_at", range(1, 5))
def test_two_models_in_lists_resume_bit_equal_under_a_loss_scaler(save_at):
    def run(steps, load=False):
        fabric, scale = engine(precision="16-mixed"), torch.ones((), requires_grad=True)
        pairs = [fabric.setup(each, sgd(each)) for each in (network(), network(seed=1))]
        (maker, judge), optimizers = zip(*pairs, strict=True)
        optimizers = [*optimizers, fabric.setup_optimizers(torch.optim.SGD([scale], 0.1))]
        state = {"models": {"maker": maker, "judge": judge}, "optimizers": optimizers, "scale": scale, "step": 0}
        if load:
            fabric.load("at.ckpt", state)
            rest = fabric.load("at.ckpt", {"models": {"maker": maker}, "optimizers": optimizers[:1]})
            assert list(rest["models"]) == ["judge"]
        while state["step"] < steps:
            state["step"] += 1
            for optimizer in reversed(optimizers):
                optimizer.zero_grad()
                fabric.backward((20 * scale * judge(maker(dataset(4).tensors[0]).repeat(1, 2))).square().mean())
                optimizer.step()
        fabric.save("at.ckpt", state)
        return {**nn.ModuleList([maker.module, judge.module]).state_dict(), "scale": scale.detach()}

    expected = run(9)
    run(save_at)
    assert_same_weights(run(9, load=True), expected)
    assert expected["scale"] != 1


def test_a_load_drops_the_gradients_of_a_run_that_diverged():
    fabric = engine()
    model, optimizer = fabric.setup(inner := network(), sgd(inner))
    fabric.save("at.ckpt", state := {"model": model, "optimizer": optimizer})
    fabric.backward(loss_of(model, dataset(4).tensors) * torch.nan)
    fabric.load("at.ckpt", state)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_fabric_and_the_engine_open_each_others_files():
    for saver, reader in ((engine(), real_fabric()), (real_fabric(), engine())):
        model = train(saver, network(), loader())
        saver.save("a.ckpt", {"model": model, "step": 3, "other": "kept"})
        state = {"model": reader.setup(network(seed=1)), "step": 0}
        assert reader.load("a.ckpt", state)["other"] == "kept" and state["step"] == 3
        assert_same_weights(state["model"], model)


def test_bare_weights_load_raw():
    torch.save(network().state_dict(), "bare.pt")
    fabric = engine()
    fabric.load_raw("bare.pt", model := fabric.setup(network(seed=1)))
    assert_same_weights(model, network())


def test_loading_only_weights_leaves_the_generators_alone_and_names_what_is_missing():
    fabric = engine()
    model = fabric.setup(network())
    fabric.save("a.ckpt", {"model": model}, filter={"model": lambda name, _: "bias" in name})
    before = torch.rand(1), torch.get_rng_state()
    fabric.load("a.ckpt", {"model": model}, strict=False)
    assert torch.equal(torch.get_rng_state(), before[1])
    assert list(fabric.load("a.ckpt")["model"]) == ["0.bias", "3.bias"]
    with pytest.raises(CheckpointError, match=r"0\.weight"):
        fabric.load("a.ckpt", {"model": model})
    with pytest.raises(KeyError, match="optimizer"):
        fabric.load("a.ckpt", {"optimizer": sgd(model)})


def test_a_prepared_module_stands_for_the_users():
    class Named(nn.Linear):
        def twice(self, inputs):
            return self(inputs).dtype, 2 * self(inputs)

    original = Named(4, 2)
    model = engine(precision="bf16-mixed").setup(original)
    model.note, inputs = "mine", torch.ones(1, 4)
    model.eval()
    assert (model.module, model.in_features, original.note, original.training) == (original, 4, "mine", False)
    assert [name for name, _ in model.named_parameters()] == list(model.state_dict()) == ["weight", "bias"]
    assert model.twice(inputs)[0] == torch.float32
    model.mark_forward_method("twice")
    assert (model.twice(inputs)[0], model.twice(inputs)[1].dtype) == (torch.bfloat16, torch.float32)
    twin = copy.deepcopy(model)
    assert twin.weight is not model.weight and torch.equal(twin(inputs), model(inputs))
    assert type(pickle.loads(pickle.dumps(engine().setup(nn.Linear(1, 1))))) is nn.Linear


def test_a_loader_can_be_read_inside_its_own_loop():
    batches = engine().setup_dataloaders(DataLoader(range(6), 2))
    seen = [(batch.tolist(), len(list(batches)), batches.batch_idx) for batch in batches]
    assert [entry[:2] for entry in seen] == [([0, 1], 3), ([2, 3], 3), ([4, 5], 3)]
    assert (len(batches), batches.batch_size) == (3, 2)


def test_init_module_and_autocast_follow_the_precision():
    with engine(precision="bf16-true").init_module():
        assert nn.Linear(1, 1).weight.dtype == torch.bfloat16
    with engine(precision="bf16-mixed").autocast():
        assert nn.Linear(1, 1)(torch.ones(1, 1)).dtype == torch.bfloat16


def test_logs_callbacks_and_launch():
    class Noting:
        def on_after_optimizer_step(self, optimizer):
            events.append(type(optimizer).__name__)

        def finished(self, value, mine=None):
            events.append((value, mine))

    def loop(fabric, value):
        train(fabric, network(), loader(8))
        fabric.log("loss", torch.tensor(0.5), step=3)
        fabric.call("finished", value, mine=2, other=3)
        return fabric.all_reduce({"n": 4}, reduce_op="sum")

    events = []
    assert engine(callbacks=Noting(), loggers=CSVLogger(".")).launch(loop, 1) == {"n": 4}
    assert events == ["SGD", (1, 2)] and column("loss") == [(3, 0.5)]


def test_a_signal_is_reported_and_the_handler_is_put_back():
    def loop(fabric):
        before = fabric.stop_requested()
        signal.raise_signal(signal.SIGTERM)
        return before, fabric.stop_requested()

    handler = signal.getsignal(signal.SIGTERM)
    assert engine().launch(loop) == (0, signal.SIGTERM)
    assert signal.getsignal(signal.SIGTERM) == handler


def test_misuse_is_refused():
    fabric = engine()
    model, optimizer = fabric.setup(inner := network(), sgd(inner))
    batches = fabric.setup_dataloaders(loader())
    calls = {
        "module has been set up": partial(fabric.setup, model),
        "optimizer has been set up": partial(fabric.setup_optimizers, optimizer),
        "loader has been set up": partial(fabric.setup_dataloaders, batches),
        "either": partial(fabric.clip_gradients, model, optimizer),
        "several numbers": partial(fabric.log, "x", torch.ones(2)),
        "`launch`": partial(engine(devices=2).setup, network()),
        "plugins": partial(engine, plugins=[object()]),
        "know the optimizer": lambda: engine(precision=16).backward(torch.ones((), requires_grad=True)),
    }
    for message, call in calls.items():
        with pytest.raises(MisconfigurationException, match=message):
            call()
    assert not list(Path().iterdir())


def test_a_users_strategy_overrides_backward_clipping_and_saving_under_both():
    class Mine(accel.strategies.Strategy):
        def backward(self, loss, optimizer, *args, **kwargs):
            super().backward(2 * loss, optimizer, *args, **kwargs)

        def clip_gradients_norm(self, module, optimizer, max_norm, **options):
            return super().clip_gradients_norm(module, optimizer, 4 * max_norm, **options)

        def save_checkpoint(self, checkpoint, filepath, storage_options=None):
            super().save_checkpoint({**checkpoint, "mine": True}, filepath)

    class Doubled(Regression):
        def loss(self, batch):
            return 2 * super().loss(batch)

    expected = plain_fit(Doubled(lambda p: torch.optim.SGD(p, 0.1, 0.9)), loader(), clip=partial(clip_norm, max_norm=1))
    fabric, module = engine(strategy=Mine()), Regression(expected.make_optimizer)
    assert_same_weights(fitted(module, loader(), strategy=Mine(), gradient_clip_val=0.25), expected)
    assert_same_weights(train(fabric, network(), loader(), clip=0.25), expected.net)
    module.trainer.save_checkpoint("trainer.ckpt")
    fabric.save("engine.ckpt", {})
    assert torch.load("trainer.ckpt")["mine"] and torch.load("engine.ckpt")["mine"]
