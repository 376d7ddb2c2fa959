import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from accel.checkpoint.files import newest_checkpoint, remove_checkpoint
from accel.errors import CheckpointError
from tests.checkpoint.test_formats import Model

FORMAT_1 = Path(__file__).with_name("format_1_sharded.ckpt")
FILES = {"meta.ckpt", ".metadata", "__0_0.distcp", "__1_0.distcp"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, Path(__file__).with_name("two_ranks.py")]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return folder


def weights(path):
    return Model.load_from_checkpoint(path).state_dict()


def test_saving_loses_nothing_of_the_users(saved):
    for name in ("outputs/results.txt", "kept.ckpt/notes/a.txt", "kept-previous.ckpt/b.txt"):
        assert (saved / name).read_text() == "mine"
    assert set(os.listdir(saved / "kept.ckpt")) == FILES | {"notes"}
    assert set(os.listdir(saved / "link.ckpt")) == FILES
    assert [path.name for path in saved.glob("*previous*")] == ["kept-previous.ckpt"]
    assert not list(saved.glob(".accel-*"))


def test_removing_loses_nothing_of_the_users(saved):
    for name in ("kept.ckpt", "link.ckpt", "outputs"):
        remove_checkpoint(shutil.copytree(saved / name, name))
    assert sorted(path.as_posix() for path in Path().rglob("*")) == [
        "kept.ckpt",
        "kept.ckpt/notes",
        "kept.ckpt/notes/a.txt",
        "outputs",
        "outputs/results.txt",
    ]
    assert newest_checkpoint(".") is None


def test_shards_load_whatever_torchs_defaults_were(saved):
    torch.testing.assert_close(weights(saved / "protocol.ckpt"), weights(saved / "kept.ckpt"), rtol=0, atol=0)


def test_last_takes_only_a_trainers_folder(saved):
    shutil.copytree(saved / "any.ckpt", "any.ckpt")
    assert newest_checkpoint(".") is None


def change_a_weight(folder):
    data, value = (folder / "__0_0.distcp").read_bytes(), weights(folder)["layer.weight"].numpy().tobytes()
    (folder / "__0_0.distcp").write_bytes(data.replace(value, bytes(len(value))))


DAMAGE = {
    "a weight": change_a_weight,
    "a cut shard": lambda folder: os.truncate(folder / "__0_0.distcp", 100),
    "no shard": lambda folder: (folder / "__0_0.distcp").unlink(),
    "a cut index": lambda folder: os.truncate(folder / ".metadata", 100),
    "no meta": lambda folder: (folder / "meta.ckpt").unlink(),
}


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_damage_is_refused_and_passed_over(saved, version, damage):
    source = FORMAT_1 if version == 1 else saved / "protocol.ckpt"
    earlier, folder = (shutil.copytree(source, Path(name)) for name in ("a/x.ckpt", "b/x.ckpt"))
    os.utime(earlier / "meta.ckpt", (1, 1))
    damage(folder)
    with pytest.raises(CheckpointError, match="damaged"):
        weights(folder)
    assert newest_checkpoint(".") == earlier
    with pytest.raises(CheckpointError, match="Every checkpoint"):
        newest_checkpoint("b")


def test_a_whole_shard_of_another_checkpoint_is_refused(saved):
    shutil.copytree(saved / "kept.ckpt", "x.ckpt")
    shutil.copy(FORMAT_1 / "__0_0.distcp", "x.ckpt")
    with pytest.raises(CheckpointError, match="does not match its checksum"):
        weights("x.ckpt")
