"""The range test: train while the learning rate rises, and see where the loss falls fastest."""

import math
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from accel.errors import MisconfigurationException
from accel.notices import warn
from accel.trainer.module import Module
from accel.trainer.trainer import Trainer
from accel.tuner.trials import StopAfter

_SMOOTHING = 0.98


class LRFinder:
    """What `Tuner.lr_find` measured, for its `mode` and `num_training`, at rates from `lr_min` to `lr_max`."""

    def __init__(self, mode: str, lr_min: float, lr_max: float, num_training: int) -> None:
        self.mode, self.lr_min, self.lr_max, self.num_training = mode, lr_min, lr_max, num_training
        self.results: dict[str, list[float]] = {"lr": [], "loss": []}
        """The lists "lr" and "loss", with the rate and the smoothed loss of each step."""

    def suggestion(self, skip_begin: int = 10, skip_end: int = 1) -> float | None:
        """The rate at which the loss falls most steeply, or None if there are too few steps.

        The first `skip_begin` and the last `skip_end` steps are left out.
        """
        step = self._steepest(skip_begin, skip_end)
        return None if step is None else self.results["lr"][step]

    def plot(self, suggest: bool = False, show: bool = False, ax: Any = None) -> Any:
        """Draw the loss over the rate, on `ax` or a new figure, and return the figure. It needs Matplotlib.

        `suggest` marks the suggestion, and `show` opens the figure.
        """
        try:
            from matplotlib import pyplot
        except ImportError as error:
            raise MisconfigurationException(
                "`plot` needs Matplotlib: pip install matplotlib. The numbers are in `results`."
            ) from error
        rates, losses = self.results["lr"], self.results["loss"]
        ax = pyplot.subplots()[1] if ax is None else ax
        ax.plot(rates, losses)
        ax.set(xlabel="Learning rate", ylabel="Loss", xscale="log" if self.mode == "exponential" else "linear")
        if suggest and (step := self._steepest(10, 1)) is not None:
            ax.plot(rates[step], losses[step], "ro")
        if show:
            pyplot.show()
        return ax.figure

    def _steepest(self, skip_begin: int, skip_end: int) -> int | None:
        rates, losses = np.array(self.results["lr"]), np.array(self.results["loss"])
        steps = [step for step in range(skip_begin, len(losses) - skip_end) if math.isfinite(losses[step])]
        if len(steps) < 2:
            warn(
                f"There is no learning rate to suggest: {len(steps)} of {len(losses)} steps have a finite loss and are "
                "not skipped. Raise num_training, lower min_lr, or pass a smaller skip_begin to `suggestion`."
            )
            return None
        return steps[int(np.gradient(losses[steps], rates[steps]).argmin())]


class Sweep(StopAfter):
    """Sets each step's rate, and notes the mean loss of all its batches on all ranks."""

    def __init__(self, finder: LRFinder, threshold: float | None) -> None:
        super().__init__(finder.num_training)
        self._finder, self._threshold = finder, threshold
        self._total = self._weight = self._average = 0.0
        self._best, self._counted, self._step = math.inf, 0, 0

    def _rate(self) -> float:
        finder = self._finder
        share = (self._step + 1) / finder.num_training if self._step else 0.0
        if finder.mode == "linear":
            return finder.lr_min + share * (finder.lr_max - finder.lr_min)
        return finder.lr_min * (finder.lr_max / finder.lr_min) ** share

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        if len(trainer.optimizers) != 1:
            raise MisconfigurationException(
                f"lr_find tunes one optimizer, and configure_optimizers gave {len(trainer.optimizers)}."
            )
        super().on_fit_start(trainer, pl_module)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Module, optimizer: Optimizer) -> None:
        # As late as can be, since a warm-up in the user's hooks sets the rate too.
        for group in optimizer.param_groups:
            group["lr"] = group["lr"].new_tensor(self._rate()) if isinstance(group["lr"], Tensor) else self._rate()

    def on_train_batch_end(self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int) -> None:
        outputs = outputs if isinstance(outputs, dict) else {"loss": outputs}
        if outputs.get("loss") is not None and not trainer.is_padding_batch:
            given = outputs.get("weight")
            if weight := float((trainer.run_state.metrics.batch_size or 1) if given is None else given):
                self._total += weight * outputs["loss"].item()
                self._weight += weight
        if trainer.global_step == self._step:
            return
        total, weight = trainer.strategy.communicator.sum("lr_find's loss", self._total, self._weight)
        loss = self._smoothed(total / weight) if weight else math.nan
        self._finder.results["lr"].append(self._rate())
        self._finder.results["loss"].append(loss)
        self._total, self._weight, self._step = 0.0, 0.0, trainer.global_step
        if weight and self._has_diverged(loss):
            trainer.should_stop = True
        self._best = min(self._best, loss)

    def _smoothed(self, loss: float) -> float:
        self._counted += 1
        self._average += (1 - _SMOOTHING) * (loss - self._average)
        return self._average / (1 - _SMOOTHING ** (self._counted + 1))  # With the 1, the curve is Lightning's.

    def _has_diverged(self, loss: float) -> bool:
        if self._threshold is None:
            return False
        # By the distance from the best, which also holds for a loss below zero.
        return not math.isfinite(loss) or loss - self._best > (self._threshold - 1) * abs(self._best)
