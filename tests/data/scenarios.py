"""Runs on every rank: `python -m tests.data.scenarios RANKS`. Each scenario asserts on each rank."""

import importlib.util
import random
from unittest import mock

import torch
from torch.utils.data import DataLoader, DistributedSampler

from accel.data.loaders import make_source
from accel.data.stream import Stream
from tests.data import loaders
from tests.data.loaders import ROWS, Noisy, assert_resumes, sharing
from tests.strategies import scenarios
from tests.toys import Regression, Rows, loader

RANKS = 2


class Lying(Rows):
    def __len__(self):
        return 4


def rank():
    return torch.distributed.get_rank()


def stream_of(given, deal=False, limit=1.0):
    strategy = scenarios.fitted("ddp", Regression(), loader(8)).trainer.strategy
    stream = Stream(make_source(given, strategy, deal, True, 0), strategy, limit, "limit", pad=True)
    stream.begin(0)
    return stream, strategy.communicator


def a_stream_adds_no_exchange_and_pads_with_a_batch_of_its_own():
    draw = random.Random(0)
    for turn in range(16):
        lengths, limit = [draw.randint(1, 6) for _ in range(RANKS)], draw.choice([1.0, 1.0, 1, 4])
        own = [100.0 * rank() + row + 1 for row in range(lengths[rank()])]
        stream, communicator = stream_of(DataLoader([own, Rows(own), Lying(own)][turn % 3]), limit=limit)
        rounds = []
        with mock.patch.object(communicator, "waiting", wraps=communicator.waiting) as exchange:
            for each in stream.batches():
                rounds.append((each.batch.item(), each.present, each.last, exchange.call_count))
                each.batch.zero_()
                communicator.sum("a step", 1)
        total = min(max(lengths), 9 if isinstance(limit, float) else limit)
        assert [value for value, present, _, _ in rounds if present] == own[:total]
        assert all(value in own for value, *_ in rounds)
        assert [last for _, _, last, _ in rounds] == [False] * (total - 1) + [True]
        assert [count - rounds[0][3] for *_, count in rounds] == list(range(total))


def two_streams_in_one_loop_stay_in_step():
    streams = [stream_of(DataLoader(Rows(ROWS[: 2 + 3 * (rank() == longer)])))[0] for longer in range(2)]
    assert len(list(zip(*(stream.batches() for stream in streams), strict=True))) == 5


def a_ragged_round_is_padded_without_a_trace():
    for workers in (0, 1):
        stream, communicator = stream_of(DataLoader(dataset := Noisy(), 5, num_workers=workers), deal=True)
        batches = stream.batches()
        next(batches)
        before = torch.get_rng_state(), dataset.transforms[0].args[0].bit_generator.state
        with mock.patch.object(communicator, "broadcast", side_effect=AssertionError):
            (last,) = batches
        assert (last.present, len(last.batch)) == (rank() == 0, 4)
        if rank():
            assert torch.equal(before[0], torch.get_rng_state())
            assert before[1] == dataset.transforms[0].args[0].bit_generator.state


def resume_is_exact():
    share = ROWS[: (14, 5)[rank()]]
    kinds = {
        "uneven": lambda: DataLoader(share, 4, shuffle=True),
        "uneven iterable": lambda: DataLoader(Rows(share), 4),
        "one is empty": lambda: DataLoader(Rows(ROWS[: 12 * rank()]), 4),
        "bookmarked": lambda: DataLoader(loaders.Bookmarked(), (3, 8)[rank()]),
        "distributed": lambda: DataLoader(Noisy(), 2, sampler=DistributedSampler(ROWS, RANKS, rank())),
        "dealt list": lambda: DataLoader(Noisy(), 3, sampler=loaders.Shuffling(list(ROWS))),
        "dealt shared": lambda: sharing(lambda g: DataLoader(Noisy(g), 3, shuffle=True, generator=g)),
    }
    if importlib.util.find_spec("datasets"):
        kinds["split by node"] = lambda: DataLoader(loaders.streamed(rank=rank()), 2)
    for kind, make in kinds.items():
        assert_resumes(make, kind, 3, sets_epoch=True, devices=RANKS, use_distributed_sampler=kind.startswith("dealt"))


SCENARIOS = {
    function.__name__: function
    for function in (
        a_stream_adds_no_exchange_and_pads_with_a_batch_of_its_own,
        two_streams_in_one_loop_stay_in_step,
        a_ragged_round_is_padded_without_a_trace,
        resume_is_exact,
    )
}

if __name__ == "__main__":
    scenarios.SCENARIOS = SCENARIOS
    scenarios.main()
