import shutil
import sys
from pathlib import Path

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

import accel
from accel.errors import MisconfigurationException
from tests.strategies.program import Model, Noisy
from tests.strategies.runner import PROGRAM, free_port, program, records, run, run_together, slurm_tasks, torchrun

slow = pytest.mark.slow


def check_one_run(result, world_size=2):
    """The ranks fitted one model together, and then tested it on each sample once."""
    assert set(result.statuses) == {0}, result.output
    ranks = records()
    assert [(rank["rank"], rank["world_size"]) for rank in ranks] == [(n, world_size) for n in range(world_size)]
    for rank in ranks:
        assert rank["weights"] == ranks[0]["weights"]
        assert rank["steps"] == 2 * 12 // world_size
        assert rank["target"] == pytest.approx(11 / 23)
    return ranks


def fit_here(**arguments):
    accel.Trainer(accelerator="cpu", max_steps=1, **arguments).fit(Model(), DataLoader(Noisy()))


@slow
def test_a_script_starts_its_ranks_on_loopback_and_divides_the_cores():
    shutil.copy(PROGRAM, "my train.py")
    Path("elsewhere").mkdir()
    result = run(["my train.py", program(chdir="elsewhere")[1]], {"OMP_NUM_THREADS": None, "MKL_NUM_THREADS": None})
    ranks = check_one_run(result)
    assert {address for rank in ranks for address in rank["listens"]} <= {"127.0.0.1", "::1"}
    assert all(rank["listens"] for rank in ranks)
    assert sum(rank["threads"] for rank in ranks) <= max(2, psutil.cpu_count(logical=False))
    assert Path("prepared").read_text().split() == ["0", "0"]  # Once for fit, once for test.


@slow
def test_a_module_starts_its_ranks_and_keeps_the_users_thread_count():
    ranks = check_one_run(run(["-m", "tests.strategies.program", "{}"], {"OMP_NUM_THREADS": 2}))
    assert [rank["threads"] for rank in ranks] == [min(2, psutil.cpu_count(logical=False))] * 2


@slow
def test_a_command_string_starts_its_ranks_and_may_destroy_their_group():
    check_one_run(run(["-c", PROGRAM.read_text(), program(fault="destroy", at="between", ranks=[0, 1])[1]]))


@slow
def test_accel_fit_starts_its_ranks():
    command = shutil.which("accel", path=Path(sys.executable).parent)
    result = run(
        [command, "fit", "ddp", "trainer.max_steps=2", "trainer.limit_val_batches=1", "trainer.log_every_n_steps=1"]
    )
    assert result.status == 0, result.output
    assert len(list(Path().rglob("metrics.csv"))) == 1
    assert {torch.load(path)["global_step"] for path in Path().rglob("*.ckpt")} == {2}


@slow
def test_torchrun_wins_inside_a_slurm_job():
    ranks = check_one_run(run(torchrun("--nproc-per-node=2", *program()), slurm_tasks(1)[0]))
    assert [rank["children"] for rank in ranks] == [0, 0]


@slow
def test_two_torchrun_agents_are_two_nodes():
    port = free_port()
    agents = [
        (torchrun("--nnodes=2", f"--node-rank={node}", "--nproc-per-node=2", *program(nodes=2), port=port), {})
        for node in range(2)
    ]
    check_one_run(run_together(agents), world_size=4)
    assert sorted(Path("prepared").read_text().split()) == ["0", "0", "2", "2"]


@slow
@pytest.mark.parametrize("launcher", ["slurm", "mpi"])
def test_ranks_of_another_launcher_start_nothing(launcher):
    tasks = slurm_tasks(2)
    if launcher == "mpi":
        job = {"OMPI_COMM_WORLD_SIZE": 2, "OMPI_COMM_WORLD_LOCAL_SIZE": 2, "MASTER_PORT": free_port()}
        tasks = [job | {"OMPI_COMM_WORLD_RANK": rank, "OMPI_COMM_WORLD_LOCAL_RANK": rank} for rank in range(2)]
    ranks = check_one_run(run_together([(program(), task) for task in tasks]))
    assert [rank["children"] for rank in ranks] == [0, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"devices": 3}, "devices=3, but 2 process"),
        ({"devices": 1}, "devices=1, but 2 process"),
        ({"devices": 2, "num_nodes": 4}, r"num_nodes=4, but .* 1 node"),
    ],
)
def test_a_mismatch_with_the_launcher_fails_before_any_waiting(monkeypatch, arguments, message):
    for name, value in slurm_tasks(2)[0].items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(MisconfigurationException, match=message):
        fit_here(**arguments)


def test_several_nodes_need_a_launcher():
    with pytest.raises(MisconfigurationException, match="torchrun --nnodes=2 --nproc-per-node=3"):
        fit_here(devices=3, num_nodes=2)


def test_pytest_is_not_run_again():
    with pytest.raises(MisconfigurationException, match=r"from pytest.*subprocess\.run"):
        fit_here(devices=2)
    assert not list(Path().iterdir())


@slow
def test_a_notebook_a_prompt_and_stdin_are_told_what_to_do():
    session = """
import builtins, code, accel
from tests.strategies.program import DataLoader, Model, Noisy
def fit(place):
    try:
        accel.Trainer(accelerator="cpu", devices=2, max_steps=1).fit(Model(), DataLoader(Noisy()))
    except ValueError as error:
        print(place, error)
fit("stdin:")
code.InteractiveConsole(globals()).push("fit('prompt:')")
builtins.__IPYTHON__ = True  # How IPython and Jupyter announce themselves.
fit("notebook:")
"""
    output = run(["-"], stdin=session).output
    said = dict(line.split(": ", 1) for line in output.splitlines() if "python train.py" in line)
    assert "not read from a file" in said["stdin"]
    assert "interactive session" in said["prompt"]
    assert "%%writefile train.py" in said["notebook"]
