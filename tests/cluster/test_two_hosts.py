from pathlib import Path

import pytest

from tests.cluster.job import COMMAND, STEPS, check_finished, hold_at, records
from tests.cluster.network import LIMIT

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1500)]


def start(hosts, **variables):
    variables = {"WORLD_SIZE": 2, "MASTER_ADDR": "node1", "JOB_ROOT": "local", **variables}
    return [host.start(*COMMAND, RANK=rank, **variables) for rank, host in enumerate(hosts)]


def test_faults_of_the_hosts_are_named_a_cut_link_ends_both_and_the_job_resumes(network):
    hosts = [network.host(name, own_address="127.0.1.1") for name in ("node1", "node2")]  # As Debian installs them.
    Path("local").mkdir()
    hosts[1].run("mount", "-t", "tmpfs", "tmpfs", "local")
    hold_at(0)
    ranks = start(hosts, ACCEL_HOST_TIMEOUT=10)
    network.until(lambda: len(records("held")) == 2, ranks)
    for host, process in zip(hosts, ranks, strict=True):
        assert f"The host name {host.name} resolves to the loopback address 127.0.1.1" in process.output
    assert "is not shared with node2" in ranks[0].output

    hold_at(5)
    network.until(lambda: len(records("held", global_step=5)) == 2, ranks)
    hosts[1].cut_link()
    hold_at(STEPS)
    for rank, process in enumerate(ranks):
        assert process.wait(LIMIT) == 1
        assert f"Rank {1 - rank} cannot be reached (the network link is cut" in process.output

    hosts[1].mend_link()
    ranks = start(hosts)
    assert [process.wait(LIMIT) for process in ranks] == [1, 1]
    assert "node2 cannot see the checkpoint" in ranks[0].output

    hosts[1].run("umount", "local")
    for process in start(hosts):
        assert "not shared" not in process.succeed()
    assert [each["first_step"] for each in check_finished(2)] == [4, 4]


def test_a_meeting_point_that_resolves_to_loopback_is_named(network):
    process = network.host("node2").start(*COMMAND, RANK=1, WORLD_SIZE=2, MASTER_ADDR="localhost")
    network.until(lambda: "Here localhost resolves to the loopback address" in process.output, [process])
