"""One rank goes wrong. The runner itself fails a test that hangs or leaves a process."""

import sys
from pathlib import Path

import pytest

from tests.strategies.runner import PROGRAM, program, records, run, run_together, slurm_tasks, torchrun

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")]
CAUSE = "ArithmeticError: the first cause"
TIMEOUT = 5


def check_stopped(result, message, waited=0, tracebacks=0):
    assert all(result.statuses), result.output
    assert result.output.count(message) == 1, result.output
    assert result.output.count("Traceback") == tracebacks, result.output
    assert "by peer" not in result.output, result.output
    assert result.ended - float(Path("fault_time").read_text().split()[0]) < waited + 10


def line_of(comment):
    (number,) = (n for n, line in enumerate(PROGRAM.read_text().splitlines(), 1) if line.endswith(f"# {comment}"))
    return f"{PROGRAM}:{number} in misbehave"


@pytest.mark.parametrize(("rank", "devices"), [(0, 2), (1, 3)])
def test_one_rank_raises(rank, devices):
    result = run(program(fault="raise", ranks=[rank], devices=devices, workers=1))
    check_stopped(result, CAUSE, tracebacks=1)
    assert f"Rank {rank} raised" in result.output


@pytest.mark.parametrize(
    ("rank", "devices", "message"), [(0, 3, "Rank 0 died"), (1, 2, "Rank 1 was killed by SIGKILL")]
)
def test_one_rank_is_killed(rank, devices, message):
    check_stopped(run(program(fault="self SIGKILL", ranks=[rank], devices=devices, workers=2)), message)


def test_an_exception_of_all_ranks_is_shown_once():
    result = run(program(fault="raise", ranks=[0, 1]))
    assert (result.status, result.output.count(CAUSE), result.output.count("Rank ")) == (1, 1, 0), result.output


def test_an_exception_of_all_ranks_can_be_caught():
    result = run(program(fault="raise", ranks=[0, 1], catch=True))
    assert result.status == 0, result.output
    assert [rank["target"] for rank in records()] == pytest.approx([11 / 23] * 2)


def test_catching_the_exception_of_one_rank_does_not_hide_it():
    check_stopped(run(program(fault="raise", ranks=[0], catch=True)), CAUSE, tracebacks=1)


def test_a_rank_raises_before_it_joins():
    result = run(program(fault="raise", ranks=[1], at="start"))
    check_stopped(result, CAUSE, tracebacks=1)
    assert "Rank 1 exited with status 1 before the run began" in result.output


def test_rank_zero_is_killed_before_the_others_join():
    check_stopped(run(program(fault="kill parent", ranks=[1], at="start")), "Rank 0 died before the run began")


def test_a_rank_raises_between_fit_and_test():
    check_stopped(run(program(fault="raise", ranks=[1], at="between")), CAUSE, tracebacks=1)


@pytest.mark.parametrize(("rank", "at"), [(0, "between"), (1, "step")])
def test_a_rank_leaves_while_it_is_needed(rank, at):
    check_stopped(run(program(fault="exit 0", ranks=[rank], at=at)), f"rank {rank} left while the others still needed")


def test_a_late_failure_of_a_child_is_the_commands_status():
    result = run(program(fault="exit 7", ranks=[1], at="end"))
    check_stopped(result, "Rank 1 exited with status 7")
    assert result.status == 7


@pytest.mark.parametrize(("rank", "devices"), [(0, 2), (2, 3)])
def test_one_rank_stalls(rank, devices):
    result = run(program(fault="stall", ranks=[rank], devices=devices, timeout=TIMEOUT))
    check_stopped(result, f"All ranks stop: rank {rank} did not come", waited=TIMEOUT)
    assert f"rank {rank}: stood at {line_of('the stall')}" in result.output


@pytest.mark.parametrize("rank", [0, 1])
def test_one_rank_is_frozen(rank):
    result = run(program(fault="self SIGSTOP", ranks=[rank], timeout=TIMEOUT))
    check_stopped(result, f"rank {rank}: did not answer", waited=TIMEOUT)


def test_one_rank_alone_calls_a_torch_collective():
    result = run(program(fault="collective", ranks=[1], timeout=TIMEOUT))
    check_stopped(result, "rank 1 called a collective that the others did not", waited=TIMEOUT)
    assert line_of("the lone collective") in result.output


@pytest.mark.parametrize("call", ["barrier", "backward", "step"])
def test_one_rank_alone_calls_into_accel(call):
    result = run(program(fault=call, ranks=[1], manual=True, timeout=TIMEOUT))
    check_stopped(result, "RankMismatchError: ", waited=TIMEOUT, tracebacks=1)
    assert f"{PROGRAM}:" in result.output.partition("RankMismatchError: ")[2]


def test_a_death_ends_the_ranks_where_the_launcher_would_not():
    tasks = [(program(fault="self SIGKILL", ranks=[1]), task) for task in slurm_tasks(2)]
    check_stopped(run_together(tasks), "Rank 1 died")


def test_one_rank_raises_under_torchrun():
    result = run(torchrun("--nproc-per-node=2", *program(fault="raise", ranks=[1])))
    check_stopped(result, CAUSE, tracebacks=2)  # The other is torchrun's own.
