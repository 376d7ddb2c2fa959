"""File-name templates such as `{epoch}-{val/loss:.2f}`."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch

_FIELD = re.compile(r"\{([^{}:]+)(?::([^{}]*))?\}")
_UNSAFE_IN_FILE_NAMES = re.compile(r'[<>:"/\\|?*\x00-\x1f]')


def field_names(template: str) -> list[str]:
    return [field[1] for field in _FIELD.finditer(template)]


def fill(template: str, metrics: Mapping[str, Any], equals: str | None) -> str:
    """With `equals`, each value follows its name. Neither can add a folder to the path, as the template itself can."""
    if re.search("[{}]", _FIELD.sub("", template)):
        raise ValueError("a brace is not part of a field")

    def filled(field: re.Match[str]) -> str:
        name, spec, value = field[1], field[2] or "", metrics.get(field[1], 0)
        value = value.item() if isinstance(value, torch.Tensor) else value
        if spec.endswith("d") and isinstance(value, float):  # `self.log` turns counts into floats.
            value, spec = (round(value), spec) if math.isfinite(value) else (value, "")
        return _UNSAFE_IN_FILE_NAMES.sub("_", ("" if equals is None else name + equals) + format(value, spec))

    return _FIELD.sub(filled, template)
