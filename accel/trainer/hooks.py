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
    """With False, `prepare_data` runs on rank 0 alone, as suits a disk that all nodes share."""
    allow_zero_length_dataloader_with_multiple_devices = False
    """Has no effect: a rank may always be left without batches."""
    _trainer: "Trainer | None" = None

    def prepare_data(self) -> None:
        """Download or convert data, before `setup`.

        Only each node's first rank runs it, so it must not set attributes.
        """

    def setup(self, stage: str) -> None:
        """Called on every rank at the start of a run, with `stage` one of "fit", "validate", "test" and "predict"."""

    def teardown(self, stage: str) -> None:
        """Called on every rank at the end of a run that did not fail, with the `stage` that `setup` got."""

    def train_dataloader(self) -> Any:
        """The training data: a DataLoader or any iterable of batches, or a list or dict of them, read side by side."""
        raise MisconfigurationException(f"{type(self).__name__} does not define `train_dataloader`.")

    def val_dataloader(self) -> Any:
        """The validation data: a loader, or a list or dict of them, read in turn."""
        raise MisconfigurationException(f"{type(self).__name__} does not define `val_dataloader`.")

    def test_dataloader(self) -> Any:
        """Like `val_dataloader`, for `Trainer.test`."""
        raise MisconfigurationException(f"{type(self).__name__} does not define `test_dataloader`.")

    def predict_dataloader(self) -> Any:
        """Like `val_dataloader`, for `Trainer.predict`."""
        raise MisconfigurationException(f"{type(self).__name__} does not define `predict_dataloader`.")

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Return the batch, changed as you like, before it goes to the device."""
        return batch

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """Return the batch on `device`.

        Where a DataModule and the module both override a transfer hook, the DataModule's runs.
        """
        return move_batch(batch, device)

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Return the batch, changed as you like, once it is on the device."""
        return batch

    def __getstate__(self) -> dict[str, Any]:
        # Copies and loader workers must not drag the Trainer along.
        return {**self.__dict__, "_trainer": None}


class ModuleHooks:
    """Points of a run at which a Module is called, after the callbacks."""

    def configure_model(self) -> None:
        """Build layers here that should not exist before the devices are set up.

        Called after `setup` in every run, unless the module is sharded already, and by `load_from_checkpoint`. So it
        should keep the layers that it has built before.
        """

    def on_fit_start(self) -> None:
        """Called when `fit` has placed the module and made the optimizers, before the sanity check."""

    def on_fit_end(self) -> None:
        """Called after `on_train_end` and before `teardown`. Unless it is sharded, the module is on the CPU again."""

    def on_train_start(self) -> None:
        """Called after the sanity check and before the first epoch, in a resumed run too."""

    def on_train_epoch_start(self) -> None:
        """Called before an epoch's first batch, and not again when a run resumes in mid-epoch."""

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> int | None:
        """Called before `training_step`, with the batch on the device. Return -1 to skip the rest of the epoch."""
        return None

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        """Called after each batch, and after its optimizer step if one was due.

        `outputs` is the step's result as a dict.
        """

    def on_train_epoch_end(self) -> None:
        """Called after an epoch's last batch and validation. Its metrics are in `trainer.callback_metrics` by then."""

    def on_train_end(self) -> None:
        """Called after the last epoch."""

    def on_validation_start(self) -> None:
        """Called when a validation or the sanity check begins, with the module in eval mode."""

    def on_validation_epoch_start(self) -> None:
        """Called after `on_validation_start`, once for all loaders."""

    def on_validation_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Called before `validation_step`, with the batch on the device."""

    def on_validation_batch_end(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Called after `validation_step`, with its result as `outputs`."""

    def on_validation_epoch_end(self) -> None:
        """Called after the last loader's last batch. This is the last hook of a validation that can log."""

    def on_validation_end(self) -> None:
        """Called when a validation ends, and all its metrics are in `trainer.callback_metrics`."""

    def on_test_start(self) -> None:
        """Called when the test loop begins, with the module in eval mode."""

    def on_test_epoch_start(self) -> None:
        """Called after `on_test_start`, once for all loaders."""

    def on_test_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Called before `test_step`, with the batch on the device."""

    def on_test_batch_end(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Called after `test_step`, with its result as `outputs`."""

    def on_test_epoch_end(self) -> None:
        """Called after the last loader's last batch. This is the last hook of a test that can log."""

    def on_test_end(self) -> None:
        """Called when the test loop ends, and all its metrics are in `trainer.callback_metrics`."""

    def on_predict_start(self) -> None:
        """Called when the prediction loop begins, with the module in eval mode."""

    def on_predict_epoch_start(self) -> None:
        """Called after `on_predict_start`, once for all loaders."""

    def on_predict_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Called before `predict_step`, with the batch on the device."""

    def on_predict_batch_end(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Called after `predict_step`, with its result as `outputs`."""

    def on_predict_epoch_end(self) -> None:
        """Called after the last loader's last batch."""

    def on_predict_end(self) -> None:
        """Called when the prediction loop ends."""

    def on_before_zero_grad(self, optimizer: Optimizer) -> None:
        """Called before the gradients are cleared, under automatic optimization.

        That is after the first `training_step` of each optimizer step, and before its backward pass.
        """

    def on_before_backward(self, loss: Tensor) -> None:
        """Called before each backward pass."""

    def on_after_backward(self) -> None:
        """Called after each backward pass. Under a loss scaler, the gradients are still scaled."""

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        """Called before each update, when the gradients are whole and unscaled, and before the Trainer clips them."""

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Called before a checkpoint is written. Add to the dict what else must be kept."""

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Called before a checkpoint's weights are loaded. It may change the dict."""
