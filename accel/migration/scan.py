"""Lists the CUDA-only calls in source code without running it, and judges each by the table of rules."""

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from accel.migration import libraries, nvml
from accel.migration.guards import Guards
from accel.migration.patches import no_rule
from accel.migration.rules import (
    BLOCKING,
    FACTORIES,
    FFTS,
    MATCHED,
    PRODUCTS,
    REDUCTIONS,
    WIDENED,
    Rule,
    table,
    usual_name,
)
from accel.migration.sources import Unreadable, find_files, parse, read_cells
from accel.migration.target import Target

NOTE = "note"
"""The verdict on what would block, were it not guarded."""

_REWRITE = "Write it with torch operators, or keep it behind a check of the device with a torch fallback."
_ATTENTION = "Use torch.nn.functional.scaled_dot_product_attention."
# No rule can carry these, since they are CUDA programs and not calls.
_FOREIGN = {
    "triton": ("a Triton kernel", f"{_REWRITE} torch.compile can fuse the result."),
    "cupy": ("CuPy", "Use torch tensors, or NumPy on the host."),
    "cupyx": ("CuPy", "Use torch tensors, or SciPy on the host."),
    "cudf": ("cuDF", "Use pandas or Polars on the host."),
    "pycuda": ("a CUDA kernel", _REWRITE),
    "numba.cuda": ("a CUDA kernel", _REWRITE),
    "amp_C": ("apex's CUDA extension", "Use the classes of apex.optimizers, or torch's _foreach operators."),
    "torch.utils.cpp_extension.CUDAExtension": ("a custom CUDA extension", _REWRITE),
    "flash_attn": ("a CUDA attention kernel", _ATTENTION),
    "xformers.ops": ("a CUDA attention kernel", _ATTENTION),
    "transformer_engine": ("NVIDIA's Transformer Engine", "Use torch.nn's layers under autocast."),
    "tensorrt": ("TensorRT", "Use torch.compile, or the vendor's own inference compiler."),
    "nvidia.dali": ("NVIDIA DALI", "Use a torch DataLoader."),
}
_EXTENSION_LOADERS = {"torch.utils.cpp_extension.load", "torch.utils.cpp_extension.load_inline"}
_DTYPES = {f"torch.{name}": getattr(torch, name) for name in ("half", "float16", "bfloat16", "double", "float64")}
_CUDA_WORD = re.compile(r"cuda(:.*)?|torch\.cuda\.\w+Tensor|(.*:)?nccl(,.*)?", re.IGNORECASE)
_ALWAYS_CUDA_METHODS = {"cuda", "pin_memory", "record_stream"}
# These are ordinary calls, unless an argument names CUDA or a dtype that the target lacks.
_BY_ARGUMENT = {f"torch.{name}" for name in FACTORIES} | {
    *(
        "torch.device",
        "torch.Generator",
        "torch.load",
        "torch.autocast",
        "torch.amp.custom_fwd",
        "torch.amp.custom_bwd",
    ),
    *("torch.set_default_device", "torch.set_default_dtype", "torch.set_default_tensor_type"),
    *("torch.jit.load", "torch.distributed.DeviceMesh", "torch.set_autocast_enabled", "torch.set_autocast_dtype"),
    *("torch.get_autocast_dtype", "torch.distributed.new_group", "torch.distributed.init_device_mesh"),
}
_ORDINARY = {"torch.manual_seed", "torch.histc", *WIDENED, *(f"torch.fft.{name}" for name in FFTS)}
_BY_KEYWORD = {
    "torch.utils.data.DataLoader": ("pin_memory",),
    "torch.nn.Embedding": ("sparse",),
    "torch.nn.EmbeddingBag": ("sparse",),
    "torch.nn.parallel.DistributedDataParallel": ("device_ids", "output_device"),
    "torch.distributed.barrier": ("device_ids",),
    **{f"torch.{name}": ("out_dtype",) for name in PRODUCTS},
    **{f"torch.optim.{name}": ("fused",) for name in ("Adam", "AdamW", "SGD", "Adagrad")},
}


@dataclass(frozen=True)
class Finding:
    file: str
    cell: int | None
    line: int
    call: str
    verdict: str
    effect: str
    fix: str


@dataclass
class Scan:
    files: int = 0
    findings: list[Finding] = field(default_factory=list)
    skipped: list[dict[str, str]] = field(default_factory=list)


def scan(paths: Iterable[Path], target: Target) -> Scan:
    result, rules = Scan(), table(target)
    unreadable: list[OSError] = []
    for path in dict.fromkeys(file for given in paths for file in find_files(given, unreadable)):
        try:
            for cell, line, name, rule in _scan_file(path, _Reader(target, rules), result):
                if target.is_cuda:
                    rule = Rule(name, MATCHED, "Unchanged.")
                result.findings.append(Finding(str(path), cell, line, name, rule.verdict, rule.effect, rule.fix))
            result.files += 1
        except Unreadable as error:
            result.skipped.append({"file": str(path), "reason": str(error)})
    result.skipped += [{"file": error.filename, "reason": str(error.strerror)} for error in unreadable]
    return result


def _scan_file(path: Path, reader: "_Reader", result: Scan) -> Iterator[tuple[int | None, int, str, Rule]]:
    if path.suffix.lower() == ".cu":
        yield None, 1, path.name, Rule(path.name, BLOCKING, "This is CUDA source.", _REWRITE)
        return
    for cell, code in read_cells(path):
        try:
            tree = parse(code, is_cell=cell is not None)
        except Unreadable as error:
            if cell is None:
                raise
            result.skipped.append({"file": str(path), "reason": f"cell {cell}, {error}"})
        else:
            yield from ((cell, line, rule.call, rule) for line, rule in reader.read(tree))


class _Reader:
    """Reads one file. Names hold for the whole file, and from one cell of a notebook to the next."""

    def __init__(self, target: Target, rules: dict[str, Rule]) -> None:
        self._target, self._rules = target, rules
        self._aliases = {"torch": "torch"}  # A notebook may get it from a cell that was skipped.
        self._starred: list[str] = []
        self._cuda_values: set[str] = set()
        self._stand_ins = libraries.contents()
        self._guards = Guards(self._name)

    def read(self, tree: ast.Module) -> list[tuple[int, Rule]]:
        nodes = sorted(
            (node for node in ast.walk(tree) if isinstance(node, (ast.stmt, ast.expr))),
            key=lambda node: (node.lineno, node.col_offset),
        )
        for node in nodes:
            self._learn(node)
        inner = {id(node.value) for node in nodes if isinstance(node, ast.Attribute)}
        inner |= {id(node.func) for node in nodes if isinstance(node, ast.Call)}
        inner |= {id(node.value) for node in nodes if isinstance(node, ast.Assign) and self._is_alias(node)}
        self._guards.read(tree)
        found: list[tuple[int, ast.AST, Rule]] = []
        for node in nodes:
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                found += [(node.lineno, node, rule) for rule in self._imports(node)]
            elif isinstance(node, ast.Call) and (rule := self._call(node)):
                # In a chain over several lines, a method stands where its name does.
                found.append((node.func.end_lineno or node.lineno, node, rule))
            elif isinstance(node, ast.ClassDef):  # `_use` lets a blocking name pass, and a subclass would call it.
                bases = ((base, self._named(self._name(base))) for base in node.bases)
                found += [(node.lineno, base, rule) for base, rule in bases if rule and rule.verdict == BLOCKING]
            elif id(node) not in inner and (rule := self._comparison(node) or self._use(node)):
                found.append((node.lineno, node, rule))
        return sorted(((line, self._excused(node, rule)) for line, node, rule in found), key=lambda item: item[0])

    def _excused(self, node: ast.AST, rule: Rule) -> Rule:
        reason = self._guards.reason(node) if rule.verdict == BLOCKING else None
        return Rule(rule.call, NOTE, f"{rule.effect.removesuffix(rule.fix).strip()} {reason}") if reason else rule

    def _learn(self, node: ast.AST) -> None:
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                self._aliases[alias.asname or top] = alias.name if alias.asname else top
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            for alias in node.names:
                if alias.name == "*":
                    self._starred.append(module)
                else:
                    self._aliases[alias.asname or alias.name] = f"{module}.{alias.name}"
        elif isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value:
            for name in node.targets if isinstance(node, ast.Assign) else [node.target]:
                if isinstance(name, ast.Tuple) and isinstance(node.value, ast.Tuple):
                    for part, value in zip(name.elts, node.value.elts, strict=False):
                        self._learn(ast.Assign([part], value))
                elif self._is_alias(node) and isinstance(name, ast.Name):
                    self._aliases[name.id] = self._name(node.value)
                elif self._names_cuda(node.value) and isinstance(name, (ast.Name, ast.Attribute)):
                    self._cuda_values.add(_spelling(name))

    def _is_alias(self, node: ast.Assign | ast.AnnAssign) -> bool:
        """Whether this is like `sync = torch.cuda.synchronize`."""
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        name = self._name(node.value) if node.value else ""
        return bool(name) and not name.endswith("Tensor") and all(isinstance(target, ast.Name) for target in targets)

    def _name(self, node: ast.AST) -> str:
        """The full name that an expression such as `F.relu` stands for; empty if it is not an imported one."""
        first, dot, rest = _spelling(node).partition(".")
        if first in self._aliases:
            return usual_name(self._aliases[first] + dot + rest)
        for module in self._starred:
            name = usual_name(f"{module}.{first}{dot}{rest}")
            if first and (name in self._rules or (module.startswith("pynvml") and first.startswith("nvml"))):
                return name
        return ""

    def _names_cuda(self, node: ast.AST) -> bool:
        """Whether a value is a CUDA device or backend, or a dtype that the target lacks."""
        pending = [node]
        while pending:
            node = pending.pop()
            if isinstance(node, ast.Constant):
                if isinstance(node.value, str) and _CUDA_WORD.fullmatch(node.value):
                    return True
            elif isinstance(node, (ast.Name, ast.Attribute)):
                name = self._name(node)
                if _spelling(node) in self._cuda_values or _DTYPES.get(name) in self._target.dtypes:
                    return True
                if isinstance(node, ast.Attribute) and node.attr == "type":
                    pending.append(node.value)
                if _CUDA_WORD.fullmatch(name) or name == "torch.distributed.Backend.NCCL":
                    return True
            elif isinstance(node, ast.Call):
                if self._name(node.func) == "torch.cuda.current_device":
                    return True
                if self._name(node.func) == "torch.device" and node.args and _is_index(node.args[0]):
                    return True
                if self._name(node.func) == "torch.device" or getattr(node.func, "attr", "") == "format":
                    pending += [*node.args, getattr(node.func, "value", node.func)]
            elif isinstance(node, (ast.IfExp, ast.BoolOp, ast.BinOp, ast.JoinedStr, ast.Dict)):
                pending += [child for child in ast.iter_child_nodes(node) if child is not getattr(node, "test", None)]
        return False

    def _imports(self, node: ast.Import | ast.ImportFrom) -> Iterator[Rule]:
        """The imports that fail by themselves."""
        prefix = "." * node.level + f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        for alias in node.names:
            name = (prefix + alias.name).removesuffix(".*")
            if not name.startswith("torch.") and (rule := self._foreign(name) or self._missing_from_apex(name)):
                yield rule

    def _call(self, node: ast.Call) -> Rule | None:
        name, keywords = self._name(node.func), {keyword.arg: keyword.value for keyword in node.keywords}
        values = [*node.args, *keywords.values()]
        names_cuda = any(map(self._names_cuda, values)) or _is_index(keywords.get("device"))
        rule = self._rules.get(name)
        if name in _EXTENSION_LOADERS and _mentions_cuda_source(node):
            return Rule(name, BLOCKING, "This is a custom CUDA extension.", _REWRITE)
        if name in _BY_ARGUMENT:
            return rule if names_cuda or self._names_cuda(node) else None
        if name in _BY_KEYWORD and any(_may_be_on(keywords.get(key)) for key in _BY_KEYWORD[name]):
            return rule
        if name == "torch.distributed.init_process_group":
            backend = node.args[0] if node.args else keywords.get("backend")
            return rule if names_cuda or not isinstance(backend, ast.Constant) else None
        if name.removeprefix("torch.distributed.") in REDUCTIONS:
            return rule if any(self._name(value).endswith("ReduceOp.AVG") for value in values) else None
        if name in _ORDINARY or (rule and rule.effect == "Unchanged." and not self._target.is_cuda):
            return None
        if name not in _BY_KEYWORD and (rule := self._named(name)):
            return rule
        if name.startswith("torch.") and names_cuda and ("device" in keywords or "dtype" in keywords):
            return Rule(name, MATCHED, self._rules["torch.empty"].effect)
        method = getattr(node.func, "attr", "")
        if method in _ALWAYS_CUDA_METHODS or (method == "half" and not values):
            return self._rules[f"torch.Tensor.{method}"]
        if method in ("double", "bfloat16") and getattr(torch, method) in self._target.dtypes:
            return self._rules[f"torch.Tensor.{method}"]
        if method == "to" and node.args and _is_index(node.args[0]):
            names_cuda = True
        return self._rules.get(f"torch.Tensor.{method}") if names_cuda else None

    def _use(self, node: ast.AST) -> Rule | None:
        """A name that is not called here: a flag, a decorator, a base class, a type that is passed on."""
        if not isinstance(node, (ast.Attribute, ast.Name)):
            return None
        name = self._name(node)
        if getattr(node, "attr", "") == "is_cuda":
            return self._rules["torch.Tensor.is_cuda"]
        if name.startswith("torch.backends.") and isinstance(node.ctx, ast.Store):
            rule = self._rules.get(name.rpartition(".")[0])
            return rule and Rule(name, rule.verdict, rule.effect)
        if not isinstance(node.ctx, ast.Load):
            return None
        if name.startswith(("torch.cuda.", "apex.")) or name == "torch.compile":
            rule = self._rules.get(name)
            # To name a blocking call, as in isinstance, is harmless.
            return replace(rule, call=name) if rule and rule.verdict != BLOCKING else None
        return self._foreign(name) if name in ("triton.jit", "numba.cuda.jit") else None

    def _comparison(self, node: ast.AST) -> Rule | None:
        sides = [node.left, *node.comparators] if isinstance(node, ast.Compare) else []
        sides += [item for side in sides for item in getattr(side, "elts", ())]
        if any(isinstance(side, ast.Constant) and side.value == "cuda" for side in sides) and any(
            isinstance(side, ast.Attribute) and side.attr == "type" for side in sides
        ):
            return Rule("torch.device.type", MATCHED, f"Is cuda for {self._target.name}.")
        return None

    def _named(self, name: str) -> Rule | None:
        if name in self._rules:
            return replace(self._rules[name], call=name)
        if name.startswith("torch.cuda.") and name.rpartition(".")[0] in self._rules:  # A method, through its class.
            return self._named(name.rpartition(".")[0])
        if name.startswith("torch.cuda.") or (name.startswith("pynvml.nvml") and name[7:] not in nvml.MEMBERS):
            problem, _, fix = no_rule(name, self._target.name).partition(". ")
            return Rule(name, BLOCKING, f"{problem}.", fix)
        # The body of a kernel is not listed call by call.
        return None if name.startswith("triton.language") else self._foreign(name) or self._missing_from_apex(name)

    def _foreign(self, name: str) -> Rule | None:
        for prefix, (what, fix) in _FOREIGN.items():
            if f"{name}.".startswith(f"{prefix}."):
                return Rule(name, BLOCKING, f"This is {what}.", fix)
        return None

    def _missing_from_apex(self, name: str) -> Rule | None:
        module, _, member = name.rpartition(".")
        if not name.startswith("apex.") or name in self._stand_ins or member in self._stand_ins.get(module, ()):
            return None
        return Rule(name, BLOCKING, "accel's stand-in for apex does not have this.", "Use torch's own equivalent.")


def _spelling(node: ast.AST) -> str:
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join([node.id, *reversed(parts)]) if isinstance(node, ast.Name) else ""


def _is_index(node: ast.AST | None) -> bool:
    """Whether a device is given as a number, or by one of the names that scripts use for one."""
    if isinstance(node, ast.Constant):
        return type(node.value) is int
    return node is not None and _spelling(node).rpartition(".")[2].lower() in ("rank", "local_rank", "gpu", "gpu_id")


def _may_be_on(node: ast.AST | None) -> bool:
    return node is not None and not (isinstance(node, ast.Constant) and node.value in (None, False))


def _mentions_cuda_source(call: ast.Call) -> bool:
    if any("cuda" in (keyword.arg or "") and _may_be_on(keyword.value) for keyword in call.keywords):
        return True
    return any(isinstance(node, ast.Constant) and str(node.value).endswith(".cu") for node in ast.walk(call))
