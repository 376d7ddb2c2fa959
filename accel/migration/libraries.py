"""Makes `apex` and `pynvml` importable. The real ones, if installed, need an NVIDIA card and are hidden meanwhile."""

import sys
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any

from accel.migration import apex_amp, apex_norms, apex_optimizers, data_parallel, nvml

PACKAGES = ("apex", "pynvml")


def contents() -> dict[str, dict[str, Any]]:
    """The members of each module, parents first."""
    amp, norms, optimizers = (
        {name: getattr(module, name) for name in module.__all__} for module in (apex_amp, apex_norms, apex_optimizers)
    )
    parallel = {name: getattr(data_parallel, name) for name in ("DistributedDataParallel", "convert_syncbn_model")}
    return {
        "apex": {},
        **dict.fromkeys(("apex.amp", "apex.amp.frontend", "apex.amp.handle"), amp),
        **dict.fromkeys(("apex.normalization", "apex.normalization.fused_layer_norm"), norms),
        "apex.optimizers": optimizers,
        **{f"apex.optimizers.fused_{name[5:].lower()}": {name: kind} for name, kind in optimizers.items()},
        **dict.fromkeys(("apex.parallel", "apex.parallel.distributed"), parallel),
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
