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
LAYERS = [("cli",), ("config",), ("trainer",), ("engine",), ("strategies",), ("accelerators",)]
ON_TOP = ("migration", "simulation", "operators", "export")
DEVICES = {"cpu", "cuda", "mps", "xla", "hpu", "xpu", "tpu", "gpu"}
# `accel check` names operator tables, one of which is called "hpu".
KNOWS_DEVICES = ("accelerators/", "migration/", "simulation/", "operators/", "strategies/xla.py", "cli/check.py")


def layer_of(name):
    return next((index for index, names in enumerate(LAYERS) if name.startswith(names)), None)


def imports(node):
    """What the code imports from accel when it runs."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    if isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    for child in ast.iter_child_nodes(node):
        yield from imports(child)


def upward_imports(name, source):
    own = layer_of(name)
    found = [module for module in imports(ast.parse(source)) if module.startswith("accel.")]
    layers = {module: layer_of(module.removeprefix("accel.")) for module in found}
    return [module for module, layer in layers.items() if own is not None and layer is not None and layer < own]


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


def test_imports_go_one_way():
    assert upward_imports("engine/plan.py", "def f():\n    from accel import trainer")
    found = {name: upward_imports(name, path.read_text("utf-8")) for name, path in FILES.items()}
    assert not {name: modules for name, modules in found.items() if modules}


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
    assert "accel.trainer" in loaded
    assert not [name for name in loaded if name.startswith(unwanted)]
