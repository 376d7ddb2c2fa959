"""The Tuner: it checks its arguments, runs a search, and sets what it found."""

import math
import warnings
from numbers import Real
from typing import Any

from accel.data.global_batch import divisors
from accel.errors import MisconfigurationException
from accel.notices import notice, warn
from accel.trainer.arguments import whole
from accel.trainer.datamodule import DataModule
from accel.trainer.module import Module
from accel.trainer.trainer import Trainer
from accel.tuner.attribute import Attribute
from accel.tuner.batch_size import SPLITS, SizeTrials, largest
from accel.tuner.learning_rate import LRFinder, Sweep
from accel.tuner.trials import Trials


class Tuner:
    """Tries out the program of a `trainer`. It, the model, the generators and the logs stay as they were.

    Trials run without callbacks or loggers. Undoing them, also after an error, takes a copy of the model in host
    memory. A DataModule keeps what its `setup` made, and so does any object that the model only refers to. A result is
    set wherever the model, the DataModule or their `hparams` have the attribute.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def lr_find(
        self,
        model: Module,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        dataloaders: Any = None,
        datamodule: DataModule | None = None,
        method: str = "fit",
        min_lr: float = 1e-8,
        max_lr: float = 1,
        num_training: int = 100,
        mode: str = "exponential",
        early_stop_threshold: float | None = 4.0,
        update_attr: bool = True,
        attr_name: str = "",
    ) -> LRFinder | None:
        """Train briefly while the learning rate rises, to see where the loss falls fastest. Call it on every rank.

        All parameter groups get the rate. A step's loss is the mean over all its samples, so the curve is the same for
        any ranks and accumulation. The result's `plot(suggest=True)` draws it, with `matplotlib`.

        Args:
            model: A module with one optimizer.
            train_dataloaders: As in `Trainer.fit`.
            val_dataloaders: As in `Trainer.fit`.
            dataloaders: Refused: it is for other methods than "fit".
            datamodule: As in `Trainer.fit`.
            method: Only "fit".
            min_lr: The first rate.
            max_lr: The last rate.
            num_training: The optimizer steps from one to the other.
            mode: Whether the rise is "exponential" or "linear".
            early_stop_threshold: Stop once the smoothed loss is this many times its best; None never stops early.
            update_attr: Set the model's `attr_name` to the suggestion.
            attr_name: By default `lr` or `learning_rate`.

        Returns:
            What was measured, or None under `fast_dev_run`.
        """
        _check_choice("lr_find's method", method, ("fit",))
        _check_choice("lr_find's mode", mode, ("exponential", "linear"))
        numbers = all(isinstance(rate, Real) for rate in (min_lr, max_lr))
        if not numbers or not 0 <= min_lr < max_lr < math.inf or (mode == "exponential" and not min_lr):
            raise MisconfigurationException(f"lr_find needs 0 < min_lr < max_lr, not {min_lr!r} and {max_lr!r}.")
        threshold = early_stop_threshold
        if threshold is not None and not (isinstance(threshold, Real) and threshold >= 1):
            raise MisconfigurationException(f"early_stop_threshold is None or a number from 1 up, not {threshold!r}.")
        finder = LRFinder(mode, min_lr, max_lr, whole("num_training", num_training, 1, 100))
        train, datamodule = self._data(method, train_dataloaders, val_dataloaders, dataloaders, datamodule)
        if self._skips("lr_find"):
            return None
        trials = Trials(self._trainer, model, datamodule)
        names, way_out = [attr_name] if attr_name else ["lr", "learning_rate"], "Pass attr_name, or update_attr=False."
        attribute = Attribute(names, trials.module, datamodule, way_out) if update_attr else None

        with trials.trial([Sweep(finder, threshold)], train, val_dataloaders) as (trainer, module):
            trainer.limit_val_batches = trainer.limit_val_batches and 1  # Epoch hooks may read its metrics.
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The loss turned")  # The sweep is meant to go that far.
                trainer.fit(module, train, val_dataloaders, datamodule)
        losses = finder.results["loss"]
        if 0 < len(losses) < finder.num_training:
            notice(
                f"lr_find stopped after {len(losses)} of {finder.num_training} steps, at a loss of {losses[-1]:.3g}."
            )
        if attribute and (rate := finder.suggestion()) is not None:
            attribute.set(rate)
            notice(f"lr_find set {attribute.name} to {rate:.3g}.")
        return finder

    def scale_batch_size(
        self,
        model: Module,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        dataloaders: Any = None,
        datamodule: DataModule | None = None,
        method: str = "fit",
        mode: str = "power",
        steps_per_trial: int = 3,
        init_val: int = 2,
        max_trials: int = 25,
        batch_arg_name: str = "batch_size",
        margin: float = 0.05,
        max_val: int = 8192,
    ) -> int | None:
        """Find the largest batch size that fits in memory, and set it. It runs in one process.

        With a `global_batch_size`, both modes find its largest divisor that fits.

        Args:
            model: It, or the DataModule, builds the loader from `batch_arg_name`.
            train_dataloaders: Only a DataModule, since a loader that is built already cannot change.
            val_dataloaders: As in `Trainer.fit`.
            dataloaders: Like `train_dataloaders`, for the other methods.
            datamodule: As in `Trainer.fit`.
            method: The run to try: "fit", "validate", "test" or "predict". A trial of "fit" also validates.
            mode: "power" doubles the size until it fails, and "binsearch" then goes on by bisection.
            steps_per_trial: The steps that a size must get through.
            init_val: The first size. If it does not fit, it is halved.
            max_trials: Stop after this many sizes that fit.
            batch_arg_name: The attribute or hyperparameter that holds the size.
            margin: The share that "binsearch" takes off its result. None is taken off a divisor of `global_batch_size`.
            max_val: The largest size to try. The dataset's length is a limit too.

        Returns:
            The size, or None under `fast_dev_run`.
        """
        _check_choice("scale_batch_size's method", method, tuple(SPLITS))
        _check_choice("scale_batch_size's mode", mode, ("power", "binsearch"))
        steps, first = whole("steps_per_trial", steps_per_trial, 1, 3), whole("init_val", init_val, 1, 2)
        most, limit = whole("max_trials", max_trials, 1, 25), whole("max_val", max_val, 1, 8192)
        if not (isinstance(margin, Real) and 0 <= margin < 1):
            raise MisconfigurationException(f"margin is a share from 0 to below 1, not {margin!r}.")
        given, datamodule = self._data(method, train_dataloaders, val_dataloaders, dataloaders, datamodule)
        if given is not None:
            raise MisconfigurationException(
                f"scale_batch_size cannot change a loader that is built already. Build it from `{batch_arg_name}` in "
                f"the `{SPLITS[method]}_dataloader` of the model or of a DataModule."
            )
        if self._trainer.world_size > 1:
            raise MisconfigurationException(
                "scale_batch_size runs in one process, since the other ranks would wait for one that ran out of "
                "memory. Tune with devices=1, and use the result on all."
            )
        if self._skips("scale_batch_size"):
            return None
        trials = Trials(self._trainer, model, datamodule)
        attribute = Attribute([batch_arg_name], trials.module, datamodule, "Pass the right name as batch_arg_name.")
        sizes = SizeTrials(trials, attribute, method, steps, val_dataloaders)

        samples = self._trainer.global_batch_size if method == "fit" else None
        allowed = divisors(samples) if samples else range(1, limit + 1)
        bisects = bool(samples) or mode == "binsearch"
        size = largest(allowed, first, sizes.fits, lambda: min(limit, sizes.samples or limit), bisects, most)
        if not size:
            raise MisconfigurationException(
                "Not even a batch of 1 fits in memory. Try precision='bf16-mixed', activation checkpointing, or "
                "strategy='fsdp' on several devices."
            )
        if bisects and not samples:
            size = max(1, int(size * (1 - margin)))
        attribute.set(size)
        notice(f"scale_batch_size set {attribute.name} to {size}.")
        return size

    def _data(self, method: str, train: Any, val: Any, others: Any, datamodule: Any) -> tuple[Any, DataModule | None]:
        """The loaders that `method` runs on, and the DataModule."""
        given, unused = (train, [others]) if method == "fit" else (others, [train, val])
        if any(each is not None for each in unused):
            right = "train_dataloaders and val_dataloaders" if method == "fit" else "dataloaders"
            raise MisconfigurationException(f"With method={method!r}, pass the loaders as {right}.")
        if isinstance(given, DataModule):
            return None, given
        if datamodule is not None and not isinstance(datamodule, DataModule):
            raise MisconfigurationException(f"datamodule takes an accel DataModule, not a {type(datamodule).__name__}.")
        return given, self._trainer.datamodule if datamodule is given is val is None else datamodule

    def _skips(self, name: str) -> bool:
        if self._trainer.fast_dev_run:
            warn(f"{name} does nothing under fast_dev_run.")
        return bool(self._trainer.fast_dev_run)


def _check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise MisconfigurationException(f"{name} is {' or '.join(map(repr, choices))}, not {value!r}.")
