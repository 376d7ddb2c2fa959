"""One short `fit` of a config on fake tensors, as rank 0. It changes its process for good."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from io import BytesIO
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from accel import Callback, Module, Trainer, strategies
from accel.callbacks import Checkpoint, EarlyStopping, ModelCheckpoint, ModelSummary, ProgressBar, Timer
from accel.config.loading import Config
from accel.data.batches import guess_batch_size, leaves
from accel.errors import MisconfigurationException
from accel.estimate import storage
from accel.estimate.mode import FakingMode
from accel.estimate.pretrained import skip_pretrained_weights
from accel.estimate.storage import ACTIVATIONS, GRADIENTS, OPTIMIZER, WEIGHTS, Ledger
from accel.estimate.target import Target
from accel.estimate.values import DependsOnValues
from accel.strategies import FSDPStrategy
from accel.testing.program import NoLogger, Redirect
from accel.trainer.evaluate import evaluate

_STEPS = 2  # The first makes the optimizer's state, and the second runs beside it.
_WINDOW = 2  # Later batches of an accumulation window need what its second one does.
_MOST_BATCHES = 64
_LEFT_OUT = (Checkpoint, EarlyStopping, ModelSummary, ProgressBar, Timer)
_SMALL_MODEL = 2**30


@dataclass
class Outcome:
    plan: str = ""
    peak: int = 0
    parts: dict[str, int] = field(default_factory=dict)
    host_peak: int | None = None
    resident: int = 0
    """The weights, gradients and optimizer's state during an update, which only sharding makes smaller."""
    flops: int = 0
    bytes_sent: int = 0
    parameters: int = 0
    batch_size: int | None = None
    accumulation: int = 1
    can_accumulate: bool = True
    sharded: bool = False
    fsdp_class: str | None = None
    """The strategy that takes FSDP's arguments in this run, if the device has one."""
    tensor_parallel_size: int | None = None
    block: str | None = None
    """The class of the layers that the model repeats."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """The default arguments of the model and the data, by the key that overrides each."""
    notes: list[str] = field(default_factory=list)


class _Finished(BaseException):
    """Leaves `fit` before the hooks that save what it has trained."""


def run_trial(config: Config, target: Target, folder: Path) -> Outcome:
    torch.compiler.set_stance("force_eager")
    torch.distributions.Distribution.set_default_validate_args(False)
    _skip_saving()
    config.seed()
    quiet = dict.fromkeys(("enable_progress_bar", "enable_model_summary", "compile", "detect_anomaly"), False)
    trainer = config.build_trainer(
        **target.trainer_arguments(), **quiet, logger=NoLogger(folder), default_root_dir=folder, profiler=None
    )
    vars(trainer)["save_checkpoint"] = lambda *args, **kwargs: None
    mode = FakingMode(Ledger(trainer.strategy.root_device.type))
    meter = _Meter(mode)
    data = config.build_data()
    storage.follow_resizes()
    mode.reads.watch_methods()
    skip_pretrained_weights()
    with mode, suppress(_Finished):
        model = config.build_model()
        own_callbacks = model.configure_callbacks
        vars(model)["configure_callbacks"] = lambda: _kept(own_callbacks())
        trainer.callbacks = [meter, Redirect(folder), *_kept(trainer.callbacks), ModelCheckpoint(save_top_k=0)]
        for section, owner in (("data", data), ("model", model)):
            meter.outcome.defaults |= _defaults(section, owner)
            if owner is not None and _has_loader(owner):
                vars(owner)["train_dataloader"] = _with_real_data(mode, owner.train_dataloader)
        mode.loads_data = True
        trainer.fit(model, datamodule=data)
    return meter.result(trainer)


def _skip_saving() -> None:
    """A hook would write a file of the model's size. Pickling a tensor saves it to memory, and has to work."""
    save = torch.save

    def save_in_memory(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(f, BytesIO):
            save(obj, f, *args, **kwargs)

    torch.save = save_in_memory


def _has_loader(owner: Any) -> bool:
    return not getattr(owner.train_dataloader, "__module__", "").startswith("accel.trainer.")


def _kept(callbacks: Any) -> list[Callback]:
    listed = callbacks if isinstance(callbacks, (list, tuple)) else [callbacks] * (callbacks is not None)
    return [callback for callback in listed if not isinstance(callback, _LEFT_OUT)]


def _defaults(section: str, owner: Any) -> dict[str, Any]:
    slots = inspect.signature(type(owner).__init__).parameters.values()
    return {f"{section}.{slot.name}": slot.default for slot in slots if isinstance(slot.default, int)}


def _with_real_data(mode: FakingMode, make_loader: Callable[[], Any]) -> Callable[[], Any]:
    def train_dataloader() -> Any:
        before, mode.loads_data = mode.loads_data, True
        try:
            return make_loader()
        finally:
            mode.loads_data = before

    return train_dataloader


class _Meter(Callback):
    """Tells the mode where the run is, labels the memory, and ends the run."""

    def __init__(self, mode: FakingMode) -> None:
        self._mode, self._ledger = mode, mode.ledger
        self.outcome = Outcome()
        self._steps = self._batches = self._global_step = 0
        self._validation_limit: float = 0
        self._window: list[tuple[int, int]] = []
        """The FLOPs and bytes sent of each batch since the last optimizer step."""
        self._batch_sizes: set[int] = set()

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        self._mode.loads_data = False
        self._validation_limit, trainer.limit_val_batches = trainer.limit_val_batches, 0  # It comes last.
        if trainer.max_epochs == 1:  # A sample of the data, dealt to many ranks, may be over after one step.
            trainer.max_epochs = _STEPS

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        for parameter in pl_module.parameters():
            storage.forget_values(parameter)
        self._label(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        # These would stop the run for want of a validation metric.
        trainer.lr_scheduler_configs[:] = [each for each in trainer.lr_scheduler_configs if not each.reduce_on_plateau]
        self._mode.loads_data = True

    def on_train_batch_start(self, trainer: Trainer, pl_module: Module, batch: Any, batch_idx: int) -> None:
        if not self._batches:
            self.outcome.accumulation = trainer.accumulate_grad_batches
            self.outcome.batch_size = getattr(trainer.train_dataloader, "batch_size", None) or guess_batch_size(batch)
            for stream in trainer.run_state.data.streams("train"):
                stream.global_batch = None  # It would insist on the whole window.
        trainer.accumulate_grad_batches = min(trainer.accumulate_grad_batches, _WINDOW)
        self._batch_sizes.add(sum(tensor.numel() for tensor in _tensors(batch)))
        self._enter_step(batch)
        self._mode.flops = self._mode.bytes_sent = 0

    def _enter_step(self, batch: Any) -> None:
        for tensor in _tensors(batch):
            self._ledger.count(tensor)
        self._mode.loads_data, self._mode.reads.in_step = False, True

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Module, optimizer: Any) -> None:
        self._label(trainer)
        weights = list(pl_module.parameters())
        kept = _tensors(
            [weights, [each.grad for each in weights], [list(each.state.values()) for each in trainer.optimizers]]
        )
        local = (getattr(tensor, "_local_tensor", tensor) for tensor in kept)
        on_device = (each for each in local if each.device.type == self._ledger.device_type)
        self.outcome.resident = sum(each.nbytes for each in on_device)
        if pl_module.automatic_optimization:  # Else a forward pass may follow in this batch.
            self._ledger.default_part = OPTIMIZER

    def on_before_zero_grad(self, trainer: Trainer, pl_module: Module, optimizer: Any) -> None:
        self._ledger.default_part = ACTIVATIONS

    def on_train_batch_end(self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._ledger.default_part = ACTIVATIONS
        self._label(trainer)
        self._mode.loads_data, self._mode.reads.in_step = True, False
        self._batches += 1
        self._window.append((self._mode.flops, self._mode.bytes_sent))
        if trainer.global_step > self._global_step:
            self._global_step = trainer.global_step
            self._end_step(trainer)
        if self._steps == _STEPS or self._batches == _MOST_BATCHES:
            self.on_train_end(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: Module) -> None:
        if (
            self._ledger.peak < _SMALL_MODEL
        ):  # The epoch's end takes a few MiB for this, which only a small run notices.
            trainer.strategy.check_weights(pl_module)
        trainer.limit_val_batches = self._validation_limit
        if trainer.enable_validation:
            self._validate(trainer)
        raise _Finished

    def _validate(self, trainer: Trainer) -> None:
        """Metrics and generation often need values, which is no reason to withhold the training step's figures."""
        run = trainer.run_state
        run.data.close("val")
        run.module.on_validation_model_zero_grad()
        trainer.state.stage = "validate"
        try:
            evaluate(run, "validation", run.data.streams("val"))
        except (Exception, DependsOnValues) as error:
            reason = str(error).strip().partition("\n")[0]
            self.outcome.notes.append(f"Validation is counted only as far as it ran without values: {reason}")

    def on_validation_batch_start(self, trainer: Trainer, pl_module: Module, batch: Any, *args: Any) -> None:
        self._enter_step(batch)

    def on_validation_batch_end(self, *args: Any) -> None:
        raise _Finished

    def _end_step(self, trainer: Trainer) -> None:
        skipped = min(self.outcome.accumulation, trainer.num_training_batches) - len(self._window)
        batches = self._window + self._window[:1] * int(skipped)
        flops, sent = map(sum, zip(*batches, strict=True))
        if not self._steps or flops >= self.outcome.flops:  # An epoch's last step may be a short one.
            self.outcome.flops, self.outcome.bytes_sent = flops, sent
        self._steps, self._window = self._steps + 1, []

    def _label(self, trainer: Trainer) -> None:
        module = trainer.lightning_module
        parts = {
            OPTIMIZER: _tensors([list(optimizer.state.values()) for optimizer in trainer.optimizers]),
            GRADIENTS: _tensors([parameter.grad for parameter in module.parameters()]),
            WEIGHTS: chain(module.parameters(), module.buffers()),
        }
        for part, tensors in parts.items():
            for tensor in tensors:
                self._ledger.count(tensor, part)

    def result(self, trainer: Trainer) -> Outcome:
        if not self._steps:
            raise MisconfigurationException(
                f"The config made no optimizer step in {self._batches} batches, so there is nothing to estimate. Check "
                "its train_dataloader, and the Trainer's limits."
            )
        outcome, module, reads = self.outcome, trainer.lightning_module, self._mode.reads
        outcome.plan, outcome.sharded = str(trainer.plan), trainer.strategy.sharded
        outcome.peak, outcome.parts = self._ledger.peak, self._ledger.parts_at_peak()
        outcome.host_peak = self._ledger.host.peak if self._ledger.host else None
        kind = type(trainer.strategy) if outcome.sharded else FSDPStrategy
        if issubclass(kind, FSDPStrategy) and not FSDPStrategy().obstacle(trainer.accelerator, trainer.world_size):
            is_public = getattr(strategies, kind.__name__, None) is kind
            outcome.fsdp_class = kind.__name__ if is_public else f"{kind.__module__}.{kind.__name__}"
        outcome.tensor_parallel_size = getattr(trainer.strategy, "tensor_parallel_size", None)
        outcome.parameters = sum(parameter.numel() for parameter in module.parameters())
        outcome.can_accumulate, outcome.block = module.automatic_optimization, _repeated_block(module)
        outcome.notes += [
            f"{line} depends on the batch's values; later batches may differ." for line in reads.of_batches
        ]
        outcome.notes += [
            f"{line} reads values that are not computed, and got placeholders." for line in reads.of_fakes
        ]
        if self._mode.keeps_attention_matrix and self._ledger.host:
            outcome.notes.append(
                "Attention is counted with its whole matrix, as the simulation computes it with dropout or a learned "
                "mask. A card's fused kernel may need much less."
            )
        if len(self._batch_sizes) > 1:
            outcome.notes.append(f"The first {self._batches} batches differ in size. A larger one later needs more.")
        if trainer.num_training_batches < outcome.accumulation:
            outcome.notes.append(
                f"A rank has only {trainer.num_training_batches} of the {outcome.accumulation} batches of a step. "
                "With more data, a step costs more."
            )
        if self._steps < _STEPS:
            outcome.notes.append("The run ends after one step. A second would also hold the optimizer's state.")
        return outcome


def _tensors(value: Any) -> Iterator[Tensor]:
    return (leaf for leaf in leaves(value) if isinstance(leaf, Tensor))


def _repeated_block(module: nn.Module) -> str | None:
    sizes: Counter[str] = Counter()
    for container in module.modules():
        for member in container.children() if isinstance(container, (nn.ModuleList, nn.Sequential)) else ():
            if next(member.children(), None) is not None and type(member).forward is not nn.Module.forward:
                name = next(cls.__name__ for cls in type(member).__mro__ if not cls.__name__.startswith("FSDP"))
                sizes[name] += sum(parameter.numel() for parameter in member.parameters())
    return max(sizes, key=sizes.__getitem__, default=None)
