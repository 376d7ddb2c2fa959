"""What the tests of `compile="step"` share: a CPU that traces without generating code, and runs to compare."""

import pytest
import torch
from torch.testing import assert_close

import accel
from accel import internals
from accel.accelerators import CPUAccelerator
from tests.toys import loader, trainer

needs_whole_steps = pytest.mark.skipif(not internals.traces_backward(), reason="this torch cannot trace backward")


class Tracing(CPUAccelerator):
    """Counts the graphs that it is given, and their calls."""

    def __init__(self):
        super().__init__()
        self.graphs = self.calls = 0

    def compile_backend(self, graph, inputs):
        program = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        self.graphs += 1

        def counted(*args):
            self.calls += 1
            return program(*args)

        return counted


class At(accel.Callback):
    """Calls `change(trainer, module)` before the batch of one optimizer step."""

    def __init__(self, step, change):
        self.step, self.change = step, change

    def on_train_batch_start(self, trainer, module, *_):
        if trainer.global_step == self.step:
            self.change(trainer, module)


def fit(make, size=32, batches=None, ckpt_path=None, **arguments):
    model, run = make(), trainer(**{"max_epochs": 2, **arguments})
    accel.seed_everything(1, verbose=False)
    run.fit(model, batches or loader(size), ckpt_path=ckpt_path)
    return run


def compare(make, tolerance=2e-6, accelerator=None, **arguments):
    """Trains with and without compiling. Returns the compiled run, whose results must be those of the other."""
    torch.compiler.reset()
    eager = fit(make, **arguments)
    compiled = fit(make, compile="step", accelerator=accelerator or Tracing(), **arguments)
    assert_close(results(compiled), results(eager), rtol=tolerance * 10, atol=tolerance)
    return compiled


def results(run):
    module = run.lightning_module
    gradients = [parameter.grad for parameter in module.parameters()]
    states = [optimizer.state_dict()["state"] for optimizer in run.optimizers]
    return module.state_dict(), gradients, states, run.callback_metrics, run.global_step


def fallbacks(run):
    """The Plan's changes to `compile`, but for the choice of backend."""
    return [
        str(change) for change in run.plan.changes if change.subject == "compile" and change.requested != "inductor"
    ]
