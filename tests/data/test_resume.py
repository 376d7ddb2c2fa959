import random
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, RandomSampler, WeightedRandomSampler

from accel.callbacks import ModelCheckpoint
from accel.data.batches import leaves
from tests import toys
from tests.data import loaders
from tests.data.loaders import ROWS, Noisy, Noting, assert_resumes, nodes, seeded, sharing, stateful, streamed

pytestmark = [
    pytest.mark.filterwarnings("ignore:The checkpoint has state for callbacks", "ignore:'set_vital'"),
    pytest.mark.filterwarnings("error:.*may repeat or skip"),
]

LOADERS = {
    "shared with validation": lambda: sharing(lambda g: DataLoader(ROWS, 4, shuffle=True, generator=g)),
    "shared, drawn as it goes": lambda: sharing(loaders.drawn),
    "shared with the dataset": lambda: sharing(lambda g: DataLoader(Noisy(g), 4, shuffle=True, generator=g)),
    "shared by two": lambda: sharing(lambda g: [DataLoader(ROWS[:n], 4, True, generator=g) for n in (14, 5)]),
    "shared by an iterable": lambda: sharing(lambda g: DataLoader(loaders.Records(g), 4)),
    "shared by mixed kinds": lambda: sharing(
        lambda g: [DataLoader(loaders.Records(g), 4), DataLoader(ROWS[:5], 4, True, generator=g)]
    ),
    "in the collate function": lambda: DataLoader(ROWS, 4, collate_fn=loaders.noisy_collate()),
    "own list": lambda: DataLoader(ROWS, 4, sampler=loaders.Shuffling(list(ROWS))),
    "own array": lambda: DataLoader(ROWS, 4, sampler=loaders.Shuffling(np.array(ROWS))),
    "own buckets": lambda: DataLoader(ROWS, batch_sampler=loaders.Buckets()),
    "own lists in dicts": lambda: DataLoader(ROWS, 4, sampler=loaders.Tasks()),
    "features with their labels": lambda: DataLoader(loaders.Paired(), 4),
    "own corpus": lambda: DataLoader(loaders.Corpus(), 4),
    "a global generator": lambda: DataLoader(loaders.GloballyNoisy(), 4),
    "own counter": lambda: DataLoader(ROWS, 4, sampler=loaders.Counting()),
    "weights set by a hook": lambda: DataLoader(ROWS, 4, sampler=WeightedRandomSampler(torch.ones(14), 14)),
    "epoch set by a hook": lambda: DataLoader(loaders.ByEpoch(), 4),
    "bookmarked": lambda: DataLoader(loaders.Bookmarked(), 4),
    "datasets": lambda: DataLoader(streamed(shuffle=False), 4),
    "datasets, shuffled": lambda: DataLoader(streamed(), 4),
    "datasets alone": lambda: nodes(lambda library: library.IterableWrapper(streamed())),
    "torchdata": lambda: sharing(lambda g: stateful(Noisy(), 4, shuffle=True, generator=g)),
    "torchdata, torch's sampler": lambda: stateful(Noisy(), 4, sampler=RandomSampler(ROWS)),
    "torchdata, datasets": lambda: stateful(streamed(), 4),
    "torchdata, bookmarked": lambda: stateful(loaders.Bookmarked(), 4),
    "torchdata, no state": lambda: stateful(loaders.Records(), 4),
    "nodes": lambda: nodes(
        lambda library: library.Mapper(library.SamplerWrapper(RandomSampler(ROWS)), Noisy().__getitem__)
    ),
    "nodes, by epoch": lambda: nodes(lambda library: library.SamplerWrapper(loaders.ByEpoch())),
}
WITH_WORKERS = {
    "in the dataset": lambda: DataLoader(Noisy(seeded()), 4, True, num_workers=2, persistent_workers=True),
    "shared, drawn as it goes": lambda: sharing(lambda g: loaders.drawn(g, num_workers=1)),
    "datasets": lambda: DataLoader(streamed(), 4, num_workers=2, persistent_workers=True),
    "torchdata": lambda: stateful(Noisy(), 4, shuffle=True, num_workers=2),
    "torchdata, datasets": lambda: stateful(streamed(), 4, num_workers=2),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_a_resumed_run_gets_the_unbroken_runs_batches(kind):
    assert_resumes(LOADERS[kind], stride=3, sets_epoch=True)


def test_labels_stay_with_features_that_are_too_large_to_save():
    def make():
        return DataLoader(loaders.Paired(width=2**19), 4)

    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=6, save_top_k=-1)
    with pytest.warns(UserWarning, match="features changes as it is read"):
        loaders.run(make, callbacks=saver, enable_checkpointing=True)
    with pytest.warns(UserWarning, match="changes as it is read|may repeat or skip"):
        warnings.simplefilter("always")
        seen = loaders.run(make, ckpt_path="saved/step=6.ckpt")
    assert len(seen) == 12 and all(all(batch) for (batch,), _ in seen)


@pytest.mark.slow
@pytest.mark.parametrize("kind", LOADERS)
def test_with_a_limit_and_without_set_epoch(kind):
    assert_resumes(LOADERS[kind], stride=4, limit_train_batches=3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", WITH_WORKERS)
def test_with_workers(kind):
    assert_resumes(WITH_WORKERS[kind], stride=3, sets_epoch=True)


@pytest.mark.parametrize("kind", ["shared with validation", "shared, drawn as it goes", "in the collate function"])
def test_a_shared_generator_runs_as_in_a_plain_loop(kind):
    seen = loaders.run(LOADERS[kind], num_sanity_val_steps=0, check_val_every_n_epoch=4)
    train, *_ = leaves(LOADERS[kind]())
    assert [batch for (batch,), _ in seen] == [batch.tolist() for _ in range(3) for batch in train]


def test_two_samplers_that_share_a_generator_do_not_repeat_each_others_draws():
    class Drawing:
        def __len__(self):
            return 20

        def __iter__(self):
            return (self.generator.randrange(10**6) for _ in range(20))

    def make():
        samplers, generator = [Drawing(), Drawing()], random.Random(0)
        samplers[0].generator = samplers[1].generator = generator
        return [DataLoader(range(10**6), 4, sampler=sampler) for sampler in samplers]

    drawn = [index for batches, _ in assert_resumes(make, stride=4) for batch in batches for index in batch]
    assert len(set(drawn)) == len(drawn) == 120


def test_only_what_changed_is_saved_and_in_plain_values():
    def size(shuffles):
        class Sampler(loaders.Shuffling):
            def __iter__(self):
                return super().__iter__() if shuffles else iter(self.indices)

        trainer = toys.trainer(max_steps=2)
        trainer.fit(Noting(), DataLoader(range(50_000), 4, sampler=Sampler(list(range(50_000)))))
        trainer.save_checkpoint("two.ckpt")
        torch.load("two.ckpt", weights_only=True)
        return Path("two.ckpt").stat().st_size

    assert size(shuffles=False) < 100_000 < size(shuffles=True) < 500_000


def test_a_state_that_leaves_something_out_is_reported():
    class Forgetful(loaders.Bookmarked):
        def load_state_dict(self, state):
            self.start = state["given"] + 1

    trainer = toys.trainer(max_steps=2)
    trainer.fit(Noting(), DataLoader(Forgetful(), 4))
    trainer.save_checkpoint("two.ckpt")
    with pytest.warns(UserWarning, match="next batch differs"):
        toys.trainer().fit(Noting(), DataLoader(Forgetful(), 4), ckpt_path="two.ckpt")


@pytest.mark.slow
def test_persistent_workers_that_may_have_drawn_are_reported():
    def make():
        return DataLoader(loaders.Records(), 4, num_workers=1, persistent_workers=True)

    (trainer := toys.trainer()).fit(Noting(), make())
    trainer.save_checkpoint("end.ckpt")
    with pytest.warns(UserWarning, match="persistent workers"):
        toys.trainer(max_epochs=2).fit(Noting(), make(), ckpt_path="end.ckpt")
