"""What accel tells the user: on stderr, from rank 0 only. This file imports no torch."""

import logging
import os
import sys
from dataclasses import dataclass

from lightning_utilities.core.rank_zero import rank_zero_only, rank_zero_warn

__all__ = ["Change", "notice", "printable", "rank_zero_only", "set_rank", "warn"]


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
        print(self.format(record), file=sys.stderr, flush=True)


_log = logging.getLogger("accel")
_log.addHandler(_CurrentStderr())
_log.propagate = False
if _log.level == logging.NOTSET:
    _log.setLevel(logging.INFO)


def set_rank(rank: int) -> None:
    rank_zero_only.rank = rank  # type: ignore[attr-defined]


@rank_zero_only
def notice(message: str) -> None:
    _log.info(message)


def printable(text: str) -> str:
    """Control characters in a name would move the cursor or forge a line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def warn(message: str) -> None:
    rank_zero_warn(message, stacklevel=5)


# A first guess, for code that runs before a Trainer has read the cluster.
_RANK_VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
set_rank(next((int(os.environ[name]) for name in _RANK_VARIABLES if os.environ.get(name, "").isdigit()), 0))
