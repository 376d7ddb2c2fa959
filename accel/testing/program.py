"""One short run of a user's program, with everything that it writes kept in one folder."""

import re
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

import accel
from accel import Callback, DataModule, Module, Trainer
from accel.accelerators import registry
from accel.callbacks import Checkpoint, DeviceStatsMonitor, ModelCheckpoint, ProgressBar, ThroughputMonitor, Timer
from accel.distributed.cluster import count_nodes
from accel.loggers import Logger
from accel.testing import halves
from accel.testing.gradients import GradientRecorder
from accel.testing.recording import EPOCHS, STEPS, Recorder, Saver
from accel.testing.records import Job, Record
from accel.utilities import MisconfigurationException

_MOST_ACCUMULATION = 4
_OUTPUT_NAME = re.compile(r"_?(dirpath|(save|out|output|log)_?(dir|folder|(?P<file>path|file)))")
_UNREPEATABLE = (ProgressBar, Timer, ThroughputMonitor, DeviceStatsMonitor)


@dataclass(frozen=True)
class Program:
    model: Callable[[], Module]
    data: Callable[[], Any]
    trainer_arguments: Callable[[], Mapping[str, Any]]
    seed: int
    can_start_ranks: bool


def run(program: Program, job: Job, folder: Path) -> Record:
    """`folder` is shared by all the runs. An error of the program's goes into the record."""
    record = Record()
    try:
        fit(program, job, folder, record)
    except Exception as error:
        note_error(record, error)
    return record


def note_error(record: Record, error: Exception) -> None:
    record.is_misconfigured = isinstance(error, MisconfigurationException)
    if isinstance(error, (MisconfigurationException, halves.CannotCut)):
        record.error = str(error)
        return
    package = str(Path(accel.__file__).parent)
    frames = traceback.extract_tb(error.__traceback__)
    own = [each for each in frames if "-packages" not in each.filename and not each.filename.startswith(package)]
    frame = (own or frames)[-1]
    record.error = f"{type(error).__name__}: {error} ({Path(frame.filename).name}:{frame.lineno}, in {frame.name})"


def fit(program: Program, job: Job, folder: Path, record: Record) -> None:
    accel.seed_everything(program.seed, verbose=False)
    asked = dict(program.trainer_arguments())
    arguments = asked | _hardware(asked, job, program.can_start_ranks, record) | _length(asked, job, record)
    record.ranks = arguments["devices"]

    listed = asked.get("callbacks") or []
    listed = listed if isinstance(listed, (list, tuple)) else [listed]
    callbacks = [each for each in listed if not isinstance(each, _UNREPEATABLE)]
    if not any(isinstance(each, Checkpoint) for each in callbacks):
        callbacks.append(ModelCheckpoint(save_top_k=0))  # Hooks may read `trainer.checkpoint_callback`.
    checkpoint, output, recorder = folder / "stopped.ckpt", folder / "output", Recorder(job, record)
    if job.batches:
        callbacks = [Redirect(output), *callbacks, GradientRecorder(job, record)]
    else:
        callbacks = [Redirect(output), recorder, *callbacks, Saver(job, record, recorder, checkpoint)]
    arguments.update(callbacks=callbacks, logger=NoLogger(output), default_root_dir=output, profiler=None)
    arguments.update(enable_checkpointing=True, enable_progress_bar=False, enable_model_summary=False)
    trainer = Trainer(**arguments)

    model, data = program.model(), _as_datamodule(program.data())
    record.is_manual = not getattr(model, "automatic_optimization", True)
    if job.batches:
        has_loader = data is not None and (
            "train_dataloader" in vars(data) or type(data).train_dataloader is not DataModule.train_dataloader
        )
        _replace_loader(data if has_loader else model, trainer, job, folder / "batches.pt", record)
    trainer.fit(model, datamodule=data, ckpt_path=checkpoint if job.resumes else None)
    if not job.batches:
        recorder.add_weights(trainer.lightning_module, "final value")
        record.may_have_one_epoch = _may_have_one_epoch(asked, trainer)


def _hardware(asked: dict[str, Any], job: Job, can_start_ranks: bool, record: Record) -> dict[str, Any]:
    accelerator, strategy = asked.get("accelerator", "auto"), asked.get("strategy", "auto")
    if not _has(accelerator, 1):
        record.notes.append(f"This machine has no {accelerator!r} accelerator, so the runs used 'auto'.")
        accelerator = "auto"
    several = _asks_for_several(asked)
    ranks = job.ranks or (2 if several and can_start_ranks else 1)
    if ranks == 2 and not _has(accelerator, 2):
        record.notes.append("This machine has only one such device, so the runs on two ranks used the CPU.")
        accelerator = "cpu"
    if several and not can_start_ranks:
        record.notes.append("The program asks for several devices, and ran on one.")
    strategy = strategy if several and ranks == 2 else "auto"
    return {"accelerator": accelerator, "devices": ranks, "num_nodes": 1, "strategy": strategy}


def _has(accelerator: Any, devices: int) -> bool:
    try:
        Trainer(accelerator=accelerator, devices=devices, logger=False)
    except MisconfigurationException:
        if isinstance(accelerator, str) and accelerator != "auto":
            registry.lookup(accelerator)  # A misspelt name is an error, unlike hardware that is absent.
        return False
    return True


def _asks_for_several(asked: dict[str, Any]) -> bool:
    devices, strategy = asked.get("devices", "auto"), asked.get("strategy", "auto")
    if count_nodes(asked.get("num_nodes", 1)) > 1:
        return True
    if isinstance(devices, (list, tuple)):
        return len(devices) > 1
    if str(devices) == "auto":
        return strategy not in ("auto", "single_device")
    text = str(devices).strip()
    return "," in text.strip(",") if "," in text else text != "1"


def _length(asked: dict[str, Any], job: Job, record: Record) -> dict[str, Any]:
    """`max_epochs` and `max_steps` stay, since schedules are built on them. The recorders end the run."""
    every = asked.get("check_val_every_n_epoch", 1)
    arguments: dict[str, Any] = {"min_epochs": None, "min_steps": None, "max_time": None, "fast_dev_run": False}
    arguments["limit_val_batches"] = _at_most(asked.get("limit_val_batches"), 2)
    if asked.get("max_epochs") is None and asked.get("max_steps", -1) == -1:
        arguments["max_epochs"] = 1000
    if job.batches:
        arguments.update(limit_train_batches=1.0, val_check_interval=1.0, check_val_every_n_epoch=1, compile=False)
        arguments.update(accumulate_grad_batches=2 if job.batches == "halves" and job.ranks == 1 else 1)
        arguments.update(use_distributed_sampler=False, global_batch_size=None)
        if str(asked.get("precision") or 32) not in ("32", "32-true", "64", "64-true"):
            record.adaptations.add(f"float32 in place of {asked['precision']}")
            arguments["precision"] = "32-true"
        return arguments

    accumulation = min(asked.get("accumulate_grad_batches") or 1, _MOST_ACCUMULATION)
    epochs = EPOCHS if asked.get("max_epochs") in (None, -1) else min(EPOCHS, max(1, asked["max_epochs"]))
    batches = accumulation * max(4, STEPS // epochs // accumulation)
    interval = asked.get("val_check_interval")
    if isinstance(interval, (str, Mapping, timedelta)):  # Validating by the clock is not repeatable.
        interval = None
    elif interval is not None and interval > 1:
        interval = min(int(interval), batches // 2)
    arguments.update(accumulate_grad_batches=accumulation, check_val_every_n_epoch=every and 1)
    if job.cuts_epochs:
        arguments["limit_train_batches"] = _at_most(asked.get("limit_train_batches"), batches)
    return arguments | {"val_check_interval": interval}


def _at_most(limit: float | None, most: int) -> int:
    is_count = limit is not None and (isinstance(limit, int) or limit == 0 or limit > 1)
    return min(int(limit or 0), most) if is_count else most


def _may_have_one_epoch(asked: dict[str, Any], trainer: Trainer) -> bool:
    """Whether the real run may never start its loader again, in which case short epochs would misjudge it."""
    steps, limit = asked.get("max_steps", -1), asked.get("limit_train_batches")
    if isinstance(limit, int) or (steps == -1 and asked.get("max_epochs") not in (None, -1)):
        return False
    try:
        return len(trainer.train_dataloader) >= steps * _batches_per_step(asked, trainer) > 0
    except (TypeError, NotImplementedError):
        return True


def _batches_per_step(asked: dict[str, Any], trainer: Trainer) -> int:
    if trainer.global_batch_size:
        return trainer.accumulate_grad_batches
    return asked.get("accumulate_grad_batches") or 1


def _as_datamodule(data: Any) -> Any:
    if data is None or isinstance(data, DataModule):
        return data
    datamodule = DataModule()
    vars(datamodule)["train_dataloader"] = lambda: data
    return datamodule


def _replace_loader(owner: Any, trainer: Trainer, job: Job, path: Path, record: Record) -> None:
    """The first run stores its batches, so that all get the same samples however the dataset draws or shards them."""
    ask = owner.train_dataloader

    def train_dataloader() -> halves.StandIn:
        loader = ask()
        if not path.exists():
            torch.save(halves.cut(loader), path)
        cuts, record.is_sliced = torch.load(path, weights_only=False)
        record.is_padded = halves.is_padded(cuts)
        if job.batches == "whole":
            return halves.StandIn((each.whole for each in cuts), loader)
        batches = [half for each in cuts for half in each[1:]]
        return halves.StandIn(batches[trainer.global_rank :: trainer.world_size], loader)

    vars(owner)["train_dataloader"] = train_dataloader


class Redirect(Callback):
    """Points the callbacks' output at the temporary folder. By `setup`, the module's own have joined the list."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        for index, callback in enumerate(trainer.callbacks):
            for name, old in list(vars(callback).items()):
                if old and isinstance(old, (str, Path)) and (match := _OUTPUT_NAME.fullmatch(name)):
                    new = self._folder / f"callback_{index}" / name / Path(old).name
                    (new.parent if match["file"] else new).mkdir(parents=True, exist_ok=True)
                    setattr(callback, name, new if isinstance(old, Path) else str(new))


class _Anything:
    def __getattr__(self, name: str) -> "_Anything":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> "_Anything":
        return self

    __getitem__ = __setitem__ = __call__


class NoLogger(_Anything, Logger):
    """Stands in for the program's loggers. It takes any call, such as `experiment.add_image`, and keeps nothing."""

    name, version = "verify", 0

    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._folder = str(folder)

    @property
    def save_dir(self) -> str:
        return self._folder

    root_dir = log_dir = save_dir

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None: ...

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None: ...
