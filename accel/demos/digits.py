"""A CNN on scikit-learn's 8x8 handwritten digits: `accel fit digits`."""

import torch
import torch.nn.functional as F
from lightning_utilities.core.imports import package_available
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from accel.errors import MisconfigurationException
from accel.trainer.datamodule import DataModule
from accel.trainer.module import Module

__all__ = ["DigitsCNN", "DigitsData"]


class DigitsCNN(Module):
    def __init__(self, channels: int = 32, lr: float = 3e-3) -> None:
        super().__init__()
        if channels < 1 or not lr >= 0:
            raise MisconfigurationException("channels must be at least 1, and lr not negative.")
        self.save_hyperparameters()
        self.lr = lr
        self.example_input_array = torch.zeros(1, 1, 8, 8)
        self.layers = nn.Sequential(
            nn.Conv2d(1, channels, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(channels, 2 * channels, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(2 * channels * 4 * 4, 10),
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        images, labels = batch
        loss = F.cross_entropy(self(images), labels, label_smoothing=0.1)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        self._evaluate(batch, "val")

    def test_step(self, batch: tuple[Tensor, Tensor]) -> None:
        self._evaluate(batch, "test")

    def predict_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return self(batch[0]).argmax(-1)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.lr)

    def _evaluate(self, batch: tuple[Tensor, Tensor], split: str) -> None:
        images, labels = batch
        logits = self(images)
        self.log(f"{split}_loss", F.cross_entropy(logits, labels))
        self.log(f"{split}_accuracy", (logits.argmax(-1) == labels).float().mean(), prog_bar=True)


class DigitsData(DataModule):
    """1,797 images in one fixed random split: 1,157 train, 320 validate and 320 test."""

    def __init__(self, batch_size: int = 32) -> None:
        super().__init__()
        if batch_size < 1:
            raise MisconfigurationException("batch_size must be at least 1.")
        if not package_available("sklearn"):
            raise MisconfigurationException("The digits come with scikit-learn: pip install scikit-learn")
        from sklearn.datasets import load_digits

        self.batch_size = batch_size
        digits = load_digits()
        images = torch.from_numpy(digits.images).float().unsqueeze(1) / 16
        labels = torch.from_numpy(digits.target).long()
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
        self.val_set, self.test_set, self.train_set = (
            TensorDataset(images[part], labels[part]) for part in order.tensor_split([320, 640])
        )

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.train_set, self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.val_set, self.batch_size)

    def test_dataloader(self) -> DataLoader:
        return DataLoader(self.test_set, self.batch_size)

    def predict_dataloader(self) -> DataLoader:
        return self.test_dataloader()
