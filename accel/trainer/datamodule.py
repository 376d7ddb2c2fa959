"""The DataModule: a dataset's preparation and loaders in one class."""

import inspect
import os
from collections.abc import Mapping
from functools import partial
from typing import IO, TYPE_CHECKING, Any, TypeVar

from torch.utils.data import DataLoader, IterableDataset

from accel.checkpoint.hyperparameters import HyperparametersMixin
from accel.checkpoint.loading import in_either_order, load_datamodule
from accel.errors import missing_attribute
from accel.trainer.hooks import DataHooks

if TYPE_CHECKING:
    from accel.trainer.trainer import Trainer

D = TypeVar("D", bound="DataModule")


class DataModule(DataHooks, HyperparametersMixin):
    """A dataset's preparation and loaders in one class.

    Define `train_dataloader`, `val_dataloader`, `test_dataloader` or `predict_dataloader`.

    Attributes:
        CHECKPOINT_HYPER_PARAMS_KEY: The key of `hparams` in a checkpoint. A subclass may choose another.
        CHECKPOINT_HYPER_PARAMS_NAME: Likewise, for the name of the argument that held them.
        CHECKPOINT_HYPER_PARAMS_TYPE: Lightning's key for their type, which accel neither writes nor reads.
    """

    CHECKPOINT_HYPER_PARAMS_KEY = "datamodule_hyper_parameters"
    CHECKPOINT_HYPER_PARAMS_NAME = "datamodule_hparams_name"
    CHECKPOINT_HYPER_PARAMS_TYPE = "datamodule_hparams_type"

    def __init__(self) -> None:
        super().__init__()

    @property
    def trainer(self) -> "Trainer | None":
        """The Trainer of the latest run, or None."""
        return self._trainer

    @trainer.setter
    def trainer(self, trainer: "Trainer | None") -> None:
        self._trainer = trainer

    if not TYPE_CHECKING:  # It would make every misspelt attribute look fine.
        __getattr__ = missing_attribute

    def state_dict(self) -> dict[str, Any]:
        """What to keep in each checkpoint."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes what `state_dict` gave, when a run loads a checkpoint. That is after `setup`."""

    def on_exception(self, exception: BaseException) -> None:
        """Called when an exception ends a run."""

    @classmethod
    def from_datasets(
        cls: type[D],
        train_dataset: Any = None,
        val_dataset: Any = None,
        test_dataset: Any = None,
        predict_dataset: Any = None,
        batch_size: int = 1,
        num_workers: int = 0,
        **datamodule_kwargs: Any,
    ) -> D:
        """A DataModule over datasets, or lists or dicts of them.

        Args:
            train_dataset: The training data. It is shuffled, unless it is an `IterableDataset`.
            val_dataset: The validation data.
            test_dataset: The test data.
            predict_dataset: The data to predict on.
            batch_size: For each DataLoader, and for a constructor that takes it.
            num_workers: Likewise.
            **datamodule_kwargs: For the constructor.
        """
        parameters = inspect.signature(cls).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        options = {"batch_size": batch_size, "num_workers": num_workers}
        datamodule = cls(
            **{name: options[name] for name in options if takes_any or name in parameters}, **datamodule_kwargs
        )
        splits = {"train": train_dataset, "val": val_dataset, "test": test_dataset, "predict": predict_dataset}
        for split, datasets in splits.items():
            if datasets is not None:
                build = partial(_loaders, datasets, split == "train", **options)
                setattr(datamodule, f"{split}_dataloader", build)
        return datamodule

    @classmethod
    @in_either_order(1, "map_location", "hparams_file", "weights_only")
    def load_from_checkpoint(
        cls: type[D],
        checkpoint_path: str | os.PathLike[str] | IO[bytes],
        weights_only: bool | None = None,
        *,
        hparams_file: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> D:
        """Build the DataModule from its saved hyperparameters, with `kwargs` in their place, and restore its state.

        `weights_only` and `hparams_file` are as in `Module.load_from_checkpoint`.
        """
        return load_datamodule(cls, checkpoint_path, weights_only, hparams_file, kwargs)


def _loaders(datasets: Any, shuffle: bool, **options: Any) -> Any:
    if isinstance(datasets, Mapping):
        return {name: _loaders(dataset, shuffle, **options) for name, dataset in datasets.items()}
    if isinstance(datasets, (list, tuple)):
        loaders = [_loaders(dataset, shuffle, **options) for dataset in datasets]
        return tuple(loaders) if isinstance(datasets, tuple) else loaders
    return DataLoader(datasets, shuffle=shuffle and not isinstance(datasets, IterableDataset), **options)


LightningDataModule = DataModule
