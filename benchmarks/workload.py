"""The model, the batches and the module that the benchmarks share."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

BATCH_SIZE = 32
CLASSES = 10
Batch = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Workload:
    width: int
    hidden_layers: int
    steps: int
    optimizer: str = "AdamW"

    def __str__(self) -> str:
        shape = f"MLP of width {self.width}, {self.hidden_layers} hidden layer(s)"
        return f"{shape}, {self.optimizer}, {self.steps:,} steps"

    def network(self) -> nn.Module:
        torch.manual_seed(0)
        hidden = [layer for _ in range(self.hidden_layers) for layer in (nn.Linear(self.width, self.width), nn.ReLU())]
        network = nn.Sequential(*hidden, nn.Linear(self.width, CLASSES))
        vars(network)["optimizer_name"] = self.optimizer
        return network

    def batches(self, ranks: int = 1) -> list[Batch]:
        inputs = torch.randn(self.steps * ranks, BATCH_SIZE, self.width, generator=torch.Generator().manual_seed(1))
        return list(zip(inputs, inputs[..., :CLASSES].argmax(-1), strict=True))


SMALL = Workload(width=32, hidden_layers=1, steps=1200)
LARGE = Workload(width=512, hidden_layers=4, steps=100)


def optimizer_for(network: nn.Module, **options: Any) -> torch.optim.Optimizer:
    return getattr(torch.optim, getattr(network, "optimizer_name", "AdamW"))(network.parameters(), lr=1e-4, **options)


def loader_of(batches: list[Batch]) -> DataLoader:
    return DataLoader(batches, batch_size=None)  # type: ignore[arg-type]


def final_loss(network: nn.Module, batches: list[Batch]) -> float:
    """Reading it also waits for the device, so no contender's work is left out of its time."""
    device = next(network.parameters()).device
    with torch.no_grad():
        return cross_entropy(network(batches[-1][0].to(device)), batches[-1][1].to(device)).item()


def module_for(library: Any, network: nn.Module) -> Any:
    """The same module for accel and for Lightning."""

    class Classifier(library.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.network = network

        def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
            loss = cross_entropy(self.network(batch[0]), batch[1])
            self.log("loss", loss, on_epoch=True, prog_bar=True)
            return loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return optimizer_for(network)

    return Classifier()
