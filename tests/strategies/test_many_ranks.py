"""The count, size and order of a step's collectives at 1,024 ranks. See many_ranks.py for the steps."""

import json

import pytest

from tests.strategies import runner

LAYER = 16 * 17


@pytest.fixture(scope="module")
def traffic(tmp_path_factory):
    folder = tmp_path_factory.mktemp("many_ranks")
    result, _ = runner.run_in(folder, ["-m", "tests.strategies.many_ranks"])
    assert result.status == 0, result.output
    return json.loads((folder / "traffic.json").read_text())


def on(place, step):
    return [event for event in step if place in event]


@pytest.mark.parametrize("case", ["buckets", "extras", "fsdp"])
def test_a_step_has_one_host_exchange_of_a_fixed_size_and_pickles_nothing(traffic, case):
    (exchange,) = on("host", traffic["16"][case][1])
    assert exchange[0] == "allreduce"
    for step in traffic["1024"][case]:
        assert on("host", step) == [exchange] and ["pickle"] not in step


@pytest.mark.parametrize("case", ["buckets", "extras", "fsdp"])
def test_unused_parameters_and_empty_batches_keep_the_order(traffic, case):
    usual, *others = ([event for event in step if event[1:]] for step in traffic["1024"][case][1:])
    assert len(others) == 4 and all(other == usual for other in others)


def test_buckets_are_laid_out_once_and_leave_during_backward(traffic):
    first, second, *_ = traffic["1024"]["buckets"]
    buckets = [["allreduce", "device", size] for size in [LAYER] * 4 + [LAYER + 2 * 10]]
    assert on("device", first) == [["allreduce", "device", 12], *buckets]
    assert second[1:] == [*buckets[:-1], ["first layer done"], buckets[-1]]


def test_batch_statistics_do_not_grow_with_the_ranks(traffic):
    few, many = (on("allreduce", traffic[ranks]["extras"][1]) for ranks in ("16", "1024"))
    assert few == many and many.count(["allreduce", "device", 17]) == 2


def test_fsdp_gathers_each_unit_twice_and_reduces_it_once(traffic):
    names = [event[0] for event in on("device", traffic["1024"]["fsdp"][1])]
    assert (names.count("allgather_base"), names.count("reduce_scatter_base"), names.count("allreduce")) == (10, 5, 4)
