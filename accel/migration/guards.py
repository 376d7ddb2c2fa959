"""Finds the code that a scan need not fail: what a program can do without, and what runs only where CUDA is absent."""

import ast
import re
from collections.abc import Callable, Iterable

NEVER_RUNS = "This branch does not run under migration."
OPTIONAL = "The program provides for its absence."

_IMPORT_ERRORS = {"ImportError", "ModuleNotFoundError"}
_CALL_ERRORS = {"RuntimeError", "NotImplementedError", "NVMLError", "NVMLError_NotSupported"}
_EXITS = {"exit", "quit", "_exit"}
# What these are to a migrated program.
_KNOWN = {
    **dict.fromkeys(("torch.cuda.is_available()", "torch.accelerator.is_available()"), True),
    **dict.fromkeys(("torch.cuda.device_count()", "torch.accelerator.device_count()"), True),
    "torch.version.cuda": True,
    **dict.fromkeys(("torch.version.hip", "typing.TYPE_CHECKING"), False),
}
_ASKS_FOR_PACKAGE = re.compile(r"find_spec|(is_)?(?!.*(cuda|gpu))\w+_(available|installed)|has_(?!cuda|gpu)\w+", re.I)


class Guards:
    """Reads one file, or a notebook cell by cell. `name` gives the imported name that an expression stands for."""

    def __init__(self, name: Callable[[ast.AST], str]) -> None:
        self._name = name
        self._flags: dict[str, bool | None] = {}
        self._optional: set[str] = set()
        self._reasons: dict[ast.AST, str] = {}

    def reason(self, node: ast.AST) -> str | None:
        """Why a blocking call or import here does not stop the program."""
        return self._reasons.get(node)

    def read(self, tree: ast.Module) -> None:
        nodes = list(ast.walk(tree))
        self._learn_flags(nodes)
        for node in nodes:
            if isinstance(node, (ast.If, ast.IfExp)):
                self._branch(node)
            elif isinstance(node, ast.FunctionDef):
                self._early_return(node.body)
            elif isinstance(node, ast.Try):
                self._catch(node.body, _survived(node))
                if _survived(node) & {*_IMPORT_ERRORS, "Exception"} and any(map(_is_import, node.body)):
                    self._mark(node.orelse, OPTIONAL)
            elif isinstance(node, ast.With):
                for call in (item.context_expr for item in node.items):
                    if isinstance(call, ast.Call) and self._name(call.func) == "contextlib.suppress":
                        self._catch(node.body, _error_names(call.args))
        # A use of an optional package is taken to be behind the program's own flag, unless it runs on import.
        for node in nodes:
            if isinstance(node, (ast.If, ast.IfExp, ast.BoolOp, ast.Try, ast.FunctionDef, ast.AsyncFunctionDef)):
                self._mark_uses(node.body if isinstance(node, ast.FunctionDef) else [node])

    def _learn_flags(self, nodes: list[ast.AST]) -> None:
        for node in nodes:
            if isinstance(node, ast.Assign):
                for name in (ast.unparse(target) for target in node.targets):
                    truth = self._truth(node.value) if not isinstance(node.value, ast.Constant) else None
                    self._flags[name] = truth if self._flags.get(name, truth) == truth else None

    def _truth(self, test: ast.AST) -> bool | None:
        """What a test gives under migration, where that is known."""
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            inner = self._truth(test.operand)
            return None if inner is None else not inner
        if isinstance(test, ast.BoolOp):
            deciding, parts = isinstance(test.op, ast.Or), [self._truth(value) for value in test.values]
            return deciding if deciding in parts else None if None in parts else not deciding
        if isinstance(test, ast.Compare):
            return self._compared(test.left, test.ops[0], test.comparators[0]) if len(test.ops) == 1 else None
        if isinstance(test, ast.Call):
            return _KNOWN.get(f"{self._name(test.func)}()")
        if isinstance(test, ast.Attribute) and test.attr == "is_cuda":
            return True
        if isinstance(test, (ast.Name, ast.Attribute)):
            return _KNOWN.get(self._name(test), self._flags.get(ast.unparse(test)))
        return None

    def _compared(self, left: ast.AST, op: ast.cmpop, right: ast.AST) -> bool | None:
        if not isinstance(right, ast.Constant):
            return None
        is_equal, is_unequal = isinstance(op, (ast.Eq, ast.Is)), isinstance(op, (ast.NotEq, ast.IsNot))
        if isinstance(left, ast.Attribute) and left.attr == "type" and right.value == "cuda":
            return is_equal if is_equal or is_unequal else None
        truth = self._truth(left)
        if truth is None:
            return None
        if right.value is None:
            return (truth != is_equal if is_equal or is_unequal else None) if self._name(left) in _KNOWN else None
        if right.value == 0 and (is_equal or is_unequal or isinstance(op, ast.Gt)):
            return truth != is_equal
        if right.value == 1 and isinstance(op, (ast.Lt, ast.GtE)):
            return truth == isinstance(op, ast.GtE)
        return None

    def _branch(self, node: ast.If | ast.IfExp) -> None:
        body, orelse = (part if isinstance(part, list) else [part] for part in (node.body, node.orelse))
        truth = self._truth(node.test)
        if truth is not None:
            self._mark(orelse if truth else body, NEVER_RUNS)
        elif _asks_for_package(node.test):
            self._mark(body, OPTIONAL)
        elif _misses_package(node.test) and not any(isinstance(part, ast.Raise) for part in body):
            self._mark(orelse, OPTIONAL)

    def _early_return(self, body: list[ast.stmt]) -> None:
        """A check that raises is no guard: the program then needs the package."""
        for at, statement in enumerate(body):
            if isinstance(statement, ast.If) and isinstance(statement.body[-1], ast.Return):
                self._mark(body[at + 1 :] if _misses_package(statement.test) else (), OPTIONAL)

    def _catch(self, body: list[ast.stmt], errors: set[str]) -> None:
        for at, statement in enumerate(body):
            if "Exception" in errors or (errors & _IMPORT_ERRORS and _is_import(statement)):
                self._mark([statement], OPTIONAL)
                self._mark_uses(body[at:])
            elif errors & _CALL_ERRORS and not _is_import(statement):
                self._mark([statement], OPTIONAL)

    def _mark(self, code: Iterable[ast.AST], reason: str) -> None:
        pending = list(code)
        while pending:
            node = pending.pop()
            self._reasons.setdefault(node, reason)
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                self._optional |= {alias.asname or alias.name.partition(".")[0] for alias in node.names}
            pending += ast.iter_child_nodes(node)
        self._optional.discard("torch")

    def _mark_uses(self, code: Iterable[ast.AST]) -> None:
        for node in (node for part in code for node in ast.walk(part)) if self._optional else ():
            root = node.func if isinstance(node, ast.Call) else node
            while isinstance(root, ast.Attribute):
                root = root.value
            if isinstance(root, ast.Name) and root.id in self._optional and not self._name(root).startswith("torch"):
                self._reasons.setdefault(node, OPTIONAL)


def _is_import(node: ast.AST) -> bool:
    return any(isinstance(inner, (ast.Import, ast.ImportFrom)) for inner in ast.walk(node))


def _asks_for_package(test: ast.AST) -> bool:
    if isinstance(test, ast.BoolOp):
        return (any if isinstance(test.op, ast.And) else all)(map(_asks_for_package, test.values))
    if isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.IsNot):
        test = test.left
    return bool(_ASKS_FOR_PACKAGE.fullmatch(_last_name(test.func if isinstance(test, ast.Call) else test).strip("_")))


def _misses_package(test: ast.AST) -> bool:
    if isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Is):
        return ast.unparse(test.comparators[0]) == "None" and _asks_for_package(test.left)
    return isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not) and _asks_for_package(test.operand)


def _last_name(node: ast.AST) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")


def _error_names(kinds: Iterable[ast.AST | None]) -> set[str]:
    names = {_last_name(one) if one else "Exception" for kind in kinds for one in getattr(kind, "elts", [kind])}
    return {"Exception" if name == "BaseException" else name for name in names}


def _survived(node: ast.Try) -> set[str]:
    """The errors after which the program goes on."""

    def stops(statement: ast.stmt) -> bool:
        call = getattr(statement, "value", None)
        return isinstance(statement, ast.Raise) or (isinstance(call, ast.Call) and _last_name(call.func) in _EXITS)

    return _error_names(handler.type for handler in node.handlers if not any(map(stops, handler.body)))
