"""The model and data that the CUDA programs and their hand-ported twins share."""

import torch
from torch import nn
from torch.utils.data import TensorDataset


def dataset():
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(128, 8, generator=generator)
    return TensorDataset(inputs, (inputs @ torch.randn(8, 3, generator=generator)).argmax(1))


class Classifier(nn.Sequential):
    def __init__(self, norm=nn.LayerNorm):
        super().__init__(nn.Linear(8, 16), norm(16), nn.ReLU(), nn.Linear(16, 3))
