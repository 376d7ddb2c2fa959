import os
import random
from contextlib import nullcontext

import pytest

from accel.accelerators import CUDAAccelerator
from accel.distributed.cluster import Cluster, check_cluster, detect_cluster, job_name, meeting_point
from accel.engine.plan import make_plan
from accel.errors import MisconfigurationException


def variables(text):
    return dict(pair.split("=") for pair in text.split())


TORCHRUN = variables("TORCHELASTIC_RUN_ID=x RANK=5 LOCAL_RANK=1 GROUP_RANK=2 WORLD_SIZE=6 LOCAL_WORLD_SIZE=2")
ALLOCATION = variables("SLURM_JOB_ID=77 SLURM_JOB_NAME=train SLURM_NTASKS=8 SLURM_NNODES=2 SLURM_TASKS_PER_NODE=4(x2)")
FIRST_TASK = ALLOCATION | variables("SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NODEID=0")
SRUN = ALLOCATION | variables("SLURM_STEP_ID=0 SLURM_PROCID=6 SLURM_LOCALID=2 SLURM_NODEID=1 ENVIRONMENT=BATCH")
OPEN_MPI = variables(
    "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2"
)
PLACES = {
    "nothing": ({}, None),
    "torchrun": (TORCHRUN, Cluster("torchrun", 5, 1, 2, 6, 2)),
    "torchrun inside SLURM": (SRUN | TORCHRUN, Cluster("torchrun", 5, 1, 2, 6, 2)),
    "a pod for each rank": (variables("RANK=2 WORLD_SIZE=3"), Cluster("environment", 2, 0, 2, 3, 1)),
    "by hand": (variables("RANK=1 LOCAL_RANK=1 WORLD_SIZE=2"), Cluster("environment", 1, 1, 0, 2, 2)),
    "RANK alone": (variables("RANK=first"), None),
    "srun": (SRUN, Cluster("slurm", 6, 2, 1, 8, 4)),
    "srun with PMI": (SRUN | variables("PMI_RANK=6 PMI_SIZE=8"), Cluster("slurm", 6, 2, 1, 8, 4)),
    "a step smaller than its job": (
        FIRST_TASK | variables("SLURM_STEP_ID=1 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=2"),
        Cluster("slurm", 0, 0, 0, 2, 2),
    ),
    "salloc": (ALLOCATION, None),
    "a batch script without srun": (FIRST_TASK | variables("ENVIRONMENT=BATCH"), None),
    "srun bash": (FIRST_TASK | variables("SLURM_STEP_ID=0 SLURM_JOB_NAME=bash"), None),
    "srun --pty": (FIRST_TASK | variables("SLURM_STEP_ID=0 SLURM_PTY_PORT=4000"), None),
    "the interactive step": (FIRST_TASK | variables("SLURM_STEP_ID=4294967290"), None),
    "srun typed in a shell": (
        SRUN | variables(f"SLURM_JOB_NAME=interactive SLURM_TASK_PID={os.getpid()}"),
        Cluster("slurm", 6, 2, 1, 8, 4),
    ),
    "Open MPI": (OPEN_MPI, Cluster("mpi", 3, 1, 1, 4, 2)),
    "Open MPI inside SLURM": (SRUN | OPEN_MPI, Cluster("mpi", 3, 1, 1, 4, 2)),
    "MPICH, dealt round the nodes": (
        variables("PMI_RANK=1 PMI_SIZE=4 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2"),
        Cluster("mpi", 1, 0, 1, 4, 2),
    ),
    "a wrapper under srun": (SRUN | variables("RANK=6 WORLD_SIZE=8"), Cluster("slurm", 6, 2, 1, 8, 4)),
    "srun bash wrapper.sh": (
        SRUN | variables("RANK=6 LOCAL_RANK=2 WORLD_SIZE=8 SLURM_JOB_NAME=bash"),
        Cluster("slurm", 6, 2, 1, 8, 4),
    ),
    "a wrapper under mpirun": (OPEN_MPI | variables("RANK=3 WORLD_SIZE=4"), Cluster("mpi", 3, 1, 1, 4, 2)),
    "a wrapper that numbers the ranks anew": (
        SRUN | variables("RANK=1 LOCAL_RANK=1 WORLD_SIZE=8 LOCAL_WORLD_SIZE=4"),
        Cluster("environment", 1, 1, 0, 8, 4),
    ),
    "another launcher inside a task": (
        SRUN | variables("RANK=1 LOCAL_RANK=1 WORLD_SIZE=2"),
        Cluster("environment", 1, 1, 0, 2, 2),
    ),
    "a program that a rank started": (TORCHRUN | variables(f"ACCEL_RANK_PID={os.getppid()}"), None),
}


@pytest.mark.parametrize("name", PLACES)
def test_a_process_reads_its_place(name):
    environ, place = PLACES[name]
    assert detect_cluster(environ) == place
    if place:
        assert detect_cluster(environ | place.variables()) == place


@pytest.mark.parametrize("wrong", ["RANK=one", "RANK=-1", "RANK=6", "LOCAL_RANK=2", "LOCAL_WORLD_SIZE=0"])
def test_impossible_variables_are_refused(wrong):
    with pytest.raises(MisconfigurationException, match="Correct"):
        detect_cluster(TORCHRUN | variables(wrong))


@pytest.mark.parametrize(
    ("environ", "devices", "nodes", "message"),
    [
        (TORCHRUN, 4, 3, r"devices=4, but 2 process.*--nproc-per-node=4"),
        (TORCHRUN, 2, 1, r"num_nodes=1, but the 6 process.* on 3 node.*Set num_nodes=3"),
        (SRUN, 8, 1, r"devices=8, but 4 process.*--ntasks-per-node=8"),
        (SRUN | variables("SLURM_NTASKS=7 SLURM_TASKS_PER_NODE=4,3"), 3, 2, "7 processes are spread unevenly"),
        (OPEN_MPI, 2, 3, r"num_nodes=3, but .* 2 node.*mpirun -n 6"),
    ],
)
def test_a_mismatch_names_both_numbers(environ, devices, nodes, message):
    with pytest.raises(MisconfigurationException, match=message):
        check_cluster(detect_cluster(environ), devices, nodes)


def test_slurm_task_layouts():
    rng = random.Random(0)
    for _ in range(200):
        runs = [(rng.randint(1, 16), rng.randint(1, 12)) for _ in range(rng.randint(1, 4))]
        tasks = [count for count, repeats in runs for _ in range(repeats)]
        layout = ",".join(f"{count}(x{repeats})" if repeats > 1 else str(count) for count, repeats in runs)
        node = rng.randrange(len(tasks))
        step = variables(f"SLURM_NTASKS={sum(tasks)} SLURM_STEP_TASKS_PER_NODE={layout} SLURM_NODEID={node}")
        assert detect_cluster(FIRST_TASK | step).local_world_size == tasks[node]


@pytest.mark.parametrize(
    ("hosts", "first"),
    [
        ("a,b", "a"),
        ("gpu[007-012]", "gpu007"),
        ("gpu-a[3,5-9],login", "gpu-a3"),
        ("r[2-3]n[07,09].site", "r2n07.site"),
        ("login,gpu[1-2]", "login"),
    ],
)
def test_slurm_ranks_meet_on_the_first_host(hosts, first):
    assert meeting_point(detect_cluster(SRUN), SRUN | {"SLURM_STEP_NODELIST": hosts})[0] == first


def test_slurm_jobs_and_steps_get_their_own_ports():
    jobs = [SRUN | variables(f"SLURM_NODELIST=a SLURM_JOB_ID={j} SLURM_STEP_ID={s}") for j in (1, 2) for s in (0, 1)]
    assert len({meeting_point(detect_cluster(job), job) for job in jobs}) == 4


def test_mpi_on_several_nodes_needs_an_address():
    cluster = detect_cluster(OPEN_MPI)
    assert meeting_point(cluster, variables("MASTER_ADDR=head MASTER_PORT=1234")) == ("head", 1234)
    with pytest.raises(MisconfigurationException, match="MASTER_ADDR"):
        meeting_point(cluster, OPEN_MPI)
    with pytest.raises(MisconfigurationException, match="MASTER_PORT=70000"):
        meeting_point(cluster, variables("MASTER_ADDR=head MASTER_PORT=70000"))


def test_a_rank_exported_before_srun_is_refused():
    with pytest.raises(MisconfigurationException, match="RANK=0, but slurm started this process as rank 6"):
        detect_cluster(SRUN | variables("RANK=0 WORLD_SIZE=8"))


def test_open_mpi_jobs_get_their_own_ports_and_names():
    jobs = [OPEN_MPI | variables(f"MASTER_ADDR=head PMIX_NAMESPACE={name}") for name in (1804140545, 1804206081)]
    assert len({meeting_point(detect_cluster(job), job) for job in jobs}) == 2
    assert len({job_name(detect_cluster(job), job) for job in jobs}) == 2


@pytest.mark.parametrize(("environ", "nodes"), [({}, 1), (TORCHRUN, 3), (SRUN, 2)])
def test_the_number_of_nodes_can_be_left_to_the_launcher(monkeypatch, environ, nodes):
    for name, value in environ.items():
        monkeypatch.setenv(name, value)
    assert make_plan("cpu", num_nodes="auto")[0].num_nodes == nodes


@pytest.mark.parametrize(
    ("environ", "visible", "indices"),
    [
        (SRUN, 1, "0000"),
        (SRUN, 2, "0101"),
        (SRUN, 8, "0123"),
        (TORCHRUN | variables("LOCAL_WORLD_SIZE=3"), 2, None),
    ],
)
def test_a_task_takes_one_of_the_cards_that_it_sees(monkeypatch, environ, visible, indices):
    class Cards(CUDAAccelerator):
        auto_device_count = classmethod(lambda cls: visible)

        def distributed_backend(self, device):
            return "nccl"

    for name, value in environ.items():
        monkeypatch.setenv(name, value)
    with nullcontext() if indices else pytest.raises(MisconfigurationException, match="devices=3"):
        plan, _ = make_plan(Cards(), num_nodes="auto")
        assert plan.devices == tuple(f"cuda:{index}" for index in indices)


def test_torchruns_virtual_local_rank_is_seen_through_and_left_to_the_program():
    cluster = detect_cluster(TORCHRUN | variables("LOCAL_RANK=0"))
    assert cluster == Cluster("torchrun", 5, 1, 2, 6, 2) and "LOCAL_RANK" not in cluster.variables()
