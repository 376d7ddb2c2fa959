import os
import stat
from pathlib import Path

import pytest
import yaml

from tests.cluster.job import ARGUMENTS, COMMAND, STEPS, check_finished, hold_at, records
from tests.manual import printed_block

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1500)]

CONFIGURATION = """
ClusterName=test
SlurmctldHost=node1
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdSpoolDir={folder}/%n
SlurmdPidFile={folder}/%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MessageTimeout=100
BatchStartTimeout=100
GresTypes=gpu
NodeName=node[1-2] CPUs=32 Gres=gpu:6
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm:
    """A controller and two nodes, each with six device files that stand for cards."""

    def __init__(self, network):
        self.network, folder = network, network.folder
        self.variables = {"SLURM_CONF": folder / "slurm.conf"}
        (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/card[0-5]\n")
        for card in range(6):
            os.mknod(folder / f"card{card}", stat.S_IFCHR | 0o600, os.stat(os.devnull).st_rdev)
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        self.head, other = network.host("node1"), network.host("node2")
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self.daemons = [self.head.start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)]
        self.until((folder / "munge.socket").exists)
        self.daemons.append(self.head.start("slurmctld", "-D", **self.variables))
        self.daemons += [host.start("slurmd", "-D", **self.variables) for host in (self.head, other)]
        self.until(lambda: "Running as primary" in self.daemons[1].output)
        self.until(lambda: self.run("sinfo", "--noheader", "--format=%t %D") == "idle 2")

    def run(self, *command):
        return self.head.run(*command, **self.variables)

    def until(self, condition):
        return self.network.until(condition, self.daemons)

    def submit(self, script, *options):
        Path("job.sh").write_text(script)
        return self.run("sbatch", "--parsable", "--open-mode=append", *options, "job.sh")

    def states(self, job):
        return self.run("squeue", "--noheader", "--array", "--states=all", "--format=%T", f"--jobs={job}").split()

    def wait(self, job, condition=lambda: False):
        """Until the condition holds, or the job has ended."""
        self.until(lambda: condition() or not {"PENDING", "RUNNING", "COMPLETING"} & set(self.states(job)))
        return self.states(job)


def output():
    return "\n".join(path.read_text() for path in Path().glob("slurm-*.out"))


@pytest.fixture
def slurm(network):
    yield Slurm(network)
    print(output())


def test_the_manuals_script_requeues_at_the_time_limit_and_finishes(slurm):
    config = {"seed_everything": 0, "trainer": {"accelerator": "cpu", **ARGUMENTS}}
    Path("train.yaml").write_text(yaml.safe_dump(config | {"model": {"class_path": "tests.cluster.job.Model"}}))
    hold_at(5)
    job = slurm.submit(printed_block("docs/clusters.md", "scontrol requeue"))
    assert slurm.wait(job, lambda: len(records("held")) == 4) == ["RUNNING"]

    slurm.run("scontrol", "update", f"JobId={job}", "EndTime=now+120")  # The warning is due.
    assert slurm.wait(job, lambda: slurm.states(job) == ["PENDING"]) == ["PENDING"]
    hold_at(STEPS)
    # Not in two minutes, but in a later second than that in which the nodes revoked the job's credential.
    slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=240", "StartTime=now+3")
    assert slurm.wait(job) == ["COMPLETED"]
    done = check_finished(4)
    assert [each["host"] for each in done] == ["node1", "node1", "node2", "node2"]
    assert all(each["first_step"] > 5 for each in done)
    assert not [words for words in ("Traceback", "not shared", "loopback") if words in output()]


def test_tasks_of_an_array_resume_their_own_checkpoints(slurm):
    script = f"#!/bin/bash\nsrun {' '.join(COMMAND)} 0.0$SLURM_ARRAY_TASK_ID\n"
    hold_at(5)
    job = slurm.submit(script, "--array=1-2")
    assert slurm.wait(job, lambda: len(records("held")) == 2) == ["RUNNING"] * 2
    slurm.run("scancel", "--signal=USR1", job)
    slurm.wait(job)
    hold_at(STEPS)
    assert slurm.wait(slurm.submit(script, "--array=1-2")) == ["COMPLETED"] * 2
    for rate in (0.01, 0.02):
        assert check_finished(1, rate)[0]["first_step"] > 5


def test_a_wrapper_that_exports_the_ranks_is_read_as_two_nodes(slurm):
    exports = "export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS"
    Path("wrapper.sh").write_text(f"{exports}\n{' '.join(COMMAND)}\nexit\n")
    slurm.head.start("srun", "--nodes=2", "--ntasks-per-node=1", "bash", "wrapper.sh", **slurm.variables).succeed()
    assert [(each["host"], each["num_nodes"]) for each in check_finished(2)] == [("node1", 2), ("node2", 2)]


def test_tasks_that_see_only_some_cards_each_take_their_own(slurm):
    tasks, cards = 3, 2
    options = ["--nodes=1", f"--ntasks={tasks}", f"--gpus-per-task={cards}"]
    slurm.head.start("srun", *options, *COMMAND, ACCEL_SIMULATE=f"cuda:{cards}", **slurm.variables).succeed()
    done = check_finished(tasks)
    assert {len(each["cards"].split(",")) for each in done} == {cards}
    assert len({each["cards"].split(",")[int(each["device"].partition(":")[2])] for each in done}) == tasks
