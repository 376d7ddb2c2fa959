"""What test_sharded.py needs two ranks for. It leaves its checkpoints in the working folder."""

import functools
import shutil
from collections import OrderedDict, namedtuple
from pathlib import Path

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import accel
from accel.checkpoint.files import read_checkpoint
from accel.checkpoint.loading import with_shards
from accel.errors import CheckpointError
from accel.strategies import FSDPStrategy
from tests.checkpoint.test_formats import DATA, HYPERPARAMETERS, Model

Pair = namedtuple("Pair", "rows columns")
WHOLE = torch.arange(16.0).reshape(4, 4)


def fit(ckpt_path=None):
    strategy = FSDPStrategy(state_dict_type="sharded")
    trainer = accel.Trainer(
        accelerator="cpu", devices=2, strategy=strategy, max_steps=6, logger=False, enable_checkpointing=False
    )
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


if __name__ == "__main__":
    straight = fit()
    torch.testing.assert_close(weights(fit(Path(__file__).with_name("format_1_sharded.ckpt"))), weights(straight))
    save_into_folders_in_use(straight)
    save_any_dict(straight)
    torch.save = functools.partial(torch.save, pickle_protocol=4)
    torch.serialization.set_crc32_options(False)
    straight.save_checkpoint("protocol.ckpt")
