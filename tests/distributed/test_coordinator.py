"""Orders of messages that real ranks reach only by chance."""

import socket
from dataclasses import asdict
from multiprocessing.connection import Connection

import pytest

from accel.distributed.coordinator import Coordinator, receive, send
from accel.distributed.diagnosis import Report, explain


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


def test_the_ranks_hear_when_all_have_left(meeting):
    _, ranks = meeting
    send(ranks[1], "leaving")
    assert receive(ranks[1])[0] == "someone left"
    assert not ranks[1].poll()
    send(ranks[0], "leaving")
    assert receive(ranks[1])[0] == "all left"


@pytest.mark.parametrize(
    ("culprit", "headline"),
    [
        (Report("a hook", exchanges=6), "rank 2 did not come"),
        (None, "rank 2 did not come"),
        (Report("all_reduce", in_collective=True, exchanges=6), "rank 2 called a collective that the others did not"),
        (Report("backward", "the sum", exchanges=7), "every rank waits"),
    ],
)
def test_a_rank_that_waits_for_its_device_is_not_blamed(culprit, headline):
    reports = {0: Report("loss.item()", exchanges=7), 1: Report("fit", "the next step", exchanges=8)}
    message = explain(reports | ({2: culprit} if culprit else {}), {}, range(3))
    assert message.startswith(f"All ranks stop: {headline}")
    assert "rank 0: stood at loss.item(), perhaps waiting for its device" in message
