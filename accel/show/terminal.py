"""Checkpoints and runs as tables and curves. All text goes in as `Text`, so none of it is read as markup."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from accel.checkpoint.storage import AnyPath
from accel.notices import printable
from accel.show import curves, runs
from accel.show.checkpoints import Checkpoint
from accel.show.runs import Run

_LONGEST_CELL = 200
_RUN_WIDTH = 26


def new_console() -> Console:
    console = Console(highlight=False)
    if not console.is_terminal and "COLUMNS" not in os.environ:
        console.width = 200  # A file has no edge to wrap at.
    return console


def labels_of(found: Sequence[Run]) -> list[str]:
    """The runs' paths, without the folders that they all share."""
    paths = [run.path.replace(os.sep, "/").split("/") for run in found]
    shared = len(os.path.commonprefix([path[:-1] for path in paths]))  # noqa: RUF071
    return ["/".join(path[shared:]) for path in paths]


def print_checkpoint(console: Console, report: Checkpoint) -> None:
    state = {True: ("whole", "green"), False: ("damaged", "bold red"), None: ("not checked", "yellow")}[report.whole]
    console.print(Text.assemble((printable(report.path), "bold"), ": ", state), soft_wrap=True)
    kind = [report.written_by, report.format and f"format {report.format}", report.sharded and "sharded"]
    facts = {
        "written by": report.written_by and ", ".join(map(str, filter(None, kind))),
        "saved": report.saved,
        "size": None if report.bytes is None else decimal(report.bytes),
        "step": report.step,
        "epoch": report.epoch,
        "pickled objects": "not loaded; the file opens only with weights_only=False" if report.holds_pickles else None,
    }
    sections: dict[str, Mapping[str, Any]] = {
        "": {name: value for name, value in facts.items() if value is not None},
        "Hyperparameters": report.hyperparameters,
        "Values": report.values,
        "Scores": {name: f"{value:.5g}" for name, value in report.scores.items()},
        "Tensors": {name: decimal(size) for name, size in report.parts.items()},
    }
    rows: list[list[Any]] = []
    for title, entries in sections.items():
        rows += [[Text(title, "bold")]] if title and entries else []
        rows += [[f"  {name}", value] for name, value in entries.items()]
    _print_table(console, rows)


def print_runs(console: Console, found: Sequence[Run], metrics: Sequence[str]) -> None:
    """One column for each run. Those that do not fit the width go in a further table."""
    rows: list[list[Any]] = [["", *(Text(printable(label), "bold") for label in labels_of(found))]]
    rows.append(["last logged step", *("-" if run.last_step is None else run.last_step for run in found)])
    if settings := runs.differing(found):
        rows.append([Text("Settings" if len(found) == 1 else "Settings that differ", "bold")])
        rows += [[f"  {name}", *(run.settings.get(name, "-") for run in found)] for name in settings]
    rows += [[Text("Metrics", "bold")]] if metrics else []
    for name in metrics:
        summaries = [run.summary(name) if name in run.curves else None for run in found]
        kinds = ["best"] if all(each["best"] for each in summaries if each) else ["min", "max"]
        is_single = all(len(run.curves.get(name, ())) <= 1 for run in found)
        for kind in ["last"] if is_single else [*kinds, "last"]:
            rows.append([f"  {name}, {kind}", *(_point(each[kind]) if each else "-" for each in summaries)])
    room = max(1, console.width // _RUN_WIDTH - 1)
    for start in range(1, len(found) + 1, room):
        _print_table(console, ([row[0], *row[start : start + room]] for row in rows))


def print_loss(folder: AnyPath) -> None:
    """The curves whose names say that they are losses, on one pair of axes."""
    logged = runs.read(folder).curves
    losses = {name: curve for name, curve in logged.items() if "loss" in name.lower() and len(curve) > 1}
    losses = {name: curve for name, curve in losses.items() if len({value for _, value in curve}) > 1} or losses
    if chart := dict(sorted(losses.items(), key=lambda entry: -len(entry[1]))[:4]):
        curves.draw(console := new_console(), "loss" if len(chart) > 1 else next(iter(chart)), chart)
        console.print()


def _point(point: Mapping[str, Any]) -> Text:
    return Text.assemble(f"{point['value']:.5g}", (f" at {point['step']}", "dim"))


def _print_table(console: Console, rows: Iterable[Sequence[Any]]) -> None:
    cells = [[_cell(value) for value in row] for row in rows]
    table = Table.grid(padding=(0, 3))
    for _ in range(max(map(len, cells), default=0)):
        table.add_column(overflow="fold")
    for row in cells:
        table.add_row(*row)
    for line in console.render_lines(Padding(table, (0, 0, 1, 0), expand=False), pad=False):
        text = Text.assemble(*((piece.text, piece.style or "") for piece in line))
        text.rstrip()
        console.print(text, soft_wrap=True)


def _cell(value: Any) -> Text:
    if isinstance(value, Text):
        return value
    text = printable(str(value))
    return Text(text if len(text) <= _LONGEST_CELL else f"{text[:_LONGEST_CELL]}...")
