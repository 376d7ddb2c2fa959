"""A small character-level transformer: `accel fit text`."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel.demos.text_data import TextData, encode
from accel.errors import MisconfigurationException
from accel.trainer.module import Module

__all__ = ["Block", "CharTransformer", "TextData"]


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width, bias=False)
        self.attention_output = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        batch, length, width = x.shape
        projected = self.query_key_value(self.attention_norm(x)).reshape(batch, length, 3 * self.heads, -1)
        query, key, value = projected.transpose(1, 2).chunk(3, dim=1)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_output(attended.transpose(1, 2).reshape(batch, length, width))
        return x + self.mlp(self.mlp_norm(x))


class CharTransformer(Module):
    """Predicts each next character. It takes its vocabulary from the first `TextData` it meets, and keeps it."""

    def __init__(
        self,
        vocab_size: int = 128,
        context: int = 64,
        width: int = 96,
        layers: int = 2,
        heads: int = 4,
        lr: float = 5e-3,
    ) -> None:
        super().__init__()
        if min(vocab_size, context, width, layers, heads) < 1 or width % heads or not lr >= 0:
            raise MisconfigurationException("Sizes must be at least 1, width a multiple of heads, and lr not negative.")
        self.save_hyperparameters()
        self.context = context
        self.lr = lr
        self.vocabulary = ""
        self._data: TextData | None = None

        self.characters = nn.Embedding(vocab_size, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocab_size)
        for embedding in (self.characters, self.positions):
            nn.init.normal_(embedding.weight, std=0.1)

    def forward(self, codes: Tensor) -> Tensor:
        x = self.characters(codes) + self.positions(torch.arange(codes.shape[1], device=codes.device))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        loss = self._loss(batch)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        self.log("val_loss", self._loss(batch), prog_bar=True)

    def test_step(self, batch: tuple[Tensor, Tensor]) -> None:
        self.log("test_loss", self._loss(batch))

    def predict_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        """The likeliest next character at each place, as an index into `vocabulary`."""
        return self(batch[0])[..., : len(self.vocabulary) or None].argmax(-1)

    def on_validation_epoch_end(self) -> None:
        if self._data:
            self.log("val_bigram_loss", self._data.bigram_loss("val"))

    def on_test_epoch_end(self) -> None:
        if self._data:
            self.log("test_bigram_loss", self._data.bigram_loss("test"))

    def configure_optimizers(self) -> Any:
        steps = self.trainer.estimated_stepping_batches
        steps = steps if 0 < steps < math.inf else math.inf
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.lr, betas=(0.9, 0.99))
        # Rise for 30 steps, hold, and fall over the last third.
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: max(0.0, min((step + 1) / 30, 1.0, 3 * (1 - step / steps)))
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def setup(self, stage: str) -> None:
        data = self.trainer.datamodule
        self._data = data if isinstance(data, TextData) else None
        self._share_vocabulary()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["vocabulary"] = self.vocabulary

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.vocabulary = checkpoint.get("vocabulary", "")  # Another model's weights are refused right after this.
        self._share_vocabulary()

    @torch.no_grad()
    def generate(self, prompt: str = "", length: int = 200, temperature: float = 0.7, seed: int = 0) -> str:
        """`prompt` and `length` more characters."""
        if not self.vocabulary:
            raise MisconfigurationException(
                "The model has no vocabulary yet. Fit it on a TextData or load a checkpoint."
            )
        generator = torch.Generator().manual_seed(seed)
        codes = encode(prompt or "\n", self.vocabulary).tolist()
        for _ in range(length):
            recent = codes[-self.context :]
            # Always a whole window, so that a device that compiles sees one shape.
            window = torch.tensor([recent + [0] * (self.context - len(recent))]).to(self.device)
            logits = self(window).cpu()[0, len(recent) - 1, 1 : len(self.vocabulary)].float().nan_to_num(0, 0, 0)
            codes.append(1 + int(torch.multinomial((logits / temperature).softmax(-1), 1, generator=generator)))
        return prompt + "".join(self.vocabulary[code] for code in codes[len(codes) - length :])

    def fit_report(self) -> dict[str, str]:
        """What `accel fit` prints after the metrics."""
        return {"sample": self.generate().strip()} if self.vocabulary else {}

    def _loss(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        inputs, targets = batch
        return F.cross_entropy(self(inputs).flatten(0, 1), targets.flatten())

    def _share_vocabulary(self) -> None:
        if self._data is None:
            return
        vocabulary = self.vocabulary or self._data.vocabulary
        if len(vocabulary) > self.head.out_features or self._data.context > self.context:
            raise MisconfigurationException(
                f"The model needs a vocab_size of at least {len(vocabulary)} and a context of at least "
                f"{self._data.context} for this data, and has {self.head.out_features} and {self.context}."
            )
        self.vocabulary = self._data.vocabulary = vocabulary
