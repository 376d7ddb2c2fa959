import os
import signal
import subprocess
import sys
import zipfile
from argparse import Namespace
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

from accel.checkpoint.files import (
    FORMAT_VERSION,
    newest_checkpoint,
    read_checkpoint,
    remove_checkpoint,
    write_checkpoint,
)
from accel.errors import CheckpointError, MisconfigurationException
from tests.checkpoint.test_portable import Size, Touches

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX limits and signals")


def write(path, step=1, time=None, size=4):
    write_checkpoint({"state_dict": {"w": torch.ones(size)}, "global_step": step, "optimizer_states": []}, path)
    if time:
        os.utime(path, (time, time))
    return Path(path)


def test_a_file_has_its_version_and_nothing_is_left_beside_it():
    write("new/folder/x.ckpt")
    assert torch.load("new/folder/x.ckpt", weights_only=True)["accel_format_version"] == FORMAT_VERSION
    assert os.listdir("new/folder") == ["x.ckpt"]


@posix_only
def test_a_write_that_runs_out_of_room_leaves_the_previous_file():
    import resource

    write("x.ckpt", step=1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
    try:
        with pytest.raises(CheckpointError, match=r"x\.ckpt.*File too large"):
            write("x.ckpt", step=2, size=1_000_000)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_checkpoint("x.ckpt")["global_step"] == 1
    assert os.listdir() == ["x.ckpt"]


@posix_only
def test_a_read_only_folder_leaves_the_previous_file():
    write("locked/x.ckpt", step=1)
    os.chmod("locked", 0o555)
    os.chmod(".", 0o755)
    user = os.geteuid()
    os.seteuid(user or 65534)  # Root could write anyway, so it does this as nobody.
    try:
        with pytest.raises(CheckpointError, match="Permission denied"):
            write("locked/x.ckpt", step=2)
    finally:
        os.seteuid(user)
        os.chmod("locked", 0o755)
    assert read_checkpoint("locked/x.ckpt")["global_step"] == 1


@posix_only
def test_a_kill_in_mid_write_leaves_the_previous_file_and_is_cleared_up_later():
    write("x.ckpt", step=1)
    # The kernel kills the writer when its file reaches the limit.
    code = """
import resource, signal, torch
from accel.checkpoint.files import write_checkpoint
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))
write_checkpoint({"state_dict": {"w": torch.ones(1_000_000)}}, "x.ckpt")
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGXFSZ
    assert read_checkpoint(newest_checkpoint("."))["global_step"] == 1
    (leftover,) = Path().glob(".*.tmp")
    write("y.ckpt")
    assert leftover.exists()  # It might have been another process's.
    os.utime(leftover, (1, 1))
    write("y.ckpt")
    assert sorted(os.listdir()) == ["x.ckpt", "y.ckpt"]


def test_a_url_is_refused():
    with pytest.raises(MisconfigurationException, match="only local paths"):
        write("s3://bucket/x.ckpt")
    assert os.listdir() == []


def test_a_file_cut_anywhere_is_called_truncated():
    whole = write("x.ckpt").read_bytes()
    for length in [0, 1, 3, 4, *range(5, len(whole), 37), len(whole) - 1]:
        Path("x.ckpt").write_bytes(whole[:length])
        with pytest.raises(CheckpointError, match="is truncated"):
            read_checkpoint("x.ckpt")


def other_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a.txt", "hello")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: None, "does not exist"),
        (lambda path: path.mkdir(), "is a folder"),
        (lambda path: path.write_text("<html>Not found</html>"), "foreign"),
        (other_zip, "foreign"),
        (lambda path: torch.save(torch.ones(1), path), "foreign"),
        (lambda path: torch.save({"weight": torch.ones(1)}, path), "foreign.*load_state_dict"),
        (lambda path: torch.save({"accel_format_version": FORMAT_VERSION + 1}, path), "newer accel.*Upgrade"),
        (lambda path: torch.save({"state_dict": {}, "x": Touches()}, path), "pickled.*mkdir.*weights_only=False"),
        (lambda path: torch.save({"accel_format_version": 1, "accel_types": 3}, path), "Could not rebuild"),
    ],
)
def test_a_bad_file_is_told_apart(make, message):
    make(Path("x.ckpt"))
    with pytest.raises(CheckpointError, match=message):
        read_checkpoint("x.ckpt")
    assert not Path("ran").exists()


def test_pickles_load_when_asked():
    torch.save({"state_dict": {}, "x": Touches()}, "x.ckpt")
    read_checkpoint("x.ckpt", weights_only=False)
    assert Path("ran").exists()


def test_torchs_old_format_loads():
    torch.save({"state_dict": {"w": torch.ones(1)}}, "x.ckpt", _use_new_zipfile_serialization=False)
    assert read_checkpoint("x.ckpt")["state_dict"] == {"w": 1}


@pytest.mark.parametrize(
    "value",
    [
        Path("a/b"),
        Size.SMALL,
        np.float32(0.5),
        np.int64(2),
        np.array([1.5]),
        Namespace(a=1),
        timedelta(hours=1),
        OmegaConf.create({"a": [1, {"b": "c"}]}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_data_that_lightning_pickles_loads_safely(value):
    torch.save({"state_dict": {}, "hyper_parameters": {"x": value}}, "x.ckpt")
    allowed_before = set(torch.serialization.get_safe_globals())
    back = read_checkpoint("x.ckpt")["hyper_parameters"]["x"]
    assert (type(back), back) == (type(value), value)
    assert set(torch.serialization.get_safe_globals()) == allowed_before


def test_the_newest_is_the_last_written_that_can_be_resumed(capsys):
    assert newest_checkpoint("nowhere") is None
    write("a/long.ckpt", step=100, time=10)
    wanted = write("b/c/short.ckpt", step=5, time=20)
    write("b/c/same_time.ckpt", step=4, time=20)
    write(".venv/not_ours.ckpt")
    Path("b/cut.ckpt").write_bytes(wanted.read_bytes()[:100])
    write_checkpoint({"state_dict": {}}, "b/weights.ckpt")
    Path("b/half.ckpt").mkdir()
    assert newest_checkpoint(".") == wanted
    said = capsys.readouterr().err
    assert all(name in said for name in ("cut.ckpt", "weights.ckpt", "half.ckpt"))


def test_a_newer_format_is_not_passed_over():
    write("old.ckpt", time=10)
    torch.save({"accel_format_version": FORMAT_VERSION + 1}, "new.ckpt")
    assert newest_checkpoint(".") == Path("new.ckpt")


def test_a_sharded_folder_is_found_read_and_removed():
    write("x.ckpt/meta.ckpt", step=7)
    assert newest_checkpoint(".") == Path("x.ckpt")
    assert read_checkpoint("x.ckpt")["global_step"] == 7
    remove_checkpoint("x.ckpt")
    remove_checkpoint("x.ckpt")
    assert os.listdir() == []
