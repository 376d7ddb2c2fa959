"""The hooks that a Module or DataModule can override, with their defaults."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from accel.data.batches import move_batch
from accel.errors import MisconfigurationException

if TYPE_CHECKING:
    from accel.trainer.trainer import Trainer


class DataHooks:
    """Where data comes from and how it reaches the device."""

    prepare_data_per_node = True
    allow_zero_length_dataloader_with_multiple_devices = False
    _trainer: "Trainer | None" = None

    def prepare_data(self) -> None:
        """Download or convert data. Runs once per node, so it must not set attributes."""

    def setup(self, stage: str) -> None:
        """Runs on every rank, with `stage` one of "fit", "validate", "test" and "predict"."""

    def teardown(self, stage: str) -> None: ...

    def train_dataloader(self) -> Any:
        raise MisconfigurationException(f"{type(self).__name__} does not define `train_dataloader`.")

    def val_dataloader(self) -> Any:
        raise MisconfigurationException(f"{type(self).__name__} does not define `val_dataloader`.")

    def test_dataloader(self) -> Any:
        raise MisconfigurationException(f"{type(self).__name__} does not define `test_dataloader`.")

    def predict_dataloader(self) -> Any:
        raise MisconfigurationException(f"{type(self).__name__} does not define `predict_dataloader`.")

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        return batch

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return move_batch(batch, device)

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        return batch

    def __getstate__(self) -> dict[str, Any]:
        # Copies and loader workers must not drag the Trainer along.
        return {**self.__dict__, "_trainer": None}


class ModuleHooks:
    """Points of a run at which a Module is called, after the callbacks."""

    def configure_model(self) -> None:
        """Build layers here that should not exist before the devices are set up. Called at the start of every run."""

    def on_fit_start(self) -> None: ...

    def on_fit_end(self) -> None: ...

    def on_train_start(self) -> None: ...

    def on_train_epoch_start(self) -> None: ...

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> int | None:
        """Return -1 to skip the rest of the epoch."""
        return None

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None: ...

    def on_train_epoch_end(self) -> None: ...

    def on_train_end(self) -> None: ...

    def on_validation_start(self) -> None: ...

    def on_validation_epoch_start(self) -> None: ...

    def on_validation_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None: ...

    def on_validation_batch_end(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None: ...

    def on_validation_epoch_end(self) -> None: ...

    def on_validation_end(self) -> None: ...

    def on_test_start(self) -> None: ...

    def on_test_epoch_start(self) -> None: ...

    def on_test_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None: ...

    def on_test_batch_end(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None: ...

    def on_test_epoch_end(self) -> None: ...

    def on_test_end(self) -> None: ...

    def on_predict_start(self) -> None: ...

    def on_predict_epoch_start(self) -> None: ...

    def on_predict_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None: ...

    def on_predict_batch_end(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None: ...

    def on_predict_epoch_end(self) -> None: ...

    def on_predict_end(self) -> None: ...

    def on_before_zero_grad(self, optimizer: Optimizer) -> None: ...

    def on_before_backward(self, loss: Tensor) -> None: ...

    def on_after_backward(self) -> None: ...

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None: ...

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None: ...

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None: ...
