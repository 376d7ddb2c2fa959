"""The hooks that a callback can override."""

from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from accel.errors import missing_attribute

if TYPE_CHECKING:
    from accel.trainer.module import Module
    from accel.trainer.trainer import Trainer


class Callback:
    """Code that runs at fixed points of a run, on every rank.

    A hook runs before the module's hook of the same name. The exceptions are `on_load_checkpoint`, an `EarlyStopping`
    at an epoch's end, and a `Checkpoint`. During a run, `self.log` and `self.log_dict` are the module's.
    """

    if not TYPE_CHECKING:  # It would make every misspelt attribute look fine.
        __getattr__ = missing_attribute

    @property
    def state_key(self) -> str:
        """The name of this callback's state in a checkpoint. Two callbacks with state need different ones."""
        return type(self).__qualname__

    def _generate_state_key(self, **settings: Any) -> str:
        return f"{type(self).__qualname__}{settings!r}"

    def state_dict(self) -> dict[str, Any]:
        """What to keep in each checkpoint."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes what `state_dict` gave, when a run loads a checkpoint."""

    def setup(self, trainer: "Trainer", pl_module: "Module", stage: str) -> None:
        """Called at the start of a run, with `stage` one of "fit", "validate", "test" and "predict"."""

    def teardown(self, trainer: "Trainer", pl_module: "Module", stage: str) -> None:
        """Called at the end of a run that did not fail."""

    def on_fit_start(self, trainer: "Trainer", pl_module: "Module") -> None:
        """Called when `fit` has placed the module and made the optimizers."""

    def on_fit_end(self, trainer: "Trainer", pl_module: "Module") -> None:
        """Called after `on_train_end`. Unless it is sharded, the module is on the CPU again."""

    def on_sanity_check_start(self, trainer: "Trainer", pl_module: "Module") -> None:
        """Called before the sanity check, which calls the validation hooks too. A resumed run has none."""

    def on_sanity_check_end(self, trainer: "Trainer", pl_module: "Module") -> None:
        """Called after the sanity check."""

    def on_train_start(self, trainer: "Trainer", pl_module: "Module") -> None:
        """Called before the first epoch, in a resumed run too."""

    def on_train_epoch_start(self, trainer: "Trainer", pl_module: "Module") -> None:
        """Called before an epoch's first batch, and not again when a run resumes in mid-epoch."""

    def on_train_batch_start(self, trainer: "Trainer", pl_module: "Module", batch: Any, batch_idx: int) -> None:
        """Called before `training_step`, with the batch on the device."""

    def on_train_batch_end(
        self, trainer: "Trainer", pl_module: "Module", outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Called after each batch, and after its optimizer step if one was due.

        `outputs` is the step's result as a dict.
        """

    def on_train_epoch_end(self, trainer: "Trainer", pl_module: "Module") -> None:
        """Called after an epoch's last batch and validation."""

    def on_train_end(self, trainer: "Trainer", pl_module: "Module") -> None:
        """Called after the last epoch."""

    def on_validation_start(self, trainer: "Trainer", pl_module: "Module") -> None:
        """Called when a validation or the sanity check begins, with the module in eval mode."""

    def on_validation_epoch_start(self, trainer: "Trainer", pl_module: "Module") -> None:
        """Called after `on_validation_start`, once for all loaders."""

    def on_validation_batch_start(
        self, trainer: "Trainer", pl_module: "Module", batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """Called before `validation_step`, with the batch on the device."""

    def on_validation_batch_end(
        self, trainer: "Trainer", pl_module: "Module", outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """Called after `validation_step`, with its result as `outputs`."""

    def on_validation_epoch_end(self, trainer: "Trainer", pl_module: "Module") -> None:
        """Called after the last loader's last batch. This is the last hook of a validation that can log."""

    def on_validation_end(self, trainer: "Trainer", pl_module: "Module") -> None:
        """Called when a validation ends, and all its metrics are in `trainer.callback_metrics`."""

    def on_test_start(self, trainer: "Trainer", pl_module: "Module") -> None:
        """Called when the test loop begins, with the module in eval mode."""

    def on_test_epoch_start(self, trainer: "Trainer", pl_module: "Module") -> None:
        """Called after `on_test_start`, once for all loaders."""

    def on_test_batch_start(
        self, trainer: "Trainer", pl_module: "Module", batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """Called before `test_step`, with the batch on the device."""

    def on_test_batch_end(
        self, trainer: "Trainer", pl_module: "Module", outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """Called after `test_step`, with its result as `outputs`."""

    def on_test_epoch_end(self, trainer: "Trainer", pl_module: "Module") -> None:
        """Called after the last loader's last batch. This is the last hook of a test that can log."""

    def on_test_end(self, trainer: "Trainer", pl_module: "Module") -> None:
        """Called when the test loop ends, and all its metrics are in `trainer.callback_metrics`."""

    def on_predict_start(self, trainer: "Trainer", pl_module: "Module") -> None:
        """Called when the prediction loop begins, with the module in eval mode."""

    def on_predict_epoch_start(self, trainer: "Trainer", pl_module: "Module") -> None:
        """Called after `on_predict_start`, once for all loaders."""

    def on_predict_batch_start(
        self, trainer: "Trainer", pl_module: "Module", batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """Called before `predict_step`, with the batch on the device."""

    def on_predict_batch_end(
        self, trainer: "Trainer", pl_module: "Module", outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """Called after `predict_step`, with its result as `outputs`."""

    def on_predict_epoch_end(self, trainer: "Trainer", pl_module: "Module") -> None:
        """Called after the last loader's last batch."""

    def on_predict_end(self, trainer: "Trainer", pl_module: "Module") -> None:
        """Called when the prediction loop ends."""

    def on_before_zero_grad(self, trainer: "Trainer", pl_module: "Module", optimizer: Optimizer) -> None:
        """Called under automatic optimization, before the gradients are cleared."""

    def on_before_backward(self, trainer: "Trainer", pl_module: "Module", loss: Tensor) -> None:
        """Called before each backward pass."""

    def on_after_backward(self, trainer: "Trainer", pl_module: "Module") -> None:
        """Called after each backward pass. Under a loss scaler, the gradients are still scaled."""

    def on_before_optimizer_step(self, trainer: "Trainer", pl_module: "Module", optimizer: Optimizer) -> None:
        """Called before each update, when the gradients are whole and unscaled, and before the Trainer clips them."""

    def on_exception(self, trainer: "Trainer", pl_module: "Module", exception: BaseException) -> None:
        """Called when an exception ends a run, which a signal's `SystemExit` does too."""

    def on_save_checkpoint(self, trainer: "Trainer", pl_module: "Module", checkpoint: dict[str, Any]) -> None:
        """Called before a checkpoint is written, unless it holds only weights. It may add to the dict."""

    def on_load_checkpoint(self, trainer: "Trainer", pl_module: "Module", checkpoint: dict[str, Any]) -> None:
        """Called after a checkpoint's weights are loaded, and before `load_state_dict`."""


class Checkpoint(Callback):
    """A callback that saves. At the end of a batch, validation or epoch it runs last, so that nothing is half done."""
