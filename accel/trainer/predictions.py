"""What a running `predict` has made on this rank, and from which samples."""

from typing import Any

from accel.notices import warn


class Predictions:
    """`trainer.predict_loop`."""

    def __init__(self, loaders: int = 0, keeps: bool = False) -> None:
        self.keeps = keeps
        self.by_loader: list[list[Any]] = [[] for _ in range(loaders)]
        self._indices: list[list[list[Any]]] = [[] for _ in range(loaders)]
        self._current: list[Any] | None = []
        self._lacks_indices = False

    def begin_batch(self, loader: int, indices: Any) -> None:
        self._current = None if indices is None else indices.tolist() if hasattr(indices, "tolist") else list(indices)
        if self._current is None:
            self._lacks_indices = True
        elif self.keeps:
            self._indices[loader].append(self._current)

    @property
    def predictions(self) -> list[Any]:
        """Each batch's output; with several loaders, a list for each."""
        return self.by_loader[0] if len(self.by_loader) == 1 else self.by_loader

    @property
    def current_batch_indices(self) -> list[Any]:
        """The places of the latest batch's samples in the dataset."""
        return _unknown([]) if self._current is None else self._current

    @property
    def epoch_batch_indices(self) -> list[list[list[Any]]]:
        """The same for each loader and batch."""
        return _unknown(self._indices) if self._lacks_indices else self._indices


def _unknown(indices: list[Any]) -> list[Any]:
    warn(
        "A loader's batch indices are empty: only a DataLoader over a map-style dataset, without an `__iter__` of its "
        "own, has them. Put each sample's id in the batch."
    )
    return indices
