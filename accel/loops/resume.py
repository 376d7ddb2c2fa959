"""What each rank needs to go on exactly where it stopped, and how that is shared out among a new number of ranks."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch import nn

from accel.batches import fingerprint
from accel.callbacks import Callback, Checkpoint
from accel.checkpoint.weights import plain_name
from accel.errors import MisconfigurationException
from accel.loops import torchmetrics
from accel.loops.stream import Stream
from accel.notices import warn
from accel.randomness import derive_seed, get_host_state, seed_host, set_host_state

if TYPE_CHECKING:
    from accel.loops.fit import FitLoop
    from accel.trainer import Trainer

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
    alike = len({row[0] for row in strategy._share("comparing seeds", fingerprint(get_host_state()["torch"]))}) == 1
    if strategy.global_rank:
        _branch_off(trainer)
    yield
    loop = trainer._fit
    loop.frozen = loop.frozen or capture(loop)  # For a checkpoint after the run.
    if alike:
        set_rng(trainer, strategy._from_rank("the end of training", get_rng(trainer)))


def capture(loop: "FitLoop") -> dict[str, Any]:
    """This rank's part of a checkpoint."""
    trainer = loop.trainer
    source = next((stream.source for stream in trainer._data.built.get("train", ())), None)
    data = None
    if source is not None:
        data = {"kind": type(source).__name__, "dealt": source.dealt, "batch_size": source.batch_size}
        data.update(length=source.length(), state=source.state())
    return {
        "rng": get_rng(trainer),
        "data": data,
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
    trainer.strategy._together("checking the checkpoint's data", lambda: _check_data(loop, stream, own, len(ranks)))
    if own["data"] and _is_same_kind(own["data"], stream) and (stream.source.dealt or len(ranks) == trainer.world_size):
        under_way = loop.progress.epoch_started and not loop.progress.is_last_batch
        stream.source.restore(own["data"]["state"], loop.progress.epoch, under_way)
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


def _is_same_kind(saved: dict[str, Any], stream: Stream) -> bool:
    return (saved["kind"], saved["dealt"]) == (type(stream.source).__name__, stream.source.dealt)


def _check_data(loop: "FitLoop", stream: Stream, own: dict[str, Any], saved_ranks: int) -> None:
    """Refuse a position that the new loader cannot find, and translate one that it can."""
    progress, saved, source, ranks = loop.progress, own["data"], stream.source, loop.trainer.world_size
    if not progress.epoch_started or progress.is_last_batch:
        return
    way_out = "Resume as it was saved until the epoch ends, or use a checkpoint from the end of an epoch."
    if saved_ranks != ranks and not (saved["dealt"] and source.dealt):
        raise MisconfigurationException(
            f"The checkpoint is from the middle of an epoch on {saved_ranks} rank(s), each reading its own batches, "
            f"so {ranks} cannot share out the rest. {way_out}"
        )
    if not _is_same_kind(saved, stream):
        raise MisconfigurationException(
            f"The checkpoint is from the middle of an epoch of another kind of loader. {way_out}"
        )
    old_size, new_size = saved["batch_size"], source.batch_size
    if old_size and new_size and old_size != new_size:
        saved["state"]["order"].pop("first")  # The checksum of the first batch.
        progress.position, left_over = divmod(progress.position * old_size, new_size)
        if left_over:
            raise MisconfigurationException(
                f"The checkpoint stopped inside what would be a batch of {new_size}; it used {old_size}. {way_out}"
            )
    elif saved["length"] != source.length():
        warn(
            f"The loader had {saved['length']} batches and now has {source.length()}, so some may be repeated or lost."
        )
    progress.batch_idx = math.ceil(progress.position / stream.lanes)
