"""Rank 0 of many, on torch's fake process group: `python -m tests.strategies.many_ranks`.

Writes traffic.json: for each number of ranks and each case, what happened in each step.
"""

import json
import pickle
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

from accel.strategies import DDPStrategy, FSDPStrategy
from tests import toys
from tests.strategies.traffic import Traffic

WIDTH, STEPS = 16, 7


class Deep(toys.Regression):
    """From its fourth step on, it leaves out a layer, has weight zero, and returns None."""

    def __init__(self, events, extras):
        super().__init__()
        self.events, self.starts = events, []
        self.net = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4)))
        self.last = nn.Linear(WIDTH, WIDTH)
        self.norm = nn.BatchNorm1d(WIDTH) if extras else nn.Identity()
        self.table = nn.Embedding(9, WIDTH, sparse=True) if extras else None

    def training_step(self, batch, batch_idx):
        hidden = self.norm(batch if self.table is None else batch + self.table(torch.arange(2)))
        hidden.requires_grad_().register_hook(lambda _: self.events.append(["first layer done"]))
        hidden = self.net(hidden)
        loss = (hidden if batch_idx == 3 else self.last(hidden)).square().mean()
        if batch_idx == 5 and not self.trainer.strategy.communicates_in_backward:
            return None
        return {"loss": loss, "weight": float(batch_idx != 4)}

    def on_train_batch_start(self, batch, batch_idx):
        self.starts.append(len(self.events))

    def configure_optimizers(self):
        decayed, others = ([each for each in self.parameters() if each.dim() == rank] for rank in (2, 1))
        return torch.optim.SGD([{"params": decayed}, {"params": others}], lr=0.01)


def steps(ranks, strategy, extras=False):
    traffic = Traffic()
    model = Deep(traffic.events, extras)
    trainer = toys.trainer(
        strategy=strategy,
        devices=8,
        num_nodes=ranks // 8,
        sync_batchnorm=extras,
        max_steps=STEPS,
        log_every_n_steps=100,
    )

    def noting(function, *args, **kwargs):
        traffic.events.append(["pickle"])
        return function(*args, **kwargs)

    with traffic, mock.patch.object(pickle, "dumps", partial(noting, pickle.dumps)):
        trainer.fit(model, torch.utils.data.DataLoader(torch.ones(ranks * 2 * 20, WIDTH), 2))
    assert (trainer.world_size, trainer.global_rank) == (ranks, 0)
    places = {strategy.communicator.process_group.group_name: "host"}
    events = [[each[0], places.get(each[1], "device"), each[3]] if each[1:] else each for each in traffic.events]
    return [events[start:end] for start, end in zip(model.starts, model.starts[1:], strict=False)]


def main():
    results = {}
    for ranks in (16, 1024):
        dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
        results[ranks] = {
            "buckets": steps(ranks, DDPStrategy(bucket_cap_mb=4 * WIDTH * (WIDTH + 1) / 2**20)),
            "extras": steps(ranks, DDPStrategy(), extras=True),
            "fsdp": steps(ranks, FSDPStrategy()),
        }
        dist.destroy_process_group()
    Path("traffic.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
