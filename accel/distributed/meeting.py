"""How ranks find each other: a store, and through it a connection from each rank to rank 0.

torchrun's store can outlive a restart, and its agents each count restarts by themselves. So a rank draws a numbered
ticket, which only the living rank 0 can answer, and the answer names a part of the store that nobody has used.
"""

import json
import os
import secrets
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection

import torch.distributed as dist

from accel.distributed import hosts
from accel.distributed.cluster import Cluster, job_name, meeting_point
from accel.distributed.coordinator import show
from accel.distributed.diagnosis import describe_exit, name_ranks
from accel.errors import MisconfigurationException

_TICKETS = "tickets"


@dataclass
class Meeting:
    store: "dist.Store"
    """Has no keys of another job, or of an earlier attempt."""
    links: dict[int, Connection]
    """Rank 0 has one to every other rank, and they have one to rank 0."""
    address: str | None
    """Where the other hosts reach this one, if there are any."""


def open_store(cluster: Cluster, patience: timedelta) -> "dist.Store":
    if cluster.launcher == "accel":  # A TCPStore would listen on every interface.
        file_store = dist.FileStore(os.path.join(os.environ["ACCEL_STORE_FOLDER"], "store"))
        file_store.set_timeout(patience)
        return file_store
    host, port = meeting_point(cluster)
    os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port))
    serves = cluster.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    hint = threading.Timer(10, _explain_wait, (cluster, host, port))
    hint.daemon = True
    hint.start()
    try:
        store = dist.TCPStore(
            host,
            port,
            is_master=serves,
            timeout=patience,
            wait_for_workers=False,
            multi_tenant=True,
            use_libuv=sys.platform != "win32",
        )
    except dist.DistError as error:
        if serves and "address already in use" in str(error).lower():
            raise MisconfigurationException(
                f"Port {port} on {host} is taken, perhaps by another job. Set MASTER_PORT to a free one for all ranks."
            ) from error
        raise
    finally:
        hint.cancel()
    return dist.PrefixStore(f"accel/{job_name(cluster)}", store)


def _explain_wait(cluster: Cluster, host: str, port: int) -> None:
    if cluster.rank == 0 or cluster.local_rank:
        return
    message = f"Rank {cluster.rank} on {socket.gethostname()} waits for rank 0 at {host}:{port}."
    if (address := hosts.resolve(host)) is None or hosts.is_loopback(address):
        problem = f"the loopback address {address}" if address else "no address"
        message += (
            f" Here {host} resolves to {problem}, which leads to no other host. Set MASTER_ADDR (torchrun: "
            "--master-addr, or --local-addr on each host) to an address that all hosts reach."
        )
    show(message)


def admit_ranks(
    cluster: Cluster, store: "dist.Store", children: dict[int, subprocess.Popen], patience: timedelta
) -> Meeting:
    """Rank 0's part."""
    token, silence, answered = secrets.token_hex(16), hosts.host_timeout(), 0
    links: dict[int, Connection] = {}
    address = None
    deadline = time.monotonic() + patience.total_seconds()
    with _listen(cluster) as server, ExitStack() as on_failure:
        server.settimeout(0.05)
        while missing := [rank for rank in range(1, cluster.world_size) if rank not in links]:
            _check_children(children)
            if time.monotonic() > deadline:
                raise RuntimeError(f"{name_ranks(missing).capitalize()} did not reach the Trainer within {patience}.")
            for ticket in range(answered + 1, store.add(_TICKETS, 0) + 1):
                store.set(f"ticket {ticket}", f"{server.getsockname()[1]} {token}")
                answered = ticket
            with suppress(OSError), server.accept()[0] as caller:
                caller.settimeout(30)
                said, _, place = caller.recv(64).partition(b" ")
                if not secrets.compare_digest(said, token.encode()):
                    continue
                rank, world_size = map(int, place.split())
                if rank not in missing or world_size != cluster.world_size:
                    raise MisconfigurationException(
                        f"A process joined as rank {rank} of {world_size}, but this run of {cluster.world_size} lacks "
                        f"only {name_ranks(missing)}. Give each process its own RANK, and each job its own MASTER_PORT."
                    )
                own, theirs = (hosts.plain(name[0]) for name in (caller.getsockname(), caller.getpeername()))
                if own != theirs and not hosts.is_loopback(own):
                    address = own
                links[rank] = _as_link(caller, silence)
                on_failure.callback(links[rank].close)  # Else that rank would wait for as long as this process lives.
        on_failure.pop_all()
    for link in links.values():
        with suppress(OSError):  # The coordinator reports a rank that has died meanwhile.
            link.send_bytes(json.dumps(address).encode())
    return Meeting(dist.PrefixStore(token, store), links, address)


def reach_rank_zero(cluster: Cluster, store: "dist.Store") -> Meeting:
    """Every other rank's part."""
    silence, host = hosts.host_timeout(), _host_of_rank_zero(cluster)
    port, token = store.get(f"ticket {store.add(_TICKETS, 1)}").decode().split()
    try:
        with socket.create_connection((host, int(port)), timeout=60) as caller:
            caller.sendall(f"{token} {cluster.rank} {cluster.world_size}".encode())
            own = hosts.plain(caller.getsockname()[0])
            link = _as_link(caller, silence)
        address = json.loads(link.recv_bytes())
    except (OSError, EOFError) as error:
        if cluster.launcher == "accel":
            time.sleep(10)  # Rank 0 is dead or giving up: the watch on the parent, or its kill, comes first.
        raise RuntimeError(f"Rank {cluster.rank} lost rank 0 ({host}, port {port}) before the run began.") from error
    # A rank that came by loopback is on rank 0's host.
    return Meeting(dist.PrefixStore(token, store), {0: link}, address and (address if hosts.is_loopback(own) else own))


def _host_of_rank_zero(cluster: Cluster) -> str:
    host = hosts.LOOPBACK if cluster.world_size == cluster.local_world_size else os.environ["MASTER_ADDR"]
    return hosts.LOOPBACK if host == "localhost" else host


def _listen(cluster: Cluster) -> socket.socket:
    if _host_of_rank_zero(cluster) == hosts.LOOPBACK:
        return socket.create_server((hosts.LOOPBACK, 0), backlog=cluster.world_size)
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(("", 0), family=family, dualstack_ipv6=both, backlog=cluster.world_size)


def _as_link(connection: socket.socket, silence: int) -> Connection:
    connection.settimeout(None)
    if not hosts.is_loopback(connection.getpeername()[0]):
        hosts.watch_link(connection, silence)
    return Connection(connection.detach())


def _check_children(children: dict[int, subprocess.Popen]) -> None:
    for rank, child in children.items():
        if child.poll() is not None:
            show(
                f"Rank {rank} {describe_exit(child.returncode)} before the run began. Every rank runs the "
                "program from its start, and must reach the same Trainer call."
            )
            raise SystemExit(1)  # The rank has shown its own error, which a traceback from here would bury.
