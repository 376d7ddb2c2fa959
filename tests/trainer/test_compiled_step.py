"""`compile="step"` against the same run without it. Tracing takes seconds, so most of these are slow."""

import gc
import random
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW, RMSprop
from torch.testing import assert_close

import accel
from accel import internals
from accel.utilities import MisconfigurationException
from tests.toys import Regression, dataset, trainer
from tests.trainer.compiling import At, Tracing, compare, fallbacks, fit, needs_whole_steps, results

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("error:training_step made gradients")


def noisy():
    return nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.3))


class Everything(Regression):
    def __init__(self, fades=False):
        super().__init__(middle=noisy)
        self.fades = fades
        self.net[0].bias = None  # Before batch norm its gradient is rounding noise, which Adam magnifies.
        self.unused = nn.Parameter(torch.ones(2))
        self.scale = 1.0

    def on_train_batch_start(self, *_):
        if self.fades:
            self.scale = 0.93**self.global_step

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch) * self.scale * (1 + self.global_step / 10 + self.current_epoch + batch_idx)
        self.log("loss", loss, on_epoch=True)
        self.log("before_update", self.net[3].bias[0])
        return {"loss": loss, "more": [loss * 2]}

    def configure_optimizers(self):
        rest = [*self.net[1:].parameters(), self.unused]
        optimizer = AdamW([{"params": self.net[0].parameters(), "weight_decay": 0.3}, {"params": rest}])
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.02, 0.01], total_steps=20)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Small(Regression):
    def __init__(self, optimizer=partial(SGD, lr=0.1, momentum=0.9)):  # noqa: B008
        super().__init__(optimizer)
        self.net = nn.Sequential(nn.Linear(4, 3, bias=False), nn.Dropout(0.2), nn.Linear(3, 2, bias=False))
        self.scale, self.count, self.squares = 1.0, 1, False

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch) * self.scale / self.count
        return loss**2 if self.squares else loss


def small(**methods):
    return type("Custom", (Small,), methods)


@pytest.mark.parametrize("value", ["steps", "true", 1, None])
def test_an_unknown_value_is_refused(value):
    for make in (accel.Trainer, accel.Engine):
        with pytest.raises(MisconfigurationException, match="'step'"):
            make(compile=value)


def test_without_a_compiler_the_run_is_eager(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    run = compare(Small, tolerance=0, accelerator="cpu")
    assert run.plan.compile_backend is None
    assert "'no-such-compiler' is missing" in fallbacks(run)[0]


@pytest.mark.parametrize(
    ("arguments", "reason"), [({"devices": 2}, "ddp strategy"), ({"precision": "16-mixed"}, "loss scaler")]
)
def test_the_plan_knows_of_ranks_and_scalers_before_the_run(arguments, reason):
    class Half(Tracing):
        def dtype_substitute(self, dtype, device):
            return None

    (change,) = fallbacks(trainer(accelerator=Half(), compile="step", **arguments))
    assert reason in change


@needs_whole_steps
def test_a_step_is_one_call_of_one_program():
    run = compare(Small)
    assert (run.accelerator.graphs, run.accelerator.calls, fallbacks(run)) == (1, 8, [])


@slow
@needs_whole_steps
def test_all_features_together_compile_once_for_each_shape():
    run = compare(Everything, size=37, max_epochs=3, gradient_clip_val=0.5)
    assert (run.accelerator.graphs, run.accelerator.calls, fallbacks(run)) == (2, 15, [])


@slow
@needs_whole_steps
@pytest.mark.parametrize(
    ("optimizer", "arguments"),
    [
        (partial(SGD, lr=0.1), {"gradient_clip_val": 0.05, "gradient_clip_algorithm": "value"}),
        (partial(SGD, lr=0.1, momentum=0.8, nesterov=True, weight_decay=0.1), {"precision": "64-true"}),
        (partial(SGD, lr=0.01, momentum=0.8, dampening=0.5, maximize=True), {}),
        (partial(Adam, lr=0.1, weight_decay=0.1, amsgrad=True, betas=(0.0, 0.5), eps=0.01), {}),
        (partial(AdamW, lr=torch.tensor(0.05), maximize=True), {"fused_optimizers": False}),
        (AdamW, {"precision": "bf16-mixed"}),
    ],
)
def test_the_update_is_the_stock_optimizers(optimizer, arguments):
    run = compare(partial(Small, optimizer), **arguments)
    assert (run.accelerator.calls, fallbacks(run)) == (8, [])


@slow
@needs_whole_steps
@pytest.mark.parametrize("accumulate", [1, 3])
def test_weights_and_accumulation(accumulate):
    def training_step(self, batch):
        weight = (batch[1][:, 0] > 0.8).sum()
        return {"loss": self.loss(batch) * weight / weight, "weight": weight}

    weights = (dataset(32).tensors[1][:, 0] > 0.8).reshape(8, 4).sum(1).tolist()
    assert 0 in weights and len(set(weights)) > 2
    batches = torch.utils.data.DataLoader(dataset(32), batch_size=4)
    make = partial(small(training_step=training_step), AdamW)
    run = compare(make, batches=batches, accumulate_grad_batches=accumulate, gradient_clip_val=0.1)
    assert (run.accelerator.graphs, fallbacks(run)) == (2, [])


@slow
@needs_whole_steps
def test_a_resumed_window_keeps_its_gradients_when_the_accumulation_falls_to_one():
    class Saver(accel.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if batch_idx == 0:
                trainer.save_checkpoint("inside.ckpt")

    fit(Small, accumulate_grad_batches=3, max_epochs=1, callbacks=[Saver()])
    assert not fallbacks(compare(Small, ckpt_path="inside.ckpt", max_epochs=1))


def set_option(**options):
    return lambda trainer, module: trainer.optimizers[0].param_groups[0].update(options)


def add_group(trainer, module):
    module.net.append(nn.Linear(2, 2))
    trainer.optimizers[0].add_param_group({"params": module.net[-1].parameters(), "lr": 0.01})


CHANGES = {
    "a float": lambda trainer, module: setattr(module, "scale", 0.3),
    "a switch": lambda trainer, module: setattr(module, "squares", True),
    "a frozen layer": lambda trainer, module: module.net[0].requires_grad_(False),
    "eval mode": lambda trainer, module: module.net[1].eval(),
    "a dropout rate": lambda trainer, module: setattr(module.net[1], "p", 0.6),
    "a forward hook": lambda trainer, module: module.net[0].register_forward_hook(lambda layer, x, y: y * 2),
    "new weights": lambda trainer, module: setattr(module.net[0].weight, "data", torch.ones(3, 4)),
    "numbers of a group": set_option(lr=0.01, momentum=0.5, weight_decay=0.2),
    "a switch of a group": set_option(nesterov=True),
    "a cleared state": lambda trainer, module: trainer.optimizers[0].state.clear(),
    "an added group": add_group,
    "another optimizer": lambda trainer, module: setattr(trainer, "optimizers", [Adam(module.parameters(), lr=0.1)]),
    "clipping": lambda trainer, module: setattr(trainer, "gradient_clip_val", 0.01),
    "accumulation": lambda trainer, module: setattr(trainer, "accumulate_grad_batches", 2),
}


@slow
@needs_whole_steps
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_in_mid_run_takes_effect(name):
    run = compare(Small, callbacks=[At(4, CHANGES[name])])
    assert not fallbacks(run)
    assert run.accelerator.graphs <= (3 if name == "accumulation" else 1 if name == "numbers of a group" else 2)
    assert not torch.allclose(run.lightning_module.net[2].weight, fit(Small).lightning_module.net[2].weight)


@slow
@needs_whole_steps
def test_values_that_change_at_every_step_become_inputs():
    def training_step(self, batch):
        self.count += 1
        self.log("lr", self.trainer.optimizers[0].param_groups[0]["lr"])
        return self.loss(batch) * self.scale / self.count * random.uniform(1, 2)

    def on_train_batch_end(self, *_):
        self.scale *= 0.9
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.9

    run = compare(small(training_step=training_step, on_train_batch_end=on_train_batch_end), max_epochs=3)
    assert run.accelerator.graphs <= 3 and not fallbacks(run)


@slow
@needs_whole_steps
def test_a_step_that_never_settles_stops_compiling():
    def training_step(self, batch):
        self.log(f"loss {self.name}", loss := self.loss(batch))
        return loss

    def on_train_batch_start(self, *_):
        self.name = str(self.global_step)

    make = partial(small(training_step=training_step, on_train_batch_start=on_train_batch_start), SGD)
    run = compare(make, max_epochs=3)
    assert run.accelerator.graphs == 5 and "a program each (self.name == " in fallbacks(run)[0]


@slow
@needs_whole_steps
def test_each_gradient_is_a_tensor_of_its_own():
    class Summed(Small):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.third = (nn.Parameter(torch.ones(8, 2)) for _ in range(3))

        def training_step(self, batch):
            return (self(batch[0]) + (self.first + self.second)).square().mean() + self.third.sum()

        def on_train_batch_end(self, *_):
            self.first.grad *= 2
            self.third.grad *= 2

    assert not fallbacks(compare(Summed))


@slow
def test_a_finished_run_does_not_keep_its_weights_in_memory():
    weights = weakref.ref(fit(Small, compile="step", accelerator=Tracing()).lightning_module.net[0].weight)
    gc.collect()
    gc.collect()  # The first collection frees the programs.
    assert weights() is None


@slow
@needs_whole_steps
def test_a_skipped_batch_and_second_derivatives():
    def training_step(self, batch, batch_idx):
        if batch_idx == 2:
            return None
        inputs = batch[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(self(inputs).tanh().sum(), inputs, create_graph=True)
        return slope.square().sum()

    assert not fallbacks(compare(small(training_step=training_step)))


def halve_gradients(self, *_):
    for parameter in self.parameters():
        parameter.grad /= 2


def patch_step(trainer, module):
    step = trainer.optimizers[0].step
    trainer.optimizers[0].step = lambda: [step(), step()][0]


def observe_step(trainer, module):
    trainer.optimizers[0].register_step_pre_hook(lambda *_: halve_gradients(module))


def hook_gradient(trainer, module):
    module.net[0].weight.register_hook(torch.neg)


def branching(self, batch):
    loss = self.loss(batch)
    return loss * 2 if loss > 1 else loss


def with_numpy(self, batch):
    return self.loss(batch) * np.random.rand()


def by_hand(self, batch):
    self.optimizers().zero_grad()
    self.manual_backward(self.loss(batch))
    self.optimizers().step()


def physics(self, batch):
    inputs = batch[0].clone().requires_grad_()
    outputs = self(inputs).tanh()
    (slope,) = torch.autograd.grad(outputs.sum(), inputs, create_graph=True)
    return F.mse_loss(slope, batch[0]) * (2 if outputs.sum() > 0 else 1)


def editing(edit, optimizer=partial(SGD, lr=0.1, momentum=0.9)):  # noqa: B008
    """A step that calls `edit(trainer, module)` at one batch."""

    def training_step(self, batch):
        if self.trainer.is_last_batch:
            edit(self.trainer, self)
        return self.loss(batch)

    return partial(small(training_step=training_step), optimizer)


@slow
@needs_whole_steps
@pytest.mark.parametrize(
    "make",
    [
        editing(set_option(lr=0.5)),
        editing(CHANGES["clipping"]),
        editing(CHANGES["a cleared state"]),
        editing(lambda run, _: run.optimizers[0].param_groups[0]["lr"].mul_(3), lambda p: SGD(p, torch.tensor(0.1))),
    ],
)
def test_the_update_follows_what_the_step_itself_changes(make):
    (change,) = fallbacks(compare(make, max_epochs=1))
    assert "training_step changes the optimizer" in change


@slow
@needs_whole_steps
@pytest.mark.parametrize("optimizer", [SGD, Adam])
def test_an_infinite_weight_stays_so(optimizer):
    class Masked(Small):
        def __init__(self):
            super().__init__(optimizer)
            self.mask = nn.Parameter(torch.tensor([0, -torch.inf]))

        def training_step(self, batch):
            return (self(batch[0]) + self.mask).logsumexp(1).mean()

    assert not fallbacks(compare(Masked))


@slow
def test_a_step_reads_what_it_has_just_logged():
    def training_step(self, batch):
        self.log("loss", loss := self.loss(batch))
        return loss / self.trainer.callback_metrics["loss"]

    compare(small(training_step=training_step), size=24, max_epochs=1)


def with_own_generator():
    def training_step(self, batch):
        return self.loss(batch) * self.generator.random()

    return small(training_step=training_step, generator=random.Random(0))()


def freezing(self, batch, batch_idx):
    self.net[0].requires_grad_(batch_idx != 2)
    return self.loss(batch)


OBSTACLES = {
    "puts a hook": (editing(hook_gradient), {"max_epochs": 1, "size": 64}),
    "the step is not one graph (test_compiled_step.py:": (with_own_generator, {}),
    "RMSprop is none of": (partial(Small, RMSprop), {}),
    "on_before_optimizer_step": (small(on_before_optimizer_step=halve_gradients), {}),
    "on_after_backward": (small(on_after_backward=halve_gradients), {}),
    "backward takes part": (small(backward=lambda self, loss: (loss * 3).backward()), {}),
    "is patched": (Small, {"callbacks": [At(3, patch_step)]}),
    "watches the optimizer": (Small, {"callbacks": [At(3, observe_step)]}),
    "a hook on its gradient": (Small, {"callbacks": [At(3, hook_gradient)]}),
    "not in the optimizer": (partial(Small, lambda parameters: SGD(list(parameters)[1:], lr=0.1)), {}),
    "one graph (test_compiled_step.py:": (small(training_step=branching), {}),
    "is not one graph": (small(training_step=with_numpy), {}),
    "manual optimization": (small(training_step=by_hand, automatic_optimization=False), {}),
    "second derivatives": (small(training_step=physics), {}),
    "detect_anomaly": (Small, {"detect_anomaly": True}),
}


@slow
@needs_whole_steps
@pytest.mark.filterwarnings("ignore:Anomaly Detection")
@pytest.mark.parametrize("reason", OBSTACLES)
def test_what_cannot_be_captured_still_happens_and_the_plan_says_why(reason):
    make, arguments = OBSTACLES[reason]
    run = compare(make, **arguments)
    (change,) = fallbacks(run)
    assert reason in change
    assert (run.accelerator.calls >= 8) != ("-> nothing" in change)


@slow
def test_a_step_that_dynamo_fails_on_still_runs():
    assert fallbacks(compare(small(training_step=freezing), max_epochs=1))


@slow
@needs_whole_steps
def test_a_backward_pass_inside_the_step_is_still_refused():
    def training_step(self, batch):
        self.loss(batch).backward()
        return self.loss(batch)

    with pytest.raises(MisconfigurationException, match="spoils accumulated gradients"):
        fit(small(training_step=training_step), compile="step", accelerator=Tracing(), accumulate_grad_batches=2)


@slow
def test_a_backend_that_fails_leaves_the_step_eager():
    class Broken(Tracing):
        def compile_backend(self, graph, inputs):
            raise OSError("the disk is full")

    assert "the disk is full" in fallbacks(compare(Small, accelerator=Broken()))[-1]


@slow
def test_a_torch_that_cannot_trace_backward_compiles_the_forward_pass(monkeypatch):
    monkeypatch.setattr(internals, "traces_backward", lambda: False)
    run = compare(Small)
    assert run.accelerator.calls == 8 and "cannot trace a backward pass" in fallbacks(run)[0]


@slow
@needs_whole_steps
def test_batches_of_many_shapes_end_in_one_program():
    inputs, targets = dataset(16).tensors
    run = compare(partial(Small, SGD), batches=[(inputs[:n], targets[:n]) for n in range(5, 16)], max_epochs=1)
    assert run.accelerator.graphs <= 6 and "one for any shape" in fallbacks(run)[0]


@slow
@needs_whole_steps
def test_the_engine_compiles_the_forward_pass():
    engine = accel.Engine(accelerator=Tracing(), compile="step")
    layer, inputs = nn.Linear(4, 2), torch.randn(3, 4)
    assert_close(engine.setup(layer)(inputs), layer(inputs))
    assert engine.accelerator.calls == 1 and "your loop" in fallbacks(engine)[0]


@slow
@needs_whole_steps
def test_inductor_follows_the_eager_run_and_resumes_exactly():
    path = "step_3.ckpt"

    class Saver(accel.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 3:
                trainer.save_checkpoint(path)

    make = partial(Everything, fades=True)
    whole = compare(make, tolerance=2e-5, accelerator="cpu", gradient_clip_val=0.5, callbacks=[Saver()])
    assert not fallbacks(whole)
    resumed = fit(make, compile="step", ckpt_path=path, gradient_clip_val=0.5)
    assert_close(results(resumed), results(whole), rtol=0, atol=0)

    stock = Everything().configure_optimizers()["optimizer"]
    saved = torch.load(path, weights_only=True)["optimizer_states"][0]
    assert not any(vars(tensor) for state in saved["state"].values() for tensor in state.values())
    stock.load_state_dict(saved)
    assert [state["step"] for state in stock.state.values()] == [3] * 5
