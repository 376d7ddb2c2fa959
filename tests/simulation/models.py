"""Small models over one input shape, and a plain PyTorch loop, to run on the CPU and on a simulated device."""

import torch
from torch import nn


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn, self.head = kind(8, 4, bidirectional=True, batch_first=True), nn.Linear(8, 4)

    def forward(self, x):
        packed = nn.utils.rnn.pack_padded_sequence(x[:, 0], [8, 5, 5, 2], batch_first=True)
        return self.head(nn.utils.rnn.pad_packed_sequence(self.rnn(packed)[0])[0].sum(0))


def cnn():
    features = nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.SiLU(), nn.MaxPool2d(2)
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(36, 4))


def transformer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    return nn.Sequential(nn.Flatten(1, 2), layer, nn.Flatten(), nn.Linear(192, 4))


def tied():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Flatten(), nn.Linear(192, 4))
    model[2].weight = model[0].weight
    return model


MODELS = (cnn, transformer, tied, lambda: Recurrent(nn.LSTM), lambda: Recurrent(nn.GRU))


def train(build, device, optimizer=torch.optim.AdamW, autocast=None, wrap=None, data_seed=0, steps=3):
    """The weights, on the CPU, and the loss of each step, all on one batch."""
    torch.manual_seed(0)
    model = build().to(device)
    forward = wrap(model) if wrap else model
    optimizer = optimizer(model.parameters(), lr=0.003)
    scaler = torch.amp.GradScaler(device, init_scale=128, enabled=autocast == torch.float16)
    torch.manual_seed(data_seed)
    x, y, losses = torch.randn(4, 3, 8, 8).to(device), torch.arange(4).to(device), []
    for _ in range(steps):
        with torch.autocast(device, autocast or torch.bfloat16, enabled=autocast is not None):
            logits = forward(x)
            loss = nn.functional.cross_entropy(logits, y)
        assert (logits.device.type, logits.dtype) == (device, autocast or torch.float32)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.detach())
    return {name: value.cpu() for name, value in model.state_dict().items()}, torch.stack(losses).cpu()
