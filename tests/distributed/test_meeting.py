"""Ranks in threads, which meet through a store in memory."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist

from accel.distributed import hosts
from accel.distributed.cluster import Cluster
from accel.distributed.meeting import admit_ranks, reach_rank_zero
from accel.errors import MisconfigurationException

pytestmark = pytest.mark.skipif(os.name == "nt", reason="Windows has no HashStore")


def meet(store, *others):
    places = [Cluster("torchrun", rank, rank, 0, len(others) + 1, len(others) + 1) for rank in (0, *others)]
    with ThreadPoolExecutor() as pool:
        callers = [pool.submit(reach_rank_zero, place, store) for place in places[1:]]
        return [admit_ranks(places[0], store, {}, timedelta(minutes=1)), *(caller.result() for caller in callers)]


def test_each_attempt_gets_an_unused_part_of_a_store_that_outlives_it():
    store = dist.HashStore()
    for _ in range(3):
        meetings = meet(store, 1, 2)
        assert [meeting.store.add("arrivals", 1) for meeting in meetings] == [1, 2, 3]
        assert [meeting.address for meeting in meetings] == [None] * 3


def test_two_processes_with_one_rank_are_refused():
    with pytest.raises(MisconfigurationException, match="joined as rank 1 of 3, but this run of 3 lacks only rank 2"):
        meet(dist.HashStore(), 1, 1)


@pytest.mark.parametrize(("found", "told"), [("127.0.1.1", "loopback address"), (None, "no address"), ("10.0.0.2", "")])
def test_gloo_is_steered_only_where_the_hosts_name_misleads_it(monkeypatch, found, told):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(hosts, "resolve", lambda name: found)
    news = hosts.steer_gloo("127.0.0.1")  # The one address that every machine has.
    assert bool(news) == bool(told) == ("GLOO_SOCKET_IFNAME" in os.environ)
    if told:
        assert told in news and socket.gethostname() in news
        assert hosts.steer_gloo("127.0.0.1") is None  # A choice that has been made is kept.


@pytest.mark.parametrize("text", ["0", "-5", "2m", "1e3", "99999999"])
def test_a_bad_host_timeout_is_refused(monkeypatch, text):
    monkeypatch.setenv("ACCEL_HOST_TIMEOUT", text)
    with pytest.raises(MisconfigurationException, match="whole number of seconds"):
        hosts.host_timeout()
