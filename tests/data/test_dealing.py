"""Whatever the batch size and the number of ranks or devices, a step has the same samples."""

import random
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

from accel.data.global_batch import divisors, split_global_batch
from accel.data.loaders import make_source
from accel.data.stream import Stream
from accel.distributed.communicator import Communicator


class OwnIteration(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


class Alone(Communicator):
    """One of several ranks that were seeded alike, so that it has nothing to learn from the others."""

    def __init__(self, replica, replicas):
        self.topology = SimpleNamespace(replica=replica, replicas=replicas, rank=replica, world_size=replicas)

    def broadcast(self, what, value, source=0):
        return value

    def gather(self, what, value):
        return [value]

    def all_equal(self, what, value):
        return True


def rounds_of(loader, samples, limit, replica, replicas, devices, steps_done):
    torch.manual_seed(0)
    strategy = SimpleNamespace(communicator=Alone(replica, replicas), batches_per_step=devices, merge_batches=torch.cat)
    split = split_global_batch(samples, loader, True, strategy.communicator)
    stream = Stream(make_source(loader, strategy, True, True, 0), strategy, limit, "limit", True, split)
    stream.begin(0)
    per_step = stream.dealing.rounds_per_window
    rounds = list(stream.batches(steps_done * split.window, steps_done * per_step))
    assert len(rounds) == max(0, stream.num_batches - steps_done * per_step)
    assert [each.last for each in rounds] == [index == len(rounds) - 1 for index in range(len(rounds))]
    return [rounds[start : start + per_step] for start in range(0, len(rounds), per_step)]


@pytest.mark.parametrize("seed", range(4))
def test_each_step_has_the_samples_of_one_big_batch(seed):
    draw = random.Random(seed)
    for _ in range(60):
        samples, size, drop_last = draw.choice([1, 6, 8, 12, 20]), draw.randint(1, 70), draw.random() < 0.5
        replicas, devices = draw.choice([(1, 1), (2, 1), (3, 1), (5, 1), (1, 2), (1, 3)])
        kind, limit = draw.choice([DataLoader, OwnIteration]), draw.choice([1.0, 1.0, 1, 3])
        done = draw.randint(0, 1) if kind is DataLoader else 0
        order = draw.sample(range(size), size)
        loader = kind(range(size), draw.choice(divisors(samples)), sampler=order, drop_last=drop_last)
        expected = [batch.tolist() for batch in DataLoader(range(size), samples, sampler=order, drop_last=drop_last)]
        ranks = [rounds_of(loader, samples, limit, replica, replicas, devices, done) for replica in range(replicas)]
        steps = [
            [row for turn in zip(*step, strict=True) for each in turn if each.present for row in each.batch.tolist()]
            for step in zip(*ranks, strict=True)
        ]
        assert steps == expected[done : limit if isinstance(limit, int) else None]
