import functools
import os
import random
import signal
import subprocess
import sys
import zipfile
from argparse import Namespace
from collections import Counter
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from unittest import mock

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
    with mock.patch("time.time_ns", return_value=time * 10**9) if time else nullcontext():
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


def test_a_changed_bit_anywhere_is_refused_or_harmless():
    whole = write("x.ckpt").read_bytes()
    generator = random.Random(0)
    for position in range(len(whole)):
        changed = bytearray(whole)
        changed[position] ^= generator.choice([1, 16, 128, 255])
        Path("x.ckpt").write_bytes(changed)
        try:
            found = newest_checkpoint(".")
        except CheckpointError as error:
            assert "is damaged" in str(error)
        else:
            checkpoint = read_checkpoint(found)
            assert (checkpoint["state_dict"]["w"].tolist(), checkpoint["global_step"]) == ([1] * 4, 1)


DAMAGE = {
    "zeros inside": lambda data: data[:8192] + bytes(4096) + data[12288:],
    "zeros first": lambda data: bytes(4096) + data[4096:],
    "all zeros": lambda data: bytes(len(data)),
    "cut": lambda data: data[:8192],
    "empty": lambda data: b"",
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_file_is_passed_over_but_never_for_a_fresh_start(damage):
    earlier, path = write("a/x.ckpt", time=10), write("b/x.ckpt", size=5000)
    path.write_bytes(damage(path.read_bytes()))
    for weights_only in (True, False):
        with pytest.raises(CheckpointError, match=r"is (damaged|truncated)"):
            read_checkpoint(path, weights_only=weights_only)
    assert newest_checkpoint("b", "a") == earlier
    with pytest.raises(CheckpointError, match=r"Every checkpoint .* is damaged.*x\.ckpt.*start afresh"):
        newest_checkpoint("b")


def test_files_that_are_not_a_trainers_allow_a_fresh_start():
    write_checkpoint({"model": {"w": torch.ones(1)}}, "engine.ckpt")
    torch.save(torch.nn.Linear(1, 1), "pickled.ckpt")
    Path("page.ckpt").write_text("<html>")
    for name in ("zeros inside", "cut"):
        path = Path(f"weights, {name}.ckpt")
        write_checkpoint({"state_dict": {"w": torch.ones(5000)}}, path)
        path.write_bytes(DAMAGE[name](path.read_bytes()))
    assert newest_checkpoint(".") is None


def test_checksums_are_written_though_switched_off_and_files_without_them_load():
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"state_dict": {"w": torch.ones(1)}}, "without.ckpt")
        path = write("x.ckpt", size=5000)
        assert not torch.serialization.get_crc32_options()
    finally:
        torch.serialization.set_crc32_options(True)
    assert read_checkpoint("without.ckpt")["state_dict"] == {"w": 1}
    path.write_bytes(DAMAGE["zeros inside"](path.read_bytes()))
    with pytest.raises(CheckpointError, match="is damaged"):
        read_checkpoint(path)


def test_another_default_protocol_still_gives_files_that_plain_torch_opens(monkeypatch):
    monkeypatch.setattr(torch, "save", functools.partial(torch.save, pickle_protocol=4))
    assert torch.load(write("x.ckpt", step=3), weights_only=True)["global_step"] == 3


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_later_protocols_load_without_running_code(protocol):
    shared = ["é" * 300, b"\xff\x00", 1j, 2**70, torch.Size([2]), torch.half, torch.device("cpu"), Counter(a=1)]
    values = {"a": shared, "b": shared, "torch": [(str(n), "torch", -n / 3) for n in range(9000)]}
    weights = torch.nn.BatchNorm1d(2).bfloat16().state_dict()
    torch.save({"state_dict": weights, "optimizer_states": [], **values}, "x.ckpt", pickle_protocol=protocol)
    back = read_checkpoint(newest_checkpoint("."))
    torch.testing.assert_close(back["state_dict"], weights)
    assert {key: back[key] for key in values} == values

    torch.save({"state_dict": {}, "x": Touches()}, "x.ckpt", pickle_protocol=protocol)
    with pytest.raises(CheckpointError, match=r"pickled.*mkdir"):
        read_checkpoint("x.ckpt")
    assert not Path("ran").exists()


def test_only_old_staging_folders_are_cleared():
    old, busy, users = Path(".accel-0123456789ab.tmp"), Path(".accel-ba9876543210.tmp"), Path(".accel-notes.tmp")
    for folder in (old, busy, users):
        folder.mkdir()
        (folder / "__0_0.distcp").touch()
        os.utime(folder, (1, 1))
        if folder is not busy:
            os.utime(folder / "__0_0.distcp", (1, 1))
    write("x.ckpt")
    assert set(Path().iterdir()) == {busy, users, Path("x.ckpt")}


@pytest.mark.parametrize("use", [write, read_checkpoint, remove_checkpoint, newest_checkpoint])
def test_a_nul_in_a_path_is_named(use):
    with pytest.raises(MisconfigurationException, match="NUL character"):
        use("a\0b.ckpt")
