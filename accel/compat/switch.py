"""`replace_lightning`: turns the switch on, here and in child processes. This file imports no torch."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from accel.errors import MisconfigurationException

PACKAGES = {
    "lightning": ("lightning.fabric", "lightning.pytorch"),
    "lightning_fabric": ("lightning_fabric",),
    "pytorch_lightning": ("pytorch_lightning",),
}
"""Each package that Lightning installs, and the APIs in it."""
VARIABLE = "ACCEL_REPLACE_LIGHTNING"
_DARTS = "darts.utils.serialization"


def replace_lightning() -> None:
    """Make accel's classes stand in for the installed Lightning's, in this process and those that it starts.

    Call it before importing anything that is built on Lightning. It lasts for the life of the process.

    Each class that accel has under the same name becomes accel's, as do `seed_everything` and `grad_norm`. Types,
    enums, helpers, `LightningCLI` and the `CheckpointIO` classes stay Lightning's; compare `trainer.state` with its
    enums by `==`. Its other callbacks and loggers run on accel's base classes, and its two finders use the Tuner, only
    just before `fit`. A subclass that uses a member which only Lightning's class has, such as `init_train_tqdm`, stays
    a subclass of that one. Other strategies, accelerators, profilers and precision plug-ins are refused.

    Since libraries rely on them, these then follow Lightning:

    - Objects are pickled into checkpoints, which need `weights_only=False` or `torch.serialization.safe_globals`.
      Darts' list of safe classes gains accel's callbacks.
    - `weights_only=None` means False before Lightning 2.6, or with `TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1`.
    - A loader is read no further than its length.

    Child processes are switched through `ACCEL_REPLACE_LIGHTNING` and a `sitecustomize` on `PYTHONPATH`, which also
    runs your own. Workers that were already running, or that start on other machines, must call this themselves.
    """
    if is_on():
        return
    if not any(map(find_spec, PACKAGES)):
        raise MisconfigurationException(
            "There is no Lightning to replace: neither `lightning` nor `pytorch_lightning` is installed. Install the "
            "one that the program imports, or change its imports to `import accel as L`."
        )
    if imported := [name for name in PACKAGES if name in sys.modules]:
        from accel.compat import stand_ins

        stand_ins.check_unused(imported)
    watch_imports()
    for name in imported:
        if name != "lightning_fabric" or "pytorch_lightning" not in imported:
            _replace_in(name)
    _follow_children()


def is_on() -> bool:
    return any(isinstance(finder, _Watcher) for finder in sys.meta_path)


def watch_imports() -> None:
    """Replace each package's names once it is imported, so that a process which never imports one pays nothing."""
    sys.meta_path.insert(0, _Watcher())


def _follow_children() -> None:
    """Python runs a `sitecustomize` that is on its path, whoever starts it: multiprocessing, joblib or a shell."""
    folder = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
    others = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry not in ("", folder)]
    os.environ.update({VARIABLE: sys.prefix, "PYTHONPATH": os.pathsep.join([folder, *others])})
    if sys.flags.ignore_environment:
        from accel.notices import warn

        warn("With Python's -E or -I, workers that are spawned keep Lightning unless they call replace_lightning too.")


class _Watcher:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in PACKAGES and name != _DARTS:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.loader:
            spec.loader = _ReplacingLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _ReplacingLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        if module.__name__ != _DARTS:
            _replace_in(module.__name__)
        elif find_spec("pytorch_lightning"):
            import_module("accel.compat.adapters").trust_in_darts(module)


def _replace_in(package: str) -> None:
    from accel.compat import stand_ins

    # pytorch_lightning builds its classes on those of lightning_fabric, which must wait until it has.
    if package != "lightning_fabric":
        stand_ins.put_in(["lightning_fabric", package] if package == "pytorch_lightning" else [package])
    elif "pytorch_lightning" not in sys.modules:
        if find_spec("pytorch_lightning"):
            import_module("pytorch_lightning")
        else:
            stand_ins.put_in([package])
