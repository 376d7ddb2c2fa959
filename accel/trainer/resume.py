"""What each rank needs to go on exactly where it stopped, and how that is shared out among a new number of ranks."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch import nn

from accel.callbacks import Callback, Checkpoint
from accel.checkpoint.weights import plain_name
from accel.data.batches import fingerprint
from accel.randomness import derive_seed, get_host_state, seed_host, set_host_state
from accel.trainer import torchmetrics

if TYPE_CHECKING:
    from accel.trainer.fit import FitLoop
    from accel.trainer.trainer import Trainer

_SCHEDULED = ("lr", "momentum", "betas")


def get_rng(trainer: "Trainer") -> dict[str, Any]:
    device = trainer.accelerator.get_rng_state(trainer.strategy.root_device)
    return {"host": get_host_state(), "device": device, "device_type": trainer.strategy.root_device.type}


def set_rng(trainer: "Trainer", rng: dict[str, Any]) -> None:
    device = trainer.strategy.root_device
    if rng["device_type"] == device.type:
        trainer.accelerator.set_rng_state(rng["device"], device)
    else:  # One device's state means nothing to another.
        trainer.accelerator.manual_seed(derive_seed(fingerprint(rng["host"]), trainer.global_rank), device)
    set_host_state(rng["host"])


def _branch_off(trainer: "Trainer") -> None:
    seed = derive_seed(fingerprint(get_host_state()), trainer.global_rank)
    trainer.accelerator.manual_seed(seed, trainer.strategy.root_device)
    seed_host(seed)


@contextmanager
def ranks_apart(trainer: "Trainer") -> Iterator[None]:
    """Ranks draw different dropout masks. If they were seeded alike, they are alike again afterwards."""
    strategy = trainer.strategy
    if strategy.world_size == 1:
        yield
        return
    alike = strategy.communicator.all_equal("comparing seeds", fingerprint(get_host_state()["torch"]))
    if strategy.global_rank:
        _branch_off(trainer)
    yield
    loop = trainer._fit
    loop.frozen = loop.frozen or capture(loop)  # For a checkpoint after the run.
    if alike:
        set_rng(trainer, strategy.communicator.broadcast("the end of training", get_rng(trainer)))


def capture(loop: "FitLoop") -> dict[str, Any]:
    """This rank's part of a checkpoint."""
    trainer = loop.trainer
    data = next((stream.state_dict() for stream in trainer._data.built.get("train", ())), None)
    return {
        "rng": get_rng(trainer),
        "data": data,
        "validation_data": [stream.state_dict() for stream in trainer._data.built.get("val", ())],
        "batch_metrics": loop.metrics.pack(loop.batch_book.values()),
        "epoch_metrics": loop.metrics.pack(loop.epoch_book.values()),
        "torchmetrics": torchmetrics.snapshot(trainer.lightning_module),
        "window": loop.optimization.window_state(),
        "batches_in_window": loop.optimization.batches_in_window,
        "switched": dict(switches(trainer.lightning_module).items() - loop.untouched.items()),
        "loader_origin": trainer._data.origin,
    }


def freeze(loop: "FitLoop") -> dict[str, Any]:
    """`capture`, and all else that the hooks at an epoch's end may change."""
    trainer = loop.trainer
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    return {
        **capture(loop),
        "progress": copy.copy(loop.progress),
        "callbacks": callback_states(trainer, Callback),
        "lr_schedulers": [copy.deepcopy(config.scheduler.state_dict()) for config in trainer.lr_scheduler_configs],
        "rates": [copy.deepcopy({key: group[key] for key in _SCHEDULED if key in group}) for group in groups],
    }


def callback_states(trainer: "Trainer", kind: type[Callback]) -> dict[str, Any]:
    chosen = [each for each in trainer.callbacks if isinstance(each, kind) and not isinstance(each, Checkpoint)]
    return {callback.state_key: copy.deepcopy(callback.state_dict()) for callback in chosen}


def _switchable(module: nn.Module) -> Iterator[tuple[str, Any, str]]:
    for name, layer in module.named_modules():
        yield plain_name(name), layer, "training"
    for name, parameter in module.named_parameters():
        yield plain_name(name), parameter, "requires_grad"


def switches(module: nn.Module) -> dict[str, bool]:
    """Each layer's mode and whether each parameter is trained. Hooks change these, and no state dict holds them."""
    return {name: getattr(owner, switch) for name, owner, switch in _switchable(module)}


def restore(loop: "FitLoop", saved: dict[str, Any]) -> None:
    trainer, ranks = loop.trainer, saved["ranks"]
    if not ranks:  # A checkpoint of Lightning's, or one from before training began.
        return
    own = ranks[trainer.global_rank % len(ranks)]
    shares = ranks[trainer.global_rank :: trainer.world_size]  # Each old rank's sums go to exactly one new rank.
    (stream,) = trainer._data.streams("train")
    progress = loop.progress
    for each, state in zip(trainer._data.built.get("val", ()), own.get("validation_data", ()), strict=False):
        each.load_state_dict(state, progress.epoch, None, len(ranks))
    under_way = progress.epoch_started and not progress.is_last_batch
    if own["data"]:
        position = stream.load_state_dict(
            own["data"], progress.epoch, progress.position if under_way else None, len(ranks)
        )
        if under_way:
            progress.position, progress.batch_idx = position, math.ceil(position / stream.lanes)
    for book, key in ((loop.batch_book, "batch_metrics"), (loop.epoch_book, "epoch_metrics")):
        book.clear()
        book.update(loop.metrics.unpack([share[key] for share in shares]))
    torchmetrics.restore(trainer.lightning_module, [share["torchmetrics"] for share in shares])
    if own["window"] is not None:
        loop.optimization.restore_window([share["window"] for share in shares], own["batches_in_window"])
    for name, owner, switch in _switchable(trainer.lightning_module):
        if name in own["switched"]:
            setattr(owner, switch, own["switched"][name])
    set_rng(trainer, own["rng"])
    if trainer.global_rank >= len(ranks):
        _branch_off(trainer)
