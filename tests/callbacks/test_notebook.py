"""Cells in a real kernel."""

import os
import sys
from pathlib import Path

import psutil
import pytest

pytestmark = pytest.mark.slow
jupyter = pytest.importorskip("jupyter_client.manager")
pytest.importorskip("ipykernel")

DEFINITIONS = """
import os, time, torch, accel
from dataclasses import dataclass
from torch.utils.data import DataLoader
from accel.callbacks import LambdaCallback, ModelCheckpoint

SCALE = 2.0
rows = torch.randn(22, 3, generator=torch.Generator().manual_seed(0))

@dataclass
class Prediction:
    value: torch.Tensor

class Model(accel.Module):
    def __init__(self, pause=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.pause, self.sizes = torch.nn.Linear(3, 4), pause, []

    def setup(self, stage):
        if not hasattr(self, "head"):
            self.head = torch.nn.Linear(4, 1)

    def forward(self, batch):
        return self.head(self.body(batch))

    def training_step(self, batch):
        time.sleep(self.pause)
        self.sizes.append(self.trainer.world_size)
        loss = (self(batch) - SCALE).square().mean()
        self.log("loss<b>", loss, prog_bar=True)
        return loss

    def test_step(self, batch):
        self.log("tested", self(batch).mean())

    def predict_step(self, batch):
        return Prediction(self(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)

def trainer_on(devices, **arguments):
    return accel.Trainer(accelerator="cpu", devices=devices, **{"max_epochs": 2, "log_every_n_steps": 1, **arguments})
"""


class Kernel:
    def __init__(self, manager):
        self.manager, self.client = manager, manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(120)

    def run(self, cell, watch=lambda kernel: None, error=None):
        self.drawn, self.printed, errors = [], "", []

        def note(message):
            kind, content = message["msg_type"], message["content"]
            if kind in ("display_data", "update_display_data"):
                self.drawn.append((kind, content["data"]))
            self.printed += content["text"] if kind == "stream" else ""
            if kind == "error":
                errors.append(content)
            watch(self)

        self.client.execute_interactive(cell, output_hook=note, timeout=280)
        assert [each["ename"] for each in errors] == [error] * bool(error), (self.printed, errors)
        return errors[0]["evalue"] if errors else None

    @property
    def ranks(self):
        return psutil.Process(self.manager.provisioner.pid).children(recursive=True)


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    manager = jupyter.KernelManager(ip="127.0.0.1", connection_file=str(folder / "kernel.json"))
    manager.kernel_spec.argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    own = {"PYTHONPATH": str(Path(__file__).parents[2]), "IPYTHONDIR": str(folder / "ipython")}
    manager.start_kernel(cwd=str(folder), env={**os.environ, **own})
    try:
        kernel = Kernel(manager)
        kernel.run(DEFINITIONS)
        yield kernel
        kernel.client.stop_channels()
    finally:
        manager.shutdown_kernel(now=True)


def assert_one_live_bar(kernel):
    assert [kind for kind, _ in kernel.drawn].count("display_data") == 1
    assert len({data["text/html"] for _, data in kernel.drawn}) >= 4
    last = kernel.drawn[-1][1]
    assert last["text/plain"].startswith("Epoch 1/1: 3/3")
    assert '<progress value="3" max="3">' in last["text/html"]
    assert "loss&lt;b&gt;=" in last["text/html"]
    assert "Epoch 0" not in kernel.printed


def test_the_bar_is_redrawn_in_place(kernel):
    kernel.run("trainer_on(1).fit(Model(0.11), DataLoader(rows, 8))")
    assert_one_live_bar(kernel)


def test_two_devices_train_the_notebooks_own_module(kernel):
    kernel.run(
        """
one, two, trainer = Model(), Model(0.11), trainer_on(2, strategy="ddp_notebook", default_root_dir="two")
trainer.fit(two, DataLoader(rows, 4))
"""
    )
    assert_one_live_bar(kernel)
    kernel.run(
        """
alone = trainer_on(1)
alone.fit(one := Model(), DataLoader(rows, 8))
torch.testing.assert_close(two.state_dict(), one.state_dict())
torch.testing.assert_close(trainer.callback_metrics, alone.callback_metrics)
assert (trainer.global_step, trainer.current_epoch, trainer.state.finished, two.sizes) == (6, 2, True, [2] * 6)
assert os.path.isfile(trainer.checkpoint_callback.best_model_path)

torch.testing.assert_close(trainer.test(dataloaders=DataLoader(rows, 4)), alone.test(one, DataLoader(rows, 4)))
assert os.listdir("two/lightning_logs") == ["version_0"]
assert len(open(trainer.log_dir + "/metrics.csv").readlines()) == 1 + 6 + 1
predictions = trainer.predict(two, DataLoader(rows, 4))
assert {type(each) for each in predictions} == {Prediction}
torch.testing.assert_close(torch.cat([each.value for each in predictions]), two(rows))
trainer.save_checkpoint("two.ckpt", weights_only=True)
torch.testing.assert_close(dict(torch.load("two.ckpt")["state_dict"]), dict(two.state_dict()))
"""
    )
    assert not kernel.ranks


def test_a_second_fit_goes_on_with_the_notebooks_optimizer_and_generator(kernel):
    kernel.run(
        """
def fit_twice(batch_size, devices, **arguments):
    class Holding(Model):
        def configure_optimizers(self):
            return [optimizer], [scheduler]

    (model := Holding()).setup("fit")
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    batches = DataLoader(rows, batch_size, shuffle=True, generator=torch.Generator().manual_seed(1))
    for _ in range(2):
        (trainer := trainer_on(devices, max_epochs=1, **arguments)).fit(model, batches)
    return trainer, (model.state_dict(), optimizer.state_dict()["state"], scheduler.get_last_lr())

trainer, found = fit_twice(4, 2, strategy="fsdp")
torch.testing.assert_close(found, fit_twice(8, 1)[1])
trainer.save_checkpoint("later.ckpt")
"""
    )
    assert "this file has only the weights" in kernel.printed
    cell = 'trainer_on(1).fit(Model(), DataLoader(rows, 8), ckpt_path="later.ckpt")'
    assert "holds only weights" in kernel.run(cell, error="CheckpointError")


def test_a_failed_rank_is_an_error_in_the_cell(kernel):
    cell = """
def fail(trainer, module):
    assert trainer.global_rank == 0, "only here"
trainer_on(2, callbacks=[LambdaCallback(on_train_start=fail)]).fit(Model(), DataLoader(rows, 4))
"""
    kernel.run(cell, error="RuntimeError")
    assert 'assert trainer.global_rank == 0, "only here"' in kernel.printed
    assert not kernel.ranks


def test_what_cannot_be_copied_is_refused(kernel):
    message = kernel.run("trainer_on(2).fit(Model(), (row for row in rows))", error="MisconfigurationException")
    assert "generator" in message


def test_an_interrupt_saves_and_returns_the_sharded_weights(kernel):
    sent = []

    def interrupt(kernel):
        if len(kernel.drawn) > 1 and not sent:
            sent.append(True)
            kernel.manager.interrupt_kernel()

    cell = """
model, trainer = Model(0.05), trainer_on(2, strategy="fsdp", max_epochs=-1, callbacks=[ModelCheckpoint("stopped")])
trainer.fit(model, DataLoader(rows, 4))
"""
    kernel.run(cell, interrupt, error="KeyboardInterrupt")
    kernel.run(
        """
saved = torch.load("stopped/interrupted.ckpt")
assert saved["global_step"] == trainer.global_step > 0
torch.testing.assert_close(dict(saved["state_dict"]), dict(model.state_dict()))
"""
    )
    assert not kernel.ranks
