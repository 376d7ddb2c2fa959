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

from accel.distributed.cluster import PROGRAM, Cluster, check_cluster, detect_cluster, meeting_point
from accel.distributed.command import own_command
from accel.distributed.coordinator import Coordinator, show
from accel.distributed.diagnosis import describe_exit, name_ranks
from accel.distributed.supervisor import Membership, clean_up, end_process
from accel.errors import MisconfigurationException
from accel.notices import set_rank

_LOOPBACK = "127.0.0.1"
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
    if cluster and (cluster.launcher == PROGRAM or (dist.is_initialized() and dist.get_backend() == "fake")):
        return Membership(cluster, _store_for_one_rank())  # The ranks have met already, and are not supervised.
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
        store = _open_store(cluster, patience)
        if cluster.rank == 0:
            links = _admit_ranks(cluster, store, children, patience)
            link, links[0] = (Connection(end.detach()) for end in socket.socketpair())
            coordinator = Coordinator(links, children)
        else:
            link, coordinator = _reach_rank_zero(cluster, store), None
    except BaseException:
        if children:
            clean_up(children.values())
        raise
    os.environ.update(cluster.variables(), ACCEL_RANK_PID=str(os.getpid()))
    set_rank(cluster.rank)
    _divide_threads(cluster)
    membership = Membership(cluster, store)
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


def _open_store(cluster: Cluster, patience: timedelta) -> "dist.Store":
    store: dist.Store
    if cluster.launcher == "accel":  # A TCPStore would listen on every interface.
        store = dist.FileStore(os.path.join(os.environ["ACCEL_STORE_FOLDER"], "store"))
        store.set_timeout(patience)
        return store
    host, port = meeting_point(cluster)
    os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port))
    store = dist.TCPStore(
        host,
        port,
        is_master=cluster.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True",
        timeout=patience,
        wait_for_workers=False,
        multi_tenant=True,
        use_libuv=sys.platform != "win32",
    )
    # torchrun's store outlives a restart, with the keys of the last attempt in it.
    return dist.PrefixStore(f"accel/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def _host_of_rank_zero(cluster: Cluster) -> str:
    host = _LOOPBACK if cluster.world_size == cluster.local_world_size else os.environ["MASTER_ADDR"]
    return _LOOPBACK if host == "localhost" else host


def _admit_ranks(
    cluster: Cluster, store: "dist.Store", children: dict[int, subprocess.Popen], patience: timedelta
) -> dict[int, Connection]:
    if _host_of_rank_zero(cluster) == _LOOPBACK:
        server = socket.create_server((_LOOPBACK, 0), backlog=cluster.world_size)
    else:
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        server = socket.create_server(("", 0), family=family, dualstack_ipv6=both, backlog=cluster.world_size)
    token = secrets.token_hex(16)
    links: dict[int, Connection] = {}
    deadline = time.monotonic() + patience.total_seconds()
    with server:
        server.settimeout(0.1)
        store.set("coordinator", f"{server.getsockname()[1]} {token}")
        while missing := [rank for rank in range(1, cluster.world_size) if rank not in links]:
            for rank, child in children.items():
                if child.poll() is not None:
                    show(
                        f"Rank {rank} {describe_exit(child.returncode)} before the run began. Every rank runs the "
                        "program from its start, and must reach the same Trainer call."
                    )
                    raise SystemExit(1)  # The rank has shown its own error, which a traceback from here would bury.
            if time.monotonic() > deadline:
                raise RuntimeError(f"{name_ranks(missing).capitalize()} did not reach the Trainer within {patience}.")
            with suppress(OSError), server.accept()[0] as caller:
                caller.settimeout(5)
                said, _, number = caller.recv(64).partition(b" ")
                if secrets.compare_digest(said, token.encode()):
                    caller.settimeout(None)
                    links[int(number)] = Connection(caller.detach())
    for link in links.values():
        with suppress(OSError):  # The coordinator reports a rank that has died meanwhile.
            link.send_bytes(b"welcome")
    return links


def _reach_rank_zero(cluster: Cluster, store: "dist.Store") -> Connection:
    port, token = store.get("coordinator").decode().split()
    try:
        with socket.create_connection((_host_of_rank_zero(cluster), int(port)), timeout=60) as caller:
            caller.sendall(f"{token} {cluster.rank}".encode())
            caller.settimeout(None)
            link = Connection(caller.detach())
        link.recv_bytes()
    except (OSError, EOFError) as error:
        if cluster.launcher == "accel":
            time.sleep(10)  # Rank 0 is dead or giving up: `_end_with_parent` or its kill comes first.
        raise RuntimeError(f"Rank {cluster.rank} lost rank 0 (port {port}) before the run began.") from error
    return link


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
