"""Orders of messages that real ranks reach only by chance."""

import socket
from dataclasses import asdict
from multiprocessing.connection import Connection

import pytest

from accel.distributed.coordinator import Coordinator, receive, send
from accel.distributed.diagnosis import Report


@pytest.fixture
def meeting():
    pairs = [[Connection(end.detach()) for end in socket.socketpair()] for _ in range(2)]
    yield Coordinator({rank: pair[0] for rank, pair in enumerate(pairs)}, {}), [pair[1] for pair in pairs]
    for pair in pairs:
        pair[1].close()


def tell(rank, kind, poll=None, **report):
    send(rank, kind, (poll, asdict(Report(**report))))


def test_a_late_answer_opens_no_poll(meeting, capfd):
    coordinator, ranks = meeting
    for _ in range(2):
        for rank in ranks:
            tell(rank, "alarm", error="the same")
        for rank in ranks:
            (question, poll), (verdict, _) = receive(rank), receive(rank)
            assert (question, verdict) == ("ask", "carry on")
            tell(rank, "answer", poll, where="anywhere")
    for rank in ranks:
        send(rank, "leaving")
    assert coordinator.wait()
    assert capfd.readouterr().err == ""


def test_the_cause_is_shown_even_if_its_echo_comes_first(meeting, capfd):
    coordinator, ranks = meeting
    tell(ranks[0], "alarm", in_collective=True, lost_contact="the echo")
    assert receive(ranks[1])[0] == "ask"
    tell(ranks[1], "alarm", error="the cause")
    assert not coordinator.wait()
    assert receive(ranks[1]) == ["stop", 1]
    assert capfd.readouterr().err.split("\n")[1:] == ["Rank 1 raised an exception, so all ranks stop.", "the cause", ""]
