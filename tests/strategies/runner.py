"""Runs commands as a user would, and keeps track of every process that they start."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]
PROGRAM = Path(__file__).with_name("program.py")
_LAUNCHER_VARIABLES = ("SLURM_", "OMPI_", "PMI_", "MASTER_", "TORCHELASTIC_", "GLOO_", "RANK", "LOCAL_", "WORLD_SIZE")


@dataclass
class Result:
    statuses: list[int]
    output: str
    ended: float
    """When the last process of all had gone."""

    @property
    def status(self):
        (status,) = self.statuses
        return status


def program(**options):
    """The arguments that run program.py."""
    return [PROGRAM, json.dumps(options)]


def torchrun(*arguments, port=None):
    place = ["--master-addr=127.0.0.1", f"--master-port={port or free_port()}"]
    return ["-m", "torch.distributed.run", *place, *arguments]


def slurm_tasks(count):
    """The variables that srun gives each task on one node."""
    job = {"SLURM_JOB_ID": 7, "SLURM_JOB_NAME": "train", "SLURM_STEP_ID": 0, "SLURM_NODEID": 0, "SLURM_NTASKS": count}
    job |= {"SLURM_STEP_TASKS_PER_NODE": count, "MASTER_PORT": free_port()}
    return [job | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in range(count)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def records():
    """What each rank of program.py wrote at its end."""
    return [json.loads(path.read_text()) for path in sorted(Path().glob("rank*.json"))]


def run(arguments, variables=None, stdin=""):
    return run_together([(arguments, variables or {})], stdin)


def run_together(commands, stdin="", limit=150):
    """Starts `python *arguments` for each (arguments, variables); fails unless they and all their offspring end."""
    with tempfile.TemporaryFile("a+", errors="replace") as log, tempfile.TemporaryDirectory() as scratch:
        leaders = [_start(arguments, {"TMPDIR": scratch} | variables, stdin, log) for arguments, variables in commands]
        alive = {psutil.Process(leader.pid) for leader in leaders}
        deadline = time.monotonic() + limit
        try:
            while (alive := _survivors(alive)) and time.monotonic() < deadline:
                time.sleep(0.1)
        finally:
            for process in alive:
                with suppress(psutil.Error):
                    process.kill()
        log.seek(0)
        result = Result([leader.wait() for leader in leaders], log.read(), time.time())
        assert not alive, f"{alive} did not end:\n{result.output}"
        assert not list(Path(scratch).glob("accel-*")), f"the store was left behind:\n{result.output}"
        return result


def run_in(folder, arguments, limit=150):
    """`run` for a fixture that outlives a test's folder. Returns the result and the records."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return run_together([(arguments, {})], limit=limit), records()


class Scenarios:
    """One launch of a program whose ranks each record "passed", or a traceback, under each scenario's name."""

    def __init__(self, folder, arguments, ranks):
        result, self.records = run_in(folder, arguments, limit=500)
        self.output = result.output
        assert len(self.records) == ranks, self.output

    def check(self, name):
        for record in self.records:
            assert record.get(name) == "passed", record.get(name, self.output[-3000:])


def _start(arguments, variables, stdin, log):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(_LAUNCHER_VARIABLES)}
    variables = inherited | {"PYTHONPATH": ROOT, "OMP_NUM_THREADS": 1} | variables
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env={name: str(value) for name, value in variables.items() if value is not None},
        stdin=subprocess.PIPE,
        stdout=log,
        stderr=log,
        start_new_session=True,
    )
    with process.stdin:
        process.stdin.write(stdin.encode())
    return process


def _survivors(processes):
    found = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found |= {process, *process.children(recursive=True)}
    return found
