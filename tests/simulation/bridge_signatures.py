"""The signatures in Intel's source, for those names that the simulated Gaudi driver has.

To refresh them from a checkout of HabanaAI/gaudi-pytorch-bridge and an unpacked habana-pyhlml wheel:
python -m tests.simulation.bridge_signatures BRIDGE/python_packages WHEEL > tests/simulation/bridge_signatures.txt
"""

import ast
import importlib
import inspect
import sys
from pathlib import Path

import accel

ROOT = "habana_frameworks.torch"
MODULES = [
    *(f"{ROOT}.{name}" for name in ("core", "distributed.hccl", "hpu", "hpu.graphs", "utils.internal")),
    *(f"{ROOT}.hpex.{name}" for name in ("kernels", "normalization", "optimizers")),
    "pyhlml",
]
# torch asks this of a plugged-in device. On real hardware "hpu" is built into torch.
OURS_ALONE = {"get_amp_supported_dtype"}


def simulated_signatures():
    """By module and name; a class has its constructor under its own name, and its methods under Class.method."""
    found = {}
    for module in MODULES:
        for name, value in vars(importlib.import_module(module)).items():
            if name[0] == "_" or name in OURS_ALONE or not callable(value) or name == "HLMLError":
                continue
            if name != "FusedSDPA":
                found[module, name] = _of_function(value)
            for key, method in inspect.getmembers(value, inspect.isfunction) if inspect.isclass(value) else ():
                if key[0] != "_" and method.__module__.startswith("accel."):
                    found[module, f"{name}.{key}"] = _of_function(method)
    return found


def _text(parameters):
    return f"({', '.join(name + default for name, default in parameters if name not in ('self', 'cls', 'ctx'))})"


def _of_function(function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.kind != p.VAR_KEYWORD]
    required = (inspect.Parameter.empty, sys.modules["torch.optim.optimizer"].required)
    return _text((p.name, "" if p.default in required else f"={p.default!r}") for p in parameters)


def _of_node(node):
    defaults = ["" if (text := ast.unparse(value)) == "required" else f"={text}" for value in node.args.defaults]
    names = [argument.arg for argument in node.args.args]
    return _text(zip(names, [""] * (len(names) - len(defaults)) + defaults, strict=True))


def _source_signatures(path):
    found = {}
    for file in sorted(path.glob("*.py")) if path.is_dir() else [path.with_suffix(".py")]:
        for node in ast.parse(file.read_text()).body:
            if isinstance(node, ast.FunctionDef):
                found.setdefault(node.name, _of_node(node))
            for method in node.body if isinstance(node, ast.ClassDef) else ():
                if isinstance(method, ast.FunctionDef):
                    suffix = {"__init__": "", "__new__": "", "forward": ".apply"}.get(method.name, f".{method.name}")
                    found.setdefault(node.name + suffix, _of_node(method))
    return found


if __name__ == "__main__":
    accel.simulate("hpu")
    for module, name in sorted(simulated_signatures()):
        source = Path(sys.argv[2 if module == "pyhlml" else 1], *module.split("."))
        print(module, name, _source_signatures(source)[name])
