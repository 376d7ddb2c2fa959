"""The real MLflow client against a stand-in for its server. tests/cluster has the real server."""

import atexit
import pickle
import signal
import time
import warnings
from pathlib import Path

import pytest

import accel
from accel.callbacks import LambdaCallback, ModelCheckpoint
from accel.loggers import CSVLogger, MLFlowLogger, mlflow, sender
from tests.callbacks.runs import Scripted, column, fit, names
from tests.checkpoint.stores import OPTIONS, Store
from tests.loggers.resuming import EXPECTED, Crash, crash_and_resume
from tests.loggers.stand_in import StandIn


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    pytest.importorskip("mlflow")
    monkeypatch.setattr(atexit, "register", lambda call, *args, **kwargs: call)
    with StandIn(tmp_path / "artifacts") as server:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", server.uri)
        yield server
        server.answering.set()
        server.shutdown()


def at_steps(**actions):
    return LambdaCallback(on_train_batch_start=lambda trainer, *_: actions.get(f"at{trainer.global_step}", int)())


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_server_that_is_down_at_the_start_gets_everything_later(server):
    server.is_down = True
    back = at_steps(at6=lambda: setattr(server, "is_down", False))
    with pytest.warns(UserWarning) as caught:
        logger = fit(back, logger=MLFlowLogger("my/trial", log_model=True), max_epochs=3).logger
    assert sum("Training goes on" in str(warning.message) for warning in caught) == 1
    assert {name: server.steps(name) for name in EXPECTED} == EXPECTED
    assert server.run["data"]["params"] == [{"key": "metric", "value": "score"}]
    assert (server.run["info"]["status"], logger.run_id) == ("FINISHED", *server.runs)
    assert names("artifacts") == ["epoch=2-step=12"]
    assert names(f"my_trial/{logger.version}/checkpoints") == ["epoch=2-step=12.ckpt"]


@pytest.mark.filterwarnings("ignore:Logging to MLflow")
def test_a_hung_server_holds_up_neither_training_nor_the_end_and_loses_nothing(server, monkeypatch, capsys):
    monkeypatch.setattr(mlflow, "END_PATIENCE", 0.05)
    fit(at_steps(at0=server.answering.clear), logger=MLFlowLogger())
    assert names(f"1/{server.run['info']['run_id']}/checkpoints") == ["epoch=1-step=8.ckpt"]
    assert [step for step, _ in column("loss", "mlruns-unsent/version_0")] == list(range(8))
    assert "mlruns-unsent" in capsys.readouterr().err
    server.answering.set()
    until(lambda: server.run["info"]["status"] == "FINISHED")
    assert server.steps("loss") == list(range(8))


@pytest.mark.filterwarnings("ignore:Logging to MLflow")
def test_a_run_stopped_in_an_outage_sends_its_steps_when_it_resumes(server, tmp_path):
    server.is_down = True  # For good, as if the process had ended with the run.
    with pytest.raises(SystemExit, match="143"):
        fit(at_steps(at5=lambda: signal.raise_signal(signal.SIGTERM)), logger=MLFlowLogger(), max_epochs=3)
    with StandIn(tmp_path) as later:
        fit(logger=MLFlowLogger(tracking_uri=later.uri), max_epochs=3, ckpt_path="last")
        later.shutdown()
    assert {name: later.steps(name) for name in EXPECTED} == EXPECTED
    assert len({path.parent for path in Path().rglob("*.ckpt")}) == 1
    server.is_down = False
    until(lambda: server.runs and server.run["info"]["status"] == "KILLED")


@pytest.mark.filterwarnings("ignore:Logging to MLflow")
def test_unsent_rows_that_find_no_room_on_the_disk_do_not_fail_the_run(server, monkeypatch, capsys):
    monkeypatch.setattr(mlflow, "END_PATIENCE", 0.05)
    Path("mlruns-unsent").touch()
    fit(at_steps(at0=server.answering.clear), logger=MLFlowLogger())
    assert "could not be kept on the disk" in capsys.readouterr().err
    server.answering.set()
    until(lambda: server.run["info"]["status"] == "FINISHED")


def test_a_crashed_run_resumes_with_no_step_twice(server):
    crash_and_resume(MLFlowLogger, 4)
    assert {name: server.steps(name) for name in EXPECTED} == EXPECTED


def test_a_full_queue_thins_the_frequent_rows_and_keeps_the_rare(server, monkeypatch):
    monkeypatch.setattr(sender, "MOST_VALUES", 100)
    logger = MLFlowLogger()
    server.answering.clear()
    with pytest.warns(UserWarning, match="thinned"):
        for step in range(1000):
            logger.log_metrics({"score" if step % 100 == 0 else "loss": 1.0}, step)
    assert len(logger.resume_state()["unsent"]) <= 200  # The queue, and a batch that is on its way.
    server.answering.set()
    logger.finalize()
    assert (server.steps("score"), server.steps("loss")[-1]) == (list(range(0, 1000, 100)), 999)


def test_a_refusal_stops_a_run_only_at_its_start(server):
    server.refusals = {"experiments/get-by-name": (401, "UNAUTHENTICATED")}
    with pytest.raises(Exception, match="UNAUTHENTICATED"):
        fit(logger=MLFlowLogger())
    server.refusals = {"runs/log-batch": (400, "INVALID_PARAMETER_VALUE")}
    with pytest.warns(UserWarning, match="refused"):
        assert fit(logger=MLFlowLogger()).global_step == 8
    assert server.run["info"]["status"] == "FINISHED"


def test_uploads_outlast_the_files_that_later_saves_replace(server):
    hang, back = server.answering.clear, server.answering.set
    fit(ModelCheckpoint("c"), at_steps(at0=hang, at9=back), logger=MLFlowLogger(log_model="all"), max_epochs=3)
    assert names("artifacts") == ["epoch=0-step=4", "epoch=1-step=8", "epoch=2-step=12"]
    assert names("c") == ["epoch=2-step=12.ckpt"]


def test_a_kept_checkpoint_is_uploaded_after_an_outage_of_hours(server, monkeypatch):
    monkeypatch.setattr("accel.checkpoint.atomic._ABANDONED_AFTER_SECONDS", -1)
    outage = at_steps(at0=server.answering.clear, at13=server.answering.set)
    fit(ModelCheckpoint("c", save_top_k=-1), outage, logger=MLFlowLogger(log_model="all"), max_epochs=4)
    assert sorted(path.name for path in Path("artifacts").glob("*/*")) == names("c")


def test_a_store_that_is_down_when_uploads_are_due_does_not_fail_the_run(server, monkeypatch, capsys):
    monkeypatch.setenv("ACCEL_STORAGE_RETRY_SECONDS", "0")
    monkeypatch.setattr(Store, "objects", {})
    down = LambdaCallback(on_fit_end=lambda *_: monkeypatch.setattr(Store, "before", staticmethod(lambda *_: 1 / 0)))
    fit(ModelCheckpoint("store://b", storage_options=OPTIONS), down, logger=MLFlowLogger(log_model=True))
    assert server.run["info"]["status"] == "FINISHED"
    assert "Could not look for checkpoints to upload" in capsys.readouterr().err


def test_names_never_merge_tags_become_text_and_a_lost_race_is_no_error(server):
    server.loses_a_race = True
    logger = MLFlowLogger(tags={"seed": 3, 1: None}, synchronous=True)
    values = {"a@1": 1, "a#1": 2, "a_1": 3, "b@": 4, "x" * 300: 5, "x" * 301: 6}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        logger.log_metrics(values, 0)
        logger = pickle.loads(pickle.dumps(logger))
        logger.log_metrics({"b_": 7}, 0)
        logger.log_hyperparams({**values, "n": {"m": 7}, "n/m": 8})
    data = server.run["data"]
    metrics = {metric["key"]: metric["value"] for metric in data["metrics"]}
    assert (sorted(metrics.values()), metrics["a_1"]) == ([1, 2, 3, 4, 5, 6, 7], 3)
    assert sorted({param["key"]: param["value"] for param in data["params"]}.values()) == list("12345678")
    assert {tag["key"]: tag["value"] for tag in data["tags"]}.items() >= {("seed", "3"), ("1", "None")}


class Broken(CSVLogger):
    def finalize(self, status):
        raise RuntimeError("cannot close")


def test_an_error_in_closing_hides_neither_the_first_error_nor_the_other_logs(capsys):
    with pytest.raises(KeyError, match="crash"):
        fit(Crash(), logger=[Broken("a"), CSVLogger(".")])
    assert "cannot close" in capsys.readouterr().err
    assert len(column("loss")) == 5
    with pytest.raises(RuntimeError, match="cannot close"):
        fit(model=Scripted(), logger=Broken("a"))


def test_the_engine_keeps_the_first_error_too():
    def train(engine):
        engine.logger.save = lambda: 1 / 0
        raise KeyError("crash")

    engine = accel.Engine(accelerator="cpu", loggers=CSVLogger("."))
    with pytest.raises(KeyError, match="crash"):
        engine.launch(train)
    del engine.logger.save
