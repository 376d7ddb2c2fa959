"""Values of any type go into a file that plain torch opens, and come back without running anything."""

import dataclasses
import enum
import os
import random
import subprocess
import sys
from argparse import Namespace
from collections import Counter, OrderedDict, namedtuple
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import DictConfig, OmegaConf

from accel.checkpoint.files import read_checkpoint, write_checkpoint
from accel.errors import CheckpointError


class Size(enum.Enum):
    SMALL = "small"
    BOTH = (1, 2)


class Level(enum.IntEnum):
    HIGH = 3


class Rights(enum.Flag):
    READ = 1
    WRITE = 2


@dataclasses.dataclass(frozen=True)
class Settings:
    folder: Path
    size: Size = Size.SMALL


Point = namedtuple("Point", "x y")


class Touches:
    """Unpickling it makes a folder, which shows that pickled code ran."""

    def __reduce__(self):
        return os.mkdir, ("ran",)


VALUES = [
    *(Path("data/é.txt"), Size.SMALL, Size.BOTH, Level.HIGH, Rights.READ | Rights.WRITE),
    *(np.float64(0.1), np.float32(0.1), np.float16(2), np.int64(-3), np.uint64(2**63 + 1), np.bool_(True)),
    *(np.str_("a"), np.complex64(1j), Namespace(a=Path("x"), b=Namespace(c=1)), Settings(Path("x"))),
    *(OmegaConf.create({"a": [1, {"b": None}], "p": Path("x")}), OmegaConf.create([1, 2]), Point(1, Path("y"))),
    *(timedelta(days=1, microseconds=5), b"", b"\xff", range(1, 9, 2), {1, Size.SMALL}, frozenset({2})),
    *((1, (2, 3)), Counter({3: 1}), OrderedDict(b=1, a=2), {Size.SMALL: Path("x"), 2: 3}, 2**130, float("inf"), 1j),
    *(torch.bfloat16, torch.device("cpu"), torch.Size([2]), None, "${x}"),
]


def round_trip(value, **options):
    write_checkpoint({"value": value}, "x.ckpt")
    return read_checkpoint("x.ckpt", **options)["value"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_value_comes_back_with_its_type(value):
    back = round_trip(value)
    assert (type(back), back) == (type(value), value)
    assert torch.serialization.get_unsafe_globals_in_checkpoint("x.ckpt") == []


def test_random_nests_come_back():
    rng = random.Random(0)

    def nest(depth):
        if depth == 0:
            return rng.choice(VALUES)
        items = [nest(rng.randrange(depth)) for _ in range(rng.randrange(4))]
        named = {f"k{i}": item for i, item in enumerate(items)}
        return rng.choice([items, tuple(items), named, dict(enumerate(items)), Namespace(**named)])

    nests = [nest(4) for _ in range(300)]
    assert round_trip(nests) == nests


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6.0).reshape(2, 3).T[::-1],
        np.array([2**32 - 1], np.uint32),
        np.array([1.5], ">f4"),
        np.array(["a", "bc"]),
        np.array(True),
        np.empty((0, 3)),
    ],
)
def test_arrays_come_back(array):
    np.testing.assert_array_equal(round_trip(array), array, strict=True)


def test_plain_torch_opens_the_file_and_sees_plain_values():
    named = {"path": Path("a/b"), "size": Size.SMALL, "lr": np.float64(0.5), "tree": OmegaConf.create({"a": [1]})}
    write_checkpoint({"hyper_parameters": named, "all": VALUES}, "x.ckpt")
    code = (
        "import sys; sys.modules['accel'] = sys.modules['omegaconf'] = None; import torch;"
        "print(torch.load('x.ckpt', weights_only=True)['hyper_parameters'])"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert printed.strip() == str({"path": "a/b", "size": "small", "lr": 0.5, "tree": {"a": [1]}})


def test_a_state_dict_keeps_layer_versions_and_tied_weights():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    model[1].weight = model[0].weight
    back = round_trip(model.state_dict())
    assert back._metadata == model.state_dict()._metadata
    assert back["0.weight"].data_ptr() == back["1.weight"].data_ptr()


def test_saving_leaves_the_original_alone():
    value = {"a": [Path("x")], "b": {Size.SMALL: 1}}
    round_trip(value)
    assert value == {"a": [Path("x")], "b": {Size.SMALL: 1}}


def test_config_nodes_are_resolved_and_never_interpolated_again():
    config = OmegaConf.create({"n": 4, "model": {"width": "${n}", "text": r"\${oc.env:HOME}", "broken": "${no}"}})
    back = round_trip(config.model)
    assert isinstance(back, DictConfig)
    assert dict(back) == {"width": 4, "text": "${oc.env:HOME}", "broken": "${no}"}


def test_pickled_code_runs_only_when_asked():
    with pytest.warns(UserWarning, match=r"checkpoint\['value'\] is a Touches.*weights_only=False"):
        placeholder = round_trip(Touches())
    with pytest.raises(CheckpointError, match="weights_only=False"):
        placeholder.anything()
    write_checkpoint({"value": placeholder}, "again.ckpt")
    assert not Path("ran").exists()
    read_checkpoint("again.ckpt", weights_only=False)
    assert Path("ran").exists()


@pytest.mark.filterwarnings("ignore:checkpoint")
def test_classes_that_the_user_has_allowed_load():
    with torch.serialization.safe_globals([torch.nn.ReLU]):
        assert isinstance(round_trip(torch.nn.ReLU()), torch.nn.ReLU)


def test_what_cannot_be_pickled_does_not_cost_the_weights():
    with pytest.warns(UserWarning) as caught:
        back = round_trip({"f": lambda: 1, "w": torch.ones(1)})
    assert "saved without it" in str(caught[0].message)
    assert back["w"] == 1
    with pytest.raises(CheckpointError, match="could not be saved"):
        back["f"]()


def test_a_module_that_the_file_names_is_not_imported(monkeypatch, tmp_path):
    Path("their_code.py").write_text("import enum\nclass Color(enum.Enum):\n    RED = 'red'\n")
    monkeypatch.syspath_prepend(tmp_path)
    write_checkpoint({"value": Size.SMALL}, "x.ckpt")
    stored = torch.load("x.ckpt")
    stored["accel_types"]["items"]["value"].update(module="their_code", name="Color")
    torch.save(stored, "x.ckpt")
    with pytest.warns(UserWarning, match="their_code.Color, which is not imported"):
        assert read_checkpoint("x.ckpt")["value"] == "small"
    assert "their_code" not in sys.modules


def test_a_file_edited_with_plain_torch_still_reads():
    write_checkpoint({"hyper_parameters": {"a": Path("x"), "b": Path("y")}, "c": Size.SMALL}, "x.ckpt")
    stored = torch.load("x.ckpt")
    del stored["c"], stored["hyper_parameters"]["a"]
    stored["hyper_parameters"]["b"] = "z"
    torch.save(stored, "x.ckpt")
    assert read_checkpoint("x.ckpt")["hyper_parameters"] == {"b": Path("z")}
