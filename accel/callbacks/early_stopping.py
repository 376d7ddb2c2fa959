"""Stops training when a metric no longer improves."""

import math
from enum import Enum
from typing import TYPE_CHECKING, Any, Literal

import torch

from accel.callbacks.base import Callback
from accel.callbacks.cadence import acts_on_epoch_end, missing_monitor
from accel.errors import MisconfigurationException, on_all_ranks
from accel.notices import notice, warn

if TYPE_CHECKING:
    from accel.trainer.module import Module
    from accel.trainer.trainer import Trainer


class _MissingMetric(MisconfigurationException, RuntimeError):
    """Lightning raises a RuntimeError here, and code written for it may catch one."""


class EarlyStoppingReason(Enum):
    """Why an EarlyStopping has stopped a run."""

    NOT_STOPPED, STOPPING_THRESHOLD, DIVERGENCE_THRESHOLD, PATIENCE_EXHAUSTED, NON_FINITE_METRIC = range(5)


class EarlyStopping(Callback):
    """Stops training when a metric no longer improves. Its count carries across a resume.

    An epoch that is cut short uses up no patience. Unlike Lightning's, it always says why it stopped, keeps the
    `patience` that you pass when it resumes, and leaves the sign of `min_delta` as given.

    Args:
        monitor: The metric to watch.
        min_delta: Only a gain above this counts.
        patience: Stop after this many checks in a row without a gain.
        verbose: Report each gain, and a metric that is missing.
        mode: Whether the best score is the "min" or the "max".
        strict: Raise if the metric has not been logged.
        check_finite: Stop if the score is NaN or infinite.
        stopping_threshold: Stop once the score is better than this.
        divergence_threshold: Stop once the score is worse than this.
        check_on_train_epoch_end: True checks at each epoch's end, and False after each validation. By default the
            first, unless validation has a cadence of its own.
        log_rank_zero_only: Has no effect: all ranks go by rank 0's score, and only that rank reports.

    Attributes:
        best_score: The score at the latest gain.
        wait_count: The checks since then.
        stopped_epoch: The epoch in which it stopped the run, or 0.
        stopping_reason: Why it did, as an `EarlyStoppingReason`.
        stopping_reason_message: The same in words, or None.
    """

    def __init__(
        self,
        monitor: str,
        min_delta: float = 0.0,
        patience: int = 3,
        verbose: bool = False,
        mode: Literal["min", "max"] = "min",
        strict: bool = True,
        check_finite: bool = True,
        stopping_threshold: float | None = None,
        divergence_threshold: float | None = None,
        check_on_train_epoch_end: bool | None = None,
        log_rank_zero_only: bool = False,
    ) -> None:
        if mode not in ("min", "max"):
            raise MisconfigurationException(f"EarlyStopping: `mode` is {mode!r}; use 'min' or 'max'.")
        self.monitor = monitor
        self.min_delta = min_delta
        self.patience = patience
        self.verbose = verbose
        self.mode = mode
        self.strict = strict
        self.check_finite = check_finite
        self.stopping_threshold = stopping_threshold
        self.divergence_threshold = divergence_threshold
        self.log_rank_zero_only = log_rank_zero_only  # Only rank 0 speaks in either case: all ranks use its score.
        self.wait_count = 0
        self.stopped_epoch = 0
        self.stopping_reason = EarlyStoppingReason.NOT_STOPPED
        self.stopping_reason_message: str | None = None
        self.best_score = torch.tensor(math.inf if mode == "min" else -math.inf)
        self._on_epoch_end = check_on_train_epoch_end

    @property
    def state_key(self) -> str:
        return self._generate_state_key(monitor=self.monitor, mode=self.mode)

    def state_dict(self) -> dict[str, Any]:
        names = ("wait_count", "stopped_epoch", "best_score", "patience", "stopping_reason_message")
        return {name: getattr(self, name) for name in names} | {"stopping_reason": self.stopping_reason.value}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for name in ("wait_count", "stopped_epoch", "best_score", "stopping_reason_message"):
            setattr(self, name, state_dict.get(name))
        self.stopping_reason = EarlyStoppingReason(state_dict.get("stopping_reason", 0))

    def on_train_start(self, trainer: "Trainer", pl_module: "Module") -> None:
        if trainer.ckpt_path and self.stopping_reason_message and self.wait_count >= max(1, self.patience):
            trainer.should_stop = True
            notice("This run had stopped early already. To train on, raise EarlyStopping's `patience`.")

    def on_train_epoch_end(self, trainer: "Trainer", pl_module: "Module") -> None:
        # An epoch that was cut short has no new score, and would use up patience that a resumed run needs.
        if acts_on_epoch_end(trainer, self._on_epoch_end) and trainer.run_state.epoch_is_whole:
            self._run_early_stopping_check(trainer)

    def on_validation_end(self, trainer: "Trainer", pl_module: "Module") -> None:
        is_fitting = trainer.state.fn == "fit" and not trainer.sanity_checking
        if is_fitting and not acts_on_epoch_end(trainer, self._on_epoch_end):
            self._run_early_stopping_check(trainer)

    def _run_early_stopping_check(self, trainer: "Trainer") -> None:
        """Subclasses call and override this, as Lightning's manual shows."""
        if trainer.fast_dev_run:
            return
        logged = trainer.callback_metrics
        own = torch.as_tensor(logged[self.monitor]).detach().cpu().squeeze() if self.monitor in logged else None
        score = trainer.strategy.broadcast(own)
        if score is None:
            problem = f"EarlyStopping: {missing_monitor(self.monitor, logged)}"
            if self.strict:
                raise on_all_ranks(_MissingMetric(problem))
            if self.verbose:
                warn(problem)
        elif found := self._reason_to_stop(score):
            self.stopping_reason, reason = found
            trainer.should_stop = True
            self.stopped_epoch = trainer.current_epoch
            self.stopping_reason_message = f"Stopping early: {self.monitor} = {score:.5g} {reason}."
            notice(self.stopping_reason_message)

    def _reason_to_stop(self, score: torch.Tensor) -> tuple[EarlyStoppingReason, str] | None:
        sign = 1 if self.mode == "min" else -1
        if self.check_finite and not score.isfinite():
            return EarlyStoppingReason.NON_FINITE_METRIC, "is not finite"
        if self.stopping_threshold is not None and sign * score < sign * self.stopping_threshold:
            return EarlyStoppingReason.STOPPING_THRESHOLD, f"has passed the threshold {self.stopping_threshold}"
        if self.divergence_threshold is not None and sign * score > sign * self.divergence_threshold:
            return EarlyStoppingReason.DIVERGENCE_THRESHOLD, f"has diverged past {self.divergence_threshold}"
        if sign * score + self.min_delta < sign * self.best_score:
            self.best_score, self.wait_count = score.clone(), 0
            if self.verbose:
                notice(f"{self.monitor} improved to {score:.5g}.")
            return None
        self.wait_count += 1
        if self.wait_count >= self.patience:
            reason = f"has not improved on {self.best_score:.5g} in {self.wait_count} checks"
            return EarlyStoppingReason.PATIENCE_EXHAUSTED, reason
        return None
