"""Text as windows of character codes, and the bigram baseline that a model has to beat."""

import re
import unicodedata
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, RandomSampler

from accel.checkpoint.atomic import local_path
from accel.config.textfiles import read_text
from accel.errors import MisconfigurationException
from accel.notices import notice
from accel.trainer.datamodule import DataModule

UNKNOWN = "\ufffd"
"""The first character of every vocabulary. It stands for all the characters that have no place of their own."""
_HELD_OUT_PARTS = 20


class TextData(DataModule):
    """The first 90% of a text trains, the next 5% validate and the last 5% test.

    An epoch is `windows_per_epoch` windows from random places, so a run takes the same time on any text.

    The vocabulary is the commonest characters, up to `vocab_size`. A file needs 20 * (`context` + 1) characters and may
    have 100 MB. Control codes and spaces at the ends of lines are dropped.
    """

    def __init__(
        self,
        path: str | Path | None = None,
        context: int = 64,
        batch_size: int = 16,
        windows_per_epoch: int = 4096,
        vocab_size: int = 128,
    ) -> None:
        super().__init__()
        if min(context, batch_size) < 1 or vocab_size < 2 or windows_per_epoch < batch_size:
            raise MisconfigurationException(
                "context and batch_size must be at least 1, vocab_size at least 2, "
                "and windows_per_epoch at least batch_size."
            )
        self.context = context
        self.batch_size = batch_size
        self.windows_per_epoch = windows_per_epoch

        text = language_reference() if path is None else _read(local_path(path))
        held_out = len(text) // _HELD_OUT_PARTS
        if held_out <= context:
            raise MisconfigurationException(
                f"{path or 'The text'} has {len(text):,} characters, and a context of {context} needs "
                f"{(context + 1) * _HELD_OUT_PARTS:,}. Give a longer text or a smaller data.context."
            )
        self.texts = {"train": text[: -2 * held_out], "val": text[-2 * held_out : -held_out], "test": text[-held_out:]}
        self.vocabulary = _commonest_characters(self.texts["train"], vocab_size)

    def train_dataloader(self) -> DataLoader:
        windows = self._windows("train", stride=1)
        sampler = RandomSampler(range(len(windows)), replacement=True, num_samples=self.windows_per_epoch)
        return DataLoader(windows, self.batch_size, sampler=sampler, drop_last=True)

    def val_dataloader(self) -> DataLoader:
        return self._held_out("val")

    def test_dataloader(self) -> DataLoader:
        return self._held_out("test")

    def predict_dataloader(self) -> DataLoader:
        return self._held_out("test")

    def bigram_loss(self, split: str) -> float:
        """The loss, on the batches of "val" or "test", of predicting each character from the one before it alone."""
        size = len(self.vocabulary)
        train = encode(self.texts["train"], self.vocabulary).long()
        pairs = torch.bincount(train[:-1] * size + train[1:], minlength=size * size).view(size, size).double()
        singles = pairs.sum(0) + 1
        smoothed = pairs + singles / singles.sum()
        log_probabilities = (smoothed / smoothed.sum(1, keepdim=True)).log()
        scored = self._windows(split, self.context).codes[: self._held_out_windows(split) * self.context + 1].long()
        return -log_probabilities[scored[:-1], scored[1:]].mean().item()

    def _held_out(self, split: str) -> DataLoader:
        windows = self._windows(split, self.context)
        return DataLoader(windows, self.batch_size, sampler=range(self._held_out_windows(split)))

    def _held_out_windows(self, split: str) -> int:
        """Whole batches only, because a second shape would make compilers start again."""
        count = (len(self.texts[split]) - 1) // self.context
        return count - count % self.batch_size or count

    def _windows(self, split: str, stride: int) -> "_Windows":
        return _Windows(encode(self.texts[split], self.vocabulary), self.context, stride)


class _Windows(Dataset):
    def __init__(self, codes: Tensor, length: int, stride: int) -> None:
        self.codes = codes
        self.length = length
        self.stride = stride

    def __len__(self) -> int:
        return (len(self.codes) - self.length - 1) // self.stride + 1

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        start = index * self.stride
        window = self.codes[start : start + self.length + 1].long()
        return window[:-1], window[1:]


def encode(text: str, vocabulary: str) -> Tensor:
    codes = np.zeros(0x110000, np.int32)
    codes[[ord(character) for character in vocabulary]] = np.arange(len(vocabulary))
    return torch.from_numpy(codes[np.frombuffer(text.encode("utf-32-le"), "<u4")])


def language_reference() -> str:
    """Python's own reference. Its topics overlap, and a repeated paragraph would leak into the held-out text."""
    from pydoc_data.topics import topics

    paragraphs: dict[str, str] = {}
    for name in sorted(topics):
        for paragraph in re.split(r"\n\s*\n", topics[name]):
            paragraphs.setdefault(" ".join(paragraph.split()), paragraph.rstrip())
    return "\n\n".join(paragraphs.values())


def _read(path: Path) -> str:
    text = unicodedata.normalize("NFC", read_text(path, max_megabytes=100)).replace("\N{NO-BREAK SPACE}", " ")
    # A model that had learnt terminal codes would print them in its samples.
    text = re.sub(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)
    text = "\n".join(line.rstrip() for line in text.split("\n")).strip()
    if not text:
        raise MisconfigurationException(f"{path} is empty. Give a file with some text in it.")
    return text


def _commonest_characters(text: str, size: int) -> str:
    counts = Counter(text.replace(UNKNOWN, "")).most_common()
    left_out = sum(count for _, count in counts[size - 1 :]) / len(text)
    if left_out > 0.001:
        notice(
            f"{left_out:.1%} of the text is in characters that a vocabulary of {size} has no room for. "
            f"data.vocab_size={len(counts) + 1} keeps them all."
        )
    return UNKNOWN + "".join(sorted(character for character, _ in counts[: size - 1]))
