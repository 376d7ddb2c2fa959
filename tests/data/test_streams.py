from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

from accel.data.loaders import make_source
from accel.data.stream import Stream
from accel.distributed.communicator import Communicator
from accel.distributed.topology import Topology
from tests.data.loaders import ROWS


class Subclassed(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


def stream_of(loader, topology):
    strategy = SimpleNamespace(communicator=Communicator(topology), batches_per_step=1)
    stream = Stream(make_source(loader, strategy, True, True, 0), strategy, 1.0, "limit", pad=True)
    stream.begin(0)
    return stream


@pytest.mark.parametrize("kind", [DataLoader, Subclassed])
@pytest.mark.parametrize("rank", range(4))
def test_the_ranks_of_one_replica_get_the_same_batches(kind, rank):
    stream = stream_of(kind(ROWS, 3), Topology(rank, 4, rank // 2, 2))
    expected = [batch.tolist() for batch in DataLoader(ROWS, 3)][rank // 2 :: 2]
    rounds = list(stream.batches())
    assert [each.batch.tolist() for each in rounds if each.present] == expected
    assert len(rounds) == stream.num_batches == 3 and rounds[-1].batch.tolist() == [12, 13]


def test_a_state_in_the_releases_format_resumes():
    loader = DataLoader(ROWS, 4, shuffle=True, generator=torch.Generator().manual_seed(1))
    stream = stream_of(loader, Topology())
    state = stream.state_dict()
    order = state["state"]["order"]
    generators = list(order["shufflers"]["generators"].values())
    old_order = {"seed": order["seed"], "rng": order["rng"], "first": order["first"], "shufflers": generators}
    state["state"] = {"order": old_order, "shufflers": [loader.generator.get_state()], "dataset": None}
    expected = [each.batch.tolist() for each in stream.batches()]

    resumed = stream_of(DataLoader(ROWS, 4, shuffle=True, generator=torch.Generator().manual_seed(9)), Topology())
    assert resumed.load_state_dict(state, 0, 2, 1) == 2
    assert [each.batch.tolist() for each in resumed.batches(2, 2)] == expected[2:]
