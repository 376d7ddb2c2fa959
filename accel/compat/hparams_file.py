"""`load_from_checkpoint(hparams_file=...)`: the hyperparameters that a logger wrote, as YAML or CSV."""

import ast
import csv
import io
import os
import re
from pathlib import Path
from typing import Any

import yaml

from accel.config.textfiles import read_text
from accel.errors import MisconfigurationException


class _Loader(yaml.SafeLoader):
    """Also reads the tuples that Lightning writes, and `1e-3` as the number that people mean."""


def _tuple(loader: _Loader, node: Any) -> tuple[Any, ...]:
    return tuple(loader.construct_sequence(node, deep=True))


_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _tuple)
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789")


def read_hparams(file: str | os.PathLike[str]) -> dict[str, Any]:
    path = Path(file).expanduser()
    if path.suffix.lower() not in (".yaml", ".yml", ".csv"):
        raise MisconfigurationException(f"hparams_file is a .yaml, .yml or .csv file, not {str(path)!r}.")
    text = read_text(path, max_megabytes=4)
    try:
        values = _from_csv(text) if path.suffix.lower() == ".csv" else yaml.load(text, _Loader)
    except (yaml.YAMLError, csv.Error, ValueError, RecursionError) as error:
        raise MisconfigurationException(
            f"Cannot read {path}: {error}\nIt may hold plain values only. Pass objects as keyword arguments."
        ) from None
    if not isinstance(values, dict):
        raise MisconfigurationException(f"{path} holds no hyperparameters. Write one `name: value` on each line.")
    return values


def _from_csv(text: str) -> dict[str, Any]:
    lines = io.StringIO(text.strip())
    delimiter = max(",;\t", key=text.strip().partition("\n")[0].count)
    rows = [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=delimiter) if "".join(row).strip()]
    header = [cell.lower() for cell in rows[0]] if rows else []
    if not {"key", "value"} <= set(header) or any(len(row) != len(header) for row in rows):
        raise ValueError("every row needs the two columns `key` and `value`, which the first row names.")
    return {row[header.index("key")]: _literal(row[header.index("value")]) for row in rows[1:]}


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text.title() if text.lower() in ("true", "false") else text)
    except (ValueError, SyntaxError):
        return text
