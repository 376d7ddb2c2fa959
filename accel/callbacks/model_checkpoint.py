"""When to save a checkpoint, what to call it, and which to keep."""

import math
import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from itertools import chain, count
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch.nn.parameter import is_lazy

from accel.callbacks.base import Checkpoint
from accel.callbacks.cadence import SharedAlarm, acts_on_epoch_end, missing_monitor, to_timedelta
from accel.callbacks.templates import field_names, fill
from accel.checkpoint import storage
from accel.checkpoint.files import is_taken, link_checkpoint, link_or_copy
from accel.data.batches import leaves
from accel.errors import CheckpointError, MisconfigurationException, check_path, on_all_ranks
from accel.notices import notice, warn

if TYPE_CHECKING:
    from accel.trainer.module import Module
    from accel.trainer.trainer import Trainer

_PATHS = ("best_model_path", "kth_best_model_path", "last_model_path")
_RECORD = (*_PATHS, "best_model_score", "current_score", "best_k_models", "kth_value")
# What the metrics say about the monitored one, under keys that no template can name.
_STALE, _VALIDATED = "{stale}", "{validated}"


class ModelCheckpoint(Checkpoint):
    """Saves by epochs, steps or time, and keeps the newest checkpoint or the `save_top_k` best by `monitor`.

    By default it saves `epoch=E-step=S.ckpt` at the end of each epoch and of the run. One callback takes only one of
    `every_n_epochs`, `every_n_train_steps` and `train_time_interval`.

    It saves at most once a step, and all ranks go by rank 0's score and clock. An old file is deleted only once its
    successor is whole, and never if the run was resumed from it. After a failed save, the paths below still name whole
    files. With several of these callbacks, each file has the records of all.

    A file is ranked only by a score of its own weights, so a save may wait for the next score. Its `state_dict` has the
    weights that were validated, also where hooks swap in an average or switch a schedule-free optimizer; it then has
    the training weights too. A swap inside `validation_step` goes unnoticed.

    Args:
        dirpath: A folder or a URL. By default `checkpoints/` in the first logger's version folder, or without a logger
            in `default_root_dir`.
        filename: A template: `{epoch}-{val/loss:.2f}` gives `epoch=1-val_loss=0.25.ckpt`. A metric that has not been
            logged yet is 0. A `/` in a metric's name makes no folder, as it does in Lightning.
        monitor: The metric that ranks the files. NaN is the worst score.
        verbose: Say whether each score is among the best.
        save_last: Also keep `last.ckpt`. "link" makes it a link to the newest file that was kept. Unlike in Lightning,
            it is written at every save point and when the run ends. At a URL, a link becomes a full file.
        save_top_k: How many files to keep: -1 for all, and 0 for none. More than 1 needs a `monitor`.
        save_on_exception: Save when an error ends the run; with several ranks, only an error that all raise together.
        save_weights_only: Leave out what only resuming needs.
        mode: Whether the best score is the "min" or the "max".
        auto_insert_metric_name: False leaves `epoch=` and `val_loss=` out of the name.
        every_n_train_steps: Save after each n-th optimizer step. With several optimizers, when `global_step` reaches or
            passes a multiple.
        train_time_interval: Save this often: "DD:HH:MM:SS", a dict such as `{"minutes": 30}`, or a timedelta.
        every_n_epochs: Save in each n-th epoch.
        save_on_train_epoch_end: True saves at the epoch's end, and False after each validation. By default the first,
            unless validation has a cadence of its own: then the second, or without a `monitor` both.
        enable_version_counter: False overwrites a file of the same name instead of adding `-v1`.
        trainable_only: Leave out the frozen weights. Their checksums, which cost a pass over them at each save, stop a
            resume that has built other ones. One that has changed since the model was built is kept. If all such
            callbacks have this option, so has a signal's file.
        background: Write the file while training goes on.
        storage_options: fsspec's options for a `dirpath` that is a URL.

    Attributes:
        best_model_path: The best file, or without a `monitor` the newest. Empty before the first save.
        best_model_score: The best file's score.
        best_k_models: The score of each ranked file that is kept, by its path.
        kth_best_model_path: The worst of them, once there are `save_top_k`.
        kth_value: Its score.
        current_score: The score of the file that was ranked last.
        last_model_path: The file that `save_last` keeps.
        CHECKPOINT_JOIN_CHAR: Joins the parts of a name.
        CHECKPOINT_EQUALS_CHAR: Stands between a metric's name and its value.
        CHECKPOINT_NAME_LAST: The template for the file that `save_last` keeps.
        FILE_EXTENSION: Ends each name.
        STARTING_VERSION: The first number that `enable_version_counter` adds.
    """

    CHECKPOINT_JOIN_CHAR = "-"
    CHECKPOINT_EQUALS_CHAR = "="
    CHECKPOINT_NAME_LAST = "last"
    FILE_EXTENSION = ".ckpt"
    STARTING_VERSION = 1

    def __init__(
        self,
        dirpath: str | os.PathLike[str] | None = None,
        filename: str | None = None,
        monitor: str | None = None,
        verbose: bool = False,
        save_last: bool | Literal["link"] | None = None,
        save_top_k: int = 1,
        save_on_exception: bool = False,
        save_weights_only: bool = False,
        mode: Literal["min", "max"] = "min",
        auto_insert_metric_name: bool = True,
        every_n_train_steps: int | None = None,
        train_time_interval: timedelta | str | dict[str, float] | None = None,
        every_n_epochs: int | None = None,
        save_on_train_epoch_end: bool | None = None,
        enable_version_counter: bool = True,
        trainable_only: bool = False,
        *,
        background: bool = False,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        self.dirpath = storage.real(storage.any_path(dirpath, storage_options)) if dirpath else None
        self.background, self.storage_options = background, storage_options
        if filename:
            check_path(filename)
        self.filename = filename
        self.monitor = monitor
        self.verbose = verbose
        self.save_last = save_last
        self.save_top_k = save_top_k
        self.save_on_exception = save_on_exception
        self.save_weights_only = save_weights_only
        self.trainable_only = trainable_only
        self.mode = mode
        self.auto_insert_metric_name = auto_insert_metric_name
        if every_n_train_steps is None and train_time_interval is None and every_n_epochs is None:
            every_n_epochs = 1
        self.every_n_epochs = every_n_epochs or 0
        self._every_n_steps = every_n_train_steps or 0
        self._interval = to_timedelta(train_time_interval, "train_time_interval")
        self._on_epoch_end = save_on_train_epoch_end
        self._counts_versions = enable_version_counter
        self._check_arguments()

        self.best_model_path = self.kth_best_model_path = self.last_model_path = ""
        self.best_k_models: dict[str, torch.Tensor] = {}
        self.best_model_score: torch.Tensor | None = None
        self.current_score: torch.Tensor | None = None
        self.kth_value = torch.tensor(math.inf if mode == "min" else -math.inf)
        self._alarm = SharedAlarm(self._interval) if self._interval is not None else None
        self._newest_path = ""
        self._first_step = self._seen_step = self._handled_step = 0
        self._waits_for_score = self._has_validated = self._needs_memory = False

    def _check_arguments(self) -> None:
        problem = None
        if self.mode not in ("min", "max"):
            problem = f"`mode` is {self.mode!r}; use 'min' or 'max'."
        elif self.save_last not in (None, True, False, "link"):
            problem = f"`save_last` is {self.save_last!r}; use True, False or 'link'."
        elif not isinstance(self.save_top_k, int) or self.save_top_k < -1:
            problem = f"`save_top_k` is {self.save_top_k!r}; use a count, or -1 to keep all."
        elif self.monitor is None and self.save_top_k > 1:
            problem = f"`save_top_k={self.save_top_k}` needs a `monitor`. For the newest, monitor 'step' in mode 'max'."
        elif not all(isinstance(n, int) and n >= 0 for n in (self.every_n_epochs, self._every_n_steps)):
            problem = "`every_n_epochs` and `every_n_train_steps` take a whole number, 0 or more."
        elif self.storage_options is not None and self.dirpath is None:
            problem = "`storage_options` go with a `dirpath`. Without one, give them to the Trainer."
        elif bool(self.every_n_epochs) + bool(self._every_n_steps) + (self._interval is not None) > 1:
            problem = (
                "`every_n_epochs`, `every_n_train_steps` and `train_time_interval` exclude each other. "
                "Use one ModelCheckpoint for each."
            )
        else:
            try:
                self.format_checkpoint_name({})
            except ValueError as error:
                problem = f"`filename` {self.filename!r} is not a template such as '{{epoch}}-{{loss:.2f}}': {error}."
        if problem:
            raise MisconfigurationException(f"ModelCheckpoint: {problem}")

    @property
    def state_key(self) -> str:
        return self._generate_state_key(
            monitor=self.monitor,
            mode=self.mode,
            every_n_train_steps=self._every_n_steps,
            every_n_epochs=self.every_n_epochs,
            train_time_interval=self._interval,
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) for name in (*_RECORD, "monitor", "dirpath")},
            "handled_step": self._handled_step,
            "waits_for_validation": self._waits_for_score,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._handled_step = state_dict.get("handled_step", 0)
        self._waits_for_score = state_dict.get("waits_for_validation", False)
        before = state_dict.get("dirpath")
        if before and self.dirpath and not _is_same(before, self.dirpath):
            self.best_model_path = state_dict.get("best_model_path", "")
            if self.monitor:
                warn(f"Checkpoints now go to {self.dirpath}. Those in {before} no longer count among the best.")
            return
        for name in _RECORD:
            setattr(self, name, state_dict.get(name, getattr(self, name)))

    def setup(self, trainer: "Trainer", pl_module: "Module", stage: str) -> None:
        if self.dirpath is None:
            folder = storage.any_path(trainer.default_root_dir)
            if trainer.loggers and trainer.is_global_zero:
                logger = trainer.loggers[0]
                version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
                folder = storage.any_path(logger.save_dir or folder) / str(logger.name) / version
            self.dirpath = trainer.strategy.broadcast(storage.absolute(folder / "checkpoints"))
        is_asked = self.background or trainer.run_state.saves_in_background
        if stage == "fit" and is_asked and (method := self._own_saving(trainer)):
            warn(
                f"ModelCheckpoint does not save in the background, because {method} is overridden and may need the "
                "file at once. For work on a finished file, use a logger's `after_save_checkpoint`."
            )

    def on_train_start(self, trainer: "Trainer", pl_module: "Module") -> None:
        self._first_step = self._seen_step = trainer.global_step
        writes_all = trainer.is_global_zero and trainer.strategy.state_dict_type != "sharded"
        self._needs_memory = self._is_in_background(trainer) and writes_all and not trainer.fast_dev_run
        if self._handled_step > trainer.global_step:  # This callback has served another Trainer.
            self._handled_step = 0
        if self._alarm:
            self._alarm.start(trainer.global_step)

    def on_train_batch_end(self, trainer: "Trainer", pl_module: "Module", *_: Any, **__: Any) -> None:
        if (writer := trainer.run_state.writer).is_busy:
            writer.check(trainer.strategy.communicator)
        if self._needs_memory and trainer.global_step != self._first_step:  # Now the optimizers have their state.
            self._needs_memory = False
            writer.reserve(self._tensor_sizes(trainer, pl_module))
        if self.every_n_epochs or (step := trainer.global_step) == self._seen_step:
            return
        before, self._seen_step = self._seen_step, step
        every = self._every_n_steps  # With several optimizers the step count can jump over a multiple.
        if not (step // every > before // every if every else self._alarm and self._alarm.rings(trainer)):
            return
        metrics = self._metrics(trainer)
        self._waits_for_score = self._lacks_score(trainer, metrics)
        if not self._waits_for_score:
            self._save(trainer, metrics)
        elif self.save_last is True and not trainer.is_last_batch:  # It needs no score, and guards against a crash.
            self._save(trainer, metrics, ranked=False)

    def on_validation_end(self, trainer: "Trainer", pl_module: "Module") -> None:
        if trainer.sanity_checking or trainer.state.fn != "fit":
            return
        self._has_validated = True
        is_due = self._epoch_is_due(trainer) and not acts_on_epoch_end(trainer, self._on_epoch_end)
        is_due_next = self._epoch_is_due(trainer) and trainer.is_last_batch
        if is_due or (self._waits_for_score and not is_due_next):
            self._save_if_scored(trainer)

    def on_train_epoch_end(self, trainer: "Trainer", pl_module: "Module") -> None:
        needs_no_score = self.monitor is None and self._on_epoch_end is None
        is_due = self._epoch_is_due(trainer) and (needs_no_score or acts_on_epoch_end(trainer, self._on_epoch_end))
        if is_due or self._waits_for_score:
            self._save_if_scored(trainer)

    def _lacks_score(self, trainer: "Trainer", metrics: dict[str, Any]) -> bool:
        """Whether these weights have no score yet, and may get one."""
        if self.monitor is None:
            return False
        return metrics[_STALE] if self.monitor in metrics else trainer.enable_validation and not self._has_validated

    def _save_if_scored(self, trainer: "Trainer") -> None:
        """Without a score of their own these weights are not ranked. The next ones that have a score are."""
        metrics = self._metrics(trainer)
        is_stale = metrics[_STALE] or (self._waits_for_score and self._lacks_score(trainer, metrics))
        cut_short = trainer.training and not trainer.run_state.epoch_is_whole  # Then no save was due here.
        self._waits_for_score = is_stale and (self._waits_for_score or not cut_short)
        self._save(trainer, metrics, ranked=not is_stale)

    def on_train_end(self, trainer: "Trainer", pl_module: "Module") -> None:
        if trainer.global_step != self._first_step and not (self.save_last == "link" and self._newest_path):
            keeps_newest = self.monitor is None and self.every_n_epochs == 1
            if keeps_newest or self.save_last:
                self._save(trainer, self._metrics(trainer), ranked=keeps_newest)
        trainer.run_state.wait_for_saves()

    def on_exception(self, trainer: "Trainer", pl_module: "Module", exception: BaseException) -> None:
        if not self.save_on_exception or not self._may_save(trainer) or isinstance(exception, CheckpointError):
            return
        if trainer.world_size > 1 and not getattr(exception, "on_all_ranks", False):
            warn("`save_on_exception` saved nothing: a checkpoint needs every rank, and this error is one rank's.")
            return
        metrics = self._metrics(trainer)
        path = self._free_path(trainer, metrics, self.filename, reusable="")
        self._write(trainer, path)
        self._save(trainer, metrics, ranked=False)
        trainer.run_state.wait_for_saves()
        notice(f"Saved {path} after a {type(exception).__name__}.")

    def format_checkpoint_name(
        self, metrics: Mapping[str, Any], filename: str | None = None, ver: int | None = None, prefix: str | None = None
    ) -> str:
        """The path for these metrics, from the template `filename` or else the callback's own.

        `prefix` goes before the name, and the version number `ver` after it.
        """
        template = filename or self.filename or f"{{epoch}}{self.CHECKPOINT_JOIN_CHAR}{{step}}"
        equals = self.CHECKPOINT_EQUALS_CHAR if self.auto_insert_metric_name else None
        parts = (prefix, fill(template, metrics, equals), None if ver is None else f"v{ver}")
        name = self.CHECKPOINT_JOIN_CHAR.join(filter(None, parts)) + self.FILE_EXTENSION
        return os.path.join(self.dirpath or "", name)

    def _epoch_is_due(self, trainer: "Trainer") -> bool:
        return self.every_n_epochs > 0 and (trainer.current_epoch + 1) % self.every_n_epochs == 0

    def _is_in_background(self, trainer: "Trainer") -> bool:
        is_asked = self.background or trainer.run_state.saves_in_background
        return is_asked and not self._own_saving(trainer)

    def _own_saving(self, trainer: "Trainer") -> str | None:
        """The name of a user's method that runs around a write or a removal, if there is one."""
        methods = [(self, "_save_checkpoint"), (self, "_remove_checkpoint")]
        for owner, name in (*methods, (trainer, "save_checkpoint"), (trainer.strategy, "save_checkpoint")):
            if not str(getattr(getattr(owner, name), "__module__", "")).startswith("accel."):
                return f"{type(owner).__name__}.{name}"
        return None

    def _tensor_sizes(self, trainer: "Trainer", module: "Module") -> list[int]:
        """About what one save will hold, in bytes."""
        weights = [each for each in module.parameters() if each.requires_grad or not self.trainable_only]
        states = (
            [] if self.save_weights_only else [list(getattr(each, "state", {}).values()) for each in trainer.optimizers]
        )
        tensors = [each for each in leaves([weights, states]) if isinstance(each, torch.Tensor) and not is_lazy(each)]
        files = bool(self.save_top_k) + (self.save_last is True)
        return [each.numel() * each.element_size() for each in tensors] * files

    def _may_save(self, trainer: "Trainer") -> bool:
        is_fitting = trainer.state.fn == "fit" and not trainer.sanity_checking and not trainer.fast_dev_run
        return is_fitting and trainer.global_step not in (0, self._handled_step)

    def _metrics(self, trainer: "Trainer") -> dict[str, Any]:
        """Rank 0's values, so that all ranks make the same choices. Only those needed are read from the device."""
        needed = {self.monitor, *field_names(self.filename or "")}
        metrics: dict[str, Any] = dict.fromkeys(logged := trainer.callback_metrics)
        metrics |= {name: torch.as_tensor(logged[name]).item() for name in logged if name in needed}
        for name, counter in (("epoch", trainer.current_epoch), ("step", trainer.global_step)):
            metrics[name] = counter if metrics.get(name) is None else int(metrics[name])
        history = trainer.run_state.metrics
        metrics[_STALE] = history.is_stale(self.monitor or "")
        metrics[_VALIDATED] = history.is_from_validation(self.monitor or "")
        return trainer.strategy.broadcast(metrics)

    def _save(self, trainer: "Trainer", metrics: dict[str, Any], ranked: bool = True) -> None:
        if not self._may_save(trainer):
            return
        if self.monitor and ranked and self.save_top_k and self.monitor not in metrics:
            problem = f"ModelCheckpoint: {missing_monitor(self.monitor, metrics.keys() - {_STALE, _VALIDATED})}"
            if self._has_validated:
                raise on_all_ranks(MisconfigurationException(problem))
            warn(problem)
            ranked = False
        run = trainer.run_state
        run.wait_for_saves()
        with run.writer.collecting(self._is_in_background(trainer)):
            self._record_and_write(trainer, metrics, ranked)
            run.writer.afterwards(partial(self._tell_loggers, trainer))

    def _record_and_write(self, trainer: "Trainer", metrics: dict[str, Any], ranked: bool) -> None:
        afterwards = trainer.run_state.writer.afterwards
        # A checkpoint holds this callback's state, which must therefore describe the save before it happens.
        before = {name: getattr(self, name) for name in (*_RECORD, "_handled_step", "_newest_path")}
        try:
            self._handled_step = 0 if self._waits_for_score else trainer.global_step
            if self.save_last:
                self.last_model_path = self._free_path(
                    trainer, metrics, self.CHECKPOINT_NAME_LAST, self.last_model_path
                )
            displaced = ""
            if ranked and self.save_top_k:
                path, displaced = self._rank(trainer, metrics)
                if path:
                    self._write(trainer, path, scored=metrics[_VALIDATED])
                    afterwards(partial(self._go_back, before))
                    before = {"last_model_path": before["last_model_path"]}
            try:
                self._save_last(trainer)
                afterwards(partial(self._go_back, before))
                before = {}
            finally:
                if not before or self.save_last != "link":  # A link that did not move still needs its target.
                    self._remove(trainer, displaced)
        finally:
            vars(self).update(before)

    def _go_back(self, before: dict[str, Any], is_written: bool) -> None:
        if not is_written:
            vars(self).update(before)

    def _tell_loggers(self, trainer: "Trainer", is_written: bool) -> None:
        if is_written and trainer.is_global_zero:
            for logger in trainer.loggers:
                logger.after_save_checkpoint(self)

    def _rank(self, trainer: "Trainer", metrics: dict[str, Any]) -> tuple[str, str]:
        """Enters this step in the record. Gives the path to write and the path it displaces; either may be empty."""
        if self.monitor is None:
            displaced = self.best_model_path if self.save_top_k == 1 else ""
            self.best_model_path = self._free_path(trainer, metrics, self.filename, self.best_model_path)
            return self.best_model_path, displaced

        sign = 1 if self.mode == "min" else -1
        score = sign * math.inf if math.isnan(metrics[self.monitor]) else metrics[self.monitor]
        kept = dict(self.best_k_models)

        def badness(path: str) -> float:
            return sign * kept[path].item()

        displaced = max(kept, key=badness) if 0 < self.save_top_k <= len(kept) else ""
        is_better = not displaced or sign * score < badness(displaced)
        if self.verbose:
            verdict = "is" if is_better else "is not"
            notice(f"Step {trainer.global_step}: {self.monitor} = {score:.5g} {verdict} among the best.")
        if not is_better:
            return "", ""
        path = self._free_path(trainer, metrics, self.filename, displaced)
        kept.pop(displaced, None)
        fits_float32 = torch.tensor(score, dtype=torch.float32).item() == score
        self.current_score = kept[path] = torch.tensor(score, dtype=torch.float32 if fits_float32 else torch.float64)
        self.best_k_models = kept
        self.best_model_path = min(kept, key=badness)
        self.best_model_score = kept[self.best_model_path]
        if self.save_top_k <= len(kept):
            self.kth_best_model_path = max(kept, key=badness)
            self.kth_value = kept[self.kth_best_model_path]
        return path, displaced

    def _free_path(self, trainer: "Trainer", metrics: dict[str, Any], filename: str | None, reusable: str) -> str:
        versions = chain([None], count(self.STARTING_VERSION))
        paths = (self.format_checkpoint_name(metrics, filename, version) for version in versions)
        others = (
            saver for saver in trainer.checkpoint_callbacks if saver is not self and isinstance(saver, ModelCheckpoint)
        )
        # Another callback may have chosen a name and not yet written the file.
        chosen = {
            path for saver in others for path in (saver.best_model_path, saver.last_model_path, *saver.best_k_models)
        }
        taken = (lambda path: path in chosen or is_taken(path)) if self._counts_versions else lambda path: False
        free = (path for path in paths if path == reusable or not taken(path))
        return trainer.strategy.communicator.on_rank_zero("naming a checkpoint", free.__next__)

    def _write(self, trainer: "Trainer", path: str, scored: bool = False) -> None:
        run = trainer.run_state
        run.hooks.finish_savers()
        with run.fit.scored.in_files(scored) if run.fit else nullcontext():
            self._save_checkpoint(trainer, path)
        self._newest_path = path

    # Libraries override these two, to write or delete something beside each checkpoint.

    def _save_checkpoint(self, trainer: "Trainer", filepath: str) -> None:
        # A Trainer subclass may override `save_checkpoint` without this argument.
        options = {"trainable_only": True} if self.trainable_only else {}
        trainer.save_checkpoint(filepath, weights_only=self.save_weights_only, **options)

    def _remove_checkpoint(self, trainer: "Trainer", filepath: str) -> None:
        trainer.run_state.writer.later(partial(_warning_of_failure, trainer.strategy.remove_checkpoint, filepath))

    def _save_last(self, trainer: "Trainer") -> None:
        if self.save_last == "link" and storage.is_url(self.last_model_path):
            warn(f"A store has no links, so {self.last_model_path} is saved in full.")
        elif self.save_last == "link" and self._newest_path not in ("", self.last_model_path):
            if (writer := trainer.run_state.writer).is_collecting:
                if trainer.is_global_zero:
                    writer.later(partial(link_or_copy, self._newest_path, self.last_model_path))
                return
            is_linked = trainer.is_global_zero and link_checkpoint(self._newest_path, self.last_model_path)
            if trainer.strategy.broadcast(is_linked):
                return
        if self.save_last:
            self._write(trainer, self.last_model_path)

    def _remove(self, trainer: "Trainer", path: str) -> None:
        if not path or path in (self.best_model_path, *self.best_k_models):
            return
        # Paths can come from a checkpoint, so only this callback's own folder is touched.
        is_own = _is_inside(path, self.dirpath or "") and not _is_same(path, self.dirpath or "")
        is_origin = trainer.ckpt_path and _is_same(path, trainer.ckpt_path)
        if is_own and not is_origin and path != self.last_model_path:
            _warning_of_failure(self._remove_checkpoint, trainer, path)


def _is_inside(path: str, folder: str) -> bool:
    try:
        return storage.is_within(storage.real(path), storage.real(folder))
    except MisconfigurationException:  # A checkpoint may name a store whose library is not installed here.
        return False


def _is_same(one: str, other: str) -> bool:
    return _is_inside(one, other) and _is_inside(other, one)


def _warning_of_failure(remove: Callable[..., None], *args: Any) -> None:
    try:
        remove(*args)
    except CheckpointError as error:  # Not worth ending a run for, and only rank 0 knows of it.
        warn(str(error))
