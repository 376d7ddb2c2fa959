import copy
import functools
import inspect
import pickle
import warnings
from argparse import Namespace
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

import accel
from accel.checkpoint import hyperparameters
from accel.checkpoint.files import read_checkpoint, write_checkpoint
from accel.utilities import AttributeDict

pytestmark = pytest.mark.filterwarnings("error")


def save(owner):
    write_checkpoint({"state_dict": {}, **hyperparameters.to_checkpoint(owner)}, "x.ckpt")
    return "x.ckpt"


def again(model, cls=None, **overrides):
    return (cls or type(model)).load_from_checkpoint(save(model), **overrides)


class Base(accel.Module):
    def __init__(self, width=1, lr=0.1, backbone=None):
        super().__init__()
        self.save_hyperparameters(ignore="backbone")
        self.got = (width, lr, backbone)


class Renames(Base):
    def __init__(self, size, net=None, **kwargs):
        super().__init__(width=size, backbone=net, **kwargs)


class Transforms(Base):
    def __init__(self, width, **kwargs):
        width *= 2
        super().__init__(width + kwargs.pop("more"), **kwargs)
        self.save_hyperparameters()


class Fixes(Renames):
    def __init__(self, **kwargs):
        super().__init__(7, **kwargs)


class Forwards(Base):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)


class Inherits(Transforms):
    pass


class ByPlace(Base):
    def __init__(self, first, /, second=2, *sizes):
        super().__init__((first, second, sizes))


class Mutates(Base):
    def __init__(self, sizes, options):
        sizes.append(1)
        super().__init__(tuple(sizes), options.pop("lr"))


class Quiet(accel.Module):
    def __init__(self, width):
        super().__init__()
        self.got = width


class SavesAlone(Quiet):
    def __init__(self, width):
        super().__init__(width * 2)
        self.save_hyperparameters()
        self.hparams.width += 1


class Mixin:
    def __init__(self, half, **kwargs):
        super().__init__(width=half * 2, **kwargs)


class Mixed(Mixin, Base):
    pass


@dataclass(eq=False)
class Declared(accel.Module):
    width: int
    sizes: list = field(default_factory=lambda: [3])

    def __post_init__(self):
        super().__init__()
        self.width *= 2
        self.save_hyperparameters()
        self.got = (self.width, self.sizes)


MODELS = {
    "renames": lambda: Renames(3, lr=0.5),
    "transforms": lambda: Transforms(3, more=1),
    "fixes": lambda: Fixes(lr=0.5),
    "forwards": lambda: Forwards(3, 3),
    "inherits": lambda: Inherits(3, more=1),
    "by place": lambda: ByPlace(1, 5, 6, 7),
    "mutates": lambda: Mutates([4], {"lr": 0.5}),
    "child saves": lambda: SavesAlone(3),
    "mixin": lambda: Mixed(2, lr=0.5),
    "dataclass": lambda: Declared(2),
}


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_the_call_is_repeated(make):
    model = make()
    for source in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), again(model)):
        loaded = again(source)
        assert (loaded.got, loaded.hparams) == (model.got, model.hparams)
    for parent in (Base, Quiet):
        if isinstance(model, parent):
            assert again(model, parent).got == model.got


def test_overrides_replace_the_outermost_arguments():
    assert again(Transforms(3, more=1), width=5, lr=2).got == (11, 2, None)
    assert again(Forwards(3, 3), lr=2).got == (3, 2, None)
    assert again(ByPlace(1, 5, 6), first=0, sizes=[8, 9]).got[0] == (0, 5, (8, 9))
    with pytest.raises(TypeError, match="nonsense"):
        again(Base(), nonsense=1)


def test_a_parents_checkpoint_builds_a_subclass():
    assert again(Base(3, 0.5), Forwards).got == (3, 0.5, None)


def test_what_a_run_changed_comes_back():
    model = Fixes()
    model.hparams.lr = 0.5
    assert again(model).hparams.lr == 0.5


def test_the_signature_and_its_errors_are_the_constructors():
    assert str(inspect.signature(Inherits)) == "(width, **kwargs)"
    with pytest.raises(TypeError, match=r"Transforms.__init__\(\) missing"):
        Inherits()


@pytest.mark.parametrize(
    ("make", "name"), [(lambda net: Renames(1, net), "net"), (lambda net: Forwards(1, 0.1, net), "backbone")]
)
def test_an_ignored_argument_is_stored_under_no_name(make, name):
    weights = torch.ones(5000)
    assert again(make(weights), **{name: "given"}).got[2] == "given"
    assert Path("x.ckpt").stat().st_size < 5000


def test_an_argument_that_was_not_named_is_not_stored(capsys):
    class Named(accel.Module):
        def __init__(self, lr, token=None):
            super().__init__()
            self.save_hyperparameters("lr")

    assert again(Named(0.5, "a secret")).hparams == {"lr": 0.5}
    assert b"a secret" not in Path("x.ckpt").read_bytes()
    assert "was given token" in capsys.readouterr().err


def test_an_argument_that_the_constructor_removes_is_not_stored():
    class Removes(accel.Module):
        def __init__(self, lr, token=None):
            super().__init__()
            self.save_hyperparameters()
            del self.hparams["token"]

    assert again(Removes(0.5, "a secret")).hparams == {"lr": 0.5}
    assert b"a secret" not in Path("x.ckpt").read_bytes()


def test_a_large_argument_is_stored_once():
    words = [f"word{number}" for number in range(1000)]
    assert again(Forwards(words)).got[0] == words
    assert Path("x.ckpt").read_bytes().count(b"word999") == 1


@dataclass(frozen=True)
class Settings:
    lr: float
    net: dict


class Attributes(dict):
    def __init__(self, **entries):
        super().__init__(entries)
        self.__dict__ = self


class Configured(accel.Module):
    def __init__(self, config, seed=0):
        super().__init__()
        self.save_hyperparameters(config)
        self.got = (type(config), config, seed)


KINDS = [
    dict,
    AttributeDict,
    Attributes,
    Namespace,
    SimpleNamespace,
    Settings,
    lambda **entries: OmegaConf.create(entries),
]


@pytest.mark.parametrize("kind", KINDS)
def test_a_config_keeps_its_type(kind):
    config = kind(lr=0.5, net={"width": 3})
    assert again(Configured(config, 4)).got == (type(config), config, 4)
    assert torch.load("x.ckpt")["hyper_parameters"] == {"lr": 0.5, "net": {"width": 3}}
    assert again(Configured(config), lr=2).got[1] == kind(lr=2, net={"width": 3})
    loaded = again(Base(config)).got[0]
    assert (type(loaded), loaded) == (type(config), config)
    assert kind is dict or loaded.lr == 0.5


def test_a_datamodules_call_is_repeated():
    class Data(accel.DataModule):
        def __init__(self, batch_size):
            super().__init__()
            self.save_hyperparameters()
            self.got = batch_size

    class Doubled(Data):
        def __init__(self, batch_size):
            batch_size *= 2
            super().__init__(batch_size)

    assert Doubled.load_from_checkpoint(save(Doubled(4))).got == 8


class Plain:
    pass


def differences(saved, model, with_record=True):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        checkpoint = read_checkpoint(save(saved))
        if not with_record:
            del checkpoint["accel_constructor"]
        caught.clear()
        hyperparameters.warn_of_differences(model, checkpoint, "x.ckpt")
    return " ".join(str(warning.message) for warning in caught)


@pytest.mark.parametrize("with_record", [True, False])
def test_equal_values_raise_no_alarm(with_record):
    def make():
        values = [Plain(), torch.nn.ReLU(), functools.partial(max, Plain()), lambda: 0, float("nan"), {"a", "b"}]
        values += [torch.ones(500), np.ones(2), np.float32(0.1), Path("a"), OmegaConf.create({"a": [1]}), [Plain()]]
        return Base(dict(enumerate(values)), Settings(1, {}))

    assert not differences(make(), make(), with_record)


@pytest.mark.parametrize(
    ("there", "here", "said"),
    [
        (1, 2, "width (1 there, 2 here)"),
        ({"a": {"b": "x", "c": 1}}, {"a": {"b": "y", "c": 1}}, ": width.a.b ('x' there, 'y' here)."),
        ({"a": 1}, {"a": 1, "b": None}, "width.b (not set there, None here)"),
        ([0] * 5000, [0] * 4999 + [1], "5,000 items"),
        (torch.nn.ReLU, torch.nn.GELU, "(ReLU there, GELU here)"),
        (torch.nn.Dropout(0.1), torch.nn.Dropout(0.2), "p=0.2"),
        (torch.zeros(5000), torch.eye(5000, 1).flatten().roll(2500), "shape [5000]"),
    ],
)
def test_a_difference_is_named_with_both_values(there, here, said):
    assert said in differences(Base(there), Base(here))


def test_what_the_run_itself_changed_is_no_difference():
    model = Base({"a": 1})
    model.hparams.lr, model.hparams.steps = 0.01, 5
    model.hparams.width["a"] = 2
    assert not differences(model, Base({"a": 1}))
    assert not differences(model, again(model))
    assert "lr (0.01 there, 0.3 here)" in differences(model, Base({"a": 1}, 0.3))


@pytest.mark.parametrize("base", [accel.Module, accel.DataModule])
def test_a_subclass_chooses_the_keys_of_its_hyperparameters(base):
    class Usual(base):
        def __init__(self, config):
            super().__init__()
            self.save_hyperparameters(config)

    class Own(Usual):
        CHECKPOINT_HYPER_PARAMS_KEY, CHECKPOINT_HYPER_PARAMS_NAME = "settings", "argument"

    saved = torch.load(save(Own({"width": 3})))
    assert (saved["settings"], saved["argument"]) == ({"width": 3}, "config")
    assert base.CHECKPOINT_HYPER_PARAMS_KEY not in saved
    assert Own.load_from_checkpoint("x.ckpt").hparams == {"width": 3}
    assert again(Usual({"width": 4}), Own).hparams == {"width": 4}
    torch.save({"state_dict": {}, "settings": {"width": 5}, "argument": "config"}, "lightnings.ckpt")
    assert Own.load_from_checkpoint("lightnings.ckpt").hparams == {"width": 5}
