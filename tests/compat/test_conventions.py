"""What Lightning's libraries expect of a Trainer and a module, without the switch and without Lightning."""

import copy
import importlib
import io
import os
import pickle
from pathlib import Path

import pytest
import torch

import accel
from accel.callbacks import LambdaCallback, LearningRateMonitor, ModelCheckpoint
from accel.trainer.states import RunningStage, TrainerFn, TrainerStatus
from accel.utilities.exceptions import MisconfigurationException
from tests import toys


class Sized(toys.Validated):
    def __init__(self, width=1, label="default", shape=()):
        super().__init__()
        self.save_hyperparameters()


class Data(accel.DataModule):
    def __init__(self, size=8):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return toys.loader(self.hparams.size)


class Options:
    depth = 3


@pytest.fixture
def saved():
    model, trainer = Sized(2, "saved"), toys.trainer()
    trainer.fit(model, Data(16))
    trainer.save_checkpoint("model.ckpt")
    return model


@pytest.mark.parametrize("prefix", ["accel", "accel.pytorch"])
@pytest.mark.parametrize(
    ("path", "name", "expected"),
    [
        ("callbacks.callback", "Callback", accel.Callback),
        ("callbacks.model_checkpoint", "ModelCheckpoint", ModelCheckpoint),
        ("loggers.logger", "Logger", accel.loggers.Logger),
        ("trainer", "Trainer", accel.Trainer),
        ("trainer.states", "TrainerFn", TrainerFn),
        ("utilities.exceptions", "MisconfigurationException", MisconfigurationException),
        ("utilities.rank_zero", "rank_zero_only", accel.utilities.rank_zero_only),
        ("utilities.types", "LRScheduler", torch.optim.lr_scheduler.LRScheduler),
    ],
)
def test_lightnings_paths_lead_to_the_same_objects(prefix, path, name, expected):
    module = importlib.import_module(f"{prefix}.{path}")
    assert getattr(module, name) is expected
    assert module.__name__ == module.__spec__.name == f"accel.{path}"


def test_accel_pytorch_is_accel():
    import accel.pytorch as pl
    from accel.pytorch.core.module import LightningModule

    assert pl is accel and LightningModule is accel.Module
    with pytest.raises(ModuleNotFoundError, match=r"accel\.pytorch\.absent"):
        importlib.import_module("accel.pytorch.absent")


def test_states_are_enum_members_and_texts():
    seen = []
    watcher = LambdaCallback(on_validation_start=lambda trainer, _: seen.append(trainer.state.stage))
    trainer = toys.trainer(callbacks=watcher)
    assert trainer.state.status is TrainerStatus.INITIALIZING and not trainer.state.stopped
    trainer.fit(toys.Validated(), toys.loader(), toys.loader())
    assert [(stage.name, stage.dataloader_prefix) for stage in seen] == [
        ("SANITY_CHECKING", "val"),
        ("VALIDATING", "val"),
    ]
    assert seen[1] is RunningStage.VALIDATING and trainer.state.fn is TrainerFn.FITTING and trainer.state.stopped
    assert f"{trainer.state.fn}" == str(trainer.state.fn) == trainer.state.fn.value == "fit"


def test_an_open_file_loads_and_is_checked(saved):
    data = Path("model.ckpt").read_bytes()
    toys.assert_same_weights(Sized.load_from_checkpoint(io.BytesIO(data)), saved)
    with open("model.ckpt", "rb") as file:
        assert Data.load_from_checkpoint(file).hparams.size == 16
    with pytest.raises(accel.utilities.CheckpointError, match="truncated"):
        Sized.load_from_checkpoint(io.BytesIO(data[:-50]))
    with open("model.ckpt") as file, pytest.raises(MisconfigurationException, match="'rb'"):
        Sized.load_from_checkpoint(file)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("h.yaml", "width: 1e-3\nshape: !!python/tuple [1, 2]\n"),
        ("h.YML", "\ufeffwidth: 0.001\r\nshape: !!python/tuple\r\n- 1\r\n- 2\r\n"),
        ("h.csv", 'key,value\nwidth,1e-3\nshape,"(1, 2)"\n'),
        ("h.csv", "\ufeffKey;Value\r\nwidth; 0.001\r\n\r\nshape;(1, 2)\r\n"),
    ],
)
def test_an_hparams_file_replaces_the_saved_values(saved, name, text):
    Path(name).write_bytes(text.encode())
    loaded = Sized.load_from_checkpoint("model.ckpt", hparams_file=name)
    assert loaded.hparams == {"width": 0.001, "label": "default", "shape": (1, 2)}
    assert Sized.load_from_checkpoint("model.ckpt", None, name, True, width=7).hparams.width == 7


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("h.yaml", "width: !!python/object/apply:os.getcwd []", "plain values"),
        ("h.yaml", "- 1", "no hyperparameters"),
        ("h.csv", "width,1", "two columns"),
        ("h.json", "{}", "yaml"),
    ],
)
def test_a_bad_hparams_file_is_refused(saved, name, text, message):
    Path(name).write_text(text)
    with pytest.raises(MisconfigurationException, match=message):
        Sized.load_from_checkpoint("model.ckpt", hparams_file=name)


def test_both_positional_orders_work(saved):
    class Larger(Sized):
        def configure_model(self):
            self.extra = torch.nn.Linear(1, 1)

    Path("h.yaml").write_text("size: 3")
    with pytest.raises(RuntimeError, match="extra"):
        Larger.load_from_checkpoint("model.ckpt", "cpu", True, False)
    for arguments in [(False, True), (None, False, True)]:
        toys.assert_same_weights(Larger.load_from_checkpoint("model.ckpt", "cpu", *arguments).net, saved.net)
    assert Data.load_from_checkpoint("model.ckpt", False).hparams.size == 16
    assert Data.load_from_checkpoint("model.ckpt", "cpu", "h.yaml").hparams.size == 3


def test_a_hook_can_put_back_an_ignored_argument():
    class Model(toys.Regression):
        def __init__(self, width, label=None):
            super().__init__()
            self.save_hyperparameters(ignore="label")
            self.label = label

        def on_save_checkpoint(self, checkpoint):
            checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY]["label"] = self.label

    trainer = toys.trainer()
    trainer.strategy.connect(model := Model(1, "kept"))
    assert trainer.lightning_module is model
    trainer.save_checkpoint("model.ckpt")
    assert Model.load_from_checkpoint("model.ckpt").label == "kept"


@pytest.mark.filterwarnings("ignore:.*loads only with")
def test_safe_globals_are_honoured_and_left_as_they_were():
    trainer = toys.trainer()
    trainer.strategy.connect(Sized(Options()))
    trainer.save_checkpoint("ours.ckpt")
    torch.save({"state_dict": Sized().state_dict(), "hyper_parameters": {"width": Options()}}, "theirs.ckpt")
    with torch.serialization.safe_globals([Options]):
        for name in ("ours.ckpt", "theirs.ckpt"):
            assert Sized.load_from_checkpoint(name).hparams.width.depth == 3
        assert Options in torch.serialization.get_safe_globals()
    with pytest.raises(accel.utilities.CheckpointError, match="Options"):
        Sized.load_from_checkpoint("theirs.ckpt")


class Reversed:
    """Stores each file backwards, so that only it can read them."""

    def __init__(self):
        self.options, self.removed = [], []

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        torch.save(checkpoint, buffer := io.BytesIO())
        Path(path).write_bytes(buffer.getvalue()[::-1])
        self.options.append(storage_options)

    def load_checkpoint(self, path, map_location=None):
        return torch.load(io.BytesIO(Path(path).read_bytes()[::-1]))

    def remove_checkpoint(self, path):
        os.remove(path)
        self.removed.append(Path(path).name)


@pytest.mark.parametrize("asked", ["epoch=1-step=10.ckpt", "last"])
def test_a_checkpoint_io_writes_reads_and_removes(asked):
    def fit(epochs, ckpt_path=None):
        saver = ModelCheckpoint(".")
        trainer = toys.trainer(max_epochs=epochs, plugins=[plugin], callbacks=saver, enable_checkpointing=True)
        trainer.fit(toys.Regression(), toys.loader(shuffle=True), ckpt_path=ckpt_path)
        return trainer

    plugin = Reversed()
    fit(2).save_checkpoint("other.bin", storage_options={"a": 1})
    assert plugin.removed == ["epoch=0-step=5.ckpt"] and plugin.options[-1] == {"a": 1}
    plugin.options.clear()
    resumed = fit(3, asked).lightning_module
    assert len(plugin.options) == 1
    toys.assert_same_weights(resumed, toys.fitted(toys.Regression(), toys.loader(shuffle=True), max_epochs=3))


def test_other_plugins_are_refused():
    with pytest.raises(MisconfigurationException, match="only a CheckpointIO"):
        toys.trainer(plugins=[object()])
    with pytest.raises(MisconfigurationException, match="Keep one"):
        toys.trainer(plugins=[Reversed(), Reversed()])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda trainer: pickle.loads(pickle.dumps(trainer))])
@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_a_trainer_is_copied_after_fit_and_goes_on(duplicate, precision):
    trainer = accel.Trainer(accelerator="cpu", max_epochs=1, precision=precision, callbacks=LearningRateMonitor())
    trainer.fit(toys.Validated(), toys.loader(), toys.loader())
    twin = duplicate(trainer)
    assert twin.global_step == 5 and twin.callback_metrics == trainer.callback_metrics
    assert twin.num_val_batches == []
    with pytest.warns(UserWarning, match="not exact"):
        twin.save_checkpoint("twin.ckpt")
    for each in (trainer, twin):
        each.max_epochs = 2
        each.fit(each.lightning_module, toys.loader(), toys.loader())
    assert twin.lightning_module is not trainer.lightning_module
    toys.assert_same_weights(twin.lightning_module, trainer.lightning_module)


@pytest.mark.parametrize(("asked", "devices"), [("gpu", -1), ("cuda", [0]), ("auto", 1)])
def test_a_migration_takes_a_request_for_a_gpu(asked, devices):
    with accel.migrate("cpu"):
        plan = toys.trainer(accelerator=asked, devices=devices).plan
    assert plan.devices == ("cpu",)
    assert [(change.requested, change.used) for change in plan.changes] == [(asked, "cpu")] * (asked != "auto")
