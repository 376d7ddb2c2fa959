"""A run's settings and curves, read from its log folder."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import yaml

from accel.checkpoint import storage
from accel.checkpoint.credentials import recordable
from accel.checkpoint.storage import AnyPath
from accel.errors import MisconfigurationException
from accel.loggers.base import flat, require
from accel.notices import notice

Curve = list[tuple[int, float]]

_SETTINGS = re.compile(r"(config|hparams)(?:-(\d+))?\.yaml")
_EVENTS = "events.out.tfevents."
_WORDS = {
    "min": re.compile(r"(?<![a-z])(loss|err|error|perplexity|ppl|nll|r?mse|mae|wer|cer|fid)(?![a-z])"),
    "max": re.compile(r"(?<![a-z])(acc|accuracy|f1|auc|auroc|m?iou|dice|precision|recall|bleu|psnr|reward)(?![a-z])"),
}


@dataclass
class Run:
    path: str
    settings: dict[str, Any] = field(default_factory=dict)
    curves: dict[str, Curve] = field(default_factory=dict)
    modes: dict[str, str] = field(default_factory=dict)
    """For each metric that a callback of the config monitors, "min" or "max"."""
    texts: dict[str, str] = field(default_factory=dict)
    """For each column that has cells other than numbers, the first of them."""
    problems: list[str] = field(default_factory=list)

    @property
    def last_step(self) -> int | None:
        return max((step for curve in self.curves.values() for step, _ in curve), default=None)

    def summary(self, name: str) -> dict[str, Any]:
        """`best` is None where neither the config nor the name says which way is better."""
        points = [{"step": step, "value": value} for step, value in self.curves[name]]
        numbers = [point for point in points if not math.isnan(point["value"])] or points
        ends = {pick.__name__: pick(numbers, key=lambda point: point["value"]) for pick in (min, max)}
        guesses = [mode for mode, words in _WORDS.items() if words.search(name.lower())]
        mode = self.modes.get(name) or (guesses[0] if len(guesses) == 1 else "")
        return {"best": ends.get(mode), "last": points[-1], **ends}


def is_log(file: AnyPath) -> bool:
    return file.name in ("metrics.csv", "hparams.yaml") or file.name.startswith(_EVENTS)


def read(folder: AnyPath) -> Run:
    """What can be read of a damaged file is kept, and the damage is noted."""
    run = Run(str(folder))
    entries = {entry.name: entry for entry in folder.iterdir()}
    records = sorted(
        (match[1], int(match[2] or 1), match[0]) for name in entries if (match := _SETTINGS.fullmatch(name))
    )
    history: dict[str, list[Any]] = {}
    for kind, _, name in records:
        for key, value in _settings(entries[name], kind, run).items():
            if repr(value) not in map(repr, history.setdefault(key, [])[-1:]):
                history[key].append(value)
    run.settings = {key: one[0] if len(one) == 1 else ", then ".join(map(str, one)) for key, one in history.items()}
    if "metrics.csv" in entries:
        _read_csv(entries["metrics.csv"], run)
    else:
        _read_events([entries[name] for name in sorted(entries) if name.startswith(_EVENTS)], run)
    for name in ("epoch", ""):  # pandas writes its index without a name.
        run.curves.pop(name, None)
    for name in sorted(run.texts.keys() & run.curves.keys()):
        notice(f"Cells of {name!r} that are not numbers, such as {run.texts[name]!r:.40}, are left out.")
    run.curves = {name: sorted(run.curves[name], key=lambda point: point[0]) for name in sorted(run.curves)}
    return run


def differing(runs: Sequence[Run]) -> list[str]:
    """The settings that are not the same in all runs; of a single run, all. One that two files record counts once."""
    names = dict.fromkeys(name for run in runs for name in run.settings)
    columns = {name: [repr(run.settings.get(name, ...)) for run in runs] for name in names}
    return [
        name
        for name, values in columns.items()
        if (len(runs) == 1 or len(set(values)) > 1)
        and values not in (columns.get(f"model.{name}"), columns.get(f"data.{name}"))
    ]


class _Loader(yaml.SafeLoader):
    """Lightning writes tags that would run code. What stands behind such a tag is read as plain data."""


def _untagged(loader: _Loader, tag: str, node: yaml.Node) -> Any:
    name = tag.rpartition(":")[2]
    if isinstance(node, yaml.MappingNode):
        entries = loader.construct_mapping(node, deep=name == "numpy.dtype")
        return entries.get("dictitems", entries) or f"<{name}>"
    if not isinstance(node, yaml.SequenceNode):
        return node.value or name
    items = loader.construct_sequence(node, deep=True)
    if name.startswith("pathlib"):
        return "/".join(map(str, items)).replace("//", "/")
    match name.rpartition(".")[2], items:
        case "scalar", [{"args": [str(code), *_]}, bytes(data)] if re.fullmatch(r"[fiu][248]|[biu]1", code):
            return np.frombuffer(data, code).item()
    return items if name == "python/tuple" else f"{name}({', '.join(map(str, items))})"


_Loader.add_multi_constructor("", _untagged)


def _settings(file: AnyPath, kind: str, run: Run) -> dict[str, Any]:
    text = _text(file)
    try:
        tree = yaml.load(text, _Loader) or {}
        if not isinstance(tree, dict):
            raise ValueError("it is not a mapping")
        tree = _without_cycles(tree, ())
    except Exception as error:  # A wrong tag fails in many ways inside PyYAML.
        problem = f"{type(error).__name__}: {error}"
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:  # Its text quotes a line, secrets and all.
            problem = f"line {error.problem_mark.line + 1}: {error.problem}"
        run.problems.append(f"{file} is damaged: {' '.join(problem.split())}")
        return {}
    if kind == "hparams":
        return flat(tree)
    tree.pop("ckpt_path", None)
    return dict(_overrides(tree, "", run.modes))


def _without_cycles(value: Any, parents: tuple[int, ...]) -> Any:
    """A dumped OmegaConf node refers to its parent."""
    if not isinstance(value, dict | list):
        return value
    if id(value) in parents:
        return "..."
    if isinstance(value, list):
        return [_without_cycles(item, (*parents, id(value))) for item in value]
    if "_metadata" in value and value.keys() & {"_content", "_val"}:
        return _without_cycles(value.get("_content", value.get("_val")), (*parents, id(value)))
    return {key: _without_cycles(item, (*parents, id(value))) for key, item in value.items()}


def _overrides(tree: Any, name: str, modes: dict[str, str]) -> Iterator[tuple[str, Any]]:
    """A config's values, under the names that set them on the command line."""
    if isinstance(tree, list) and any(isinstance(item, Mapping) for item in tree):
        tree = dict(enumerate(tree))
    if not isinstance(tree, Mapping) or not tree:
        yield from flat({name: tree} if name else {}).items()
        return
    if isinstance(tree.get("monitor"), str) and tree.get("mode") in ("min", "max"):
        modes[tree["monitor"]] = tree["mode"]
    for key, value in tree.items():
        value = recordable(key, value)
        yield from _overrides(value, name if key == "init_args" else f"{name}.{key}".lstrip("."), modes)


def _text(file: AnyPath) -> str:
    """A spreadsheet or an editor may have saved the file in its own encoding."""
    data = file.read_bytes()
    try:
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")


def _read_csv(file: AnyPath, run: Run) -> None:
    text = _text(file).lstrip()
    for delimiter in ",;\t" if text else "":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        try:
            names = [name.strip().removeprefix("'") for name in next(reader)]
            if "step" not in names:
                names = [name.lower() if name.lower() == "step" else name for name in names]
            if "step" not in names:
                continue
            if twice := [name for name, count in Counter(names).items() if name and count > 1]:
                run.problems.append(f"{file} is damaged: it has several columns named {twice[0]!r}.")
                return
            bad = [reader.line_num for row in reader if "".join(row).strip() and not _add(names, row, delimiter, run)]
        except csv.Error:
            bad = [reader.line_num]
        if bad:
            others = f", like {len(bad) - 1} more" if bad[1:] else ""
            run.problems.append(f"{file} is damaged: line {bad[0]} is not a whole row{others}.")
        return
    if text:
        run.problems.append(f"{file} is damaged: its first line names no `step` column.")


def _add(names: list[str], row: list[str], delimiter: str, run: Run) -> bool:
    numbers = {}
    for name, cell in zip(names, row, strict=False):
        try:
            numbers[name] = float(cell.replace(",", ".") if delimiter == ";" else cell)
        except ValueError:
            if cell.strip():
                run.texts.setdefault(name, cell)
    step = numbers.pop("step", math.nan)
    if len(row) != len(names) or not step.is_integer() or "\0" in "".join(row):
        return False
    for name, value in numbers.items():
        run.curves.setdefault(name, []).append((int(step), value))
    return True


def _read_events(files: list[AnyPath], run: Run) -> None:
    if not files:
        return
    try:
        require("tensorboard", f"Reading {run.path}")
    except ModuleNotFoundError as error:
        raise MisconfigurationException(str(error)) from None
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.compat.tensorflow_stub import errors, pywrap_tensorflow

    for file in files:
        with storage.local_copy(file) as local:
            reader = pywrap_tensorflow.PyRecordReader_New(str(local))
            try:
                while True:
                    reader.GetNext()
                    event = Event.FromString(reader.record())
                    if event.session_log.status == SessionLog.START:  # A resumed run logs these steps again.
                        kept = {name: [p for p in curve if p[0] < event.step] for name, curve in run.curves.items()}
                        run.curves = {name: curve for name, curve in kept.items() if curve}
                    for value in event.summary.value:
                        if value.HasField("simple_value") and (value.tag, value.simple_value) != ("hp_metric", -1):
                            run.curves.setdefault(value.tag, []).append((event.step, value.simple_value))
            except errors.OutOfRangeError:
                pass
            except errors.DataLossError:
                run.problems.append(f"{file} is damaged: a record is cut short or does not match its checksum.")
