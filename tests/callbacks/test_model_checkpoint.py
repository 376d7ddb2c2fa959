import math
import os
from datetime import timedelta
from pathlib import Path

import pytest
import torch

from accel import Callback
from accel.callbacks import ModelCheckpoint
from accel.errors import CheckpointError, MisconfigurationException
from tests.callbacks.runs import Scripted, fit, names

DEFAULT = "lightning_logs/version_0/checkpoints"


def steps(folder="c"):
    return sorted(torch.load(path)["global_step"] for path in Path(folder).glob("epoch*.ckpt"))


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({}, "epoch=1-step=8.ckpt"),
        ({"validate": False}, "epoch=1-step=8.ckpt"),
        ({"max_steps": 6}, "epoch=1-step=6.ckpt"),
        ({"max_epochs": 3, "check_val_every_n_epoch": 2}, "epoch=2-step=12.ckpt"),
        ({"val_check_interval": 3}, "epoch=1-step=8.ckpt"),
    ],
)
def test_by_default_the_end_of_the_run_is_kept(arguments, name):
    trainer = fit(**arguments)
    assert names(DEFAULT) == [name]
    saved = torch.load(trainer.checkpoint_callback.best_model_path)["state_dict"]
    torch.testing.assert_close(saved, trainer.lightning_module.state_dict(), rtol=0, atol=0)


def test_without_a_logger_checkpoints_go_under_the_root():
    fit(logger=False, default_root_dir="root")
    assert names("root/checkpoints") == ["epoch=1-step=8.ckpt"]


@pytest.mark.parametrize(("mode", "kept", "best"), [("min", [8, 16], 0.1), ("max", [4, 20], 5)])
def test_the_best_are_kept_and_last_is_really_last(mode, kept, best):
    callback = ModelCheckpoint("c", monitor="score", mode=mode, save_top_k=2, save_last=True)
    fit(callback, model=Scripted([3, 0.1, math.nan, 2, 5, 2.5]), max_epochs=6)
    assert steps() == kept
    assert callback.best_model_score == torch.tensor(best)
    assert sorted(callback.best_k_models) == sorted(map(str, Path("c").resolve().glob("epoch*")))
    assert torch.load("c/last.ckpt")["global_step"] == 24


@pytest.mark.parametrize(
    ("options", "arguments", "saved"),
    [
        ({"every_n_train_steps": 3}, {}, [3, 6]),
        ({"every_n_train_steps": 1}, {"accumulate_grad_batches": 3}, [1, 2, 3, 4]),
        ({"every_n_epochs": 2}, {"max_epochs": 5}, [8, 16]),
        ({"train_time_interval": timedelta(0)}, {"max_steps": 3}, [1, 2, 3]),
        ({"train_time_interval": "00:01:00:00"}, {}, []),
        ({"monitor": "score"}, {"val_check_interval": 2}, [2, 4, 6, 8]),
        ({"monitor": "score"}, {"max_steps": 6}, [4]),
        ({"monitor": "score", "every_n_train_steps": 4}, {}, [4, 8]),
    ],
)
def test_when_it_saves(options, arguments, saved):
    fit(ModelCheckpoint("c", save_top_k=-1, **options), **arguments)
    assert steps() == saved


def test_a_save_by_steps_waits_for_the_score_of_its_own_weights():
    callback = ModelCheckpoint("c", monitor="score", every_n_train_steps=4)
    fit(callback)
    assert (callback.best_model_score, steps()) == (-8, [8])


def test_last_follows_the_steps_before_the_first_score():
    class Look(Callback):
        def on_validation_start(self, trainer, pl_module):
            self.step = torch.load("c/last.ckpt")["global_step"]

    look = Look()
    fit(look, ModelCheckpoint("c", monitor="score", every_n_train_steps=3, save_last=True), max_epochs=1)
    assert look.step == 3
    assert torch.load("c/last.ckpt")["global_step"] == 4


@pytest.mark.skipif(os.name != "posix", reason="needs links")
def test_last_can_be_a_link():
    fit(ModelCheckpoint("c", save_last="link"))
    assert names("c") == ["epoch=1-step=8.ckpt", "last.ckpt"]
    assert os.readlink("c/last.ckpt") == "epoch=1-step=8.ckpt"


@pytest.mark.parametrize(
    ("template", "options", "name"),
    [
        ("{epoch:02d}-{val/loss:.2f}", {}, "epoch=03-val_loss=0.25.ckpt"),
        ("e{epoch}-{val/loss:.1f}", {"auto_insert_metric_name": False}, "e3-0.2.ckpt"),
        ("{../../up}", {}, ".._.._up=1.0.ckpt"),
        ("{a[0].b}-{absent:d}", {}, "a[0].b=2-absent=0.ckpt"),
        ("{epoch}/model", {}, "epoch=3/model.ckpt"),
    ],
)
def test_templates(template, options, name):
    metrics = {"epoch": 3, "val/loss": torch.tensor(0.25), "../../up": 1.0, "a[0].b": 2}
    assert ModelCheckpoint(filename=template, **options).format_checkpoint_name(metrics) == name


def test_a_second_run_overwrites_nothing():
    for _ in range(2):
        fit(ModelCheckpoint("c", filename="best", monitor="score", save_last=True))
    assert names("c") == ["best-v1.ckpt", "best.ckpt", "last-v1.ckpt", "last.ckpt"]


def test_a_resumed_run_remembers_the_best():
    def run(**arguments):
        callback = ModelCheckpoint("c", monitor="score", save_top_k=2, save_last=True)
        fit(callback, model=Scripted([1, 4, 3, 5]), **arguments)
        return callback

    run(max_epochs=2)
    assert run(max_epochs=4, ckpt_path="c/last.ckpt").best_model_score == 1
    assert names("c") == ["epoch=0-step=4.ckpt", "epoch=2-step=12.ckpt", "last.ckpt"]


def test_the_file_that_a_run_resumed_from_is_kept():
    fit()
    fit(max_epochs=3, ckpt_path=f"{DEFAULT}/epoch=1-step=8.ckpt")
    assert steps(DEFAULT) == [8, 12]


def test_a_run_resumed_into_another_folder_deletes_nothing_of_the_first():
    fit(ModelCheckpoint("c", monitor="score", save_last=True))
    with pytest.warns(UserWarning, match="no longer count"):
        fit(ModelCheckpoint("d", monitor="score"), max_epochs=3, ckpt_path="c/last.ckpt")
    assert (steps("c"), steps("d")) == ([8], [12])


@pytest.mark.parametrize("monitor", [None, "score"])
def test_a_failed_save_deletes_nothing_and_leaves_the_record_true(monitor):
    Path("c").mkdir()
    Path("c/epoch=1").write_text("A file where the second checkpoint needs a folder.")
    callback = ModelCheckpoint("c", filename="{epoch}/model", monitor=monitor, save_last=True)
    with pytest.raises(CheckpointError):
        fit(callback)
    assert torch.load(callback.best_model_path)["global_step"] == 4
    assert torch.load(callback.last_model_path)["global_step"] == 4
    assert callback.best_k_models == ({callback.best_model_path: -4} if monitor else {})


def test_a_failed_last_leaves_the_record_true():
    Path("c/last.ckpt/in_the_way").mkdir(parents=True)
    callback = ModelCheckpoint("c", save_last=True, enable_version_counter=False)
    with pytest.raises(CheckpointError):
        fit(callback)
    assert (torch.load(callback.best_model_path)["global_step"], callback.last_model_path) == (4, "")


def test_save_on_exception():
    class Fails(Callback):
        def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
            if trainer.global_step == 6:
                raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        fit(Fails(), ModelCheckpoint("c", save_on_exception=True, save_last=True))
    assert (steps(), torch.load("c/last.ckpt")["global_step"]) == ([4, 6], 6)


def test_weights_only():
    fit(ModelCheckpoint("c", filename="w", save_weights_only=True))
    assert "optimizer_states" not in torch.load("c/w.ckpt")


def test_a_run_that_ends_before_its_first_score_says_so():
    with pytest.warns(UserWarning, match="'score' is not among those logged"):
        fit(ModelCheckpoint("c", monitor="score", save_last=True), max_steps=2)
    assert names("c") == ["last.ckpt"]


def test_a_misspelt_monitor_is_an_error():
    with pytest.raises(MisconfigurationException, match="Did you mean 'score'"):
        fit(ModelCheckpoint(monitor="scoer"))


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "best"},
        {"save_top_k": 2},
        {"save_top_k": -2},
        {"save_last": "yes"},
        {"every_n_epochs": -1},
        {"every_n_train_steps": 0.5},
        {"every_n_epochs": 1, "every_n_train_steps": 1},
        {"train_time_interval": 60},
        {"filename": "{loss:.2q}"},
        {"filename": "{epoch"},
    ],
)
def test_bad_arguments_are_refused_at_once(options):
    with pytest.raises(MisconfigurationException, match=next(iter(options))):
        ModelCheckpoint(**options)


@pytest.mark.parametrize(
    ("options", "arguments", "saved"),
    [
        ({"every_n_train_steps": 2}, {"check_val_every_n_epoch": 2}, [8, 16]),
        ({"every_n_train_steps": 5}, {"val_check_interval": 2}, [6, 10, 16]),
        ({"save_on_train_epoch_end": True}, {"val_check_interval": 3}, [7, 11, 15]),
    ],
)
def test_a_file_is_ranked_only_by_a_score_of_its_own_weights(options, arguments, saved):
    callback = ModelCheckpoint("c", monitor="score", save_top_k=-1, **options)
    fit(callback, max_epochs=4, **arguments)
    assert steps() == saved
    assert {torch.load(path)["global_step"]: -score for path, score in callback.best_k_models.items()} == {
        step: step for step in saved
    }


def test_every_file_holds_the_records_of_all_callbacks():
    callbacks = [
        ModelCheckpoint("c", save_last=True),
        ModelCheckpoint("c", monitor="score"),
        ModelCheckpoint("c", "steps", every_n_epochs=2),
    ]
    fit(*callbacks)
    assert len(names("c")) == 4
    for name in names("c"):
        records = torch.load(f"c/{name}")["callbacks"]
        assert [records[each.state_key]["best_model_path"] for each in callbacks] == [
            each.best_model_path for each in callbacks
        ]
