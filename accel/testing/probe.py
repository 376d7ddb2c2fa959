"""The small training job that the conformance checks run, and its answer from plain PyTorch on the CPU."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from accel.accelerators import Accelerator
from accel.checkpoint.weights import gathered
from accel.testing.results import require
from accel.trainer.module import Module
from accel.trainer.trainer import Trainer

EPOCHS, RANK_BATCH = 4, 4
# In units of `distance`.
ROUNDING, HALF_ROUNDING = 1e-3, 0.25
_TOKENS, _WIDTH, _SAMPLES, _BATCH = 12, 16, 48, 16
_OPTIMIZERS: dict[str, Any] = {
    "SGD": partial(torch.optim.SGD, lr=0.1, momentum=0.9),
    "AdamW": partial(torch.optim.AdamW, lr=0.02, weight_decay=0.1),
    # For 16 bits, where the usual eps turns rounding noise in a gradient into a whole step, or is zero.
    "damped AdamW": partial(torch.optim.AdamW, lr=0.02, weight_decay=0.1, eps=1e-2),
}


class Probe(Module):
    """Learns to count up by one. Its first and last layers share their weights."""

    def __init__(self, optimizer: str = "AdamW", dropout: float = 0.0) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_TOKENS, _WIDTH)
        self.body = nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.GELU(), nn.LayerNorm(_WIDTH), nn.Dropout(dropout))
        self.head = nn.Linear(_WIDTH, _TOKENS, bias=False)
        self.head.weight = self.embedding.weight
        generator = torch.Generator().manual_seed(0)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.3, generator=generator)
        self.optimizer_name = optimizer
        self.computed_in: set[tuple[str, torch.dtype]] = set()

    def training_step(self, batch: list[Tensor]) -> Tensor:
        logits = self.head(self.body(self.embedding(batch[0])))
        if not torch.compiler.is_compiling():
            self.computed_in.add((logits.device.type, logits.dtype))
        return nn.functional.cross_entropy(logits, batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return _OPTIMIZERS[self.optimizer_name](self.parameters())

    def weights(self) -> dict[str, Tensor]:
        return {name: tensor.cpu().float() for name, tensor in gathered(self.state_dict(), keep=True).items()}


def loader(batch_size: int = _BATCH) -> DataLoader:
    tokens = torch.arange(_SAMPLES) % _TOKENS
    return DataLoader(TensorDataset(tokens, (tokens + 1) % _TOKENS), batch_size=batch_size)


def trainer(accelerator: Accelerator, **arguments: Any) -> Trainer:
    """A Trainer that writes no file."""
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return Trainer(accelerator=accelerator, **{"devices": 1, "max_epochs": EPOCHS, **quiet, **arguments})


def trained_weights(accelerator: Accelerator, strategy: str, devices: int) -> dict[str, Tensor]:
    model = Probe()
    trainer(accelerator, devices=devices, strategy=strategy).fit(model, loader(RANK_BATCH))
    return model.weights()


@cache
def plain_weights(optimizer_name: str = "AdamW", batch_size: int = _BATCH) -> dict[str, Tensor]:
    model = Probe(optimizer_name)
    optimizer = model.configure_optimizers()
    for _ in range(EPOCHS):
        for batch in loader(batch_size):
            optimizer.zero_grad()
            model.training_step(batch).backward()
            optimizer.step()
    return model.weights()


def distance(weights: dict[str, Tensor], expected: dict[str, Tensor]) -> float:
    """How far `weights` are from `expected`, as a share of how far training moved those. Not training gives 1."""
    actual, target, start = (
        torch.cat([state[name].flatten() for name in expected]) for state in (weights, expected, Probe().weights())
    )
    return float((actual - target).norm() / (target - start).norm())


def require_near(weights: dict[str, Tensor], expected: dict[str, Tensor], limit: float, source: str) -> float:
    found = distance(weights, expected)
    require(found <= limit, f"the weights differ by {found:.2g} (limit {limit:g}) from {source}")
    return found
