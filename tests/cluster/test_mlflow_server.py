"""MLFlowLogger against a real MLflow server on loopback, with each job in a process of its own."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import urlopen

import psutil
import pytest
import torch

from tests.callbacks.runs import Scripted, fit
from tests.cluster.network import LIMIT

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1500)]

ROOT = Path(__file__).parents[2]
JOB = """
import sys, time
from pathlib import Path

import torch

from accel.callbacks import LambdaCallback, ModelCheckpoint
from accel.loggers import MLFlowLogger, mlflow, mlflow_run, sender, uploads
from tests.callbacks.runs import Scripted, fit

name, experiment, *pauses = sys.argv[1:]
if "hung" not in pauses:  # On a busy machine, a healthy server can be slow enough to count as down.
    mlflow.END_PATIENCE = mlflow_run.PATIENCE = sender.PATIENCE = uploads.PATIENCE = 200


def pause(place):
    if place in pauses:
        Path(f"{name}.at-{place}").touch()
        while not Path(f"go-{place}").exists():
            time.sleep(0.1)


torch.manual_seed(0)
logger, model = MLFlowLogger(experiment, name, tags={"seed": 0, "a@b": None}, log_model=True), Scripted()
pause("start")
if experiment == "together":
    logger.log_metrics({"top@1": 1, "top#1": 2, "top_1": 3}, 0)
pausing = LambdaCallback(on_train_batch_start=lambda trainer, *_: pause(str(trainer.global_step)))
fit(pausing, ModelCheckpoint(name), model=model, logger=logger, max_epochs=3, ckpt_path="last")
torch.save(model.state_dict(), f"{name}.pt")
"""


def until(condition, *processes):
    deadline = time.monotonic() + LIMIT
    while not condition():
        assert time.monotonic() < deadline and all(process.poll() is None for process in processes)
        time.sleep(0.2)


class Server:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.folder, self.uri, self.process = folder, f"http://127.0.0.1:{self.port}", None

    def start(self):
        if self.process is None:
            command = ["mlflow", "server", "--host", "127.0.0.1", "--port", str(self.port), "--workers", "1"]
            command += ["--backend-store-uri", "sqlite:///db.sqlite"]
            self.process = subprocess.Popen(command, cwd=self.folder, start_new_session=True)
            until(self.answers, self.process)

    def answers(self):
        with suppress(OSError), urlopen(f"{self.uri}/health", timeout=5):
            return True

    def send(self, number):
        for process in [*(own := psutil.Process(self.process.pid)).children(recursive=True), own]:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def kill(self):
        if self.process is not None:
            self.send(signal.SIGKILL)
            self.process.wait()
            self.process = None

    @contextmanager
    def hung(self):
        self.send(signal.SIGSTOP)
        try:
            yield
        finally:
            self.send(signal.SIGCONT)

    @property
    def client(self):
        from mlflow import MlflowClient

        return MlflowClient(self.uri)

    def runs(self, experiment):
        return self.client.search_runs([self.client.get_experiment_by_name(experiment).experiment_id])

    def assert_whole(self, run):
        """Each step once, the hyperparameters, the checkpoint and the end."""
        steps = {x: [m.step for m in self.client.get_metric_history(run.info.run_id, x)] for x in ("loss", "score")}
        assert steps == {"loss": list(range(12)), "score": [3, 7, 11]}
        assert (run.info.status, run.data.params) == ("FINISHED", {"metric": "score"})
        assert [each.path for each in self.client.list_artifacts(run.info.run_id)] == ["epoch=2-step=12"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")  # Its workers are many, and not needed.
        pytest.importorskip("alembic", reason="needs the full mlflow package, since mlflow-skinny has no server")
        if not shutil.which("mlflow"):
            pytest.skip("needs the `mlflow` command")
        server = Server(tmp_path_factory.mktemp("mlflow"))
        yield server
        server.kill()


@pytest.fixture
def start(server):
    jobs = []

    def start(name, experiment, *pauses):
        variables = os.environ | {"MLFLOW_TRACKING_URI": server.uri, "PYTHONPATH": str(ROOT)}
        with open(f"{name}.log", "w") as log:
            command = [sys.executable, "-c", JOB, name, experiment, *pauses]
            jobs.append(subprocess.Popen(command, env=variables, stdout=log, stderr=log))
        return jobs[-1]

    yield start
    for job in jobs:
        job.kill()
        job.wait()


def ends_with(status, job, name, seconds=LIMIT):
    assert job.wait(seconds) == status, Path(f"{name}.log").read_text()
    return Path(f"{name}.log").read_text()


def test_a_job_that_starts_before_the_server_warns_once_and_catches_up(server, start):
    server.kill()
    job = start("early", "early", "10")
    until(Path("early.at-10").exists, job)
    server.start()
    Path("go-10").touch()
    assert ends_with(0, job, "early").count("Training goes on") == 1
    (run,) = server.runs("early")
    server.assert_whole(run)


def test_jobs_that_start_together_share_a_new_experiment_and_keep_their_tags_and_keys(server, start):
    server.start()
    jobs = {name: start(name, "together", "start") for name in "ab"}
    until(lambda: len(list(Path().glob("*.at-start"))) == 2, *jobs.values())
    Path("go-start").touch()
    for name, job in jobs.items():
        ends_with(0, job, name)
    runs = server.runs("together")
    assert sorted(run.info.run_name for run in runs) == ["a", "b"]
    for run in runs:
        server.assert_whole(run)
        assert (run.data.tags["seed"], run.data.tags["a_b"], run.data.metrics["top_1"]) == ("0", "None", 3)
        assert sorted(value for key, value in run.data.metrics.items() if key.startswith("top")) == [1, 2, 3]


def test_a_job_that_is_preempted_twice_once_in_an_outage_ends_as_one_whole_run(server, start):
    def preempt(job, step):
        job.terminate()
        Path(f"go-{step}").touch()
        assert f"after step {step + 1}. Saved" in ends_with(143, job, "job", seconds=120)

    server.start()
    job = start("job", "preempted", "2")
    until(Path("job.at-2").exists, job)
    preempt(job, 2)
    assert [run.info.status for run in server.runs("preempted")] == ["KILLED"]

    job = start("job", "preempted", "3", "9", "hung")
    until(Path("job.at-3").exists, job)
    with server.hung():
        Path("go-3").touch()
        until(Path("job.at-9").exists, job)
        preempt(job, 9)

    ends_with(0, start("job", "preempted"), "job")
    (run,) = server.runs("preempted")
    server.assert_whole(run)
    torch.manual_seed(0)
    fit(model=(unbroken := Scripted()), logger=False, max_epochs=3)
    torch.testing.assert_close(torch.load("job.pt"), unbroken.state_dict(), rtol=0, atol=0)
