"""What test_sharded.py needs two ranks for. It leaves its checkpoints in the working folder."""

import functools
import itertools
import os
import shutil
import threading
from collections import OrderedDict, namedtuple
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch.distributed.checkpoint import FileSystemWriter
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import accel
from accel.callbacks import LambdaCallback, ModelCheckpoint
from accel.checkpoint.files import read_checkpoint
from accel.checkpoint.loading import with_shards
from accel.errors import CheckpointError
from accel.strategies import FSDPStrategy
from tests.checkpoint.test_formats import DATA, HYPERPARAMETERS, Model

Pair = namedtuple("Pair", "rows columns")
WHOLE = torch.arange(16.0).reshape(4, 4)


def fit(ckpt_path=None, callbacks=(), steps=6):
    strategy = FSDPStrategy(state_dict_type="sharded")
    options = {"logger": False, "callbacks": list(callbacks), "enable_checkpointing": bool(callbacks)}
    trainer = accel.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_steps=steps, **options)
    trainer.fit(Model(**HYPERPARAMETERS), DATA, ckpt_path=ckpt_path)
    return trainer


def weights(trainer):
    return [parameter.full_tensor() for parameter in trainer.lightning_module.parameters()]


def save_into_folders_in_use(trainer):
    trainer.save_checkpoint("kept.ckpt")
    if trainer.is_global_zero:
        for name in ("outputs/results.txt", "kept.ckpt/notes/a.txt", "kept-previous.ckpt/b.txt"):
            Path(name).parent.mkdir(parents=True)
            Path(name).write_text("mine")
        Path("kept.ckpt/__7_0.distcp").write_text("from a run on more ranks")
        Path("link.ckpt").symlink_to("kept.ckpt")
    trainer.save_checkpoint("kept.ckpt")
    trainer.save_checkpoint("link.ckpt")
    for folder in ("outputs", "."):
        with pytest.raises(CheckpointError, match="needs one of its own"):
            trainer.save_checkpoint(folder)


def save_any_dict(trainer):
    mesh = init_device_mesh("cpu", (2,))
    rows, columns = (distribute_tensor(WHOLE, mesh, [Shard(dimension)]) for dimension in (0, 1))
    model = OrderedDict(rows=rows, columns=columns)
    model._metadata = {"": {"version": 2}}
    state = {"model": model, "deep": [(Pair(rows * 2, columns * 3), "text")], 1: rows * 4, "1": rows * 5}
    trainer.strategy.save_checkpoint(state, "any.ckpt")
    back = with_shards(read_checkpoint("any.ckpt"), "any.ckpt", model)
    assert (type(back["model"]), back["model"]._metadata) == (OrderedDict, model._metadata)
    for name, tensor in model.items():
        assert torch.equal(back["model"][name].to_local(), tensor.to_local())
    ((pair, text),) = back["deep"]
    assert (type(pair), text) == (Pair, "text")
    torch.testing.assert_close([*pair, back[1], back["1"]], [WHOLE * factor for factor in (2, 3, 4, 5)])

    if trainer.is_global_zero:
        shutil.copytree("any.ckpt", "half.ckpt")
        Path("half.ckpt/__1_0.distcp").unlink()
    trainer.strategy.barrier()
    if trainer.is_global_zero:  # It needs nothing of the other rank's file.
        with_shards({"rows": read_checkpoint("half.ckpt")["model"]["rows"]}, "half.ckpt", model)


def save_in_the_background(straight):
    def saver(folder, **options):
        return ModelCheckpoint(folder, "{step}", every_n_train_steps=2, background=True, **options)

    def at_step(step, action):
        return LambdaCallback(on_train_batch_start=lambda trainer, *_: trainer.global_step == step and action())

    def assert_resumes(path):
        torch.testing.assert_close(weights(fit(path)), weights(straight), rtol=0, atol=0)

    def listed(folder):
        straight.strategy.barrier()
        return sorted(os.listdir(folder))

    # No rank writes before the next step has changed the weights.
    gate, write = threading.Event(), FileSystemWriter.write_data
    with patch.object(FileSystemWriter, "write_data", lambda *args: gate.wait(100) and write(*args)):
        fit(callbacks=[saver("all", save_top_k=-1, save_last="link"), at_step(3, gate.set)])
    assert listed("all") == ["last.ckpt", "step=2.ckpt", "step=4.ckpt", "step=6.ckpt"]
    assert_resumes("all/step=2.ckpt")
    with patch.object(Path, "symlink_to", side_effect=PermissionError):
        fit(callbacks=[saver("copied", save_last="link")], steps=4)
    assert listed("copied") == ["last.ckpt", "step=4.ckpt"]
    assert_resumes("copied/last.ckpt")

    def fill_one_disk(*args):
        if next(writes) == 3 and straight.global_rank == 1:  # Each save writes two checkpoints.
            raise OSError("no room")
        return write(*args)

    callback, writes = saver("full", save_last=True), itertools.count(1)
    failure = pytest.raises(CheckpointError, match=r"background.*step=4.*no room")
    with patch.object(FileSystemWriter, "write_data", fill_one_disk), failure:
        fit(callbacks=[callback])
    assert listed("full") == ["last.ckpt", "step=2.ckpt"] and callback.best_model_path.endswith("step=2.ckpt")
    assert_resumes("full/last.ckpt")


if __name__ == "__main__":
    straight = fit()
    torch.testing.assert_close(weights(fit(Path(__file__).with_name("format_1_sharded.ckpt"))), weights(straight))
    save_into_folders_in_use(straight)
    save_any_dict(straight)
    save_in_the_background(straight)
    torch.save = functools.partial(torch.save, pickle_protocol=4)
    torch.serialization.set_crc32_options(False)
    straight.save_checkpoint("protocol.ckpt")
