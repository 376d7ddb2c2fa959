import re
import shlex
from pathlib import Path

import pytest

from tests.cluster.job import COMMAND, STEPS, check_finished, hold_at, records
from tests.cluster.network import LIMIT
from tests.manual import printed_block, printed_command, read, write_files

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1500)]
SHORT = ("trainer.max_steps=2", "trainer.limit_val_batches=1")


@pytest.mark.parametrize(
    "command",
    [printed_command("docs/clusters.md", "torchrun --standalone"), printed_command("docs/clusters.md", "mpirun")],
    ids=["torchrun", "mpirun"],
)
def test_the_manuals_commands_for_one_node(network, command):
    open_mpi = {
        "OMPI_ALLOW_RUN_AS_ROOT": 1,
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1,
        "OMPI_MCA_rmaps_base_oversubscribe": 1,
    }
    assert "2 x cpu" in network.host("node1").start(*command, *SHORT, **open_mpi).succeed()
    assert len(list(Path().rglob("*.ckpt"))) == 1


def test_the_manuals_command_for_two_nodes(network):
    command = " ".join(printed_command("docs/clusters.md", "--node-rank")).replace("=4", "=1")
    hosts = [network.host("node1"), network.host("node2")]
    agents = [
        host.start(*command.replace("--node-rank=0", f"--node-rank={rank}").split(), *SHORT)
        for rank, host in enumerate(hosts)
    ]
    first, _ = (agent.succeed() for agent in agents)
    assert "2 nodes" in first


def test_the_manuals_command_migrates_each_rank(network):
    write_files(read("docs/migration.md"))
    output = network.host("node1").start(*printed_command("docs/migration.md", "torchrun")).succeed()
    assert output.count("Migration to cpu") == 1


def test_an_elastic_job_outlives_a_killed_worker_a_lost_host_and_a_new_one(network):
    Path("train.py").write_text("from tests.cluster.job import fit\nfit()\n")
    variable, *command, script = printed_command("docs/clusters.md", "--nnodes=1:")
    # The later options win. They make the job smaller, and the wait for more hosts shorter.
    command += ["--nnodes=1:2", "--nproc-per-node=1", "--max-restarts=9", "--monitor-interval=1"]
    command += [f"--rdzv-conf=last_call_timeout=5,read_timeout={LIMIT}", script]
    first, second, third = (network.host(f"node{number}") for number in (1, 2, 3))
    seen = set()

    def start_agent(host):
        return host.start("env", variable, *command, ACCEL_HOST_TIMEOUT=10)

    def new_workers(*hosts):
        def held():
            found = {each["host"]: each for each in records("held", world_size=len(hosts)) if each["life"] not in seen}
            return found.keys() == {host.name for host in hosts} and found

        workers = network.until(held, agents[:1])
        seen.update(each["life"] for each in records("held"))
        return workers

    hold_at(3)
    agents = [start_agent(first), start_agent(second)]
    second.run("bash", "-c", f"kill -KILL {new_workers(first, second)['node2']['pid']}")
    network.until(lambda: "Rank 1 died" in agents[0].output, agents)
    hold_at(7)
    assert new_workers(first, second)["node2"]["first_step"] >= 2

    second.cut_link()
    second.switch_off()
    network.until(lambda: "Rank 1 cannot be reached" in agents[0].output, agents[:1])
    hold_at(11)
    assert new_workers(first)["node1"]["first_step"] >= 6

    agents[1] = start_agent(third)  # It has counted no restarts, and the first agent two.
    new_workers(first, third)
    hold_at(STEPS)
    for agent in agents:
        agent.succeed()
    assert all(each["first_step"] > 11 for each in check_finished(2))


def start_open_mpi(hosts, command, variables):
    options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", 2]
    return hosts[0].start("mpirun.openmpi", *options, *command, **variables)


def start_mpich_on_two_nodes(hosts, command, variables):
    """These hosts have no ssh, so mpiexec prints what is to be run on each."""
    options = ["-launcher", "manual", "-hosts", "node1,node2", "-n", 2]
    job = hosts[0].start("stdbuf", "-oL", "mpiexec.mpich", *options, *command, MASTER_ADDR="node1", **variables)
    hosts[0].network.until(lambda: "HYDRA_LAUNCH_END" in job.output, [job])
    for host, proxy in zip(hosts, re.findall("HYDRA_LAUNCH: (.*)", job.output), strict=True):
        host.start(*shlex.split(proxy))
    return job


@pytest.mark.parametrize("start", [start_open_mpi, start_mpich_on_two_nodes], ids=["Open MPI", "MPICH"])
def test_two_mpi_jobs_on_the_same_nodes_never_meet(network, start):
    hosts, rates = [network.host("node1"), network.host("node2")], (0.01, 0.02)
    hold_at(3)
    jobs = []
    for rate in rates:
        Path(f"tmp{rate}").mkdir()  # Two Open MPI launchers can trip over each other as they make their folder.
        jobs.append(start(hosts, [*COMMAND, rate], {"JOB_ROOT": f"job{rate}", "TMPDIR": Path(f"tmp{rate}").absolute()}))
    network.until(lambda: len(records("held")) == 4, jobs)
    hold_at(STEPS)
    for job, rate in zip(jobs, rates, strict=True):
        job.succeed()
        check_finished(2, rate)


def test_the_trainer_and_the_engine_run_in_ray_train(network):
    Path("example.py").write_text(printed_block("docs/clusters.md", "TorchTrainer"))
    # With only loopback, since Ray looks for a route to a public address to learn its own.
    host = network.host("alone", connected=False)
    patience = {"RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": 400, "RAY_worker_register_timeout_seconds": 400}
    patience |= {"RAY_raylet_start_wait_time_s": 400, "RAY_agent_register_timeout_ms": 400_000}
    patience |= {"RAY_py_gcs_connect_timeout_s": 400, "RAY_health_check_timeout_ms": 400_000}
    patience |= {"RAY_memory_monitor_refresh_ms": 0}  # It would kill workers for the memory that other programs use.
    output = host.start("python", "-m", "tests.cluster.on_ray", RAY_worker_niceness=0, **patience).succeed()
    assert "all ranks stop" not in output
    assert all(each["first_step"] == 4 for each in check_finished(2))
