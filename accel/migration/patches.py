"""Puts the rules in force, and takes them away again.

A module's functions and classes are never overwritten. The module gets a subclass whose properties show the
replacement to the script and the original to torch. So torch keeps its own view of CUDA, and none of the tables that
it builds on first use can come to hold a replacement.
"""

import dis
import functools
import pkgutil
import sys
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from importlib import import_module
from types import FrameType, ModuleType
from typing import Any, TypeVar

import torch

from accel.migration.report import is_script, module_of
from accel.migration.rules import BLOCKING, IGNORED, usual_name
from accel.migration.state import Migration

_F = TypeVar("_F", bound=Callable[..., Any])
_CUDA_MODULES = ("memory", "random", "streams", "graphs", "nccl", "jiterator", "tunable")
_COMPILER = (
    *(f"torch._dynamo.{name}" for name in ("variables.", "guards", "source", "eval_frame", "external_utils")),
    "torch.nn.modules.module",
)

REPLACEMENTS: dict[str, Callable[..., Any]] = {}
WRAPPERS: dict[str, tuple[Callable[..., Any], bool]] = {}
OBJECTS: dict[str, Callable[[Migration], Any]] = {}


def _registrar(registry: dict[str, Any], calls: tuple[str, ...], entry: Callable[[str, Any], Any]) -> Any:
    def register(function: Any) -> Any:
        registry.update({call: entry(call, function) for call in calls})
        return function

    return register


def replaces(*calls: str) -> Callable[[_F], _F]:
    """`function(migration, *arguments)` runs in place of these calls, and their rule fires."""
    return _registrar(REPLACEMENTS, calls, lambda call, function: function)


def wraps(*calls: str, inside_torch: bool = False) -> Callable[[_F], _F]:
    """`function(migration, call, original, *arguments)` runs in their place, and notes what it changes, if anything.

    For a class this wraps `__init__`, so that subclasses and names imported earlier are covered.
    """
    return _registrar(WRAPPERS, calls, lambda call, function: (function, inside_torch))


def provides(*calls: str) -> Callable[[_F], _F]:
    """The script sees `function(call, migration)` under these names."""
    return _registrar(OBJECTS, calls, lambda call, function: functools.partial(function, call))


def install(migration: Migration, undo: ExitStack) -> None:
    views: dict[str, Any] = {}
    for call, rule in migration.rules.items():
        stops = rule.verdict in (IGNORED, BLOCKING) and call != "torch.Tensor.pin_memory"
        if not call.startswith("torch.") or not (stops or call in REPLACEMENTS or call in WRAPPERS or call in OBJECTS):
            continue
        owner, name = _locate(call)
        original = getattr(owner, name, None)
        if call in OBJECTS:
            views[call] = OBJECTS[call](migration)
        elif isinstance(original, type) and call not in REPLACEMENTS:
            assign(undo, original, "__init__", _dispatcher(call, original.__init__))  # type: ignore[misc]
        elif isinstance(owner, ModuleType):
            if original is not None and name not in vars(owner):  # torch.backends.cudnn only forwards its names.
                assign(undo, owner, name, original)
            views[call] = _dispatcher(call, original)
        else:
            assign(undo, owner, name, _dispatcher(call, original))

    homes = {call.rpartition(".")[0] for call in views} | {f"torch.cuda.{name}" for name in _CUDA_MODULES}
    homes |= {"torch.accelerator.memory", "torch.serialization", "torch.nn.parallel.parallel_apply"}
    homes |= {"torch.distributed.distributed_c10d", "torch.distributed.device_mesh"}
    for home in sorted(homes):
        if home.startswith("torch.distributed") and not torch.distributed.is_available():
            continue
        module, shown = import_module(home), {}
        for name, value in vars(module).items():
            call = usual_name(f"{home}.{name}")
            if call in views:
                shown[name] = views[call]
            elif call not in migration.rules and _is_cuda_call(call, value):
                shown[name] = _refusing(call, value)
        show(undo, module, shown)


def assign(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)


def stand_in_class(call: str, build: Callable[..., Any], recognise: Callable[[Any], bool], base: type = object) -> type:
    """A class for annotations, `isinstance` and subclassing, whose own call gives what `build` returns."""

    class Meta(type(base)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return build(*args, **kwargs) if cls is made else super().__call__(*args, **kwargs)

        def __instancecheck__(cls, instance: Any) -> bool:
            return recognise(instance) if cls is made else super().__instancecheck__(instance)

    module, _, name = call.rpartition(".")
    made = Meta(name, (base,), {"__module__": module})
    return made


def _locate(call: str) -> tuple[Any, str]:
    owner, _, name = call.rpartition(".")
    if owner == "torch.distributed" and name in ("init_device_mesh", "DeviceMesh") and torch.distributed.is_available():
        owner += ".device_mesh"
    return pkgutil.resolve_name(owner), name


def _dispatcher(call: str, original: Any) -> Callable[..., Any]:
    wrapper, inside_torch = WRAPPERS.get(call, (None, False))

    # The migration is looked up for each call, because `from torch.cuda import x` outlives the block that it ran in.
    @functools.wraps(original, updated=())
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        migration = Migration.active
        if migration is None or not (inside_torch or torch.compiler.is_compiling() or is_script(sys._getframe(1))):
            return original(*args, **kwargs)
        if wrapper:
            return wrapper(migration, call, original, *args, **kwargs)
        migration.note(call)
        verdict = migration.rules[call].verdict
        if verdict == BLOCKING:
            raise refusal(migration, call)
        if verdict == IGNORED:
            return _IDLE_RESULTS.get(call, lambda: None)()
        return REPLACEMENTS[call](migration, *args, **kwargs)

    return dispatch


def refusal(migration: Migration, call: str) -> NotImplementedError:
    return NotImplementedError(f"{call} cannot run on {migration.target.name}. {migration.rules[call].fix}")


@contextmanager
def _idle_block() -> Any:
    yield


_IDLE_RESULTS: dict[str, Callable[[], Any]] = {
    "torch.cuda.nvtx.range": _idle_block,
    "torch.cuda.profiler.profile": _idle_block,
    "torch.cuda.memory_snapshot": list,
}


def no_rule(call: str, target: str) -> str:
    return f"accel has no rule that carries {call} to {target}. Remove the call, or use the device's own."


def _is_cuda_call(call: str, value: Any) -> bool:
    """Whether this is a public function or class of torch.cuda, other than an exception."""
    if not call.startswith("torch.cuda.") or "._" in call or not callable(value):
        return False
    is_exception = isinstance(value, type) and issubclass(value, BaseException)
    return str(getattr(value, "__module__", "")).startswith("torch.cuda") and not is_exception


def _refusing(call: str, original: Any) -> Any:
    def refuse(*args: Any, **kwargs: Any) -> Any:
        if Migration.active is None:
            return original(*args, **kwargs)
        raise NotImplementedError(no_rule(call, Migration.active.target.name))

    if isinstance(original, type):
        return stand_in_class(call, refuse, lambda instance: isinstance(instance, original))
    return functools.wraps(original)(refuse)


def reads_for_script(frame: FrameType) -> bool:
    """Whether a lookup is the script's, or is made on its behalf while torch.compile traces and guards its code.

    Those come from within a call, `getattr` or C++, whereas torch's own use of a name is an instruction of its own.
    """
    return is_script(frame) or (
        module_of(frame).startswith(_COMPILER) and "CALL" in dis.opname[frame.f_code.co_code[frame.f_lasti]]
    )


def show(
    undo: ExitStack,
    module: ModuleType,
    replacements: dict[str, Any],
    is_shown_to: Callable[[FrameType], bool] = reads_for_script,
) -> None:
    members = vars(module)

    def view(name: str, replacement: Any) -> property:
        original = members[name]

        def read(_: Any) -> Any:
            value = members[name]  # What the script has assigned itself stays.
            return replacement if value is original and is_shown_to(sys._getframe(1)) else value

        def write(_: Any, value: Any) -> None:
            members[name] = original if value is replacement else value

        return property(read, write, lambda _: write(None, original))

    kind = type(module)
    namespace: dict[str, Any] = {name: view(name, new) for name, new in replacements.items()}
    if sys.version_info >= (3, 14) and not hasattr(kind, "__getattr__"):
        # From a line's second run on, Python reads the module's dict and passes over the properties, unless the class
        # has a lookup of its own.
        namespace["__getattr__"] = kind.__getattribute__
    undo.callback(setattr, module, "__class__", kind)
    module.__class__ = type("module", (kind,), namespace)
