"""Finds Python files and notebooks, and parses them as people really save them."""

import ast
import io
import json
import os
import re
import tokenize
import warnings
from collections.abc import Iterator
from pathlib import Path

_MEGABYTE = 2**20
_LIMITS = {".ipynb": 100}  # Outputs make notebooks large.
_SOURCE_LIMIT = 5
_SUFFIXES = {".py", ".pyw", ".ipynb", ".cu"}
_NOT_THE_USERS = {"__pycache__", "site-packages", "node_modules"}
# Cell magics whose body is Python.
_PYTHON_CELLS = re.compile(r"%%(time|timeit|capture|prun|debug|px|python3?|(write)?file\s.*\.py\b)(\s|$)")
_TIMED = re.compile(r"^(\s*(?:[\w\s,.]+=\s*)?)%(?:time|timeit|prun)\s+(?:-[nrpsl]\s*\w+\s+|-\w\s+)*")
_MAGIC = re.compile(r"(\s*)([%!?]|[\w\s,.]+=\s*[%!]|[\w.*]+\?\??\s*$|(pip|conda|ls|cd|cat|mkdir|rm|cp|mv)\s)")


class Unreadable(Exception):
    """A file or a cell cannot be scanned. The message says why."""


def find_files(path: Path, unreadable: list[OSError]) -> Iterator[Path]:
    """A file itself; or the sources under a folder, without hidden folders and environments."""
    if not path.is_dir():
        yield path
        return
    for root, folders, files in os.walk(path, onerror=unreadable.append):
        folders[:] = sorted(name for name in folders if not _passed_over(Path(root, name)))
        yield from (Path(root, name) for name in sorted(files) if Path(name).suffix.lower() in _SUFFIXES)


def _passed_over(folder: Path) -> bool:
    is_environment = os.path.exists(folder / "pyvenv.cfg") or os.path.exists(folder / "conda-meta")
    return folder.name.startswith(".") or folder.name in _NOT_THE_USERS or is_environment


def read_cells(path: Path) -> list[tuple[int | None, str]]:
    """The code of a file, or of each cell of a notebook with the cell's number."""
    limit = _LIMITS.get(path.suffix.lower(), _SOURCE_LIMIT)
    try:
        if not path.is_file():
            raise Unreadable("it is not a file that can be read")
        if path.stat().st_size > limit * _MEGABYTE:
            raise Unreadable(f"it is larger than {limit} MB")
        text = _decode(path.read_bytes())
    except OSError as error:
        raise Unreadable(error.strerror) from None
    if path.suffix.lower() != ".ipynb":
        return [(None, text)]
    try:
        notebook = json.loads(text, strict=False)
        cells = notebook["cells"] if "cells" in notebook else notebook["worksheets"][0]["cells"]
        language = notebook.get("metadata", {}).get("kernelspec", {}).get("language", "python")
        if not language.lower().startswith("python"):
            raise Unreadable(f"it is a notebook in {language}")
        return [
            (number, "".join(cell.get("source", cell.get("input", ""))))
            for number, cell in enumerate(cells, 1)
            if cell["cell_type"] == "code"
        ]
    except json.JSONDecodeError as error:
        raise Unreadable(f"line {error.lineno}: it is not valid JSON ({error.msg})") from None
    except (AttributeError, LookupError, TypeError, RecursionError):
        raise Unreadable("it is not a Jupyter notebook") from None


def _decode(data: bytes) -> str:
    encoding: str = json.detect_encoding(data)  # Knows UTF-16 and UTF-32, with a byte order mark or without.
    try:
        if encoding.startswith("utf-8"):
            encoding = tokenize.detect_encoding(io.BytesIO(data).readline)[0]
        text = data.decode(encoding)
    except (SyntaxError, UnicodeError, LookupError):
        text = data.decode("cp1252", errors="replace")  # The names that matter are ASCII in any such code page.
    return text.lstrip("\ufeff").rstrip("\x1a")


def parse(code: str, is_cell: bool) -> ast.Module:
    lines = re.split(r"\r\n?|\n", code)
    if is_cell:
        first = next((line for line in lines if line.strip()), "")
        if first.lstrip().startswith("%%") and not _PYTHON_CELLS.match(first.lstrip()):
            lines = []
        indent = first[: len(first) - len(first.lstrip())]  # IPython forgives a cell that is indented as a whole.
        lines = [line.removeprefix(indent) for line in lines]
    while True:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Odd escapes in strings are not this scan's business.
                return ast.parse("\n".join(lines))
        except SyntaxError as error:
            # Only a line that Python refuses is taken for a magic, since `% x` may continue an expression.
            if not (is_cell and error.lineno and _remove_magic(lines, error.lineno - 1)):
                raise Unreadable(f"line {error.lineno}: {error.msg}" if error.lineno else error.msg) from None
        except (ValueError, RecursionError, MemoryError) as error:
            raise Unreadable(str(error) or "it is nested too deeply") from None


def _remove_magic(lines: list[str], index: int) -> bool:
    if index >= len(lines) or not (magic := _MAGIC.match(lines[index])):
        return False
    if _TIMED.match(lines[index]):
        lines[index] = _TIMED.sub(r"\1", lines[index])
        return True
    last = index
    while lines[last].endswith("\\") and last + 1 < len(lines):
        last += 1
    lines[index : last + 1] = [f"{magic[1]}pass", *[""] * (last - index)]
    return True
