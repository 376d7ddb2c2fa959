"""Draws progress in a notebook, as an output that is replaced in place. It needs no widgets."""

import json
import math
import sys
from html import escape
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from accel.callbacks.progress import Task

MARK = "\x1eaccel progress "
"""What a line begins with in which a rank sends the kernel something to show."""
is_started_by_kernel = False


def in_kernel() -> bool:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return getattr(shell, "kernel", None) is not None


class NotebookBars:
    def __init__(self) -> None:
        self._output: Any = None

    @classmethod
    def start(cls) -> "NotebookBars | None":
        """None where no notebook shows this process's output."""
        return cls() if is_started_by_kernel or in_kernel() else None

    def draw(self, tasks: "list[Task]") -> None:
        self.show(_formats(tasks), last=False)

    def stop(self, kept: "Task | None" = None) -> None:
        self.show(_formats([kept] if kept else []), last=True)

    def show(self, formats: dict[str, str], last: bool) -> None:
        if is_started_by_kernel:
            sys.stderr.write(f"{MARK}{json.dumps([formats, last])}\n")
            return
        if self._output is not None:
            self._output.update(formats, raw=True)
        elif formats["text/plain"]:
            from IPython.display import display

            self._output = display(formats, raw=True, display_id=True)
        if last:
            self._output = None


def _formats(tasks: "list[Task]") -> dict[str, str]:
    return {"text/plain": "\n".join(map(str, tasks)), "text/html": "".join(map(_html, tasks))}


def _html(task: "Task") -> str:
    amount = f' value="{task.done}" max="{task.total:.0f}"' if math.isfinite(task.total) else ""
    text = escape(f"{task.status()}  {task.metrics}".rstrip())
    return (
        f'<div style="font-family: monospace; white-space: pre-wrap"><b>{escape(task.title)}</b> '
        f"<progress{amount}></progress> {text}</div>"
    )
