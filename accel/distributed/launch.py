"""Bringing the ranks together: start them if nobody did, share out the cores, and meet at a store."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist

from accel.distributed.cluster import PROGRAM, Cluster, check_cluster, detect_cluster
from accel.distributed.command import own_command
from accel.distributed.coordinator import Coordinator, show
from accel.distributed.hosts import steer_gloo
from accel.distributed.meeting import admit_ranks, open_store, reach_rank_zero
from accel.distributed.supervisor import Membership, clean_up, end_process
from accel.errors import MisconfigurationException
from accel.notices import set_rank

_START_UP = timedelta(minutes=5)
"""The least time that ranks get to arrive: a timeout that suits a step is too short for imports and loading."""

_membership: Membership | None = None


def join(devices: int, num_nodes: int, timeout: timedelta, private_variables: Sequence[str] = ()) -> Membership:
    """Become one of `devices * num_nodes` ranks, for the rest of this process's life."""
    global _membership
    cluster = _membership.cluster if _membership else detect_cluster()
    if cluster:
        check_cluster(cluster, devices, num_nodes)
    elif num_nodes > 1:
        raise MisconfigurationException(
            f"num_nodes={num_nodes}, but no launcher started this process, and accel starts ranks on 1 node only. Use "
            f"srun, mpirun, or on each node `torchrun --nnodes={num_nodes} --nproc-per-node={devices} "
            "--node-rank=NODE --master-addr=HOST train.py`."
        )
    if cluster and dist.is_initialized() and (cluster.launcher in (PROGRAM, "ray") or dist.get_backend() == "fake"):
        # The ranks have met already, and are not supervised. Ray must live to report an error and restart its workers.
        if cluster.launcher == "ray":
            set_rank(cluster.rank)  # Its worker may have imported accel before it was given a rank.
        return Membership(cluster, _store_for_one_rank())
    if devices * num_nodes == 1:
        _listen_on_loopback()
        return Membership(cluster or Cluster("accel", 0, 0, 0, 1, 1), _store_for_one_rank())
    if _membership is None:
        cluster = cluster or Cluster("accel", 0, 0, 0, devices, devices)
        _membership = _assemble(cluster, max(timeout, _START_UP), private_variables)
    _membership.begin_run(timeout)
    return _membership


def _store_for_one_rank() -> "dist.Store":
    if sys.platform == "win32":  # It has no HashStore.
        return dist.FileStore(os.path.join(tempfile.gettempdir(), f"accel-{secrets.token_hex(8)}"), 1)
    return dist.HashStore()


def _assemble(cluster: Cluster, patience: timedelta, private_variables: Sequence[str]) -> Membership:
    children: dict[int, subprocess.Popen] = {}
    try:
        if cluster.launcher == "accel" and cluster.rank == 0:
            _start_children(cluster, private_variables, children)
        store = open_store(cluster, patience)
        if cluster.rank == 0:
            meeting = admit_ranks(cluster, store, children, patience)
            link, own_end = (Connection(end.detach()) for end in socket.socketpair())
            coordinator = Coordinator({**meeting.links, 0: own_end}, children)
        else:
            meeting = reach_rank_zero(cluster, store)
            link, coordinator = meeting.links[0], None
        if meeting.address and (news := steer_gloo(meeting.address)) and cluster.local_rank == 0:
            show(news)
    except BaseException:
        if children:
            clean_up(children.values())
        raise
    os.environ.update(cluster.variables(), ACCEL_RANK_PID=str(os.getpid()))
    set_rank(cluster.rank)
    _divide_threads(cluster)
    membership = Membership(cluster, meeting.store)
    membership.supervise(link, coordinator)
    return membership


def _start_children(cluster: Cluster, private_variables: Sequence[str], children: dict[int, subprocess.Popen]) -> None:
    command, folder = own_command(cluster.world_size)
    _listen_on_loopback()
    os.environ["ACCEL_STORE_FOLDER"] = tempfile.mkdtemp(prefix="accel-")
    inherited = {k: v for k, v in os.environ.items() if k not in (*private_variables, "ACCEL_RANK_PID")}
    inherited["ACCEL_PARENT_PID"] = str(os.getpid())
    for rank in range(1, cluster.world_size):
        environment = inherited | replace(cluster, rank=rank, local_rank=rank).variables()
        children[rank] = subprocess.Popen(command, cwd=folder, env=environment, stdin=subprocess.DEVNULL)


def _listen_on_loopback() -> None:
    if sys.platform != "win32":
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo" if sys.platform == "linux" else "lo0")


def _divide_threads(cluster: Cluster) -> None:
    import psutil

    if "OMP_NUM_THREADS" in os.environ:
        return
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
    if cluster.launcher == "accel":
        cores = min(cores, allowed)  # Our ranks share one set of cores. SLURM and MPI may give each its own.
    torch.set_num_threads(max(1, min(torch.get_num_threads(), allowed, cores // cluster.local_world_size)))


def _end_with_parent(pid: int) -> None:
    """Guards the time before this rank has a connection to rank 0, however long the program takes to get there."""
    import psutil

    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        while parent.status() != psutil.STATUS_ZOMBIE:
            if _membership:
                return
            time.sleep(0.2)
    if os.environ["RANK"] == "1":
        show("Rank 0 died before the run began.")
    end_process(1, owns_store=True)


if (_parent := os.environ.get("ACCEL_PARENT_PID")) and "ACCEL_RANK_PID" not in os.environ:
    threading.Thread(target=_end_with_parent, args=(int(_parent),), name="accel-parent", daemon=True).start()
