"""A run's data: where each split comes from, and how its batches reach the device."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from accel.data.batches import moving_by
from accel.data.combined import CombinedLoader
from accel.data.global_batch import divisors, split_global_batch
from accel.data.loaders import flatten, is_unshuffled, make_source
from accel.data.overfitting import unshuffled
from accel.data.sources import Source
from accel.data.stream import Stream
from accel.errors import MisconfigurationException
from accel.notices import notice, warn
from accel.randomness import PrivateRandomness, get_host_state
from accel.trainer.calls import overrides
from accel.trainer.hooks import DataHooks

if TYPE_CHECKING:
    from accel.trainer.run_state import RunState


class Splits:
    """The splits are "train", "val", "test" and "predict"."""

    def __init__(self, run: "RunState", given: dict[str, Any], earlier: "Splits | None") -> None:
        """A later run keeps the splits that it does not use, for checkpoints, and those that it is not given."""
        self._run, self._trainer = run, run.trainer
        self.given = {split: loader for split, loader in given.items() if loader is not None}
        self.loaders: dict[str, Any] = {}
        self.built: dict[str, list[Stream]] = {}
        if earlier is not None:
            self.given = (earlier.given if run.trainer.datamodule is None else {}) | self.given
            self.loaders = dict(earlier.loaders)
            self.built = {split: streams for split, streams in earlier.built.items() if split not in given}
        self._said_unshuffled = False
        self._origins: dict[str, dict[str, Any]] = {}
        """For each split, the epoch, the random state and the limit with which its loaders were built."""
        self._asked: set[str] = set()

    def _owner(self, hook: str) -> DataHooks | None:
        candidates = (self._trainer.datamodule, self._trainer.lightning_module)
        return next((owner for owner in candidates if owner is not None and overrides(owner, hook, DataHooks)), None)

    @cached_property
    def _seeded_alike(self) -> bool:
        """It is first asked for before training sets the ranks apart."""
        return self._trainer.strategy.communicator.all_equal("comparing seeds", torch.initial_seed())

    def has(self, split: str) -> bool:
        return self.given.get(split) is not None or self._owner(f"{split}_dataloader") is not None

    def streams(self, split: str) -> list[Stream]:
        """One for each loader; for training, one for all. All ranks call this together the first time."""
        if split not in self.built:
            self.built[split] = self._build(split)
        return self.built[split]

    def _build(self, split: str) -> list[Stream]:
        strategy, training = self._trainer.strategy, split == "train"
        topology, name = strategy.communicator.topology, f"limit_{split}_batches"
        if not (limit := getattr(self._trainer, name)):
            return []
        if not self.has(split):
            raise MisconfigurationException(
                f"There is no {split} data. Pass a loader or a DataModule, or define `{split}_dataloader`."
            )
        given, limit = self._ask(split, limit)
        if self._trainer.overfit_batches and self._trainer.state.fn == "fit":
            given = unshuffled(given, split)
        self.loaders[split] = given.iterables if isinstance(given, CombinedLoader) else given
        side_by_side = isinstance(given, CombinedLoader) and given.mode != "sequential"
        if side_by_side and split == "predict":
            raise MisconfigurationException(
                "`predict` reads its loaders in turn. Give the CombinedLoader mode='sequential'."
            )
        if not training and (given is None or (isinstance(given, (list, tuple, dict)) and not given)):
            return []
        deal, own_seed = self._run.use_distributed_sampler, 0 if self._seeded_alike else topology.replica
        loaders = [given] if training or side_by_side else flatten(given)
        sources = [make_source(loader, strategy, deal, training, own_seed) for loader in loaders]
        if training and topology.replicas > 1 and sources[0].dealt and any(map(is_unshuffled, flatten(given))):
            if not self._said_unshuffled and not self._trainer.overfit_batches:
                notice("The training loader does not shuffle, and accel keeps its order. Lightning would shuffle it.")
            self._said_unshuffled = True
        if training and self._trainer.global_batch_size:
            return [self._in_global_batches(self._trainer.global_batch_size, given, sources[0], limit)]
        return [Stream(source, strategy, limit, name, pad=training or strategy.sharded) for source in sources]

    def _in_global_batches(self, samples: int, loader: Any, source: Source, limit: float) -> Stream:
        """Also sets `accumulate_grad_batches`, to the rounds that a step takes."""
        trainer = self._trainer
        split = split_global_batch(samples, loader, source.dealt, trainer.strategy.communicator)
        stream = Stream(source, trainer.strategy, limit, "limit_train_batches", pad=True, global_batch=split)
        rounds = stream.dealing.rounds_per_window
        if rounds > 1 and not trainer.lightning_module.automatic_optimization:
            share = split.batch_size * split.window
            sizes = [size for size in divisors(share) if size * stream.lanes >= share]
            raise MisconfigurationException(
                f"global_batch_size={samples} takes {rounds} batches of {split.batch_size} on each rank, and manual "
                f"optimization does not accumulate. Use a batch size out of {sizes}, or drop global_batch_size."
            )
        if split.window < stream.lanes:
            notice(
                f"global_batch_size={samples} gives batches of {split.batch_size} to only {split.window} of "
                f"{stream.lanes} devices. A smaller batch size would use them all."
            )
        if split.drop_last and source.length() is None:
            warn(
                "The loader has no length, so drop_last drops only a short batch, and an epoch's last step may have "
                f"fewer than global_batch_size={samples} samples. Give the dataset a `__len__`."
            )
        trainer.accumulate_grad_batches = rounds
        return stream

    def _ask(self, split: str, limit: float) -> tuple[Any, float]:
        """The loaders may depend on the epoch and on chance, and a resumed run must still get the same ones."""
        progress, hook = self._run.progress, f"{split}_dataloader"
        origin, is_reload = self._origins.get(split), split in self._asked
        self._asked.add(split)

        def ask() -> Any:
            return self.given[split] if split in self.given else getattr(self._owner(hook), hook)()

        if origin is None or is_reload:
            with self.drawing_alike() if is_reload else nullcontext():
                limits = (origin or {}).get("limits", [limit])[0], limit
                self._origins[split] = {"epoch": progress.epoch, "rng": get_host_state(), "limits": limits}
                return ask(), limit
        first, last = origin.get("limits", (limit, limit))  # A hook may have changed the limit before a reload.
        origin["limits"] = limit, last if limit == first else limit
        epoch, progress.epoch = progress.epoch, origin["epoch"]
        try:
            with PrivateRandomness(origin["rng"]):
                return ask(), origin["limits"][1]
        finally:
            progress.epoch = epoch

    def state_dict(self) -> dict[str, Any]:
        return {
            "data": next((stream.state_dict() for stream in self.built.get("train", ())), None),
            "validation_data": [stream.state_dict() for stream in self.built.get("val", ())],
            "loader_origin": self._origins.get("train"),
            "validation_origin": self._origins.get("val"),
        }

    def load_origins(self, state: dict[str, Any]) -> None:
        """The part of the state that is needed before the loaders are built."""
        origins = {"train": state["loader_origin"], "val": state.get("validation_origin")}
        self._origins = {split: origin for split, origin in origins.items() if origin}

    def load_state_dict(self, state: dict[str, Any], saved_replicas: int) -> None:
        progress = self._run.progress
        for stream, saved in zip(self.built.get("val", ()), state.get("validation_data", ()), strict=False):
            stream.load_state_dict(saved, progress.epoch, None, saved_replicas)
        if state["data"]:
            (stream,) = self.streams("train")
            position = progress.position if progress.epoch_started and not progress.is_last_batch else None
            found = stream.load_state_dict(state["data"], progress.epoch, position, saved_replicas)
            if position is not None:
                progress.position, progress.batch_idx = found, stream.dealing.rounds_until(found)

    def drawing_alike(self) -> AbstractContextManager[Any]:
        """For hooks that may reshuffle the data: ranks that were seeded alike draw what rank 0 draws."""
        strategy = self._trainer.strategy
        if strategy.world_size == 1 or not self._seeded_alike:
            return nullcontext()
        state = strategy.communicator.broadcast("the turn of an epoch", get_host_state())
        return PrivateRandomness(state) if strategy.communicator.topology.replica else nullcontext()

    def close(self, split: str | None = None) -> None:
        """Stop the workers. With a split, also forget its loaders, so that they are asked for again."""
        for streams in self.built.values() if split is None else [self.built.pop(split, [])]:
            for stream in streams:
                stream.close()

    def transfer(self) -> Callable[[Any, int], Any]:
        """The function that takes a batch and its loader's index, and readies the batch for a step."""
        strategy, precision = self._trainer.strategy, self._run.engine.precision
        names = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
        before, move, after = (getattr(self._owner(name), name, None) for name in names)

        def transfer(batch: Any, loader: int) -> Any:
            if precision.converts_input:
                batch = precision.convert_input(batch)
            if before:
                batch = before(batch, loader)
            if move:
                with moving_by(strategy.tensor_mover, strategy.root_device):
                    batch = move(batch, strategy.root_device, loader)
            else:
                batch = strategy.batch_to_device(batch)
            return after(batch, loader) if after else batch

        return transfer
