"""A run's data: where each split comes from, and how its batches reach the device."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from accel.data.loaders import flatten, is_unshuffled, make_source
from accel.data.stream import Stream
from accel.errors import MisconfigurationException
from accel.notices import notice
from accel.randomness import PrivateRandomness, get_host_state
from accel.trainer.calls import overrides
from accel.trainer.hooks import DataHooks

if TYPE_CHECKING:
    from accel.trainer.trainer import Trainer


class Data:
    """The splits are "train", "val", "test" and "predict"."""

    def __init__(self, trainer: "Trainer", given: dict[str, Any], earlier: "Data | None") -> None:
        """A later run keeps the splits that it does not use, for checkpoints, and those that it is not given."""
        self._trainer = trainer
        self._given = {split: loader for split, loader in given.items() if loader is not None}
        if earlier is not None and trainer.datamodule is None:
            self._given = earlier._given | self._given
        self._said_unshuffled = False
        self.origin: dict[str, Any] | None = earlier.origin if earlier else None
        """The epoch and the random state in which the training loader was built."""
        self.loaders: dict[str, Any] = dict(earlier.loaders) if earlier else {}
        self.built: dict[str, list[Stream]] = (
            {k: v for k, v in earlier.built.items() if k not in given} if earlier else {}
        )

    def _owner(self, hook: str) -> DataHooks | None:
        candidates = (self._trainer.datamodule, self._trainer.lightning_module)
        return next((owner for owner in candidates if owner is not None and overrides(owner, hook, DataHooks)), None)

    @cached_property
    def _seeded_alike(self) -> bool:
        """It is first asked for before training sets the ranks apart."""
        return len(set(self._trainer.strategy.communicator.gather("comparing seeds", torch.initial_seed()))) == 1

    def has(self, split: str) -> bool:
        return self._given.get(split) is not None or self._owner(f"{split}_dataloader") is not None

    def streams(self, split: str) -> list[Stream]:
        """One for each loader; for training, one for all. All ranks call this together the first time."""
        if split not in self.built:
            self.built[split] = self._build(split)
        return self.built[split]

    def _build(self, split: str) -> list[Stream]:
        trainer, strategy, training = self._trainer, self._trainer.strategy, split == "train"
        name = f"limit_{split}_batches"
        if not (limit := getattr(trainer, name)):
            return []
        if not self.has(split):
            raise MisconfigurationException(
                f"There is no {split} data. Pass a loader or a DataModule, or define `{split}_dataloader`."
            )
        given = self._given.get(split)
        if given is None:
            ask = getattr(self._owner(f"{split}_dataloader"), f"{split}_dataloader")
            given = self._ask_for_training_loader(ask) if training else ask()
        self.loaders[split] = given
        if not training and (given is None or (isinstance(given, (list, tuple, dict)) and not given)):
            return []
        deal = trainer._use_distributed_sampler
        sources = [
            make_source(loader, strategy, deal, training, 0 if self._seeded_alike else strategy.global_rank)
            for loader in ([given] if training else flatten(given))
        ]
        if training and strategy.world_size > 1 and sources[0].dealt and any(map(is_unshuffled, flatten(given))):
            if not self._said_unshuffled:
                notice("The training loader does not shuffle, and accel keeps its order. Lightning would shuffle it.")
            self._said_unshuffled = True
        return [Stream(source, strategy, limit, name, pad=training or strategy.sharded) for source in sources]

    def _ask_for_training_loader(self, ask: Callable[[], Any]) -> Any:
        """The loader may depend on the epoch and on chance, and a resumed run must still get the same one."""
        progress, is_reload = self._trainer._progress, "train" in self.loaders
        if self.origin is None or is_reload:
            with self.drawing_alike() if is_reload else nullcontext():
                self.origin = {"epoch": progress.epoch, "rng": get_host_state()}
                return ask()
        epoch, progress.epoch = progress.epoch, self.origin["epoch"]
        try:
            with PrivateRandomness(self.origin["rng"]):
                return ask()
        finally:
            progress.epoch = epoch

    def drawing_alike(self) -> AbstractContextManager[Any]:
        """For hooks that may reshuffle the data: ranks that were seeded alike draw what rank 0 draws."""
        strategy = self._trainer.strategy
        if strategy.world_size == 1 or not self._seeded_alike:
            return nullcontext()
        state = strategy.communicator.broadcast("the turn of an epoch", get_host_state())
        return nullcontext() if strategy.is_global_zero else PrivateRandomness(state)

    def close(self, split: str | None = None) -> None:
        """Stop the workers. With a split, also forget its loaders, so that they are asked for again."""
        for streams in self.built.values() if split is None else [self.built.pop(split, [])]:
            for stream in streams:
                stream.close()

    def transfer(self) -> Callable[[Any, int], Any]:
        """The function that takes a batch and its loader's index, and readies the batch for a step."""
        strategy, precision = self._trainer.strategy, self._trainer._precision
        names = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
        before, move, after = (getattr(self._owner(name), name, None) for name in names)

        def transfer(batch: Any, loader: int) -> Any:
            if precision.converts_input:
                batch = precision.convert_input(batch)
            if before:
                batch = before(batch, loader)
            batch = move(batch, strategy.root_device, loader) if move else strategy.batch_to_device(batch)
            return after(batch, loader) if after else batch

        return transfer
