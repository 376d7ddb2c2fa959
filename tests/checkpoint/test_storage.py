import os
import shutil
import signal
import threading
import time
import traceback
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import fsspec
import numpy as np
import pytest
import torch
import yaml
from fsspec.implementations.memory import MemoryFileSystem

import accel
from accel.callbacks import LambdaCallback, ModelCheckpoint
from accel.checkpoint import storage, times
from accel.checkpoint.files import newest_checkpoint, write_checkpoint
from accel.cli import main
from accel.compat.checkpoint_io import Files
from accel.errors import CheckpointError, MisconfigurationException
from accel.loggers import CSVLogger
from tests.checkpoint.stores import DATA, OPTIONS, SECRET, Model, Store, assert_same_weights, fit, stored

ROOT = {"default_root_dir": "store://b/run", "storage_options": OPTIONS}
LOGS = "b/run/lightning_logs/version_0"


@pytest.fixture(autouse=True)
def _empty_store(monkeypatch):
    monkeypatch.setattr(Store, "objects", {})
    monkeypatch.setattr(storage, "_options", {})
    monkeypatch.setattr(times, "_latest", {})
    monkeypatch.setenv("ACCEL_STORAGE_RETRY_SECONDS", "0")


def fail(monkeypatch, when, times=10**9):
    failures = []

    def before(request, path):
        if when(request, path) and len(failures) < times:
            failures.append(path)
            raise ConnectionError(f"lost https://host/{path}?Signature=abcdef with {SECRET}")

    monkeypatch.setattr(Store, "before", staticmethod(before))
    return failures


def test_a_stopped_run_goes_on_from_the_store_and_leaves_nothing_here():
    def stop(trainer, *_):
        if trainer.global_step == 5:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit):
        fit(max_epochs=3, callbacks=LambdaCallback(on_train_batch_start=stop), **ROOT)
    resumed = fit(max_epochs=3, ckpt_path="last", **ROOT)
    assert resumed.ckpt_path == f"store://{LOGS}/checkpoints/interrupted.ckpt"
    assert os.listdir() == []
    assert sorted(name.removeprefix(LOGS) for name in Store.objects) == [
        "/.run_id",
        "/checkpoints/epoch=2-step=12.ckpt",
        "/checkpoints/interrupted.ckpt",
        "/hparams.yaml",
        "/metrics.csv",
    ]
    plain = fit(max_epochs=3)
    assert_same_weights(resumed, plain)
    assert Store.objects[f"{LOGS}/metrics.csv"] == Path(plain.log_dir, "metrics.csv").read_bytes()
    assert_same_weights(Model.load_from_checkpoint(resumed.checkpoint_callback.best_model_path), plain)
    assert fit(max_epochs=1, **ROOT).log_dir == "store://b/run/lightning_logs/version_1"


def test_going_back_sets_the_later_rows_aside_in_the_store():
    fit(callbacks=ModelCheckpoint(save_top_k=-1), **ROOT)
    whole = Store.objects[f"{LOGS}/metrics.csv"]
    fit(ckpt_path=f"store://{LOGS}/checkpoints/epoch=0-step=4.ckpt", **ROOT)
    assert Store.objects[f"{LOGS}/metrics.csv"] == whole
    assert len(Store.objects[f"{LOGS}/metrics.csv.dropped-1"].splitlines()) == 1 + 4


def test_last_goes_by_the_recorded_time():
    longer = fit(logger=False, callbacks=ModelCheckpoint("a"))
    newer = fit(logger=False, max_epochs=1, callbacks=ModelCheckpoint("b"))
    os.utime(newer.checkpoint_callback.best_model_path, (1, 1))
    assert fit(logger=False, ckpt_path="last", enable_checkpointing=False).ckpt_path.endswith("step=4.ckpt")
    for name, trainer in (("a", newer), ("z", longer)):
        Store.objects[f"b/run/{name}.ckpt"] = Path(trainer.checkpoint_callback.best_model_path).read_bytes()
    Store.objects["b/run/format_1.ckpt"] = Path(__file__).with_name("format_1.ckpt").read_bytes()
    Store.objects["b/run/cut.ckpt"] = Store.objects["b/run/a.ckpt"][:2000]
    Store.objects["b/run/unfinished.ckpt/__0_0.0123456789ab.distcp"] = b"shard"
    assert fit(logger=False, ckpt_path="last", **ROOT).ckpt_path == "store://b/run/a.ckpt"


@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize("root", [ROOT, {"default_root_dir": "run"}], ids=["store", "local"])
def test_last_goes_on_though_the_host_before_had_a_clock_that_was_ahead(root, by_name):
    with mock.patch("time.time_ns", return_value=time.time_ns() + 3600 * 10**9):
        first = fit(max_epochs=1, **root).checkpoint_callback.best_model_path
    fit(ckpt_path=first if by_name else "last", **root)
    assert fit(ckpt_path="last", **root).ckpt_path.endswith("step=8.ckpt")
    times._latest.clear()  # As in the next job.
    fit(ckpt_path="last", max_epochs=3, **root)
    assert fit(ckpt_path="last", **root).ckpt_path.endswith("step=12.ckpt")


def test_last_does_not_take_a_copied_format_1_file_for_a_new_one():
    def last():
        return newest_checkpoint("run").name

    day, saved = 86400, time.time() - 30 * 86400
    with mock.patch("time.time_ns", return_value=int(saved * 1e9)):
        write_checkpoint({"state_dict": {}, "optimizer_states": [], "global_step": 10**6}, "run/further.ckpt")
    shutil.copy(Path(__file__).with_name("format_1.ckpt"), "run/old.ckpt")
    assert last() == "further.ckpt"
    os.utime("run/further.ckpt", (saved + 1, saved + 1))  # No copy, so the other file did come later.
    assert last() == "old.ckpt"
    os.utime("run/further.ckpt", (saved + day, saved + day))  # A copy, but from long before the other file came.
    assert last() == "old.ckpt"


def test_last_takes_the_edited_copy_of_a_file():
    path = fit(logger=False, callbacks=ModelCheckpoint("run")).checkpoint_callback.best_model_path
    os.utime(path, (1, 1))
    torch.save({**torch.load(path), "note": "mended"}, "run/a.ckpt")
    assert newest_checkpoint("run") == Path("run/a.ckpt")


def test_last_goes_by_the_recorded_time_under_a_plug_in():
    options = {"logger": False, "plugins": Files()}
    fit(callbacks=ModelCheckpoint("run", save_top_k=-1), **options)
    os.utime("run/epoch=1-step=8.ckpt", (1, 1))
    assert fit(callbacks=ModelCheckpoint("run"), ckpt_path="last", **options).ckpt_path.endswith("step=8.ckpt")


@pytest.mark.parametrize("name", ["format_1.ckpt", "format_1_sharded.ckpt"])
def test_format_1_is_found_and_opens_in_a_store(name):
    from accel.checkpoint.files import newest_checkpoint
    from tests.checkpoint.test_formats import Model

    source = Path(__file__).with_name(name)
    for file in source.iterdir() if source.is_dir() else [source]:
        Store.objects[f"b/{file.relative_to(source.parent).as_posix()}"] = file.read_bytes()
    loaded = Model.load_from_checkpoint(f"store://b/{name}", storage_options=OPTIONS)
    assert_same_weights(loaded, Model.load_from_checkpoint(source))
    assert str(newest_checkpoint(storage.any_path("store://b", OPTIONS))) == f"store://b/{name}"


def test_passing_errors_are_retried(monkeypatch, capsys):
    monkeypatch.setenv("ACCEL_STORAGE_RETRY_SECONDS", "30")
    failures = fail(monkeypatch, lambda request, path: request == "put" and path.endswith(".ckpt"), times=1)
    fit(max_epochs=1, **ROOT)
    assert stored(failures[0])["global_step"] == 4
    said = capsys.readouterr().err
    assert "Trying again" in said and SECRET not in said and "abcdef" not in said


def test_a_lasting_error_keeps_the_old_checkpoint_and_names_no_secret(monkeypatch):
    fail(monkeypatch, lambda request, path: request == "put" and "step=8" in path)
    with pytest.raises(CheckpointError, match=r"step=8\.ckpt.*ConnectionError") as caught:
        fit(**ROOT)
    assert stored(f"{LOGS}/checkpoints/epoch=0-step=4.ckpt")["global_step"] == 4
    text = "".join(traceback.format_exception(caught.value))
    assert SECRET not in text and "abcdef" not in text


@pytest.mark.parametrize("kind", ["ls", "get"])
def test_an_outage_is_not_taken_for_an_empty_folder_or_for_damage(monkeypatch, kind):
    fit(max_epochs=1, **ROOT)
    fail(monkeypatch, lambda request, path: request == kind)
    with pytest.raises(CheckpointError, match="Could not look for the last checkpoint"):
        fit(ckpt_path="last", **ROOT)


def test_a_log_that_cannot_be_uploaded_costs_nothing(monkeypatch):
    fail(monkeypatch, lambda request, path: request == "put" and path.endswith(".csv"))
    with pytest.warns(UserWarning, match="lacks its end") as caught:
        assert fit(**ROOT).global_step == 8
    kept = Path(str(caught[-1].message).rpartition(" ")[2].rstrip("."))
    assert len((kept / "metrics.csv").read_text().splitlines()) == 1 + 8
    shutil.rmtree(kept)


def test_closing_a_log_in_an_outage_waits_out_the_retries_once(monkeypatch, capsys):
    monkeypatch.setenv("ACCEL_STORAGE_RETRY_SECONDS", "0.01")
    is_sending, is_closing, shutdown = threading.Event(), threading.Event(), ThreadPoolExecutor.shutdown
    monkeypatch.setattr(ThreadPoolExecutor, "shutdown", lambda *a, **k: (is_closing.set(), shutdown(*a, **k)))
    logger = CSVLogger("store://b", storage_options=OPTIONS)
    logger.log_metrics({"loss": 1.0}, 0)
    fail(monkeypatch, lambda request, path: path.endswith(".csv") and request == "put" and hangs())

    def hangs():
        is_sending.set()
        return is_closing.wait(60)

    logger.save()
    assert is_sending.wait(60)
    with pytest.warns(UserWarning) as caught:
        logger.finalize("failed")
    assert capsys.readouterr().err.count("Trying again") == 1
    shutil.rmtree(str(caught[-1].message).rpartition("All of it is in ")[2].rstrip("."))


def test_a_log_catches_up_after_an_outage_from_its_first_row_on(monkeypatch):
    is_down = []
    fail(monkeypatch, lambda request, path: is_down)
    outage = LambdaCallback(on_train_start=lambda *_: is_down.append(1), on_train_end=lambda *_: is_down.clear())
    fit(callbacks=outage, enable_checkpointing=False, **ROOT)
    assert len(Store.objects[f"{LOGS}/metrics.csv"].splitlines()) == 1 + 8


def test_a_parts_own_options_win():
    saver = ModelCheckpoint("store://b/models", storage_options=OPTIONS, save_last="link")
    logger = CSVLogger("store://c", storage_options=OPTIONS)
    with pytest.warns(UserWarning, match="no links"):
        trainer = fit(callbacks=saver, logger=logger, storage_options={"secret": "wrong-one"})
    assert stored("b/models/last.ckpt")["global_step"] == 8
    with pytest.raises(CheckpointError, match=r"\*\*\* is not the secret"):
        trainer.save_checkpoint("store://d/x.ckpt")
    trainer.save_checkpoint("store://d/x.ckpt", storage_options=OPTIONS)
    assert stored("d/x.ckpt")["global_step"] == 8


class Reader(Model):
    def __init__(self, config, storage_options=None):
        super().__init__()
        self.save_hyperparameters()
        self.options = storage_options


def test_no_file_holds_a_secret_that_was_a_hyperparameter():
    model = Reader(Namespace(trainer={"storage_options": OPTIONS}), OPTIONS)
    path = fit(model, **ROOT).checkpoint_callback.best_model_path
    assert model.hparams.storage_options == OPTIONS
    assert not [name for name, data in Store.objects.items() if SECRET.encode() in data]
    assert Reader.load_from_checkpoint(path).options == {"endpoint_url": OPTIONS["endpoint_url"]}
    assert Reader.load_from_checkpoint(path, storage_options=OPTIONS).options == OPTIONS


class Signed(Model):
    def __init__(self, table, shards):
        super().__init__()
        self.save_hyperparameters()


class Unsaved(Signed):
    def __init__(self, address):
        super().__init__(address, [])
        self.save_hyperparameters(ignore=["address", "table"])


class Changed(Model):
    def __init__(self, table):
        super().__init__()
        table = table.rpartition("/")[2]
        self.save_hyperparameters()


def test_a_password_in_a_url_reaches_no_log_and_a_checkpoint_only_with_a_warning(capsys, recwarn):
    def model(secret):
        train = (f"https://host/a?page=2&X-Amz-Signature={secret}", "http://[::1]:80/a@b", "abfs://box@account/a")
        mixture = {f"https://{secret}@host/b": 0.5}
        return Signed(f"sql://me:{secret}@{secret}@host:1/a", Namespace(train=train, mixture=mixture))

    class Own(accel.loggers.CSVLogger):
        def log_hyperparams(self, params):
            Path("own").write_text(repr(params))

    with pytest.warns(UserWarning, match="shards, table has a password.*checkpoints hold it"):
        trainer = fit(model(SECRET), logger=[accel.loggers.CSVLogger("."), Own("other")])
    path = trainer.checkpoint_callback.best_model_path
    assert Signed.load_from_checkpoint(path).hparams == model(SECRET).hparams
    logged = Path(trainer.log_dir, "hparams.yaml").read_text()
    assert "sql://host:1/a" in logged and "page=2&X-Amz-Signature=***" in logged
    assert main(["show", path]) == 0
    fit(model("another-dummy-9c1e"), path, logger=False, enable_checkpointing=False)
    assert not [each for each in recwarn if "other hyperparameters" in str(each.message)]
    assert SECRET not in "".join(capsys.readouterr())

    fit(Unsaved(f"sql://me:{SECRET}@host:1/a"), default_root_dir="unsaved")
    url, paths = f"sql://me:{SECRET}@host:1/a", {path}
    for index, module in enumerate([Changed(url), Signed(np.array([url]), []), Signed(Path(url), [])]):
        with pytest.warns(UserWarning, match="table has a password"):
            paths.add(fit(module, default_root_dir=str(index)).checkpoint_callback.best_model_path)
    files = [file for file in Path().rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]
    assert {path} <= {str(file.absolute()) for file in files} <= paths


def test_text_that_only_looks_like_a_secret_is_stored_as_it_is(recwarn):
    texts = [
        "https://first.last@host/team/repo.git",
        "git+https://git@host/team/repo@v1",
        "git@host:team/repo",
        "docker://ubuntu:22.04@sha256:0a1b",
        "file://C:/Users/me@work/data",
        '{"url":"http://host:8080","mail":"me@host"}',
        "jdbc:sqlserver://host:1433;user=me@work",
        "mongodb://a:27017,b:27017/db?app=me@work",
        "sql://me:${PASSWORD}@host/a",
        "https://host/a?max_token=512&log_sig=0.5&use_token=false&token={token}",
        "models:/name@champion",
    ]
    trainer = fit(Signed(Path("C:/runs/me@work"), texts))
    assert Signed.load_from_checkpoint(trainer.checkpoint_callback.best_model_path).hparams.shards == texts
    assert yaml.safe_load(Path(trainer.log_dir, "hparams.yaml").read_text())["shards"] == texts
    assert not [each for each in recwarn if "password" in str(each.message)]


class Data(accel.DataModule):
    def train_dataloader(self):
        return DATA


def test_the_command_saves_its_config_without_secrets(capsys):
    Path("run.yaml").write_text(
        "model: {class_path: tests.checkpoint.stores.Model}\n"
        "data: {class_path: tests.checkpoint.test_storage.Data}\n"
        f"trainer: {{max_epochs: 1, accelerator: cpu, default_root_dir: 'store://b/run', storage_options: {OPTIONS},\n"
        "  plugins: [{class_path: lightning.pytorch.plugins.io.AsyncCheckpointIO}]}\n"
    )
    assert main(["fit", "run.yaml"]) == 0
    storage._options.clear()
    path = f"store://{LOGS}/checkpoints/epoch=0-step=4.ckpt"
    assert main(["fit", "run.yaml", "--ckpt", path, "trainer.max_epochs=2"]) == 0
    assert main(["fit", "run.yaml", "--print-config"]) == 0
    assert stored(f"{LOGS}/checkpoints/epoch=1-step=8.ckpt")["global_step"] == 8
    assert b"endpoint_url: http://127.0.0.1:1" in Store.objects[f"{LOGS}/config.yaml"]
    assert not [name for name, data in Store.objects.items() if SECRET.encode() in data]
    assert SECRET not in "".join(capsys.readouterr())
    url = f"http://me:{SECRET}@127.0.0.1:1/runs?page=2"
    assert main(["fit", "run.yaml", f"trainer.default_root_dir='{url}'", "--print-config"]) == 0
    assert "default_root_dir: http://127.0.0.1:1/runs?page=2\n" in capsys.readouterr().out
    for mistake in (url, f"--root={url}", f"trainer.max_epochs={url}", f"trainer.storage_options={SECRET}"):
        assert main(["fit", "run.yaml", mistake]) == 2
        assert SECRET not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("url", "message"),
    [
        (f"store://me:{SECRET}@host/run", "storage_options"),
        (f"store://b/run?sig={SECRET}", "storage_options"),
        ("nosuch://b/run", "fsspec cannot open"),
        ("simplecache::store://b/run", "plain URL"),
        ("store://", "plain URL"),
        (Path("s3://b/run"), "as a string"),
        (Path(f"ftp://me:{SECRET}@host/run"), "as a string"),
    ],
)
def test_a_bad_url_is_refused(url, message):
    with pytest.raises(MisconfigurationException, match=message) as caught:
        accel.Trainer(default_root_dir=url)
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize("host", ["", "localhost"] if os.name == "posix" else [""])
def test_a_file_url_is_a_local_path(tmp_path, host):
    assert accel.Trainer(default_root_dir=f"file://{host}{tmp_path}/a").default_root_dir == str(tmp_path / "a")


def test_the_engine_saves_and_loads():
    engine, model, other = accel.Engine(accelerator="cpu"), torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    engine.save("store://b/x.ckpt", {"model": model, "step": 3}, storage_options=OPTIONS)
    storage._options.clear()
    assert engine.load("store://b/x.ckpt", {"model": other}, storage_options=OPTIONS) == {"step": 3}
    assert_same_weights(model, other)
    with pytest.raises(FileNotFoundError, match=r"store://b/y\.ckpt does not exist"):
        engine.load("store://b/y.ckpt", storage_options=OPTIONS)


def test_a_file_system_with_rename_never_shows_half_a_file(monkeypatch):
    class Renaming(MemoryFileSystem):
        def put_file(self, local, path, **_):
            self.pipe_file(path, Path(local).read_bytes()[: 100 if len(saves) > 1 else None])

        def mv(self, old, new, **_):
            self.store[new] = self.store.pop(old)

    monkeypatch.setattr(fsspec.core, "url_to_fs", lambda url, **_: (Renaming(), "/renaming/x.ckpt"))
    engine, saves = accel.Engine(accelerator="cpu"), [1]
    engine.save("memory://renaming/x.ckpt", {"step": 1})
    saves.append(2)
    with pytest.raises(CheckpointError, match="bytes arrived"):
        engine.save("memory://renaming/x.ckpt", {"step": 2})
    assert engine.load("memory://renaming/x.ckpt") == {"step": 1}
    assert Renaming().ls("/renaming", detail=False) == ["/renaming/x.ckpt"]


def test_weights_go_to_a_store_and_come_back():
    pytest.importorskip("safetensors")
    import accel.weights

    model, other = fit(logger=False).lightning_module, Model()
    Store.objects["b/w/notes.txt"] = b"mine"
    assert len(accel.weights.save(model, "store://b/w", max_shard_size=50, storage_options=OPTIONS)) > 2
    storage._options.clear()
    accel.weights.load(other, "store://b/w", storage_options=OPTIONS)
    assert_same_weights(model, other)
    accel.weights.save(model, "store://b/w")
    assert sorted(Store.objects) == ["b/w/model.safetensors", "b/w/notes.txt"]
    Store.objects["b/w/model.safetensors"] = Store.objects["b/w/model.safetensors"][:-1]
    with pytest.raises(CheckpointError, match="truncated"):
        accel.weights.load(other, "store://b/w")


@pytest.mark.slow
def test_tensorboard_and_the_profiler_write_to_memory():
    pytest.importorskip("tensorboard")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    from accel.loggers import TensorBoardLogger
    from accel.profilers import PyTorchProfiler

    fit(max_epochs=1, logger=TensorBoardLogger("memory://boards"), profiler=PyTorchProfiler(filename="p"))
    fit(logger=TensorBoardLogger("memory://boards"), ckpt_path="last")
    assert os.listdir() == []
    fsspec.filesystem("memory").get("/boards/lightning_logs/version_0", "copy", recursive=True)
    assert [event.step for event in EventAccumulator("copy").Reload().Scalars("loss")] == list(range(8))
    assert len([*Path("copy").glob("fit-p*")]) == 2
