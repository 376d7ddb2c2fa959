"""The software that a check ran on."""

import os
import platform
import re
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path

import torch

import accel

_PACKAGES = re.compile(r"torch|habana|libtpu|.*triton|.*[nxr]ccl|oneccl|intel|rocm|nvidia-cudnn|numpy$")
_KERNEL_MODULES = ("nvidia", "amdgpu", "habanalabs", "i915", "xe")
# By name, since a report is made to be shared and other variables may hold secrets.
_SETTINGS = (
    *("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK", "HABANA_VISIBLE_MODULES", "PT_HPU_LAZY_MODE"),
    *("PJRT_DEVICE", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ENABLE_MPS_FALLBACK", "OMP_NUM_THREADS"),
)


def versions() -> dict[str, str]:
    found = {"accel": accel.__version__, "python": platform.python_version(), "system": platform.platform()}
    packages = {str(package.name).lower().replace("_", "-"): package for package in reversed(list(distributions()))}
    found |= {name: packages[name].version for name in sorted(packages) if _PACKAGES.match(name)}
    found["torch"] = str(torch.__version__)
    for toolkit in ("cuda", "hip", "xpu"):
        if version := getattr(torch.version, toolkit, None):
            found[f"{toolkit} toolkit"] = str(version)
    for module in _KERNEL_MODULES:
        with suppress(OSError):
            found[f"{module} driver"] = Path("/sys/module", module, "version").read_text().strip()
    return found


def settings() -> dict[str, str]:
    return {name: os.environ[name] for name in _SETTINGS if name in os.environ}
