"""Loaders whose order depends on state, and a module that notes every batch it is given."""

import random
from collections import OrderedDict
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler, WeightedRandomSampler

import accel
from accel.callbacks import ModelCheckpoint
from accel.data.batches import leaves
from tests import toys

SIZE = 14
ROWS = list(range(SIZE))


def seeded():
    return torch.Generator().manual_seed(3)


class Noisy(Dataset):
    def __init__(self, generator=None):
        self.transforms = [partial(jitter, np.random.default_rng(1)), partial(jitter, np.random.RandomState(2))]
        self.generator = generator

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        noise = torch.rand((), generator=self.generator).item()
        return index + noise + sum(transform() for transform in self.transforms)


def jitter(generator):
    return generator.random()


def noisy_collate():
    generator = random.Random(4)
    return lambda rows: torch.tensor(rows) + generator.random()


class Shuffling:
    """Each epoch shuffles what the last one left."""

    def __init__(self, indices):
        self.indices = indices

    def __iter__(self):
        np.random.shuffle(self.indices)
        yield from map(int, self.indices)


class Buckets:
    def __init__(self):
        self.buckets, self.generator = {"short": ROWS[:6], "long": ROWS[6:]}, random.Random(0)

    def __iter__(self):
        for bucket in self.buckets.values():
            self.generator.shuffle(bucket)
            yield from (bucket[start : start + 4] for start in range(0, len(bucket), 4))


class Tasks:
    def __init__(self):
        self.tasks = [OrderedDict(rows=ROWS[:6]), OrderedDict(rows=ROWS[6:])]

    def __iter__(self):
        for task in self.tasks:
            random.shuffle(task["rows"])
            yield from task["rows"]


class Paired(IterableDataset):
    """Gives 0 where a sample has lost its label."""

    def __init__(self, width=2):
        self.labels = torch.arange(1, SIZE + 1)
        self.features = self.labels[:, None].float().repeat(1, width)

    def __iter__(self):
        order = torch.randperm(SIZE)
        self.features, self.labels = self.features[order], self.labels[order]
        return iter(self.labels * (self.features[:, 0] == self.labels).float())


class Corpus(IterableDataset):
    def __init__(self):
        self.documents = [[row] * 5000 for row in ROWS]

    def __iter__(self):
        random.shuffle(self.documents)
        return (document[0] for document in self.documents)


GLOBAL_GENERATOR = random.Random()


class GloballyNoisy(Dataset):
    def __init__(self):
        GLOBAL_GENERATOR.seed(0)

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return index + GLOBAL_GENERATOR.random()


class Counting:
    passes = 0

    def __iter__(self):
        yield from random.Random(self.passes).sample(ROWS, SIZE)
        self.passes += 1


class Records(IterableDataset):
    def __init__(self, generator=None):
        self.records, self.generator = [{"i": torch.tensor(float(row))} for row in ROWS], generator

    def __iter__(self):
        random.shuffle(self.records)
        return (record["i"] + torch.rand((), generator=self.generator) for record in self.records)


class ByEpoch(IterableDataset):
    seed = 100

    def set_epoch(self, epoch):
        self.seed = 100 + epoch

    def __iter__(self):
        return iter(random.Random(self.seed).sample(ROWS, SIZE))


class Bookmarked(IterableDataset):
    """A loaded state applies to the next pass only."""

    start = given = passes = 0

    def __iter__(self):
        self.given, self.start = self.start, 0
        self.passes += not self.given
        for row in random.Random(self.passes).sample(ROWS, SIZE)[self.given :]:
            self.given += 1
            yield row + random.random()

    def state_dict(self):
        return {"given": self.given, "passes": self.passes}

    def load_state_dict(self, state):
        self.start, self.passes = state["given"], state["passes"]


def sharing(make):
    generator = seeded()
    return make(generator), DataLoader(ROWS, 8, shuffle=True, generator=generator)


def drawn(generator, **options):
    return DataLoader(ROWS, 10, sampler=RandomSampler(ROWS, True, 40, generator), **options)


def streamed(shuffle=True, rank=None):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"i": ROWS}).to_iterable_dataset(num_shards=2)
    rows = rows.shuffle(seed=0, buffer_size=4) if shuffle else rows
    if rank is None:
        return rows
    return pytest.importorskip("datasets.distributed").split_dataset_by_node(rows, rank, 2)


def stateful(*arguments, **options):
    return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader(*arguments, **options)


def nodes(make):
    library = pytest.importorskip("torchdata.nodes")
    return library.Loader(library.Mapper(library.Batcher(make(library), 4, False), torch.utils.data.default_collate))


class Noting(accel.Module):
    def __init__(self, sets_epoch=False):
        super().__init__()
        self.weight, self.seen, self.sets_epoch = torch.nn.Parameter(torch.ones(())), [], sets_epoch

    def on_train_epoch_start(self):
        loader = self.trainer.train_dataloader
        if self.sets_epoch and hasattr(dataset := getattr(loader, "dataset", None), "set_epoch"):
            dataset.set_epoch(self.current_epoch)
        if isinstance(getattr(loader, "sampler", None), WeightedRandomSampler):
            loader.sampler.weights = loader.sampler.weights * torch.rand(SIZE)

    def training_step(self, batch):
        tensors = list(leaves(batch))
        # What a step draws depends on its batch's shape, as dropout's masks do.
        values = None if self.trainer.is_padding_batch else [tensor.tolist() for tensor in tensors]
        self.seen.append((values, torch.rand(len(tensors[0])).tolist()))
        return self.weight.square()

    def validation_step(self, batch):
        self.seen.append(batch.tolist())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["seen"] = self.all_seen() if self.trainer.world_size > 1 else [list(self.seen)]

    def all_seen(self):
        torch.distributed.all_gather_object(everyone := [None] * self.trainer.world_size, self.seen)
        return everyone

    def on_load_checkpoint(self, checkpoint):
        self.seen = list(checkpoint["seen"][self.trainer.global_rank])


def run(make, sets_epoch=False, ckpt_path=None, **arguments):
    accel.seed_everything(5 if ckpt_path is None else 99, verbose=False)
    made = make()
    train, val = made if isinstance(made, tuple) else (made, None)
    options = {"val_check_interval": 2} if val else {"limit_val_batches": 0}
    trainer = toys.trainer(max_epochs=3, **options, **arguments)
    trainer.fit(model := Noting(sets_epoch), train, val, ckpt_path=ckpt_path)
    return model.seen


def assert_resumes(make, folder="saved", stride=1, **arguments):
    """From every `stride`th step, and from the end of each epoch."""
    savers = [
        ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=stride),
        ModelCheckpoint(folder, "{epoch}", save_top_k=-1, save_on_train_epoch_end=True),
    ]
    expected = run(make, callbacks=savers, enable_checkpointing=True, **arguments)
    paths = sorted(set(Path(folder).glob("*.ckpt")) - {Path(folder, "epoch=2.ckpt")})
    assert len(paths) > 2
    for path in paths:
        assert run(make, ckpt_path=path, **arguments) == expected, path
    return expected
