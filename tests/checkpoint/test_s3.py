"""s3fs against an S3 server on loopback."""

import json
import os
import signal
import subprocess
import sys
import traceback
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
import torch

import accel
from accel.callbacks import LambdaCallback
from accel.errors import CheckpointError, MisconfigurationException
from accel.loggers import CSVLogger
from tests.checkpoint import s3
from tests.checkpoint.s3_runs import large_run
from tests.checkpoint.stores import SECRET, Model, assert_same_weights, fit

pytestmark = pytest.mark.slow
pytest.importorskip("s3fs")
pytest.importorskip("moto")


@pytest.fixture(scope="module")
def server():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in s3.ENVIRONMENT.items():
            patch.setenv(name, value)
        server = s3.Server()
        yield server
        server.kill()


def start(argument, options):
    paths = {"PYTHONPATH": str(Path(__file__).parents[2]), "TMPDIR": os.getcwd()}
    command = [sys.executable, Path(__file__).with_name("s3_runs.py"), argument]
    environment = {**os.environ, **paths, "S3_OPTIONS": json.dumps(options)}
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def names(server, folder):
    return sorted(name.rpartition("/")[2] for name in server.fs.ls(folder))


def test_a_run_that_is_killed_in_mid_upload_goes_on_from_the_checkpoint_before(server):
    relay = s3.Relay(server, "step6.ckpt", lambda: run.kill())
    with relay.listener:
        run = start("s3://bucket/killed", relay.options)
        output = run.communicate(timeout=200)[0]
    assert run.returncode == -signal.SIGKILL, output
    assert names(server, "bucket/killed/lightning_logs/version_0/checkpoints") == ["step4.ckpt"]
    resumed = large_run(s3.options(server.port), "s3://bucket/killed", "last")
    assert resumed.ckpt_path.endswith("version_0/checkpoints/step4.ckpt")
    assert_same_weights(resumed, large_run(None, "plain"))
    assert not [
        name for name, data in server.fs.cat(server.fs.find("bucket/killed")).items() if SECRET.encode() in data
    ]


def test_ranks_need_no_shared_folder(server):
    run = start("two_hosts", s3.options(server.port))
    output = run.communicate(timeout=400)[0]
    assert run.returncode == 0, output
    assert SECRET not in output
    folder = "bucket/sharded/lightning_logs/version_0/checkpoints"
    assert names(server, folder) == ["epoch=3-step=8.ckpt", "last.ckpt"]
    assert len(names(server, f"{folder}/last.ckpt")) == 4  # Two shards, the index and meta.ckpt; no earlier save's.
    server.fs.get(f"{folder}/last.ckpt", "copy.ckpt", recursive=True)
    assert_same_weights(
        Model.load_from_checkpoint("copy.ckpt"),
        Model.load_from_checkpoint(f"s3://{folder}/last.ckpt", storage_options=s3.options(server.port)),
    )


def test_weights_and_logs(server):
    pytest.importorskip("safetensors")
    import accel.weights

    options = s3.options(server.port)
    model, other = fit(logger=False).lightning_module, Model()
    accel.weights.save(model, "s3://bucket/weights", max_shard_size=50, storage_options=options)
    accel.weights.load(other, "s3://bucket/weights", storage_options=options)
    assert_same_weights(model, other)

    first, second = (CSVLogger("s3://bucket/together", storage_options=options) for _ in range(2))
    stale = iter([0])  # The second job listed the folder before the first had claimed a version.
    second._next_version = lambda: next(stale, 1)
    for logger in (first, second):
        logger.agree_on_version(lambda value: value)
    assert (first.version, second.version) == (0, 1)


@pytest.mark.parametrize("logger", [True, False])
def test_a_misspelt_bucket_is_named_before_the_first_step(server, logger):
    model = Model()
    with pytest.raises(MisconfigurationException, match=r"s3://misspelt.* does not exist"):
        fit(model, logger=logger, default_root_dir="s3://misspelt", storage_options=s3.options(server.port))
    assert model.global_step == 0 and server.fs.ls("") == ["bucket"]


def test_an_outage_at_the_start_is_not_taken_for_a_misspelt_bucket(server):
    with ExitStack() as outage:
        failed = outage.enter_context(mock.patch("s3fs.S3FileSystem._call_s3", side_effect=ConnectionError))
        ends = LambdaCallback(on_train_start=lambda *_: outage.close())
        fit(logger=False, callbacks=ends, default_root_dir="s3://bucket/late", storage_options=s3.options(server.port))
    assert failed.called and names(server, "bucket/late/checkpoints") == ["epoch=1-step=8.ckpt"]


def test_a_cut_upload_leaves_the_old_file_and_is_tried_again(server):
    engine, seen = accel.Engine(accelerator="cpu"), []
    relay = s3.Relay(server, "cut.ckpt", lambda: seen.append(server.fs.size("bucket/cut.ckpt")))
    with relay.listener:
        engine.save("s3://bucket/cut.ckpt", {"x": torch.zeros(1)}, storage_options=relay.options)
        old_size = server.fs.size("bucket/cut.ckpt")
        engine.save("s3://bucket/cut.ckpt", {"x": torch.ones(10**6)})
        assert seen == [old_size]
        assert engine.load("s3://bucket/cut.ckpt")["x"].sum() == 10**6


def test_a_server_that_is_killed_in_a_multipart_upload_and_comes_back(server):
    engine, values = accel.Engine(accelerator="cpu"), torch.arange(27_000_000, dtype=torch.int32)
    relay = s3.Relay(server, "partNumber=", lambda: (server.kill(), server.start()))
    with relay.listener:
        engine.save("s3://bucket/parts.ckpt", {"x": values}, storage_options=relay.options)
    assert relay.has_acted
    assert torch.equal(engine.load("s3://bucket/parts.ckpt", storage_options=s3.options(server.port))["x"], values)


def test_a_server_that_is_killed_for_good_ends_the_run_with_an_error(server, monkeypatch):
    monkeypatch.setenv("ACCEL_STORAGE_RETRY_SECONDS", "0")
    relay = s3.Relay(server, "step4.ckpt", server.kill)
    with relay.listener, pytest.warns(UserWarning, match="log"), pytest.raises(CheckpointError) as caught:
        large_run(relay.options, "s3://bucket/gone", background=True)
    text = "".join(traceback.format_exception(caught.value))
    assert "step4.ckpt" in str(caught.value) and SECRET not in text and "dummy-key" not in text
