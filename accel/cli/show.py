"""`accel show`: what checkpoints hold, and runs side by side with their curves."""

import argparse
import dataclasses
import re
import sys
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

from accel.cli.common import as_json, print_json
from accel.errors import CheckpointError, MisconfigurationException, did_you_mean
from accel.notices import notice, printable, safe_print

if TYPE_CHECKING:
    from accel.checkpoint.storage import AnyPath
    from accel.show.checkpoints import Checkpoint
    from accel.show.runs import Run

_MOST_IN_TERMINAL = 4
_MOST_IN_IMAGE = 24


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="checkpoints, run folders or folders of them; or URLs")
    parser.add_argument(
        "--metric", action="append", metavar="NAME", help="only this metric, or those like 'val_*'; may be repeated"
    )
    parser.add_argument("--plot", metavar="FILE.png", help="draw the curves into a .png, .svg or .pdf file")
    parser.add_argument("--json", action="store_true", help="print one JSON object, with the curves' points")


def run(args: argparse.Namespace) -> int:
    from accel.show import checkpoints, curves, runs, terminal

    if args.plot is not None:
        args.plot = _image_path(args.plot)
    try:
        folders, files = _resolve(args.paths)
        found = [runs.read(folder) for folder in folders]
    except OSError as error:
        raise CheckpointError(printable(f"Could not read: {error}")) from None
    metrics, labels = _metrics(found, args.metric), terminal.labels_of(found)
    charts = {
        name: {label: each.curves[name] for label, each in zip(labels, found, strict=True) if name in each.curves}
        for name in metrics
    }
    if args.plot and not charts:
        raise MisconfigurationException("--plot draws the metrics of run folders, and these paths have none.")
    reports = [checkpoints.read(file) for file in files]
    if args.plot:
        try:
            curves.save(args.plot, _first(charts, _MOST_IN_IMAGE), labels)
        except OSError as error:
            raise MisconfigurationException(f"Could not write {args.plot}: {error.strerror}.") from None
        notice(f"The curves are in {printable(str(args.plot))}.")
    if args.json:
        print_json(as_json(_document(reports, found, metrics)))
    else:
        console = terminal.new_console()
        for report in reports:
            terminal.print_checkpoint(console, report)
        terminal.print_runs(console, found, metrics)
        lines = {name: chart for name, chart in charts.items() if max(map(len, chart.values())) > 1 and not args.plot}
        for name, chart in _first(lines, len(lines) if args.metric else _MOST_IN_TERMINAL).items():
            curves.draw(console, name, chart)
    problems = [report.problem for report in reports if report.problem]
    problems += [problem for each in found for problem in each.problems]
    sys.stdout.flush()
    for problem in problems:
        safe_print(f"accel: {printable(problem)}", file=sys.stderr)
    return 1 if problems else 0


def _image_path(word: str) -> Path:
    from accel.checkpoint.atomic import local_path

    path = local_path(word)
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or path.is_dir() or not path.parent.is_dir():
        raise MisconfigurationException(
            f"--plot {path} is not a .png, .svg or .pdf file in a local folder that exists."
        )
    return path


def _resolve(words: list[str]) -> tuple[list["AnyPath"], list["AnyPath"]]:
    """The run folders and the checkpoints that these paths stand for, each once."""
    from accel.checkpoint import storage
    from accel.show.checkpoints import is_sharded_folder
    from accel.show.runs import is_log

    folders: list[AnyPath] = []
    files: list[AnyPath] = []
    for word in words:
        path = storage.any_path(word)
        if not word or not path.exists():
            raise MisconfigurationException(f"{word!r} does not exist. Name a checkpoint or a run's folder.")
        if not path.is_dir():
            folders, files = ([*folders, path.parent], files) if is_log(path) else (folders, [*files, path])
        elif path.suffix == ".ckpt" or is_sharded_folder(path):
            files.append(path)
        elif inside := sorted(_run_folders(path), key=_natural):
            folders += inside
        elif inside := sorted(storage.find(path, ".ckpt"), key=_natural):
            files += inside
        else:
            raise MisconfigurationException(
                f"{word!r} holds no checkpoint, and no run with metrics.csv, hparams.yaml or TensorBoard's events."
            )
    return list({storage.real(path): path for path in folders}.values()), list(dict.fromkeys(files))


def _run_folders(folder: "AnyPath", is_link: bool = False) -> Iterator["AnyPath"]:
    """A link to a run counts. Nothing below a link does, since it may lead in a circle."""
    from accel.show.runs import is_log

    entries: list[AnyPath] = list(folder.iterdir())
    if any(map(is_log, entries)):
        yield folder
    for entry in () if is_link else entries:
        if not entry.name.startswith(".") and entry.suffix != ".ckpt" and entry.is_dir():
            yield from _run_folders(entry, entry.is_symlink())


def _natural(path: "AnyPath") -> list[Any]:
    """version_2 comes before version_10."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"([0-9]+)", str(path)))]


def _metrics(found: list["Run"], patterns: list[str] | None) -> list[str]:
    names = sorted({name for each in found for name in each.curves}, key=lambda x: ("loss" not in x.lower(), x))
    chosen = [] if patterns else names
    for pattern in patterns or ():
        matches = [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]
        if not matches:
            raise MisconfigurationException(
                printable(f"No run has the metric {pattern!r}.{did_you_mean(pattern, names)}")
            )
        chosen += matches
    return list(dict.fromkeys(chosen))


def _first(charts: dict[str, Any], count: int) -> dict[str, Any]:
    if len(charts) > count:
        notice(f"Drawing {count} of {len(charts)} metrics. Choose others with --metric.")
    return dict(list(charts.items())[:count])


def _document(reports: list["Checkpoint"], found: list["Run"], metrics: list[str]) -> dict[str, Any]:
    from accel.show.runs import differing

    return {
        "checkpoints": [dataclasses.asdict(report) for report in reports],
        "runs": [
            {
                "path": each.path,
                "last_step": each.last_step,
                "settings": each.settings,
                "metrics": {x: {**each.summary(x), "curve": each.curves[x]} for x in metrics if x in each.curves},
                "problems": each.problems,
            }
            for each in found
        ],
        "differing": differing(found) if len(found) > 1 else [],
    }
