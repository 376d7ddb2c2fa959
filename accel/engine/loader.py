"""What `Engine.setup_dataloaders` gives: this rank's batches, on its device, from a place that can be saved."""

import copy
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from accel.data.stream import Stream
from accel.engine.step import weight_of
from accel.notices import notice, warn
from accel.strategies.base import Strategy


class Consumer(Protocol):
    """What a loader needs to know of the loop that reads it, and what it tells."""

    updates: int
    waits: int
    """How often this rank has waited for the others at the end of an evaluation."""

    @property
    def work(self) -> int:
        """A count that rises with each backward pass and optimizer step."""

    def is_training(self) -> bool: ...

    def take_batch(self, iteration: object, weight: float) -> None: ...

    def drop_batch(self, iteration: object, exhausted: bool) -> None: ...

    def end_epoch(self) -> None: ...


@dataclass(eq=False)
class _Pass:
    stream: Stream
    epoch: int = -1
    position: int = 0
    batches: int = 0
    given: int = 0
    """The batches since it began or was loaded."""
    finished: bool = True
    running: bool = False
    work_before: int | None = None
    """The loop's work when this pass was last iterated; None if it has not been."""
    loaded: dict[str, Any] | None = None
    """The state that it goes on from."""


class PreparedLoader:
    """Each iteration is an epoch. Attributes such as `dataset` are those of the user's loader."""

    def __init__(
        self, loader: Any, open_stream: Callable[[], Stream], strategy: Strategy, consumer: Consumer, moves: bool
    ) -> None:
        self._loader, self._open_stream, self._strategy, self._consumer = loader, open_stream, strategy, consumer
        self.device = strategy.root_device if moves else None
        self._pass = _Pass(open_stream())
        self._has_trained = False
        self._break_ends_epoch = False
        """Whether the loop has left an epoch early and begun another, as one with a limit on its batches does."""

    @property
    def epoch(self) -> int:
        """The epoch that is under way, or else the next one, from 0."""
        return self._pass.epoch + self._is_over

    @property
    def _is_over(self) -> bool:
        return self._pass.finished or (self._break_ends_epoch and self._was_left and not self._was_peeked_at)

    @property
    def _was_left(self) -> bool:
        current = self._pass
        return current.work_before is not None and not current.running and not current.finished

    @property
    def _was_peeked_at(self) -> bool:
        """A look at one batch that trained nothing, such as `next(iter(loader))`, uses up no epoch."""
        return self._was_left and self._pass.given == 1 and self._pass.work_before == self._consumer.work

    @property
    def batch_idx(self) -> int:
        """The place in its epoch of the batch that was given last. Unlike `enumerate`, it outlives a resume."""
        return self._pass.batches - 1

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)

    def __len__(self) -> int:
        stream = self._pass.stream
        if stream.source.dealt and not self._pass.running:  # The dataset may have grown since the last epoch.
            stream.measure()
        if (count := stream.num_batches) == math.inf:
            raise TypeError(f"This {type(self._loader).__name__} has no length.")
        return int(count)

    def __iter__(self) -> Iterator[Any]:
        current, strategy, consumer = self._begin(), self._strategy, self._consumer
        work_before, updates_before, padded = consumer.work, consumer.updates, False
        # From the first round in which a rank may lack a batch: how often this rank had waited by then.
        uneven_since = None if current.stream.source.dealt else consumer.waits
        # Only training needs a batch on every rank. In an evaluation, a padding batch would be counted twice.
        may_train = torch.is_grad_enabled() and (self._has_trained or consumer.is_training())
        current.running, current.work_before = True, work_before
        try:
            with closing(current.stream.batches(current.position, current.batches)) as rounds:
                for index, deal in enumerate(rounds):
                    current.position += deal.span
                    current.batches += 1
                    current.given += 1
                    if deal.span < current.stream.lanes:
                        uneven_since = consumer.waits
                    trains = consumer.work > work_before if index else may_train
                    if deal.present or trains or strategy.sharded:
                        self._pass, padded = current, padded or not deal.present
                        consumer.take_batch(current, weight_of(deal))
                        yield deal.batch if self.device is None else strategy.batch_to_device(deal.batch)
            current.finished = True
        finally:
            current.running, trained = False, consumer.work > work_before
            self._has_trained |= trained
            consumer.drop_batch(current, current.finished)
            # After a `break` too, since other ranks may be waiting. Of zipped loaders, only the first to end waits.
            is_owed = uneven_since is not None and (current.finished or uneven_since == consumer.waits)
            if is_owed and not trained and not sys.is_finalizing():
                consumer.waits += 1
                strategy.wait_for_other_ranks()
                self._warn_if_padded(padded)
        if trained:
            consumer.end_epoch()
            # An evaluation may need gradients, as an adversarial attack does.
            if uneven_since is not None and consumer.updates == updates_before and not consumer.is_training():
                self._warn_if_padded(padded)

    def _warn_if_padded(self, padded: bool) -> None:
        if self._strategy.communicator.any("the end of an evaluation", padded):
            warn(
                "A rank without a batch ran a padding batch, so sums of your own count those samples twice. Leave a "
                "batch out where `engine.is_padding_batch` is true."
            )

    def _begin(self) -> _Pass:
        if (was_peeked_at := self._was_peeked_at) and self._pass.loaded:
            self._load(self._pass.loaded)
        last = self._pass
        if last.loaded and last.work_before is None:
            return last
        self._break_ends_epoch |= self._was_left and not was_peeked_at
        # An iteration that is still running keeps its stream, as when a loop evaluates on its own training data.
        stream = self._open_stream() if last.running else last.stream
        self._pass = _Pass(stream, last.epoch + (not was_peeked_at), finished=False)
        stream.begin(self._pass.epoch)
        stream.measure()
        return self._pass

    def state_dict(self) -> dict[str, Any]:
        """This rank's place."""
        current = self._pass
        return {
            "epoch": current.epoch,
            "position": None if self._is_over else current.position,
            "break_ends_epoch": self._break_ends_epoch,
            "replicas": self._strategy.communicator.topology.replicas,
            "stream": current.stream.state_dict() if current.epoch >= 0 else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """All ranks call this together. The next iteration goes on after the batch that had been given last."""
        self._load(state)
        if self._pass.loaded:
            notice(f"The loader goes on in epoch {self._pass.epoch}, after {self._pass.batches} batches.")

    def _load(self, state: dict[str, Any]) -> None:
        goes_on, self._break_ends_epoch = state["position"] is not None, state["break_ends_epoch"]
        stream = self._open_stream() if self._pass.running else self._pass.stream
        self._pass = current = _Pass(stream, state["epoch"], finished=not goes_on, loaded=state if goes_on else None)
        if state["stream"] is not None:
            saved = copy.deepcopy(state["stream"])
            current.position = stream.load_state_dict(saved, current.epoch, state["position"], state["replicas"])
            current.batches = math.ceil(current.position / stream.lanes)
