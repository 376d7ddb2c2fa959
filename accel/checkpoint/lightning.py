"""Lightning pickles hyperparameters as they are. These are the classes among them that hold only data."""

import typing
from argparse import Namespace
from collections import defaultdict
from datetime import timedelta
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np

from accel.checkpoint.portable import loaded_subclasses


def harmless_globals(names: list[str]) -> tuple[list[Any], list[str]]:
    """Splits the names that a pickle asks for into entries for `torch.serialization.safe_globals`, and the rest."""
    if not names:
        return [], []
    known = _data_classes()
    if any(name.startswith("omegaconf.") for name in names):
        known |= _omegaconf_classes()
    allowed: list[Any] = [(known[name], name) for name in names if name in known]
    if "numpy.dtype" in names:  # Each dtype is an instance of its own class, which the pickle does not name.
        allowed += [(type(np.dtype(code)), f"numpy.dtypes.{code}") for code in "?bhilqBHILQefdFDU"]
    return allowed, sorted(name for name in names if name not in known)


def _by_name(*classes: type) -> dict[str, Any]:
    return {f"{cls.__module__}.{cls.__qualname__}": cls for cls in classes}


def _data_classes() -> dict[str, Any]:
    known = _by_name(Namespace, timedelta, np.dtype, np.ndarray, *loaded_subclasses(Enum))
    for module in ("pathlib", "pathlib._local"):
        known |= {f"{module}.{name}Path": Path for name in ("Posix", "Windows", "PurePosix", "PureWindows")}
    for module in ("numpy.core.multiarray", "numpy._core.multiarray"):
        known[f"{module}.scalar"] = np.float64(0).__reduce__()[0]
        known[f"{module}._reconstruct"] = np.empty(0).__reduce__()[0]
    for module in (
        "lightning.fabric.utilities.data",
        "lightning_fabric.utilities.data",
        "lightning.pytorch.utilities.parsing",
        "pytorch_lightning.utilities.parsing",
    ):
        known[f"{module}.AttributeDict"] = dict
    return known


def _omegaconf_classes() -> dict[str, Any]:
    from omegaconf import DictConfig, ListConfig, base, nodes

    values = (nodes.AnyNode, nodes.BooleanNode, nodes.FloatNode, nodes.IntegerNode, nodes.StringNode)
    containers = (DictConfig, ListConfig, base.Metadata, base.ContainerMetadata, defaultdict)
    return _by_name(*values, *containers, dict, list, int, float, str, bool) | {"typing.Any": typing.Any}
