"""The rules of docs/architecture.md."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "accel"
STRATEGIES = PACKAGE.parent / "strategies"
FILES = {
    **{path.relative_to(PACKAGE).as_posix(): path for path in PACKAGE.rglob("*.py")},
    **{f"strategies/{path.name}": path for path in STRATEGIES.glob("*.py")},
}
# Each part, and the parts that it may import besides those of the layers below it.
LAYERS = [
    {"cli": ()},
    {"config": ()},
    {"trainer": ("callbacks", "loggers", "profilers")},
    {"callbacks": ("loggers",), "loggers": (), "profilers": (), "utilities": ()},
    {"engine": ()},
    {"strategies": ("data", "checkpoint"), "checkpoint": ("data",), "data": ()},
    {"distributed": ()},
    {"accelerators": ()},
    {"hyperparameters": ("notices", "errors"), "randomness": ("notices", "errors"), "internals": ("notices",)},
    {"notices": (), "errors": ()},
]
DEPTHS = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}
ON_TOP = (
    "compat",
    "pytorch",
    "migration",
    "simulation",
    "operators",
    "export",
    "estimate",
    "show",
    "weights",
    "tuner",
    "testing",
    "demos",
)
# These stand in for the insides of torch and of vendors' libraries, or adapt to them.
KNOWS_INSIDES = (
    "internals.py",
    "trainer/torchmetrics.py",
    "accelerators/xla.py",
    "strategies/xla.py",
    "compat/",
    "migration/",
    "simulation/",
    "operators/",
    "export/",
    "weights/libraries.py",
    "estimate/",
)
DEVICES = {"cpu", "cuda", "mps", "xla", "hpu", "xpu", "tpu", "gpu"}
# `accel check` names operator tables, one of which is called "hpu".
KNOWS_DEVICES = (
    "accelerators/",
    "migration/",
    "simulation/",
    "operators/",
    "estimate/",
    "strategies/xla.py",
    "cli/check.py",
)


def imports(node, kind="import"):
    """What the code imports from accel, and whether for "types" only, "lazily", or by a plain "import"."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        kind = "types"
    elif isinstance(node, ast.FunctionDef):
        kind = "lazily"
    if isinstance(node, (ast.Import, ast.ImportFrom)):
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        yield from ((prefix + alias.name, kind) for alias in node.names if (prefix + alias.name).startswith("accel."))
    for child in ast.iter_child_nodes(node):
        yield from imports(child, kind)


def is_allowed(own, other, kind):
    if own not in DEPTHS or own == other or other == "configs":
        return True
    if own == "cli" or (own in ("trainer", "config") and (other, kind) == ("migration", "lazily")):
        return True
    if other == "compat" and (kind == "lazily" or own == "utilities"):
        return True
    if own in ("callbacks", "loggers") and (other, kind) == ("trainer", "types"):
        return True
    return other in DEPTHS and (DEPTHS[other] > DEPTHS[own] or other in LAYERS[DEPTHS[own]][own])


def upward_imports(name, source):
    own = name.partition("/")[0].removesuffix(".py")
    return [module for module, kind in imports(ast.parse(source)) if not is_allowed(own, module.split(".")[1], kind)]


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in ("_replace", "_fields", "_make", "_asdict")


def private_uses(source):
    """Another object's private attribute, also through `getattr`, or another module's private name."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            if ast.unparse(node.value) not in ("self", "cls", "super()", "type(self)", "os", "sys"):
                yield ast.unparse(node)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "setattr", "hasattr"):
            owner, name = node.args[:2]
            if isinstance(name, ast.Constant) and is_private(name.value) and ast.unparse(owner) != "self":
                yield ast.unparse(node)
        elif isinstance(node, ast.ImportFrom):
            names = [*(node.module or "").split("."), *(alias.name for alias in node.names)]
            if any(map(is_private, names)):
                yield ast.unparse(node)


def device_branches(source):
    """Comparisons with a device's name, and uses of a device's own module or class."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, (ast.Compare, ast.MatchValue)) or (
            isinstance(node, ast.Call) and ast.unparse(node.func).endswith("startswith")
        ):
            constants = [part.value for part in ast.walk(node) if isinstance(part, ast.Constant)]
            if DEVICES.intersection(constants):
                yield ast.unparse(node)
        elif isinstance(node, ast.Attribute) and node.attr.removeprefix("is_") in DEVICES - {"cpu"}:
            yield ast.unparse(node)
        elif isinstance(node, ast.Name) and node.id in {f"{device.upper()}Accelerator" for device in DEVICES}:
            yield node.id


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("engine/step.py", "def f():\n    from accel import trainer"),
        ("engine/step.py", "if TYPE_CHECKING:\n    from accel.trainer.module import Module"),
        ("data/stream.py", "from accel.strategies import Strategy"),
        ("callbacks/timer.py", "from accel.trainer.trainer import Trainer"),
        ("trainer/run.py", "import accel.simulation"),
    ],
)
def test_an_upward_import_is_noticed(name, source):
    assert upward_imports(name, source)


def test_imports_go_one_way():
    found = {name: upward_imports(name, path.read_text("utf-8")) for name, path in FILES.items()}
    assert not {name: modules for name, modules in found.items() if modules}


def test_every_part_has_its_place():
    parts = {name.partition("/")[0].removesuffix(".py") for name in FILES}
    assert parts - {"__init__", "__main__", "configs"} == {*DEPTHS, *ON_TOP}
    assert len([path for path in PACKAGE.iterdir() if path.is_file()]) <= 10


@pytest.mark.parametrize(
    "source", ["trainer._data", "self.strategy._x = 1", "getattr(a, '_b')", "from a import _b", "from a._b import c"]
)
def test_a_private_use_is_noticed(source):
    assert list(private_uses(source))


def test_no_object_touches_anothers_private_attributes():
    others = {name: path for name, path in FILES.items() if not name.startswith(KNOWS_INSIDES)}
    found = {name: list(private_uses(path.read_text("utf-8"))) for name, path in others.items()}
    assert not {name: uses for name, uses in found.items() if uses}


def test_what_sits_on_top_uses_no_private_name_of_the_core():
    owners = ("trainer", "strategy", "accelerator", "engine", "batchnorm")
    for name, path in FILES.items():
        uses = private_uses(path.read_text("utf-8"))
        assert not [use for use in uses if use.startswith("from accel") or use.rpartition("._")[0].endswith(owners)], (
            name
        )


@pytest.mark.parametrize("source", ["device.type == 'cuda'", "name in ('xpu', 'hpu')", "torch.cuda.init()", "x.is_mps"])
def test_a_branch_on_a_device_is_noticed(source):
    assert list(device_branches(source))


def test_only_device_code_branches_on_a_device():
    others = {name: path for name, path in FILES.items() if not name.startswith(KNOWS_DEVICES)}
    found = {name: list(device_branches(path.read_text("utf-8"))) for name, path in others.items()}
    assert not {name: branches for name, branches in found.items() if branches}


def test_start_up_imports_nothing_that_sits_on_top():
    code = "import sys; from accel import Trainer; Trainer(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    unwanted = (*(f"accel.{name}" for name in ON_TOP), "lightning.", "rich", "omegaconf", "torch._dynamo")
    assert "accel.trainer.trainer" in loaded
    assert not [name for name in loaded if name.startswith(unwanted)]


def test_imports_leave_the_garbage_collector_as_the_program_set_it():
    code = """
import gc, accel
accel.Callback
print(gc.isenabled())
own = [[]]
gc.freeze()
accel.Trainer
print(gc.isenabled(), not any(each is own for each in gc.get_objects()))
gc.disable()
accel.Engine
print(gc.isenabled())
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["True", "True", "True", "False"]
