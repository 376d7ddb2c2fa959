import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch

from accel.callbacks import LambdaCallback, ModelCheckpoint
from accel.errors import CheckpointError
from tests.checkpoint.stores import OPTIONS, Model, Store, assert_same_weights, fit, stored


@pytest.fixture(autouse=True)
def _empty_store(monkeypatch):
    monkeypatch.setattr(Store, "objects", {})
    monkeypatch.setenv("ACCEL_STORAGE_RETRY_SECONDS", "0")


def on_put(monkeypatch, action):
    monkeypatch.setattr(Store, "before", staticmethod(lambda request, path: request == "put" and action(path)))


def saver(**options):
    options = {"every_n_train_steps": 3, "background": True, **options}
    return ModelCheckpoint("store://b", "{step}", storage_options=OPTIONS, **options)


def at_step(step, action):
    return LambdaCallback(on_train_batch_start=lambda trainer, *_: action() if trainer.global_step == step else None)


def writes():
    return [thread for thread in threading.enumerate() if thread.name == "accel-checkpoint"]


class Tied(Model):
    def __init__(self):
        super().__init__()
        self.again = self.net[0]
        self.history = []

    def on_train_batch_end(self, *_):
        self.history.append(self.global_step)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["extra"] = {"history": self.history, "view": self.net[0].weight.detach().t()[1:]}


@pytest.mark.parametrize("save_last", [True, "link"])
def test_the_files_are_those_of_a_plain_save(monkeypatch, save_last):
    def run(folder, background):
        options = {"save_last": save_last, "every_n_train_steps": 2, "background": background}
        savers = [ModelCheckpoint(folder, monitor="loss", save_top_k=2, **options)]
        savers.append(
            ModelCheckpoint(folder, "all-{step}", every_n_train_steps=1, save_top_k=-1, background=background)
        )
        fit(Tied(), logger=False, callbacks=savers)
        files = {path.name: torch.load(path) for path in Path(folder).iterdir()}
        keys = ("state_dict", "extra", "global_step")
        return {name: [file["optimizer_states"][0]["state"], *map(file.get, keys)] for name, file in files.items()}

    expected, save = run("plain", False), torch.save
    monkeypatch.setattr(torch, "save", lambda *args, **options: (time.sleep(0.01), save(*args, **options)))
    found = run("background", True)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    weights = found["last.ckpt"][1]
    assert weights["again.weight"].data_ptr() == weights["net.0.weight"].data_ptr()
    assert Path("background/last.ckpt").is_symlink() == (save_last == "link")


def test_training_goes_on_and_the_old_file_stays_until_the_new_one_is_whole(monkeypatch):
    gate, seen = threading.Event(), []
    on_put(monkeypatch, lambda path: "step=6" in path and gate.wait(60))

    def look():
        seen.extend([sorted(Store.objects), len(writes())])
        gate.set()

    fit(logger=False, callbacks=[saver(save_last=True), at_step(7, look)])
    assert seen == [["b/last.ckpt", "b/step=3.ckpt"], 1]
    assert sorted(Store.objects) == ["b/last.ckpt", "b/step=6.ckpt"]
    assert stored("b/last.ckpt")["global_step"] == 8 and not writes()
    assert_same_weights(Model.load_from_checkpoint("store://b/step=6.ckpt"), fit(logger=False, max_steps=6))


def refuse_step_6(path):
    if "step=6" in path:
        raise ConnectionError("gone")


@pytest.mark.parametrize(("options", "last_step"), [({}, 7), ({"max_steps": 6}, 6)])
def test_a_failure_is_raised_at_the_next_step_or_at_the_end(monkeypatch, options, last_step):
    on_put(monkeypatch, refuse_step_6)
    model, callback = Model(), saver()
    with pytest.raises(CheckpointError, match=r"background.*step=6\.ckpt.*gone"):
        fit(model, logger=False, callbacks=[callback, at_step(6, lambda: [x.join() for x in writes()])], **options)
    assert model.global_step == last_step
    assert (list(Store.objects), callback.best_model_path) == (["b/step=3.ckpt"], "store://b/step=3.ckpt")


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_a_signal_waits_for_the_write(monkeypatch):
    on_put(monkeypatch, lambda path: "step=3" in path and time.sleep(0.2))
    with pytest.raises(SystemExit):
        fit(logger=False, callbacks=[saver(), at_step(3, lambda: signal.raise_signal(signal.SIGTERM))])
    assert list(Store.objects) == ["b/step=3.ckpt", "b/interrupted.ckpt"]
    assert_same_weights(fit(logger=False, callbacks=saver(), ckpt_path="last"), fit(logger=False))


def test_an_error_in_training_waits_for_the_write(monkeypatch):
    on_put(monkeypatch, lambda path: time.sleep(0.2))
    with pytest.raises(ZeroDivisionError):
        fit(logger=False, callbacks=[saver(), at_step(3, lambda: 1 / 0)])
    assert stored("b/step=3.ckpt")["global_step"] == 3


def test_an_override_finds_the_file_that_it_has_just_saved():
    class Noting(ModelCheckpoint):
        def _save_checkpoint(self, trainer, filepath):
            super()._save_checkpoint(trainer, filepath)
            steps.append(torch.load(filepath)["global_step"])

    steps = []
    with pytest.warns(UserWarning, match=r"not save in the background, because Noting\._save_checkpoint"):
        fit(logger=False, callbacks=Noting("here", background=True))
    assert steps == [4, 8]


@pytest.mark.slow
@pytest.mark.parametrize("wraps", [False, True])
def test_lightnings_plug_in_turns_it_on(monkeypatch, wraps):
    plugins = pytest.importorskip("lightning.pytorch.plugins.io")
    threads, save = [], torch.save
    monkeypatch.setattr(torch, "save", lambda *a, **k: (threads.append(threading.current_thread().name), save(*a, **k)))
    plugin = plugins.AsyncCheckpointIO(plugins.TorchCheckpointIO() if wraps else None)
    trainer = fit(logger=False, plugins=plugin, callbacks=ModelCheckpoint("here"))
    assert threads == ["accel-checkpoint"] * 2
    assert os.listdir("here") == ["epoch=1-step=8.ckpt"]
    assert_same_weights(Model.load_from_checkpoint(trainer.checkpoint_callback.best_model_path), trainer)
