"""Makes `apex` and `pynvml` importable. The real ones, if installed, need an NVIDIA card and are hidden meanwhile."""

import sys
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any

from accel.migration import apex_amp, apex_norms, apex_optimizers, nvml
from accel.migration.patches import refusal
from accel.migration.state import current

PACKAGES = ("apex", "pynvml")


class DistributedDataParallel:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        current().note("apex.parallel.DistributedDataParallel")
        raise refusal(current(), "apex.parallel.DistributedDataParallel")


def contents() -> dict[str, dict[str, Any]]:
    """The members of each module, parents first."""
    amp, norms, optimizers = (
        {name: getattr(module, name) for name in module.__all__} for module in (apex_amp, apex_norms, apex_optimizers)
    )
    return {
        "apex": {},
        **dict.fromkeys(("apex.amp", "apex.amp.frontend", "apex.amp.handle"), amp),
        **dict.fromkeys(("apex.normalization", "apex.normalization.fused_layer_norm"), norms),
        "apex.optimizers": optimizers,
        **{f"apex.optimizers.fused_{name[5:].lower()}": {name: kind} for name, kind in optimizers.items()},
        **{
            f"apex.parallel{inner}": {"DistributedDataParallel": DistributedDataParallel}
            for inner in ("", ".distributed")
        },
        **dict.fromkeys(("pynvml", "pynvml.nvml"), nvml.MEMBERS),
    }


def install(undo: ExitStack) -> None:
    undo.callback(sys.modules.update, _take_out())
    undo.callback(_take_out)
    for name, members in contents().items():
        module = sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
        vars(module).update(members)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)


def _take_out() -> dict[str, Any]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in PACKAGES}
