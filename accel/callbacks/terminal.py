"""Draws progress with rich. Only a run on a terminal imports this file."""

import math
import sys
from typing import IO, TYPE_CHECKING, Any, cast

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from accel.notices import encodable

if TYPE_CHECKING:
    from accel.callbacks.progress import Task


class _Escaping:
    """A stream that escapes what it cannot encode. While bars are shown, all that is printed passes through it."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return self._stream.write(encodable(text, self._stream))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class LiveBars:
    def __init__(self, console: Console) -> None:
        # What is printed meanwhile appears above the bars. Results bound for a pipe must stay in the pipe.
        self._live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=sys.stdout.isatty())
        self._live.start()

    @classmethod
    def start(cls, console_options: dict[str, Any]) -> "LiveBars | None":
        """None where the terminal cannot redraw a line."""
        # Whatever is printed during a run passes through this console, and must come out as it went in.
        verbatim = {"soft_wrap": True, "markup": False, "emoji": False, "highlight": False}
        console = Console(**{"stderr": True, **verbatim, **console_options})
        console.file = cast(IO[str], _Escaping(console.file))
        return cls(console) if console.is_terminal and not console.is_dumb_terminal else None

    def draw(self, tasks: "list[Task]") -> None:
        grid = Table.grid(padding=(0, 2))
        for task in tasks:
            total = task.total if math.isfinite(task.total) else None
            bar = ProgressBar(total, task.done, width=max(self._live.console.width // 5, 5))
            # As Text, a name such as "loss[train]" is not read as markup.
            grid.add_row(Text(task.title, "bold"), bar, Text(task.status(), no_wrap=True))
        metrics = (Text(task.metrics, "cyan", no_wrap=False, overflow="fold") for task in tasks if task.metrics)
        self._live.update(Group(grid, *metrics), refresh=True)

    def stop(self) -> None:
        self._live.stop()
