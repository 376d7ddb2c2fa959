import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from accel.distributed.signals import catch_signals, shield_worker
from tests.strategies.runner import program, records, run

posix = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
NUMBERS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


@pytest.fixture(autouse=True)
def _keep_the_handlers():
    handlers = {number: signal.getsignal(number) for number in NUMBERS}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("number", NUMBERS)
def test_a_signal_is_noted_and_its_handler_restored(number):
    before = signal.getsignal(number)
    with catch_signals() as signals:
        assert signals.received == 0
        signal.raise_signal(number)
    assert signals.received == number
    assert signal.getsignal(number) == before


def test_only_a_second_ctrl_c_interrupts(capfd):
    with catch_signals() as signals:
        for number in (signal.SIGTERM, signal.SIGTERM, signal.SIGINT):
            signal.raise_signal(number)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    assert signals.received == signal.SIGTERM
    assert capfd.readouterr().err.count("Ctrl-C again") == 1


def test_the_programs_handler_still_runs():
    calls = []
    signal.signal(signal.SIGTERM, lambda number, _: calls.append(number))
    with catch_signals() as signals:
        signal.raise_signal(signal.SIGTERM)
    assert calls == [signals.received] == [signal.SIGTERM]


def test_a_handler_set_during_the_run_stays():
    with catch_signals():
        signal.signal(signal.SIGTERM, print)
    assert signal.getsignal(signal.SIGTERM) is print


@posix
def test_signals_that_the_program_ignores_or_uses_do_not_stop_it():
    calls = []
    signal.signal(signal.SIGUSR1, lambda number, _: calls.append(number))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with catch_signals() as signals:
        signal.raise_signal(signal.SIGUSR1)
        signal.raise_signal(signal.SIGTERM)
    assert (signals.received, calls) == (0, [signal.SIGUSR1])


def test_off_the_main_thread_nothing_is_caught():
    def look():
        with catch_signals() as signals:
            return signals.received, signal.getsignal(signal.SIGTERM)

    with ThreadPoolExecutor() as pool:
        assert pool.submit(look).result() == (0, signal.getsignal(signal.SIGTERM))


@posix
def test_a_process_forked_during_the_run_can_be_terminated():
    context = torch.multiprocessing.get_context("fork")
    ready = context.Event()

    def idle():
        ready.set()
        while True:
            threading.Event().wait(0.05)

    with catch_signals():
        helper = context.Process(target=idle, daemon=True)
        helper.start()
    ready.wait()
    helper.terminate()
    helper.join(60)
    helper.kill()
    assert helper.exitcode == -signal.SIGTERM


@pytest.mark.skipif(sys.platform != "linux", reason="SLURM runs on Linux")
def test_under_slurm_a_worker_obeys_only_its_parent(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    loader = DataLoader(
        range(9), num_workers=1, worker_init_fn=lambda _: shield_worker(), multiprocessing_context="fork"
    )
    batches = iter(loader)
    next(batches)
    (worker,) = batches._workers
    for number in NUMBERS:
        os.system(f"kill -{number.value} {worker.pid}")
    assert [next(batches).item() for _ in range(7)] == list(range(1, 8))
    worker.terminate()
    worker.join(60)
    assert worker.exitcode == 0


def saved_steps():
    return max(torch.load(path)["global_step"] for path in Path().rglob("*.ckpt"))


@posix
@pytest.mark.slow
@pytest.mark.parametrize(
    ("devices", "preemptions"),
    [
        (1, [("group SIGTERM", 0), ("family SIGTERM", 0), ("self SIGINT", 0)]),
        (2, [("self SIGTERM", 1), ("self SIGUSR1", 0), ("group SIGINT", 0)]),
    ],
)
def test_a_run_preempted_again_and_again_ends_as_if_never_stopped(devices, preemptions, tmp_path, monkeypatch):
    job = {"devices": devices, "workers": 2, "ckpt_path": "last"}
    assert run(program(**job)).status == 0
    unstopped = records()[0]

    (tmp_path / "preempted").mkdir()
    monkeypatch.chdir(tmp_path / "preempted")
    for count, (fault, rank) in enumerate(preemptions, 1):
        result = run(program(**job, fault=fault, ranks=[rank]), {"SLURM_JOB_ID": 7 if "family" in fault else None})
        assert result.status == 128 + getattr(signal, fault.split()[1]), result.output
        assert "Traceback" not in result.output and "Rank " not in result.output, result.output
        assert saved_steps() == 3 * count  # Each signal comes during the third step of its process.
    assert run(program(**job)).status == 0
    assert records()[0]["steps"] == unstopped["steps"] - 9
    assert records()[0]["weights"] == unstopped["weights"]


@posix
@pytest.mark.slow
@pytest.mark.parametrize("fault", ["self SIGINT SIGINT", "interrupt parent"])
def test_a_second_ctrl_c_stops_all_ranks_at_once(fault):
    """In "interrupt parent" it reaches rank 0 while that is blocked in a collective."""
    result = run(program(fault=fault, ranks=[1]))
    assert result.status == 130, result.output
    assert result.output.count("was interrupted") == 1, result.output
    assert not list(Path().rglob("*.ckpt"))
