"""The runs of test_s3.py that need processes of their own. The options come through the environment."""

import json
import os
import sys
import tempfile
import threading
from pathlib import Path

import pytest
import torch

import accel
from accel.callbacks import LambdaCallback, ModelCheckpoint
from accel.checkpoint.storage import any_path
from accel.errors import CheckpointError
from accel.strategies import FSDPStrategy
from tests.checkpoint.stores import Model, fit

WIDTH = 100_000


def large_run(options, root, ckpt_path=None, **saving):
    saver = ModelCheckpoint(filename="step{step}", auto_insert_metric_name=False, every_n_train_steps=2, **saving)
    return fit(Model(WIDTH), ckpt_path, callbacks=saver, default_root_dir=root, storage_options=options)


def two_hosts(options):
    def run(ckpt_path=None, kind="sharded", **more):
        more = {"default_root_dir": f"s3://bucket/{kind}", "callbacks": ModelCheckpoint(save_last=True), **more}
        strategy = FSDPStrategy(state_dict_type=kind) if kind != "ddp" else kind
        trainer = fit(Model(4), ckpt_path, devices=2, strategy=strategy, storage_options=options, **more)
        weights = [each.full_tensor() if kind != "ddp" else each for each in trainer.lightning_module.parameters()]
        return trainer, weights

    engine = accel.Engine(accelerator="cpu", devices=2)
    engine.launch()
    # From here on the ranks share no folder.
    host = Path(f"host{engine.global_rank}").absolute()
    host.mkdir()
    os.chdir(host)
    tempfile.tempdir = str(host)

    for kind in ("sharded", "ddp"):
        _, unbroken = run(kind=kind, max_epochs=3, logger=False, callbacks=[], enable_checkpointing=False)
        run(kind=kind, max_epochs=1, callbacks=ModelCheckpoint(save_last=True, background=True))
        trainer, resumed = run("last", kind, max_epochs=3, callbacks=ModelCheckpoint(save_last=True))
        assert trainer.ckpt_path.startswith(f"s3://bucket/{kind}/")
        torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
        loaded = Model.load_from_checkpoint(trainer.checkpoint_callback.last_model_path)
        torch.testing.assert_close(list(loaded.parameters()), unbroken, rtol=0, atol=0)

    # One rank's upload fails, and the checkpoint that had the name stays whole.
    trainer, _ = run("last", max_epochs=4)
    path = trainer.checkpoint_callback.last_model_path
    before = Model.load_from_checkpoint(path).state_dict()
    with torch.no_grad():
        next(trainer.lightning_module.parameters()).add_(1)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(CheckpointError, match="Could not write"):
        if engine.global_rank == 1:
            patch.setattr(type(any_path(path)), "upload", refuse)
        trainer.save_checkpoint(path)
    torch.testing.assert_close(Model.load_from_checkpoint(path).state_dict(), before, rtol=0, atol=0)
    trainer.strategy.barrier()
    trainer.save_checkpoint(path)

    def wait(*_):
        for thread in threading.enumerate():
            if thread.name == "accel-checkpoint":
                thread.join()

    saver = ModelCheckpoint("s3://bucket/refused", every_n_train_steps=1, background=True, enable_version_counter=False)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(CheckpointError, match="background"):
        patch.setattr(type(any_path(path)), "upload", refuse)
        run(kind="ddp", logger=False, callbacks=[saver, LambdaCallback(on_train_batch_start=wait)])
    assert saver.best_model_path == ""
    assert not [name for name in os.listdir() if "accel" in name or "lightning" in name]


def refuse(*_):
    raise PermissionError("not from this host")


if __name__ == "__main__":
    given = json.loads(os.environ["S3_OPTIONS"])
    if sys.argv[1] == "two_hosts":
        two_hosts(given)
    else:
        large_run(given, sys.argv[1], background=True)
