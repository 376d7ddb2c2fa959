"""`replace_lightning` lasts for the life of a process, so each test starts its own."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import accel
from accel.errors import MisconfigurationException
from tests import toys

needs_lightning = pytest.mark.skipif(not find_spec("lightning"), reason="Lightning is not installed")
PROGRAM = str(Path(__file__).with_name("switched.py"))
SWITCH = ["-m", "accel", "run", "--lightning"]
COMPARED = [
    "stochastic_weight_averaging",
    "resumed_averaging",
    "mixins_and_environment",
    "pruning",
    "spike_and_exception",
    "private_overrides",
    "summary",
    "objects_in_checkpoints",
    "checkpoint_plugins",
    "fabric",
    "endless_loader",
    "finders",
]


def python(*words, folder="."):
    done = subprocess.run([sys.executable, *words], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def results(*words, folder="."):
    python(*words, folder=folder)
    return torch.load(Path(folder, "results.pt"))


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    ours = results(*SWITCH, PROGRAM, *COMPARED, "worker", folder=tmp_path_factory.mktemp("accel"))
    theirs = results(PROGRAM, *COMPARED, folder=tmp_path_factory.mktemp("lightning"))
    assert (ours["home"], theirs["home"]) == ("accel", "lightning")
    return ours, theirs


@pytest.mark.slow
@needs_lightning
@pytest.mark.parametrize("name", COMPARED)
def test_lightning_code_gives_lightnings_result(both, name):
    for result in both:
        assert result[name] and not isinstance(result[name], str), result[name]
    torch.testing.assert_close(both[0][name], both[1][name], rtol=0, atol=1e-6)


@pytest.mark.slow
@needs_lightning
def test_workers_and_ranks_are_switched(both):
    assert both[0]["worker"] is True
    assert results(*SWITCH, PROGRAM, "ranks")["ranks"] == "accel"


@pytest.mark.slow
@needs_lightning
def test_a_request_for_a_gpu_trains_on_the_target():
    devices, on_device, on_cpu = results(*SWITCH, "--simulate", "xpu", "--to", "xpu", PROGRAM, "gpu")["gpu"]
    assert devices == [("simxpu", "cuda")]
    for weights in on_device:
        toys.assert_same_weights(weights, on_cpu, 1e-6)


EVERY_PATH = """
import importlib, sys
import lightning_fabric, pytest, accel
accel.replace_lightning()
accel.replace_lightning()
for api in ("lightning.pytorch", "pytorch_lightning"):
    def get(path):
        module, _, name = f"{api}.{path}".rpartition(".")
        return getattr(importlib.import_module(module), name)
    assert get("Trainer") is get("trainer.trainer.Trainer") is accel.Trainer
    assert get("core.module.LightningModule") is accel.Module
    assert get("callbacks.callback.Callback") is accel.Callback
    assert get("strategies.ddp.DDPStrategy") is accel.strategies.DDPStrategy
    assert get("utilities.exceptions.MisconfigurationException") is accel.utilities.MisconfigurationException
    assert get("core.mixins.HyperparametersMixin") in accel.Module.__mro__
    for part in ("callbacks", "loggers"):
        ours = getattr(accel, part)
        for name in get(f"{part}.__all__"):
            if name in ours.__all__:
                assert get(f"{part}.{name}") is getattr(ours, name), name
            elif name != "NeptuneLogger":
                assert issubclass(get(f"{part}.{name}"), (accel.Callback, accel.loggers.Logger)), name
    assert get("trainer.states.TrainerFn").__module__.startswith(api)
    assert get("trainer.connectors.accelerator_connector._AcceleratorConnector")(accelerator="cpu")._devices_flag == 1
    model = get("demos.boring_classes.BoringModel")()
    accel.Trainer(max_steps=1, accelerator="cpu", logger=get("loggers.logger.DummyLogger")()).fit(model)
assert lightning_fabric.Fabric is sys.modules["lightning"].Fabric is accel.Engine
"""
TOO_LATE = """
import pytest, accel
import library
with pytest.raises(ValueError, match="`library` was imported first, and built Model on Lightning's classes"):
    accel.replace_lightning()
import lightning as L
assert L.Trainer is not accel.Trainer
for call in (
    lambda: accel.Trainer().fit(library.Model()),
    lambda: accel.Trainer(callbacks=L.Callback()),
    lambda: accel.Trainer(logger=L.pytorch.loggers.CSVLogger(".")),
    lambda: accel.Trainer(strategy=L.pytorch.strategies.DDPStrategy()),
    lambda: accel.Trainer().fit(accel.Module(), L.LightningDataModule()),
):
    with pytest.raises((TypeError, ValueError), match="replace_lightning"):
        call()
"""


@pytest.mark.slow
@needs_lightning
@pytest.mark.parametrize("code", [EVERY_PATH, TOO_LATE], ids=["every path", "too late"])
def test_the_call_in_a_program(code):
    Path("library.py").write_text("import lightning\nclass Model(lightning.LightningModule): pass")
    python("-c", code)


@needs_lightning
def test_nothing_is_imported_or_patched_before_it_is_needed(monkeypatch, tmp_path):
    Path("sitecustomize.py").write_text("OWN = True")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{Path(accel.__file__).parents[1]}")
    child = "import sys, sitecustomize, accel.compat.switch as s; print(s.is_on(), sitecustomize.OWN)"
    code = (
        "import subprocess, sys; before = list(sys.meta_path); import accel; assert sys.meta_path == before;"
        "accel.replace_lightning(); assert not {'torch', 'lightning'} & set(sys.modules);"
        f"subprocess.run([sys.executable, '-c', {child!r}])"
    )
    assert python("-c", code).split() == ["True", "True"]


def test_without_lightning_it_says_so(monkeypatch):
    monkeypatch.setattr("accel.compat.switch.find_spec", lambda name: None)
    with pytest.raises(MisconfigurationException, match="no Lightning to replace"):
        accel.replace_lightning()
