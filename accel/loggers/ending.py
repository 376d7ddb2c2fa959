"""Closing a run's loggers, so that one's error costs neither the others nor the error that ended the run."""

from collections.abc import Iterable
from typing import Any

from accel.loggers.base import Logger
from accel.notices import close_all


def finalize_all(loggers: Iterable[Any], first_error: BaseException | None) -> None:
    code = first_error.code if isinstance(first_error, SystemExit) else None
    is_stopped = isinstance(first_error, KeyboardInterrupt) or (isinstance(code, int) and 128 < code < 192)

    def finalize(logger: Any) -> None:
        if is_stopped and isinstance(logger, Logger):
            logger.finalize_stopped()
        else:
            logger.finalize("success" if first_error is None else "failed")

    close_all(loggers, finalize, first_error)
