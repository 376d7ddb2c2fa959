import pickle
from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from accel.data.batches import compact, fingerprint, guess_batch_size, map_tensors, move_batch

Pair = namedtuple("Pair", "name x")


@dataclass(frozen=True, slots=True)
class Frozen:
    name: str
    x: torch.Tensor


class ReadOnly(Mapping):
    def __init__(self, name, x):
        self.name, self.inner = name, {"x": x}

    def __getitem__(self, key):
        return self.inner[key]

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)


class Dotted(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class MovesInPlace:
    def __init__(self, x):
        self.parts, self.itself = {"x": x}, self

    def __getattr__(self, name):
        return getattr(self.parts, name)

    def to(self, device):
        self.parts["x"] = self.parts["x"].to(device)


def tensordict(x):
    return pytest.importorskip("tensordict").TensorDict({"in": {"x": x}, "name": "a"}, [len(x)], device="cpu").lock_()


def tensorclass(x):
    @pytest.importorskip("tensordict").tensorclass
    class Sample:
        x: torch.Tensor
        name: str

    return Sample(x, "a", batch_size=[len(x)])


def graphs(x, kind="Data"):
    data = pytest.importorskip("torch_geometric.data")
    nodes = [row[:, None] for row in x]
    made = [data.Data(x=each) if kind == "Data" else data.HeteroData(paper={"x": each}) for each in nodes]
    return data.Batch.from_data_list(made)


CONTAINERS = {
    "namedtuple": (lambda x: Pair("a", x), lambda batch: batch.x),
    "dataclass": (lambda x: Frozen("a", x), lambda batch: batch.x),
    "deque": (lambda x: deque([x], maxlen=2), lambda batch: batch[0]),
    "namespace": (lambda x: SimpleNamespace(x=[x]), lambda batch: batch.x[0]),
    "ordered": (lambda x: OrderedDict(x=x), lambda batch: batch["x"]),
    "default": (lambda x: defaultdict(list, x=x), lambda batch: batch["x"]),
    "user dict": (lambda x: UserDict(x=x), lambda batch: batch["x"]),
    "dotted": (lambda x: Dotted(x=x), lambda batch: batch.x),
    "proxy": (lambda x: MappingProxyType({"x": x}), lambda batch: batch["x"]),
    "mapping": (lambda x: ReadOnly("a", x), lambda batch: batch["x"]),
    "object": (MovesInPlace, lambda batch: batch.parts["x"]),
    "packed": (lambda x: pack_sequence(list(x)), lambda batch: batch.data),
    "encoding": (lambda x: pytest.importorskip("transformers").BatchEncoding({"x": x}), lambda batch: batch["x"]),
    "tensordict": (tensordict, lambda batch: batch["in", "x"]),
    "tensorclass": (tensorclass, lambda batch: batch.x),
    "graphs": (graphs, lambda batch: batch.x),
    "hetero": (lambda x: graphs(x, "HeteroData"), lambda batch: batch["paper"].x),
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_a_container_is_kept_and_reached_into(kind):
    make, take = CONTAINERS[kind]
    x = torch.arange(6.0).view(3, 2)
    batch = make(x)
    doubled = map_tensors([batch], lambda tensor: tensor.double() if tensor.is_floating_point() else tensor)[0]
    moved = move_batch({"batch": batch}, torch.device("meta"))["batch"]
    assert type(doubled) is type(moved) is type(compact(batch)) is type(batch)
    assert take(doubled).dtype == torch.float64 and take(doubled).tolist() == take(batch).tolist()
    assert take(moved).is_meta
    assert take(batch).dtype == torch.float32 and not take(batch).is_meta
    assert guess_batch_size(batch) == guess_batch_size(("name", doubled)) == 3
    assert fingerprint(batch) == fingerprint(make(x.clone())) != fingerprint(make(x + 1))


def test_a_tensordict_keeps_its_other_entries_and_follows_a_change_of_shape():
    batch = tensordict(torch.ones(3, 2))
    assert map_tensors(batch, torch.neg)["name"] == "a"
    assert map_tensors(batch, lambda tensor: torch.stack([tensor] * 2))["in", "x"].shape == (2, 3, 2)


def test_a_compact_batch_pickles_only_its_own_elements():
    rows = torch.arange(100_000.0).view(-1, 4)
    batch = {"row": rows[5], "pair": Pair("a", rows[:3, 1]), "sparse": torch.eye(2).to_sparse()}
    sent = pickle.dumps(compact(batch))
    assert len(sent) < 3000
    assert fingerprint(pickle.loads(sent)) == fingerprint(batch)
