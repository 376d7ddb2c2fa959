"""What accel tells the user: on stderr, from rank 0 only. This file imports no torch."""

import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Change:
    """One thing that accel uses in place of what was asked."""

    subject: str
    requested: str
    used: str
    reason: str

    def __str__(self) -> str:
        return f"{self.subject}: {self.requested} -> {self.used} ({self.reason})"


class _CurrentStderr(logging.Handler):
    """Looks `sys.stderr` up for each line, because progress bars and notebooks replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        safe_print(self.format(record), file=sys.stderr, flush=True)


_log = logging.getLogger("accel")
_log.addHandler(_CurrentStderr())
_log.propagate = False
if _log.level == logging.NOTSET:
    _log.setLevel(logging.INFO)


def set_rank(rank: int) -> None:
    """The `rank_zero_only` that users and Lightning share learns it too. Its package is slow to import."""
    from lightning_utilities.core.rank_zero import rank_zero_only

    global _rank
    _rank = rank_zero_only.rank = rank  # type: ignore[attr-defined]


def current_rank() -> int:
    return _rank


def notice(message: str) -> None:
    """Tell the user something: on stderr, and from rank 0 only."""
    if not _rank:
        _log.info(message)


def printable(text: str) -> str:
    """Control characters in a name would move the cursor or forge a line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def encodable(text: str, stream: Any) -> str:
    """`text`, with a backslash escape for each character that writing to `stream` would fail on."""
    encoding = getattr(stream, "encoding", None)
    if not isinstance(encoding, str):
        return text
    try:
        text.encode(encoding, getattr(stream, "errors", None) or "strict")
    except UnicodeEncodeError:
        return text.encode(encoding, "backslashreplace").decode(encoding)
    return text


def safe_print(*args: Any, **kwargs: Any) -> None:
    """`print`, but what the stream cannot encode is escaped."""
    stream = sys.stdout if kwargs.get("file") is None else kwargs["file"]
    joints = {name: encodable(kwargs[name], stream) for name in ("sep", "end") if isinstance(kwargs.get(name), str)}
    print(*(encodable(str(value), stream) for value in args), **{**kwargs, **joints})


def warn(message: str) -> None:
    if not _rank:
        warnings.warn(encodable(message, sys.stderr), stacklevel=2)


def close_all(owners: Iterable[Any], close: Callable[[Any], None], first_error: BaseException | None) -> None:
    """Raises an error in closing only if there was none before it, and only after the others have closed."""
    raised = first_error
    for owner in owners:
        try:
            close(owner)
        except Exception as error:
            if raised is None:
                raised = error
            else:
                notice(f"Closing {type(owner).__name__} failed too: {type(error).__name__}: {error}")
    if raised is not None and raised is not first_error:
        raise raised


# A first guess, for code that runs before a Trainer has read the cluster.
_RANK_VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_rank = next((int(os.environ[name]) for name in _RANK_VARIABLES if os.environ.get(name, "").isdigit()), 0)
