"""A run's data: where each split comes from, and how its batches reach the device."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from accel.errors import MisconfigurationException
from accel.hooks import DataHooks
from accel.loops.hooks import overrides
from accel.loops.loaders import flatten, is_unshuffled, make_source
from accel.loops.stream import Stream
from accel.notices import notice

if TYPE_CHECKING:
    from accel.trainer import Trainer


class Data:
    """The splits are "train", "val", "test" and "predict"."""

    def __init__(self, trainer: "Trainer", given: dict[str, Any], earlier: "Data | None") -> None:
        """A later run keeps the splits that it does not use, for checkpoints, and those that it is not given."""
        self._trainer = trainer
        self._given = {split: loader for split, loader in given.items() if loader is not None}
        if earlier is not None and trainer.datamodule is None:
            self._given = earlier._given | self._given
        self._said_unshuffled = False
        self.loaders: dict[str, Any] = dict(earlier.loaders) if earlier else {}
        self.built: dict[str, list[Stream]] = (
            {k: v for k, v in earlier.built.items() if k not in given} if earlier else {}
        )

    def _owner(self, hook: str) -> DataHooks | None:
        candidates = (self._trainer.datamodule, self._trainer.lightning_module)
        return next((owner for owner in candidates if owner is not None and overrides(owner, hook, DataHooks)), None)

    @cached_property
    def _own_seed(self) -> int:
        """0 if all ranks were seeded alike. It is first asked for before training sets them apart."""
        seeds = self._trainer.strategy._gather("comparing seeds", torch.initial_seed())
        return self._trainer.global_rank if len(set(seeds)) > 1 else 0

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
            given = getattr(self._owner(f"{split}_dataloader"), f"{split}_dataloader")()
        self.loaders[split] = given
        if not training and (given is None or (isinstance(given, (list, tuple, dict)) and not given)):
            return []
        deal = trainer._use_distributed_sampler
        sources = [
            make_source(loader, strategy, deal, training, self._own_seed)
            for loader in ([given] if training else flatten(given))
        ]
        if training and strategy.world_size > 1 and sources[0].dealt and any(map(is_unshuffled, flatten(given))):
            if not self._said_unshuffled:
                notice("The training loader does not shuffle, and accel keeps its order. Lightning would shuffle it.")
            self._said_unshuffled = True
        return [Stream(source, strategy, limit, name, pad=training or strategy._sharded) for source in sources]

    def close(self, split: str | None = None) -> None:
        """Stop the workers. With a split, also forget its loaders, so that they are asked for again."""
        for streams in self.built.values() if split is None else [self.built.pop(split, [])]:
            for stream in streams:
                stream.source.close()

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
