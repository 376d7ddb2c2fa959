"""Noticing a loss that is not finite, without waiting for the device at each step."""

import cmath
import math
import warnings

from torch import Tensor


class LossWatch:
    def __init__(self, rank: int | None) -> None:
        self._rank = rank
        self._losses: list[tuple[Tensor, int, int, int]] = []
        self._sum: Tensor | None = None
        self._reported = False

    def see(self, loss: Tensor, step: int, epoch: int, batch_idx: int) -> None:
        if self._reported:
            return
        if loss.is_cpu:
            self._judge(loss, step, epoch, batch_idx)
            return
        # One value on the device tells whether any of the losses is worth a look.
        loss = loss.detach()
        self._sum = loss.float().sum() if self._sum is None else self._sum + loss.float().sum()
        self._losses.append((loss, step, epoch, batch_idx))

    def check(self) -> None:
        losses, self._losses = self._losses, []
        if losses and self._sum is not None and not math.isfinite(self._sum.item()):
            self._sum = None
            for entry in losses:
                self._judge(*entry)

    def end_epoch(self) -> None:
        """Starting each epoch alike spares a compiling device a new graph."""
        self.check()
        self._sum = None

    def _judge(self, loss: Tensor, step: int, epoch: int, batch_idx: int) -> None:
        if self._reported or loss.numel() != 1 or cmath.isfinite(value := loss.item()):
            return
        self._reported = True
        rank = "" if self._rank is None else f", rank {self._rank}"
        warnings.warn(
            f"The loss turned {'NaN' if cmath.isnan(value) else value} at step {step} (epoch {epoch}, batch {batch_idx}"
            f"{rank}). Try a lower learning rate or gradient_clip_val; detect_anomaly=True finds the operation.",
            RuntimeWarning,
            stacklevel=1,
        )
