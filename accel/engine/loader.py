"""What `Engine.setup_dataloaders` gives: this rank's batches, on its device, from a place that can be saved."""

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

    @property
    def work(self) -> int:
        """A count that rises with each backward pass and optimizer step."""

    def is_training(self) -> bool: ...

    def take_batch(self, weight: float) -> None: ...

    def end_epoch(self) -> None: ...


@dataclass
class _Pass:
    stream: Stream
    epoch: int = -1
    position: int = 0
    batches: int = 0
    finished: bool = True
    running: bool = False


class PreparedLoader:
    """Each iteration is an epoch. Attributes such as `dataset` are those of the user's loader."""

    def __init__(
        self, loader: Any, open_stream: Callable[[], Stream], strategy: Strategy, consumer: Consumer, moves: bool
    ) -> None:
        self._loader, self._open_stream, self._strategy, self._consumer = loader, open_stream, strategy, consumer
        self.device = strategy.root_device if moves else None
        self._pass = _Pass(open_stream())
        self._goes_on = self._has_trained = False

    @property
    def epoch(self) -> int:
        """The epoch that is under way, or else the next one, from 0."""
        return self._pass.epoch + self._pass.finished

    @property
    def batch_idx(self) -> int:
        """The place in its epoch of the batch that was given last. Unlike `enumerate`, it outlives a resume."""
        return self._pass.batches - 1

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)

    def __len__(self) -> int:
        if (count := self._pass.stream.num_batches) == math.inf:
            raise TypeError(f"This {type(self._loader).__name__} has no length.")
        return int(count)

    def __iter__(self) -> Iterator[Any]:
        current, strategy, consumer = self._begin(), self._strategy, self._consumer
        work_before, padded, uneven = consumer.work, False, not current.stream.source.dealt
        # Only training needs a batch on every rank. In an evaluation, a padding batch would be counted twice.
        may_train = torch.is_grad_enabled() and (self._has_trained or consumer.is_training())
        current.running = True
        try:
            with closing(current.stream.batches(current.position, current.batches)) as rounds:
                for index, deal in enumerate(rounds):
                    current.position += deal.span
                    current.batches += 1
                    uneven |= deal.span < current.stream.lanes
                    trains = consumer.work > work_before if index else may_train
                    if deal.present or trains or strategy.sharded:
                        self._pass, padded, strategy.is_padding = current, padded or not deal.present, not deal.present
                        consumer.take_batch(weight_of(deal))
                        yield deal.batch if self.device is None else strategy.batch_to_device(deal.batch)
            current.finished = True
            consumer.take_batch(1.0)
        finally:
            current.running = strategy.is_padding = False
            trained = consumer.work > work_before
            self._has_trained |= trained
            if uneven and not trained and not sys.is_finalizing():  # Also after a `break`, since others may be waiting.
                strategy.wait_for_other_ranks()
        if trained:
            consumer.end_epoch()
        elif strategy.communicator.any("the end of an evaluation", padded):
            warn(
                "A rank without a batch ran a padding batch, so sums of your own count those samples twice. Leave a "
                "batch out where `engine.is_padding_batch` is true. Without FSDP, `model.eval()` first will do."
            )

    def _begin(self) -> _Pass:
        goes_on, self._goes_on = self._goes_on, False
        if not goes_on:
            # An iteration that is still running keeps its stream, as when a loop evaluates on its own training data.
            stream = self._open_stream() if self._pass.running else self._pass.stream
            self._pass = _Pass(stream, self._pass.epoch + 1, finished=False)
            stream.begin(self._pass.epoch)
            stream.measure()
        return self._pass

    def state_dict(self) -> dict[str, Any]:
        """This rank's place."""
        current = self._pass
        place = {"epoch": current.epoch, "position": None if current.finished else current.position}
        replicas = self._strategy.communicator.topology.replicas
        return {**place, "replicas": replicas, "stream": current.stream.state_dict() if current.epoch >= 0 else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """All ranks call this together. The next iteration goes on after the batch that had been given last."""
        self._goes_on = state["position"] is not None
        stream = self._open_stream() if self._pass.running else self._pass.stream
        self._pass = current = _Pass(stream, state["epoch"], finished=not self._goes_on)
        if state["stream"] is not None:
            current.position = stream.load_state_dict(
                state["stream"], current.epoch, state["position"], state["replicas"]
            )
            current.batches = math.ceil(current.position / stream.lanes)
        if self._goes_on:
            notice(f"The loader goes on in epoch {current.epoch}, after {current.batches} batches.")
