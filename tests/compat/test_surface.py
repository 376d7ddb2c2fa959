"""accel has each public name and argument of the installed Lightning's classes, or refuses it with an alternative."""

import inspect
import re
from importlib import import_module

import pytest

import accel
from accel.utilities import MisconfigurationException

lightning = pytest.importorskip("lightning")
pytestmark = pytest.mark.slow

PACKAGES = ("callbacks", "loggers", "profilers", "strategies")
NEEDED = {
    "monitor": "loss",
    "save_dir": "logs",
    "batch_size_fn": len,
    "scheduling": {0: 1},
}
ADVICE = re.compile(r"\b(Use|Pass|Set|Call|Subclass|Choose|Move|Upload|Try|Run|Leave|Shard|subclass)\b")
REFUSED_HOOKS = {"configure_sharded_model"}
# accel calls these, and a program does not. docs/lightning.md lists how they differ.
OWN_PROTOCOL = {
    "Profiler": {"setup", "teardown"},
    "Strategy": {"backward", "batch_to_device", "on_exception"},
}


def theirs(package):
    module = import_module(f"lightning.pytorch.{package}")
    return {name: getattr(module, name) for name in module.__all__}


def pairs():
    for name in ("Trainer", "LightningModule", "LightningDataModule", "Fabric"):
        yield pytest.param(getattr(lightning, name), getattr(accel, name), id=name)
    for package in PACKAGES:
        for name, cls in theirs(package).items():
            if name in getattr(accel, package).__all__:
                yield pytest.param(cls, getattr(getattr(accel, package), name), id=name)


def make(cls, **given):
    """An instance, of a subclass if the class is abstract."""
    if abstract := getattr(cls, "__abstractmethods__", ()):
        cls = type(cls.__name__, (cls,), dict.fromkeys(abstract))
    needed = {name: NEEDED[name] for name, each in named(cls).items() if each.default is each.empty}
    needed |= {"save_dir": "logs"} if cls.__name__ in ("CSVLogger", "TensorBoardLogger") else {}
    return cls(**needed | given)


def named(function):
    parameters = inspect.signature(function).parameters
    return {
        name: each
        for name, each in parameters.items()
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD) and name not in ("self", "cls") and name[0] != "_"
    }


def takes_more(function):
    return any(
        each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in inspect.signature(function).parameters.values()
    )


def unexplained_attributes(names, instance):
    for name in names:
        if name in dir(instance) or name in getattr(type(instance), "__annotations__", ()):
            continue
        try:
            getattr(instance, name)
        except AttributeError as error:
            if not ADVICE.search(str(error)):
                yield name


def ours_in_use(cls):
    if issubclass(cls, accel.strategies.Strategy):  # It has its devices only once a Trainer has it.
        return accel.Trainer(accelerator="cpu", devices=1, strategy=make(cls), logger=False).strategy
    return make(cls)


@pytest.fixture(autouse=True)
def _no_services(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())


@pytest.mark.parametrize("package", [*PACKAGES, "utilities"])
def test_each_class_is_there_or_names_an_alternative(package):
    for name in theirs(package).keys() - set(getattr(accel, package).__all__):
        with pytest.raises(ImportError, match=ADVICE):
            getattr(getattr(accel, package), name)


@pytest.mark.parametrize(("cls", "ours"), list(pairs()))
def test_each_attribute_is_there_or_names_an_alternative(cls, ours):
    # Building Lightning's loggers for services would load their clients, and adds no public name.
    source = cls if cls.__name__ in ("MLFlowLogger", "WandbLogger") else make(cls)
    names = {name for name in dir(source) if not name.startswith("_")} - REFUSED_HOOKS
    assert sorted(unexplained_attributes(names, ours_in_use(ours))) == []


@pytest.mark.parametrize(("cls", "ours"), list(pairs()))
def test_each_method_takes_lightnings_arguments(cls, ours):
    exempt = {name for base in cls.__mro__ for name in OWN_PROTOCOL.get(base.__name__, ())}
    lacking = [
        f"{name}({argument})"
        for name in dir(cls)
        if name[0] != "_" and name not in exempt and inspect.isroutine(own := getattr(ours, name, None))
        if inspect.isroutine(getattr(cls, name)) and not takes_more(own)
        for argument in named(getattr(cls, name)).keys() - named(own).keys()
    ]
    assert lacking == []


@pytest.mark.parametrize(("cls", "ours"), list(pairs()))
def test_a_constructor_takes_lightnings_defaults_and_explains_what_it_refuses(cls, ours):
    if ours is accel.strategies.Strategy:
        pytest.skip("Lightning's is abstract, and accel's has no constructor.")
    parameters = named(cls)
    defaults = {name: each.default for name, each in parameters.items() if each.default is not each.empty}
    if ours is accel.strategies.SingleDeviceStrategy:
        del defaults["device"]  # Any device is refused, with the Trainer's arguments as the way out.
    make(ours, **defaults)
    passes_them_on = issubclass(ours, accel.loggers.Logger | accel.callbacks.LambdaCallback)
    inherited = {name for base in ours.__mro__[:-1] for name in named(base)}
    for name in () if passes_them_on else defaults.keys() - inherited - {"record_module_names"}:
        with pytest.raises(MisconfigurationException, match=ADVICE):
            make(ours, **{name: "something"})


@pytest.mark.parametrize("hook", REFUSED_HOOKS)
def test_a_hook_that_accel_lacks_is_refused(hook):
    model = type("Model", (accel.Module,), {hook: lambda self: None})()
    with pytest.raises(MisconfigurationException, match=f"never calls Model.{hook}. Move"):
        accel.Trainer(accelerator="cpu", logger=False).predict(model, [1])


def test_seed_everything_takes_lightnings_arguments():
    assert named(accel.seed_everything).keys() == named(lightning.seed_everything).keys()


def test_the_walk_finds_a_name_that_is_not_explained():
    assert list(unexplained_attributes(["to_yaml", "invented"], accel.callbacks.ModelCheckpoint())) == ["invented"]
