"""The real TensorBoard, W&B and MLflow, writing to local files with their telemetry off."""

import json
import struct
import sys
from pathlib import Path

import pytest
import torch

from accel.callbacks import ModelCheckpoint
from accel.loggers import MLFlowLogger, TensorBoardLogger, WandbLogger
from tests.callbacks.runs import Scripted, batches, fit, names
from tests.loggers.resuming import EXPECTED, crash_and_resume


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    settings = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_CONSOLE": "off",
        "WANDB_SILENT": "true",
        "WANDB_X_DISABLE_STATS": "true",
        "WANDB_X_DISABLE_META": "true",
        "WANDB_X_DISABLE_MACHINE_INFO": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
        **{f"WANDB_{kind}_DIR": str(tmp_path / "home") for kind in ("CONFIG", "CACHE", "DATA")},
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_ALLOW_FILE_STORE"):
        monkeypatch.setenv(name, "")  # So that it is put back, although the logger sets it.
        monkeypatch.delenv(name)


def events(logger):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    return EventAccumulator(logger.log_dir, size_guidance={"tensors": 0}).Reload()


def test_tensorboard_gets_metrics_hyperparameters_and_the_graph():
    model = Scripted()
    model.example_input_array = torch.ones(1, 2)
    trainer = fit(model=model, logger=TensorBoardLogger(".", prefix="p", sub_dir="s", log_graph=True))
    trainer.test(model, batches())
    read = events(trainer.logger)
    assert [(e.step, e.tensor_proto.float_val[0]) for e in read.Tensors("p-score")] == [(3, -4), (7, -8)]
    assert len(read.Tensors("p-tested")) == 1
    assert b"metric" in read.PluginTagToContent("hparams")["_hparams_/session_start_info"]
    assert read.Graph().node
    assert Path("lightning_logs/version_0/s/hparams.yaml").read_text() == "metric: score\n"


@pytest.mark.parametrize("every", [3, 4])
def test_tensorboard_resumes_with_no_step_twice(every):
    read = events(crash_and_resume(lambda: TensorBoardLogger("."), every))
    assert names("lightning_logs") == ["version_0"]
    assert {name: [e.step for e in read.Tensors(name)] for name in EXPECTED} == EXPECTED
    assert len(read.Tensors("hp_metric")) == 1


def wandb_records():
    """W&B's offline files: a header of 7 bytes, then blocks of 32 KiB that hold pieces of records."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(Path("wandb").glob("offline-run-*/*.wandb")):
        data, at, pieces = path.read_bytes(), 7, b""
        while (at := at + (-at % 32768 if -at % 32768 < 7 else 0)) < len(data):
            _, length, kind = struct.unpack_from("<IHB", data, at)
            pieces += data[at + 7 : at + 7 + length]
            at += 7 + length
            if kind in (1, 4):
                yield Record.FromString(pieces)
                pieces = b""


def wandb_history():
    histories = (record.history.item for record in wandb_records() if record.HasField("history"))
    return [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in row} for row in histories]


@pytest.fixture
def wandb(_offline):
    import wandb

    yield wandb
    wandb.teardown()


@pytest.mark.slow
def test_wandb_gets_metrics_config_tables_and_checkpoints(wandb):
    logger = WandbLogger(name="run", project="mine", log_model=True)
    fit(logger=logger)
    logger.log_text("samples", columns=["text"], data=[["hello"]])
    assert dict(logger.experiment.config) == {"metric": "score"}
    assert names(f"mine/{logger.version}/checkpoints") == ["epoch=1-step=8.ckpt"]
    wandb.finish()
    history = wandb_history()
    assert [(row["trainer/global_step"], row["score"]) for row in history if "score" in row] == [(3, -4), (7, -8)]
    assert "samples" in history[-1]
    (model,) = (record.artifact for record in wandb_records() if record.artifact.type == "model")
    assert "best" in model.aliases


@pytest.mark.slow
@pytest.mark.parametrize("every", [3, 4])
def test_wandb_resumes_with_no_step_twice(wandb, every):
    def in_a_new_process():
        if wandb.run:
            folder = Path(wandb.run.dir).parent
            wandb.finish()
            folder.rename(folder.with_name("offline-run-0"))  # Its name is only as fine as a second.
        return WandbLogger(offline=True)

    logger = crash_and_resume(in_a_new_process, every)
    wandb.finish()
    assert {record.run.run_id for record in wandb_records() if record.HasField("run")} == {logger.version}
    history = wandb_history()
    assert {name: [row["trainer/global_step"] for row in history if name in row] for name in EXPECTED} == EXPECTED


def test_mlflow_gets_metrics_parameters_and_checkpoints():
    logger = MLFlowLogger("mine", run_name="first", tags={"a": "b"}, save_dir="my runs", log_model="all")
    with pytest.warns(UserWarning, match="logged as '_/_/up_1'"):
        fit(ModelCheckpoint(), model=Scripted(metric="../../up@1"), logger=logger)
    run = logger.experiment.get_run(logger.run_id)
    assert (run.info.run_name, run.info.status, run.data.tags["a"]) == ("first", "FINISHED", "b")
    assert (run.data.params, run.data.metrics["_/_/up_1"]) == ({"metric": "../../up@1"}, -8)
    assert [a.path for a in logger.experiment.list_artifacts(logger.run_id)] == ["epoch=0-step=4", "epoch=1-step=8"]
    assert names(f"my runs/{logger.name}/{logger.version}/checkpoints") == ["epoch=1-step=8.ckpt"]


@pytest.mark.parametrize("every", [3, 4])
def test_mlflow_resumes_with_no_step_twice(every):
    logger = crash_and_resume(MLFlowLogger, every)
    client = logger.experiment
    assert len(client.search_runs([logger.experiment_id])) == 1
    assert {name: [m.step for m in client.get_metric_history(logger.run_id, name)] for name in EXPECTED} == EXPECTED


def test_mlflow_starts_anew_when_the_run_is_gone(capsys):
    first = fit(ModelCheckpoint("c"), logger=MLFlowLogger()).logger
    second = fit(logger=MLFlowLogger(save_dir="other"), ckpt_path="c/epoch=1-step=8.ckpt", max_epochs=3).logger
    assert second.run_id != first.run_id
    assert "a new one starts" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("library", "logger"), [("tensorboard", TensorBoardLogger), ("wandb", WandbLogger), ("mlflow", MLFlowLogger)]
)
def test_a_missing_library_names_the_package(monkeypatch, library, logger):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ModuleNotFoundError, match=f"pip install {library}"):
        logger(".")
