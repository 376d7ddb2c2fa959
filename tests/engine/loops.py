"""Loops of one's own, for any library with Fabric's methods."""

import torch
from torch import nn
from torch.nn.functional import mse_loss

import accel


def engine(**arguments):
    return accel.Engine(**{"accelerator": "cpu", **arguments})


def network(middle=nn.Identity, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), middle(), nn.Tanh(), nn.Linear(8, 2))


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.02)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def loss_of(model, batch):
    outputs = model(batch[0])
    return mse_loss(outputs, batch[1].to(outputs.dtype))


def plain(model, batches, make_optimizer=sgd, epochs=1, accumulate=1, clip=None):
    optimizer = make_optimizer(model)
    for _ in range(epochs):
        for index, batch in enumerate(batches, 1):
            loss_of(model, batch).backward()
            if index % accumulate == 0:
                if clip:
                    nn.utils.clip_grad_norm_(model.parameters(), clip)
                optimizer.step()
                optimizer.zero_grad()
    return model


def train(fabric, model, batches, make_optimizer=sgd, epochs=1, accumulate=1, clip=None):
    model, optimizer = fabric.setup(model, make_optimizer(model))
    batches = fabric.setup_dataloaders(batches)
    for _ in range(epochs):
        for index, batch in enumerate(batches, 1):
            with fabric.no_backward_sync(model, enabled=index % accumulate > 0):
                fabric.backward(loss_of(model, batch))
            if index % accumulate == 0:
                if clip:
                    fabric.clip_gradients(model, optimizer, max_norm=clip)
                optimizer.step()
                optimizer.zero_grad()
    return model


def resumable(fabric, batches, save_at=None, load=None, accumulate=1, seed=0):
    """Three epochs with dropout and a schedule. Saves `at.ckpt` after the batch numbered `save_at`, and stops."""
    model = fabric.setup(network(nn.Dropout, seed))
    optimizer = fabric.setup_optimizers(adamw(model))
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loader = fabric.setup_dataloaders(batches)
    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "loader": loader, "seen": 0}
    if load:
        assert fabric.load(load, state) == {}
    while loader.epoch < 3:
        for batch in loader:
            state["seen"] += 1
            steps = state["seen"] % accumulate == 0
            with fabric.no_backward_sync(model, enabled=not steps):
                fabric.backward(loss_of(model, batch))
            if steps:
                optimizer.step()
                optimizer.zero_grad()
            if state["seen"] == save_at:
                return fabric.save("at.ckpt", state)
        schedule.step()
    return model.state_dict()
